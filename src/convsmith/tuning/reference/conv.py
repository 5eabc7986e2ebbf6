"""Random operands of any size, and what sampled outputs must be for them, worked out in float64."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convsmith.cpu.elementwise import evaluate, nearest
from convsmith.cpu.windows import window_indices
from convsmith.spec.conv import FIRST_OPERAND, INPUT, WEIGHT, ConvProblem, FpropProblem
from convsmith.spec.dtype import FLOATS, DType
from convsmith.tuning.reference.sampling import Bounded, offsets_in, random_pattern, sample_indices

# What tensor cores may add to a sum's error, by precision or type, relative to the sum of the terms' magnitudes.
SHORTCUT_ERRORS = {"tf32": 2.0**-10, "half": 2.0**-8, "float8_e4m3fn": 2.0**-10}


def sum_error(problem: ConvProblem, length: float) -> float:
    """The most that a sum of random terms may be off, relative to the sum of their magnitudes."""
    # Tensor cores round toward zero, so their error grows faster with the length than that of rounded sums.
    rounding = (32 + 2 * length**0.5) * problem.accumulator_type.unit_roundoff
    return float(
        rounding + SHORTCUT_ERRORS.get(problem.precision, 0) + SHORTCUT_ERRORS.get(problem.input.dtype.name, 0)
    )


class ConvReference(Bounded):
    _PIXELS, _MOST_FILTERS = 96, 40

    def __init__(self, problem: ConvProblem, scalars: Sequence[float]) -> None:
        self._problem, self._tensors = problem, problem.tensors
        random = np.random.default_rng(0)
        # Sums of floats come to about one. An integer sum's scale, if it has one, keeps most results from saturating.
        scales = {INPUT: 1, WEIGHT: self._length**-0.5}
        other = self._length**-0.5 / 100 if problem.accumulator_type.is_integer else 1
        self.patterns = [random_pattern(t.dtype, scales.get(i, other), random) for i, t in enumerate(problem.tensors)]
        images, filters, *sides = problem.output.shape
        n, *pixel = (sample_indices(size, self._PIXELS, random) for size in (images, *sides))
        for samples, size in zip((n, *pixel), (images, *sides), strict=True):
            samples[:2] = 0, size - 1
        k = np.unique([0, filters - 1, *random.integers(filters, size=self._MOST_FILTERS)])
        self._sites = np.broadcast_arrays(n[:, None], k, *(samples[:, None] for samples in pixel))
        self.offsets = offsets_in(problem.output, *self._sites).ravel()
        with np.errstate(all="ignore"):
            self._low, self._high = self._limits(scalars)

    @property
    def _length(self) -> int:
        """Of a sum."""
        return self._problem.gemm_k

    def _limits(self, scalars: Sequence[float]) -> tuple[NDArray[Any], NDArray[Any]]:
        """The least and the most that each sampled output may be."""
        n, k, *pixel = self._sites
        return self._bounds(*self._sums(n[:, 0], k[0], [samples[:, 0] for samples in pixel]), scalars)

    def _sums(self, n: Any, k: Any, pixel: Sequence[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        """The exact sums, and the sums of their terms' magnitudes. `pixel` has the samples along each axis."""
        problem = self._problem
        border = "zeros" if problem.transposed else problem.padding_mode
        c, *taps = np.ix_(*map(np.arange, (problem.c, *(axis.taps for axis in problem.axes))))
        by_sample, inputs, outside = (-1, *[1] * c.ndim), [], np.False_
        for axis, samples, tap in zip(problem.axes, pixel, taps, strict=True):
            read, filled = window_indices(axis, samples, border)
            inputs.append(read[:, tap])
            outside = outside | filled[:, tap]
        weights = [np.flip(tap) for tap in taps] if problem.flip else taps
        accumulators, magnitudes = np.empty((2, len(n), len(k)))
        for group in np.unique(k // problem.k):
            own = k // problem.k == group
            x = self._values(INPUT, n.reshape(by_sample), group * problem.c + c, *inputs)
            x = np.where(outside, problem.padding_value, x).reshape(len(n), -1)
            moved = group if isinstance(problem, FpropProblem) and problem.groups_along_channels else 0
            filters = self._values(
                WEIGHT, k[own].reshape(by_sample) - moved * problem.k, c + moved * problem.c, *weights
            )
            filters = filters.reshape(-1, x.shape[1]).T
            accumulators[:, own], magnitudes[:, own] = x @ filters, np.abs(x) @ np.abs(filters)
        return accumulators, magnitudes

    def _bounds(
        self, accumulators: Any, magnitudes: Any, scalars: Sequence[float]
    ) -> tuple[NDArray[Any], NDArray[Any]]:
        """The epilogue's range over the sums' rounding errors, widened by its own. NaN marks what cannot be judged."""
        problem = self._problem
        accumulator_type, result_type = problem.epilogue_spec.compute_type, problem.output.dtype
        if is_integer := len(problem.epilogue.instructions) - 1 in problem.epilogue_spec.integer_instructions:
            accumulator_type = DType.float64
        if problem.accumulator_type.is_integer:
            accumulators = accumulators.astype(np.int64).astype(np.int32)
        error = sum_error(problem, self._length) * (magnitudes + 1)
        operands = [self._values(FIRST_OPERAND + i, *self._sites) for i in range(len(problem.operands))]
        trials = np.stack([accumulators - error, accumulators, accumulators + error]).astype(accumulator_type.numpy)
        steps = np.broadcast_arrays(
            trials, *evaluate(problem.epilogue, operands, scalars, accumulator_type, accumulators=trials)
        )
        results = steps[-1].astype(np.float64)
        low, high = results.min(axis=0), results.max(axis=0)
        slack = 32 * accumulator_type.unit_roundoff * np.abs(steps).max(axis=(0, 1)) + (high - low)
        if result_type not in FLOATS:
            low, high = (
                nearest(each, result_type).astype(np.float64)
                for each in ((low, high) if is_integer else (low - slack, high + slack))
            )
            return np.where(np.isfinite(slack), low, np.nan), high
        slack += 2 * result_type.unit_roundoff * np.abs(results).max(axis=0) + (
            2.0**-24 if result_type.size_bytes == 2 else 0
        )
        overflows = ~np.isfinite((np.abs(high) + np.abs(low) + slack).astype(result_type.numpy).astype(np.float64))
        return np.where(overflows, np.nan, low - slack), high + slack
