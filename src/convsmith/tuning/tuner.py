"""Builds candidates in parallel, checks each one's values, and times them."""

import os
import statistics
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from convsmith.errors import DeviceError
from convsmith.kernels.plan import Plan
from convsmith.runtime.gpu import Gpu
from convsmith.runtime.launch import BoundKernel
from convsmith.runtime.memory import Scratch
from convsmith.spec.problem import ConvProblem
from convsmith.spec.target import Target
from convsmith.tuning.measure import Testbed
from convsmith.tuning.progress import shown
from convsmith.tuning.select import Choice

_FINALISTS, _HEAT_LAPS, _FINAL_LAPS = 5, 2, 7


def time_choices(
    gpu: Gpu,
    target: Target,
    problem: ConvProblem,
    numbers: Sequence[float],
    choices: Sequence[Choice],
    variants: Callable[[Choice], Sequence[Choice]] = lambda choice: (),
) -> list[tuple[Choice, float]]:
    """Each choice, and the variants of the fastest, with its microseconds; the winner first."""
    plans = [choice.build(problem, target) for choice in choices]
    bound = _bind_all(gpu, target, plans, f"tuning {problem}: building {len(plans)} candidates")
    timers: dict[Choice, Callable[[], float]] = {}
    times: dict[Choice, float] = {}

    def fastest(count: int | None) -> list[Choice]:
        return sorted(times, key=times.__getitem__)[:count]

    with Scratch(gpu) as scratch:
        testbed = Testbed(gpu, target, scratch, problem, numbers, max(plan.workspace_bytes for plan in plans))

        def enter(choice: Choice, kernels: Sequence[BoundKernel]) -> None:
            if mismatch := testbed.mismatch(kernels):
                raise DeviceError(
                    f"the {choice.family} kernel {choice.config._asdict()} is wrong on {problem}: {mismatch}. This is "
                    "a bug in convsmith; please report it. Until it is mended, force another family with cs.options."
                )
            timers[choice] = testbed.timer(kernels, choice.estimate_us)
            times[choice] = min(timers[choice]() for _ in range(_HEAT_LAPS))

        for entrant in shown(zip(choices, bound, strict=True), len(choices), f"tuning {problem}: timing"):
            enter(*entrant)
        for variant in [variant for choice in fastest(_FINALISTS) for variant in variants(choice)]:
            enter(variant, gpu.bind(variant.build(problem, target), target))

        # The finalists take turns, since a GPU slows as it heats.
        finalists = fastest(_FINALISTS)
        laps = [[timers[choice]() for choice in finalists] for _ in range(_FINAL_LAPS)]
    times.update(zip(finalists, map(statistics.median, zip(*laps, strict=True)), strict=True))
    return [(choice, times[choice]) for choice in sorted(fastest(None), key=lambda choice: choice not in finalists)]


def _bind_all(gpu: Gpu, target: Target, plans: Sequence[Plan], description: str) -> list[list[BoundKernel]]:
    # Plans that differ only in their parameters share a binary, which one of them builds.
    distinct = {tuple(launch.source for launch in plan.launches): plan for plan in plans}.values()
    pool = ThreadPoolExecutor(os.cpu_count())
    try:
        for _ in shown(pool.map(lambda plan: gpu.bind(plan, target), distinct), len(distinct), description):
            pass
    finally:
        pool.shutdown(cancel_futures=True)
    return [gpu.bind(plan, target) for plan in plans]
