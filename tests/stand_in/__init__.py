"""A stand-in for the CUDA driver and NVRTC, so that the launch path of a GPU runs on a machine that has none.

Kernels run in the emulator. What the driver's documents refuse gets their status code, and what they leave undefined,
such as a race between two streams or a use of freed memory, raises a Finding.
"""
