"""Small kernels that serve the tuner and the other kernels."""
