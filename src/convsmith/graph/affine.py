"""Finds where a formula is affine in one of its values, and writes the formulas of the scale and the shift."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from convsmith.graph.placement import Place
from convsmith.spec.expression import Expression
from convsmith.spec.formulas import Formula, Writer
from convsmith.spec.functions import REDUCTIONS


class Affine(NamedTuple):
    """The instructions of a and b, in a * x + b."""

    scale: int
    shift: int


def dependence(expression: Expression, sources: Collection[int]) -> list[bool]:
    """For each instruction, whether it depends on one of these, other than through a reduction."""
    return expression.fold(
        lambda index, *_: index in sources,
        lambda index, name, inputs: index in sources or (name not in REDUCTIONS and any(inputs)),
    )


def affine_forms(
    writer: Writer[Place], formula: Formula, operands: Sequence[Place], x: int, others: Collection[int] = ()
) -> dict[int, Affine]:
    """The scale and shift of each instruction that is affine in instruction x. Neither depends on x or `others`."""
    written = writer.inline_all(formula, list(map(writer.operand, operands)), {})
    varies, forms = dependence(formula.expression, {x, *others}), dict[int, Affine]()
    for index, (name, inputs) in enumerate(formula.expression.instructions):
        if index == x:
            forms[index] = Affine(writer.scalar(1), writer.scalar(0))
        elif name in ("add", "subtract", "multiply", "divide") and sum(varies[each] for each in inputs) == 1:
            own, other = inputs if varies[inputs[0]] or name in ("subtract", "divide") else inputs[::-1]
            if form := forms.get(own):
                scale = form.scale if name in ("add", "subtract") else writer.step(name, form.scale, written[other])
                forms[index] = Affine(scale, writer.step(name, form.shift, written[other]))
    return forms


def last_affine(expression: Expression, forms: Collection[int]) -> int | None:
    """The one affine value through which the result depends on x and on the reductions, if there is such a value."""

    def needs(index: int, name: str, inputs: list[frozenset[int]]) -> frozenset[int]:
        return frozenset([index]) if index in forms or name in REDUCTIONS else frozenset().union(*inputs)

    needed = expression.fold(lambda index, name, _: needs(index, name, []), needs)[-1]
    return min(needed) if len(needed) == 1 and min(needed) in forms else None
