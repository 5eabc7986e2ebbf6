"""Fuses the steps on either side of a convolution into it, where the cost model says that this is faster.

Layers that each feed only the next become a chain, such as an inverted residual block, an MLP, or the two small layers
of a gate. Such a gate may also take in the pool before it and the product after it. A scale, shift and activation, or a
gate's product, becomes a prologue that is applied as the input is loaded. So does all of a group or instance norm but
its statistics, while those of a layer norm go into the next epilogue. A max pool runs in the epilogue. So does the
first pass of a reduction, such as a norm's or a global pool's. In place of a concat's copy, a layer reads cached frames
or a shortcut's channels where they lie. This runs on the lowered steps, as it depends on how every tensor lies in
memory.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from convsmith.errors import Unsupported
from convsmith.graph.excitation import as_one_block, with_depthwise
from convsmith.graph.fused_steps import (
    chained,
    with_history,
    with_pool,
    with_prologue,
    with_reduction,
    with_second_input,
)
from convsmith.graph.ir import Value
from convsmith.graph.lowering import Lowered
from convsmith.graph.norm_steps import statistics_and_application, statistics_and_layer
from convsmith.graph.passes.concats import same_place
from convsmith.graph.placement import Place
from convsmith.graph.problems import Advisor
from convsmith.runtime.overlap import ANY_ADDRESS, share_elements
from convsmith.spec.conv import INPUT, OUTPUT, FpropProblem, WgradProblem
from convsmith.spec.elementwise import ElementwiseProblem, ResampleProblem
from convsmith.spec.fused import FusedProblem
from convsmith.spec.problem import Problem
from convsmith.spec.sizes import Undecided

_LEAST_GAIN_US = 1.0  # below this, the estimates cannot tell
_SHORT_US = 7.0  # for steps that together take less, the least gain shrinks in proportion
_TRIAL_LOSS = 0.3  # of the parts' time: a chain that is estimated to lose less is still worth timing
_LONGEST_CHAIN = 3


def fused(steps: Sequence[Lowered], outputs: Collection[Value], advisor: Advisor) -> list[Lowered]:
    """The result must still pass through `unfused_where_slower`.

    Three kinds of chain gain least: those that store their hidden values, a dense layer larger than 1x1 with one
    more layer, and trials, which stay only if tuning finds them faster. So a last round forms these, from the
    layers that no other fusion has taken.
    """
    steps = _with_chains(_without_concats(steps, outputs, advisor), outputs, advisor, is_last_round=False)
    for fuse in (_with_excitations, _with_norms_shrunk, _with_neighbours):
        steps = fuse(steps, outputs, advisor)
    return _with_chains(steps, outputs, advisor, is_last_round=True)


def _with_excitations(steps: Sequence[Lowered], outputs: Collection[Value], advisor: Advisor) -> list[Lowered]:
    """A block runs where its product did. It competes with sums in the layer before and a prologue in the one after.

    It may also take in a depthwise layer before it, even from the end of a chain.
    """
    writers = {step.places[index].buffer: step for step in steps for index in step.problem.written}
    users = defaultdict[Value, list[Lowered]](list)
    for step in steps:
        for place in step.places:
            users[place.buffer].append(step)

    def ends(value: Value) -> list[Lowered]:
        """The step that writes a value and the one that reads it, if nothing else needs it."""
        return users[value] if len(users[value]) == 2 and value in writers and value not in outputs else []

    replaced: dict[Lowered, Lowered | None] = {}
    for gate in (step for step in steps if isinstance(step.problem, FusedProblem)):
        before, after = (ends(gate.places[index].buffer) for index in (INPUT, OUTPUT))
        if not (before and after) or not replaced.keys().isdisjoint(parts := (before[0], gate, after[1])):
            continue
        pool, product = parts[::2]
        if not (joint := _if_faster(as_one_block(*parts), advisor, *parts)):
            continue
        readers = ends(product.places[0].buffer)[1:]
        layer = next((each for each in readers if each.places[INPUT].buffer is product.places[0].buffer), None)
        with_gate = with_prologue(product, layer) if layer and isinstance(layer.problem, FpropProblem) else None
        apart_us = _reduction_us(pool, writers, advisor) + _added_us(product, with_gate, layer, advisor)
        # Each way has its time, without that of the step which writes the image, and the steps that it replaces.
        ways: list[tuple[float, dict[Lowered, Lowered | None]]] = [
            (apart_us + advisor.time_us(gate.problem), {}),
            (advisor.time_us(joint.problem), {pool: None, gate: None, product: joint}),
        ]
        image = joint.places[INPUT].buffer
        if (writer := writers.get(image)) and len(users[image]) == 3 and image not in outputs:
            *rest, last = writer.parts if _is_short_chain(writer) else (writer,)
            if writer not in replaced and (whole := _if_faster(with_depthwise(last, joint), advisor, last, joint)):
                added_us = -_gain_us(whole, advisor, [writer]) + sum(advisor.time_us(each.problem) for each in rest)
                ways.append((added_us, {writer: next(iter(rest), None), pool: None, gate: None, product: whole}))
        replaced |= min(ways, key=lambda way: way[0])[1]
    return [each for step in steps if (each := replaced.get(step, step))]


def _is_short_chain(step: Lowered) -> bool:
    return isinstance(step.problem, FusedProblem) and len(step.problem.layers) == len(step.parts) == 2


def _with_norms_shrunk(steps: Sequence[Lowered], outputs: Collection[Value], advisor: Advisor) -> list[Lowered]:
    """Where only one convolution reads a norm's result, the norm may shrink to its statistics."""
    uses = Counter(place.buffer for step in steps for place in step.places)
    writers = {step.places[index].buffer: step for step in steps for index in step.problem.written}
    replaced: dict[Lowered, Lowered] = {}
    for conv in steps:
        source = conv.places[INPUT].buffer
        if not isinstance(conv.problem, FpropProblem) or uses[source] > 2 or source in outputs:
            continue
        if not (norm := writers.get(source)) or norm.label.kind != "reduce":
            continue
        if parts := statistics_and_application(norm, conv.problem.input.shape[1]):
            statistics, layer = parts[0], _if_faster(with_prologue(parts[1], conv), advisor, parts[1], conv)
            if not layer:
                continue
            added_us = advisor.time_us(statistics.problem)
        elif parts := statistics_and_layer(norm, conv):
            statistics, layer = parts
            added_us = _reduction_us(statistics, writers, advisor)
        else:
            continue
        gain_us = advisor.time_us(norm.problem) + advisor.time_us(conv.problem) - advisor.time_us(layer.problem)
        if gain_us - added_us > _LEAST_GAIN_US:
            replaced |= {norm: statistics, conv: layer}
    return [replaced.get(step, step) for step in steps]


def _reduction_us(step: Lowered, writers: Mapping[Value, Lowered], advisor: Advisor) -> float:
    """What a reduction costs, given that the step which writes its operand may gather its sums."""
    assert isinstance(step.problem, ElementwiseProblem)
    writer = writers.get(step.places[step.problem.main].buffer)
    return _added_us(step, writer and with_reduction(writer, step, writers), writer, advisor)


def _added_us(step: Lowered, joint: Lowered | None, host: Lowered | None, advisor: Advisor) -> float:
    """What a step costs by itself, or what it adds to a `host` that it can join, whichever is less."""
    alone_us = advisor.time_us(step.problem)
    with suppress(Unsupported):
        if joint and host:
            return min(alone_us, advisor.time_us(joint.problem) - advisor.time_us(host.problem))
    return alone_us


def _with_neighbours(steps: Sequence[Lowered], outputs: Collection[Value], advisor: Advisor) -> list[Lowered]:
    """Gives convolutions their prologues, pools and reductions."""
    uses = Counter(place.buffer for step in steps for place in step.places)
    written = {step.places[index].buffer for step in steps for index in step.problem.written}
    kept: dict[int, Lowered] = {}
    last_writers: dict[Value, int] = {}
    last_layer = 0
    for index, step in enumerate(steps):
        if isinstance(step.problem, FpropProblem | WgradProblem | ResampleProblem):
            is_conv = not isinstance(step.problem, ResampleProblem)
            source, join = (step.places[INPUT].buffer, with_prologue) if is_conv else (step.places[1].buffer, with_pool)
            before = last_writers.get(source, -1) if uses[source] == 2 and source not in outputs else -1
            if before in kept and (joint := _if_faster(join(kept[before], step), advisor, kept[before], step)):
                step = joint
                del kept[before]
            if is_conv:  # the steps before this layer are unlikely to be fused further
                for settled in filter(None, map(kept.get, range(last_layer, index))):
                    advisor.expect(settled.problem)
                last_layer = index
        elif isinstance(step.problem, ElementwiseProblem) and step.problem.axes:
            before = last_writers.get(step.places[step.problem.main].buffer, -1)
            if before in kept and (
                joint := _if_faster(with_reduction(kept[before], step, written), advisor, kept[before], step)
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
    """Puts a fused step's parts back if they were timed to be faster, and a trial's unless it was."""

    def fastest(step: Lowered) -> tuple[float | None, list[Lowered]]:
        own_us = measured_us(step.problem)
        if not step.parts or not (own_us or step.is_trial):
            return own_us, [step]
        ways = list(map(fastest, step.parts))
        apart_us = sum(us or 0 for us, _ in ways) if all(us for us, _ in ways) else None
        is_slower = apart_us < own_us if own_us and apart_us else step.is_trial
        return (apart_us, [each for _, way in ways for each in way]) if is_slower else (own_us, [step])

    return [each for step in steps for each in (fastest(step)[1] if step.parts else [step])]


def _with_chains(
    steps: Sequence[Lowered], outputs: Collection[Value], advisor: Advisor, is_last_round: bool
) -> list[Lowered]:
    """A chain runs where its last layer did. Where chains would share a layer, the one that gains most is taken."""
    uses = Counter(place.buffer for step in steps for place in step.places)
    chains: dict[Value, tuple[Lowered, ...]] = {}  # the longest that ends in each buffer, until another step uses that
    joints = []
    for step in steps:
        ended = {buffer: chains.pop(buffer, ()) for buffer in {place.buffer for place in step.places}}
        if not (isinstance(step.problem, FpropProblem) and step.problem.has_work):
            continue
        source, *others = step.places
        before = ended[source.buffer]
        if (
            not before
            or not same_place(before[-1].places[OUTPUT], source)
            or source.buffer in (p.buffer for p in others)
        ):
            before = ()
        elif uses[source.buffer] > 2 or source.buffer in outputs:
            for earlier in dict.fromkeys((before[-1:], before[-2:])) if is_last_round else ():
                joints.append(_if_faster(chained((*earlier, step), True), advisor, *earlier, step, or_trial=True))
            before = ()
        chain = chains[step.places[OUTPUT].buffer] = (*before, step)[-_LONGEST_CHAIN:]
        for own in (chain[i:] for i in range(len(chain) - 1)):
            if is_last_round or len(own) > 2 or not _has_dense_window(own[0]):
                joints.append(_if_faster(chained(own), advisor, *own, or_trial=is_last_round))
    replaced: dict[Lowered, Lowered | None] = {}
    by_parts = {joint.parts: joint for joint in joints if joint}
    for parts, joint in sorted(by_parts.items(), key=lambda item: -_gain_us(item[1], advisor, item[0])):
        if replaced.keys().isdisjoint(parts):
            shorter = by_parts.get(parts[1:]) if _has_dense_window(parts[0]) else None  # tuning may fall back to it
            chosen = replace(joint, parts=(parts[0], shorter)) if shorter else joint
            replaced |= {**dict.fromkeys(parts), parts[-1]: chosen}
    return [each for step in steps if (each := replaced.get(step, step))]


def _has_dense_window(step: Lowered) -> bool:
    return isinstance(step.problem, FpropProblem) and step.problem.groups == 1 and step.problem.taps > 1


def _without_concats(steps: Sequence[Lowered], outputs: Collection[Value], advisor: Advisor) -> list[Lowered]:
    users = defaultdict[Value, list[tuple[Lowered, Place]]](list)
    for step in steps:
        for place in step.places:
            users[place.buffer].append((step, place))
    replaced: dict[Lowered, Lowered | None] = {}
    for conv in steps:
        if not isinstance(conv.problem, FpropProblem):
            continue
        whole = conv.places[INPUT]
        sharers = [] if whole.buffer in outputs else users[whole.buffer]
        copies = [
            copy
            for copy, part in sharers
            if copy.label.kind == "concat" and part is copy.places[0]
            if [step for step, place in sharers if step is not copy and _overlap(place, part)] == [conv]
        ]
        joint = with_history(copies, conv) if copies and conv.problem.has_depth else None
        joint = joint or (with_second_input(copies[0], conv) if len(copies) == 1 else None)
        if joint := _if_faster(joint, advisor, *copies, conv):
            replaced |= {**dict.fromkeys(copies), conv: joint}
    return [each for step in steps if (each := replaced.get(step, step))]


def _overlap(a: Place, b: Place) -> bool:
    """With open sizes, the two are taken to."""
    try:
        return share_elements(ANY_ADDRESS + a.offset_bytes, a.spec, ANY_ADDRESS + b.offset_bytes, b.spec)
    except Undecided:
        return True


def _gain_us(joint: Lowered, advisor: Advisor, apart: Iterable[Lowered]) -> float:
    """The cost models were fitted where L2 is large, and on other GPUs some promise more than memory can deliver."""

    def time_us(step: Lowered) -> float:
        return max(advisor.time_us(step.problem), advisor.memory_floor_us(step.problem))

    joint_us = time_us(joint)  # first, since most fusions have no kernel
    return sum(map(time_us, apart)) - joint_us


def _if_faster(joint: Lowered | None, advisor: Advisor, *apart: Lowered, or_trial: bool = False) -> Lowered | None:
    if joint is None:
        return None
    try:
        gain_us = _gain_us(joint, advisor, apart)
    except Unsupported:
        return None
    apart_us = sum(advisor.time_us(step.problem) for step in apart)
    is_trial = gain_us < _LEAST_GAIN_US * min(apart_us / _SHORT_US, 1)
    if is_trial and not (or_trial and -gain_us < _TRIAL_LOSS * apart_us):
        return None
    nodes = tuple(dict.fromkeys(node for step in apart for node in step.label.nodes))
    bridges = tuple(dict.fromkeys(bridge for step in apart for bridge in step.label.bridges))
    return replace(joint, label=joint.label._replace(nodes=nodes, bridges=bridges), parts=apart, is_trial=is_trial)
