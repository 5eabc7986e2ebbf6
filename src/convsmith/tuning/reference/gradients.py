"""What sampled outputs of the two gradients must be, where they differ from those of a convolution."""

from collections.abc import Sequence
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

    def _sums(self, n: Any, k: Any, pixel: Sequence[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        def aliases(size: int, sides: tuple[int, int], own: Any) -> list[Any]:
            outside = np.r_[-sides[0] : 0, size : size + sides[1]]
            targets = stand_ins(outside, size, self._problem.padding_mode)[0]
            return [[index, *outside[targets == index]] for index in own]

        along = zip(*map(aliases, self._problem.output.shape[2:], margins(self._problem), pixel), strict=True)
        sample, *sites = np.array([(i, *site) for i, own in enumerate(along) for site in product(*own)]).T
        starts = np.searchsorted(sample, np.arange(len(n)))
        accumulators, magnitudes = (np.add.reduceat(each, starts) for each in super()._sums(n[sample], k, sites))
        return accumulators, magnitudes


class WgradReference(ConvReference):
    """Each sum runs over every pixel, so few are taken: some filters and taps, at some channels."""

    _problem: WgradProblem
    _PIXELS, _MOST_FILTERS = 6, 2

    @property
    def _length(self) -> int:
        return self._problem.pixels

    def _sums(self, n: Any, k: Any, pixel: Sequence[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        problem, (images, _, *sides) = self._problem, self._problem.gradient.shape
        accumulators, magnitudes = np.zeros((2, len(n), len(k)))
        taps = [axis.taps - 1 - own if problem.flip else own for axis, own in zip(problem.axes, pixel, strict=True)]
        for block in boxes((images, *sides), _BLOCK_PIXELS):
            image, *outputs = np.ix_(*(np.arange(cut.start, cut.stop) for cut in block))
            windows = [
                [each.reshape(*own.shape, -1) for each in window_indices(axis, own.ravel(), problem.padding_mode)]
                for axis, own in zip(problem.axes, outputs, strict=True)
            ]
            for sample, (own, *tap) in enumerate(zip(n, *taps, strict=True)):
                gradient, inputs = self._values(GRADIENT, image, own, *outputs), []
                for (read, filled), index in zip(windows, tap, strict=True):
                    gradient = gradient * ~filled[..., index]
                    inputs.append(read[..., index])
                channels = own // problem.k * problem.c + k.reshape(-1, *[1] * image.ndim)
                x, gradient = self._values(INPUT, image, channels, *inputs).reshape(len(k), -1), gradient.ravel()
                accumulators[sample] += x @ gradient
                magnitudes[sample] += np.abs(x) @ np.abs(gradient)
        return accumulators, magnitudes
