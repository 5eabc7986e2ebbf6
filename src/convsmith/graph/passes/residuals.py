"""Stores a residual only in its activated form, where the activation is a leaky ReLU.

In a pre-activation block, the next layer reads the activation of a value, and a later sum reads the value itself. A
leaky ReLU has an inverse, which loses no precision. So the layer that makes the value applies the activation, the sum's
epilogue undoes it, and there is neither a second copy nor a launch to make one.
"""

from dataclasses import replace

from convsmith.graph.ir import Compute, Convolve, Graph, Node, Value, behind_views, readers
from convsmith.graph.passes.merging import MAX_STEPS, Users, operands_of
from convsmith.graph.views import Reshape
from convsmith.spec.dtype import FLOATS
from convsmith.spec.expression import OPERAND, SCALAR
from convsmith.spec.formulas import Writer
from convsmith.spec.sizes import is_open

_LEAST_SLOPE = 2.0**-7  # a smaller one would push ordinary negative values among float16's subnormal numbers


def activate_residuals(graph: Graph) -> None:
    users = graph.users()
    for node in graph.nodes:
        if (slope := _slope_of(node)) and (source := behind_views(node.inputs[0])[-1]).dtype is node.result.dtype:
            _activate(source, slope, users)


def _slope_of(node: Node) -> float | None:
    """If the node is a leaky ReLU and nothing else."""
    if not isinstance(op := node.op, Compute) or node.is_bridge or op.rounds or node.result.dtype not in FLOATS:
        return None
    is_one = op.formula.expression.instructions == ((OPERAND, (0,)), (SCALAR, (0,)), ("leaky_relu", (0, 1)))
    return (
        op.formula.scalars[0]
        if is_one and not is_open(op.formula.scalars[0]) and _LEAST_SLOPE <= op.formula.scalars[0] <= 1
        else None
    )


def _can_be_extended(node: Node | None, source: Value) -> bool:
    """Whether it has a formula with room to spare, and does not multiply the source as a matrix."""
    if node is None or not isinstance(node.op, Compute | Convolve) or node.is_bridge or node.multiplies_bytes:
        return False
    has_room = len(node.op.formula.expression.instructions) + 2 * len(node.inputs) + 2 <= MAX_STEPS
    is_factor = any(behind_views(value)[-1] is source for value in node.inputs[: node.factors])
    return has_room and not is_factor and not node.op.compute_type.is_integer and not getattr(node.op, "rounds", False)


def _activate(source: Value, slope: float, users: Users) -> None:
    maker, everyone = source.producer, readers(source, users, invertible_only=True)
    if maker is None or not all(_can_be_extended(each, source) for each in (maker, *everyone)):
        return
    _rewrite(maker, source, slope)
    source.name = f"{source.name} activated"
    for node in sorted(filter(None, everyone), key=lambda node: node.origins):
        if _slope_of(node) == slope and node.result.dtype is source.dtype:
            maker.origins = tuple(dict.fromkeys(maker.origins + node.origins))
            node.op = Reshape(node.result.shape)
        else:
            _rewrite(node, source, 1 / slope)


def _rewrite(node: Node, source: Value, slope: float) -> None:
    """Applies a leaky ReLU to the source, whether the node makes it or reads it."""
    assert isinstance(node.op, Compute | Convolve)
    writer = Writer[Value]()

    def leaky(index: int, value: Value) -> int:
        return writer.step("leaky_relu", index, writer.scalar(slope)) if behind_views(value)[-1] is source else index

    read = [leaky(writer.operand(value), value) for value in operands_of(node)]
    formula, node.inputs[node.factors :] = writer.finish(leaky(writer.inline(node.op.formula, read), node.result))
    node.op = replace(node.op, formula=formula)
