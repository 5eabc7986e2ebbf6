"""Image filters, from SciPy's arguments to a pipeline of passes."""
