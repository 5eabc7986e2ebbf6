"""Raw memory: NumPy views of host addresses, and short-lived GPU buffers. GPU calls need the context to be current."""

from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convsmith.runtime.driver import call
from convsmith.spec.tensor import TensorSpec


def view_at(address: int, spec: TensorSpec) -> NDArray[Any]:
    """Whoever owns the memory must outlive the view."""
    size = spec.dtype.size_bytes
    strides = tuple(stride * size for stride in spec.strides)
    interface = {"version": 3, "data": (address, False), "typestr": f"=u{size}", "shape": spec.shape, "strides": strides}
    return np.asarray(SimpleNamespace(__array_interface__=interface)).view(spec.dtype.numpy)


def host_empty(spec: TensorSpec) -> NDArray[Any]:
    """A new array with these strides, none of which may be negative."""
    size = spec.dtype.size_bytes
    storage = np.empty(spec.span_bytes, np.uint8)
    return np.ndarray(spec.shape, spec.dtype.numpy, storage, strides=[stride * size for stride in spec.strides])


class Scratch(ExitStack):
    """GPU buffers that last until the end of a `with` block, and copies to and from them, all on one stream."""

    def __init__(self, stream: Any) -> None:
        super().__init__()
        self.stream = stream

    def allocate(self, size_bytes: int) -> int:
        address = int(call("cuMemAllocAsync", max(size_bytes, 1), self.stream))
        self.callback(call, "cuMemFreeAsync", address, self.stream)
        return address

    def upload(self, address: int, host_address: int, size_bytes: int) -> None:
        """The host memory may be reused on return: the driver has staged it by then, as it is not pinned."""
        call("cuMemcpyHtoDAsync", address, host_address, size_bytes, self.stream)

    def download(self, host_address: int, address: int, size_bytes: int) -> None:
        """Waits for the stream, and so reports a kernel's fault."""
        call("cuMemcpyDtoHAsync", host_address, address, size_bytes, self.stream)
        call("cuStreamSynchronize", self.stream)
