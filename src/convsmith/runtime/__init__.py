"""Devices, the compiler, the cache on disk, and array interchange."""
