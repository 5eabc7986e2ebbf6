"""A variance in one pass over memory, which stays right where the mean is far larger than the deviation.

A sum of squares about the mean needs the mean first, and so a second pass. Instead, each slice of a row keeps three
moments: its count n, its sum, and its squared deviations from its own mean. About any centre c, the whole row then has

    sum((x - c)^2) = the sum over the slices of: deviations + (sum - n c)^2 / n.

A slice finds its moments in one pass by measuring from a pivot, which is its first element.
"""

from typing import Any, NamedTuple

from convsmith.spec.elementwise import ElementwiseProblem
from convsmith.spec.expression import OPERAND
from convsmith.spec.formulas import Writer
from convsmith.spec.functions import REDUCTIONS


class Moments(NamedTuple):
    """Three instructions."""

    terms: int
    sum: int
    deviations: int


def depths(problem: ElementwiseProblem) -> list[int]:
    """For each instruction, the longest chain of reductions that it depends on, itself included."""
    return problem.expression.fold(lambda *_: 0, lambda _, name, inputs: max(inputs) + (1 if name in REDUCTIONS else 0))


def centred_squares(problem: ElementwiseProblem) -> dict[int, tuple[int, int]]:
    """The reductions that are sum((x - c)^2), each with its x and its c.

    Here x needs no reduction, and c is the same all along a row and needs only reductions that need no others.
    """
    instructions, chains, found = problem.expression.instructions, depths(problem), {}
    varies: list[bool] = problem.expression.fold(
        lambda _, name, slot: name == OPERAND and any(problem.operands[slot].strides[axis] for axis in problem.axes),
        lambda _, name, inputs: name not in REDUCTIONS and any(inputs),
    )
    for index in problem.expression.reductions if not problem.compute_type.is_integer else ():
        name, factors = instructions[instructions[index].inputs[0]]
        if instructions[index].name == "total_sum" and name == "multiply" and factors[0] == factors[1]:
            name, terms = instructions[factors[0]]
            if name == "subtract" and [chains[each] for each in terms] == [0, 1] and not varies[terms[1]]:
                found[index] = (terms[0], terms[1])
    return found


def of_slice(writer: Writer[Any], x: int, pivot: int) -> Moments:
    offset = writer.step("subtract", x, pivot)
    terms, first, second = (
        writer.step("total_sum", each)
        for each in (writer.step("one", x), offset, writer.step("multiply", offset, offset))
    )
    excess = writer.step("divide", writer.step("multiply", first, first), terms)
    total = writer.step("add", writer.step("multiply", terms, pivot), first)
    return Moments(terms, total, writer.step("relu", writer.step("subtract", second, excess)))


def _per_term(writer: Writer[Any], value: int, terms: int) -> int:
    """A slice that lies past the edge of an image has no terms."""
    return writer.step("divide", value, writer.step("maximum", terms, writer.step("one", terms)))


def squares_about(writer: Writer[Any], slices: Moments, centre: int) -> int:
    """The reduction over the slices that gives sum((x - centre)^2)."""
    excess = writer.step("subtract", slices.sum, writer.step("multiply", slices.terms, centre))
    between = writer.step("multiply", excess, _per_term(writer, excess, slices.terms))
    return writer.step("total_sum", writer.step("add", slices.deviations, between))


def merged(writer: Writer[Any], slices: Moments) -> Moments:
    """The moments of several slices together."""
    terms, total = writer.step("total_sum", slices.terms), writer.step("total_sum", slices.sum)
    return Moments(terms, total, squares_about(writer, slices, _per_term(writer, total, terms)))
