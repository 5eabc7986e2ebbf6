"""Restates a reduction of few, long rows as several that fill the GPU. It is split-K for reductions.

Each row is cut into slices along one axis. One launch writes every slice's partial results to the workspace, and a
second combines them in a fixed order. A reduction that depends on another, as a variance does on a mean, takes one more
pair of launches. Results of full length take a last, pointwise launch.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from convsmith.program.address import Address
from convsmith.program.sizes import ceil_div, round_up
from convsmith.spec.elementwise import ElementwiseProblem
from convsmith.spec.formulas import Formula, Writer
from convsmith.spec.functions import REDUCTIONS
from convsmith.spec.tensor import TensorSpec

_VECTOR = 8  # a slice of a contiguous axis is a multiple of this, so that every slice is as aligned as the first
_ALIGNMENT_BYTES, _LINE_BYTES = 256, 128


class Part(NamedTuple):
    """A problem on views of the whole problem's tensors and of its workspace."""

    problem: ElementwiseProblem
    addresses: tuple[Address, ...]
    scalar_indices: tuple[int, ...]


class Split(NamedTuple):
    parts: list[Part]
    workspace_bytes: int


class _View(NamedTuple):
    spec: TensorSpec
    address: Address

    def sliced(self, axis: int, start: int, stop: int) -> "_View":
        spec, offset_bytes = self.spec.sliced(axis, range(start, stop))
        return _View(spec, self.address.plus(offset_bytes))

    def cut(self, axis: int, length: int) -> "_View":
        """With this axis as two: the slices, and the elements of one."""
        shape, strides = list(self.spec.shape), list(self.spec.strides)
        shape[axis : axis + 1] = shape[axis] // length, length
        strides[axis : axis + 1] = strides[axis] * length, strides[axis]
        return self._replace(spec=replace(self.spec, shape=tuple(shape), strides=tuple(strides)).canonical())

    def broadcast(self, shape: tuple[int, ...]) -> "_View":
        return self._replace(spec=replace(self.spec.canonical(), shape=shape))


def split_axis(problem: ElementwiseProblem) -> int:
    """The longest of the reduced axes, and among equals the outermost in memory."""
    strides = problem.tensors[problem.main].strides
    return max(problem.axes, key=lambda axis: (problem.space[axis], abs(strides[axis])))


def _deferred_axes(problem: ElementwiseProblem, split: int) -> tuple[int, ...]:
    """The short reduced axes that lie inside a kept one, such as a group's channels in a channels-last group norm.

    A slice's launch keeps them, so that its threads read whole lines across the rows. The next launch reduces them.
    """
    main, axes = problem.tensors[problem.main], problem.axes
    kept = [abs(main.strides[axis]) for axis, size in enumerate(main.shape) if size > 1 and axis not in axes]
    inner = (axis for axis in axes if axis != split and any(abs(main.strides[axis]) < stride for stride in kept))
    return tuple(a for a in inner if abs(main.strides[a]) * main.shape[a] * main.dtype.size_bytes < _LINE_BYTES)


def _slice_length(size: int, split: int, unit: int) -> int:
    """A multiple of the unit. One that divides the size is preferred, since a shorter last slice takes a launch."""
    wanted = min(round_up(ceil_div(size, split), unit), size)
    near = (size // count for count in range(split, split // 2, -1) if size % count == 0)
    return next((length for length in near if length % math.gcd(unit, size) == 0), wanted)


def _rounds(problem: ElementwiseProblem) -> list[list[int]]:
    """The reductions, in sets that each depend only on those of earlier sets."""
    depths: list[int] = problem.expression.fold(
        lambda *_: 0, lambda _, name, inputs: max(inputs) + (1 if name in REDUCTIONS else 0)
    )
    reductions = problem.expression.reductions
    return [
        [index for index in reductions if depths[index] == depth] for depth in sorted({depths[i] for i in reductions})
    ]


class _Splitter:
    def __init__(self, problem: ElementwiseProblem, split: int) -> None:
        self.problem, self.axis, self.parts, self.workspace_bytes = problem, split_axis(problem), list[Part](), 0
        size, is_contiguous = problem.space[self.axis], problem.tensors[problem.main].strides[self.axis] == 1
        self.length = _slice_length(size, split, _VECTOR if is_contiguous else 1)
        self.slices, self.deferred = ceil_div(size, self.length), _deferred_axes(problem, self.axis)
        views = [_View(tensor, Address(index)) for index, tensor in enumerate(problem.tensors)]
        self.results, self.operands = views[: len(problem.results)], views[len(problem.results) :]
        self.finished: dict[int, _View] = {}  # by the reduction's instruction

    def run(self) -> Split:
        problem, rounds = self.problem, _rounds(self.problem)
        keeps_shape = problem.results[0].shape == problem.space
        for reductions in rounds:
            partials = {reduction: self._allocate(self.slices, self.deferred) for reduction in reductions}
            self._reduce_slices(partials)
            if reductions is rounds[-1] and not keeps_shape:
                self._combine(partials, problem.expression.results, self.results)
            else:
                finished = {reduction: self._allocate(1) for reduction in reductions}
                self._combine(partials, reductions, list(finished.values()))
                self.finished |= finished
        if keeps_shape:
            known = {reduction: view.broadcast(problem.space) for reduction, view in self.finished.items()}
            self._add(problem.expression.results, self.results, (), self.operands, known)
        return Split(self.parts, self.workspace_bytes)

    def _allocate(self, slices: int, kept: Sequence[int] = ()) -> _View:
        """A value for each row and slice. The rows lie as those of the main operand do, with the slices outermost."""
        problem = self.problem
        shape = [1 if axis in problem.axes and axis not in kept else size for axis, size in enumerate(problem.space)]
        shape[self.axis], strides = slices, problem.tensors[problem.main].strides
        order = sorted(range(len(shape)), key=lambda axis: (axis != self.axis, -abs(strides[axis])))
        view = _View(
            TensorSpec.dense(shape, problem.compute_type, order).canonical(),
            Address(len(problem.tensors), self.workspace_bytes),
        )
        self.workspace_bytes += round_up(view.spec.span_bytes, _ALIGNMENT_BYTES)
        return view

    def _reduce_slices(self, partials: Mapping[int, _View]) -> None:
        problem, axis, size = self.problem, self.axis, self.problem.space[self.axis]
        axes, whole = (
            tuple(a + 1 if a >= axis else a for a in problem.axes if a not in self.deferred),
            size // self.length,
        )
        for first, count, length in ((0, whole, self.length), (whole, self.slices - whole, size % self.length)):
            if count:

                def cut(
                    view: _View, start: int = first * self.length, count: int = count, length: int = length
                ) -> _View:
                    return view.broadcast(problem.space).sliced(axis, start, start + count * length).cut(axis, length)

                results = [view.sliced(axis, first, first + count).cut(axis, 1) for view in partials.values()]
                known = {reduction: cut(view) for reduction, view in self.finished.items()}
                self._add(list(partials), results, axes, list(map(cut, self.operands)), known)

    def _combine(self, partials: Mapping[int, _View], values: Sequence[int], results: Sequence[_View]) -> None:
        """What follows a reduction is the same all along a row, so it may read operands at the row's first element."""
        shape = next(iter(partials.values())).spec.shape
        operands = self.operands
        for axis in self.problem.axes:
            operands = [view.sliced(axis, 0, 1) for view in operands]
        known = {reduction: view.broadcast(shape) for reduction, view in self.finished.items()}
        self._add(
            values, results, (self.axis, *self.deferred), [view.broadcast(shape) for view in operands], known, partials
        )

    def _add(
        self,
        values: Sequence[int],
        results: Sequence[_View],
        axes: tuple[int, ...],
        operands: Sequence[_View],
        known: Mapping[int, _View],
        partials: Mapping[int, _View] | None = None,
    ) -> None:
        """Adds a part that computes these instructions. It reads the `known` reductions, and reduces the `partials`."""
        expression, writer = self.problem.expression, Writer[_View]()
        given = {reduction: writer.operand(view) for reduction, view in known.items()}
        for reduction, view in (partials or {}).items():
            given[reduction] = writer.step(expression.instructions[reduction].name, writer.operand(view))
        # Each scalar stands for its own slot, so the part's formula lists the slots that it needs.
        slots = Formula(expression, tuple(range(expression.scalar_count)))
        written = writer.inline_all(slots, list(map(writer.operand, operands)), given)
        formula, read = writer.finish(*(written[index] for index in values))
        specs = (tuple(view.spec for view in views) for views in (results, read))
        problem = ElementwiseProblem(next(specs), next(specs), formula.expression, self.problem.compute_type, axes)
        addresses = tuple(view.address for view in (*results, *read))
        self.parts.append(Part(problem, addresses, tuple(map(int, formula.scalars))))


@lru_cache(maxsize=64)
def split_up(problem: ElementwiseProblem, split: int) -> Split:
    return _Splitter(problem, split).run()
