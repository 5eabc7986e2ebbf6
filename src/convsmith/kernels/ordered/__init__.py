"""Kernels whose results depend on the order of elements: scans, sorting, scattering and non-maximum suppression."""
