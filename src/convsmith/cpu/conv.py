"""Convolution as im2col and a BLAS product, a bounded block of pixels at a time."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convsmith.spec.problem import Axis, ConvProblem
from convsmith.spec.tensor import CHANNELS_LAST

BLOCK_ELEMENTS = 1 << 19  # of a block's windows and sums together; a block has at least one pixel


def window_indices(axis: Axis, outputs: NDArray[Any], padding_mode: str) -> tuple[NDArray[Any], NDArray[Any]]:
    """For each of the outputs and each tap: the input coordinate to read, and whether a zero replaces the value."""
    wanted = outputs[:, None] * axis.stride + np.arange(axis.taps) * axis.dilation - axis.before
    last = axis.size - 1
    if padding_mode == "reflect":
        read = last - np.abs(last - np.abs(wanted))
    elif padding_mode == "circular":
        read = wanted % axis.size
    else:
        read = np.clip(wanted, 0, last)
    return read, (read != wanted) & (padding_mode == "zeros")


def convolve(problem: ConvProblem, arrays: Sequence[NDArray[Any]], numbers: Sequence[float]) -> None:
    """`arrays` match `problem.tensors`."""
    x, weight, y, *operands = (array.transpose(CHANNELS_LAST) for array in arrays)
    sum_type = problem.input.dtype.sum_type.numpy
    if problem.flip:
        weight = weight[:, ::-1, ::-1]
    filters = weight.astype(sum_type, order="C").reshape(problem.groups, problem.k, problem.terms).transpose(0, 2, 1)

    with np.errstate(all="ignore"):  # infinities and NaN are results like any other
        for block in _blocks(problem):
            windows = _windows(problem, x, block).reshape(-1, problem.taps, problem.groups, problem.c)
            rows = np.asarray(windows.transpose(2, 0, 1, 3), sum_type, order="C")
            sums = rows.reshape(problem.groups, -1, problem.terms) @ filters
            sums = sums.transpose(1, 0, 2).reshape(y[block].shape)
            y[block] = problem.epilogue.values(sums, [operand[block] for operand in operands], numbers)[-1]


def _blocks(problem: ConvProblem) -> Iterator[tuple[slice, ...]]:
    """Boxes of images, rows and columns that cover the output."""
    room = max(BLOCK_ELEMENTS // (problem.groups * (problem.terms + problem.k)), 1)
    cuts = []
    for size in (problem.width.outputs, problem.height.outputs, problem.output.shape[0]):
        step = min(room, size)
        cuts.append([slice(start, min(start + step, size)) for start in range(0, size, step)])
        room //= step
    return product(*reversed(cuts))


def _windows(problem: ConvProblem, x: NDArray[Any], block: tuple[slice, ...]) -> NDArray[Any]:
    """N x P x Q x R x S x channels."""
    images, rows, columns = (np.arange(cut.start, cut.stop) for cut in block)
    h, zero_h = window_indices(problem.height, rows, problem.padding_mode)
    w, zero_w = window_indices(problem.width, columns, problem.padding_mode)
    windows: NDArray[Any] = x[images[:, None, None, None, None], h[:, None, :, None], w[:, None, :]]
    windows.transpose(1, 3, 0, 2, 4, 5)[zero_h] = 0
    windows.transpose(2, 4, 0, 1, 3, 5)[zero_w] = 0
    return windows
