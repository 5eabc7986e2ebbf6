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
    float8_e4m3fn = ("e4m3", 1, 2.0**-4)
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
    def compute_type(self) -> "DType":
        """The float type in which to compute with values of this type."""
        return self if self is DType.float64 else DType.float32

    @cached_property
    def limits(self) -> tuple[int, int]:
        """The least and the greatest finite value of an integer type, or of float8."""
        if self is DType.float8_e4m3fn:
            return -448, 448
        return int(np.iinfo(self.numpy).min), int(np.iinfo(self.numpy).max)

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        if self in (DType.bfloat16, DType.float8_e4m3fn):
            import ml_dtypes  # slow to import, so only on demand

            extended: np.dtype[Any] = np.dtype(getattr(ml_dtypes, self.name))
            return extended
        return np.dtype(self.name)


FLOATS = (DType.float16, DType.bfloat16, DType.float32, DType.float64)
EIGHT_BIT = (DType.int8, DType.uint8, DType.float8_e4m3fn)
FACTOR_TYPES = FLOATS + EIGHT_BIT  # what a convolution multiplies
CONV_TYPES = (*FACTOR_TYPES, DType.int32)  # what it may read in its epilogue, and write
ALL_TYPES = tuple(DType)
IMAGE_TYPES = tuple(dtype for dtype in DType if dtype not in (DType.uint64, DType.bool, DType.float8_e4m3fn))
# The math modes, each with the one type that it applies to.
PRECISIONS = {"full": None, "tf32": DType.float32, "tf32x3": DType.float32, "half": DType.float16}


def dtype_name(dtype: Any) -> str:
    """The NumPy name of a type given as a name, or as any array library's type object."""
    if isinstance(dtype, str | DType) or type(dtype).__module__ == "torch":
        return str(dtype).removeprefix("torch.")
    try:
        return str(np.dtype(dtype).newbyteorder("="))
    except TypeError:
        return repr(dtype)


def as_dtype(dtype: Any, argument: str, among: Sequence[DType] = FLOATS) -> DType:
    name = dtype_name(dtype)
    if DType.__members__.get(name) in among:
        return DType[name]
    error = Unsupported if DType.__members__.get(name) in CONV_TYPES[len(FLOATS) :] else InvalidProblem
    raise error(f"{argument} has type {name}; convert it to one of {', '.join(map(str, among))}")


def working_type(dtypes: Iterable[DType]) -> DType:
    """The one type in which a kernel computes with arrays of all these."""
    given = set(dtypes)
    if all(dtype.is_integer for dtype in given) and given != {DType.bool}:
        return DType.uint64 if DType.uint64 in given else DType.int64
    return DType.float64 if DType.float64 in given else DType.float32


def checked_precision(precision: Any, dtypes: Iterable[DType] = ALL_TYPES) -> str:
    """It must suit one of these types."""
    given = list(dict.fromkeys(dtypes))
    fitting = [name for name, dtype in PRECISIONS.items() if dtype is None or dtype in given]
    if precision not in fitting:
        subject = "it" if len(given) == len(ALL_TYPES) else f"for {' and '.join(map(str, given))} it"
        raise InvalidProblem(f"precision is {precision!r}; {subject} must be one of {', '.join(map(repr, fitting))}")
    return str(precision)
