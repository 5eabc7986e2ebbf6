"""The result for an input whose library convsmith does not know."""

import ctypes
from typing import Any

import numpy as np

from convsmith.errors import InvalidProblem, Unsupported
from convsmith.runtime.arrays.lifetimes import LEGACY_STREAM, Allocation, order_streams
from convsmith.runtime.gpu import gpu_at
from convsmith.runtime.memory import host_empty
from convsmith.spec.dtype import DType
from convsmith.spec.tensor import TensorSpec

DLPACK_CPU, DLPACK_CUDA = 1, 2
_NO_ORDERING, DLPACK_UNSIGNED = -1, 1
# Neither NumPy nor cuda-core exports these, so they leave as unsigned integers, and are then relabelled.
_DLPACK_CODES = {DType.bfloat16: 4, DType.float8_e4m3fn: 10}


class _DLTensor(ctypes.Structure):
    """The start of dlpack.h's DLTensor, which is also the start of a DLManagedTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
    )


class _DLManagedTensorVersioned(ctypes.Structure):
    """Only its version is at the same place in every major version of DLPack."""

    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager_ctx", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("dl_tensor", _DLTensor),
    )


def set_type_code(capsule: Any, code: int) -> None:
    name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))(capsule)
    pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = pointer_of(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name)
    if name == b"dltensor":
        _DLTensor.from_address(address).type_code = code
    elif (managed := _DLManagedTensorVersioned.from_address(address)).major == 1:
        managed.dl_tensor.type_code = code
    else:
        raise Unsupported(f"an array came in DLPack {managed.major}; bfloat16 and float8 can be passed in DLPack 1")


class Array:
    """Hand it to any library's `from_dlpack`; no copy is made. On a GPU it has `__cuda_array_interface__` too."""

    def __init__(self, spec: TensorSpec, gpu: int | None, stream: int) -> None:
        self._spec, self._gpu, self._stream = spec, gpu, stream or LEGACY_STREAM
        memory: Any = host_empty(spec) if gpu is None else Allocation(gpu_at(gpu), spec.span_bytes, stream)
        self._memory, self._address = memory, getattr(memory, "address", None) or memory.ctypes.data

    def __repr__(self) -> str:
        return f"convsmith.Array({self._spec}, on {self.device})"

    @property
    def shape(self) -> tuple[int, ...]:
        return self._spec.shape

    @property
    def strides(self) -> tuple[int, ...]:
        """In elements."""
        return self._spec.strides

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._spec.dtype.numpy

    @property
    def device(self) -> str:
        return "cpu" if self._gpu is None else f"cuda:{self._gpu}"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        if self._gpu is not None:
            raise InvalidProblem(f"this array is on {self.device}; import it with a GPU library's from_dlpack")
        return np.array(self._memory, dtype, copy=copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        return (DLPACK_CPU, 0) if self._gpu is None else (DLPACK_CUDA, self._gpu)

    def __dlpack__(self, *, stream: int | None = None, **options: Any) -> Any:
        code = _DLPACK_CODES.get(self._spec.dtype)
        dtype = np.dtype(f"u{self.dtype.itemsize}") if code else self.dtype
        if self._gpu is None:
            capsule = self._memory.view(dtype).__dlpack__(**options)
        else:
            from cuda.core import Buffer
            from cuda.core.utils import StridedMemoryView

            if stream != _NO_ORDERING:
                order_streams(gpu_at(self._gpu), first=self._stream, then=stream or 0)
            with gpu_at(self._gpu).current():
                buffer = Buffer.from_handle(self._address, self._spec.span_bytes, owner=self._memory)
                view = StridedMemoryView.from_buffer(buffer, self.shape, self.strides, dtype=dtype)
                capsule = view.__dlpack__(stream=_NO_ORDERING, **options)
        if code:
            set_type_code(capsule, code)
        return capsule

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if self._gpu is None:
            raise AttributeError("a host array has no __cuda_array_interface__")
        return {
            "version": 3,
            "shape": self.shape,
            "strides": tuple(stride * self.dtype.itemsize for stride in self.strides),
            "typestr": self.dtype.str,
            "data": (self._address if self._spec.size else 0, False),
            "stream": self._stream,
        }
