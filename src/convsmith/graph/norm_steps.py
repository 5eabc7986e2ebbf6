"""States a norm over the pixels as two steps, so that the second can become the next convolution's prologue.

The first is a reduction that gives a scale and a shift for each channel of each image. The second applies those to the
input, and then whatever follows the norm, such as an activation.
"""

from dataclasses import replace
from typing import NamedTuple

from convsmith.graph.ir import Value
from convsmith.graph.lowering import Lowered
from convsmith.graph.placement import Place
from convsmith.graph.views import order_of
from convsmith.spec.dtype import DType
from convsmith.spec.elementwise import ElementwiseProblem
from convsmith.spec.expression import OPERAND
from convsmith.spec.formulas import Formula, Writer
from convsmith.spec.functions import REDUCTIONS
from convsmith.spec.sizes import is_open
from convsmith.spec.tensor import TensorSpec


class _Affine(NamedTuple):
    """The instructions of a and b, in a * x + b."""

    scale: int
    shift: int


def _affine_forms(
    writer: Writer[Place], formula: Formula, written: list[int], varies: list[bool]
) -> dict[int, _Affine]:
    """Of the instructions that are affine in x, which is the one operand that varies by pixel."""
    forms: dict[int, _Affine] = {}
    for index, (name, inputs) in enumerate(formula.expression.instructions):
        if name == OPERAND and varies[index]:
            forms[index] = _Affine(writer.scalar(1), writer.scalar(0))
        elif name in ("add", "subtract", "multiply", "divide") and sum(varies[each] for each in inputs) == 1:
            x, other = inputs if varies[inputs[0]] or name in ("subtract", "divide") else inputs[::-1]
            if form := forms.get(x):
                scale = form.scale if name in ("add", "subtract") else writer.step(name, form.scale, written[other])
                forms[index] = _Affine(scale, writer.step(name, form.shift, written[other]))
    return forms


def _step(
    like: Lowered, writer: Writer[Place], values: tuple[int, ...], results: list[Place], axes: tuple[int, ...]
) -> Lowered:
    formula, operands = writer.finish(*values)
    specs = (tuple(place.spec for place in places) for places in (results, operands))
    problem = ElementwiseProblem(next(specs), next(specs), formula.expression, DType.float32, axes)
    label = like.label._replace(
        kind=problem.kind, values=tuple(r.buffer.name for r in results) if axes else like.label.values
    )
    return Lowered(problem, (*results, *operands), formula.scalars, label)


def statistics_and_application(norm: Lowered, channels: int) -> tuple[Lowered, Lowered] | None:
    """If the step is such a norm, and its result is channels-last with so many channels."""
    problem = norm.problem
    if not isinstance(problem, ElementwiseProblem) or problem.compute_type is not DType.float32:
        return None
    if not problem.axes or [each.shape for each in problem.results] != [problem.space]:
        return None
    result, *operands = (place._replace(spec=spec) for place, spec in zip(norm.places, problem.tensors, strict=True))
    strides, expression = result.spec.strides, problem.expression
    pixel_axes = [axis for axis in problem.axes if is_open(strides[axis]) or strides[axis] >= channels]
    by_pixel = [any(each.spec.strides[axis] for axis in pixel_axes) for each in operands]
    if sum(by_pixel) != 1:
        return None
    varies: list[bool] = expression.fold(
        lambda _, name, slot: name == OPERAND and by_pixel[slot],
        lambda _, name, inputs: name not in REDUCTIONS and any(inputs),
    )
    first, formula = Writer[Place](), Formula(expression, norm.scalars)
    forms = _affine_forms(first, formula, first.inline_all(formula, list(map(first.operand, operands)), {}), varies)

    # The result may depend on x, and on the reductions, through only one affine value.
    def needs(index: int, name: str, inputs: list[frozenset[int]]) -> frozenset[int]:
        return frozenset([index]) if index in forms or name in REDUCTIONS else frozenset().union(*inputs)

    normalised, *others = expression.fold(lambda index, name, _: needs(index, name, []), needs)[-1]
    if others or normalised not in forms:
        return None

    shape = tuple(1 if axis in pixel_axes else size for axis, size in enumerate(problem.space))
    spec = TensorSpec.dense(shape, DType.float32, order_of(strides)).canonical()
    names = (f"{norm.label.values[0]} {field}" for field in _Affine._fields)
    factors = [Place(Value(name, shape, spec.dtype, strides=spec.strides), 0, spec) for name in names]
    second = Writer[Place]()
    read = list(map(second.operand, operands))
    scale, shift = (second.operand(each._replace(spec=replace(spec, shape=problem.space))) for each in factors)
    applied = second.step("add", second.step("multiply", read[by_pixel.index(True)], scale), shift)
    value = second.inline(formula, read, {normalised: applied})
    return _step(norm, first, forms[normalised], factors, problem.axes), _step(norm, second, (value,), [result], ())
