"""Runs builds in NumPy or in the emulator."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from convsmith.engine.build import Block, Build, Task
from convsmith.engine.runner import Runner, result_of
from convsmith.execute.on_cpu import run_on_cpu
from convsmith.kernels.plan import Plan
from convsmith.runtime.device import Launcher
from convsmith.spec.target import Target


class HostRunner(Runner):
    """With a target, the emulator. Calls that run at once each have an arena."""

    def __init__(self, target: Target | None) -> None:
        super().__init__()
        self._target = target
        self._idle_arenas: list[NDArray[Any]] = []
        self._launchers = WeakKeyDictionary[Build, list[Launcher]]()

    def _keep(self, arrays: Sequence[NDArray[Any]]) -> list[Block]:
        # A copy is aligned, and does not change with the caller's array.
        return [Block(copy.ctypes.data, copy) for copy in map(np.copy, arrays)]

    def load(self, build: Build) -> None:
        if self._target is None:
            self._launchers[build] = [partial(run_on_cpu, task.step.problem) for task in build.tasks]
            return
        from convsmith.emulator.build import runtime
        from convsmith.emulator.device import Emulator

        runtime()
        plans = [task.plan for task in build.tasks if task.plan]
        load: Callable[[Plan], Launcher] = partial(Emulator().load, target=self._target)
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(load, {tuple(each.source for each in plan.launches): plan for plan in plans}.values()))
        self._launchers[build] = list(map(load, plans))

    def _each(self, build: Build, ports: Sequence[int]) -> Iterator[tuple[Task, list[int]]]:
        try:
            arena = self._idle_arenas.pop()
        except IndexError:
            arena = np.empty(0, np.uint8)
        if arena.size < build.arena_bytes:
            arena = np.empty(build.arena_bytes, np.uint8)
        bases = [0, arena.ctypes.data, *ports]
        for task, launch in zip(build.tasks, self._launchers[build], strict=True):
            launch(task.addresses(bases), task.step.numbers, 0)
            yield task, bases
        self._idle_arenas.append(arena)

    def run(self, build: Build, ports: Sequence[int], stream: int) -> None:
        for _ in self._each(build, ports):
            pass

    def time(self, build: Build, ports: Sequence[int], stream: int) -> tuple[list[float], float]:
        moments = [time.perf_counter(), *(time.perf_counter() for _ in self._each(build, ports))]
        return [1e6 * (end - start) for start, end in pairwise(moments)], 1e6 * (moments[-1] - moments[0])

    def results(self, build: Build, ports: Sequence[int], stream: int) -> Iterator[tuple[Task, NDArray[Any]]]:
        return ((task, result_of(task, bases, None, 0)) for task, bases in self._each(build, ports))
