"""The resample family: pooling, resizing, padding and gathering."""

import math

from convsmith.kernels import parameters as fields
from convsmith.kernels import spaces
from convsmith.kernels.arithmetic import ceil_div
from convsmith.kernels.plan import Plan
from convsmith.kernels.source import Code
from convsmith.kernels.spaces import Dimension
from convsmith.spec.strided import FIRST_SOURCE, RESULT, ResampleProblem
from convsmith.spec.target import Target

_MAX_UNROLLED_TAPS = 25


def build(problem: ResampleProblem, target: Target) -> Plan:
    """A table's taps must be contiguous."""
    tensors, x, shape = problem.tensors, problem.input, problem.result.shape
    resampled = [table.axis for table in problem.tables]
    strides = [problem.result.strides, [stride * (axis not in resampled) for axis, stride in enumerate(x.strides)]]
    tables = []
    for table in problem.tables:
        first = len(strides)
        strides += [[a.strides[0] * (axis == table.axis) for axis in range(len(shape))] for a in table.arrays]
        dilation = table.window.dilation if table.window else 0
        tables.append(f"Table<{first}, {first + 1 if table.weights else 0}, {table.taps}, {dilation}>")
    inner, *outer = spaces.dimensions(shape, strides, range(len(shape)), RESULT)
    shares_taps = not any(inner.strides[FIRST_SOURCE + 1 :])
    run, rest = inner.cut(spaces.run_along(inner, x.dtype) if shares_taps else 1)
    walked = [dimension for dimension in (rest, *outer) if dimension.size > 1] or [rest]

    taps = [Dimension(x.shape[axis], (0, x.strides[axis])) for axis in resampled]
    widths = [spaces.access_width(RESULT, problem.result, run, walked)]
    widths.append(spaces.access_width(FIRST_SOURCE, x, run, walked + taps))
    absent = 2 - len(tables)
    tiles = math.prod(dimension.size for dimension in walked)
    threads = spaces.threads_for(tiles, target)
    return spaces.plan(
        "resample",
        tensors,
        problem.sum_type,
        target,
        walked=walked,
        tile=[run],
        counts={"tiles": tiles},
        parameters={
            "numbers": fields.numbers(1, problem.sum_type),
            "lengths": fields.array([fields.integer(n, True) for n in [1] * absent + [d.size for d in taps]]),
            "steps": fields.array([fields.integer(n, True) for n in [0] * absent + [d.strides[1] for d in taps]]),
        },
        constants={
            "RUN": run.size,
            "COMBINE": Code(f"Combine::{problem.combine}"),
            "UNROLLED": math.prod(table.taps for table in problem.tables) <= _MAX_UNROLLED_TAPS,
            "FIXED_TABLES": problem.fixed_tables,
        },
        blocks=ceil_div(tiles, threads),
        threads=threads,
        types={
            "Result": spaces.accessor(RESULT, problem.result, widths[RESULT]),
            "Input": spaces.accessor(FIRST_SOURCE, x, widths[FIRST_SOURCE]),
            "Index": problem.tables[0].indices.dtype.cuda_name,
            **dict(zip(("Outer", "Inner"), ["Table<0, 0, 1, 0>"] * absent + tables, strict=True)),
        },
        early_reads=tuple(range(FIRST_SOURCE + 1, len(tensors))) if problem.fixed_tables else (),
    )
