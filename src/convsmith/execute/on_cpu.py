"""Runs a problem of any kind in NumPy."""

from collections.abc import Sequence

from convsmith.cpu import strided
from convsmith.cpu.conv import convolve
from convsmith.cpu.filter import filter_planes
from convsmith.cpu.gradients import convolve_transposed, weight_gradient
from convsmith.runtime.memory import view_at
from convsmith.spec.filter import FilterProblem
from convsmith.spec.problem import ConvProblem, WgradProblem
from convsmith.spec.strided import ProgramProblem, ResampleProblem

Problem = ConvProblem | ProgramProblem | ResampleProblem


def run_on_cpu(problem: Problem, addresses: Sequence[int], numbers: Sequence[float], stream: int) -> None:
    arrays = [view_at(*each) for each in zip(addresses, problem.tensors, strict=False)]
    if isinstance(problem, FilterProblem):
        filter_planes(problem, arrays, numbers)
    elif isinstance(problem, WgradProblem):
        weight_gradient(problem, arrays, numbers)
    elif isinstance(problem, ConvProblem):
        (convolve_transposed if problem.transposed else convolve)(problem, arrays, numbers)
    else:
        result, *sources = arrays
        if isinstance(problem, ProgramProblem):
            values = strided.evaluate(problem.program, sources, numbers, problem.sum_type, problem.space, problem.axes)
        else:
            rest = iter(sources[1:])
            tables = [
                (table.axis, next(rest), next(rest) if table.weights else None, table.window)
                for table in problem.tables
            ]
            values = strided.resample(sources[0], tables, problem.combine, numbers[0], problem.sum_type)
        result[...] = strided.narrowed(values, problem.result.dtype)
