"""What runs an engine's builds, and holds their constants."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

from numpy.typing import NDArray

from convsmith.engine.build import Build, Saved
from convsmith.engine.constants import Block, Contents
from convsmith.execute.copies import fetched
from convsmith.program.program import Constant, Step
from convsmith.runtime.gpu import Gpu
from convsmith.spec.dtype import DType
from convsmith.spec.tensor import TensorSpec

Results = Iterator[tuple[Step, list[NDArray[Any]]]]


class Runner(ABC):
    """In every method, `ports` are the addresses of a build's inputs and outputs."""

    def __init__(self, holder: Gpu | None) -> None:
        """The `holder` has its memory; None stands for the host."""
        self._holder = holder
        self._pool = WeakValueDictionary[Constant, Block]()
        self._blocks = WeakKeyDictionary[Build, list[Block]]()

    def load(self, build: Build, contents: Contents) -> None:
        """Makes the build ready to run. Builds for different shapes share the constants that are equal."""
        constants, blocks = build.program.constants, dict(self._pool.items())
        new = [constant for constant in constants if constant not in blocks]
        blocks |= zip(new, self._keep({constant: contents[constant] for constant in new}), strict=True)
        self._pool.update(blocks)
        self._blocks[build] = [blocks[constant] for constant in constants]

    def load_class(self, build: Build, contents: Contents) -> None:
        """For a build of open sizes: all that does not depend on their values."""
        Runner.load(self, build, contents)

    def load_member(self, build: Build, of_class: Build, sizes: Mapping[str, int]) -> None:
        """For the class's build at these sizes."""
        self._blocks[build] = self._blocks[of_class]

    def as_it_stands(self, build: Build) -> Build:
        """With the names of the constants that it reads now, which differ from its own after `overwrite`."""
        constants = tuple(block.constant for block in self._blocks[build])
        return replace(build, program=replace(build.program, constants=constants))

    def overwrite(self, newer: Mapping[Build, Saved]) -> bool:
        """Gives each build the constants of its newer one, at the same addresses. False if it has changed nothing."""
        return False

    def _rename(self, moves: Mapping[Block, Constant]) -> None:
        """Blocks that have come to hold the same bytes still need a name each."""
        blocks = sorted(self._pool.values(), key=lambda block: (block in moves, block.address))
        self._pool.clear()
        for block in blocks:
            wanted = moves.get(block, block.constant)
            names = (wanted._replace(digest=f"{wanted.digest}-{n}") if n else wanted for n in itertools.count())
            block.constant = next(name for name in names if name not in self._pool)
            self._pool[block.constant] = block

    def contents(self, builds: Iterable[Build]) -> Contents:
        """Reads their constants back, so that the host need not keep a second copy of every weight."""
        wanted = dict.fromkeys(constant for build in builds for constant in build.program.constants)
        specs = {each: TensorSpec.dense([each.size_bytes], DType.uint8) for each in wanted}
        return {each: fetched(self._pool[each].address, spec, self._holder, None) for each, spec in specs.items()}

    def _buffers(self, build: Build, ports: Sequence[int], arena: int) -> list[int]:
        return [*ports, arena, *(block.address for block in self._blocks[build])]

    def _results_of(self, step: Step, buffers: Sequence[int], stream: int) -> list[NDArray[Any]]:
        return [fetched(step.addresses[i].among(buffers), step.tensors[i], self._holder, stream) for i in step.written]

    @abstractmethod
    def _keep(self, contents: Contents) -> list[Block]:
        """Copies them to the device."""

    @abstractmethod
    def run(self, build: Build, ports: Sequence[int], stream: int) -> None: ...

    @abstractmethod
    def time(self, build: Build, ports: Sequence[int], stream: int) -> tuple[list[float], float]:
        """Microseconds for each step, and for the whole."""

    @abstractmethod
    def results(self, build: Build, ports: Sequence[int], stream: int) -> Results:
        """Runs one step at a time, and gives copies of what each wrote."""
