"""Merges linear layers that read the same input into one, such as the projections of queries, keys and values.

The input is then read once, and one launch has the tiles of all. Each layer's result becomes a slice of the channels.
"""

from collections import defaultdict
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np

from convsmith.graph.ir import Concat, Convolve, Graph, Node, Value, readers
from convsmith.graph.passes.batch_norms import by_filter
from convsmith.graph.passes.merging import Users
from convsmith.graph.views import Slice, replaced
from convsmith.spec.expression import OPERAND, Expression
from convsmith.spec.formulas import Formula

_VECTOR = 8  # channels; every slice must be as aligned as the first


def merge_projections(graph: Graph) -> None:
    users, alike = graph.users(), defaultdict[object, list[Node]](list)
    for node in graph.nodes:
        if isinstance(op := node.op, Convolve) and _bias_of(node, op) is not None and _is_read_in_place(node, users):
            alike[node.inputs[0], replace(op, formula=Formula()), node.result.dtype].append(node)
    merged = {layers[0]: _merged(layers) for layers in alike.values() if len(layers) > 1}
    graph.nodes = [each for node in graph.nodes for each in (*merged.get(node, ()), node)]


def _bias_of(node: Node, op: Convolve) -> Any:
    """For each filter; or None if the node is not a plain linear layer with constant weights."""
    filters, steps = node.result.shape[1], op.formula.expression.instructions
    is_linear = op.groups == 1 and all(axis.taps == 1 for axis in op.axes) and not op.transposed
    if not is_linear or node.multiplies_bytes or node.inputs[1].data is None or filters % _VECTOR:
        return None
    if len(steps) == 1:
        return np.zeros(filters)
    adds = len(steps) == 3 and steps[2].name == "add" and sorted(steps[2].inputs) == [0, 1]
    bias = by_filter(node, op, 0 if steps[0].name == OPERAND else 1) if adds else None
    return None if bias is None else np.broadcast_to(bias, filters)


def _is_read_in_place(node: Node, users: Users) -> bool:
    """A result that would be written straight to an output or into a concat is better left alone."""
    return not any(
        each is None or each.is_bridge or isinstance(each.op, Concat) for each in readers(node.result, users)
    )


def _merged(layers: list[Node]) -> list[Node]:
    """Turns the layers into slices, and returns the node that they are slices of."""
    first, ops = layers[0], [layer.op for layer in layers if isinstance(layer.op, Convolve)]
    compute_type, ends = ops[0].compute_type, list(accumulate(layer.result.shape[1] for layer in layers))
    weights: list[Any] = [layer.inputs[1].data for layer in layers]
    weight = np.concatenate(weights, dtype=compute_type.numpy)
    bias = np.concatenate(list(map(_bias_of, layers, ops))).astype(compute_type.numpy).reshape(ops[0].along(1))
    inputs = [
        first.inputs[0],
        replace(first.inputs[1], shape=weight.shape, data=weight),
        Value("bias", bias.shape, compute_type, data=bias),
    ]
    result = Value(
        f"{first.result.name} and its siblings", replaced(first.result.shape, 1, ends[-1]), first.result.dtype
    )
    origins = tuple(dict.fromkeys(origin for layer in layers for origin in layer.origins))
    for layer, end in zip(layers, ends, strict=True):
        layer.op, layer.inputs = Slice(1, end - layer.result.shape[1], layer.result.shape[1]), [result]
    return [Node(replace(ops[0], formula=Formula(Expression().after_bias())), inputs, result, origins)]
