"""The two gradients of a convolution, from the parts of the forward one."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convsmith.cpu.conv import BLOCK_ELEMENTS, by_group, convolve, finish, windows_of
from convsmith.cpu.windows import boxes, stand_ins
from convsmith.spec.conv import FIRST_OPERAND, INPUT, OUTPUT, WEIGHT, ConvProblem, FpropProblem, WgradProblem
from convsmith.spec.tensor import TensorSpec, channels_last
from convsmith.spec.transposed import has_border, margins, phases_of, with_margins

Arrays = Sequence[NDArray[Any]]


def _finish(problem: ConvProblem, accumulators: NDArray[Any], arrays: Arrays, scalars: Sequence[float]) -> None:
    finish(problem, accumulators, arrays[FIRST_OPERAND:], scalars, arrays[OUTPUT])


def _view(array: NDArray[Any], spec: TensorSpec, offset_bytes: int) -> NDArray[Any]:
    """`spec` slices the sides of the array."""
    first = np.lib.stride_tricks.as_strided(array, (2,), (offset_bytes,))[1:]
    return np.lib.stride_tricks.as_strided(first, spec.shape, [stride * array.itemsize for stride in spec.strides])


def convolve_transposed(problem: FpropProblem, arrays: Arrays, scalars: Sequence[float]) -> None:
    if has_border(problem):
        _finish(problem, _folded_sums(problem, arrays), arrays, scalars)
        return
    for phase, offsets in phases_of(problem):
        views = [arrays[INPUT], *(_view(arrays[i], phase.tensors[i], past) for i, past in offsets.items())]
        if phase.taps:
            convolve(phase, views, scalars)
        else:
            _finish(phase, np.zeros(phase.output.shape, phase.accumulator_type.numpy), views, scalars)


def _folded_sums(problem: FpropProblem, arrays: Arrays) -> NDArray[Any]:
    whole = with_margins(problem)
    accumulators = _view(np.empty(whole.output.size, whole.accumulator_type.numpy), whole.output, 0)
    convolve_transposed(whole, [arrays[INPUT], arrays[WEIGHT], accumulators], ())
    for axis, (before, after) in enumerate(margins(problem), 2):
        size, lines = problem.output.shape[axis], np.moveaxis(accumulators, axis, 0)
        outside = np.r_[-before:0, size : size + after]
        with np.errstate(all="ignore"):
            for line, target in zip(outside, stand_ins(outside, size, problem.padding_mode)[0], strict=True):
                lines[before + target] += lines[before + line]
        accumulators = np.moveaxis(lines[before : before + size], 0, axis)
    return accumulators


def weight_gradient(problem: WgradProblem, arrays: Arrays, scalars: Sequence[float]) -> None:
    x, gradient = (array.transpose(channels_last(array.ndim)) for array in arrays[:OUTPUT])
    groups, dtype, (filters, _, *taps) = problem.groups, problem.accumulator_type.numpy, problem.output.shape
    accumulators = np.zeros((groups, problem.k, problem.gemm_k), dtype)
    room = max(max(BLOCK_ELEMENTS, accumulators.size) // (groups * (problem.gemm_k + problem.k)), 1)
    with np.errstate(all="ignore"):
        for block in boxes(gradient.shape[:-1], room) if problem.pixels else ():
            rows = by_group(windows_of(problem, x, block), groups)
            columns = gradient[block].astype(dtype, order="C").reshape(-1, groups, problem.k).transpose(1, 2, 0)
            accumulators += columns @ rows.astype(dtype, order="C").reshape(groups, -1, problem.gemm_k)
    sums = np.moveaxis(accumulators.reshape(filters, *taps, problem.c), -1, 1)
    _finish(problem, np.flip(sums, tuple(range(2, sums.ndim))) if problem.flip else sums, arrays, scalars)
