"""What runs an engine's builds, and holds their constants."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from convsmith.engine.build import Block, Build, Task
from convsmith.execute.copies import fetched
from convsmith.runtime.gpu import Gpu


class Runner(ABC):
    """`ports` are the addresses of a build's inputs and outputs."""

    def __init__(self) -> None:
        self._constants = WeakValueDictionary[bytes, Block]()

    def store(self, arrays: Sequence[NDArray[Any]]) -> list[Block]:
        """The arrays have no gaps. Builds for different shapes share what is equal."""
        flat = [array.ravel("K").view(np.uint8) for array in arrays]
        with ThreadPoolExecutor() as pool:
            digests = list(pool.map(lambda data: hashlib.sha256(data.data).digest(), flat))
        blocks = dict(self._constants.items())
        new = {digest: data for digest, data in zip(digests, flat, strict=True) if digest not in blocks}
        blocks |= zip(new, self._keep(list(new.values())), strict=True)
        self._constants.update(blocks)
        return [blocks[digest] for digest in digests]

    @abstractmethod
    def _keep(self, arrays: Sequence[NDArray[Any]]) -> list[Block]: ...

    @abstractmethod
    def load(self, build: Build) -> None: ...

    @abstractmethod
    def run(self, build: Build, ports: Sequence[int], stream: int) -> None: ...

    @abstractmethod
    def time(self, build: Build, ports: Sequence[int], stream: int) -> tuple[list[float], float]:
        """Microseconds for each task, and for the whole."""

    @abstractmethod
    def results(self, build: Build, ports: Sequence[int], stream: int) -> Iterator[tuple[Task, NDArray[Any]]]:
        """Runs one task at a time, and gives a copy of what each wrote."""


def result_of(task: Task, bases: Sequence[int], gpu: Gpu | None, stream: int) -> NDArray[Any]:
    written = task.step.written
    return fetched(task.addresses(bases)[written], task.step.problem.tensors[written], gpu, stream)
