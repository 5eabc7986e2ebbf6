"""Runs candidates on scratch copies of a problem's arrays: first for their values, then against the clock.

A timing replays a CUDA graph over enough sets of operands to overflow L2, so that it reflects a call in a stream of
other work rather than a warm cache or the host's speed. A network's layer changes only its weights, as its other
operands have just been written. An operator's call may follow our own kernel or another library's, so the first half of
its calls overlap each other, and the rest are apart. The two kinds must not alternate: that would favour small blocks,
which let a pair of calls start together, though they are slower both back to back and apart.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from convsmith.kernels.support.sample_outputs import gather
from convsmith.runtime.driver import cu
from convsmith.runtime.gpu import Gpu
from convsmith.runtime.graphs import Graph
from convsmith.runtime.launch import BoundKernel
from convsmith.runtime.memory import Scratch
from convsmith.runtime.timing import replay_us
from convsmith.spec.problem import Problem
from convsmith.spec.sizes import round_up
from convsmith.spec.target import Target
from convsmith.spec.tensor import WIDEST_ACCESS_BYTES, TensorSpec
from convsmith.tuning.reference import references_for

MAX_OPERAND_SETS = 256
_MIN_REPLAY_US, _MAX_LAUNCHES = 300, 12


def operand_sets(l2_bytes: int, bytes_per_set: int) -> int:
    """Enough to overflow L2 twice."""
    return max(2, min(MAX_OPERAND_SETS, math.ceil(2 * l2_bytes / bytes_per_set)))


def filled(scratch: Scratch, tensor: TensorSpec, pattern: NDArray[Any], count: int = 1) -> list[int]:
    """The addresses of `count` such tensors, which repeat the pattern and are aligned no better than the caller's."""
    pitch = round_up(tensor.span_bytes, 512)
    below = -tensor.reach[0] * tensor.dtype.size_bytes
    lowest = scratch.allocate(pitch * count + WIDEST_ACCESS_BYTES)
    lowest += (tensor.alignment_bytes - lowest - below) % WIDEST_ACCESS_BYTES
    done = min(pattern.nbytes, pitch * count)
    scratch.upload(lowest, pattern.ctypes.data, done)
    while more := min(done, pitch * count - done):
        cu.cuMemcpyDtoDAsync(lowest + done, lowest, more, scratch.stream)
        done += more
    return [lowest + below + index * pitch for index in range(count)]


class Sample(NamedTuple):
    """What is known of a problem's data. The rest of its tensors are filled with random values."""

    scalars: Sequence[float]
    contents: Mapping[int, NDArray[Any]] = {}  # by tensor, such as a pool's tables, whose values steer the loads


class Testbed:
    """Lives within its Scratch."""

    def __init__(
        self, gpu: Gpu, target: Target, scratch: Scratch, problem: Problem, sample: Sample, workspace_bytes: int
    ) -> None:
        self._gpu, self._scratch, self._stream, self._scalars = gpu, scratch, scratch.stream, sample.scalars
        self._tensors, self.references = problem.tensors, references_for(problem, sample.scalars)
        self._is_operator = len(problem.cold) == len(problem.tensors)
        free_bytes, _ = cu.cuMemGetInfo()
        affordable = free_bytes // 2 // sum(tensor.span_bytes for tensor in problem.tensors)
        count = max(min(operand_sets(target.l2_bytes, problem.traffic_bytes), affordable), 1) if problem.cold else 1
        columns = []
        for index, pattern in enumerate(self.references[problem.written[0]].patterns):
            copies = count if index in problem.cold else 1
            addresses = filled(scratch, problem.tensors[index], sample.contents.get(index, pattern), copies)
            columns.append(addresses * (count // copies))
        workspace = scratch.allocate(workspace_bytes)
        self._sets = [[*addresses, workspace] for addresses in zip(*columns, strict=True)]
        self._samplers = {index: self._sampler(target, index, each.offsets) for index, each in self.references.items()}

    def _sampler(self, target: Target, index: int, offsets: NDArray[Any]) -> Callable[[], NDArray[Any]]:
        """A function that fetches these elements of a result."""
        tensor, scratch = self._tensors[index], self._scratch
        (kernel,) = self._gpu.bind([gather(tensor, len(offsets))], target)
        samples = np.empty(len(offsets), tensor.dtype.numpy)
        buffers = [self._sets[0][index], scratch.allocate(offsets.nbytes), scratch.allocate(samples.nbytes)]
        scratch.upload(buffers[1], offsets.ctypes.data, offsets.nbytes)

        def fetch() -> NDArray[Any]:
            kernel.launch(buffers, (), self._stream)
            scratch.download(samples.ctypes.data, buffers[2], samples.nbytes)
            return samples

        return fetch

    def mismatch(self, kernels: Sequence[BoundKernel]) -> str | None:
        """Runs once over results full of NaN, and compares samples of them with the references."""
        for index in self.references:
            result = self._tensors[index]
            lowest = self._sets[0][index] + result.reach[0] * result.dtype.size_bytes
            cu.cuMemsetD8Async(lowest, 0xFF, result.span_bytes, self._stream)
        for kernel in kernels:
            kernel.launch(self._sets[0], self._scalars, self._stream)
        findings = [reference.mismatch(self._samplers[index]()) for index, reference in self.references.items()]
        return next(filter(None, findings), None)

    def timer(self, kernels: Sequence[BoundKernel], estimate_us: float) -> Callable[[], float]:
        """Each call of the result times one replay, and returns microseconds per launch."""
        launches = round_up(min(math.ceil(_MIN_REPLAY_US / estimate_us) + 2, _MAX_LAUNCHES), len(self._sets))
        graph = Graph(self._gpu)
        for index in range(launches):
            if self._is_operator and 2 * index >= launches:
                graph.end_overlap()
            for kernel in kernels:
                graph.add_kernel(kernel, self._sets[index % len(self._sets)], self._scalars)
        return lambda: replay_us(partial(graph.launch, self._stream), self._stream) / launches
