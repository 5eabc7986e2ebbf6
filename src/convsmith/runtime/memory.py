"""Raw memory: NumPy views of host addresses, and GPU buffers that last for a block or for an owner."""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext, suppress
from types import SimpleNamespace
from typing import Any, ParamSpec, Self

import numpy as np
from numpy.typing import NDArray

from convsmith.errors import DeviceError
from convsmith.runtime.driver import cu
from convsmith.runtime.driver_calls import EVENT_DISABLE_TIMING, STREAM_NON_BLOCKING, Event
from convsmith.runtime.gpu import Gpu
from convsmith.spec.tensor import TensorSpec

P = ParamSpec("P")


def view_at(address: int, spec: TensorSpec) -> NDArray[Any]:
    """Whoever owns the memory must outlive the view."""
    if not address:  # as an empty tensor has. NumPy 2.0 would take the interface for a scalar
        return np.empty(spec.shape, spec.dtype.numpy)
    size = spec.dtype.size_bytes
    strides = tuple(stride * size for stride in spec.strides)
    interface = {
        "version": 3,
        "data": (address, False),
        "typestr": f"=u{size}",
        "shape": spec.shape,
        "strides": strides,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface)).view(spec.dtype.numpy)


def host_empty(spec: TensorSpec) -> NDArray[Any]:
    """A new array with these strides, none of which may be negative."""
    size = spec.dtype.size_bytes
    storage = np.empty(spec.span_bytes, np.uint8)
    return np.ndarray(spec.shape, spec.dtype.numpy, storage, strides=[stride * size for stride in spec.strides])


class Scratch(ExitStack):
    """GPU buffers and events that last until the end of a `with` block, and copies, all on one stream.

    The GPU's context is current inside the block. Given no stream, it makes one of its own.
    """

    def __init__(self, gpu: Gpu, stream: int | None = None) -> None:
        super().__init__()
        self._gpu, self._needs_stream, self.stream = gpu, stream is None, stream or 0

    def __enter__(self) -> Self:
        with ExitStack() as entering:
            entering.enter_context(self._gpu.beside_any_capture())
            if self._needs_stream:
                self.stream = int(cu.cuStreamCreate(STREAM_NON_BLOCKING))
            self.push(entering.pop_all())
        if self._needs_stream:
            self._finally(cu.cuStreamDestroy, self.stream)
            self._finally(cu.cuStreamSynchronize, self.stream)  # which returns the freed memory to the driver
        return self

    def _finally(self, function: Callable[P, None], *arguments: P.args, **keywords: P.kwargs) -> None:
        """After a fault every driver call fails, and only the first failure is worth reporting."""

        def clean_up(error_type: object, *_: object) -> None:
            with suppress(DeviceError) if error_type else nullcontext():
                function(*arguments, **keywords)

        self.push(clean_up)

    def allocate(self, size_bytes: int) -> int:
        self._finally(self._gpu.free, address := self._gpu.allocate(size_bytes, self.stream), self.stream)
        return address

    def timing_event(self) -> Event:
        self._finally(cu.cuEventDestroy, event := cu.cuEventCreate(0))
        return event

    def upload(self, address: int, host_address: int, size_bytes: int) -> None:
        """Pageable host memory may be reused on return; pinned memory only after a download."""
        cu.cuMemcpyHtoDAsync(address, host_address, size_bytes, self.stream)

    def download(self, host_address: int, address: int, size_bytes: int) -> None:
        """Waits for the stream, and so reports a kernel's fault."""
        cu.cuMemcpyDtoHAsync(host_address, address, size_bytes, self.stream)
        cu.cuStreamSynchronize(self.stream)


class Holdings:
    """GPU memory that lasts as long as this object, and a stream that allocates, fills and frees it.

    `last_use` must be recorded after all work that touches the memory. Every call needs the context to be current.
    """

    def __init__(self, gpu: Gpu) -> None:
        stream, last_use = int(cu.cuStreamCreate(STREAM_NON_BLOCKING)), cu.cuEventCreate(EVENT_DISABLE_TIMING)
        addresses: set[int] = set()
        self._gpu, self._stream, self._addresses, self.last_use = gpu, stream, addresses, last_use

        def release() -> None:
            cu.cuStreamWaitEvent(stream, last_use, 0)
            for address in addresses:
                gpu.free(address, stream)
            cu.cuEventDestroy(last_use)
            cu.cuStreamDestroy(stream)

        gpu.when_collected(self, release)

    def allocate(self, size_bytes: int, content: int | None = None) -> int:
        """`content` is a host address to copy from. The memory is ready for any stream once `settle` has returned."""
        self._addresses.add(address := self._gpu.allocate(size_bytes, self._stream))
        if content is not None:
            cu.cuMemcpyHtoDAsync(address, content, size_bytes, self._stream)
        return address

    def fill(self, address: int, size_bytes: int, content: int) -> None:
        """Overwrites memory after its last use."""
        cu.cuStreamWaitEvent(self._stream, self.last_use, 0)
        cu.cuMemcpyHtoDAsync(address, content, size_bytes, self._stream)

    def free(self, address: int) -> None:
        cu.cuStreamWaitEvent(self._stream, self.last_use, 0)
        self._addresses.remove(address)
        self._gpu.free(address, self._stream)

    def settle(self) -> None:
        cu.cuStreamSynchronize(self._stream)
