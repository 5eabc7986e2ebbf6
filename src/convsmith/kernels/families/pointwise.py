"""The pointwise family: any program without totals."""

import math

from convsmith.kernels import parameters as fields
from convsmith.kernels import spaces
from convsmith.kernels.arithmetic import ceil_div
from convsmith.kernels.plan import Plan
from convsmith.kernels.spaces import Dimension
from convsmith.spec.strided import RESULT, ProgramProblem
from convsmith.spec.target import Target

_MAX_HELD_WORDS = 64
_WRITTEN_BYTES = 64  # by neighbouring threads of a turned copy, before the others go along the source


def build(problem: ProgramProblem, target: Target) -> Plan:
    tensors, shape = problem.tensors, problem.space
    inner, *outer = spaces.dimensions(shape, [t.strides for t in tensors], range(len(shape)), RESULT)
    largest = max(range(1, len(tensors)), key=lambda index: tensors[index].distinct_bytes)
    crossing = next((d for d in outer if d.strides[largest] == 1 != inner.strides[largest] != 0), None)
    if crossing is None:
        run, rest = inner.cut(spaces.run_along(inner, problem.result.dtype, tensors[largest].dtype))
        rows, walked = Dimension(1, (0,) * len(tensors)), [rest, *outer]
    else:
        run, rest = inner.cut(spaces.run_along(inner, problem.result.dtype))
        count, words = spaces.run_along(crossing, tensors[largest].dtype), problem.sum_type.size_bytes // 4
        while count > 1 and count * run.size * words * len(problem.operands) > _MAX_HELD_WORDS:
            count //= 2
        rows, steps = crossing.cut(count)
        most = min(_WRITTEN_BYTES // (run.size * problem.result.dtype.size_bytes), 8)
        near, far = rest.cut(max(lanes for lanes in range(1, most + 1) if rest.size % lanes == 0))
        outer.remove(crossing)
        walked = [near, steps, far, *outer]
    walked = [dimension for dimension in walked if dimension.size > 1] or walked[:1]

    accessors = []
    for index, tensor in enumerate(tensors):
        turned = index != RESULT and rows.size > 1 and rows.strides[index] == 1
        own, other = (rows, run) if turned else (run, rows)
        width = spaces.access_width(index, tensor, own, [other, *walked])
        accessors.append(spaces.accessor(index, tensor, width, turned))
    tiles = math.prod(dimension.size for dimension in walked)
    threads = spaces.threads_for(tiles, target)
    return spaces.plan(
        "pointwise",
        tensors,
        problem.sum_type,
        target,
        walked=walked,
        tile=[run, rows],
        counts={"tiles": tiles},
        parameters={"numbers": fields.numbers(problem.program.number_count, problem.sum_type)},
        constants={"RUN": run.size, "ROWS": rows.size},
        blocks=ceil_div(tiles, threads),
        threads=threads,
        epilogue=spaces.functor(problem, accessors),
    )
