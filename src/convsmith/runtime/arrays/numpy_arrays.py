"""NumPy arrays."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from convsmith.runtime.arrays.library import Allocator, ArrayInfo, Library, Signature, spec_from_byte_strides
from convsmith.runtime.memory import host_empty
from convsmith.spec.dtype import DType
from convsmith.spec.tensor import TensorSpec


class _Swapped(NamedTuple):
    """An array of the other byte order, as a FITS image has, and the native copy that a call works on."""

    original: Any
    copy: Any


def _copy_of(array: Any, held: list[Any]) -> Any:
    return next((each.copy for each in held if isinstance(each, _Swapped) and each.original is array), None)


class NumPy(Library):
    host_arrays_use_gpu = True

    def describe(self, array: Any, stream: int, held: list[Any]) -> tuple[Signature, int]:
        writable = array.flags.writeable
        if not array.dtype.isnative:
            if (copy := _copy_of(array, held)) is None:
                held.append(_Swapped(array, copy := array.astype(array.dtype.newbyteorder("="))))
            array = copy
        address = array.ctypes.data
        return (self, array.shape, array.strides, array.dtype, address & 15, writable), address

    def note_write(self, array: Any, held: list[Any]) -> None:
        if not array.dtype.isnative:
            array[...] = _copy_of(array, held)

    def interpret(self, signature: Signature, argument: str, types: Sequence[DType]) -> ArrayInfo:
        _, shape, strides, dtype, low_bits, writable = signature
        return ArrayInfo(spec_from_byte_strides(shape, strides, dtype, low_bits, argument, types), None, writable)

    def allocator(self, spec: TensorSpec, gpu: int | None) -> Allocator:
        def allocate(stream: int | None) -> tuple[Any, int]:
            array = host_empty(spec)
            return array, array.ctypes.data

        return allocate
