"""Restates a reduction of few, long rows as several that fill the GPU. It is split-K for reductions.

Each row is cut into slices along one axis. One launch writes every slice's partial results to the workspace, and a
second combines them in a fixed order. Results of full length take a last, pointwise launch. A variance is gathered
together with its mean, as moments.py describes. Any other reduction that depends on another takes two more launches.

A convolution's epilogue may write the partial results in place of the first launch.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from convsmith.kernels.elementwise import moments
from convsmith.kernels.elementwise.moments import Moments
from convsmith.program.address import Address
from convsmith.spec.elementwise import ElementwiseProblem
from convsmith.spec.formulas import Formula, Writer
from convsmith.spec.sizes import ceil_div, gcd, is_open, round_up, smallest, typical
from convsmith.spec.substitution import at_typical_sizes
from convsmith.spec.tensor import TensorSpec

_VECTOR = 8  # a slice of a contiguous axis is a multiple of this, so that every slice is as aligned as the first
_ALIGNMENT_BYTES, _LINE_BYTES = 256, 128
# If a row has more slices or partial results than this, a launch of its own merges up to _MOST_MERGED slices into one.
_MANY_SLICES, _MANY_PARTIALS, _MOST_MERGED = 1024, 4096, 128
# What a slice keeps: ("total", a reduction), or (a field of Moments, the instruction whose moments they are).
Partial = tuple[str, int]


class Part(NamedTuple):
    """A problem on views of the whole problem's tensors and of its workspace."""

    problem: ElementwiseProblem
    addresses: tuple[Address, ...]
    scalar_indices: tuple[int, ...]


class Split(NamedTuple):
    parts: list[Part]
    workspace_bytes: int
    gathered: Mapping[Partial, Address]  # where another kernel must have written these, before the first part runs


class _View(NamedTuple):
    spec: TensorSpec
    address: Address

    def sliced(self, axis: int, start: int, stop: int) -> "_View":
        spec, offset_bytes = self.spec.part(axis, start, stop - start)
        return _View(spec, self.address.plus(offset_bytes))

    def cut(self, axis: int, length: int) -> "_View":
        """With this axis as two: the slices, and the elements of one."""
        shape, strides = list(self.spec.shape), list(self.spec.strides)
        shape[axis : axis + 1] = shape[axis] // length, length
        strides[axis : axis + 1] = strides[axis] * length, strides[axis]
        return self._replace(spec=replace(self.spec, shape=tuple(shape), strides=tuple(strides)).canonical())

    def broadcast(self, shape: tuple[int, ...]) -> "_View":
        return self._replace(spec=replace(self.spec.canonical(), shape=shape))

    def first_along(self, axes: Sequence[int], shape: tuple[int, ...]) -> "_View":
        """The first element along these axes, broadcast to the shape."""
        strides = tuple(0 if axis in axes else stride for axis, stride in enumerate(self.spec.canonical().strides))
        return self._replace(spec=replace(self.spec, shape=shape, strides=strides))


@lru_cache(maxsize=256)
def _flattened(problem: ElementwiseProblem) -> ElementwiseProblem:
    """With the reduced axes that follow each other in every tensor as one, which can be cut into many more slices."""
    strides = problem.tensors[problem.main].strides
    fixed = (axis for axis in problem.axes if not is_open(problem.space[axis]) and problem.space[axis] > 1)
    for inner, outer in pairwise(sorted(fixed, key=lambda axis: abs(typical(strides[axis])))):
        joined = [_joined(tensor, inner, outer, problem.space) for tensor in problem.tensors]
        problem = problem.with_tensors(list(filter(None, joined))) if all(joined) else problem
    return problem


def _joined(tensor: TensorSpec, inner: int, outer: int, space: tuple[int, ...]) -> TensorSpec | None:
    """The outer axis takes the elements of both. A result may have length one along both, and is then left as it is."""
    shape, strides = list(tensor.shape), list(tensor.strides)
    if shape[inner] == shape[outer] == 1:
        return tensor
    if any(is_open(strides[a]) or shape[a] != space[a] for a in (inner, outer)):
        return None
    if strides[outer] != shape[inner] * strides[inner]:
        return None
    shape[inner], shape[outer], strides[outer] = 1, shape[inner] * shape[outer], strides[inner]
    return replace(tensor, shape=tuple(shape), strides=tuple(strides)).canonical()


def split_length(problem: ElementwiseProblem) -> int:
    """Of the axis that `split_up` cuts into slices."""
    problem = _flattened(problem)
    return problem.space[_split_axis(problem)]


def _stored_axes(problem: ElementwiseProblem) -> list[int]:
    """The reduced axes that the results keep while they lack others, as a norm's scale keeps a group's channels."""
    shape = problem.results[0].shape
    return [] if shape == problem.space else [axis for axis in problem.axes if shape[axis] != 1]


def _split_axis(problem: ElementwiseProblem) -> int:
    """The longest of the reduced axes, and among equals the outermost in memory."""
    strides, stored = problem.tensors[problem.main].strides, _stored_axes(problem)
    axes = (axis for axis in problem.axes if axis not in stored)
    return max(axes, key=lambda axis: (typical(problem.space[axis]), abs(typical(strides[axis]))))


def _deferred_axes(problem: ElementwiseProblem, split: int) -> tuple[int, ...]:
    """The short reduced axes that lie inside a kept one, such as a group's channels in a channels-last group norm.

    A slice's launch keeps them, so that its threads read whole lines across the rows. The next launch reduces them.
    """
    main, axes = at_typical_sizes(problem.tensors[problem.main]), problem.axes
    kept = [abs(main.strides[axis]) for axis, size in enumerate(main.shape) if size > 1 and axis not in axes]
    inner = (axis for axis in axes if axis != split and any(abs(main.strides[axis]) < stride for stride in kept))
    short = (a for a in inner if abs(main.strides[a]) * main.shape[a] * main.dtype.size_bytes < _LINE_BYTES)
    return tuple(sorted({*short, *_stored_axes(problem)}))


def _slice_length(size: int, split: int, unit: int) -> int:
    """A multiple of the unit. One that divides the size is preferred, since a shorter last slice takes a launch."""
    wanted = min(round_up(ceil_div(typical(size), split), unit), typical(size))
    if is_open(size):  # so is the number of slices. Unless a factor of the size will do, the last is never empty
        factor = max(length for length in range(1, wanted + 1) if gcd(size) % length == 0)
        return factor if 4 * factor >= wanted else max(min(wanted, (smallest(size) - 1) // unit * unit), 1)
    near = (size // count for count in range(split, split // 2, -1) if size % count == 0)
    return next((length for length in near if length % math.gcd(unit, size) == 0), wanted)


class _Splitter:
    """`axis` counts the slices. They keep the `deferred` axes, and have reduced the others."""

    def __init__(self, problem: ElementwiseProblem, axis: int, deferred: tuple[int, ...]) -> None:
        self.problem, self.axis, self.deferred = problem, axis, deferred
        self.parts, self.workspace_bytes = list[Part](), 0
        views = [_View(tensor, Address(index)) for index, tensor in enumerate(problem.tensors)]
        self.results, self.operands = views[: len(problem.results)], views[len(problem.results) :]
        self.finished: dict[int, _View] = {}  # by the reduction's instruction
        self.centred, self.depths = moments.centred_squares(problem), moments.depths(problem)

    def rounds(self) -> list[list[int]]:
        """The reductions, in sets whose partial results each depend only on the finished ones of earlier sets."""
        depths = {
            index: 1 if index in self.centred else self.depths[index] for index in self.problem.expression.reductions
        }
        return [[index for index in depths if depths[index] == depth] for depth in sorted(set(depths.values()))]

    def partials_of(self, reduction: int) -> list[Partial]:
        if reduction in self.centred:
            return [(field, self.centred[reduction][0]) for field in Moments._fields]
        name, (x,) = self.problem.expression.instructions[reduction]
        has_moments = name == "total_sum" and any(x == each for each, _ in self.centred.values())
        return [("sum", x) if has_moments else ("total", reduction)]

    def allocate_partials(self, reductions: Sequence[int], slices: int) -> dict[Partial, _View]:
        needed = dict.fromkeys(each for reduction in reductions for each in self.partials_of(reduction))
        return {each: self._allocate(slices) for each in needed}

    def finish(self, reductions: Sequence[int], partials: Mapping[Partial, _View]) -> None:
        """Combines one round's partial results. After the last round, it also writes the problem's results."""
        problem, is_last = self.problem, list(reductions) == self.rounds()[-1]
        partials = self._merged(reductions, partials)
        if is_last and problem.results[0].shape != problem.space:
            self._combine(reductions, partials, problem.expression.results, self.results)
            return
        # These keep the deferred axes too, so that a later launch can load them in vectors as it does the operand.
        finished = {reduction: self._allocate(1) for reduction in reductions}
        self._combine(reductions, partials, reductions, list(finished.values()))
        self.finished |= finished
        if is_last:
            writer = Writer[_View]()
            known = {index: writer.operand(view.broadcast(problem.space)) for index, view in self.finished.items()}
            written = self._inlined(writer, self.operands, known)
            self._add(writer, [written[index] for index in problem.expression.results], self.results, ())

    def reduce_slices(self, partials: Mapping[Partial, _View], first: int, count: int, length: int, start: int) -> None:
        """Adds the launch for `count` slices of this length, from slice `first` and from element `start` on."""
        problem, axis, writer = self.problem, self.axis, Writer[_View]()
        axes = tuple(a + 1 if a >= axis else a for a in problem.axes if a not in self.deferred)

        def cut(view: _View) -> _View:
            return view.broadcast(problem.space).sliced(axis, start, start + count * length).cut(axis, length)

        operands = list(map(cut, self.operands))
        known = {index: writer.operand(cut(view)) for index, view in self.finished.items()}
        written = self._inlined(writer, operands, known)
        pivots = self._inlined(writer, [view.first_along(axes, view.spec.shape) for view in operands], known)
        values = [
            written[index]
            if kind == "total"
            else getattr(moments.of_slice(writer, written[index], pivots[index]), kind)
            for kind, index in partials
        ]
        results = [view.sliced(axis, first, first + count).cut(axis, 1) for view in partials.values()]
        self._add(writer, values, results, axes)

    def _allocate(self, slices: int) -> _View:
        """A value for each row and slice. The rows lie as those of the main operand do, with the slices outermost."""
        problem = self.problem
        shape = [1 if a in problem.axes and a not in self.deferred else size for a, size in enumerate(problem.space)]
        shape[self.axis], strides = slices, problem.tensors[problem.main].strides
        order = sorted(range(len(shape)), key=lambda axis: (axis != self.axis, -abs(typical(strides[axis]))))
        view = _View(
            TensorSpec.dense(shape, problem.compute_type, order).canonical(),
            Address(len(problem.tensors), self.workspace_bytes),
        )
        self.workspace_bytes += round_up(view.spec.span_bytes, _ALIGNMENT_BYTES)
        return view

    def _merged(self, reductions: Sequence[int], partials: Mapping[Partial, _View]) -> Mapping[Partial, _View]:
        """The partial results of fewer slices, if the few blocks that combine them would otherwise be slow."""
        axis, shape = self.axis, next(iter(partials.values())).spec.shape
        factor = max(each for each in range(1, _MOST_MERGED + 1) if shape[axis] % each == 0)
        count = math.prod(typical(shape[a]) for a in self.problem.axes)
        if (typical(shape[axis]) <= _MANY_SLICES and count <= _MANY_PARTIALS) or factor == 1:
            return partials
        writer, fewer = Writer[_View](), self.allocate_partials(reductions, shape[axis] // factor)
        read = {each: writer.operand(view.cut(axis, factor)) for each, view in partials.items()}
        values = [
            self._total(writer, read, index)
            if kind == "total"
            else getattr(moments.merged(writer, _moments_among(read, index)), kind)
            for kind, index in fewer
        ]
        self._add(writer, values, [view.cut(axis, 1) for view in fewer.values()], (axis + 1,))
        return fewer

    def _combine(
        self,
        reductions: Sequence[int],
        partials: Mapping[Partial, _View],
        values: Sequence[int],
        results: Sequence[_View],
    ) -> None:
        """What follows a reduction is the same along the axes that the results lack, so it reads the first element."""
        writer, shape = Writer[_View](), next(iter(partials.values())).spec.shape
        lacked = [axis for axis in self.problem.axes if axis not in _stored_axes(self.problem)]
        operands = [view.first_along(lacked, shape) for view in self.operands]
        read = {each: writer.operand(view) for each, view in partials.items()}
        known = {index: writer.operand(view.broadcast(shape)) for index, view in self.finished.items()}
        known |= {index: self._total(writer, read, index) for index in reductions if index not in self.centred}
        centres = self._inlined(writer, operands, known)
        for index in (index for index in reductions if index in self.centred):
            x, centre = self.centred[index]
            known[index] = moments.squares_about(writer, _moments_among(read, x), centres[centre])
        written = self._inlined(writer, operands, known)
        self._add(writer, [written[index] for index in values], results, (self.axis, *self.deferred))

    def _total(self, writer: Writer[_View], read: Mapping[Partial, int], reduction: int) -> int:
        """A reduction of its own partial results."""
        (partial,) = self.partials_of(reduction)
        return writer.step(self.problem.expression.instructions[reduction].name, read[partial])

    def _inlined(self, writer: Writer[_View], operands: Sequence[_View], known: Mapping[int, int]) -> list[int]:
        """Each scalar stands for its own slot, so a part's formula lists the slots that it needs."""
        expression = self.problem.expression
        slots = Formula(expression, tuple(range(expression.scalar_count)))
        return writer.inline_all(slots, list(map(writer.operand, operands)), known)

    def _add(
        self, writer: Writer[_View], values: Sequence[int], results: Sequence[_View], axes: tuple[int, ...]
    ) -> None:
        formula, read = writer.finish(*values)
        specs = (tuple(view.spec for view in views) for views in (results, read))
        problem = ElementwiseProblem(next(specs), next(specs), formula.expression, self.problem.compute_type, axes)
        addresses = tuple(view.address for view in (*results, *read))
        self.parts.append(Part(problem, addresses, tuple(map(int, formula.scalars))))


def _moments_among(read: Mapping[Partial, int], x: int) -> Moments:
    return Moments(*(read[field, x] for field in Moments._fields))


@lru_cache(maxsize=64)
def split_up(problem: ElementwiseProblem, split: int) -> Split:
    problem = _flattened(problem)
    axis = _split_axis(problem)
    splitter, size = _Splitter(problem, axis, _deferred_axes(problem, axis)), problem.space[axis]
    length = _slice_length(size, split, _VECTOR if problem.tensors[problem.main].strides[axis] == 1 else 1)
    whole = (size - 1) // length if size % length else size // length
    rest = size - whole * length
    for reductions in splitter.rounds():
        partials = splitter.allocate_partials(reductions, ceil_div(size, length))
        splitter.reduce_slices(partials, 0, whole, length, 0)
        if rest:
            splitter.reduce_slices(partials, whole, 1, rest, whole * length)
        splitter.finish(reductions, partials)
    return Split(splitter.parts, splitter.workspace_bytes, {})


def needed_partials(problem: ElementwiseProblem) -> list[Partial] | None:
    """What each slice must keep; or None if one pass over the operands cannot give all the reductions."""
    splitter = _Splitter(problem, _split_axis(problem), ())
    first, *later = splitter.rounds()
    return None if later else list(splitter.allocate_partials(first, 1))


@lru_cache(maxsize=256)
def after_gathering(problem: ElementwiseProblem, axes: tuple[int, ...], slices: int) -> Split:
    """The rest of a reduction, once another kernel has reduced these axes to so many slices."""
    splitter = _Splitter(problem, axes[0], tuple(axis for axis in problem.axes if axis not in axes))
    (reductions,) = splitter.rounds()
    partials = splitter.allocate_partials(reductions, slices)
    splitter.finish(reductions, partials)
    return Split(splitter.parts, splitter.workspace_bytes, {each: view.address for each, view in partials.items()})
