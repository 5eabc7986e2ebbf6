"""Pooling, over any number of axes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convsmith.errors import InvalidProblem, Unsupported
from convsmith.graph.operators.arithmetic import floating
from convsmith.graph.operators.table import operator
from convsmith.graph.operators.windows import Sizes, window_axes
from convsmith.graph.tensor import Tensor, resample
from convsmith.spec.problem import Axis

_MAX_TABLE_ENTRIES = 1 << 28


def grid(firsts: range | NDArray[Any], taps: int, spacing: int = 1) -> NDArray[Any]:
    """A row of coordinates from each of the firsts on."""
    if len(firsts) * taps > _MAX_TABLE_ENTRIES:
        raise Unsupported(f"it has {len(firsts)} windows of {taps} along one axis; the limit is 2^28 in all")
    starts = np.arange(firsts.start, firsts.stop, firsts.step) if isinstance(firsts, range) else firsts
    return starts[:, None] + np.arange(taps) * spacing


def _windows(axis: Axis, ceil_mode: int) -> NDArray[Any]:
    count = (axis.padded - axis.extent + bool(ceil_mode) * (axis.stride - 1)) // axis.stride + 1
    if ceil_mode and (count - 1) * axis.stride >= axis.before + axis.size:  # it would start in the padding
        count -= 1
    return grid(range(-axis.before, count * axis.stride - axis.before, axis.stride), axis.taps, axis.dilation)


def _pooled(x: Tensor, windows: Sequence[NDArray[Any]], counted: Sequence[NDArray[Any]] | None) -> Tensor:
    """Of the last axes: the maximum, or the sum over how many taps are `counted`."""
    whole, tables = [], []
    for index, window in enumerate(windows):
        axis = x.rank - len(windows) + index
        if np.array_equal(window, np.arange(x.shape[axis])[None]):
            whole.append(axis)
        elif not np.array_equal(window, np.arange(x.shape[axis])[:, None]):
            counts = None if counted is None else np.maximum(counted[index].sum(axis=1, keepdims=True), 1)
            tables.append((axis, window, None if counts is None else np.ones(window.shape) / counts))
    if counted is None:
        return resample(x.total("maximum", whole).cast(x.dtype) if whole else x, tables, "maximum")
    return resample(floating(x).mean(whole).cast(x.dtype) if whole else floating(x), tables, "sum")


@operator("MaxPool")
def max_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sizes = None,
    pads: Sizes = None,
    storage_order: int = 0,
    strides: Sizes = None,
) -> Tensor:
    axes = window_axes(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad, bool(ceil_mode))
    return _pooled(x, [_windows(axis, ceil_mode) for axis in axes], None)


@operator("AveragePool")
def average_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sizes = None,
    pads: Sizes = None,
    strides: Sizes = None,
    divisor: int | None = None,
) -> Tensor:
    """The overhang of `ceil_mode` never counts. `divisor` is our own."""
    axes = window_axes(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad, bool(ceil_mode))
    windows = [_windows(axis, ceil_mode) for axis in axes]
    if divisor is not None:
        return _pooled(x, windows, [np.ones(w.shape) for w in windows]) * (int(np.prod(kernel_shape)) / divisor)
    counted = [
        window < axis.size + axis.after if count_include_pad else (window >= 0) & (window < axis.size)
        for axis, window in zip(axes, windows, strict=True)
    ]
    return _pooled(x, windows, counted)


@operator("AdaptivePool")
def adaptive_pool(x: Tensor, *, sizes: Sequence[int], average: int) -> Tensor:
    """Our own: PyTorch's pooling of the last axes to given sizes."""
    if not 0 < len(sizes) < x.rank or min(*sizes, *x.shape[-len(sizes) :]) < 1:
        raise InvalidProblem(f"shape {x.shape} cannot be pooled to {sizes}")
    windows = []
    for old, new in zip(x.shape[-len(sizes) :], sizes, strict=True):
        outputs = grid(range(new), 1)
        starts, stops = outputs * old // new, -(-(outputs + 1) * old // new)
        window = grid(starts[:, 0], int((stops - starts).max()))
        windows.append(np.where(window < stops, window, -1))
    return _pooled(x, windows, [window >= 0 for window in windows] if average else None)


@operator("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return floating(x).mean(range(2, x.rank)).cast(x.dtype)


@operator("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return x.total("maximum", range(2, x.rank)).cast(x.dtype)
