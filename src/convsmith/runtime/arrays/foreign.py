"""Arrays that we reach through DLPack or `__cuda_array_interface__`: JAX's, and those of any other library."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from convsmith.errors import DeviceError, InvalidProblem
from convsmith.runtime.arrays.array import DLPACK_CPU, DLPACK_UNSIGNED, Array, set_type_code
from convsmith.runtime.arrays.library import (
    Allocator,
    ArrayInfo,
    Library,
    Signature,
    TracedByJax,
    spec_from_byte_strides,
)
from convsmith.runtime.arrays.lifetimes import LEGACY_STREAM, ProducerStream, order_streams
from convsmith.runtime.gpu import current_ordinal, gpu_at, ordinal_holding
from convsmith.runtime.nvrtc import INSTALL_HINT
from convsmith.spec.dtype import DType, dtype_name
from convsmith.spec.tensor import TensorSpec, dense_strides


class _AsBytes:
    """cuda-core does not take float8 through DLPack."""

    def __init__(self, array: Any) -> None:
        self._array, self.__dlpack_device__ = array, array.__dlpack_device__

    def __dlpack__(self, **options: Any) -> Any:
        set_type_code(capsule := self._array.__dlpack__(**options), DLPACK_UNSIGNED)
        return capsule


class Foreign(Library):
    def describe(self, array: Any, stream: int, held: list[Any]) -> tuple[Signature, int]:
        try:
            if not hasattr(array, "__dlpack_device__"):
                view, (address, *layout) = array, _by_cuda_array_interface(array.__cuda_array_interface__, stream, held)
            elif (device := array.__dlpack_device__())[0] == DLPACK_CPU:
                view = self._host_view(array)
                address, layout = view.ctypes.data, [view.shape, view.strides, view.dtype, None, view.flags.writeable]
            else:
                is_float8 = dtype_name(getattr(array, "dtype", "")) == DType.float8_e4m3fn.name
                view = _gpu_view(_AsBytes(array) if is_float8 else array, device[1], stream)
                dtype = DType.float8_e4m3fn.numpy if is_float8 else view.dtype
                strides = tuple(s * view.dtype.itemsize for s in view.strides or dense_strides(view.shape))
                address, layout = view.ptr, [view.shape, strides, dtype, view.device_id, not view.readonly]
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise InvalidProblem(f"a {type(array).__name__} could not be shared: {error}") from error
        held += (array, view)
        return (self, *layout, address & 15), address

    def _host_view(self, array: Any) -> Any:
        return np.from_dlpack(array)

    def interpret(self, signature: Signature, argument: str, types: Sequence[DType]) -> ArrayInfo:
        _, shape, strides, dtype, gpu, writable, low_bits = signature
        return ArrayInfo(spec_from_byte_strides(shape, strides, dtype, low_bits, argument, types), gpu, writable)

    def allocator(self, spec: TensorSpec, gpu: int | None) -> Allocator:
        def allocate(stream: int | None) -> tuple[Any, int]:
            array = Array(spec, gpu, stream or 0)
            return array, array._address

        return allocate


def _by_cuda_array_interface(interface: dict[str, Any], stream: int, held: list[Any]) -> tuple[Any, ...]:
    """The address, shape, byte strides, type, GPU and writability. cuda-core refuses the common version 2."""
    if interface.get("mask") is not None:
        raise BufferError("it has a mask, which would be ignored")
    (address, read_only), shape, dtype = interface["data"], tuple(interface["shape"]), np.dtype(interface["typestr"])
    strides = tuple(interface.get("strides") or (stride * dtype.itemsize for stride in dense_strides(shape)))
    gpu = ordinal_holding(address) if address else current_ordinal()
    if producer := interface.get("stream"):
        order_streams(gpu_at(gpu), first=producer, then=stream)
        held.append(ProducerStream(producer))
    return address, shape, strides, dtype, gpu, not read_only


def _gpu_view(array: Any, gpu: int, stream: int) -> Any:
    """Also makes `stream` wait for the work that the array's library has queued."""
    try:
        from cuda.core.utils import StridedMemoryView
    except ImportError as error:
        raise DeviceError(f"reading a {type(array).__name__} on a GPU needs cuda-core; {INSTALL_HINT}") from error
    with gpu_at(gpu).current():
        return StridedMemoryView.from_dlpack(array, stream or LEGACY_STREAM)


class Jax(Foreign):
    def describe(self, array: Any, stream: int, held: list[Any]) -> tuple[Signature, int]:
        import jax

        if isinstance(array, jax.core.Tracer):
            raise TracedByJax("a JAX array is being traced, and only the convolutions work inside jit, grad and vmap")
        return super().describe(array, stream, held)

    def _host_view(self, array: Any) -> Any:
        return np.asarray(array)  # unlike DLPack, this carries bfloat16 and float8

    def interpret(self, signature: Signature, argument: str, types: Sequence[DType]) -> ArrayInfo:
        info = super().interpret(signature, argument, types)
        return ArrayInfo(info.spec, info.gpu, writable=False)

    def present(self, result: Any) -> Any:
        import jax

        if result.device == "cpu":
            return jax.device_put(np.asarray(result), jax.devices("cpu")[0])
        return jax.dlpack.from_dlpack(result)
