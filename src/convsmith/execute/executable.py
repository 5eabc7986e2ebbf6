"""A problem made ready to run on its route."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from convsmith.cpu.conv import convolve
from convsmith.execute.route import Route
from convsmith.kernels.plan import Plan
from convsmith.runtime.device import Launcher
from convsmith.runtime.gpu import Gpu
from convsmith.runtime.memory import Scratch, host_empty, view_at
from convsmith.settings import Options
from convsmith.spec.problem import ConvProblem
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
        return Executable(partial(_run_on_cpu, problem))
    if gpu is None:
        from convsmith.emulator.device import Emulator

        plan = decide.without_timing(problem, target, options).choice.build(problem, target)
        return Executable(Emulator().load(plan, target), plan.workspace_bytes)

    on_gpu = problem.compacted() if route.copies else problem
    decision = decide.without_timing(on_gpu, target, options)
    if not decision.satisfies(options.tune) and not gpu.is_capturing(stream):
        decision = decide.by_timing(gpu, target, on_gpu, numbers, options, options.tune)
    plan = decision.choice.build(on_gpu, target)
    launch, provisional, tuned = gpu.load(plan, target), not decision.satisfies(options.tune), bool(decision.timings)
    if route.copies:
        return Executable(partial(_run_through_copies, gpu, problem.tensors, plan, launch), 0, provisional, tuned)
    return Executable(launch, plan.workspace_bytes, provisional, tuned)


def _run_on_cpu(problem: ConvProblem, addresses: Sequence[int], numbers: Sequence[float], stream: int) -> None:
    convolve(problem, [view_at(*each) for each in zip(addresses, problem.tensors, strict=True)], numbers)


def _run_through_copies(
    gpu: Gpu,
    on_host: Sequence[TensorSpec],
    plan: Plan,
    launch: Launcher,
    addresses: Sequence[int],
    numbers: Sequence[float],
    stream: int,
) -> None:
    views = [view_at(*each) for each in zip(addresses, on_host, strict=True)]
    # A view with gaps goes through a gapless twin on the host.
    twins = [
        view if host.strides == compact.strides else host_empty(compact)
        for view, host, compact in zip(views, on_host, plan.tensors, strict=True)
    ]
    with gpu.current(), Scratch(stream) as scratch:
        buffers = [scratch.allocate(tensor.span_bytes) for tensor in plan.tensors]
        for index, (view, twin) in enumerate(zip(views, twins, strict=True)):
            if index != plan.written:
                if twin is not view:
                    np.copyto(twin, view)
                scratch.upload(buffers[index], twin.ctypes.data, plan.tensors[index].span_bytes)
        launch([*buffers, scratch.allocate(plan.workspace_bytes)], numbers, stream)
        result = twins[plan.written]
        scratch.download(result.ctypes.data, buffers[plan.written], plan.tensors[plan.written].span_bytes)
    if result is not views[plan.written]:
        np.copyto(views[plan.written], result)
