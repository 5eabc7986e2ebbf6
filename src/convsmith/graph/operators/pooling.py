"""Pooling, over any number of axes."""

from collections.abc import Callable, Sequence

import numpy as np

from convsmith.errors import InvalidProblem
from convsmith.graph.operator_table import operator
from convsmith.graph.operators.arithmetic import floating
from convsmith.graph.operators.tap_tables import check_table, clipped, positions, spread
from convsmith.graph.operators.windows import Sizes, window_axes
from convsmith.graph.tensor import Taps, Tensor, apply, resample
from convsmith.spec.conv import Axis
from convsmith.spec.dtype import DType
from convsmith.spec.elementwise import Window
from convsmith.spec.sizes import ceil_div, largest, least, most, smallest


def _outputs(axis: Axis, ceil_mode: int) -> int:
    count = (axis.padded - axis.extent + (axis.stride - 1 if ceil_mode else 0)) // axis.stride + 1
    if ceil_mode:  # the last window is dropped if it would start in the padding
        count = least(count, most(count - 1, ceil_div(axis.before + axis.size, axis.stride)))
    check_table(count, 1)
    return count


def _taps_within(firsts: Tensor, axis: Axis, outputs: int, start: int, stop: int) -> Tensor:
    """How many of each window's taps lie from `start` to before `stop`."""

    def below(end: int) -> Tensor:
        return clipped(-apply("floor", (firsts - end) / axis.dilation), 0, axis.taps)

    ends_inside = smallest(stop - ((outputs - 1) * axis.stride - axis.before + axis.extent)) >= 0
    return -below(start) + (axis.taps if ends_inside else below(stop))


def first_taps(x: Tensor, index: int, axis: Axis, ceil_mode: int) -> Taps:
    firsts = positions(x, outputs := _outputs(axis, ceil_mode), DType.float64) * axis.stride - axis.before
    return Taps(index, outputs, firsts, None, Window(axis.taps, axis.dilation))


def _windowed(x: Tensor, axes: Sequence[Axis], ceil_mode: int, counted: Callable[..., Tensor] | None = None) -> Tensor:
    """The maximum, or the sum over how many taps are `counted`. A table holds only the first tap of each window."""
    whole, tables = [], []
    for index, (axis, outputs) in enumerate([(axis, _outputs(axis, ceil_mode)) for axis in axes], 2):
        if (outputs, axis.before) == (1, 0) and axis.taps == axis.size == axis.extent:
            whole.append(index)
        elif (outputs, axis.before, axis.taps) != (axis.size, 0, 1) or (axis.stride > 1 and outputs != 1):
            table = first_taps(x, index, axis, ceil_mode)
            weights = counted and apply("divide", 1, apply("maximum", counted(table.indices, axis, outputs), 1))
            tables.append(table._replace(weights=weights))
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

    def counted(firsts: Tensor, axis: Axis, outputs: int) -> Tensor:
        if divisor is not None:
            return firsts * 0 + axis.taps
        if count_include_pad:
            return _taps_within(firsts, axis, outputs, -axis.before, axis.size + axis.after)
        return _taps_within(firsts, axis, outputs, 0, axis.size)

    average = _windowed(x, axes, ceil_mode, counted)
    return average if divisor is None else average * (int(np.prod(kernel_shape)) / divisor)


@operator("AdaptivePool")
def adaptive_pool(x: Tensor, *, sizes: Sequence[int], average: int) -> Tensor:
    """Our own: PyTorch's pooling of the last axes to given sizes."""
    if not 0 < len(sizes) < x.rank or any(size < 1 for size in (*sizes, *x.shape[-len(sizes) :])):
        raise InvalidProblem(f"shape {x.shape} cannot be pooled to {sizes}")
    lengths = list(zip(x.shape[-len(sizes) :], sizes, strict=True))
    for old, new in lengths:
        check_table(new, 1 if new == 1 else largest(ceil_div(old, new)) + 1)
    whole, tables = [], []
    for axis, (old, new) in enumerate(lengths, x.rank - len(sizes)):
        if new == 1:
            whole.append(axis)
        elif new != old:
            at = positions(x, new)
            starts, stops = at * old / new, ((at + 1) * old + (new - 1)) / new
            lengths_known = (stops - starts).value.data
            taps = largest(ceil_div(old, new)) + bool(old % new) if lengths_known is None else int(lengths_known.max())
            window = spread(starts, taps)
            inside = apply("less", window, stops)
            weights = inside.cast(DType.float64) / (stops - starts) if average else None
            tables.append(Taps(axis, new, apply("where", inside, window, -1), weights))
    return _pooled(x, whole, tables, bool(average))


@operator("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return floating(x).mean(range(2, x.rank)).cast(x.dtype)


@operator("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return x.reduce("maximum", range(2, x.rank)).cast(x.dtype)
