"""Fuses the steps on either side of a convolution into it, where the cost model says that this is faster.

Layers that each feed only the next become a chain, such as an inverted residual block, an MLP, or the two small layers
of a gate. A scale, shift and activation, or a gate's product, becomes a prologue that is applied as the input is
loaded. A reduction over the pixels, such as a norm's or a global pool's, has its sums gathered in the epilogue. A
causal layer reads its cached frames where they lie, in place of a concat's copy of them. This runs on the lowered
steps, as it depends on how every tensor lies in memory.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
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
from convsmith.spec.fused import FusedProblem, Prologue
from convsmith.spec.problem import Problem
from convsmith.spec.tensor import TensorSpec, channels_last

_LEAST_GAIN_US = 1.0  # below this, the estimates cannot tell
_LONGEST_CHAIN = 3


def fused(steps: Sequence[Lowered], outputs: Collection[Value], advisor: Advisor) -> list[Lowered]:
    steps = _with_chains(_with_histories(steps, outputs, advisor), outputs, advisor)
    uses = Counter(place.buffer for step in steps for place in step.places)
    written = {step.places[index].buffer for step in steps for index in step.problem.written}
    kept: dict[int, Lowered] = {}
    last_writers: dict[Value, int] = {}
    for index, step in enumerate(steps):
        if isinstance(step.problem, FpropProblem):
            source = step.places[INPUT].buffer
            before = last_writers.get(source, -1) if uses[source] == 2 and source not in outputs else -1
            if before in kept and (
                joint := _if_faster(_with_prologue(kept[before], step), advisor, kept[before], step)
            ):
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


def with_parts(steps: Iterable[Lowered]) -> Iterator[Lowered]:
    """The steps, and all those that were fused into them."""
    for step in steps:
        yield step
        yield from with_parts(step.parts)


def unfused_where_slower(steps: Iterable[Lowered], measured_us: Callable[[Problem], float | None]) -> list[Lowered]:
    """Puts a fused step's parts back, if it and all of them have been timed and they are the faster."""

    def fastest(step: Lowered) -> tuple[float | None, list[Lowered]]:
        own_us = measured_us(step.problem)
        ways = list(map(fastest, step.parts)) if own_us else []
        apart_us = sum(us or math.inf for us, _ in ways)
        if own_us and ways and apart_us < own_us:
            return apart_us, [each for _, way in ways for each in way]
        return own_us, [step]

    return [each for step in steps for each in (fastest(step)[1] if step.parts else [step])]


def _with_chains(steps: Sequence[Lowered], outputs: Collection[Value], advisor: Advisor) -> list[Lowered]:
    """Where chains would share a layer, the one that gains most is taken."""
    uses = Counter(place.buffer for step in steps for place in step.places)
    chains: dict[Value, tuple[Lowered, ...]] = {}  # the longest that ends in each buffer
    joints = []
    for step in steps:
        if isinstance(step.problem, FpropProblem) and step.problem.has_work:
            source = step.places[INPUT]
            before = chains.get(source.buffer, ()) if uses[source.buffer] == 2 and source.buffer not in outputs else ()
            is_fed = before and same_place(before[-1].places[OUTPUT], source)
            chain = chains[step.places[OUTPUT].buffer] = (*before, step)[-_LONGEST_CHAIN:] if is_fed else (step,)
            joints += [_if_faster(_chained(chain[i:]), advisor, *chain[i:]) for i in range(len(chain) - 1)]
    replaced: dict[Lowered, Lowered | None] = {}
    for joint in sorted(filter(None, joints), key=lambda each: -_gain_us(each, advisor, each.parts)):
        if replaced.keys().isdisjoint(joint.parts):
            replaced |= {**dict.fromkeys(joint.parts), joint.parts[-1]: joint}
    return [each for step in steps if (each := replaced.get(step, step))]


def _chained(chain: Sequence[Lowered]) -> Lowered | None:
    *earlier, last = chain
    *layers, conv = (step.problem for step in chain if isinstance(step.problem, FpropProblem))
    if len({layer.input.dtype for layer in (*layers, conv)}) > 1:
        return None
    further = [place for step in earlier for place in (step.places[WEIGHT], *step.places[FIRST_OPERAND:])]
    is_fixed = all(place.buffer.data is not None for place in further)
    return Lowered(
        FusedProblem(conv, earlier=tuple(layers), fixed_operands=is_fixed),
        (chain[0].places[INPUT], *last.places[WEIGHT:], *further),
        tuple(scalar for step in (last, *earlier) for scalar in step.scalars),
        last.label,
    )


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


def _gain_us(joint: Lowered, advisor: Advisor, apart: Iterable[Lowered]) -> float:
    joint_us = advisor.time_us(joint.problem)  # first, since most fusions have no kernel
    return sum(advisor.time_us(step.problem) for step in apart) - joint_us


def _if_faster(joint: Lowered | None, advisor: Advisor, *apart: Lowered) -> Lowered | None:
    try:
        if joint is None or _gain_us(joint, advisor, apart) < _LEAST_GAIN_US:
            return None
    except Unsupported:
        return None
    nodes = tuple(dict.fromkeys(node for step in apart for node in step.label.nodes))
    bridges = tuple(dict.fromkeys(bridge for step in apart for bridge in step.label.bridges))
    return replace(joint, label=joint.label._replace(nodes=nodes, bridges=bridges), parts=apart)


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
