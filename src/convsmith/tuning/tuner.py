"""Builds candidates in parallel, checks each one's values, and times them."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from convsmith.errors import DeviceError
from convsmith.program.program import Constant, Program
from convsmith.runtime.compile_pool import CompilePool
from convsmith.runtime.gpu import Gpu
from convsmith.runtime.graphs import Graph
from convsmith.runtime.memory import Scratch
from convsmith.runtime.timing import replay_us
from convsmith.spec.problem import Problem
from convsmith.spec.target import Target
from convsmith.tuning.measure import Sample, Testbed, filled
from convsmith.tuning.progress import shown
from convsmith.tuning.reference.sampling import random_pattern
from convsmith.tuning.select import Choice

_FINALISTS, _HEAT_LAPS, _FINAL_LAPS = 5, 2, 7


def _medians_in_turns(timers: Sequence[Callable[[], float]]) -> list[float]:
    """The contenders take turns, since a GPU slows as it heats."""
    laps = [[timer() for timer in timers] for _ in range(_FINAL_LAPS)]
    return list(map(statistics.median, zip(*laps, strict=True)))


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

        finalists = fastest(_FINALISTS)
        times.update(zip(finalists, _medians_in_turns([timers[choice] for choice in finalists]), strict=True))
    return [(choice, times[choice]) for choice in sorted(fastest(None), key=lambda choice: choice not in finalists)]


def time_networks(
    gpu: Gpu, target: Target, programs: Sequence[Program], contents: Mapping[Constant, NDArray[np.uint8]]
) -> list[float]:
    """The microseconds that each of several programs for one network takes on random inputs."""
    random = np.random.default_rng(0)
    with Scratch(gpu) as scratch:
        ports = [filled(scratch, each, random_pattern(each.dtype, 1, random))[0] for each in programs[0].tensors]
        arena = scratch.allocate(max(program.workspace_bytes for program in programs))
        constants = {constant: scratch.allocate(constant.size_bytes) for constant in contents}
        for constant, address in constants.items():
            scratch.upload(address, contents[constant].ctypes.data, constant.size_bytes)
        timers = []
        for program in programs:
            graph, buffers = Graph(gpu), [*ports, arena, *(constants[each] for each in program.constants)]
            for kernel in gpu.bind(program.launches, target):
                graph.add_kernel(kernel, buffers, program.scalars)
            timers.append(partial(replay_us, partial(graph.launch, scratch.stream), scratch.stream))
        return _medians_in_turns(timers)
