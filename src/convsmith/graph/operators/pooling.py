"""Pooling, over any number of axes."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convsmith.errors import InvalidProblem, Unsupported
from convsmith.graph.operators.arithmetic import floating
from convsmith.graph.operators.table import operator
from convsmith.graph.operators.windows import Sizes, window_axes
from convsmith.graph.tensor import Taps, Tensor, resample
from convsmith.spec.conv import Axis
from convsmith.spec.elementwise import Window

_MAX_TABLE_ENTRIES = 1 << 28


def check_table(outputs: int, taps: int) -> None:
    """An operator checks all its axes before it makes a table for any."""
    if outputs * taps > _MAX_TABLE_ENTRIES:
        raise Unsupported(f"it has {outputs} outputs of {taps} taps along one axis; the limit is 2^28 in all")


def grid(firsts: range | NDArray[Any], taps: int, spacing: int = 1) -> NDArray[Any]:
    """A row of coordinates from each of the firsts on."""
    check_table(len(firsts), taps)
    starts = np.arange(firsts.start, firsts.stop, firsts.step) if isinstance(firsts, range) else firsts
    return starts[:, None] + np.arange(taps) * spacing


def _firsts(axis: Axis, ceil_mode: int) -> range:
    """The coordinate of each window's first tap."""
    count = (axis.padded - axis.extent + (axis.stride - 1 if ceil_mode else 0)) // axis.stride + 1
    if ceil_mode and (count - 1) * axis.stride >= axis.before + axis.size:  # it would start in the padding
        count -= 1
    check_table(count, 1)
    return range(-axis.before, count * axis.stride - axis.before, axis.stride)


def _taps_within(firsts: NDArray[Any], axis: Axis, start: int, stop: int) -> NDArray[Any]:
    """How many of each window's taps lie from `start` to before `stop`."""
    below_start, below_stop = (np.clip(-((firsts - end) // axis.dilation), 0, axis.taps) for end in (start, stop))
    return np.asarray(below_stop - below_start)


def _windowed(x: Tensor, axes: Sequence[Axis], ceil_mode: int, counted: Callable[..., Any] | None = None) -> Tensor:
    """The maximum, or the sum over how many taps are `counted`. A table holds only the first tap of each window."""
    whole, tables = [], []
    for index, (axis, firsts) in enumerate([(axis, _firsts(axis, ceil_mode)) for axis in axes], 2):
        if firsts == range(1) and axis.taps == axis.size == axis.extent:
            whole.append(index)
        elif firsts != range(axis.size) or axis.taps > 1:
            column = grid(firsts, 1)
            weights = counted and 1 / np.maximum(counted(column, axis), 1)
            tables.append(Taps(index, column, weights, Window(axis.taps, axis.dilation)))
    return _pooled(x, whole, tables, counted is not None)


def _pooled(x: Tensor, whole: Sequence[int], tables: Sequence[Taps], average: bool) -> Tensor:
    """The `whole` axes have one window that covers them."""
    if average:
        return resample(floating(x).mean(whole).cast(x.dtype) if whole else floating(x), tables, "sum")
    return resample(x.reduce("maximum", whole).cast(x.dtype) if whole else x, tables, "maximum")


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
    return _windowed(x, axes, ceil_mode)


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

    def counted(firsts: NDArray[Any], axis: Axis) -> NDArray[Any]:
        if divisor is not None:
            return np.full(firsts.shape, axis.taps)
        if count_include_pad:
            return _taps_within(firsts, axis, -axis.before, axis.size + axis.after)
        return _taps_within(firsts, axis, 0, axis.size)

    average = _windowed(x, axes, ceil_mode, counted)
    return average if divisor is None else average * (int(np.prod(kernel_shape)) / divisor)


@operator("AdaptivePool")
def adaptive_pool(x: Tensor, *, sizes: Sequence[int], average: int) -> Tensor:
    """Our own: PyTorch's pooling of the last axes to given sizes."""
    if not 0 < len(sizes) < x.rank or min(*sizes, *x.shape[-len(sizes) :]) < 1:
        raise InvalidProblem(f"shape {x.shape} cannot be pooled to {sizes}")
    lengths = list(zip(x.shape[-len(sizes) :], sizes, strict=True))
    for old, new in lengths:
        check_table(new, 1 if new == 1 else -(-old // new) + 1)
    whole, tables = [], []
    for axis, (old, new) in enumerate(lengths, x.rank - len(sizes)):
        if new == 1:
            whole.append(axis)
        elif new != old:
            outputs = grid(range(new), 1)
            starts, stops = outputs * old // new, -(-(outputs + 1) * old // new)
            window = grid(starts[:, 0], int((stops - starts).max()))
            weights = np.ones(window.shape) / (stops - starts) if average else None
            tables.append(Taps(axis, np.where(window < stops, window, -1), weights))
    return _pooled(x, whole, tables, bool(average))


@operator("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return floating(x).mean(range(2, x.rank)).cast(x.dtype)


@operator("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return x.reduce("maximum", range(2, x.rank)).cast(x.dtype)
