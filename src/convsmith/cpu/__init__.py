"""The CPU device: a NumPy function for each kind of problem."""
