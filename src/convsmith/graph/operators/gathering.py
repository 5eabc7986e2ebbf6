"""Gathers and scatters by tensors of indices.

Each restates its indexed axes as one axis of slots. A gather is then a Resample with a table that a launch computes,
and a scatter sorts its slots and applies each one's updates in their given order.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from convsmith.errors import InvalidProblem
from convsmith.graph.operator_table import chosen, listed, operator
from convsmith.graph.operators.arithmetic import equal, less
from convsmith.graph.operators.indexing import gather
from convsmith.graph.operators.ordering import order_along, ordered
from convsmith.graph.tensor import Taps, Tensor, apply, concat, resample
from convsmith.spec.dtype import DType
from convsmith.spec.ordered import REPLACE
from convsmith.spec.sizes import is_open
from convsmith.spec.tensor import broadcast, dense_strides

_REDUCTIONS = {"none": REPLACE, "add": "add", "mul": "multiply", "max": "maximum", "min": "minimum"}


def counting_along(like: Tensor, axis: int, count: int, rank: int) -> Tensor:
    return like.builder.counting(count, DType.int64).reshape(*(count if each == axis else 1 for each in range(rank)))


def slots_of(indices: Sequence[Tensor], sizes: Sequence[int], are_valid: Sequence[int] = ()) -> Tensor:
    """The row-major place that the indices name, or -1 if one is out of range. A negative index counts from the end."""
    terms, checks = [], []
    for number, (index, size, stride) in enumerate(zip(indices, sizes, dense_strides(sizes), strict=True)):
        if not index.dtype.is_integer:
            raise InvalidProblem(f"its indices have type {index.dtype}; they must be integers")
        if number not in are_valid:
            index = apply("where", less(index, 0), index.cast(DType.int64) + size, index, dtype=DType.int64)
            checks.append(less(-1, index) * less(index, size))
            if (known := checks[-1].value.data) is not None and not known.all():
                raise InvalidProblem(f"one of its indices is out of range for an axis of length {size}")
        terms.append(index * stride if stride != 1 else index)
    # What is not constant comes first, so that no sum of constants is stored at the full size.
    first, *rest = sorted(terms, key=lambda term: term.value.data is not None)
    total = sum(rest, first)
    for check in (each for each in checks if each.value.data is None):
        total = apply("where", check, total, -1)
    return total


def _taken(rows: Tensor, slots: Tensor) -> Tensor:
    """Along the middle of three axes."""
    table = slots.reshape(slots.value.size, 1)
    return resample(rows, [Taps(1, slots.value.size, table)], "copy", 0 if rows.dtype.is_integer else np.nan)


@operator("Index")
def indexed(x: Tensor, *indices: Tensor, axis: int = 0, are_valid: Sequence[int] = ()) -> Tensor:
    """Our own: NumPy's indexing of adjacent axes, from `axis` on, by tensors that broadcast together."""
    before, sizes, after = x.shape[:axis], x.shape[axis : axis + len(indices)], x.shape[axis + len(indices) :]
    slots = slots_of(indices, sizes, are_valid)
    return _taken(x.reshape(*map(math.prod, (before, sizes, after))), slots).reshape(*before, *slots.shape, *after)


@operator("IndexPut")
def updated(
    x: Tensor, updates: Tensor, *indices: Tensor, reduction: str = "none", are_valid: Sequence[int] = ()
) -> Tensor:
    """Our own: a copy of x with updates, applied in their order, at what the indices name on its first axes."""
    sizes, after, function = (
        x.shape[: len(indices)],
        x.shape[len(indices) :],
        chosen("reduction", reduction, _REDUCTIONS),
    )
    slots = slots_of(indices, sizes, are_valid)
    if broadcast(updates.shape, wanted := (*slots.shape, *after)) != wanted:
        raise InvalidProblem(f"its updates have shape {updates.shape}; they must broadcast to {wanted}")
    if not (count := slots.value.size) or not x.value.size:
        return x
    rows = x.reshape(math.prod(sizes), math.prod(after))
    updates, slots = updates.expand(*wanted).reshape(count, rows.shape[1]), slots.reshape(count)
    if function == REPLACE and slots.value.data is not None and not is_open(rows.shape[0]):
        # This is an assignment to a slice. As a selection, it fuses with its neighbours.
        sources = np.full(rows.shape[0], -1)
        (inside,) = np.nonzero((slots.value.data >= 0) & (slots.value.data < len(sources)))
        np.maximum.at(sources, slots.value.data[inside], inside)
        placed = _taken(updates.with_rank(3), x.builder.constant(sources)).reshape(*rows.shape)
        return apply("where", x.builder.constant(sources[:, None] >= 0), placed, rows, dtype=x.dtype).reshape(*x.shape)
    function = "maximum" if (function, x.dtype) == ("add", DType.bool) else function
    order = order_along(slots, axis=0, count=count, descending=0)
    in_order = indexed(slots, order, are_valid=[0])
    return ordered("scatter", function, rows.shape, x.dtype, rows, updates, in_order, order).reshape(*x.shape)


def _each_axis(x: Tensor, indices: Tensor, axis: int) -> tuple[list[Tensor], list[int]]:
    """An index for every axis, and those that need no check."""
    axis = x.axis(axis)
    others = [each for each in range(x.rank) if each != axis]
    if indices.rank != x.rank or any(indices.shape[each] > x.shape[each] for each in others):
        raise InvalidProblem(f"indices of shape {indices.shape} do not suit an input of shape {x.shape}")
    return [indices if a == axis else counting_along(x, a, n, x.rank) for a, n in enumerate(indices.shape)], others


@operator("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    each, others = _each_axis(x, indices, axis)
    return indexed(x, *each, are_valid=others)


@operator("Scatter")
@operator("ScatterElements")
def scatter_elements(x: Tensor, indices: Tensor, updates: Tensor, axis: int = 0, reduction: str = "none") -> Tensor:
    each, others = _each_axis(x, indices, axis)
    return updated(x, updates, *each, reduction=reduction, are_valid=others)


def _columns(indices: Tensor) -> list[Tensor]:
    return [indices.slice(-1, at, at + 1).reshape(*indices.shape[:-1]) for at in range(indices.shape[-1])]


@operator("GatherND")
def gather_nd(x: Tensor, indices: Tensor, batch_dims: int = 0) -> Tensor:
    if not 0 < indices.shape[-1] <= x.rank - batch_dims or indices.shape[:batch_dims] != x.shape[:batch_dims]:
        raise InvalidProblem(f"indices of shape {indices.shape} do not suit an input of shape {x.shape}")
    batch = [counting_along(x, axis, x.shape[axis], indices.rank - 1) for axis in range(batch_dims)]
    return indexed(x, *batch, *_columns(indices), are_valid=range(batch_dims))


@operator("ScatterND")
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, reduction: str = "none") -> Tensor:
    return updated(x, updates, *_columns(indices), reduction=reduction)


@operator("TopK", static=("k",))
def top_k(x: Tensor, k: Any, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[Tensor, Tensor]:
    order = order_along(x, axis=axis, count=listed(k)[0], descending=largest)
    return indexed(x, *_each_axis(x, order, axis)[0], are_valid=range(x.rank)), order


@operator("Compact", static=("total",))
def compacted(x: Tensor, counts: Tensor, total: Any) -> Tensor:
    """Our own: NonZero, given the results of RunningCount. The nth such element is where the count first exceeds n."""
    found, rows = ordered("search", "", (total,), DType.int64, counts).reshape(1, total), []
    for axis, (size, stride) in enumerate(zip(x.shape, dense_strides(x.shape), strict=True)):
        index = found if axis == x.rank - 1 else found / stride
        rows.append(index - index / size * size if axis else index)
    return concat(rows, 0) if rows else x.builder.constant(0, DType.int64).expand(0, total)


@operator("SelectedBoxes")
def selected_boxes(kept: Tensor, places: Tensor) -> Tensor:
    """Our own: NonMaxSuppression's result, from that of Suppress and the places in it that are not -1."""
    rows = _columns(places.permute(1, 0))
    return concat(
        [each.reshape(places.shape[1], 1) for each in (*rows[:2], indexed(kept, *rows, are_valid=range(3)))], 1
    )


@operator("Compressed")
def compressed(x: Tensor, places: Tensor, axis: int | None = None) -> Tensor:
    """Our own: Compress, given NonZero of its condition."""
    return gather(x.reshape(x.value.size) if axis is None else x, places.reshape(places.shape[1]), axis or 0)


@operator("OneHot", static=("depth",))
def one_hot(indices: Tensor, depth: Any, values: Tensor, axis: int = -1) -> Tensor:
    axis, classes = indices.axis(axis, 1), math.floor(listed(depth)[0])
    index = indices.cast(DType.int64).reshape(*indices.shape[:axis], 1, *indices.shape[axis:])
    is_hot = equal(
        apply("where", less(index, 0), index + classes, index), counting_along(index, axis, classes, index.rank)
    )
    return apply("where", is_hot, values.slice(0, 1, 2).reshape(), values.slice(0, 0, 1).reshape())


@operator("EyeLike", reads_values=False)
def eye_like(x: Tensor, dtype: str | None = None, k: int = 0) -> Tensor:
    if x.rank != 2:
        raise InvalidProblem(f"its input has shape {x.shape}; it must be a matrix")
    rows, columns = (counting_along(x, axis, size, 2) for axis, size in enumerate(x.shape))
    return equal(rows + k, columns).cast(DType[dtype] if dtype else x.dtype)
