"""CUDA graphs, and GPU memory that lasts as long as its owner. Every call needs the GPU's context to be current."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from convsmith.errors import DeviceError
from convsmith.runtime.driver import api, call
from convsmith.runtime.gpu import Gpu


@contextmanager
def beside_any_capture() -> Iterator[None]:
    """Lets this thread allocate, wait and free while a stream that it does not touch is being captured."""
    before = call("cuThreadExchangeStreamCaptureMode", api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
    try:
        yield
    finally:
        call("cuThreadExchangeStreamCaptureMode", before)


def _at_the_end_of(owner: object, gpu: Gpu, calls: list[tuple[Any, ...]]) -> None:
    """Make these driver calls when the owner is collected, which may be on any thread and during a capture."""

    def clean_up() -> None:
        with suppress(DeviceError), gpu.current(), beside_any_capture():
            for each in calls:
                call(*each)

    weakref.finalize(owner, clean_up).atexit = False


class Graph:
    """What `enqueue` launches on the stream, ready to replay."""

    def __init__(self, gpu: Gpu, stream: int, enqueue: Callable[[], object]) -> None:
        endings: list[tuple[Any, ...]] = []
        _at_the_end_of(self, gpu, endings)
        call("cuStreamBeginCapture", stream, api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
        try:
            enqueue()
        except BaseException:
            api().cuStreamEndCapture(stream)  # its own failure would hide the first
            raise
        endings.append(("cuGraphDestroy", graph := call("cuStreamEndCapture", stream)))
        self.replay = call("cuGraphInstantiate", graph, 0)
        endings.append(("cuGraphExecDestroy", self.replay))


def last_node(stream: int) -> Any:
    """Of the graph that the stream is being captured into."""
    return api().CUgraphNode(int(call("cuStreamGetCaptureInfo", stream)[3][0]))


class Holdings:
    """A stream of one's own, and memory. `last_use` must be recorded after all work that touches that memory."""

    def __init__(self, gpu: Gpu) -> None:
        self.stream = int(call("cuStreamCreate", api().CUstream_flags.CU_STREAM_NON_BLOCKING))
        self.last_use = call("cuEventCreate", api().CUevent_flags.CU_EVENT_DISABLE_TIMING)
        self._endings: list[tuple[Any, ...]] = [
            ("cuStreamWaitEvent", self.stream, self.last_use, 0),
            ("cuEventDestroy", self.last_use),
            ("cuStreamDestroy", self.stream),
        ]
        _at_the_end_of(self, gpu, self._endings)

    def allocate(self, size_bytes: int) -> int:
        """Ready for any stream once `settle` has returned."""
        address = int(call("cuMemAllocAsync", max(size_bytes, 1), self.stream))
        self._endings.insert(1, ("cuMemFreeAsync", address, self.stream))
        return address

    def free(self, address: int) -> None:
        call(*self._endings[0])
        self._endings.remove(ending := ("cuMemFreeAsync", address, self.stream))
        call(*ending)

    def settle(self) -> None:
        call("cuStreamSynchronize", self.stream)
