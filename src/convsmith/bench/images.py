"""The benchmark's image filters: one channel, float32, a replicated border."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from convsmith import ndimage


@dataclass(frozen=True)
class ImageFilter:
    height: int
    width: int
    pitch: int
    rows: int
    columns: int
    separable: bool = False

    @property
    def name(self) -> str:
        return f"{self.height}x{self.width}_{self.rows}{'+' if self.separable else 'x'}{self.columns}"

    @property
    def multiply_adds(self) -> int:
        return self.height * self.width * (self.rows + self.columns if self.separable else self.rows * self.columns)

    def call(self) -> tuple[Callable[..., Any], list[Any]]:
        """The function, and random weights for it."""
        shapes = [(self.rows,), (self.columns,)] if self.separable else [(self.rows, self.columns)]
        weights = [np.random.default_rng(seed).standard_normal(shape, np.float32) for seed, shape in enumerate(shapes)]
        return (ndimage.convolve_separable if self.separable else ndimage.convolve), weights


_IMAGES = ((1024, 1111, 1152), (2160, 3840, 3840))
FILTER_SUITES = {
    "filters": [
        ImageFilter(*image, *taps) for image in _IMAGES for taps in ((1, 21), (21, 1), (3, 3), (7, 7), (21, 21))
    ],
    "separable": [ImageFilter(*image, 21, 21, separable=True) for image in _IMAGES],
    # Held out when the cost model is fitted.
    "other-filters": [
        ImageFilter(*image, *taps)
        for image in ((720, 1280, 1280), (3000, 4001, 4001))
        for taps in ((5, 5, False), (11, 11, False), (1, 63, False), (9, 9, True))
    ],
}
