"""Order and lifetime for GPU memory that we share with libraries that know nothing of our stream."""

import threading
import weakref
from collections import deque
from typing import Any, NamedTuple

from convsmith.runtime import driver
from convsmith.runtime.driver import cu
from convsmith.runtime.driver_calls import EVENT_DISABLE_TIMING, Event
from convsmith.runtime.gpu import Gpu

LEGACY_STREAM = 1  # the name of stream 0 in both interchange protocols
_DROPPED_LIMIT_BYTES = 256 << 20

_lock = threading.Lock()
_in_use: deque[tuple[Event, list[Any]]] = deque()
_dropped: dict[Gpu, deque[tuple[int, int]]] = {}


class ProducerStream(NamedTuple):
    """The stream that an array's `__cuda_array_interface__` names. It must wait until we are done with the array."""

    handle: int


def _record_event(stream: int) -> Event:
    event = cu.cuEventCreate(EVENT_DISABLE_TIMING)
    cu.cuEventRecord(event, stream)
    return event


def order_streams(gpu: Gpu, *, first: int, then: int) -> None:
    """Make one stream wait for what another holds now. The host does not wait."""
    if (first or LEGACY_STREAM) != (then or LEGACY_STREAM):
        with gpu.current():
            event = _record_event(first)
            cu.cuStreamWaitEvent(then, event, 0)
            cu.cuEventDestroy(event)


def hold_until_done(gpu: Gpu, stream: int, objects: list[Any]) -> None:
    """Keep the objects until a later call finds that the stream has passed this point. Producers wait for it too."""
    for producer in {each.handle for each in objects if isinstance(each, ProducerStream)}:
        order_streams(gpu, first=stream, then=producer)
    if gpu.is_capturing(stream):
        return  # a graph's arrays are the caller's to keep
    with gpu.beside_any_capture(), _lock:
        while _in_use:
            (status,) = driver.unchecked().cuEventQuery(_in_use[0][0])
            if status == driver.api().CUresult.CUDA_ERROR_NOT_READY:
                break
            if status:
                raise driver.failure(status, "an earlier launch")
            cu.cuEventDestroy(_in_use.popleft()[0])
        _in_use.append((_record_event(stream), objects))


class Allocation:
    """GPU memory that may be exported to any stream.

    An importer lets go of it without saying when its own kernels end. So dropped memory is set aside, and freed in
    batches, each after one wait for the GPU.
    """

    def __init__(self, gpu: Gpu, size_bytes: int, stream: int) -> None:
        dropped = _dropped.setdefault(gpu, deque())
        with gpu.beside_any_capture(), _lock:
            if gpu.is_capturing(stream):  # an allocation on the stream would become a node of the caller's graph
                self.address = int(cu.cuMemAlloc(max(size_bytes, 1)))
            else:
                batch = dropped.copy()
                if sum(size for _, size in batch) > _DROPPED_LIMIT_BYTES:
                    cu.cuCtxSynchronize()
                    for _ in batch:
                        cu.cuMemFree(dropped.popleft()[0])  # which takes memory from a pool too, once it is idle
                self.address = gpu.allocate(size_bytes, stream)
        weight_bytes = max(size_bytes, _DROPPED_LIMIT_BYTES // 1024)  # which also bounds the batch's length
        weakref.finalize(self, dropped.append, (self.address, weight_bytes))
