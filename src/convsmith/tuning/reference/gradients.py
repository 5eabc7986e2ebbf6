"""What sampled outputs of the two gradients must be, where they differ from those of a convolution."""

from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convsmith.cpu.windows import boxes, stand_ins, window_indices
from convsmith.spec.conv import GRADIENT, INPUT, FpropProblem, WgradProblem
from convsmith.spec.transposed import margins
from convsmith.tuning.reference.conv import ConvReference

_BLOCK_PIXELS = 1 << 17


class BorderReference(ConvReference):
    """A pixel also takes the accumulators of the padding pixels that were copies of it."""

    _problem: FpropProblem

    def _sums(self, n: Any, k: Any, p: Any, q: Any) -> tuple[NDArray[Any], NDArray[Any]]:
        def aliases(size: int, sides: tuple[int, int], own: Any) -> list[Any]:
            outside = np.r_[-sides[0] : 0, size : size + sides[1]]
            targets = stand_ins(outside, size, self._problem.padding_mode)[0]
            return [[index, *outside[targets == index]] for index in own]

        rows, columns = map(aliases, self._problem.output.shape[2:], margins(self._problem), (p, q))
        sample, h, w = np.array([(i, *site) for i in range(len(n)) for site in product(rows[i], columns[i])]).T
        starts = np.searchsorted(sample, np.arange(len(n)))
        accumulators, magnitudes = (np.add.reduceat(each, starts) for each in super()._sums(n[sample], k, h, w))
        return accumulators, magnitudes


class WgradReference(ConvReference):
    """Each sum runs over every pixel, so few are taken: some filters and taps, at some channels."""

    _problem: WgradProblem
    _PIXELS, _MOST_FILTERS = 6, 2

    @property
    def _length(self) -> int:
        return self._problem.pixels

    def _sums(self, n: Any, k: Any, p: Any, q: Any) -> tuple[NDArray[Any], NDArray[Any]]:
        problem, (images, _, *sides) = self._problem, self._problem.gradient.shape
        accumulators, magnitudes = np.zeros((2, len(n), len(k)))
        taps = (problem.height.taps - 1 - p, problem.width.taps - 1 - q) if problem.flip else (p, q)
        for block in boxes((images, *sides), _BLOCK_PIXELS):
            image, row, column = (np.arange(cut.start, cut.stop) for cut in block)
            h, zero_h = window_indices(problem.height, row, problem.padding_mode)
            w, zero_w = window_indices(problem.width, column, problem.padding_mode)
            for sample, (own, r, s) in enumerate(zip(n, *taps, strict=True)):
                gradient = self._values(GRADIENT, image[:, None, None], own, row[:, None], column)
                gradient = (gradient * ~(zero_h[:, r, None] | zero_w[:, s])).ravel()
                channels = own // problem.k * problem.c + k[:, None, None, None]
                x = self._values(INPUT, image[:, None, None], channels, h[:, r, None], w[:, s]).reshape(len(k), -1)
                accumulators[sample] += x @ gradient
                magnitudes[sample] += np.abs(x) @ np.abs(gradient)
        return accumulators, magnitudes
