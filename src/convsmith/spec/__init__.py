"""Frozen values that describe a problem and a GPU."""
