"""Convolution as im2col and a BLAS product, a bounded block of pixels at a time."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from convsmith.cpu.strided import evaluate
from convsmith.cpu.windows import boxes, window_indices
from convsmith.spec.problem import ConvProblem
from convsmith.spec.tensor import CHANNELS_LAST

BLOCK_ELEMENTS = 1 << 19  # of a block's windows and sums together; a block has at least one pixel


def convolve(problem: ConvProblem, arrays: Sequence[NDArray[Any]], numbers: Sequence[float]) -> None:
    """`arrays` match `problem.tensors`."""
    x, weight, y, *operands = (array.transpose(CHANNELS_LAST) for array in arrays)
    sum_type = problem.sum_type
    if problem.flip:
        weight = weight[:, ::-1, ::-1]
    filters = np.asarray(weight, sum_type.numpy, order="C").reshape(problem.groups, problem.k, problem.terms)

    room = max(BLOCK_ELEMENTS // (problem.groups * (problem.terms + problem.k)), 1)
    with np.errstate(all="ignore"):  # infinities and NaN are results like any other
        for block in boxes(y.shape[:3], room):
            windows = _windows(problem, x, block)
            grouped = windows.reshape(*windows.shape[:5], problem.groups, problem.c).transpose(5, 0, 1, 2, 3, 4, 6)
            rows = np.asarray(grouped, sum_type.numpy, order="C").reshape(problem.groups, -1, problem.terms)
            sums = (rows @ filters.transpose(0, 2, 1)).transpose(1, 0, 2).reshape(y[block].shape)
            y[block] = evaluate(
                problem.epilogue, [operand[block] for operand in operands], numbers, sum_type, sums=sums
            )


def _windows(problem: ConvProblem, x: NDArray[Any], block: tuple[slice, ...]) -> NDArray[Any]:
    """N x P x Q x R x S x channels: a view of the input, or of a padded copy of what the block reads."""
    axes, counts = (problem.height, problem.width), [cut.stop - cut.start for cut in block]
    firsts = [cut.start * axis.stride - axis.before for axis, cut in zip(axes, block[1:], strict=True)]
    spans = [(count - 1) * axis.stride + axis.extent for axis, count in zip(axes, counts[1:], strict=True)]
    inside = [slice(max(first, 0), max(first + span, 0)) for first, span in zip(firsts, spans, strict=True)]
    patch = x[block[0], inside[0], inside[1]]
    if list(patch.shape[1:3]) != spans or problem.input.strides[1] not in (0, 1):
        if problem.padding_mode != "zeros" or math.prod(spans) > math.prod(counts[1:]) * problem.taps:
            return _gathered(problem, x, block)
        (top, left), (height, width) = (max(-first, 0) for first in firsts), patch.shape[1:3]
        padded = np.zeros((counts[0], *spans, x.shape[3]), x.dtype)
        padded[:, top : top + height, left : left + width] = patch
        patch = padded
    windows = sliding_window_view(patch, (axes[0].extent, axes[1].extent), (1, 2)).transpose(0, 1, 2, 4, 5, 3)
    return windows[:, :: axes[0].stride, :: axes[1].stride, :: axes[0].dilation, :: axes[1].dilation]


def _gathered(problem: ConvProblem, x: NDArray[Any], block: tuple[slice, ...]) -> NDArray[Any]:
    """The same, for any border, and without room for what a wide stride or dilation skips."""
    images, rows, columns = (np.arange(cut.start, cut.stop) for cut in block)
    h, zero_h = window_indices(problem.height, rows, problem.padding_mode)
    w, zero_w = window_indices(problem.width, columns, problem.padding_mode)
    windows: NDArray[Any] = x[images[:, None, None, None, None], h[:, None, :, None], w[:, None, :]]
    windows.transpose(1, 3, 0, 2, 4, 5)[zero_h] = 0
    windows.transpose(2, 4, 0, 1, 3, 5)[zero_w] = 0
    return windows
