"""Direct convolution on input tiles with their halos, for layers with too few channels to fill a GEMM tile."""
