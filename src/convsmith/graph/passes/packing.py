"""Gives each constant the type and the layout in which its kernel reads it, once and for all."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from convsmith.cpu.elementwise import unbroadcast
from convsmith.errors import InvalidProblem
from convsmith.graph.ir import Compute, Convolve, Graph, Node, Resample, Value
from convsmith.graph.views import Permute, Shape
from convsmith.spec.dtype import DType
from convsmith.spec.tensor import TensorSpec, channels_last, dense_strides

_SEARCHED_FOR_REPEATS = 1 << 16  # elements


def pack_constants(graph: Graph) -> None:
    places = [(node, i) for node in graph.nodes for i, value in enumerate(node.inputs) if value.data is not None]
    distinct = {_key(*place): place for place in places}  # an unrolled loop reads one weight many times
    with ThreadPoolExecutor() as pool:  # NumPy lets go of the interpreter while it converts
        packed = dict(zip(distinct, pool.map(_packed, distinct.values()), strict=True))
    for (node, index), value in zip(places, [packed[_key(*place)] for place in places], strict=True):
        node.inputs[index] = value


def _key(node: Node, index: int) -> object:
    data: Any = node.inputs[index].data
    if index >= node.factors or not isinstance(node.op, Convolve):
        return node, index
    return data.ctypes.data, data.shape, data.strides, data.dtype, node.inputs[index].dtype


def _packed(place: tuple[Node, int]) -> Value:
    node, index = place
    value = node.inputs[index]
    data: Any = value.data
    dtype, order = value.dtype, tuple(range(len(value.shape)))
    is_factor = index < node.factors
    if isinstance(node.op, Convolve):
        order = channels_last(len(order))
    if not is_factor and not (isinstance(node.op, Resample) and index):  # a table is read as a dense array
        data = _without_repeats(data)
    if isinstance(node.op, Compute | Convolve) and not is_factor and dtype is DType.float64:
        dtype = dtype if node.op.compute_type is DType.float64 else DType.float32
    stored = _stored(data, dtype, order)
    if is_factor and dtype.size_bytes < data.itemsize and _overflows(stored, data, dtype):
        names = ", ".join(map(repr, node.origins))
        raise InvalidProblem(
            f"the weight of {names} overflows {dtype}: it reaches {np.nanmax(np.abs(data)):.3g}; "
            "name the convolution in keep_float32, or use bfloat16"
        )
    if isinstance(node.op, Compute | Convolve):  # these broadcast their operands themselves
        return Value(value.name, stored.shape, dtype, data=stored, strides=dense_strides(stored.shape, order))
    strides = TensorSpec.dense(stored.shape, dtype).canonical().strides if stored.size < value.size else None
    return Value(value.name, value.shape, dtype, data=stored, strides=strides or dense_strides(value.shape))


def _without_repeats(data: Any) -> Any:
    """With length one on each axis that repeats. An exporter may have written a large broadcast out in full."""
    data = unbroadcast(data)
    for axis in range(data.ndim) if data.size >= _SEARCHED_FOR_REPEATS else ():
        bits = np.moveaxis(data.view(f"u{data.itemsize}"), axis, 0)
        if (bits[-1] == bits[0]).all() and (bits == bits[0]).all():
            data = data.take([0], axis)
    return data


def _stored(data: Any, dtype: DType, order: Shape) -> Any:
    with np.errstate(over="ignore"):
        ordered = np.asarray(data.astype(dtype.numpy, copy=False).transpose(order), order="C")
    return Permute(order).inverse(data.shape).of(ordered)


def _overflows(stored: Any, data: Any, dtype: DType) -> bool:
    with np.errstate(all="ignore"):
        if np.isfinite(np.array([data.min(), data.max()]).astype(dtype.numpy).astype(np.float64)).all():
            return False
    return bool((np.isinf(stored.astype(np.float32)) & np.isfinite(data)).any())
