"""A second Device: the generated source, built by the host compiler and run on the CPU under strict checks."""
