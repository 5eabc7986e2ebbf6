"""Assembles the CUDA source of a kernel from the headers, its constants and its epilogue."""
