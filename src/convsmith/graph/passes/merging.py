"""What the fusing passes share: a node takes over the formula of one that feeds it."""

from collections.abc import Sized
from dataclasses import replace

from convsmith.graph.ir import Compute, Convolve, Node, Value
from convsmith.spec.dtype import FLOATS, DType
from convsmith.spec.formulas import Formula, Writer

MAX_STEPS, MAX_OPERANDS = 96, 8
_MAX_OPERANDS_IN_TRAINING = 12  # the gradient of a norm has many, of one value for each channel
Users = dict[Value, set[Node | None]]


def operands_of(node: Node) -> list[Value]:
    return node.inputs[2:] if isinstance(node.op, Convolve) else node.inputs


def is_short(formula: Formula, operands: Sized, trains: bool = False) -> bool:
    most_operands = _MAX_OPERANDS_IN_TRAINING if trains else MAX_OPERANDS
    return len(formula.expression.instructions) <= MAX_STEPS and len(operands) <= most_operands


def _rounds_in_storing(node: Node, compute_type: DType) -> bool:
    """Whether its result differs from its formula's by more than a later formula may ignore."""
    dtype, is_exact = node.result.dtype, node.quantises or (node.multiplies_bytes and node.result.dtype is DType.int32)
    return dtype not in (*FLOATS, DType.bool, compute_type) and not is_exact


def merge(node: Node, feeder: Node, op: Compute | Convolve, users: Users) -> bool:
    """Make `node` do the work of both, as `op` with their joint formula, if that is exact and not too long.

    The feeder stays in the graph until it is pruned.
    """
    own, other = node.op, feeder.op
    if not (isinstance(own, Compute | Convolve) and isinstance(other, Compute | Convolve)):
        return False
    if (
        own.compute_type is not other.compute_type
        or _rounds_in_storing(feeder, own.compute_type)
        or node.is_bridge
        or feeder.is_bridge
    ):
        return False
    if isinstance(other, Compute) and other.rounds:
        return False
    writer = Writer[Value]()
    fed = writer.inline(other.formula, [writer.operand(value) for value in operands_of(feeder)])
    read = [fed if value is feeder.result else writer.operand(value) for value in operands_of(node)]
    formula, operands = writer.finish(writer.inline(own.formula, read))
    if not is_short(formula, operands):
        return False

    convolution = next((each for each in (node, feeder) if isinstance(each.op, Convolve)), None)
    for each in (node, feeder):
        for value in each.inputs:
            users[value].discard(each)
    node.op, node.inputs = replace(op, formula=formula), [*(convolution.inputs[:2] if convolution else ()), *operands]
    node.origins = tuple(dict.fromkeys(feeder.origins + node.origins))
    for value in node.inputs:
        users[value].add(node)
    return True
