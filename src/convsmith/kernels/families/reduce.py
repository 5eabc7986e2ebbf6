"""The reduce family: any program with totals."""

import math

import numpy as np

from convsmith.kernels import parameters as fields
from convsmith.kernels import spaces
from convsmith.kernels.arithmetic import ceil_div
from convsmith.kernels.parameters import Field
from convsmith.kernels.plan import Plan
from convsmith.spec.functions import TOTALS
from convsmith.spec.strided import RESULT, ProgramProblem, neutral
from convsmith.spec.target import Target

_MAX_HELD_WORDS, _MAX_HELD_RUNS, _MAX_THREADS = 96, 8, 512
_SECTORS_BYTES = 64  # the least that neighbouring threads should read together


def _lanes(rows: int, runs: int, held: int, least: int, most: int, target: Target) -> int:
    """A power of two. Few lanes join their totals sooner; more are needed to hold a row, or to fill the GPU."""
    lanes = 1
    while lanes < min(runs, most) and (lanes < least or lanes * held < runs or rows * lanes < 256 * target.sm_count):
        lanes *= 2
    return lanes


def build(problem: ProgramProblem, target: Target) -> Plan:
    tensors, shape, sum_type = problem.tensors, problem.space, problem.sum_type
    strides = [tensor.canonical().strides for tensor in tensors]
    main = max(range(1, len(tensors)), key=lambda index: tensors[index].distinct_bytes)
    kept = spaces.dimensions(shape, strides, set(range(len(shape))) - set(problem.axes), main)
    totalled = spaces.dimensions(shape, strides, problem.axes, main)
    across = 0 < abs(kept[0].strides[main]) < (abs(totalled[0].strides[main]) or math.inf)
    cut = kept if across else totalled
    run, cut[0] = cut[0].cut(spaces.run_along(cut[0], tensors[main].dtype))
    rows, runs = (math.prod(dimension.size for dimension in part) for part in (kept, totalled))

    held = min(_MAX_HELD_WORDS * 4 // (run.size * len(problem.operands) * sum_type.size_bytes), _MAX_HELD_RUNS)
    if problem.result.shape == shape:  # its results need registers too
        held = min(held, _MAX_HELD_RUNS // 2)
    together = min(_SECTORS_BYTES // (run.size * tensors[main].dtype.size_bytes), 32)
    if across:
        lanes = _lanes(rows, runs, max(held, 1) if runs <= 8 * held else runs, 1, 256 // together, target)
        threads = max(lanes * together, 128)
    else:
        lanes = _lanes(rows, runs, max(held, 1), together, _MAX_THREADS, target)
        threads = max(lanes, 128)

    whole = problem.result.shape == shape
    widths = [spaces.access_width(index, tensor, run, kept + totalled) for index, tensor in enumerate(tensors)]
    totals = [neutral(TOTALS[step.name], sum_type) for step in problem.program.steps if step.name in TOTALS]
    neutrals = np.array(totals, sum_type.numpy).tobytes()
    warps = lanes // min(lanes, max(32 * lanes // threads, 1) if across else 32)
    cells = len(totals) * (run.size if across else 1) * warps * threads // lanes if warps > 1 else 0
    if not whole and not across:
        widths[RESULT] = 0
    return spaces.plan(
        "reduce",
        tensors,
        sum_type,
        target,
        walked=kept + totalled,
        tile=[run],
        counts={"rows": rows, "runs": runs},
        parameters={
            "numbers": fields.numbers(problem.program.number_count, sum_type),
            "neutrals": Field(sum_type.cuda_name, neutrals, sum_type.size_bytes, len(totals)),
        },
        constants={
            "ROW_RANK": len(kept),
            "RUN": run.size,
            "ACROSS": across,
            "LANES": lanes,
            "HELD_RUNS": ceil_div(runs, lanes) if runs <= lanes * held else 0,
            "WHOLE_ROWS": whole,
        },
        blocks=ceil_div(rows, threads // lanes),
        threads=threads,
        epilogue=spaces.functor(problem, [spaces.accessor(i, tensors[i], width) for i, width in enumerate(widths)]),
        shared_bytes=cells * sum_type.size_bytes,
    )
