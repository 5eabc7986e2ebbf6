"""Leaves gaps after the channels of a convolution's arrays, so that each pixel and each tap begins on a sector.

Rows that begin in the middle of a sector slow a large layer by up to a half. A weight with odd channels also gets its
gaps, filled with zeros, so that a layer which pads a copy of its input need not copy the weight too.
"""

from dataclasses import replace

import numpy as np

from convsmith.graph.ir import Convolve, Graph, Home, Node, Value
from convsmith.graph.problems import conv_problem
from convsmith.graph.views import Slice, replaced
from convsmith.kernels.gemm.sm90.config import padded_channels
from convsmith.kernels.transforms.patchify import widens_input
from convsmith.spec.sizes import is_open
from convsmith.spec.tensor import WIDEST_ACCESS_BYTES, channels_last, dense_strides

_SHORTEST_ROW_BYTES = 256  # in a shorter row, a gap would add over 6% to the bytes


def pad_pitches(graph: Graph) -> None:
    """This runs once every value has its place. A result gets gaps only if nothing but convolutions reads it."""
    users, weights = graph.users(), dict[Value, Value]()
    for node in filter(_is_layer, graph.nodes):
        assert isinstance(node.op, Convolve)
        weight, result = node.inputs[1], node.result
        gains = weight.data is not None and node.op.groups == 1 and (_is_misaligned(weight) or _is_odd(weight))
        if gains and not widens_input(conv_problem(node)):  # a patch embedding reads a row of taps as one
            if weight not in weights:
                weights[weight] = _with_zeros(weight)
            node.inputs[1] = weights[weight]
        is_plain = not result.home and result.strides == _channels_last(result.shape)
        is_private = all(user and _is_layer(user) and user.inputs[1] is not result for user in users[result])
        if is_plain and is_private and _is_misaligned(result):
            result.home = _home(result)


def _is_layer(node: Node) -> bool:
    return isinstance(node.op, Convolve) and not (is_open(node.inputs[1].shape[1]) or is_open(node.result.shape[1]))


def _channels_last(shape: tuple[int, ...]) -> tuple[int, ...]:
    return dense_strides(shape, channels_last(len(shape)))


def _is_misaligned(value: Value) -> bool:
    row_bytes = value.shape[1] * value.dtype.size_bytes
    return row_bytes > _SHORTEST_ROW_BYTES and row_bytes % (2 * WIDEST_ACCESS_BYTES) == WIDEST_ACCESS_BYTES


def _is_odd(weight: Value) -> bool:
    """With half a vector of channels or fewer, no family pads them."""
    row_bytes = weight.shape[1] * weight.dtype.size_bytes
    return row_bytes % WIDEST_ACCESS_BYTES > 0 and 2 * row_bytes > WIDEST_ACCESS_BYTES


def _home(value: Value) -> Home:
    """Places the value in the first channels of a new, wider array."""
    shape = replaced(value.shape, 1, padded_channels(value.shape[1], WIDEST_ACCESS_BYTES // value.dtype.size_bytes))
    return Home(Value(value.name, shape, value.dtype, strides=_channels_last(shape)), (Slice(1, 0, value.shape[1]),))


def _with_zeros(weight: Value) -> Value:
    assert weight.data is not None
    home = _home(weight)
    shape = home.owner.shape
    home.owner.data = data = np.moveaxis(np.zeros((shape[0], *shape[2:], shape[1]), weight.data.dtype), -1, 1)
    data[:, : weight.shape[1]] = weight.data
    return replace(weight, data=data[:, : weight.shape[1]], home=home)
