"""Raw memory: NumPy views of host addresses, and short-lived GPU buffers. GPU calls need the context to be current."""

from contextlib import ExitStack, nullcontext, suppress
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convsmith.errors import DeviceError
from convsmith.runtime.driver import api, call
from convsmith.spec.tensor import TensorSpec


def view_at(address: int, spec: TensorSpec) -> NDArray[Any]:
    """Whoever owns the memory must outlive the view."""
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
    """GPU buffers that last until the end of a `with` block, and copies to and from them, all on one stream."""

    def __init__(self, stream: int) -> None:
        super().__init__()
        self.stream = stream

    @classmethod
    def on_new_stream(cls) -> "Scratch":
        scratch = cls(int(call("cuStreamCreate", api().CUstream_flags.CU_STREAM_NON_BLOCKING)))
        scratch.finally_call("cuStreamDestroy", scratch.stream)
        scratch.finally_call("cuStreamSynchronize", scratch.stream)  # which returns the freed memory to the driver
        return scratch

    def finally_call(self, function: str, *arguments: Any) -> None:
        """After a fault every driver call fails, and only the first failure is worth reporting."""

        def clean_up(error_type: object, *_: object) -> None:
            with suppress(DeviceError) if error_type else nullcontext():
                call(function, *arguments)

        self.push(clean_up)

    def allocate(self, size_bytes: int) -> int:
        address = int(call("cuMemAllocAsync", max(size_bytes, 1), self.stream))
        self.finally_call("cuMemFreeAsync", address, self.stream)
        return address

    def upload(self, address: int, host_address: int, size_bytes: int) -> None:
        """Pageable host memory may be reused on return; pinned memory only after a download."""
        call("cuMemcpyHtoDAsync", address, host_address, size_bytes, self.stream)

    def download(self, host_address: int, address: int, size_bytes: int) -> None:
        """Waits for the stream, and so reports a kernel's fault."""
        call("cuMemcpyDtoHAsync", host_address, address, size_bytes, self.stream)
        call("cuStreamSynchronize", self.stream)
