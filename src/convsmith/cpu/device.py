"""Runs programs in NumPy, one problem at a time."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convsmith.cpu import elementwise, ordered
from convsmith.cpu.attention import attend
from convsmith.cpu.conv import convolve
from convsmith.cpu.filter import filter_planes
from convsmith.cpu.gradients import convolve_transposed, weight_gradient
from convsmith.program.program import Launcher, Program
from convsmith.runtime.memory import view_at
from convsmith.spec.elementwise import ElementwiseProblem, ResampleProblem
from convsmith.spec.ordered import OrderedProblem

Arrays = Sequence[NDArray[Any]]


def _compute(problem: ElementwiseProblem, arrays: Arrays, scalars: Sequence[float]) -> None:
    operands, expression = arrays[len(problem.results) :], problem.expression
    values = elementwise.evaluate(expression, operands, scalars, problem.compute_type, problem.space, problem.axes)
    made = [values[index] for index in expression.results]
    if len(made) > 1:  # one may be a view of an operand that another is written over
        made = list(map(np.array, made))
    for value, spec, result in zip(made, problem.results, arrays, strict=False):
        result[...] = elementwise.downcast(value, spec.dtype)


def _resample(problem: ResampleProblem, arrays: Arrays, scalars: Sequence[float]) -> None:
    (result, source), rest = arrays[:2], iter(arrays[2:])
    tables = []
    for table in problem.tables:
        rows = slice(result.shape[table.axis])  # a table for an open size has more
        tables.append((table.axis, next(rest)[rows], next(rest)[rows] if table.weights else None, table.window))
    if problem.combine == "argmax":
        values = elementwise.choices_of_maxima(source, tables, problem.compute_type)
    elif problem.combine == "route":
        values = elementwise.routed(source, next(rest), tables, problem.compute_type)
    else:
        values = elementwise.resample(source, tables, problem.combine, scalars[0], problem.compute_type)
    result[...] = elementwise.downcast(values, problem.result.dtype)


def _ordered(problem: OrderedProblem, arrays: Arrays, scalars: Sequence[float]) -> None:
    (result, *operands), how = arrays, (problem.kind, problem.function, problem.compute_type)
    result[...] = ordered.computed(*how, result.shape, problem.result.dtype, *operands)


# By a problem's kind. Each takes the problem, an array for each of its tensors, and its scalars.
IMPLEMENTATIONS: dict[str, Callable[[Any, Arrays, Sequence[float]], None]] = {
    **dict.fromkeys(("fprop", "fprop3d"), convolve),
    **dict.fromkeys(("dgrad", "dgrad3d"), convolve_transposed),
    **dict.fromkeys(("wgrad", "wgrad3d"), weight_gradient),
    "filter": filter_planes,
    "pointwise": _compute,
    "reduce": _compute,
    "resample": _resample,
    "attention": attend,
    **dict.fromkeys(ordered.KINDS, _ordered),
}


def load(program: Program) -> Launcher:
    def run(buffers: Sequence[int], scalars: Sequence[float], stream: int) -> None:
        for step in program.steps:
            assert step.problem is not None, "an engine file's programs are for GPUs"
            arrays = [view_at(at.among(buffers), spec) for at, spec in zip(step.addresses, step.tensors, strict=True)]
            IMPLEMENTATIONS[step.problem.kind](step.problem, arrays, step.scalars_among(scalars))

    return run
