"""Builds candidates in parallel, checks each one's values, and times them."""

import os
import statistics
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from convsmith.errors import DeviceError
from convsmith.kernels.plan import Plan
from convsmith.runtime import driver
from convsmith.runtime.device import Launcher
from convsmith.runtime.driver import call
from convsmith.runtime.gpu import Gpu
from convsmith.runtime.memory import Scratch
from convsmith.spec.problem import ConvProblem
from convsmith.spec.target import Target
from convsmith.tuning.measure import Testbed
from convsmith.tuning.progress import shown
from convsmith.tuning.select import Choice

_FINALISTS, _HEAT_LAPS, _FINAL_LAPS = 5, 2, 7


def time_choices(
    gpu: Gpu, target: Target, problem: ConvProblem, numbers: Sequence[float], choices: Sequence[Choice]
) -> list[tuple[Choice, float]]:
    """Each choice with its microseconds, the winner first. The caller's arrays are not touched."""
    plans = [choice.build(problem, target) for choice in choices]
    launchers = _load_all(gpu, target, plans, f"building {len(plans)} candidates for {problem}")
    with gpu.current(), ExitStack() as cleanup:
        stream = call("cuStreamCreate", driver.api().CUstream_flags.CU_STREAM_NON_BLOCKING)
        cleanup.callback(call, "cuStreamDestroy", stream)
        cleanup.callback(call, "cuStreamSynchronize", stream)  # which returns the scratch memory to the driver
        scratch = cleanup.enter_context(Scratch(stream))
        testbed = Testbed(gpu, target, scratch, problem, numbers, max(plan.workspace_bytes for plan in plans))

        timers, times = [], []
        for choice, launch in shown(zip(choices, launchers, strict=True), len(choices), "checking and timing them"):
            if mismatch := testbed.mismatch(launch):
                raise DeviceError(
                    f"the {choice.family} kernel {choice.config._asdict()} is wrong on {problem}: {mismatch}. This is "
                    "a bug in convsmith; please report it. Until it is mended, force another family with cs.options."
                )
            timers.append(testbed.timer(launch, choice.estimate_us))
            times.append(min(timers[-1]() for _ in range(_HEAT_LAPS)))

        # The finalists take turns, since a GPU slows as it heats.
        order = sorted(range(len(choices)), key=times.__getitem__)
        finalists, others = order[:_FINALISTS], order[_FINALISTS:]
        laps = [[timers[index]() for index in finalists] for _ in range(_FINAL_LAPS)]
    for index, own_laps in zip(finalists, zip(*laps, strict=True), strict=True):
        times[index] = statistics.median(own_laps)
    return [(choices[index], times[index]) for index in sorted(finalists, key=times.__getitem__) + others]


def _load_all(gpu: Gpu, target: Target, plans: Sequence[Plan], description: str) -> list[Launcher]:
    # Plans that differ only in their parameters share a binary, which one of them builds.
    distinct = {tuple(launch.source for launch in plan.launches): plan for plan in plans}.values()
    pool = ThreadPoolExecutor(os.cpu_count())
    try:
        for _ in shown(pool.map(lambda plan: gpu.load(plan, target), distinct), len(distinct), description):
            pass
    finally:
        pool.shutdown(cancel_futures=True)
    return [gpu.load(plan, target) for plan in plans]
