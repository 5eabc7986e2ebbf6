"""Restates the terms of a reduction's sums as functions of a convolution's result, which its epilogue can add up.

A batch norm's backward pass needs this. It sums the gradient that dgrad writes, masked by the activation, and the
product of that with the normalised input.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from convsmith.spec.expression import ACCUMULATOR, OPERAND, SCALAR, Expression, Instruction
from convsmith.spec.formulas import Formula, Writer
from convsmith.spec.fused import FusedProblem
from convsmith.spec.tensor import TensorSpec


class Summands(NamedTuple):
    """The expression has a result for each sum, and its accumulator stands for a stored result of the convolution.

    Its operands follow those of the epilogue, and its scalars are numbered as the fused problem's are.
    """

    expression: Expression
    operands: tuple[TensorSpec, ...]  # in the shape of the convolution's result
    tensor_indices: tuple[int, ...]  # of those operands, in the fused problem


def _on_the_result(operand: TensorSpec, view: TensorSpec, result: TensorSpec) -> TensorSpec | None:
    """If it lies as the result does, or varies only by channel. The reduction reads the result as this `view`."""
    if operand.canonical().strides == view.canonical().strides:
        return replace(operand, shape=result.shape, strides=result.strides)
    by_channel = tuple(stride if stride < result.shape[1] else 0 for stride in view.canonical().strides)
    if operand.canonical().strides in (by_channel, (0,) * len(by_channel)):
        step = 1 if any(operand.canonical().strides) else 0
        return replace(operand, shape=result.shape, strides=(0, step, *[0] * (len(result.shape) - 2)))
    return None


def summands_of(problem: FusedProblem, terms: Sequence[int]) -> Summands | None:
    """`terms` are instructions of the problem's reduction. None if they read what no epilogue can."""
    reduction, conv, writer = problem.reduction, problem.conv, Writer[int]()
    assert reduction is not None
    indices = range(len(reduction.results), len(reduction.tensors))
    read = [writer.step(ACCUMULATOR) if index == reduction.main else writer.operand(index) for index in indices]
    slots = Formula(reduction.expression, tuple(range(reduction.expression.scalar_count)))  # each stands for its slot
    written = writer.inline_all(slots, read, {})
    formula, used = writer.finish(*(written[term] for term in terms))
    view = reduction.tensors[reduction.main]
    operands = [_on_the_result(reduction.tensors[index], view, conv.output) for index in used]
    if not all(operands):
        return None

    def renumbered(step: Instruction) -> Instruction:
        if step.name == OPERAND:
            return Instruction(OPERAND, (len(conv.operands) + step.inputs[0],))
        if step.name == SCALAR:
            return Instruction(SCALAR, (problem.conv_scalar_count + int(formula.scalars[step.inputs[0]]),))
        return step

    expression = formula.expression._replace(instructions=tuple(map(renumbered, formula.expression.instructions)))
    return Summands(expression, tuple(filter(None, operands)), tuple(problem.reduction_indices[i] for i in used))
