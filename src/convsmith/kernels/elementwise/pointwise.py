"""The host side of pointwise.cuh: the pointwise family, for any expression without reductions."""

import math
from typing import NamedTuple

from convsmith.kernels.elementwise import indexing
from convsmith.kernels.elementwise.indexing import Dimension, Streaming, StreamingConfig
from convsmith.program import parameters as fields
from convsmith.program.program import Program
from convsmith.spec.elementwise import RESULT, ElementwiseProblem
from convsmith.spec.sizes import ceil_div, typical
from convsmith.spec.target import Target

_MAX_HELD_WORDS, _MAX_WORDS_WITH_SHARING = 64, 80
_ENOUGH_THREADS = 1 << 16  # to fill a GPU
_WRITTEN_BYTES = 64  # that consecutive threads of a transposing copy store, before the next go along the source


class _Tile(NamedTuple):
    """A thread takes a `run` along the first result's contiguous axis, in each of some `rows`."""

    run: Dimension
    rows: Dimension
    walked: list[Dimension]  # what the threads count through

    @property
    def threads(self) -> int:
        return math.prod(dimension.size for dimension in self.walked)


def _rows_that_fit(problem: ElementwiseProblem, run: Dimension, outer: Dimension) -> int:
    """How many runs along the outer dimension a thread has registers for; 1 if they would share no operand."""
    operands = range(len(problem.results), len(problem.tensors))
    shared = [index for index in operands if run.strides[index] and not outer.strides[index]]
    shared_bytes = len(shared) * problem.compute_type.size_bytes
    # The other operands stay in their stored types until their row's turn comes.
    own_bytes = sum(problem.tensors[index].dtype.size_bytes for index in operands if index not in shared)
    fitting = (n for n in (4, 2) if run.size * (n * own_bytes + shared_bytes) <= 4 * _MAX_WORDS_WITH_SHARING)
    return next(fitting, 1) if shared else 1


def _rows_that_share(problem: ElementwiseProblem, run: Dimension, rest: Dimension, outer: Dimension) -> int:
    """How many adjacent runs along the outer dimension a thread takes, so that they share its broadcast operands."""
    if run.size * typical(rest.size) * problem.results[0].dtype.size_bytes < _WRITTEN_BYTES:
        return 1
    most = min(_rows_that_fit(problem, run, outer), typical(problem.results[0].size) // run.size // _ENOUGH_THREADS)
    return next((count for count in (4, 2) if count <= most and outer.size % count == 0), 1)


def _tile(problem: ElementwiseProblem, longest: int) -> _Tile:
    tensors, shape, main, result = problem.tensors, problem.space, problem.main, problem.results[0].dtype
    inner, *outer = indexing.dimensions(shape, [t.strides for t in tensors], range(len(shape)), RESULT)
    crossing = next((d for d in outer if d.strides[main] == 1 != inner.strides[main] != 0), None)
    if crossing is None:
        run, rest = inner.cut(indexing.run_along(inner, longest, result, tensors[main].dtype))
        if outer and run.size == indexing.LONGEST_RUN:  # shared operands that crowd out long runs may fit short ones
            run, rest = max(
                (run, rest), inner.cut(run.size // 2), key=lambda each: _rows_that_fit(problem, each[0], outer[0])
            )
        rows, walked = Dimension(1, (0,) * len(tensors)), [rest, *outer]
        if outer and (count := _rows_that_share(problem, run, rest, outer[0])) > 1:
            rows, walked[1] = outer[0].cut(count)
    else:
        run, rest = inner.cut(indexing.run_along(inner, longest, result))
        count, words = indexing.run_along(crossing, longest, tensors[main].dtype), problem.compute_type.size_bytes // 4
        while count > 1 and count * run.size * words * len(problem.operands) > _MAX_HELD_WORDS:
            count //= 2
        rows, steps = crossing.cut(count)
        most = min(_WRITTEN_BYTES // (run.size * result.size_bytes), 8)
        near, far = rest.cut(max(lanes for lanes in range(1, most + 1) if rest.size % lanes == 0))
        outer.remove(crossing)
        walked = [near, steps, far, *outer]
    return _Tile(run, rows, [dimension for dimension in walked if dimension.size != 1] or walked[:1])


class Pointwise(Streaming[ElementwiseProblem]):
    name = "pointwise"

    def tiling(self, problem: ElementwiseProblem, longest_run: int) -> tuple[int, int]:
        tile = _tile(problem, longest_run)
        return tile.run.size, tile.threads

    def build(self, problem: ElementwiseProblem, target: Target, config: StreamingConfig) -> Program:
        run, rows, walked = tile = _tile(problem, config.run)
        accessors = []
        for index, tensor in enumerate(problem.tensors):
            transposed = index not in problem.written and rows.size > 1 and rows.strides[index] == 1
            own, other = (rows, run) if transposed else (run, rows)
            width = indexing.access_width(index, tensor, own, [other, *walked])
            accessors.append(indexing.accessor(index, tensor, width, transposed))
        launch = indexing.launch(
            self.name,
            config,
            problem.tensors,
            problem.compute_type,
            target,
            walked=walked,
            tile=[run, rows],
            counts={"tiles": tile.threads},
            parameters={"scalars": fields.scalars(problem.expression.scalar_count, problem.compute_type)},
            constants={
                "RUN": run.size,
                "ROWS": rows.size,
                "SHARED_BY_ROWS": indexing.bit_set(i for i, stride in enumerate(rows.strides) if not stride),
            },
            blocks=ceil_div(tile.threads, config.threads),
            threads=config.threads,
            epilogue=indexing.functor(problem, accessors),
        )
        return Program.of(problem, [launch])
