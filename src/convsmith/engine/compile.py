"""From a model and a request to a program: the passes, the choice of kernels, and the arena."""

from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from convsmith.engine.arena import plan_arena
from convsmith.engine.branches import orders
from convsmith.engine.build import Build, Request, Saved
from convsmith.engine.constants import Contents, as_constants
from convsmith.engine.network import Types
from convsmith.engine.planner import EnginePlanner
from convsmith.errors import InvalidProblem, Unsupported
from convsmith.graph.fusion import fused, unfused_where_slower, with_parts
from convsmith.graph.ir import Graph, Value
from convsmith.graph.lowering import Lowered, lowered
from convsmith.graph.model import Model
from convsmith.graph.operators import random
from convsmith.graph.passes import passes
from convsmith.graph.slices import Stretch, in_slices, stretches
from convsmith.graph.updates import with_safe_updates
from convsmith.graph.views import order_of
from convsmith.graph.weight_casts import with_weights_cast_together
from convsmith.program.address import Address
from convsmith.program.program import Program, Step
from convsmith.runtime.gpu import Gpu
from convsmith.spec.attention import AttentionProblem
from convsmith.spec.conv import ConvProblem, FpropProblem
from convsmith.spec.dtype import EIGHT_BIT
from convsmith.spec.problem import Problem
from convsmith.spec.tensor import TensorSpec
from convsmith.tuning.measure import Sample
from convsmith.tuning.tuner import time_networks


class _Layout(NamedTuple):
    program: Program
    contents: Contents
    alive_bytes: int


def compile_network(
    model: Model,
    types: Types,
    request: Request,
    planner: EnginePlanner | None,
    tunes_on: Gpu | None,
    calibrates: bool = False,
) -> Saved:
    """With no planner, the program is for the CPU. With no GPU that it `tunes_on`, nothing is timed."""
    restructures = not calibrates and types.dtype not in EIGHT_BIT
    graph, outputs = _optimised(model, types, request, planner, restructures)
    lay_out = partial(_laid_out, model, graph, (*request.inputs, *outputs), planner)
    work = lowered(graph)
    if planner and model.trains:
        work = with_weights_cast_together(work, set(graph.inputs))
    if planner and not calibrates and not (planner.options.family or planner.options.config):
        work = fused(work, graph.outputs, planner)
        _tune(with_parts(work), planner, tunes_on)
        work = unfused_where_slower(work, lambda problem: planner.decision(problem).time_us)
        if not (request.ranges or model.updates):
            work = _sliced_where_faster(work, graph.outputs, lay_out, planner, tunes_on)
    if model.updates:
        values_of = dict(zip((p.name for p in model.inputs + model.outputs), graph.inputs + graph.outputs, strict=True))
        work = with_safe_updates(work, {values_of[new]: values_of[old] for new, old in model.updates.items()})
    _tune(work, planner, tunes_on)

    program, contents, alive_bytes = lay_out(work)
    notes = tuple(_notes(program, types, types.kept(model)))
    if request.ranges:
        ranges = "; ".join(f"{each}, chosen at {each.typical}" for each in request.ranges)
        notes += (f"these steps serve {ranges}",)
    basis = planner.basis(each.problem for each in work) if planner else None
    return Build(program, alive_bytes, model.structure, notes, basis), contents


def _tune(work: Iterable[Lowered], planner: EnginePlanner | None, gpu: Gpu | None) -> None:
    if planner and gpu and (untuned := planner.untuned({each.problem: _sample(each) for each in work})):
        planner.tune(gpu, untuned)


def _sliced_where_faster(
    work: list[Lowered],
    outputs: Collection[Value],
    lay_out: Callable[[Sequence[Lowered]], _Layout],
    planner: EnginePlanner,
    gpu: Gpu | None,
) -> list[Lowered]:
    """What stays in L2 depends on the steps around a stretch, so the whole network is timed with each count."""

    def race(gpu: Gpu, steps: list[Lowered], stretch: Stretch) -> tuple[int, float]:
        ways = {1: steps}
        for count in stretch.counts:
            with suppress(Unsupported):  # a fused step may have no kernel for a slice's shape
                for step in (sliced := in_slices(steps, outputs, stretch, count)):
                    planner.decision(step.problem)
                ways[count] = sliced
        _tune(chain(*ways.values()), planner, gpu)
        layouts = list(map(lay_out, ways.values()))
        times_us = time_networks(gpu, planner.target, [each.program for each in layouts], layouts[0].contents)
        return min(zip(ways, times_us, strict=True), key=lambda pair: pair[1])

    for stretch in stretches(work, outputs, planner):
        problems = [step.problem for step in stretch.steps]
        count = planner.slice_count(problems, partial(race, gpu, work, stretch) if gpu else None)
        work = in_slices(work, outputs, stretch, count if count in stretch.counts else 1)
    return work


def _laid_out(
    model: Model, graph: Graph, tensors: tuple[TensorSpec, ...], planner: EnginePlanner | None, work: Sequence[Lowered]
) -> _Layout:
    """Gives every buffer its address, and every step its launches."""
    ports = {value: Address(index) for index, value in enumerate(graph.inputs + graph.outputs)}
    workspaces = [planner.alone(each.problem).workspace_bytes if planner else 0 for each in work]
    donated = (v for v, spec in zip(graph.inputs, tensors, strict=False) if v.name in model.donated and _is_whole(spec))
    arena = plan_arena(work, workspaces, ports, set(donated), _firsts_beside(work, planner) if planner else ())
    values = {p.buffer: p.buffer.data for each in work for p in each.places if p.buffer.data is not None}
    packed = as_constants(list(values.values()))
    buffers = {constant: len(tensors) + 1 + index for index, constant in enumerate(dict(packed))}
    starts: dict[Any, Address] = {
        key: (ports[arena.hosts[key]] if key in arena.hosts else Address(len(tensors))).plus(offset)
        for key, offset in arena.offsets.items()
    }
    starts |= ports | {value: Address(buffers[constant]) for value, (constant, _) in zip(values, packed, strict=True)}

    steps, scalars = [], list[float]()
    for index, each in enumerate(work):
        addresses = (starts[place.buffer].plus(place.offset_bytes) for place in each.places)
        own_scalars = range(len(scalars), len(scalars) + len(each.scalars))
        step = Step.of(each.problem, addresses, starts.get(index, Address(len(tensors))), own_scalars)
        steps.append(replace(step, tensors=_readable(each.problem), label=each.label))
        scalars += each.scalars
    written = tuple(range(len(graph.inputs), len(tensors)))
    program = Program(tensors, written, tuple(steps), arena.size_bytes, tuple(buffers), tuple(scalars))
    return _Layout(_alternating(planner.plan(program)) if planner else program, dict(packed), arena.alive_bytes)


def _firsts_beside(work: Sequence[Lowered], planner: EnginePlanner) -> list[int]:
    """Finds for each step the first that could run beside it, if every value had memory of its own."""
    buffers: dict[object, int] = {}
    steps = []
    for each in work:
        addresses = (Address(buffers.setdefault(p.buffer, len(buffers)), p.offset_bytes) for p in each.places)
        step = Step.of(each.problem, addresses, Address(0))
        steps.append(replace(step, label=each.label, launches=tuple(planner.alone(each.problem).launches)))
    return [order.first_beside for order in orders(steps, planner.target)]


def _readable(problem: Problem) -> tuple[TensorSpec, ...]:
    """A step may also read the zeros that its weight is stored with."""
    if isinstance(problem, FpropProblem) and problem.weight_pitch:
        return problem.with_weight_padded(problem.weight_pitch).tensors
    return problem.tensors


def _is_whole(spec: TensorSpec) -> bool:
    """Whether it has no gaps or repeats, and is as aligned as any buffer of the arena is taken to be."""
    return spec == TensorSpec.dense(spec.shape, spec.dtype, order_of(spec.strides)).canonical()


def _optimised(
    model: Model, types: Types, request: Request, planner: EnginePlanner | None, restructures: bool
) -> tuple[Graph, list[TensorSpec]]:
    """The graph after its passes, and how its outputs lie."""
    specs = dict(zip((port.name for port in model.inputs), request.inputs, strict=True))
    values = {
        name: np.frombuffer(data, specs[name].dtype.numpy).reshape(specs[name].shape) for name, data in request.values
    }
    if random.STATE in model.constants:
        values[random.STATE] = random.state_for(types.seed)
    graph = model.graph([spec.shape for spec in request.inputs], values)
    outputs = _output_specs(model, graph.outputs, request.outputs, types)
    for value, spec in zip(graph.inputs, request.inputs, strict=True):
        value.dtype, value.strides, value.alignment_bytes = spec.dtype, spec.strides, spec.alignment_bytes
    named = [
        (port.name, specs[model.updates[port.name]] if port.name in model.updates else spec)
        for port, spec in zip(model.outputs, outputs, strict=True)
    ]
    named = [(name, replace(spec, strides=()) if name in model.any_layout else spec) for name, spec in named]
    ranges = {name: (low, high) for name, low, high in types.ranges}
    kept = types.kept(model)
    for rewrite in passes(types.dtype, kept, named, planner, types.precision, ranges, restructures, model.trains):
        rewrite(graph)
    return graph, [replace(s, strides=v.strides or ()) for (_, s), v in zip(named, graph.outputs, strict=True)]


def _output_specs(
    model: Model, made: Sequence[Any], given: Sequence[TensorSpec | None], types: Types
) -> list[TensorSpec]:
    specs = []
    for port, value, out in zip(model.outputs, made, given or [None] * len(made), strict=True):
        new = TensorSpec.dense(value.shape, types.at_the_edge(value.dtype), model.orders.get(port.name))
        if out and (out.shape != new.shape or out.dtype is not new.dtype):
            raise InvalidProblem(
                f"out for {port.name!r} is {out.shape} {out.dtype}; it must be {new.shape} {new.dtype}"
            )
        specs.append(out or new)
    return specs


def _sample(work: Lowered) -> Sample:
    """The reference of a convolution or an attention makes its own data. Any other step takes its real constants."""
    if isinstance(work.problem, ConvProblem | AttentionProblem):
        return Sample(work.scalars)
    whole = ((index, place.buffer.data) for index, place in enumerate(work.places) if not place.offset_bytes)
    return Sample(work.scalars, {index: data.ravel("K") for index, data in whole if data is not None and data.size})


def _alternating(program: Program) -> Program:
    """Successive launches take their tiles in opposite orders if they can, so that each begins with what is in L2."""
    steps, backwards = [], True
    for step in program.steps:
        launches = []
        for launch in step.launches:
            backwards = launch.can_reverse and not backwards
            launches.append(launch.reversed() if backwards else launch)
        steps.append(replace(step, launches=tuple(launches)))
    return replace(program, steps=tuple(steps))


def _notes(program: Program, types: Types, kept: Collection[str]) -> list[str]:
    """Which convolutions make no use of the precision, or stay in float where others are 8-bit."""
    steps = (step for step in program.steps if step.label.slice[0] == 0)
    layers = [(step, step.problem) for step in steps if isinstance(step.problem, ConvProblem)]
    notes, floats = [], [(step, problem) for step, problem in layers if problem.input.dtype not in EIGHT_BIT]
    in_full = sum(all(launch.precision == "full" for launch in step.launches) for step, _ in floats)
    if types.precision != "full" and in_full:
        some = "these kernels" if in_full == len(floats) else f"{in_full} of {len(floats)} convolutions"
        notes.append(f"precision={types.precision!r} allows less, but {some} compute in full precision")
    for step, problem in floats if types.dtype in EIGHT_BIT or len(floats) < len(layers) else ():
        if not set(step.label.nodes).isdisjoint(kept):
            reason = "keep_float32 names it"
        else:
            reason = "it has no scales that suit it" if problem.fixed_weight else "its weight is not a constant"
        notes.append(f"{' + '.join(step.label.nodes)} stays in {problem.input.dtype}: {reason}")
    return notes
