"""The way from a convolution's accumulators to its output tensor."""
