"""What convsmith needs from an array library."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from convsmith.errors import InvalidProblem
from convsmith.program.program import Launcher
from convsmith.spec.dtype import DType, as_dtype
from convsmith.spec.tensor import TensorSpec, alignment_of

# All that a plan may depend on about an array, in its library's own terms: cheap to make, and hashable.
Signature = tuple[Any, ...]
# Makes an array, on the given stream or else the library's current one; returns it and its address.
Allocator = Callable[[int | None], tuple[Any, int]]
# A whole call with no epilogue, from the addresses of its operands and its stream. It returns a new result.
Shortcut = Callable[[list[int], int], Any]


class TracedByJax(InvalidProblem):
    """An array is a tracer, which has no memory."""


@dataclass(frozen=True)
class ArrayInfo:
    spec: TensorSpec
    gpu: int | None  # None in host memory
    writable: bool = True

    @property
    def place(self) -> str:
        return "the host" if self.gpu is None else f"cuda:{self.gpu}"


class Library(ABC):
    host_arrays_use_gpu = False  # under device="auto"
    reserves_for_graphs = False  # what it allocates during a capture, it gives to nothing else while the graph lives

    @abstractmethod
    def describe(self, array: Any, stream: int, held: list[Any]) -> tuple[Signature, int]:
        """The signature and the address, ready for use on `stream`. What must outlive the launch joins `held`."""

    @abstractmethod
    def interpret(self, signature: Signature, argument: str, types: Sequence[DType]) -> ArrayInfo:
        """Refuses an array that is not of one of the `types`."""

    @abstractmethod
    def allocator(self, spec: TensorSpec, gpu: int | None) -> Allocator: ...

    def current_stream(self, array: Any) -> int:
        return 0

    def at_a_glance(self, first: Any, second: Any, bias: Any) -> tuple[Signature, list[int], int] | None:
        """One signature for all three, their addresses and the stream, if the library has a quick way to those.

        There are no addresses if the call needs a gradient.
        """
        return None

    def shortcut(self, run: Launcher, result: TensorSpec, workspace: TensorSpec, gpu: int | None) -> Shortcut | None:
        """For a library that has `at_a_glance`."""
        return None

    def tracks(self, arrays: list[Any]) -> bool:
        """Whether the library must see a call on these: to differentiate it, or to trace it."""
        return False

    def autocast(self, arrays: list[Any], stream: int | None) -> list[Any]:
        """The operands as the library's own convolution would take them here, converted on the given stream."""
        return arrays

    def note_write(self, array: Any, held: list[Any]) -> None:  # noqa: B027
        """Tell the library that an array of the caller's has changed. `held` is as `describe` left it."""

    def present(self, result: Any) -> Any:
        """What the allocator made, as the caller should see it once it is filled."""
        return result


def spec_from_byte_strides(
    shape: tuple[int, ...],
    strides_bytes: tuple[int, ...],
    dtype: Any,
    low_address_bits: int,
    argument: str,
    types: Sequence[DType],
) -> TensorSpec:
    element = as_dtype(dtype, argument, types)
    size = element.size_bytes
    if low_address_bits % size or any(stride % size for stride, n in zip(strides_bytes, shape, strict=True) if n > 1):
        raise InvalidProblem(
            f"{argument}'s elements are not aligned to their size of {size} bytes "
            f"(byte strides {strides_bytes}); pass a copy"
        )
    return TensorSpec(shape, tuple(s // size for s in strides_bytes), element, alignment_of(low_address_bits))
