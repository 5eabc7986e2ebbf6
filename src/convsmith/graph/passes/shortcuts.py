"""Merges a 1x1 shortcut into the 1x1 convolution that it is added to: the sum of two products is one of joined inputs.

That saves writing the shortcut's result and reading it back. It runs after batch norms are folded.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from convsmith.graph.ir import Concat, Convolve, Graph, Node, Value, viewed
from convsmith.graph.passes.small_filters import small_filter_exponents
from convsmith.graph.views import Slice, replaced
from convsmith.spec.conv import Axis
from convsmith.spec.dtype import FLOATS
from convsmith.spec.expression import ACCUMULATOR, LEAVES, OPERAND
from convsmith.spec.formulas import Writer

_VECTOR = 8  # channels; the two inputs must join in whole accesses


def merge_shortcuts(graph: Graph) -> None:
    users, nodes = graph.users(), []
    for node in graph.nodes:
        for residual in _added_to_the_sum(node) if _is_plain(node) else ():
            shortcut = residual.producer
            if shortcut and users[residual] == {node} and _suits(node, shortcut):
                nodes += _merged(node, shortcut)
                break
        nodes.append(node)
    graph.nodes = nodes
    graph.prune()


def _is_plain(node: Node) -> bool:
    op = node.op
    if (
        not isinstance(op, Convolve)
        or op.groups > 1
        or op.transposed
        or node.multiplies_bytes
        or node.inputs[1].data is None
        or node.inputs[0].shape[1] % _VECTOR
    ):
        return False
    return all(axis.taps == 1 and axis.padded == axis.size for axis in op.axes)


def _added_to_the_sum(node: Node) -> list[Value]:
    """The operands with which the formula begins, as sum + a + b, and which it reads nowhere else."""
    steps = node.op.formula.expression.instructions if isinstance(node.op, Convolve) else ()
    reads = [each for name, inputs in steps if name not in LEAVES for each in inputs]
    last, added = [step.name for step in steps].index(ACCUMULATOR), []
    for index, (name, inputs) in enumerate(steps):
        if name == "add" and last in inputs and reads.count(last) == 1:
            other = inputs[1] if inputs[0] == last else inputs[0]
            if steps[other].name != OPERAND or reads.count(other) > 1:
                break
            last = index
            added.append(node.inputs[2 + steps[other].inputs[0]])
    return added


def _suits(node: Node, shortcut: Node) -> bool:
    """Joining may copy the inputs, so it pays only where those are no larger than the result."""
    if not _is_plain(shortcut) or shortcut.result in node.inputs[:2] or not isinstance(shortcut.op, Convolve):
        return False
    only_biased = len(shortcut.op.formula.expression.instructions) == 1 + 2 * len(biases := _added_to_the_sum(shortcut))
    alike = shortcut.result.shape == node.result.shape and shortcut.inputs[0].dtype is node.inputs[0].dtype
    channels = node.inputs[0].shape[1] + shortcut.inputs[0].shape[1]
    alike = alike and shortcut.result.dtype in FLOATS and shortcut.op.precision == getattr(node.op, "precision", None)
    if not (only_biased and len(biases) < 2 and alike and channels <= node.result.shape[1]):
        return False
    # A merged filter has one scale, so a layer whose weights all need scaling up would underflow beside the other.
    return not any(small_filter_exponents(each.inputs[1]).all() for each in (node, shortcut))


def _merged(node: Node, shortcut: Node) -> list[Node]:
    """Rewrites the node, and returns those that make its new input."""
    nodes, parts = [], []
    for each in (node, shortcut):
        op: Any = each.op
        part = each.inputs[0]
        for index, axis in enumerate(op.axes, 2):
            if axis.stride > 1:
                nodes.append(viewed(part, Slice.within(index, axis.size, 0, None, axis.stride)))
                part = nodes[-1].result
        parts.append(part)
    shape = replaced(parts[0].shape, 1, parts[0].shape[1] + parts[1].shape[1])
    joined = Value(f"the inputs of {node.result.name}", shape, parts[0].dtype)
    nodes.append(Node(Concat(1), parts, joined, node.origins[:1]))

    op, writer = node.op, Writer[Value]()
    bias = writer.operand(shortcut.inputs[2]) if shortcut.inputs[2:] else writer.scalar(0)
    read = [bias if value is shortcut.result else writer.operand(value) for value in node.inputs[2:]]
    formula, operands = writer.finish(writer.inline(op.formula, read))
    weights: list[Any] = [node.inputs[1].data, shortcut.inputs[1].data]
    data = np.concatenate(weights, 1, dtype=op.compute_type.numpy)
    node.op = replace(op, axes=tuple(Axis(side, 1) for side in shape[2:]), formula=formula)
    node.inputs = [joined, replace(node.inputs[1], shape=data.shape, data=data), *operands]
    node.origins = tuple(dict.fromkeys(shortcut.origins + node.origins))
    return nodes
