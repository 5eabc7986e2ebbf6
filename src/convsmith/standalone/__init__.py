"""Kernels for C++ programs: one .cu file and its header, which nvcc builds with nothing of ours."""
