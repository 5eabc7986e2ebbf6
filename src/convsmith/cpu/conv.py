"""Convolution as im2col and a BLAS product, a bounded block of pixels at a time."""

import math
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from convsmith.cpu.elementwise import evaluate, nearest
from convsmith.cpu.windows import boxes, window_indices
from convsmith.spec.conv import ConvProblem, FpropProblem
from convsmith.spec.dtype import FLOATS, DType
from convsmith.spec.tensor import channels_last

BLOCK_ELEMENTS = 1 << 19  # of a block's windows and accumulators together; a block has at least one pixel
_own = threading.local()


def _scratch(count: int, dtype: np.dtype[Any]) -> NDArray[Any]:
    """This thread's, and kept: fresh memory comes a page at a time, which takes longer than filling it."""
    if count > BLOCK_ELEMENTS:
        return np.empty(count, dtype)
    if getattr(_own, "memory", np.empty(0)).size < count * dtype.itemsize:
        _own.memory = np.empty(BLOCK_ELEMENTS * dtype.itemsize, np.uint8)
    memory: NDArray[Any] = _own.memory[: count * dtype.itemsize]
    return memory.view(dtype)


def _product_type(problem: ConvProblem) -> DType:
    """BLAS has only floats, and one that can hold every partial sum of integers is exact."""
    if not problem.accumulator_type.is_integer:
        return problem.accumulator_type
    return DType.float32 if problem.largest_accumulator <= 2**24 else DType.float64


def finish(
    problem: ConvProblem,
    accumulators: NDArray[Any],
    operands: Sequence[NDArray[Any]],
    scalars: Sequence[float],
    result: Any,
) -> None:
    """Applies the epilogue to the accumulators, which it may overwrite, and stores the result."""
    spec = problem.epilogue_spec
    values = evaluate(
        problem.epilogue,
        operands,
        scalars,
        spec.compute_type,
        accumulators=accumulators,
        out=result,
        integers=spec.integer_instructions,
    )[-1]
    if values is not result:
        with np.errstate(all="ignore"):
            result[...] = values if problem.output.dtype in FLOATS else nearest(values, problem.output.dtype)


def convolve(problem: FpropProblem, arrays: Sequence[NDArray[Any]], scalars: Sequence[float]) -> None:
    """`arrays` match `problem.tensors`."""
    x, weight, y, *operands = (array.transpose(channels_last(array.ndim)) for array in arrays)
    accumulator_type, groups, terms = _product_type(problem), problem.groups, problem.gemm_k
    if problem.flip:
        weight = np.flip(weight, tuple(range(1, weight.ndim - 1)))
    if problem.groups_along_channels:
        weight = by_group(weight, groups)
    filters = np.asarray(weight, accumulator_type.numpy, order="C").reshape(groups, problem.k, terms).transpose(0, 2, 1)
    apart = not any(np.may_share_memory(y, operand) for operand in operands)

    with np.errstate(all="ignore"):  # infinities and NaN are results like any other
        for block in boxes(y.shape[:-1], max(BLOCK_ELEMENTS // (groups * (terms + problem.k)), 1)):
            rows, result = windows_of(problem, x, block), y[block]
            scratch = _scratch(rows.size + result.size, accumulator_type.numpy)
            if rows.dtype != accumulator_type.numpy or not rows.flags.c_contiguous or groups > 1:
                grouped = by_group(rows, groups)
                np.copyto(rows := scratch[: rows.size].reshape(grouped.shape), grouped)
            direct = apart and result.dtype == accumulator_type.numpy and result.flags.c_contiguous
            accumulators = result if direct else scratch[rows.size :].reshape(result.shape)
            np.matmul(
                rows.reshape(groups, -1, terms), filters, out=accumulators.reshape(-1, groups, problem.k).swapaxes(0, 1)
            )
            if problem.accumulator_type.is_integer:
                accumulators = accumulators.astype(np.int64 if accumulator_type is DType.float64 else np.int32).astype(
                    np.int32, copy=False
                )
            finish(problem, accumulators, [each[block] for each in operands], scalars, result)


def by_group(array: NDArray[Any], groups: int) -> NDArray[Any]:
    """Cuts the last axis, of channels, into groups, and makes those the first axis."""
    return np.moveaxis(array.reshape(*array.shape[:-1], groups, -1), -2, 0)


def windows_of(problem: ConvProblem, x: NDArray[Any], block: tuple[slice, ...]) -> NDArray[Any]:
    """Images x outputs x taps x channels: a view of the input, or of a padded copy of what the block reads."""
    axes, counts = problem.axes, [cut.stop - cut.start for cut in block]
    firsts = [cut.start * axis.stride - axis.before for axis, cut in zip(axes, block[1:], strict=True)]
    spans = [(count - 1) * axis.stride + axis.extent for axis, count in zip(axes, counts[1:], strict=True)]
    inside = [slice(max(first, 0), max(first + span, 0)) for first, span in zip(firsts, spans, strict=True)]
    patch = x[block[0], *inside]
    if list(patch.shape[1:-1]) != spans or problem.input.strides[1] not in (0, 1):
        if problem.padding_mode != "zeros" or math.prod(spans) > math.prod(counts[1:]) * problem.taps:
            return _gathered(problem, x, block)
        starts = [max(-first, 0) for first in firsts]
        padded = np.full((counts[0], *spans, x.shape[-1]), problem.padding_value, x.dtype)
        padded[:, *(slice(start, start + side) for start, side in zip(starts, patch.shape[1:], strict=False))] = patch
        patch = padded
    image, *sides, channel = patch.strides
    to_window = [side * axis.stride for side, axis in zip(sides, axes, strict=True)]
    to_tap = [side * axis.dilation for side, axis in zip(sides, axes, strict=True)]
    shape = (*counts, *(axis.taps for axis in axes), x.shape[-1])
    return as_strided(patch, shape, (image, *to_window, *to_tap, channel))


def _gathered(problem: ConvProblem, x: NDArray[Any], block: tuple[slice, ...]) -> NDArray[Any]:
    """The same, for any border, and without room for what a wide stride or dilation skips."""
    (images, *outputs), rank = (np.arange(cut.start, cut.stop) for cut in block), len(problem.axes)
    indices, fills = [images.reshape(-1, *[1] * 2 * rank)], []
    for place, (axis, own) in enumerate(zip(problem.axes, outputs, strict=True), 1):
        read, filled = window_indices(axis, own, problem.padding_mode)
        indices.append(np.expand_dims(read, [i for i in range(1 + 2 * rank) if i not in (place, place + rank)]))
        fills.append(filled)
    windows: NDArray[Any] = x[*indices]
    for place, filled in enumerate(fills, 1):
        np.moveaxis(windows, (place, place + rank), (0, 1))[filled] = problem.padding_value
    return windows
