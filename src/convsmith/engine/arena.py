"""Lays a network's activations out in one arena, where those that are never alive together share bytes."""

import bisect
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from convsmith.graph.ir import Value
from convsmith.graph.lowering import Lowered
from convsmith.graph.passes.concats import same_place
from convsmith.graph.placement import Place
from convsmith.spec.conv import FIRST_OPERAND, OUTPUT
from convsmith.spec.fused import FusedProblem
from convsmith.spec.sizes import largest, round_up

ALIGNMENT_BYTES = 256
_MANY_BUFFERS = 1024  # past these, comparing each buffer with all the others would take longer than the rest of a build


@dataclass
class _Life:
    size_bytes: int
    first: int
    last: int


class Arena(NamedTuple):
    offsets: dict[Hashable, int]  # of each buffer, and by a step's index of its workspace
    size_bytes: int
    alive_bytes: int  # the most that is in use at once
    hosts: dict[Hashable, Value]  # for a buffer that lies in a donated input and not in the arena, that input


def plan_arena(
    steps: Sequence[Lowered],
    workspaces: Sequence[int],
    outside: Collection[Value],
    donated: Collection[Value] = (),
    firsts_beside: Sequence[int] = (),
) -> Arena:
    """Constants, and the buffers that are `outside`, get no place. One of an open size gets room for its largest.

    The `donated` inputs are dense and aligned. Once a step has read one for the last time, it holds other buffers.
    A step may run beside earlier ones, from the one in `firsts_beside` on. Its buffers are then alive from there, so
    that no reuse of memory makes it wait for those.
    """
    lives: dict[Hashable, _Life] = {}
    for index, (step, workspace_bytes) in enumerate(zip(steps, workspaces, strict=True)):
        for buffer in (place.buffer for place in step.places):
            if buffer.data is None and buffer not in outside:
                lives.setdefault(
                    buffer, _Life(largest(buffer.size) * buffer.dtype.size_bytes, index, index)
                ).last = index
        if workspace_bytes:
            lives[index] = _Life(largest(workspace_bytes), index, index)

    for index, first in enumerate(firsts_beside):
        for key in (index, *(place.buffer for place in steps[index].places)):
            if life := lives.get(key):
                life.first = min(life.first, first)

    # A result that replaces its residual is written to lines that are in L2 already.
    heirs: dict[Hashable, Hashable] = {}
    for index, step in enumerate(steps):
        for result, operands in _results_with_operands(step):
            if spent := _replaceable(step, result, operands, index, lives, heirs):
                heirs[result.buffer] = owner = heirs.get(spent, spent)
                lives[owner].last = lives.pop(result.buffer).last

    lodged = _in_donated_inputs(steps, lives, donated)
    lives = {key: life for key, life in lives.items() if key not in lodged}
    pack = _largest_first if len(lives) <= _MANY_BUFFERS else _in_order_of_use
    offsets = dict(zip(lives, pack(list(lives.values())), strict=True))
    changes = np.zeros(len(steps) + 1, np.int64)
    for life in lives.values():
        changes[[life.first, life.last + 1]] += life.size_bytes, -life.size_bytes
    size_bytes = max((offsets[key] + life.size_bytes for key, life in lives.items()), default=0)
    offsets |= {key: offset for key, (_, offset) in lodged.items()}
    offsets |= {heir: offsets[owner] for heir, owner in heirs.items()}
    hosts = {key: lodged[owner][0] for key in offsets if (owner := heirs.get(key, key)) in lodged}
    return Arena(offsets, round_up(size_bytes, ALIGNMENT_BYTES), int(changes.cumsum().max()), hosts)


def _in_donated_inputs(
    steps: Sequence[Lowered], lives: Mapping[Hashable, _Life], donated: Collection[Value]
) -> dict[Hashable, tuple[Value, int]]:
    """The largest buffers go first, each into the input that fell free last and has room. A workspace stays out."""
    last_reads = {place.buffer: n for n, step in enumerate(steps) for place in step.places if place.buffer in donated}
    hosts = sorted(last_reads, key=last_reads.__getitem__, reverse=True)
    sizes, frees = (
        np.array([each.size * each.dtype.size_bytes for each in hosts]),
        np.array([*map(last_reads.get, hosts)]),
    )
    guests, lodged = defaultdict[Value, list[tuple[int, _Life]]](list), dict[Hashable, tuple[Value, int]]()
    for key, life in sorted(lives.items(), key=lambda item: -item[1].size_bytes) if hosts else ():
        for index in (
            np.flatnonzero((sizes >= life.size_bytes) & (frees < life.first)) if isinstance(key, Value) else ()
        ):
            rivals = (
                (at, o.size_bytes) for at, o in guests[hosts[index]] if o.first <= life.last and o.last >= life.first
            )
            if (offset := _lowest_gap(rivals, life.size_bytes)) + life.size_bytes <= sizes[index]:
                guests[hosts[index]].append((offset, life))
                lodged[key] = hosts[index], offset
                break
    return lodged


def _lowest_gap(taken: Iterable[tuple[int, int]], size_bytes: int) -> int:
    """Among stretches that each have an offset and a size."""
    offset = 0
    for start, size in sorted(taken):
        if start >= offset + size_bytes:
            break
        offset = max(offset, round_up(start + size, ALIGNMENT_BYTES))
    return offset


def _results_with_operands(step: Lowered) -> Iterator[tuple[Place, range]]:
    """Each result, with the indices of the operands that are read only at the very element that is then written."""
    problem, places = step.problem, step.places
    if step.label.kind == "pointwise" and len(problem.written) == 1:
        yield places[0], range(1, len(places))
    elif step.label.kind == "conv":
        yield (
            places[OUTPUT],
            range(FIRST_OPERAND, len(problem.conv.tensors if isinstance(problem, FusedProblem) else places)),
        )
        if isinstance(problem, FusedProblem) and problem.stores_hidden:
            yield places[problem.hidden_index], problem.operand_indices(len(problem.earlier) - 1)


def _replaceable(
    step: Lowered,
    result: Place,
    operands: range,
    index: int,
    lives: dict[Hashable, _Life],
    heirs: dict[Hashable, Hashable],
) -> Value | None:
    """One of these operands that dies here, and that the step reads in no other way."""
    if result.buffer not in lives or result.spec.size != result.buffer.size:
        return None
    for operand in (step.places[i] for i in operands):
        life = lives.get(heirs.get(operand.buffer, operand.buffer))
        readers = [(i, place) for i, place in enumerate(step.places) if place.buffer is operand.buffer]
        fits = life and life.last == index and life.size_bytes == lives[result.buffer].size_bytes
        if fits and all(
            i in operands and same_place(place._replace(buffer=result.buffer), result) for i, place in readers
        ):
            return operand.buffer
    return None


def _largest_first(lives: Sequence[_Life]) -> list[int]:
    """The largest go first, each into the lowest gap that is free for its whole life."""
    firsts, lasts = (np.array([getattr(life, end) for life in lives]) for end in ("first", "last"))
    sizes = np.array([round_up(life.size_bytes, ALIGNMENT_BYTES) for life in lives])
    offsets = np.full(len(lives), -1)
    for index in np.argsort(-sizes, kind="stable"):
        rivals = np.flatnonzero((offsets >= 0) & (firsts <= lasts[index]) & (lasts >= firsts[index]))
        offsets[index] = _lowest_gap(zip(offsets[rivals].tolist(), sizes[rivals].tolist(), strict=True), sizes[index])
    return [int(offset) for offset in offsets]


def _in_order_of_use(lives: Sequence[_Life]) -> list[int]:
    """As a heap allocator would place them: each in the smallest gap that holds it, with neighbouring gaps joined."""
    sizes = [round_up(life.size_bytes, ALIGNMENT_BYTES) for life in lives]
    offsets, top = [0] * len(lives), 0
    gaps, starts, ends = list[tuple[int, int]](), dict[int, int](), dict[int, int]()  # each gap by size, end and start

    def take(start: int) -> int:
        del starts[end := ends.pop(start)], gaps[bisect.bisect_left(gaps, (end - start, start))]
        return end

    def release(start: int, end: int) -> None:
        end = take(end) if end in ends else end
        if start in starts:
            take(start := starts[start])
        starts[end], ends[start] = start, end
        bisect.insort(gaps, (end - start, start))

    moments = [(step, dies, i) for i, life in enumerate(lives) for dies, step in enumerate((life.first, life.last))]
    for _, dies, index in sorted(moments):
        if dies:
            release(offsets[index], offsets[index] + sizes[index])
            continue
        fitting = bisect.bisect_left(gaps, (sizes[index], 0))
        start = offsets[index] = gaps[fitting][1] if fitting < len(gaps) else starts.get(top, top)
        if start in ends and (end := take(start)) > start + sizes[index]:
            release(start + sizes[index], end)
        top = max(top, start + sizes[index])
    return offsets
