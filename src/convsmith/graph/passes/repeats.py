"""Computes once what a model computes several times, such as the activation of a time embedding in every block.

It runs after fusion, as a value with several readers could not be fused into any of them.
"""

from convsmith.graph.ir import Compute, Graph, Value
from convsmith.graph.views import Reshape, View


def drop_repeats(graph: Graph) -> None:
    first: dict[object, Value] = {}
    replacements: dict[Value, Value] = {}
    for node in graph.nodes:
        node.inputs = [replacements.get(value, value) for value in node.inputs]
        if isinstance(node.op, Reshape) and node.result.shape == node.inputs[0].shape:
            replacements[node.result] = node.inputs[0]  # as a batch norm flattens its statistics, and shapes them again
        elif isinstance(node.op, Compute | View) and not node.is_bridge:
            result = node.result
            # The text of an operation tells a scalar of -0.0 from one of 0.0.
            replacements[result] = first.setdefault((repr(node.op), result.dtype, result.wide, *node.inputs), result)
    graph.prune()
