"""Runs builds in NumPy or in the emulator. For a GPU that is not at hand, it only holds their constants."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from convsmith.engine.build import Build
from convsmith.engine.constants import Block, Contents
from convsmith.engine.runners.base import Results, Runner
from convsmith.execute.route import Route
from convsmith.program.program import Launcher, Step


class HostRunner(Runner):
    """Calls that run at once each have an arena."""

    def __init__(self, route: Route) -> None:
        super().__init__(None)
        self._route = route
        self._idle_arenas: list[NDArray[Any]] = []
        self._launchers = WeakKeyDictionary[Build, list[Launcher]]()

    def _keep(self, contents: Contents) -> list[Block]:
        # A copy is aligned, and does not change with the caller's array.
        return [Block(constant, (copy := data.copy()).ctypes.data, copy) for constant, data in contents.items()]

    def load(self, build: Build, contents: Contents) -> None:
        super().load(build, contents)
        self._compile(build)
        self._bind(build)

    def load_class(self, build: Build, contents: Contents) -> None:
        super().load_class(build, contents)
        self._compile(build)

    def load_member(self, build: Build, of_class: Build, sizes: Mapping[str, int]) -> None:
        super().load_member(build, of_class, sizes)
        self._bind(build)

    def _compile(self, build: Build) -> None:
        if self._route.device == "emulator" and self._route.target:
            from convsmith.emulator.device import compile_ahead

            compile_ahead(build.program, self._route.target)

    def _bind(self, build: Build) -> None:
        program, route = build.program, self._route
        if route.device != "cuda":
            self._launchers[build] = [route.load(replace(program, steps=(step,))) for step in program.steps]

    def _each(self, build: Build, ports: Sequence[int]) -> Iterator[tuple[Step, list[int]]]:
        try:
            arena = self._idle_arenas.pop()
        except IndexError:
            arena = np.empty(0, np.uint8)
        if arena.size < build.program.workspace_bytes:
            arena = np.empty(build.program.workspace_bytes, np.uint8)
        buffers = self._buffers(build, ports, arena.ctypes.data)
        for step, launch in zip(build.program.steps, self._launchers[build], strict=True):
            launch(buffers, build.program.scalars, 0)
            yield step, buffers
        self._idle_arenas.append(arena)

    def run(self, build: Build, ports: Sequence[int], stream: int) -> None:
        for _ in self._each(build, ports):
            pass

    def time(self, build: Build, ports: Sequence[int], stream: int) -> tuple[list[float], float]:
        moments = [time.perf_counter(), *(time.perf_counter() for _ in self._each(build, ports))]
        return [1e6 * (end - start) for start, end in pairwise(moments)], 1e6 * (moments[-1] - moments[0])

    def results(self, build: Build, ports: Sequence[int], stream: int) -> Results:
        return ((step, self._results_of(step, buffers, 0)) for step, buffers in self._each(build, ports))
