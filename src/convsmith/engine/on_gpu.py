"""Runs builds as CUDA graphs."""

import statistics
import threading
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any
from weakref import WeakKeyDictionary, finalize

from numpy.typing import NDArray

from convsmith.engine.build import ARENA, FIRST_PORT, Block, Build, Task
from convsmith.engine.kit import Planner
from convsmith.engine.runner import Runner, result_of
from convsmith.runtime.driver import cu
from convsmith.runtime.driver_calls import Event, GraphNode
from convsmith.runtime.gpu import Gpu
from convsmith.runtime.graphs import Graph
from convsmith.runtime.launch import BoundKernel
from convsmith.runtime.memory import Holdings, Scratch
from convsmith.spec.target import Target

_LAPS = 9


class _Replay:
    """A build's kernels, and their graph. New input and output addresses change only the nodes that use them."""

    def __init__(self, gpu: Gpu, target: Target, build: Build) -> None:
        self._gpu, self._bases = gpu, list[int]()
        self._graph: Graph | None = None
        self.kernels = [(task, gpu.bind(task.plan, target)) for task in build.tasks if task.plan]
        self._edges: list[tuple[set[int], Task, BoundKernel, GraphNode]] = []

    def enqueue(self, bases: Sequence[int], stream: int) -> Iterator[Task]:
        for task, kernels in self.kernels:
            for kernel in kernels:
                kernel.launch(task.addresses(bases), task.step.numbers, stream)
            yield task

    def _new_graph(self, bases: Sequence[int]) -> Graph:
        graph = Graph(self._gpu)
        self._edges.clear()
        for task, kernels in self.kernels:
            ports = {base for base, _ in task.buffers if base >= FIRST_PORT}
            for kernel in kernels:
                node = graph.add_kernel(kernel, task.addresses(bases), task.step.numbers)
                if ports:
                    self._edges.append((ports, task, kernel, node))
        return graph

    def with_events(self, bases: Sequence[int], events: Sequence[Event]) -> Graph:
        """A graph that records one event before the first task, and one after each."""
        graph = Graph(self._gpu)
        graph.add_event(events[0])
        for (task, kernels), event in zip(self.kernels, events[1:], strict=True):
            for kernel in kernels:
                graph.add_kernel(kernel, task.addresses(bases), task.step.numbers)
            graph.add_event(event)
        return graph

    def launch(self, bases: list[int], stream: int) -> None:
        known, self._bases = self._bases, []  # if anything fails, the next call starts afresh
        if self._graph is None or not known or bases[ARENA] != known[ARENA]:
            self._graph = self._new_graph(bases)
        elif bases != known:
            moved = {base for base, (new, old) in enumerate(zip(bases, known, strict=True)) if new != old}
            for ports, task, kernel, node in self._edges:
                if not ports.isdisjoint(moved):
                    self._graph.update(node, kernel, task.addresses(bases), task.step.numbers)
        self._graph.launch(stream)
        self._bases = bases


class GpuRunner(Runner):
    """All builds share one arena, so calls take turns on the GPU, whichever thread or stream they come from."""

    def __init__(self, gpu: Gpu, planner: Planner) -> None:
        super().__init__()
        self._gpu, self._planner, self._lock = gpu, planner, threading.Lock()
        self._arena, self._arena_bytes = 0, 0
        self._replays = WeakKeyDictionary[Build, _Replay]()
        self._unused: list[int] = []  # the addresses of constants that no build refers to any more
        self._captured: set[Build] = set()  # a caller's graph may still read their constants
        with gpu.beside_any_capture():
            self._holdings = Holdings(gpu)

    def _keep(self, arrays: Sequence[NDArray[Any]]) -> list[Block]:
        blocks = []
        with self._lock, self._gpu.beside_any_capture():
            while self._unused:
                self._holdings.free(self._unused.pop())
            for data in arrays:
                blocks.append(block := Block(self._holdings.allocate(data.nbytes, data.ctypes.data)))
                finalize(block, self._unused.append, block.address)
            self._holdings.settle()
        return blocks

    def load(self, build: Build) -> None:
        self._planner.compile(build.launches, self._gpu)
        self._replays[build] = _Replay(self._gpu, self._planner.target, build)

    def _bases(self, build: Build, ports: Sequence[int], stream: int) -> list[int]:
        """Also makes the stream wait for the arena."""
        if build.arena_bytes > self._arena_bytes:
            with self._gpu.beside_any_capture():
                if self._arena:
                    self._holdings.free(self._arena)
                    self._arena, self._arena_bytes = 0, 0
                self._arena, self._arena_bytes = self._holdings.allocate(build.arena_bytes), build.arena_bytes
                self._holdings.settle()
        cu.cuStreamWaitEvent(stream, self._holdings.last_use, 0)
        return [0, self._arena, *ports]

    def run(self, build: Build, ports: Sequence[int], stream: int) -> None:
        with self._lock, self._gpu.current():
            self._replays[build].launch(self._bases(build, ports, stream), stream)
            cu.cuEventRecord(self._holdings.last_use, stream)

    def capture(self, build: Build, ports: Sequence[int], stream: int, arena: int) -> None:
        """Into the caller's graph, which may be replayed beside our own, and so has its own arena."""
        with self._lock, self._gpu.current():
            self._captured.add(build)
            list(self._replays[build].enqueue([0, arena, *ports], stream))

    def time(self, build: Build, ports: Sequence[int], stream: int) -> tuple[list[float], float]:
        """An event between two tasks keeps them from overlapping, so their times add up to more than the whole's."""
        replay = self._replays[build]
        with self._lock, Scratch(self._gpu, stream) as scratch:
            bases = self._bases(build, ports, stream)
            *events, start, end = [scratch.timing_event() for _ in range(len(build.tasks) + 3)]
            marked, laps = replay.with_events(bases, events), []
            for _ in range(_LAPS):
                marked.launch(stream)
                for event in (start, end):  # the first replay keeps the GPU busy while the timed one is submitted
                    replay.launch(bases, stream)
                    cu.cuEventRecord(event, stream)
                cu.cuStreamSynchronize(stream)
                laps.append([1e3 * cu.cuEventElapsedTime(*pair) for pair in (*pairwise(events), (start, end))])
        *each, whole = map(statistics.median, zip(*laps, strict=True))
        return each, whole

    def results(self, build: Build, ports: Sequence[int], stream: int) -> Iterator[tuple[Task, NDArray[Any]]]:
        with self._lock, self._gpu.current():
            bases = self._bases(build, ports, stream)
            for task in self._replays[build].enqueue(bases, stream):
                yield task, result_of(task, bases, self._gpu, stream)
