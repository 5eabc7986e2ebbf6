"""Builds candidates in parallel, checks each one's values, and times them."""

import statistics
from collections.abc import Callable, Sequence
from functools import partial

from convsmith.errors import DeviceError
from convsmith.program.program import Program
from convsmith.runtime.compile_pool import CompilePool
from convsmith.runtime.gpu import Gpu
from convsmith.runtime.memory import Scratch
from convsmith.spec.problem import Problem
from convsmith.spec.target import Target
from convsmith.tuning.measure import Sample, Testbed
from convsmith.tuning.progress import shown
from convsmith.tuning.select import Choice

_FINALISTS, _HEAT_LAPS, _FINAL_LAPS = 5, 2, 7


def time_choices(
    gpu: Gpu,
    target: Target,
    problem: Problem,
    sample: Sample,
    choices: Sequence[Choice],
    variants: Callable[[Choice], Sequence[Choice]] = lambda choice: (),
) -> list[tuple[Choice, float]]:
    """Each choice, and the variants of the fastest, with its microseconds; the winner first."""
    programs = [choice.build(problem, target) for choice in choices]
    with CompilePool(partial(gpu.function, target=target)) as pool:
        jobs = pool.submit(launch for program in programs for launch in program.launches)
        for job in shown(jobs, len(jobs), f"tuning {problem}: building {len(programs)} candidates"):
            job.result()
    timers: dict[Choice, Callable[[], float]] = {}
    times: dict[Choice, float] = {}

    def fastest(count: int | None) -> list[Choice]:
        return sorted(times, key=times.__getitem__)[:count]

    with Scratch(gpu) as scratch:
        testbed = Testbed(gpu, target, scratch, problem, sample, max(each.workspace_bytes for each in programs))

        def enter(choice: Choice, program: Program) -> None:
            kernels = gpu.bind(program.launches, target)
            if mismatch := testbed.mismatch(kernels):
                if not all(reference.is_independent for reference in testbed.references.values()):
                    return
                raise DeviceError(
                    f"the {choice.family} kernel {choice.config._asdict()} is wrong on {problem}: {mismatch}. This is "
                    "a bug in convsmith; please report it. Until it is mended, force another family with cs.options."
                )
            timers[choice] = testbed.timer(kernels, choice.estimate_us)
            times[choice] = min(timers[choice]() for _ in range(_HEAT_LAPS))

        for entrant in shown(zip(choices, programs, strict=True), len(choices), f"tuning {problem}: timing"):
            enter(*entrant)
        for variant in [variant for choice in fastest(_FINALISTS) for variant in variants(choice)]:
            enter(variant, variant.build(problem, target))

        # The finalists take turns, since a GPU slows as it heats.
        finalists = fastest(_FINALISTS)
        laps = [[timers[choice]() for choice in finalists] for _ in range(_FINAL_LAPS)]
    times.update(zip(finalists, map(statistics.median, zip(*laps, strict=True)), strict=True))
    return [(choice, times[choice]) for choice in sorted(fastest(None), key=lambda choice: choice not in finalists)]
