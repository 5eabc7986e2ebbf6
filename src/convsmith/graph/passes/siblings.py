"""Joins nodes that read the same tensor in the same way into one with several results, which reads it once.

A mean beside a maximum, or the two moments of a variance, then take one launch. It runs last, as it needs the layouts.
"""

from dataclasses import replace

from convsmith.graph.ir import Compute, Graph, Node, Value
from convsmith.graph.passes.merging import MAX_OPERANDS, MAX_STEPS
from convsmith.graph.placement import place_of
from convsmith.graph.views import order_of
from convsmith.spec.formulas import Writer
from convsmith.spec.sizes import typical

_MAX_RESULTS = 4


def fuse_siblings(graph: Graph) -> None:
    """A node joins an earlier one, and so all its inputs must be there before that one."""
    kept: dict[Node, int] = {}
    latest: dict[object, Node] = {}
    for node in graph.nodes:
        if (key := _way_of_reading(node)) and (first := latest.get(key)):
            is_ready = all(value.producer is None or kept[value.producer] < kept[first] for value in node.inputs)
            if is_ready and _join(first, node):
                continue
        kept[node], latest[key] = len(kept), node
    graph.nodes = list(kept)


def _way_of_reading(node: Node) -> object:
    op = node.op
    if not isinstance(op, Compute) or node.is_bridge or not (node.inputs and node.result.size):
        return None
    main, result = max(node.inputs, key=lambda value: typical(value.size)), place_of(node.result).spec.canonical()
    return main.shape == op.space and (
        main,
        op.axes,
        op.compute_type,
        result.shape,
        tuple(order_of(result.strides)),
    )


def _join(first: Node, second: Node) -> bool:
    writer, outputs = Writer[Value](), []
    for node in (first, second):
        assert isinstance(node.op, Compute)
        written = writer.inline_all(node.op.formula, list(map(writer.operand, node.inputs)), {})
        outputs += [written[index] for index in node.op.formula.expression.results]
    formula, operands = writer.finish(*outputs)
    if len(outputs) > _MAX_RESULTS or len(operands) > MAX_OPERANDS or len(formula.expression.instructions) > MAX_STEPS:
        return False
    assert isinstance(first.op, Compute)
    first.op, first.inputs = replace(first.op, formula=formula), operands
    first.further_results += second.results
    first.origins = tuple(dict.fromkeys(first.origins + second.origins))
    first.bridges = tuple(dict.fromkeys(first.bridges + second.bridges))
    for result in second.results:
        result.producer = first
    return True
