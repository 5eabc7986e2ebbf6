"""What every problem offers, so that it can be planned, tuned, saved and explained without knowing its kind."""

from collections.abc import Sequence
from typing import Any, Protocol, Self, TypeVar

from convsmith.spec.tensor import TensorSpec


class Problem(Protocol):
    """A frozen, hashable description of one operation on tensors, without their data."""

    @property
    def kind(self) -> str:
        """The key under which its kernel families and its NumPy implementation are registered."""

    @property
    def tensors(self) -> tuple[TensorSpec, ...]:
        """Every tensor that it reads or writes. A kernel names them by their index here."""

    @property
    def written(self) -> tuple[int, ...]:
        """The indices of its results among the tensors."""

    @property
    def cold(self) -> tuple[int, ...]:
        """The indices of the tensors that will not be in L2 when it runs. The tuner keeps them out of L2 too."""

    @property
    def traffic_bytes(self) -> int:
        """The bytes that must be read or written, however the kernel is tiled."""

    @property
    def has_work(self) -> bool:
        """False if it reduces over nothing, so that there is nothing to time."""

    @property
    def takes_pins(self) -> bool:
        """Whether the `family` and `config` options apply. In a network they choose among convolution kernels only."""

    def subject(self) -> dict[str, Any]:
        """What identifies it in a saved tuning result, beside its kind and tensors.

        Saved results are found by a digest of this, so an entry must never be renamed, and a new entry may appear only
        when it differs from its default.
        """

    def with_tensors(self, tensors: Sequence[TensorSpec]) -> Self:
        """The same operation on other tensors."""


ProblemT = TypeVar("ProblemT", bound=Problem)


def compacted(problem: ProblemT) -> ProblemT:
    """The same problem on copies of its tensors that have no gaps."""
    return problem.with_tensors([tensor.compacted() for tensor in problem.tensors])
