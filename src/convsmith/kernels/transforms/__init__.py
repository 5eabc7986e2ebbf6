"""Restates a convolution for a family that cannot take it as it is, and adds the launches that this needs."""
