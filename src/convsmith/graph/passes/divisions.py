"""Replaces a division by a power of two with a multiplication, which gives the same bits sooner.

Diffusion models divide the result of every block by a factor that is usually one.
"""

import math
from dataclasses import replace

from convsmith.graph.ir import Compute, Convolve, Graph, Value
from convsmith.graph.passes.merging import operands_of
from convsmith.spec.expression import SCALAR
from convsmith.spec.formulas import Formula, Writer
from convsmith.spec.sizes import is_open


def simplify_divisions(graph: Graph) -> None:
    for node in graph.nodes:
        if isinstance(op := node.op, Compute | Convolve) and (divisors := _exact_divisors(op.formula)):
            writer, known = Writer[Value](), dict[int, int]()
            read = list(map(writer.operand, operands_of(node)))
            for index, divisor in divisors.items():
                dividend = writer.inline_all(op.formula, read, known)[
                    op.formula.expression.instructions[index].inputs[0]
                ]
                known[index] = writer.step("multiply", dividend, writer.scalar(1 / divisor))
            formula, node.inputs[node.factors :] = writer.finish(writer.inline(op.formula, read, known))
            node.op = replace(op, formula=formula)


def _exact_divisors(formula: Formula) -> dict[int, float]:
    """By the index of each division whose divisor's reciprocal is exact in float32."""
    steps = formula.expression.instructions
    divisors = {index: steps[step.inputs[1]] for index, step in enumerate(steps) if step.name == "divide"}
    numbers = {index: formula.scalars[step.inputs[0]] for index, step in divisors.items() if step.name == SCALAR}
    fixed = {index: n for index, n in numbers.items() if not is_open(n)}
    return {index: n for index, n in fixed.items() if abs(math.frexp(n)[0]) == 0.5 and abs(math.frexp(n)[1]) < 100}
