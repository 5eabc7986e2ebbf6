"""Compiles kernels on all the cores that this process may use. NVRTC and g++ both run outside Python's lock."""

import math
import os
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Self

from convsmith.program.launch import KernelSpec

_CGROUP_LIMIT = Path("/sys/fs/cgroup/cpu.max")  # "max PERIOD", or "QUOTA PERIOD" in a container that has a CPU limit


def usable_cores() -> int:
    """`os.cpu_count` counts the whole machine, whatever `taskset` or a container allows."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota, period = _CGROUP_LIMIT.read_text().split() if os.access(_CGROUP_LIMIT, os.R_OK) else ("max", "")
    return cores if quota == "max" else min(cores, math.ceil(int(quota) / int(period)))


class CompilePool:
    """Calls `build` once for each distinct source. Leaving its `with` block drops the jobs that have not begun."""

    def __init__(self, build: Callable[[KernelSpec], object]) -> None:
        self._build, self._threads = build, ThreadPoolExecutor(usable_cores())
        self._jobs: dict[str, Future[object]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown(cancel_futures=True)

    def submit(self, launches: Iterable[KernelSpec]) -> list[Future[object]]:
        """The job of each distinct source among these, whether it starts now or started earlier."""
        distinct = {launch.source: launch for launch in launches}
        for source, launch in distinct.items():
            if source not in self._jobs:
                self._jobs[source] = self._threads.submit(self._build, launch)
        return [self._jobs[source] for source in distinct]


def compile_all(build: Callable[[KernelSpec], object], launches: Iterable[KernelSpec]) -> None:
    with CompilePool(build) as pool:
        for job in pool.submit(launches):
            job.result()
