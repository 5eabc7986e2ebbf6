"""Order and lifetime for GPU memory that we share with libraries that know nothing of our stream."""

import threading
import weakref
from collections import deque
from typing import Any

from convsmith.runtime import driver
from convsmith.runtime.driver import call
from convsmith.runtime.gpu import Gpu

LEGACY_STREAM = 1  # the name of stream 0 in both interchange protocols
_DROPPED_LIMIT_BYTES = 256 << 20

_lock = threading.Lock()
_in_use: deque[tuple[Any, list[Any]]] = deque()
_dropped: dict[Gpu, deque[tuple[int, int]]] = {}


def _record_event(stream: int) -> Any:
    event = call("cuEventCreate", driver.api().CUevent_flags.CU_EVENT_DISABLE_TIMING)
    call("cuEventRecord", event, stream)
    return event


def order_streams(gpu: Gpu, *, first: int, then: int) -> None:
    """Make one stream wait for what another holds now. The host does not wait."""
    if (first or LEGACY_STREAM) != (then or LEGACY_STREAM):
        with gpu.current():
            event = _record_event(first)
            call("cuStreamWaitEvent", then, event, 0)
            call("cuEventDestroy", event)


def hold_until_done(gpu: Gpu, stream: int, objects: list[Any]) -> None:
    """Keep the objects until a later call finds that the stream has passed this point."""
    if gpu.is_capturing(stream):
        return  # a graph's arrays are the caller's to keep
    with gpu.current(), _lock:
        while _in_use:
            (status,) = driver.api().cuEventQuery(_in_use[0][0])
            if status == driver.api().CUresult.CUDA_ERROR_NOT_READY:
                break
            if status:
                raise driver.failure(status, "an earlier launch")
            call("cuEventDestroy", _in_use.popleft()[0])
        _in_use.append((_record_event(stream), objects))


class Allocation:
    """GPU memory that may be exported to any stream.

    An importer lets go of it without saying when its own kernels end. So dropped memory is set aside, and freed in
    batches, each after one wait for the GPU.
    """

    def __init__(self, gpu: Gpu, size_bytes: int, stream: int) -> None:
        dropped = _dropped.setdefault(gpu, deque())
        with gpu.current(), _lock:
            batch = dropped.copy()
            if sum(size for _, size in batch) > _DROPPED_LIMIT_BYTES and not gpu.is_capturing(stream):
                call("cuCtxSynchronize")
                for _ in batch:
                    call("cuMemFreeAsync", dropped.popleft()[0], stream)
            self.address = int(call("cuMemAllocAsync", max(size_bytes, 1), stream))
        weight_bytes = max(size_bytes, _DROPPED_LIMIT_BYTES // 1024)  # which also bounds the batch's length
        weakref.finalize(self, dropped.append, (self.address, weight_bytes))
