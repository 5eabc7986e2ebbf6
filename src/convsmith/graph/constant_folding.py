"""Folds a node whose inputs are all known. It runs as each node is added, since shapes may depend on the result."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convsmith.cpu import elementwise, ordered
from convsmith.graph.ir import Attend, Compute, Concat, Convolve, Node, Ordered, Resample, WeightGradient
from convsmith.graph.size_arrays import computed, holds_sizes
from convsmith.graph.views import Reshape, Slice
from convsmith.spec.formulas import COPY
from convsmith.spec.sizes import is_open

MAX_FOLDED_BYTES = 1 << 31


def uniform_result(node: Node) -> NDArray[Any] | None:
    """Of a node that is empty, or that only pads what is empty. Its open axes have a length of one."""
    op, result = node.op, node.result
    shape = [1 if is_open(size) else size for size in result.shape]
    if 0 in shape:
        return np.empty(shape, result.dtype.numpy)
    if isinstance(op, Resample) and not node.inputs[0].size:
        return np.broadcast_to(elementwise.downcast(op.start, result.dtype), shape)
    return None


def fold(node: Node) -> NDArray[Any] | None:
    op, result, arrays = node.op, node.result, [value.data for value in node.inputs if value.data is not None]
    numbers = (*result.shape, *(op.formula.scalars if isinstance(op, Compute) else ()))
    if any(map(is_open, (*numbers, op.start) if isinstance(op, Slice) else numbers)):
        return None
    if (
        len(arrays) < len(node.inputs)
        or node.factors
        or (isinstance(op, Resample) and op.combine in ("argmax", "route"))
    ):
        return None
    assert not isinstance(op, Convolve | WeightGradient | Attend)
    if isinstance(op, Ordered):
        if op.kind == "advance" or any(map(holds_sizes, arrays)):
            return None
        return ordered.computed(op.kind, op.function, op.compute_type, result.shape, result.dtype, *arrays)
    if any(map(holds_sizes, arrays)):
        return _with_sizes(node, arrays)
    # A broadcast constant takes no room, but what is computed from it may; that is then left to the device.
    copies = isinstance(op, Compute | Resample | Concat) or (isinstance(op, Reshape) and 0 in arrays[0].strides)
    sizes = [value.size for value in (result, *node.inputs)]
    if isinstance(op, Compute) and not op.axes:  # which keeps what all its operands repeat
        sizes = [math.prod(np.broadcast_shapes(*(elementwise.unbroadcast(array).shape for array in arrays)))]
    if copies and arrays and max(sizes) * 4 > MAX_FOLDED_BYTES:
        return None

    if isinstance(op, Compute):
        values = elementwise.evaluate(
            op.formula.expression, arrays, op.formula.scalars, op.compute_type, op.space, op.axes
        )[-1]
    elif isinstance(op, Resample):
        rest = iter(arrays[1:])
        tables = [
            (axis, next(rest), next(rest) if op.combine == "sum" else None, window)
            for axis, window in zip(op.axes, op.windows, strict=False)
        ]
        values = elementwise.resample(arrays[0], tables, op.combine, op.start, op.compute_type)
    elif isinstance(op, Concat):
        values = np.concatenate(arrays, op.axis)
    else:
        return op.of(arrays[0])
    return np.broadcast_to(elementwise.downcast(values, result.dtype), result.shape)


def _with_sizes(node: Node, arrays: list[NDArray[Any]]) -> NDArray[Any] | None:
    """Moves or casts open sizes. `tensor.apply` does the arithmetic on them."""
    op, (source, *tables) = node.op, arrays
    if isinstance(op, Compute):
        return computed(None, arrays, node.result.dtype) if op.formula == COPY else None
    if isinstance(op, Resample):
        is_gather = op.combine == "copy" and len(tables) == 1 and not op.padding and not holds_sizes(tables[0])
        is_inside = is_gather and 0 <= tables[0].min() <= tables[0].max() < source.shape[op.axes[0]]
        return source.take(tables[0][:, 0], op.axes[0]) if is_inside else None
    return np.concatenate(arrays, op.axis) if isinstance(op, Concat) else op.of(source)  # type: ignore[union-attr]
