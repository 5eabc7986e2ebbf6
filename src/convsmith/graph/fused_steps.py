"""States several steps as one, where their tensors allow it. fusion.py decides which of these are used."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from convsmith.graph.ir import Value
from convsmith.graph.lowering import Lowered
from convsmith.graph.passes.concats import same_place
from convsmith.graph.placement import Place
from convsmith.graph.views import Reshape, order_of
from convsmith.kernels.epilogue.epilogue import varies_by_pixel
from convsmith.spec.conv import FIRST_OPERAND, INPUT, OUTPUT, WEIGHT, Axis, FpropProblem, WgradProblem
from convsmith.spec.dtype import DType
from convsmith.spec.elementwise import ElementwiseProblem, ResampleProblem, identity
from convsmith.spec.expression import ACCUMULATOR, OPERAND, SCALAR
from convsmith.spec.formulas import Formula, Writer
from convsmith.spec.fused import FusedProblem, FusedWgradProblem, MaxPool, Prologue, SecondInput
from convsmith.spec.sizes import is_open, largest
from convsmith.spec.tensor import TensorSpec, channels_last


def chained(chain: Sequence[Lowered], stores_hidden: bool = False) -> Lowered | None:
    """Convolutions that each read the result of the one before. `stores_hidden` keeps the last one's input."""
    *earlier, last = chain
    *layers, conv = (step.problem for step in chain if isinstance(step.problem, FpropProblem))
    if len({layer.input.dtype.size_bytes for layer in (*layers, conv)}) > 1:
        return None
    further = [place for step in earlier for place in (step.places[WEIGHT], *step.places[FIRST_OPERAND:])]
    operands = (
        pair
        for step in earlier
        for pair in zip(step.places[FIRST_OPERAND:], step.problem.tensors[FIRST_OPERAND:], strict=True)
    )
    is_fixed = all(place.buffer.data is not None or varies_by_pixel(spec) for place, spec in operands)
    return Lowered(
        FusedProblem(conv, earlier=tuple(layers), fixed_operands=is_fixed, stores_hidden=stores_hidden),
        (
            chain[0].places[INPUT],
            *last.places[WEIGHT:],
            *further,
            *([earlier[-1].places[OUTPUT]] if stores_hidden else []),
        ),
        tuple(scalar for step in (last, *earlier) for scalar in step.scalars),
        last.label._replace(values=last.label.values + (earlier[-1].label.values if stores_hidden else ())),
    )


def with_history(copies: Sequence[Lowered], conv: Lowered) -> Lowered | None:
    """If the input is two runs of planes, and each of the copies writes one of those."""
    problem, whole, first = conv.problem, conv.places[INPUT], copies[0].places[0]
    assert isinstance(problem, FpropProblem)
    if len(first.spec.shape) != len(whole.spec.shape) or problem.transposed or problem.padding_mode != "zeros":
        return None
    depth, parts = problem.depth, []
    earlier = first.spec.shape[2] if first.offset_bytes == whole.offset_bytes else depth.size - first.spec.shape[2]
    if not 0 < earlier < depth.size:
        return None
    for planes in (range(earlier), range(earlier, depth.size)):
        spec, past = problem.input.sliced(2, planes)
        part = Place(whole.buffer, whole.offset_bytes + past, spec)
        sources = (
            each.places[1]._replace(spec=each.problem.tensors[1]) for each in copies if same_place(each.places[0], part)
        )
        parts.append(next(sources, part))
    history, frames = parts
    copied = sum(part.buffer is not whole.buffer for part in parts)
    if copied != len(copies) or any(part.spec.dtype is not problem.input.dtype for part in parts):
        return None
    axes = (replace(depth, size=depth.size - earlier, before=depth.before + earlier), *problem.axes[1:])
    joint = FusedProblem(replace(problem, input=frames.spec, axes=axes), history=history.spec)
    return replace(conv, problem=joint, places=(frames, *conv.places[INPUT + 1 :], history))


def with_second_input(copy: Lowered, conv: Lowered) -> Lowered | None:
    """If the copy writes a run of the input's channels."""
    problem, whole, written = conv.problem, conv.places[INPUT], copy.places[0]
    assert isinstance(problem, FpropProblem)
    source, image = copy.places[1]._replace(spec=copy.problem.tensors[1]), problem.input
    past_bytes = written.offset_bytes - whole.offset_bytes
    if len(source.spec.shape) != len(image.shape) or source.spec.dtype is not image.dtype or is_open(past_bytes):
        return None
    first, count = past_bytes // image.dtype.size_bytes, source.spec.shape[1]
    if image.strides[1] != 1 or not 0 <= first <= image.shape[1] - count:
        return None
    if not same_place(written, Place(whole.buffer, written.offset_bytes, image.part(1, first, count)[0])):
        return None
    joint = FusedProblem(problem, second_input=SecondInput(source.spec, first))
    return replace(conv, problem=joint, places=(*conv.places, source))


def is_all_of(view: Place, image: Place) -> bool:
    """Whether both are the whole of one buffer, and the second is channels-last."""
    is_dense = (
        image.spec.canonical().strides
        == TensorSpec.dense(image.spec.shape, image.spec.dtype, channels_last(len(image.spec.shape)))
        .canonical()
        .strides
    )
    sizes = {
        math.prod(n for n, stride in zip(p.spec.shape, p.spec.strides, strict=True) if stride > 0)
        for p in (view, image)
    }
    return is_dense and view.buffer is image.buffer and sizes == {view.buffer.size}


def with_prologue(before: Lowered, conv: Lowered) -> Lowered | None:
    pointwise, problem = before.problem, conv.problem
    assert isinstance(problem, FpropProblem | WgradProblem)
    if before.label.kind != "pointwise" or not isinstance(pointwise, ElementwiseProblem) or len(pointwise.results) > 1:
        return None
    if pointwise.compute_type is not DType.float32 or not is_all_of(before.places[0], conv.places[INPUT]):
        return None
    if problem.pixels == problem.input.shape[0]:  # an operand could then lie where the result is written
        return None

    # Each of the pointwise step's tensors, on the axes of the convolution's input.
    last = channels_last(len(problem.input.shape))
    order, image = order_of(pointwise.results[0].strides), problem.input.permuted(last)
    specs = []
    for tensor in (each.permuted(order) for each in pointwise.tensors):
        if (moved := Reshape(image.shape).move(tensor.shape, tensor.strides)) is None:
            return None
        specs.append(
            replace(tensor, shape=image.shape, strides=moved[1]).permuted([last.index(axis) for axis in sorted(last)])
        )
    specs, main, writer = [each.canonical() for each in specs], pointwise.main, Writer[int]()
    read = [writer.step(ACCUMULATOR) if index == main else writer.operand(index) for index in range(1, len(specs))]
    formula, operands = writer.finish(writer.inline(Formula(pointwise.expression, before.scalars), read))
    if specs[main].dtype is not problem.input.dtype or any(any(specs[index].strides[2:]) for index in operands):
        return None

    prologue = Prologue(formula.expression, tuple(specs[index] for index in operands))
    own = replace(problem, input=specs[main])
    places = [before.places[index]._replace(spec=specs[index]) for index in (main, *operands)]
    return Lowered(
        FusedProblem(own, prologue) if isinstance(own, FpropProblem) else FusedWgradProblem(own, prologue),
        (places[0], *conv.places[INPUT + 1 :], *places[1:]),
        conv.scalars + formula.scalars,
        conv.label,
    )


def with_pool(conv: Lowered, after: Lowered) -> Lowered | None:
    """If the step is a max pool of the convolution's result, with constant tables that show windows at even steps."""
    problem, pool, (result, source, *tables) = conv.problem, after.problem, after.places
    assert isinstance(pool, ResampleProblem)
    if not isinstance(problem, FpropProblem) or not same_place(source, conv.places[OUTPUT]):
        return None
    if pool.combine != "maximum" or not pool.fixed_tables or pool.result.dtype is not source.spec.dtype:
        return None
    if [table.axis for table in pool.tables] != [2, 3] or after.scalars[0] > identity("maximum", pool.result.dtype):
        return None
    axes = []
    for table, place in zip(pool.tables, tables, strict=True):
        data, size, outputs = place.buffer.data, source.spec.shape[table.axis], pool.result.shape[table.axis]
        if not table.window or table.window.dilation > 1 or data is None or data.size != largest(outputs):
            return None
        firsts = data.ravel().tolist()
        steps = {later - earlier for earlier, later in pairwise(firsts)}
        if len(steps) != 1 or min(steps) < 1 or not -table.taps < firsts[0] <= 0 or firsts[-1] >= largest(size):
            return None
        axes.append(Axis(size, table.taps, min(steps), before=-firsts[0]).with_outputs(outputs))
    problem = replace(problem, known_scales=_scales(conv)) if problem.input.dtype.is_integer else problem
    places = (*conv.places[:OUTPUT], result, *conv.places[FIRST_OPERAND:])
    label = conv.label._replace(values=after.label.values)
    return Lowered(FusedProblem(problem, pool=MaxPool(pool.result, tuple(axes))), places, conv.scalars, label)


def _scales(conv: Lowered) -> tuple[tuple[str, int], ...]:
    """Lists the scalars and the constant operands that are finite and not negative."""
    leaves: dict[tuple[str, int], Any] = {(SCALAR, slot): value for slot, value in enumerate(conv.scalars)}
    leaves |= {(OPERAND, slot): place.buffer.data for slot, place in enumerate(conv.places[FIRST_OPERAND:])}
    return tuple(leaf for leaf, data in leaves.items() if data is not None and np.all((data >= 0) & (data < np.inf)))


def with_reduction(conv: Lowered, after: Lowered, written: Collection[Value]) -> Lowered | None:
    """The reduction then runs where the convolution does, so its other operands must be there from the start."""
    problem = FusedProblem(conv.problem) if isinstance(conv.problem, FpropProblem) else conv.problem
    reduction = after.problem
    assert isinstance(reduction, ElementwiseProblem)
    if not isinstance(problem, FusedProblem) or problem.reduction:
        return None
    others = [place for index, place in enumerate(after.places) if index != reduction.main]
    is_ready = all(place.buffer not in written for place in others[len(reduction.results) :])
    if not is_ready or not is_all_of(after.places[reduction.main], conv.places[OUTPUT]):
        return None
    label = conv.label._replace(values=conv.label.values + after.label.values)
    return Lowered(replace(problem, reduction=reduction), (*conv.places, *others), conv.scalars + after.scalars, label)
