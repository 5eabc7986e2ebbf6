"""The host side of resample.cuh: pooling, resizing, padding and gathering. A table's taps must be contiguous."""

import math
from typing import NamedTuple

from convsmith.kernels.codegen.source import Code
from convsmith.kernels.costs import costs_of
from convsmith.kernels.elementwise import indexing
from convsmith.kernels.elementwise.indexing import Dimension, Streaming, StreamingConfig
from convsmith.program import parameters as fields
from convsmith.program.program import Program
from convsmith.spec.elementwise import FIRST_SOURCE, RESULT, ResampleProblem
from convsmith.spec.sizes import ceil_div
from convsmith.spec.target import SCHEDULERS_PER_SM, Target
from convsmith.spec.tensor import TensorSpec

_MAX_UNROLLED_TAPS = 25


def _tile(problem: ResampleProblem, longest: int) -> tuple[Dimension, list[Dimension]]:
    """A thread's run, whose elements share their taps, and the dimensions that the threads count through."""
    x, shape, resampled = problem.input, problem.result.shape, [table.axis for table in problem.tables]

    def moved_by_taps(tensor: TensorSpec) -> list[int]:
        return [0 if axis in resampled else stride for axis, stride in enumerate(tensor.strides)]

    strides = [problem.result.strides, moved_by_taps(x)]
    for table in problem.tables:
        strides += [[a.strides[0] if axis == table.axis else 0 for axis in range(len(shape))] for a in table.arrays]
    tables = slice(FIRST_SOURCE + 1, len(strides))
    strides += [moved_by_taps(problem.choices)] if problem.choices else []
    inner, *outer = indexing.dimensions(shape, strides, range(len(shape)), RESULT)
    shares_taps = not any(inner.strides[tables])
    run, rest = inner.cut(indexing.run_along(inner, longest, x.dtype) if shares_taps else 1)
    return run, [dimension for dimension in (rest, *outer) if dimension.size != 1] or [rest]


def _table_types(problem: ResampleProblem) -> list[str]:
    """The IndexTable of the outer axis and of the inner one."""
    types, first = ["IndexTable<0, 0, 1, 0>"] * (2 - len(problem.tables)), FIRST_SOURCE + 1
    for table in problem.tables:
        dilation = table.window.dilation if table.window else 0
        types.append(f"IndexTable<{first}, {first + 1 if table.weights else 0}, {table.taps}, {dilation}>")
        first += len(table.arrays)
    return types


class Costs(NamedTuple):
    tap: float  # the clocks of a scheduler, for one tap of one element in each lane


class Resample(Streaming[ResampleProblem]):
    name = "resample"

    def tiling(self, problem: ResampleProblem, longest_run: int) -> tuple[int, int]:
        run, walked = _tile(problem, longest_run)
        return run.size, math.prod(dimension.size for dimension in walked)

    def estimate(self, problem: ResampleProblem, target: Target, config: StreamingConfig) -> float:
        """With several taps on narrow elements, the instructions take longer than the memory."""
        taps = problem.result.size * math.prod(table.taps for table in problem.tables)
        clocks = costs_of(target, self.name, Costs).tap * taps / (32 * SCHEDULERS_PER_SM * target.sm_count)
        return max(super().estimate(problem, target, config), clocks / (target.rates.clock_ghz * 1e3))

    def build(self, problem: ResampleProblem, target: Target, config: StreamingConfig) -> Program:
        (run, walked), x, absent = _tile(problem, config.run), problem.input, 2 - len(problem.tables)
        taps = [Dimension(x.shape[table.axis], (0, x.strides[table.axis])) for table in problem.tables]
        tiles, tables_end = math.prod(dimension.size for dimension in walked), len(problem.tensors)
        routing_parameters, routing_types = {}, {}
        if choices := problem.choices:
            tables_end, steps = tables_end - 1, [choices.strides[table.axis] for table in problem.tables]
            own_taps = [Dimension(tap.size, (*[0] * tables_end, step)) for tap, step in zip(taps, steps, strict=True)]
            width = indexing.access_width(tables_end, choices, run, walked + own_taps)
            routing_types["Choices"] = indexing.accessor(tables_end, choices, width)
            routing_parameters["choice_steps"] = fields.array([fields.integer(n, True) for n in [0] * absent + steps])
        launch = indexing.launch(
            self.name,
            config,
            problem.tensors,
            problem.compute_type,
            target,
            walked=walked,
            tile=[run],
            counts={"tiles": tiles},
            parameters={
                "scalars": fields.scalars(1, problem.compute_type),
                "lengths": fields.array([fields.integer(n, True) for n in [1] * absent + [d.size for d in taps]]),
                "steps": fields.array([fields.integer(n, True) for n in [0] * absent + [d.strides[1] for d in taps]]),
                **routing_parameters,
            },
            constants={
                "RUN": run.size,
                "COMBINE": Code(f"Combine::{problem.combine}"),
                "UNROLLED": math.prod(table.taps for table in problem.tables) <= _MAX_UNROLLED_TAPS,
                "FIXED_TABLES": problem.fixed_tables,
            },
            blocks=ceil_div(tiles, config.threads),
            threads=config.threads,
            types={
                "Result": indexing.accessor(
                    RESULT, problem.result, indexing.access_width(RESULT, problem.result, run, walked)
                ),
                "Input": indexing.accessor(FIRST_SOURCE, x, indexing.access_width(FIRST_SOURCE, x, run, walked + taps)),
                "Index": problem.tables[0].indices.dtype.cuda_name,
                **dict(zip(("Outer", "Inner"), _table_types(problem), strict=True)),
                **routing_types,
            },
            early_reads=tuple(range(FIRST_SOURCE + 1, tables_end)) if problem.fixed_tables else (),
        )
        return Program.of(problem, [launch])
