"""NumPy arrays."""

from collections.abc import Sequence
from typing import Any

from convsmith.runtime.arrays.library import Allocator, ArrayInfo, Library, Signature, spec_from_byte_strides
from convsmith.runtime.memory import host_empty
from convsmith.spec.dtype import DType
from convsmith.spec.tensor import TensorSpec


class NumPy(Library):
    host_arrays_use_gpu = True

    def describe(self, array: Any, stream: int, held: list[Any]) -> tuple[Signature, int]:
        address = array.ctypes.data
        return (self, array.shape, array.strides, array.dtype, address & 15, array.flags.writeable), address

    def interpret(self, signature: Signature, argument: str, types: Sequence[DType]) -> ArrayInfo:
        _, shape, strides, dtype, low_bits, writable = signature
        return ArrayInfo(spec_from_byte_strides(shape, strides, dtype, low_bits, argument, types), None, writable)

    def allocator(self, spec: TensorSpec, gpu: int | None) -> Allocator:
        def allocate(stream: int | None) -> tuple[Any, int]:
            array = host_empty(spec)
            return array, array.ctypes.data

        return allocate
