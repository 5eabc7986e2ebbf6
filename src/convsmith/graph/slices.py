"""Runs a stretch of memory-bound steps on one slice of the batch after another, so that its values stay in L2.

All the slices of a step are the same problem, and so share their kernels. A value that only the stretch uses gets a
buffer of one slice. The arena then gives each slice the same bytes, which are overwritten before L2 has to evict them.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from convsmith.graph.ir import Value
from convsmith.graph.lowering import Lowered
from convsmith.graph.placement import Place
from convsmith.graph.problems import Advisor
from convsmith.kernels.codegen.conv_config import pixel_operands
from convsmith.spec.conv import WEIGHT, FpropProblem
from convsmith.spec.elementwise import ElementwiseProblem, ResampleProblem
from convsmith.spec.fused import FusedProblem
from convsmith.spec.problem import Problem
from convsmith.spec.tensor import WIDEST_ACCESS_BYTES, TensorSpec

_MOST_SLICES, _MOST_STEPS = 64, 32


class Stretch(NamedTuple):
    """Consecutive steps that can all finish one slice of the batch before the next slice begins."""

    steps: Sequence[Lowered]
    counts: Sequence[int]  # of slices that are worth timing, the likeliest first


class _Indivisible(Exception):
    """The problem has no axis of independent work that so many slices divide evenly."""


def _cut(tensor: TensorSpec, count: int, axis: int = 0) -> TensorSpec:
    """The first slice. Its alignment is that of every slice."""
    length, rest = divmod(tensor.shape[axis], count)
    if rest or not length:
        raise _Indivisible
    return tensor.part(axis, length, length)[0]


def _cut_conv(conv: FpropProblem, count: int) -> FpropProblem:
    return conv.with_tensors([each if i == WEIGHT else _cut(each, count) for i, each in enumerate(conv.tensors)])


def _cut_elementwise(problem: ElementwiseProblem, count: int) -> ElementwiseProblem:
    strides = problem.tensors[problem.main].strides
    axis = max(range(len(strides)), key=strides.__getitem__, default=None)
    if axis is None or axis in problem.axes:
        raise _Indivisible
    part = problem.with_tensors([_cut(tensor, count, axis) for tensor in problem.tensors])
    if part.main != problem.main:  # a fused problem would number its tensors differently
        raise _Indivisible
    return part


def _cut_problem(problem: Problem, count: int) -> Problem:
    match problem:
        case FpropProblem():
            return _cut_conv(problem, count)
        case ElementwiseProblem():
            return _cut_elementwise(problem, count)
        case ResampleProblem(choices=None) if all(table.axis for table in problem.tables):
            return replace(problem, result=_cut(problem.result, count), input=_cut(problem.input, count))
        case FusedProblem(
            conv=conv, prologue=prologue, reduction=reduction, history=None, pool=pool, second_input=second
        ):
            earlier = tuple(_cut_conv(layer, count) for layer in problem.earlier)
            # A residual of one pixel would pass for a bias, which a chain reads before the previous grid has ended.
            if list(map(pixel_operands, earlier)) != list(map(pixel_operands, problem.earlier)):
                raise _Indivisible
            return replace(
                problem,
                conv=_cut_conv(conv, count),
                earlier=earlier,
                prologue=prologue and prologue._replace(operands=tuple(_cut(t, count) for t in prologue.operands)),
                reduction=reduction and _cut_elementwise(reduction, count),
                pool=pool and pool._replace(result=_cut(pool.result, count)),
                second_input=second and second._replace(array=_cut(second.array, count)),
            )
    raise _Indivisible


class _Slice(NamedTuple):
    """What a step does in each slice."""

    problem: Problem
    pitches_bytes: list[int]  # from each tensor's first slice to its second
    divided: set[Value]  # buffers of which slice i touches only the i-th equal part
    undivided: set[Value]  # buffers that a slice may touch anywhere, so no step of its stretch may write them
    written: set[Value]


def _pitch_bytes(whole: TensorSpec, part: TensorSpec) -> int:
    pairs = zip(part.shape, whole.shape, whole.strides, strict=True)
    return sum(length * stride for length, total, stride in pairs if length != total) * whole.dtype.size_bytes


def _size_bytes(buffer: Value) -> int:
    return buffer.size * buffer.dtype.size_bytes


def _slice_of(step: Lowered, count: int) -> _Slice | None:
    try:
        problem = _cut_problem(step.problem, count)
    except _Indivisible:
        return None
    pitches = list(map(_pitch_bytes, step.problem.tensors, problem.tensors))
    undivided = set()
    for place, part, pitch in zip(step.places, problem.tensors, pitches, strict=True):
        lowest = place.offset_bytes + part.reach[0] * part.dtype.size_bytes
        is_divided = pitch * count == _size_bytes(place.buffer) and 0 <= lowest <= pitch - part.span_bytes
        if not is_divided or pitch % WIDEST_ACCESS_BYTES:
            undivided.add(place.buffer)
    written = {step.places[index].buffer for index in problem.written}
    return _Slice(problem, pitches, {place.buffer for place in step.places} - undivided, undivided, written)


def _gains_us(
    slices: Sequence[tuple[_Slice, float] | None], first: int, last_uses: Mapping[Value, int], byte_us: float
) -> Iterator[float]:
    """For each stretch that begins at this step, the shortest first.

    A step's own gain takes all its values to be in L2, which does not hold for those that enter or leave the stretch.
    """
    gain_us, seen, undivided, written = 0.0, set[Value](), set[Value](), set[Value]()
    for index, each in enumerate(slices[first : first + _MOST_STEPS], first):
        if each is None:
            return
        part, own_us = each
        undivided, written = undivided | part.undivided, written | part.written
        if undivided & written:
            return
        gain_us += own_us - byte_us * sum(map(_size_bytes, part.divided - part.written - seen))
        seen |= part.divided
        yield gain_us - byte_us * sum(_size_bytes(buffer) for buffer in written if last_uses[buffer] > index)


def stretches(steps: Sequence[Lowered], outputs: Collection[Value], advisor: Advisor) -> list[Stretch]:
    """Those that may gain most, of which no two share a step. The estimate is generous, since a timing decides."""
    floors_us = [advisor.memory_floor_us(step.problem) for step in steps]
    heavy = [step for step, floor_us in zip(steps, floors_us, strict=True) if floor_us]
    batches = {step.problem.tensors[0].shape[0] for step in heavy if step.label.kind == "conv"}
    counts = [count for count in range(2, _MOST_SLICES + 1) if any(batch % count == 0 for batch in batches)]
    last_uses = {place.buffer: index for index, step in enumerate(steps) for place in step.places}
    last_uses |= dict.fromkeys(outputs, len(steps))
    launch_us = advisor.copy_us(0)
    byte_us = advisor.copy_us(1) - launch_us

    found: dict[tuple[int, int], dict[int, float]] = {}  # by a stretch's ends, the gain with each count
    for count in counts:
        slices = [
            part and (part, floor_us - count * advisor.memory_floor_us(part.problem) - (count - 1) * launch_us)
            for floor_us, part in zip(floors_us, (_slice_of(step, count) for step in steps), strict=True)
        ]
        for first in (index for index, floor_us in enumerate(floors_us) if floor_us):
            for end, gain_us in enumerate(_gains_us(slices, first, last_uses, byte_us), first + 1):
                found.setdefault((first, end), {})[count] = gain_us

    best: list[tuple[float, list[Stretch]]] = [(0, [])]  # for the steps before each index
    for end in range(1, len(steps) + 1):
        best.append(best[-1])
        for first in range(max(end - _MOST_STEPS, 0), end):
            gains_us = found.get((first, end), {})
            total_us, earlier = best[first]
            if gains_us and (total_us := total_us + max(gains_us.values())) > best[end][0]:
                # L2 keeps less than its size, so the next count up is a candidate too.
                likeliest = max(gains_us, key=gains_us.__getitem__)
                candidates = [count for count in gains_us if count >= likeliest][:2]
                best[end] = total_us, [*earlier, Stretch(steps[first:end], candidates)]
    return best[-1][1]


def in_slices(steps: Sequence[Lowered], outputs: Collection[Value], stretch: Stretch, count: int) -> list[Lowered]:
    """The steps, with the stretch run in so many slices."""
    if count == 1:
        return list(steps)
    slices = [part for step in stretch.steps if (part := _slice_of(step, count))]
    uses = Counter(place.buffer for step in steps for place in step.places)
    uses.subtract(place.buffer for step in stretch.steps for place in step.places)
    private = {buffer for part in slices for buffer in part.written if not uses[buffer] and buffer not in outputs}

    def steps_of(index: int) -> Iterator[Lowered]:
        own = {buffer: Value(buffer.name, (buffer.size // count,), buffer.dtype) for buffer in private}
        for step, part in zip(stretch.steps, slices, strict=True):
            places = tuple(
                Place(own[buffer], offset, spec) if buffer in own else Place(buffer, offset + index * pitch, spec)
                for (buffer, offset, _), spec, pitch in zip(
                    step.places, part.problem.tensors, part.pitches_bytes, strict=True
                )
            )
            yield Lowered(part.problem, places, step.scalars, step.label._replace(slice=(index, count)))

    first = steps.index(stretch.steps[0])
    sliced = (step for index in range(count) for step in steps_of(index))
    return [*steps[:first], *sliced, *steps[first + len(stretch.steps) :]]
