"""What a user's program does on the stand-in: it has streams and arrays, and captures graphs."""

import sys
from collections import defaultdict
from contextlib import contextmanager, nullcontext
from types import ModuleType, SimpleNamespace

import numpy as np

from convsmith.execute.copies import fetched
from convsmith.runtime import arrays, driver
from convsmith.runtime.driver import cu
from convsmith.runtime.gpu import gpu_at
from convsmith.spec.dtype import DType
from convsmith.spec.tensor import TensorSpec
from tests.stand_in.driver import MODES


def new_stream():
    with gpu_at(0).current():
        return int(cu.cuStreamCreate(1))


def synchronise():
    with gpu_at(0).current():
        cu.cuCtxSynchronize()


class DeviceArray:
    """An array of a library that convsmith knows only by `__cuda_array_interface__`. Its work goes to one stream."""

    def __init__(self, values, stream=None):
        """Without a stream, the values are there when this returns."""
        with gpu_at(0).beside_any_capture():
            self.address, self.stream = int(cu.cuMemAlloc(values.nbytes)), stream
            self.fill(values)
            if stream is None:
                cu.cuStreamSynchronize(0)
        self.__cuda_array_interface__ = {
            **values.__array_interface__,
            "data": (self.address, False),
            "stream": stream,
        }

    def fill(self, values):
        with gpu_at(0).current():
            cu.cuMemcpyHtoDAsync(self.address, values.ctypes.data, values.nbytes, self.stream or 0)


def values_of(array, stream=None):
    """A host copy, made on the stream that the array names unless another is given."""
    interface = array.__cuda_array_interface__
    dtype = DType[np.dtype(interface["typestr"]).name]
    spec = TensorSpec.dense(interface["shape"], dtype)
    if strides := interface.get("strides"):
        spec = TensorSpec(spec.shape, tuple(stride // dtype.size_bytes for stride in strides), dtype)
    return fetched(interface["data"][0], spec, gpu_at(0), stream or interface.get("stream") or 0)


@contextmanager
def captured(stream):
    """In the global mode, as PyTorch captures. The result replays the graph once the block has ended."""
    graph = SimpleNamespace()
    with gpu_at(0).current():
        cu.cuStreamBeginCapture(stream, MODES.CU_STREAM_CAPTURE_MODE_GLOBAL)
    try:
        yield graph
    finally:
        with gpu_at(0).current():
            status, *handle = driver.api().cuStreamEndCapture(stream)
    assert not status, status

    def replay():
        with gpu_at(0).current():
            cu.cuGraphLaunch(cu.cuGraphInstantiate(*handle, 0), stream)

    graph.replay = replay


@contextmanager
def cupy_on(stand_in, stream, monkeypatch):
    """As much of CuPy as convsmith uses, with this current stream.

    Its pool takes a dropped block back at once, even during a capture, and may give it to the next array.
    """
    idle = defaultdict(list)

    class Block:
        device_id = 0

        def __init__(self, size_bytes):
            size_bytes = max(size_bytes, 1)
            with gpu_at(0).beside_any_capture():
                self.ptr = idle[size_bytes].pop() if idle[size_bytes] else int(cu.cuMemAlloc(size_bytes))
            self._allocation = stand_in.allocation_at(self.ptr)
            self._allocation.freed = False

        def __del__(self):
            self._allocation.freed = True
            idle[self._allocation.size_bytes].append(self.ptr)

    class Array:
        def __init__(self, shape, dtype, data, strides):
            self.shape, self.dtype, self.data, self.strides = shape, dtype, data, strides
            self.__cuda_array_interface__ = {"shape": shape, "strides": strides, "typestr": dtype.str}
            self.__cuda_array_interface__ |= {"data": (data.ptr, False), "stream": stream}

    def asarray(values):
        array = Array(values.shape, values.dtype, Block(values.nbytes), values.strides)
        with gpu_at(0).current():
            cu.cuMemcpyHtoDAsync(array.data.ptr, values.ctypes.data, values.nbytes, stream)
        return array

    cupy, adapter = ModuleType("cupy"), f"{arrays.__name__}.cupy_arrays"
    cupy.ndarray, cupy.asarray = Array, asarray
    cupy.cuda = SimpleNamespace(
        alloc=Block, Device=nullcontext, get_current_stream=lambda _: SimpleNamespace(ptr=stream)
    )
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.delitem(sys.modules, adapter, raising=False)
    arrays._adapter.cache_clear()
    try:
        yield cupy
    finally:
        sys.modules.pop(adapter, None)
        arrays._adapter.cache_clear()
