"""Finds a GELU or a ReLU that is spelled out. A 16-bit result takes a faster SiLU, and multiplies for a division."""

import math
from dataclasses import replace

from convsmith.graph.ir import Compute, Convolve, Graph, Value
from convsmith.graph.passes.merging import operands_of
from convsmith.spec.dtype import DType
from convsmith.spec.expression import OPERAND, SCALAR
from convsmith.spec.formulas import Formula, Writer
from convsmith.spec.sizes import is_open


def simplify_activations(graph: Graph) -> None:
    for node in graph.nodes:
        if isinstance(op := node.op, Compute | Convolve) and op.compute_type is DType.float32 and not node.is_bridge:
            is_16_bit = not node.result.dtype.is_integer and node.result.dtype.size_bytes == 2
            formula, operands = _simplified(op.formula, operands_of(node), is_16_bit)
            node.op = replace(op, formula=formula)
            node.inputs = node.inputs[: 2 if isinstance(op, Convolve) else 0] + operands


def _simplified(formula: Formula, operands: list[Value], is_16_bit: bool) -> tuple[Formula, list[Value]]:
    writer, written = Writer[Value](), list[int]()
    for index, (name, inputs) in enumerate(formula.expression.instructions):
        if name == OPERAND:
            written.append(writer.operand(operands[inputs[0]]))
        elif name == SCALAR:
            written.append(writer.scalar(formula.scalars[inputs[0]]))
        elif (x := _gelu_argument(formula, index, 2e-4 if is_16_bit else 2e-7)) is not None:
            written.append(writer.step("gelu", written[x]))
        elif (x := _relu_argument(formula, index)) is not None:
            written.append(writer.step("relu", written[x]))
        elif is_16_bit and (x := _silu_argument(formula, index)) is not None:
            written.append(writer.step("rough_silu", written[x]))
        elif is_16_bit and name == "divide" and 2.0**-64 < abs(divisor := _number(formula, inputs[1])) < 2.0**64:
            written.append(writer.step("multiply", written[inputs[0]], writer.scalar(1 / divisor)))
        else:
            written.append(writer.step(name, *(written[each] for each in inputs)))
    return writer.finish(written[-1])


def _number(formula: Formula, index: int) -> float:
    """NaN unless the step is a fixed number."""
    name, inputs = formula.expression.instructions[index]
    return formula.scalars[inputs[0]] if name == SCALAR and not is_open(formula.scalars[inputs[0]]) else math.nan


def _beside(formula: Formula, index: int, name: str, number: float, tolerance: float = 0) -> int | None:
    """If the step adds or multiplies that number, its other argument."""
    own, inputs = formula.expression.instructions[index]
    if own == "divide" and name == "multiply":
        return inputs[0] if math.isclose(_number(formula, inputs[1]) * number, 1, rel_tol=tolerance) else None
    pairs = (inputs, inputs[::-1]) if own == name else ()
    return next((a for a, b in pairs if math.isclose(_number(formula, b), number, rel_tol=tolerance)), None)


def _relu_argument(formula: Formula, index: int) -> int | None:
    """x, if the step is zero where x <= 0 and x elsewhere, as `torch.threshold` is decomposed."""
    steps = formula.expression.instructions
    if steps[index].name != "where":
        return None
    test, zero, x = steps[index].inputs
    parts = {steps[each] for each in steps[test].inputs} if steps[test].name == "maximum" else set()
    return x if _number(formula, zero) == 0 and parts == {("equal", (x, zero)), ("less", (x, zero))} else None


def _silu_argument(formula: Formula, index: int) -> int | None:
    """x, if the step is silu(x) or x * sigmoid(x)."""
    steps = formula.expression.instructions
    name, inputs = steps[index]
    if name == "multiply":
        return next((x for x, gate in (inputs, inputs[::-1]) if steps[gate] == ("sigmoid", (x,))), None)
    return inputs[0] if name == "silu" else None


def _gelu_argument(formula: Formula, index: int, tolerance: float) -> int | None:
    """x, if the step is the product of x, one half and 1 + erf(x / sqrt(2)), in any order."""
    steps = formula.expression.instructions
    if steps[index].name not in ("multiply", "divide"):
        return None
    if (whole := _beside(formula, index, "multiply", 0.5)) is not None:
        pairs = [steps[whole].inputs] if steps[whole].name == "multiply" else []
    else:
        a, b = steps[index].inputs
        halved = [(_beside(formula, one, "multiply", 0.5), other) for one, other in ((a, b), (b, a))]
        pairs = [(one, other) for one, other in halved if one is not None and steps[index].name == "multiply"]
    for x, gate in (ordered for pair in pairs for ordered in (pair, pair[::-1])):
        erf = _beside(formula, gate, "add", 1)
        if (
            erf is not None
            and steps[erf].name == "erf"
            and _beside(formula, steps[erf].inputs[0], "multiply", 0.5**0.5, tolerance) == x
        ):
            return x
    return None
