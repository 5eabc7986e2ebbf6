"""A problem made ready to run on its route."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from convsmith.execute.copies import run_through_copies
from convsmith.execute.on_cpu import run_on_cpu
from convsmith.execute.route import Route
from convsmith.kernels.families import strided_plan
from convsmith.runtime.device import Launcher
from convsmith.runtime.gpu import Gpu
from convsmith.settings import Options
from convsmith.spec.dtype import DType
from convsmith.spec.epilogue import OPERAND, Epilogue, Step
from convsmith.spec.problem import ConvProblem
from convsmith.spec.strided import ProgramProblem
from convsmith.spec.target import Target
from convsmith.spec.tensor import TensorSpec
from convsmith.tuning import decide


@dataclass(frozen=True)
class Executable:
    """`run` takes the addresses of the problem's tensors, then that of a workspace if it has any bytes."""

    run: Launcher
    workspace_bytes: int = 0
    provisional: bool = False  # tuning was asked for during a graph capture, and is still owed
    tuned: bool = False  # a new result was saved just now


def prepare(problem: ConvProblem, route: Route, options: Options, numbers: Sequence[float], stream: int) -> Executable:
    if problem.output.size == 0:
        return Executable(lambda addresses, numbers, stream: None)
    target, gpu = route.target, route.gpu
    if target is None:
        return Executable(partial(run_on_cpu, problem))
    if gpu is None:
        from convsmith.emulator.device import Emulator

        plan = decide.without_timing(problem, target, options).choice.build(problem, target)
        return Executable(Emulator().load(plan, target), plan.workspace_bytes)

    on_gpu = problem.compacted() if route.copies else problem
    options = options if problem.pixels else options._replace(tune="estimate")  # an empty sum has nothing to time
    decision = decide.without_timing(on_gpu, target, options)
    if not decision.satisfies(options.tune) and not gpu.is_capturing(stream):
        decision = decide.by_timing(gpu, target, on_gpu, numbers, options, options.tune)
    plan = decision.choice.build(on_gpu, target)
    launch, provisional, tuned = gpu.load(plan, target), not decision.satisfies(options.tune), bool(decision.timings)
    if route.copies:
        copying = partial(
            run_through_copies, gpu, problem.tensors, plan.tensors, [plan.written], plan.workspace_bytes, launch
        )
        return Executable(copying, 0, provisional, tuned)
    return Executable(launch, plan.workspace_bytes, provisional, tuned)


def conversion(gpu: Gpu, target: Target, source: TensorSpec, dtype: DType) -> Launcher:
    """Copies an array to an aligned one of another type, with the same strides. It takes that one's address first."""
    result = TensorSpec(source.shape, source.strides, dtype)
    problem = ProgramProblem(result, (source,), Epilogue((Step(OPERAND, (0,)),)), source.dtype.sum_type)
    return gpu.load(strided_plan(problem, target), target)
