"""Convolution as im2col and a BLAS product, a bounded block of pixels at a time."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convsmith.cpu.windows import boxes, window_indices
from convsmith.spec.problem import ConvProblem
from convsmith.spec.tensor import CHANNELS_LAST

BLOCK_ELEMENTS = 1 << 19  # of a block's windows and sums together; a block has at least one pixel


def convolve(problem: ConvProblem, arrays: Sequence[NDArray[Any]], numbers: Sequence[float]) -> None:
    """`arrays` match `problem.tensors`."""
    x, weight, y, *operands = (array.transpose(CHANNELS_LAST) for array in arrays)
    sum_type = problem.input.dtype.sum_type.numpy
    if problem.flip:
        weight = weight[:, ::-1, ::-1]
    filters = weight.astype(sum_type, order="C").reshape(problem.groups, problem.k, problem.terms).transpose(0, 2, 1)

    room = max(BLOCK_ELEMENTS // (problem.groups * (problem.terms + problem.k)), 1)
    with np.errstate(all="ignore"):  # infinities and NaN are results like any other
        for block in boxes(y.shape[:3], room):
            windows = _windows(problem, x, block).reshape(-1, problem.taps, problem.groups, problem.c)
            rows = np.asarray(windows.transpose(2, 0, 1, 3), sum_type, order="C")
            sums = rows.reshape(problem.groups, -1, problem.terms) @ filters
            sums = sums.transpose(1, 0, 2).reshape(y[block].shape)
            y[block] = problem.epilogue.values(sums, [operand[block] for operand in operands], numbers)[-1]


def _windows(problem: ConvProblem, x: NDArray[Any], block: tuple[slice, ...]) -> NDArray[Any]:
    """N x P x Q x R x S x channels."""
    images, rows, columns = (np.arange(cut.start, cut.stop) for cut in block)
    h, zero_h = window_indices(problem.height, rows, problem.padding_mode)
    w, zero_w = window_indices(problem.width, columns, problem.padding_mode)
    windows: NDArray[Any] = x[images[:, None, None, None, None], h[:, None, :, None], w[:, None, :]]
    windows.transpose(1, 3, 0, 2, 4, 5)[zero_h] = 0
    windows.transpose(2, 4, 0, 1, 3, 5)[zero_w] = 0
    return windows
