"""Folds the constant scales and shifts that begin an epilogue, such as a batch norm, into the weight and a bias."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np

from convsmith.graph.ir import Convolve, Graph, Node, Value
from convsmith.spec.expression import ACCUMULATOR, LEAVES, OPERAND, SCALAR
from convsmith.spec.formulas import Writer
from convsmith.spec.functions import FUNCTIONS
from convsmith.spec.sizes import is_open


def fold_batch_norms(graph: Graph) -> None:
    def fold(node: Node) -> None:
        if isinstance(node.op, Convolve) and node.inputs[1].data is not None and not node.multiplies_bytes:
            with np.errstate(all="ignore"):
                _fold(node, node.op, node.inputs[1].data)

    with ThreadPoolExecutor() as pool:  # NumPy lets go of the interpreter while it scales a weight
        list(pool.map(fold, (node for node in graph.nodes if isinstance(node.op, Convolve))))


def by_filter(node: Node, op: Convolve, index: int) -> Any:
    """A step's value for each filter, if it is such a constant."""
    name, inputs = op.formula.expression.instructions[index]
    if name == SCALAR:
        return None if is_open(number := op.formula.scalars[inputs[0]]) else number
    data = node.inputs[2 + inputs[0]].data if name == OPERAND else None
    return data.ravel().astype(np.float64) if data is not None and data.size == data.shape[1] else None


def _fold(node: Node, op: Convolve, weight: Any) -> None:
    steps, filters = op.formula.expression.instructions, len(weight)
    last, scale, shift = [step.name for step in steps].index(ACCUMULATOR), np.ones(filters), np.zeros(filters)
    while True:
        uses = [(i, inputs) for i, (name, inputs) in enumerate(steps) if name not in LEAVES and last in inputs]
        if len(uses) != 1 or len(uses[0][1]) != 2:
            break
        (user, inputs), name = uses[0], steps[uses[0][0]].name
        other = by_filter(node, op, inputs[1] if inputs[0] == last else inputs[0])
        if other is None or name not in (("add", "multiply", "subtract", "divide")[: 4 if inputs[0] == last else 2]):
            break
        scaled = FUNCTIONS[name].numpy(scale, other) if name in ("multiply", "divide") else scale
        # A scale so large that the weight might overflow stays in the epilogue, as does one that is not a number.
        if not np.abs(scaled).max() < 2**10:
            break
        last, scale, shift = user, scaled, FUNCTIONS[name].numpy(shift, other)

    writer, compute_type = Writer[Value](), op.compute_type
    start = writer.step(ACCUMULATOR)
    if shift.any():
        bias = shift.astype(compute_type.numpy).reshape(op.along(1))
        start = writer.step("add", start, writer.operand(Value("bias", bias.shape, compute_type, data=bias)))
    read = [writer.operand(value) for value in node.inputs[2:]]
    formula, operands = writer.finish(writer.inline(op.formula, read, {last: start}))
    if (scale != 1).any():
        scaled = weight.astype(compute_type.numpy, copy=False) * scale.astype(compute_type.numpy).reshape(op.along(0))
        node.inputs[1] = replace(node.inputs[1], data=scaled)
    node.op, node.inputs[2:] = replace(op, formula=formula), operands
