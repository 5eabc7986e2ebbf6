"""Runs builds as CUDA graphs."""

import statistics
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, pairwise
from weakref import WeakKeyDictionary, finalize

from convsmith.engine.branches import orders
from convsmith.engine.build import Build, Saved
from convsmith.engine.constants import Block, Contents
from convsmith.engine.new_weights import successors
from convsmith.engine.runners.any_sizes import AnySizes
from convsmith.engine.runners.base import Results, Runner
from convsmith.errors import Unsupported
from convsmith.program.launch import FIRST_DRIVER_FOR_PDL
from convsmith.program.program import Constant, Program, Step
from convsmith.runtime.driver import cu, version
from convsmith.runtime.driver_calls import Event, Function, GraphNode
from convsmith.runtime.gpu import Gpu
from convsmith.runtime.graphs import Graph, follow_in_capture, last_captured
from convsmith.runtime.launch import BoundKernel
from convsmith.runtime.memory import Holdings, Scratch
from convsmith.runtime.timing import replay_us
from convsmith.spec.target import Target

_LAPS = 9


class _Replay:
    """A program's kernels, and their graph. New input and output addresses change only the nodes that use them.

    `bases` are the addresses of the ports and then of the arena. Those of the constants never change.
    """

    def __init__(
        self, gpu: Gpu, target: Target, program: Program, functions: Iterable[Function], constants: list[int]
    ) -> None:
        self._gpu, self._constants, self._scalars = gpu, constants, program.scalars
        each = iter(functions)
        self._steps = [(step, [BoundKernel(launch, next(each)) for launch in step.launches]) for step in program.steps]
        self._working = [(step, kernels) for step, kernels in self._steps if kernels]
        ports = range(len(program.tensors))
        self._after = [order.after for order in orders([step for step, _ in self._working], target, ports)]
        self._graph: Graph | None = None
        self._bases: list[int] = []
        self._port_users: list[tuple[set[int], BoundKernel, GraphNode]] = []

    def enqueue(self, bases: list[int], stream: int) -> Iterator[Step]:
        buffers = bases + self._constants
        for step, kernels in self._steps:
            for kernel in kernels:
                kernel.launch(buffers, self._scalars, stream)
            yield step

    def capture(self, bases: list[int], stream: int) -> None:
        """Adds the launches to the caller's graph. Before CUDA 12.3, they run one after another there."""
        is_serial = all(after == (index,) for index, after in enumerate(self._after[1:]))
        if is_serial or version() < FIRST_DRIVER_FOR_PDL:
            list(self.enqueue(bases, stream))
            return
        buffers, nodes = bases + self._constants, list[GraphNode]()
        for (_, kernels), after in zip(self._working, self._after, strict=True):
            if after:
                follow_in_capture(stream, [nodes[index] for index in after])
            for kernel in kernels:
                kernel.launch(buffers, self._scalars, stream)
            nodes += last_captured(stream)
        awaited = set(chain(*self._after))
        follow_in_capture(stream, [node for index, node in enumerate(nodes) if index not in awaited])

    def _new_graph(self, bases: list[int]) -> Graph:
        graph, buffers, nodes = Graph(self._gpu), bases + self._constants, list[GraphNode]()
        self._port_users.clear()
        for (step, kernels), after in zip(self._working, self._after, strict=True):
            ports = {address.buffer for address in step.addresses if address.buffer < len(bases) - 1}
            graph.follow([nodes[index] for index in after])
            for kernel in kernels:
                node = graph.add_kernel(kernel, buffers, self._scalars)
                if ports:
                    self._port_users.append((ports, kernel, node))
            nodes.append(node)
        return graph

    def with_events(self, bases: list[int], events: Sequence[Event]) -> Graph:
        """A graph that records one event before the first step, and one after each."""
        graph, buffers = Graph(self._gpu), bases + self._constants
        graph.add_event(events[0])
        for (_, kernels), event in zip(self._steps, events[1:], strict=True):
            for kernel in kernels:
                graph.add_kernel(kernel, buffers, self._scalars)
            graph.add_event(event)
        return graph

    def launch(self, bases: list[int], stream: int) -> None:
        known, self._bases = self._bases, []  # if anything fails, the next call starts afresh
        if self._graph is None or not known or bases[-1] != known[-1]:
            self._graph = self._new_graph(bases)
        elif bases != known:
            moved = {port for port, (new, old) in enumerate(zip(bases, known, strict=True)) if new != old}
            buffers = bases + self._constants
            for ports, kernel, node in self._port_users:
                if not ports.isdisjoint(moved):
                    self._graph.update(node, kernel, buffers, self._scalars)
        self._graph.launch(stream)
        self._bases = bases


class GpuRunner(Runner):
    """All builds share one arena, so calls take turns on the GPU, whichever thread or stream they come from."""

    def __init__(self, gpu: Gpu, target: Target) -> None:
        super().__init__(gpu)
        self._gpu, self._target, self._lock = gpu, target, threading.Lock()
        self._arena, self._arena_bytes = 0, 0
        self._replays = WeakKeyDictionary[Build, _Replay]()
        self._functions = WeakKeyDictionary[Build, list[Function]]()
        self._classes = WeakKeyDictionary[Build, AnySizes]()
        # The builds of a class that have not run yet. Each gets a graph only at its second call.
        self._new_members = WeakKeyDictionary[Build, tuple[AnySizes, Mapping[str, int]]]()
        self._unused: list[int] = []  # the addresses of constants that no build refers to any more
        self._captured: set[Build] = set()  # a caller's graph may still read their constants
        with gpu.beside_any_capture():
            self._holdings = Holdings(gpu)

    def _keep(self, contents: Contents) -> list[Block]:
        blocks = []
        with self._lock, self._gpu.beside_any_capture():
            while self._unused:
                self._holdings.free(self._unused.pop())
            for constant, data in contents.items():
                blocks.append(block := Block(constant, self._holdings.allocate(data.nbytes, data.ctypes.data)))
                finalize(block, self._unused.append, block.address)
            self._holdings.settle()
        return blocks

    def load(self, build: Build, contents: Contents) -> None:
        self._load_kernels(build, contents)
        self._replay(build)

    def load_class(self, build: Build, contents: Contents) -> None:
        """The arena grows now, so that no call has to wait for that."""
        self._load_kernels(build, contents)
        self._classes[build] = AnySizes(build.program.launches, self._functions[build])
        with self._lock:
            self._reserve(build.program.workspace_bytes)

    def _load_kernels(self, build: Build, contents: Contents) -> None:
        super().load(build, contents)
        self._functions[build] = [self._gpu.function(launch, self._target) for launch in build.program.launches]

    def load_member(self, build: Build, of_class: Build, sizes: Mapping[str, int]) -> None:
        super().load_member(build, of_class, sizes)
        self._functions[build], self._new_members[build] = self._functions[of_class], (self._classes[of_class], sizes)

    def _replay(self, build: Build) -> _Replay:
        if (replay := self._replays.get(build)) is None:
            constants = [block.address for block in self._blocks[build]]
            replay = self._replays[build] = _Replay(
                self._gpu, self._target, build.program, self._functions[build], constants
            )
        return replay

    def _moves(self, newer: Mapping[Build, Saved]) -> dict[Block, Constant] | None:
        moves: dict[Block, Constant] = {}
        for build, (new, _) in newer.items():
            pairs, blocks = successors(build.program, new.program), self._blocks[build]
            if pairs is None or any(moves.setdefault(blocks[index], wanted) != wanted for index, wanted in pairs):
                return None
        return moves

    def overwrite(self, newer: Mapping[Build, Saved]) -> bool:
        """It waits for the calls that have been enqueued, and holds back those that follow."""
        if (moves := self._moves(newer)) is None:
            if self._captured:
                raise Unsupported(
                    "the engine has been captured in a CUDA graph, which these weights cannot reach: they need other "
                    "launches, or two that were equal now differ. Compile the model again, and capture that"
                )
            return False
        contents = {constant: data for _, each in newer.values() for constant, data in each.items()}
        with self._lock, self._gpu.beside_any_capture():
            if self._captured:  # we cannot tell on which streams the caller's graphs are running
                cu.cuCtxSynchronize()
            for block, constant in moves.items():
                if block.constant != constant:
                    self._holdings.fill(block.address, constant.size_bytes, contents[constant].ctypes.data)
            self._holdings.settle()
        self._rename(moves)
        return True

    def _reserve(self, arena_bytes: int) -> None:
        if arena_bytes > self._arena_bytes:
            with self._gpu.beside_any_capture():
                if self._arena:
                    self._holdings.free(self._arena)
                    self._arena, self._arena_bytes = 0, 0
                self._arena, self._arena_bytes = self._holdings.allocate(arena_bytes), arena_bytes
                self._holdings.settle()

    def _bases(self, build: Build, ports: Sequence[int], stream: int) -> list[int]:
        """Also makes the stream wait for the arena."""
        self._reserve(build.program.workspace_bytes)
        cu.cuStreamWaitEvent(stream, self._holdings.last_use, 0)
        return [*ports, self._arena]

    def run(self, build: Build, ports: Sequence[int], stream: int) -> None:
        with self._lock, self._gpu.current():
            bases = self._bases(build, ports, stream)
            if replay := self._replays.get(build):
                replay.launch(bases, stream)
            elif new := self._new_members.pop(build, None):
                any_sizes, sizes = new
                any_sizes.launch(sizes, self._buffers(build, ports, bases[-1]), build.program.scalars, stream)
            else:
                self._replay(build).launch(bases, stream)
            cu.cuEventRecord(self._holdings.last_use, stream)

    def capture(self, build: Build, ports: Sequence[int], stream: int, arena: int) -> None:
        """Into the caller's graph, which may be replayed beside our own, and so has its own arena."""
        with self._lock, self._gpu.current():
            self._captured.add(build)
            self._replay(build).capture([*ports, arena], stream)

    def time(self, build: Build, ports: Sequence[int], stream: int) -> tuple[list[float], float]:
        """An event between two steps keeps them from overlapping, so their times add up to more than the whole's."""
        with self._lock, Scratch(self._gpu, stream) as scratch:
            replay, bases = self._replay(build), self._bases(build, ports, stream)
            events = [scratch.timing_event() for _ in range(len(build.program.steps) + 1)]
            marked, laps = replay.with_events(bases, events), []
            for _ in range(_LAPS):
                marked.launch(stream)
                whole_us = replay_us(partial(replay.launch, bases, stream), stream)
                laps.append([whole_us, *(1e3 * cu.cuEventElapsedTime(*pair) for pair in pairwise(events))])
        whole, *each = map(statistics.median, zip(*laps, strict=True))
        return each, whole

    def results(self, build: Build, ports: Sequence[int], stream: int) -> Results:
        with self._lock, self._gpu.current():
            bases = self._bases(build, ports, stream)
            buffers = self._buffers(build, ports, bases[-1])
            for step in self._replay(build).enqueue(bases, stream):
                yield step, self._results_of(step, buffers, stream)
