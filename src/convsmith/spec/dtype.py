"""The element types."""

import builtins
from collections.abc import Iterable, Sequence
from enum import Enum
from functools import cached_property
from typing import Any

import numpy as np

from convsmith.errors import InvalidProblem, Unsupported


class DType(Enum):
    """An element type, named as in NumPy."""

    float16 = ("f16", 2, 2.0**-11)
    bfloat16 = ("bf16", 2, 2.0**-8)
    float32 = ("f32", 4, 2.0**-24)
    float64 = ("f64", 8, 2.0**-53)
    int8 = ("i8", 1, 0.0)
    uint8 = ("u8", 1, 0.0)
    int16 = ("i16", 2, 0.0)
    uint16 = ("u16", 2, 0.0)
    int32 = ("i32", 4, 0.0)
    uint32 = ("u32", 4, 0.0)
    int64 = ("i64", 8, 0.0)
    uint64 = ("u64", 8, 0.0)
    bool = ("bool", 1, 0.0)

    def __init__(self, cuda_name: str, size_bytes: int, unit_roundoff: float) -> None:
        self.cuda_name = cuda_name
        self.size_bytes = size_bytes
        self.unit_roundoff = unit_roundoff

    def __str__(self) -> str:
        return self.name

    __repr__ = __str__

    @property
    def is_integer(self) -> builtins.bool:
        return not self.unit_roundoff

    @property
    def sum_type(self) -> "DType":
        """The type in which products of this type are added and the epilogue runs."""
        return self if self is DType.float64 else DType.float32

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        if self is DType.bfloat16:
            import ml_dtypes  # slow to import, so only on demand

            bfloat16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
            return bfloat16
        return np.dtype(self.name)


FLOATS = tuple(dtype for dtype in DType if not dtype.is_integer)
ALL_TYPES = tuple(DType)
IMAGE_TYPES = tuple(dtype for dtype in DType if dtype not in (DType.uint64, DType.bool))
_QUANTISED = ("int8", "uint8", "int32", "float8_e4m3fn")


def dtype_name(dtype: Any) -> str:
    """The NumPy name of a type given as a name, or as any array library's type object."""
    if isinstance(dtype, str | DType) or type(dtype).__module__ == "torch":
        return str(dtype).removeprefix("torch.")
    try:
        return str(np.dtype(dtype))
    except TypeError:
        return repr(dtype)


def as_dtype(dtype: Any, argument: str, among: Sequence[DType] = FLOATS) -> DType:
    name = dtype_name(dtype)
    if DType.__members__.get(name) in among:
        return DType[name]
    error = Unsupported if name in _QUANTISED else InvalidProblem
    raise error(f"{argument} has type {name}; convert it to one of {', '.join(map(str, among))}")


def working_type(dtypes: Iterable[DType]) -> DType:
    """The one type in which a kernel computes with arrays of all these."""
    given = set(dtypes)
    if given.isdisjoint(FLOATS) and given != {DType.bool}:
        return DType.uint64 if DType.uint64 in given else DType.int64
    return DType.float64 if DType.float64 in given else DType.float32
