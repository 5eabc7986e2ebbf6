"""What sampled outputs of an image filter must be."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convsmith.cpu.filter import weights_of, window_sums
from convsmith.cpu.windows import window_indices
from convsmith.spec.conv import FIRST_OPERAND, INPUT, WEIGHT
from convsmith.spec.filter import FILL, FilterProblem
from convsmith.tuning.reference.conv import ConvReference


class FilterReference(ConvReference):
    _problem: FilterProblem
    _MOST_FILTERS = 2

    def mismatch(self, values: NDArray[Any]) -> str | None:
        if not self._problem.output.dtype.is_integer:
            return super().mismatch(values)
        period = 2.0 ** (8 * self._problem.output.dtype.size_bytes)  # integers wrap
        return super().mismatch(values + period * np.round(((self._low + self._high).ravel() / 2 - values) / period))

    def _limits(self, scalars: Sequence[float]) -> tuple[NDArray[Any], NDArray[Any]]:
        problem, (n, k, *pixel) = self._problem, (index.ravel() for index in self._sites)
        taps, reads, outside = np.ix_(*(np.arange(axis.taps) for axis in problem.axes)), [], []
        for axis, samples, border, tap in zip(problem.axes, pixel, problem.borders, taps, strict=True):
            read, filled = window_indices(axis, samples, border)
            reads.append(read[:, tap])
            outside.append(filled[:, tap])
        windows = self._values(INPUT, *(each.reshape(-1, *[1] * len(taps)) for each in (n, k)), *reads)
        buffers = zip((WEIGHT, len(problem.tensors) - 1), problem.weights, strict=False)
        weights = weights_of(problem, [self._values(b, *np.indices(spec.shape)) for b, spec in buffers], scalars)
        accumulators = window_sums(problem, windows, outside, weights, scalars).ravel()

        gains = [np.abs(table).sum() for table in weights]
        largest = np.prod(np.maximum(gains, 1)) * max(np.abs(windows).max(), abs(np.nan_to_num(scalars[FILL])))
        terms = sum(table.size for table in weights)
        slack = (32 + 2 * terms**0.5) * problem.accumulator_type.unit_roundoff * largest
        accumulators += sum(self._values(FIRST_OPERAND + i, n, k, *pixel) for i in range(len(problem.operands)))
        result = problem.output.dtype
        if result.is_integer:  # each truncation may fall either way
            slack += 1 + (gains[-1 - problem.first_axis] if problem.truncates_between else 0)
            judged = np.abs(accumulators) < 2**53
        else:
            slack += 2 * result.unit_roundoff * np.abs(accumulators) + (2.0**-24 if result.size_bytes == 2 else 0)
            judged = np.isfinite((np.abs(accumulators) + slack).astype(result.numpy).astype(np.float64))
        shape = self._sites[0].shape
        return np.where(judged, accumulators - slack, np.nan).reshape(shape), (accumulators + slack).reshape(shape)
