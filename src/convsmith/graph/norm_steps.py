"""Shrinks a norm to its statistics, which are a scale and a shift, so that the next convolution can apply those.

A norm over the pixels has them for each channel of each image, and they become a prologue. A norm over the channels
has them for each pixel. A 1x1 layer is linear in each pixel, so it can apply those to its accumulators instead.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from convsmith.cpu.elementwise import evaluate
from convsmith.graph.affine import Affine, affine_forms, last_affine
from convsmith.graph.fused_steps import is_all_of
from convsmith.graph.ir import Value
from convsmith.graph.lowering import Lowered
from convsmith.graph.placement import Place
from convsmith.graph.views import order_of
from convsmith.kernels.elementwise.gathering import HALVES
from convsmith.spec.conv import FIRST_OPERAND, INPUT, OUTPUT, WEIGHT, FpropProblem
from convsmith.spec.dtype import DType
from convsmith.spec.elementwise import ElementwiseProblem
from convsmith.spec.expression import ACCUMULATOR, OPERAND
from convsmith.spec.formulas import Formula, Writer
from convsmith.spec.sizes import is_open
from convsmith.spec.tensor import TensorSpec, channels_last


class _Norm(NamedTuple):
    """A reduction whose one result has the shape of its space."""

    step: Lowered
    problem: ElementwiseProblem
    formula: Formula
    result: Place
    operands: list[Place]

    @classmethod
    def of(cls, step: Lowered) -> "_Norm | None":
        problem = step.problem
        if not isinstance(problem, ElementwiseProblem) or problem.compute_type is not DType.float32:
            return None
        if not problem.axes or [each.shape for each in problem.results] != [problem.space]:
            return None
        result, *operands = (each._replace(spec=spec) for each, spec in zip(step.places, problem.tensors, strict=True))
        return cls(step, problem, Formula(problem.expression, step.scalars), result, operands)

    def varying_along(self, axes: Sequence[int]) -> dict[int, Place]:
        """The operands that vary along these axes, keyed by the instruction that reads each."""
        steps = enumerate(self.formula.expression.instructions)
        read = {index: self.operands[inputs[0]] for index, (name, inputs) in steps if name == OPERAND}
        return {index: place for index, place in read.items() if any(place.spec.strides[axis] for axis in axes)}

    def statistics(self, writer: Writer[Place], values: Sequence[int], lacked: Sequence[int]) -> Lowered:
        """The step that writes the scale, and perhaps the shift. They have length one along the `lacked` axes."""
        shape = tuple(1 if axis in lacked else size for axis, size in enumerate(self.problem.space))
        spec = TensorSpec.dense(shape, DType.float32, order_of(self.result.spec.strides)).canonical()
        names = tuple(f"{self.step.label.values[0]} {field}" for field in Affine._fields[: len(values)])
        results = [Place(Value(name, shape, spec.dtype, strides=spec.strides), 0, spec) for name in names]
        step = self.step_of(writer, values, results, self.problem.axes)
        return replace(step, label=step.label._replace(values=names))

    def step_of(
        self, writer: Writer[Place], values: Sequence[int], results: list[Place], axes: tuple[int, ...]
    ) -> Lowered:
        formula, operands = writer.finish(*values)
        specs = (tuple(place.spec for place in places) for places in (results, operands))
        problem = ElementwiseProblem(next(specs), next(specs), formula.expression, DType.float32, axes)
        return Lowered(problem, (*results, *operands), formula.scalars, self.step.label._replace(kind=problem.kind))


def statistics_and_application(step: Lowered, channels: int) -> tuple[Lowered, Lowered] | None:
    """Splits a norm over the pixels in two steps, if its result is channels-last with so many channels.

    The second step also does whatever follows the norm, such as an activation.
    """
    if not (norm := _Norm.of(step)):
        return None
    strides = norm.result.spec.strides
    pixel_axes = [axis for axis in norm.problem.axes if is_open(strides[axis]) or strides[axis] >= channels]
    if len(images := norm.varying_along(pixel_axes)) != 1:
        return None
    ((x, image),), first, second = images.items(), Writer[Place](), Writer[Place]()
    forms = affine_forms(first, norm.formula, norm.operands, x)
    if (normalised := last_affine(norm.formula.expression, forms)) is None:
        return None
    statistics = norm.statistics(first, forms[normalised], pixel_axes)
    read = list(map(second.operand, norm.operands))
    scale, shift = (second.operand(_broadcast(each, norm.problem.space)) for each in statistics.places[:2])
    applied = second.step("add", second.step("multiply", second.operand(image), scale), shift)
    value = second.inline(norm.formula, read, {normalised: applied})
    return statistics, norm.step_of(second, (value,), [norm.result], ())


def _broadcast(place: Place, shape: tuple[int, ...]) -> Place:
    return place._replace(spec=replace(place.spec, shape=shape))


def _by_channel(place: Place, channels: int) -> Any:
    """The values of a constant that is a scalar, or a vector with so many; otherwise None."""
    data = place.buffer.data
    is_vector = data is not None and data.size in (1, channels) and not place.offset_bytes
    lies_in_order = [stride for stride in place.spec.canonical().strides if stride] == [1] * (place.buffer.size > 1)
    return np.asarray(data, np.float32).ravel() if is_vector and lies_in_order else None


def _constant(name: str, data: Any, like: TensorSpec) -> Place:
    """A value for each filter, broadcast to the result."""
    shape = (1, len(data), *[1] * (len(like.shape) - 2))
    spec = TensorSpec.dense(shape, DType.float32).canonical()
    value = Value(name, shape, spec.dtype, data=data.astype(np.float32).reshape(shape), strides=spec.strides)
    return _broadcast(Place(value, 0, spec), like.shape)


def statistics_and_layer(step: Lowered, conv: Lowered) -> tuple[Lowered, Lowered] | None:
    """Folds a norm over the channels, with constant parameters, into the linear layer that reads its result.

    The new layer reads the norm's input. Its weight takes the norm's gain, and its bias takes the norm's bias.
    """
    norm, layer, weight = _Norm.of(step), conv.problem, conv.places[WEIGHT]
    assert isinstance(layer, FpropProblem)
    is_linear = layer.groups == layer.taps == 1 and not layer.padded and all(axis.stride == 1 for axis in layer.axes)
    if not (norm and is_linear and is_all_of(norm.result, conv.places[INPUT])) or weight.buffer.data is None:
        return None
    axes, dense = norm.problem.axes, norm.result.spec.canonical()
    if [(dense.shape[axis], dense.strides[axis]) for axis in axes] != [(layer.c, 1)] or dense.dtype not in HALVES:
        return None
    images = norm.varying_along([axis for axis in range(len(dense.shape)) if axis not in axes])
    stored = layer.with_weight_padded(layer.weight_pitch or layer.c).weight
    if [each.spec.canonical() for each in images.values()] != [dense] or weight.buffer.shape != stored.shape:
        return None
    ((x, image),), first, second = images.items(), Writer[Place](), Writer[Place]()
    forms = affine_forms(first, norm.formula, norm.operands, x, norm.varying_along(axes))
    if (normalised := last_affine(norm.formula.expression, forms)) is None:
        return None
    if not (
        last := affine_forms(second, norm.formula, norm.operands, normalised).get(norm.formula.expression.results[0])
    ):
        return None
    formula, constants = second.finish(*last)
    vectors = [_by_channel(each, layer.c) for each in constants]
    if any(each is None for each in vectors):
        return None
    values = evaluate(formula.expression, vectors, formula.scalars, DType.float32, (layer.c,))
    gain, bias = (np.broadcast_to(values[each], layer.c) for each in formula.expression.results)
    steps = norm.formula.expression.instructions
    is_shifted = any(steps[index].name in ("add", "subtract") for index in forms if index <= normalised)
    statistics = norm.statistics(first, forms[normalised][: 2 if is_shifted else 1], axes)
    folded = _folded(conv, image._replace(spec=layer.input), statistics.places[: 2 if is_shifted else 1], gain, bias)
    return (statistics, folded) if folded else None


def _folded(conv: Lowered, image: Place, statistics: Sequence[Place], gain: Any, bias: Any) -> Lowered | None:
    """Gives the layer with the norm folded in, or None if the weight's type cannot hold its product with the gain."""
    layer, weight, writer = conv.problem, conv.places[WEIGHT], Writer[Place]()
    assert isinstance(layer, FpropProblem)
    assert weight.buffer.data is not None
    rows = weight.buffer.data.reshape(layer.k, -1)  # each may end in zeros
    filters = rows[:, : layer.c].astype(np.float32)
    with np.errstate(all="ignore"):
        stored = (exact := filters * gain).astype(layer.weight.dtype.numpy)
        rounded = stored.astype(np.float32)
        if not (np.abs(rounded - exact).sum(1) <= 2 * layer.weight.dtype.unit_roundoff * np.abs(exact).sum(1)).all():
            return None
        bias = (filters * bias).sum(1, np.float64)

    result, pairs = layer.output, zip(conv.places[FIRST_OPERAND:], layer.operands, strict=True)
    operands = [place._replace(spec=spec) for place, spec in pairs]
    expression, slot = layer.epilogue.without_bias()
    if (
        slot is not None
        and operands[slot].spec.strides[1]
        and (own := _by_channel(operands[slot], layer.k)) is not None
    ):
        bias = bias + own
    else:
        expression = layer.epilogue
    pixels = TensorSpec.dense((result.shape[0], 1, *result.shape[2:]), DType.float32, channels_last(len(result.shape)))
    scale, *shifts = (writer.operand(_broadcast(p._replace(spec=pixels.canonical()), result.shape)) for p in statistics)
    offset = writer.operand(_constant("bias", bias, result))
    for shift in shifts:  # the sums are those of the rounded weights, so that a large mean cancels
        sums = writer.operand(_constant("filter sums", rounded.sum(1, np.float64), result))
        offset = writer.step("add", writer.step("multiply", shift, sums), offset)
    applied = writer.step("add", writer.step("multiply", writer.step(ACCUMULATOR), scale), offset)
    known = {index: applied for index, each in enumerate(expression.instructions) if each.name == ACCUMULATOR}
    value = writer.inline(Formula(expression, conv.scalars), list(map(writer.operand, operands)), known)
    formula, operands = writer.finish(value)
    data = np.hstack([stored, rows[:, layer.c :]]).reshape(weight.buffer.shape)
    weight = weight._replace(buffer=replace(weight.buffer, data=data))
    problem = replace(layer, epilogue=formula.expression, operands=tuple(each.spec for each in operands))
    return Lowered(problem, (image, weight, conv.places[OUTPUT], *operands), formula.scalars, conv.label)
