"""Joins nodes that read the same tensor in the same way into one with several results, which reads it once.

A mean beside a maximum, or the two moments of a variance, then take one launch. It runs last, as it needs the layouts.
"""

from dataclasses import replace

from convsmith.graph.ir import Compute, Graph, Node, Value
from convsmith.graph.passes.merging import Users, is_short
from convsmith.graph.placement import place_of
from convsmith.graph.views import View, order_of
from convsmith.spec.formulas import Writer
from convsmith.spec.sizes import typical

_MAX_RESULTS, _MAX_RESULTS_IN_TRAINING = 4, 6  # two batch norms that share a gradient have six


def fuse_siblings(graph: Graph, trains: bool = False) -> None:
    """A node joins an earlier one, and so all its inputs must be there before that one.

    In a graph that `trains`, a node may also join the one whose results it works on. So a batch norm's reduction ends
    with its scale and its running statistics.
    """
    kept: dict[Node, int] = {}
    latest: dict[object, Node] = {}
    users = graph.users()
    users |= {value: users[value] | {None} for node in graph.nodes for value in node.results if value.home}

    def joins(node: Node, first: Node) -> bool:
        if not (trains or set(first.results).isdisjoint(node.inputs)):
            return False
        writers = (_writer(value) if trains else value.producer for value in node.inputs if value not in first.results)
        return all(each is None or kept[each] < kept[first] for each in writers) and _join(first, node, users, trains)

    for node in graph.nodes:
        keys = _ways_of_reading(node, trains)
        earlier = [*(_feeders(node) if trains and keys else ()), *filter(None, map(latest.get, keys))]
        if not any(joins(node, first) for first in dict.fromkeys(earlier)):
            kept[node] = len(kept)
            latest |= dict.fromkeys(keys, node)
    graph.nodes = list(kept)


def _writer(value: Value) -> Node | None:
    """A view costs nothing, wherever it stands among the nodes."""
    while value.producer and isinstance(value.producer.op, View):
        value = value.producer.inputs[0]
    return value.producer


def _feeders(node: Node) -> list[Node]:
    """The reductions that a pointwise node could be the end of."""
    own = node.op
    assert isinstance(own, Compute)
    feeders = (value.producer for value in node.inputs if value.shape == own.space and not own.axes)
    return [
        each
        for each in dict.fromkeys(feeders)
        if each and isinstance(op := each.op, Compute) and op.axes
        if op.compute_type is own.compute_type and own.space != op.space
    ]


def _ways_of_reading(node: Node, trains: bool) -> list[object]:
    """Nodes that share one of these can be one launch. In a training step, so can any that each compute one number."""
    op = node.op
    if not isinstance(op, Compute) or node.is_bridge or not (node.inputs and node.result.size):
        return []
    shared: list[Value | None] = [value for value in node.inputs if value.shape == op.space]
    if not trains:
        main = max(node.inputs, key=lambda value: typical(value.size))
        shared = [main] if main in shared else []
    elif not op.space:
        shared = [None]
    result = place_of(node.result).spec.canonical()
    return [(value, op.axes, op.compute_type, result.shape, tuple(order_of(result.strides))) for value in shared]


def _join(first: Node, second: Node, users: Users, trains: bool) -> bool:
    """A result of the first is dropped if only the second needed it."""
    writer, made = Writer[Value](), dict[Value, int]()
    for node in (first, second):
        assert isinstance(node.op, Compute)
        if any(value in made and value.dtype is not node.op.compute_type for value in node.inputs):
            return False  # it would miss the rounding
        read = [made[value] if value in made else writer.operand(value) for value in node.inputs]
        written = writer.inline_all(node.op.formula, read, {})
        made |= zip(node.results, (written[index] for index in node.op.formula.expression.results), strict=True)
    results = [value for value in made if users[value] != {second}]
    formula, operands = writer.finish(*(made[value] for value in results))
    if len(results) > (_MAX_RESULTS_IN_TRAINING if trains else _MAX_RESULTS) or not is_short(formula, operands, trains):
        return False
    assert isinstance(first.op, Compute)
    for value in second.inputs:
        users[value] = users[value] - {second} | (set() if value in made else {first})
    first.op, first.inputs = replace(first.op, formula=formula), operands
    first.result, first.further_results = results[0], tuple(results[1:])
    first.origins = tuple(dict.fromkeys(first.origins + second.origins))
    first.bridges = tuple(dict.fromkeys(first.bridges + second.bridges))
    for result in results:
        result.producer = first
    return True
