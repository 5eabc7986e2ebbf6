"""CuPy arrays."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import cupy

from convsmith.runtime.arrays.library import Allocator, ArrayInfo, Library, Signature, spec_from_byte_strides
from convsmith.spec.dtype import DType
from convsmith.spec.tensor import TensorSpec


class _StreamHandle:
    def __init__(self, handle: int) -> None:
        self.handle = handle

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


def borrowed_stream(handle: int) -> Any:
    if hasattr(cupy.cuda.Stream, "from_external"):  # CuPy 14 deprecates the class below
        return cupy.cuda.Stream.from_external(_StreamHandle(handle))
    return cupy.cuda.ExternalStream(handle)


class CuPy(Library):
    def describe(self, array: Any, stream: int, held: list[Any]) -> tuple[Signature, int]:
        memory = array.data
        return (self, array.shape, array.strides, array.dtype, memory.ptr & 15, memory.device_id), memory.ptr

    def interpret(self, signature: Signature, argument: str, types: Sequence[DType]) -> ArrayInfo:
        _, shape, strides, dtype, low_bits, gpu = signature
        return ArrayInfo(spec_from_byte_strides(shape, strides, dtype, low_bits, argument, types), gpu)

    def allocator(self, spec: TensorSpec, gpu: int | None) -> Allocator:
        strides = tuple(stride * spec.dtype.size_bytes for stride in spec.strides)
        size_bytes, dtype = spec.span_bytes, spec.dtype.numpy

        def allocate(stream: int | None) -> tuple[Any, int]:
            with cupy.cuda.Device(gpu), nullcontext() if stream is None else borrowed_stream(stream):
                memory = cupy.cuda.alloc(size_bytes)
                return cupy.ndarray(spec.shape, dtype, memory, strides), memory.ptr

        return allocate

    def current_stream(self, array: Any) -> int:
        return int(cupy.cuda.get_current_stream(array.data.device_id).ptr)
