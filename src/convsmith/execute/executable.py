"""A call's program, made ready to run on its route."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

from convsmith.execute.copies import run_through_copies
from convsmith.execute.planner import Planner, samples_of
from convsmith.execute.route import Route
from convsmith.program.program import Launcher, Program
from convsmith.runtime.gpu import Gpu
from convsmith.settings import Options
from convsmith.spec.dtype import DType
from convsmith.spec.elementwise import ElementwiseProblem
from convsmith.spec.formulas import COPY
from convsmith.spec.problem import Problem, compacted
from convsmith.spec.tensor import TensorSpec


@dataclass(frozen=True)
class Executable:
    """`run` takes the addresses of the call's tensors, then that of a workspace if it has any bytes."""

    run: Launcher
    workspace_bytes: int = 0
    provisional: bool = False  # tuning was asked for during a graph capture, and is still owed
    tuned: bool = False  # a new result was saved just now


def program_for(problem: Problem, route: Route) -> Program:
    """The unplanned program of one problem. If the route copies its tensors, the copies have no gaps."""
    if not any(problem.tensors[index].size for index in problem.written):
        return Program(problem.tensors, problem.written, ())
    return Program.of(compacted(problem) if route.copies else problem)


def prepare(
    program: Program, given: Sequence[TensorSpec], route: Route, options: Options, scalars: Sequence[float], stream: int
) -> Executable:
    """Plans, tunes and loads a program. `given` are the caller's tensors, of which the program's may be copies."""
    if not program.steps:
        return Executable(lambda addresses, scalars, stream: None)
    provisional = tuned = False
    with route.gpu.planning_for(stream) if route.gpu else nullcontext():
        if route.target:
            planner = Planner(route.target, options)
            if route.gpu and (untuned := planner.untuned(samples_of(program, scalars))):
                provisional = route.gpu.is_capturing(stream)
                if tuned := not provisional:
                    planner.tune(route.gpu, untuned)
            program = planner.plan(program)
        run = route.load(program)
    if route.copies and route.gpu:
        copying = partial(
            run_through_copies, route.gpu, given, program.tensors, program.written, program.workspace_bytes, run
        )
        return Executable(copying, 0, provisional, tuned)
    return Executable(run, program.workspace_bytes, provisional, tuned)


def conversion(gpu: Gpu, source: TensorSpec, dtype: DType) -> Launcher:
    """Copies a tensor to an aligned one of another type, with the same strides. It takes that one's address first."""
    result = TensorSpec(source.shape, source.strides, dtype)
    problem = ElementwiseProblem((result,), (source,), COPY.expression, source.dtype.compute_type)
    return gpu.load(Planner(gpu.target, Options(tune="estimate")).alone(problem), gpu.target)
