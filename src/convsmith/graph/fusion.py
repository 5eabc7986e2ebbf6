"""Fuses the steps on either side of a convolution into it, where the cost model says that this is faster.

A scale, shift and activation, or a gate, becomes a prologue that is applied as the input is loaded. A reduction over
the pixels, such as a norm's or a global pool's, has its sums gathered in the epilogue. The two small layers of a gate
become one launch. A causal layer reads its cached frames where they lie, in place of a concat's copy of them. This runs
on the lowered steps, as it depends on how every tensor lies in memory.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

from convsmith.errors import Unsupported
from convsmith.graph.ir import Value
from convsmith.graph.lowering import Lowered
from convsmith.graph.passes.concats import same_place
from convsmith.graph.placement import Place
from convsmith.graph.problems import Advisor
from convsmith.graph.views import Reshape, order_of
from convsmith.runtime.overlap import ANY_ADDRESS, share_elements
from convsmith.spec.conv import FIRST_OPERAND, INPUT, OUTPUT, WEIGHT, FpropProblem
from convsmith.spec.dtype import DType
from convsmith.spec.elementwise import ElementwiseProblem
from convsmith.spec.expression import ACCUMULATOR
from convsmith.spec.formulas import Formula, Writer
from convsmith.spec.fused import FusedProblem, GateProblem, Prologue
from convsmith.spec.tensor import TensorSpec, channels_last

_LEAST_GAIN_US = 1.0  # below this, the estimates cannot tell


def fused(steps: Sequence[Lowered], outputs: Collection[Value], advisor: Advisor) -> list[Lowered]:
    steps = _with_histories(steps, outputs, advisor)
    uses = Counter(place.buffer for step in steps for place in step.places)
    written = {step.places[index].buffer for step in steps for index in step.problem.written}
    kept: dict[int, Lowered] = {}
    last_writers: dict[Value, int] = {}
    for index, step in enumerate(steps):
        if isinstance(step.problem, FpropProblem):
            source = step.places[INPUT].buffer
            before = last_writers.get(source, -1) if uses[source] == 2 and source not in outputs else -1
            if before in kept and (joint := _if_faster(_joined(kept[before], step), advisor, kept[before], step)):
                step = joint
                del kept[before]
        elif isinstance(step.problem, ElementwiseProblem) and step.problem.axes:
            before = last_writers.get(step.places[step.problem.main].buffer, -1)
            if before in kept and (
                joint := _if_faster(_with_reduction(kept[before], step, written), advisor, kept[before], step)
            ):
                kept[before] = joint
                last_writers |= {place.buffer: -1 for place in step.places[: len(step.problem.results)]}
                continue
        kept[index] = step
        last_writers |= {step.places[each].buffer: index for each in step.problem.written}
    return list(kept.values())


def _with_histories(steps: Sequence[Lowered], outputs: Collection[Value], advisor: Advisor) -> list[Lowered]:
    users = defaultdict[Value, list[tuple[Lowered, Place]]](list)
    for step in steps:
        for place in step.places:
            users[place.buffer].append((step, place))
    replaced: dict[Lowered, Lowered | None] = {}
    for conv in steps:
        if not isinstance(conv.problem, FpropProblem) or not conv.problem.has_depth:
            continue
        whole = conv.places[INPUT]
        sharers = [] if whole.buffer in outputs else users[whole.buffer]
        copies = [
            copy
            for copy, part in sharers
            if copy.label.kind == "concat" and part is copy.places[0]
            if [step for step, place in sharers if step is not copy and _overlap(place, part)] == [conv]
        ]
        if copies and (joint := _if_faster(_with_history(copies, conv), advisor, *copies, conv)):
            replaced |= {**dict.fromkeys(copies), conv: joint}
    return [each for step in steps if (each := replaced.get(step, step))]


def _overlap(a: Place, b: Place) -> bool:
    return share_elements(ANY_ADDRESS + a.offset_bytes, a.spec, ANY_ADDRESS + b.offset_bytes, b.spec)


def _with_history(copies: Sequence[Lowered], conv: Lowered) -> Lowered | None:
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


def _if_faster(joint: Lowered | None, advisor: Advisor, *apart: Lowered) -> Lowered | None:
    if joint is None:
        return None
    try:
        joint_us = advisor.time_us(joint.problem)
    except Unsupported:
        return None
    if joint_us + _LEAST_GAIN_US > sum(advisor.time_us(step.problem) for step in apart):
        return None
    nodes = tuple(dict.fromkeys(node for step in apart for node in step.label.nodes))
    bridges = tuple(dict.fromkeys(bridge for step in apart for bridge in step.label.bridges))
    return replace(joint, label=joint.label._replace(nodes=nodes, bridges=bridges))


def _is_all_of(view: Place, image: Place) -> bool:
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


def _joined(before: Lowered, conv: Lowered) -> Lowered | None:
    """A convolution, with the step that makes its input for it alone."""
    first, second = before.problem, conv.problem
    if not (isinstance(first, FpropProblem) and isinstance(second, FpropProblem)):
        return _with_prologue(before, conv)
    are_linear = all(
        each.groups == 1 and not each.padded and each.input.shape[2:] == each.weight.shape[2:] == (1, 1)
        for each in (first, second)
    )
    if not are_linear or first.output != second.input or first.input.dtype is not second.input.dtype:
        return None
    places = (before.places[INPUT], *conv.places[WEIGHT:], before.places[WEIGHT], *before.places[FIRST_OPERAND:])
    return Lowered(GateProblem(first, second), places, conv.scalars + before.scalars, conv.label)


def _with_prologue(before: Lowered, conv: Lowered) -> Lowered | None:
    pointwise, problem = before.problem, conv.problem
    assert isinstance(problem, FpropProblem)
    if before.label.kind != "pointwise" or not isinstance(pointwise, ElementwiseProblem) or len(pointwise.results) > 1:
        return None
    if pointwise.compute_type is not DType.float32 or not _is_all_of(before.places[0], conv.places[INPUT]):
        return None
    if problem.pixels == problem.output.shape[0]:  # an operand could then lie where the result is written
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
    places = [before.places[index]._replace(spec=specs[index]) for index in (main, *operands)]
    return Lowered(
        FusedProblem(replace(problem, input=specs[main]), prologue),
        (places[0], *conv.places[INPUT + 1 :], *places[1:]),
        conv.scalars + formula.scalars,
        conv.label,
    )


def _with_reduction(conv: Lowered, after: Lowered, written: Collection[Value]) -> Lowered | None:
    """The reduction then runs where the convolution does, so its other operands must be there from the start."""
    problem = FusedProblem(conv.problem) if isinstance(conv.problem, FpropProblem) else conv.problem
    reduction = after.problem
    assert isinstance(reduction, ElementwiseProblem)
    if not isinstance(problem, FusedProblem) or problem.reduction:
        return None
    others = [place for index, place in enumerate(after.places) if index != reduction.main]
    is_ready = all(place.buffer not in written for place in others[len(reduction.results) :])
    if not is_ready or not _is_all_of(after.places[reduction.main], conv.places[OUTPUT]):
        return None
    label = conv.label._replace(values=conv.label.values + after.label.values)
    return Lowered(replace(problem, reduction=reduction), (*conv.places, *others), conv.scalars + after.scalars, label)
