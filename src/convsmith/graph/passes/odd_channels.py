"""Pads odd numbers of channels to whole vectors, where only convolutions with constant weights see them.

Such a layer would otherwise copy its input and its weight at each call, or load single elements. The added filters and
channels are zero in the weights, which are padded once, here.
"""

from dataclasses import replace

import numpy as np

from convsmith.errors import Unsupported
from convsmith.graph.ir import Convolve, Graph, Node, Value
from convsmith.graph.passes.merging import MAX_OPERANDS, Users
from convsmith.graph.problems import Advisor, channels_last_problem
from convsmith.graph.views import replaced
from convsmith.spec.dtype import FLOATS
from convsmith.spec.formulas import Writer
from convsmith.spec.sizes import is_open, round_up, typical
from convsmith.spec.tensor import WIDEST_ACCESS_BYTES

_LEAST_GAIN = 0.95  # the padded layers must be estimated to take at most this much of the time


def pad_odd_channels(graph: Graph, advisor: Advisor | None) -> None:
    users, seen = graph.users(), set[Value]()
    for value in (node.result for node in graph.nodes if advisor and _is_layer(node)):
        channels, vector = value.shape[1], WIDEST_ACCESS_BYTES // value.dtype.size_bytes
        is_image = typical(value.size) > typical(value.shape[0] * channels)
        if value in seen or not is_image or channels % vector == 0:
            continue
        values, nodes = _tied_to(value, users)
        seen |= values
        if advisor and all(node and _can_pad(node, values) for node in nodes):
            _pad_if_faster([node for node in nodes if node], values, round_up(channels, vector), advisor)


def _is_layer(node: Node) -> bool:
    if not isinstance(node.op, Convolve) or node.inputs[1].data is None or is_open(node.result.shape[1]):
        return False
    is_plain = node.op.groups == 1 or node.op.groups == node.result.shape[1] == node.inputs[0].shape[1]
    return is_plain and {node.inputs[0].dtype, node.result.dtype} <= set(FLOATS)


def _with_the_results_channels(node: Node) -> list[Value]:
    """Its result, its residuals, and the input of a depthwise layer."""
    assert isinstance(node.op, Convolve)
    residuals = [value for value in node.inputs[2:] if value.data is None and value.shape[1] != 1]
    return [node.result, *residuals, *node.inputs[: node.op.groups > 1]]


def _tied_to(first: Value, users: Users) -> tuple[set[Value], set[Node | None]]:
    """The values that must have as many channels as this one, and all that makes or reads those."""
    values, nodes, waiting = set[Value](), set[Node | None](), [first]
    while waiting:
        if (value := waiting.pop()) not in values:
            values.add(value)
            for node in (value.producer, *users[value]):
                nodes.add(node)
                if node and _is_layer(node) and value in (tied := _with_the_results_channels(node)):
                    waiting += tied
    return values, nodes


def _can_pad(node: Node, values: set[Value]) -> bool:
    has_room = len(node.inputs[2:]) < MAX_OPERANDS
    return _is_layer(node) and has_room and (node.result in values or values.isdisjoint(node.inputs[2:]))


def _padded(constant: Value, axis: int, size: int) -> Value:
    data = np.zeros_like(constant.data, shape=replaced(constant.shape, axis, size))
    data[tuple(map(slice, constant.shape))] = constant.data
    return replace(constant, shape=data.shape, data=data)


def _rewritten(node: Node, wider: dict[Value, Value], size: int) -> tuple[Convolve, list[Value]]:
    op, (x, weight, *operands), channels = node.op, node.inputs, node.result.shape[1]
    assert isinstance(op, Convolve)
    if x in wider and op.groups == 1:
        weight = _padded(weight, 1, size)
    if node.result in wider:
        # The added results are set to zero, as a zero weight would make NaN of an infinite input.
        is_real = np.reshape(np.arange(size) < channels, op.along(1)).astype(op.compute_type.numpy)
        writer, mask = Writer[Value](), Value("the real channels", is_real.shape, op.compute_type, data=is_real)
        own = [_padded(each, 1, size) if each.data is not None and each.shape[1] != 1 else each for each in operands]
        result = writer.inline(op.formula, list(map(writer.operand, own)))
        formula, operands = writer.finish(writer.step("where", writer.operand(mask), result, writer.scalar(0)))
        op, weight = replace(op, formula=formula, groups=size if op.groups > 1 else 1), _padded(weight, 0, size)
    return op, [x, weight, *operands]


def _pad_if_faster(nodes: list[Node], values: set[Value], size: int, advisor: Advisor) -> None:
    wider = {value: replace(value, shape=replaced(value.shape, 1, size), producer=None) for value in values}
    changes = {node: _rewritten(node, wider, size) for node in nodes}
    trials = [
        Node(op, [wider.get(each, each) for each in inputs], replace(wider.get(node.result, node.result)), ())
        for node, (op, inputs) in changes.items()
    ]
    try:
        before, after = (sum(advisor.time_us(channels_last_problem(n)) for n in each) for each in (nodes, trials))
    except Unsupported:
        return
    if after <= _LEAST_GAIN * before:
        for node, change in changes.items():
            node.op, node.inputs = change
        for value in values:
            value.shape = wider[value].shape
