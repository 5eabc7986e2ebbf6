"""Runs candidates on scratch copies of a problem's arrays: first for their values, then against the clock.

A timing replays a CUDA graph over enough sets of operands to overflow L2, so that it reflects a call in a stream of
other work rather than a warm cache or the host's speed. A network's layer changes only its weights, as its other
operands have just been written.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from convsmith.kernels.arithmetic import round_up
from convsmith.kernels.gather import gather_plan
from convsmith.runtime.driver import cu
from convsmith.runtime.gpu import Gpu
from convsmith.runtime.graphs import Graph
from convsmith.runtime.launch import BoundKernel
from convsmith.runtime.memory import Scratch
from convsmith.spec.filter import FilterProblem
from convsmith.spec.problem import OUTPUT, WEIGHT, ConvProblem, WgradProblem
from convsmith.spec.target import Target
from convsmith.spec.tensor import WIDEST_ACCESS_BYTES, TensorSpec
from convsmith.spec.transposed import has_border
from convsmith.tuning.filter_truth import FilterTruth
from convsmith.tuning.gradient_truth import BorderTruth, WgradTruth
from convsmith.tuning.truth import Truth

MAX_OPERAND_SETS = 256
_MIN_REPLAY_US, _MAX_LAUNCHES = 300, 12


def operand_sets(l2_bytes: int, bytes_per_set: int) -> int:
    """Enough to overflow L2 twice."""
    return max(2, min(MAX_OPERAND_SETS, math.ceil(2 * l2_bytes / bytes_per_set)))


def truth_of(problem: ConvProblem, numbers: Sequence[float]) -> Truth:
    if isinstance(problem, FilterProblem):
        return FilterTruth(problem, numbers)
    kind = WgradTruth if isinstance(problem, WgradProblem) else BorderTruth if has_border(problem) else Truth
    return kind(problem, numbers)


class Testbed:
    """Lives within its Scratch."""

    def __init__(
        self,
        gpu: Gpu,
        target: Target,
        scratch: Scratch,
        problem: ConvProblem,
        numbers: Sequence[float],
        workspace_bytes: int,
    ) -> None:
        self._scratch, self._stream, self._problem, self._numbers = scratch, scratch.stream, problem, numbers
        self._gpu, self._truth = gpu, truth_of(problem, numbers)
        free_bytes, _ = cu.cuMemGetInfo()
        affordable = free_bytes // 2 // sum(tensor.span_bytes for tensor in problem.tensors)
        count = max(min(operand_sets(target.l2_bytes, problem.traffic_bytes), affordable), 1)
        counts = [count if index == WEIGHT or not problem.fixed_weight else 1 for index in range(len(problem.tensors))]
        filled = map(self._filled, problem.tensors, self._truth.patterns, counts)
        columns = [addresses * (count // len(addresses)) for addresses in filled]
        workspace = scratch.allocate(workspace_bytes)
        self._sets = [[*addresses, workspace] for addresses in zip(*columns, strict=True)]

        offsets = self._truth.offsets
        self._samples = np.empty(len(offsets), problem.output.dtype.numpy)
        self._gather = gpu.load(gather_plan(problem.output, len(offsets)), target)
        self._gathered = [
            self._sets[0][OUTPUT],
            scratch.allocate(offsets.nbytes),
            scratch.allocate(self._samples.nbytes),
        ]
        scratch.upload(self._gathered[1], offsets.ctypes.data, offsets.nbytes)
        self._events = scratch.timing_event(), scratch.timing_event()

    def _filled(self, tensor: TensorSpec, pattern: Any, count: int) -> list[int]:
        """The addresses of `count` such tensors, aligned no better than the caller's."""
        pitch = round_up(tensor.span_bytes, 512)
        below = -tensor.reach[0] * tensor.dtype.size_bytes
        lowest = self._scratch.allocate(pitch * count + WIDEST_ACCESS_BYTES)
        lowest += (tensor.alignment_bytes - lowest - below) % WIDEST_ACCESS_BYTES
        done = min(pattern.nbytes, pitch * count)
        self._scratch.upload(lowest, pattern.ctypes.data, done)
        while more := min(done, pitch * count - done):
            cu.cuMemcpyDtoDAsync(lowest + done, lowest, more, self._stream)
            done += more
        return [lowest + below + index * pitch for index in range(count)]

    def mismatch(self, kernels: Sequence[BoundKernel]) -> str | None:
        """Run once over a result full of NaN, and compare samples with the truth."""
        output = self._problem.output
        lowest = self._sets[0][OUTPUT] + output.reach[0] * output.dtype.size_bytes
        cu.cuMemsetD8Async(lowest, 0xFF, output.span_bytes, self._stream)
        for kernel in kernels:
            kernel.launch(self._sets[0], self._numbers, self._stream)
        self._gather(self._gathered, (), self._stream)
        self._scratch.download(self._samples.ctypes.data, self._gathered[2], self._samples.nbytes)
        return self._truth.mismatch(self._samples)

    def timer(self, kernels: Sequence[BoundKernel], estimate_us: float) -> Callable[[], float]:
        """Each call of the result times one replay, and returns microseconds per launch."""
        launches = round_up(min(math.ceil(_MIN_REPLAY_US / estimate_us) + 2, _MAX_LAUNCHES), len(self._sets))
        graph = Graph(self._gpu)
        for index in range(launches):
            for kernel in kernels:
                graph.add_kernel(kernel, self._sets[index % len(self._sets)], self._numbers)

        def time_us() -> float:
            for event in self._events:  # the first replay keeps the GPU busy while the timed one is submitted
                graph.launch(self._stream)
                cu.cuEventRecord(event, self._stream)
            cu.cuEventSynchronize(self._events[1])
            return cu.cuEventElapsedTime(*self._events) * 1e3 / launches

        return time_us
