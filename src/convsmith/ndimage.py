"""Image filters with the signatures, defaults and results of `scipy.ndimage`, on the input's own device."""

from convsmith.ops.filters.functions import (
    convolve,
    convolve1d,
    convolve_separable,
    correlate,
    correlate1d,
    correlate_separable,
    gaussian_filter,
    gaussian_filter1d,
    laplace,
    sobel,
    uniform_filter,
)

__all__ = [
    "convolve",
    "convolve1d",
    "convolve_separable",
    "correlate",
    "correlate1d",
    "correlate_separable",
    "gaussian_filter",
    "gaussian_filter1d",
    "laplace",
    "sobel",
    "uniform_filter",
]
