"""The timing methods, for convsmith and its peers alike: device time in a CUDA graph, and wall time."""

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch

from convsmith.runtime.timing import replay_us

# The same call on each of several operand sets.
Calls = Sequence[Callable[[], object]]
_MIN_LAUNCHES, _LAPS = 12, 7
_GAP_LAUNCHES = 100
_WARM_UPS = 3


class _Replay:
    def __init__(self, calls: Calls) -> None:
        rounds = math.ceil(_MIN_LAUNCHES / len(calls))
        self._calls, self._launches, self._graph = calls, rounds * len(calls), torch.cuda.CUDAGraph()
        self._results: list[object] = [None] * len(calls)  # held, so that each call writes memory of its own
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for call in calls:
                call()
            stream.synchronize()
            self._graph.capture_begin()
            for index in range(self._launches):
                self._results[index % len(calls)] = calls[index % len(calls)]()
            self._graph.capture_end()

    def time_us(self) -> float:
        return replay_us(self._graph.replay, torch.cuda.current_stream().cuda_stream) / self._launches


def race(contenders: Mapping[str, Calls]) -> dict[str, float]:
    """The median microseconds of each, with its calls back to back.

    The contenders take turns, since a GPU slows as it heats; the first round is dropped.
    """
    replays = {name: _Replay(calls) for name, calls in contenders.items()}
    laps = [{name: replay.time_us() for name, replay in replays.items()} for _ in range(_LAPS + 1)][1:]
    return {name: statistics.median(lap[name] for lap in laps) for name in replays}


def race_apart(contenders: Mapping[str, Calls]) -> dict[str, float]:
    """As `race`, with a tiny kernel of PyTorch's after each call, whose own time is taken off.

    Back to back, our kernels use programmatic dependent launch (PDL) to start and prefetch during the call before,
    and the peers' do not. Between other libraries' kernels, as here, ours cannot either.
    """
    separator = partial(torch.zeros(1, device="cuda").add_, 1)

    def separated(call: Callable[[], object]) -> object:
        return call(), separator()

    gap_us = race({"gap": [separator] * _GAP_LAUNCHES})["gap"]
    times = race({name: [partial(separated, call) for call in calls] for name, calls in contenders.items()})
    return {name: each - gap_us for name, each in times.items()}


def captured(call: Callable[[], object]) -> torch.cuda.CUDAGraph:
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(_WARM_UPS):
            call()
    with torch.cuda.graph(graph, stream=stream):
        call()
    return graph


def race_wall(contenders: Mapping[str, Callable[[], object]], laps: int = 101, calls: int = 2) -> dict[str, float]:
    """The median wall time of a call, until the GPU is done. They take turns, and the first round is dropped."""

    def lap(call: Callable[[], object]) -> float:
        torch.cuda.synchronize()
        started = time.perf_counter()
        for _ in range(calls):
            call()
        torch.cuda.synchronize()
        return (time.perf_counter() - started) * 1e6 / calls

    rounds = [{name: lap(call) for name, call in contenders.items()} for _ in range(laps + 1)][1:]
    return {name: statistics.median(each[name] for each in rounds) for name in contenders}
