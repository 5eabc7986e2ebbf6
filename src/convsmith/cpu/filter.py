"""Image filters as sums of shifted blocks, a bounded block of pixels at a time."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convsmith.cpu.elementwise import evaluate
from convsmith.cpu.windows import boxes, stand_ins
from convsmith.spec.dtype import DType
from convsmith.spec.filter import FILL, NUDGE, FilterProblem

BLOCK_ELEMENTS = 1 << 16  # of the result; a block and its halo should stay in the processor's cache


def filter_planes(problem: FilterProblem, arrays: Sequence[NDArray[Any]], scalars: Sequence[float]) -> None:
    """`arrays` match `problem.tensors`."""
    x, weight, y, *others = arrays
    operands, weights = others[: len(problem.operands)], [weight, *others[len(problem.operands) :]]
    taps = weights_of(problem, weights, scalars)
    for block in boxes(y.shape, BLOCK_ELEMENTS):
        reads, outside = zip(
            *(
                stand_ins(np.arange(cut.start, cut.stop + axis.taps - 1) - axis.before, axis.size, border)
                for cut, axis, border in zip(block[2:], problem.axes, problem.borders, strict=True)
            ),
            strict=True,
        )
        patch: Any = (..., *np.ix_(*reads))
        padded = x[block[:2]][patch].astype(problem.accumulator_type.numpy)
        with np.errstate(all="ignore"):  # infinities and NaN are results like any other
            accumulators = window_sums(
                problem, padded, np.meshgrid(*outside, indexing="ij", sparse=True), taps, scalars
            )
            if problem.output.dtype.is_integer:
                accumulators = _truncated(accumulators, scalars).astype(accumulators.dtype)
            results = evaluate(
                problem.epilogue,
                [operand[block] for operand in operands],
                (),
                problem.accumulator_type,
                accumulators=accumulators,
            )[-1]
            y[block] = _truncated(results, None) if problem.output.dtype.is_integer else results


def weights_of(problem: FilterProblem, arrays: Sequence[NDArray[Any]], scalars: Sequence[float]) -> list[NDArray[Any]]:
    """Each of the problem's weights as a table, the right way round."""
    tables = (
        np.reshape(scalars[taken.start : taken.stop], spec.shape[2:]) if taken else array[0, 0]
        for spec, array, taken in zip(problem.weights, arrays, problem.weight_scalars, strict=True)
    )
    return [(np.flip(table) if problem.flip else table).astype(problem.accumulator_type.numpy) for table in tables]


def window_sums(
    problem: FilterProblem,
    padded: NDArray[Any],
    outside: Sequence[NDArray[Any]],
    weights: Sequence[NDArray[Any]],
    scalars: Sequence[float],
) -> NDArray[Any]:
    """Over the last axes of `padded`. For each of those, `outside` marks the places that hold the fill value."""
    fill = padded.dtype.type(scalars[FILL])
    padded = np.where(reduce(np.logical_or, outside), fill, padded)
    if len(weights) == 1:
        return _correlated(padded, weights[0], problem.skips_zeros)
    middle = _correlated(padded, weights[problem.first_axis], False)
    if problem.truncates_between:
        middle = _truncated(middle, scalars).astype(problem.output.dtype.numpy).astype(padded.dtype)
    second = 1 - problem.first_axis
    return _correlated(np.where(outside[second], fill, middle), weights[second], False)


def _correlated(padded: NDArray[Any], weights: NDArray[Any], skips_zeros: bool) -> NDArray[Any]:
    sides = [size - taps + 1 for size, taps in zip(padded.shape[-weights.ndim :], weights.shape, strict=True)]
    accumulators = np.zeros((*padded.shape[: -weights.ndim], *sides), padded.dtype)
    for tap, weight in np.ndenumerate(weights):
        if weight or not skips_zeros:
            shifted: Any = (..., *(slice(at, at + side) for at, side in zip(tap, sides, strict=True)))
            accumulators += weight * padded[shifted]
    return accumulators


def _truncated(accumulators: NDArray[Any], scalars: Sequence[float] | None) -> NDArray[Any]:
    return (accumulators + accumulators * scalars[NUDGE] if scalars else accumulators).astype(DType.int64.numpy)
