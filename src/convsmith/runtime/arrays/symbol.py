"""Stand-ins for arrays, for asking about a problem without holding its data."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from convsmith.errors import InvalidProblem
from convsmith.runtime.arrays.library import Allocator, ArrayInfo, Library, Signature
from convsmith.spec.dtype import ALL_TYPES, DType, as_dtype
from convsmith.spec.tensor import TensorSpec, dense_strides


@dataclass(frozen=True, eq=False)
class Symbol:
    """An array's shape, type and strides, with no data."""

    spec: TensorSpec

    def __repr__(self) -> str:
        return f"symbol({self.shape}, {self.dtype!r}, strides={self.strides})"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.spec.shape

    @property
    def strides(self) -> tuple[int, ...]:
        return self.spec.strides

    @property
    def dtype(self) -> str:
        return self.spec.dtype.name


def symbol(shape: Sequence[int], dtype: Any, strides: Sequence[int] | None = None) -> Symbol:
    """A stand-in for `compile`, `explain` and `tune`. Strides count elements; by default it is row-major."""
    sizes = _integers("shape", shape)
    steps = dense_strides(sizes) if strides is None else _integers("strides", strides)
    if any(size < 0 for size in sizes):
        raise InvalidProblem(f"shape is {shape!r}; no size may be negative")
    if len(steps) != len(sizes):
        raise InvalidProblem(f"strides is {strides!r}; it needs one entry for each of the {len(sizes)} axes")
    return Symbol(TensorSpec(sizes, steps, as_dtype(dtype, "the symbol", ALL_TYPES)))


def _integers(argument: str, values: Any) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, values))
    except TypeError:
        raise InvalidProblem(f"{argument} is {values!r}; it must be a sequence of integers") from None


class Symbols(Library):
    host_arrays_use_gpu = True

    def describe(self, array: Any, stream: int, held: list[Any]) -> tuple[Signature, int]:
        return (self, array.spec), 0

    def interpret(self, signature: Signature, argument: str, types: Sequence[DType]) -> ArrayInfo:
        as_dtype(signature[1].dtype, argument, types)
        return ArrayInfo(signature[1], None)

    def allocator(self, spec: TensorSpec, gpu: int | None) -> Allocator:
        return lambda stream: (Symbol(spec), 0)
