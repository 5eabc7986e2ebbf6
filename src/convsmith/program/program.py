"""A Program is everything that one call runs, whether that is a convolution, an image filter or a whole network."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from convsmith.program.address import Address
from convsmith.program.launch import KernelSpec
from convsmith.spec.problem import Problem
from convsmith.spec.tensor import TensorSpec

# A loaded program. It takes the addresses of the program's buffers, the call's scalars, and a stream's handle.
Launcher = Callable[[Sequence[int], Sequence[float], int], None]


class Constant(NamedTuple):
    """Bytes that every call reads, such as a packed weight. Whoever runs the program finds them by their digest."""

    digest: str
    size_bytes: int


class Label(NamedTuple):
    """What reports say of a network's step."""

    # "conv", "wgrad", "attention", "pointwise", "reduce", "resample", "concat", "bridge", "casts", or an ordered kind
    kind: str = ""
    values: tuple[str, ...] = ()  # the name of each of its results
    nodes: tuple[str, ...] = ()  # of the model
    bridges: tuple[str, ...] = ()  # the changes of type or layout that it makes, in words
    precision: str = "full"  # the math mode that it may use
    slice: tuple[int, int] = (0, 1)  # which slice of the batch it takes, and of how many


@dataclass(frozen=True)
class Step:
    """One problem, with the places of its tensors. Planning for a GPU gives it launches; the CPU needs none."""

    problem: Problem | None  # None in a program from an engine file
    tensors: tuple[TensorSpec, ...]
    addresses: tuple[Address, ...]
    written: tuple[int, ...]  # among its own tensors
    workspace: Address  # where its launches may keep what they pass to each other
    scalar_indices: Sequence[int] | None = None  # which of the call's scalars it takes; None for all of them
    label: Label = field(default_factory=Label)
    launches: tuple[KernelSpec, ...] = ()  # they point straight at the program's buffers
    workspace_bytes: int = 0

    @classmethod
    def of(
        cls, problem: Problem, addresses: Iterable[Address], workspace: Address, scalars: Sequence[int] | None = None
    ) -> "Step":
        return cls(problem, problem.tensors, tuple(addresses), problem.written, workspace, scalars)

    def scalars_among(self, scalars: Sequence[float]) -> Sequence[float]:
        return scalars if self.scalar_indices is None else [scalars[index] for index in self.scalar_indices]

    def run_by(self, alone: "Program") -> "Step":
        """This step, with the launches of a program for its problem alone."""
        moves = dict(enumerate((*self.addresses, self.workspace)))
        launches = tuple(launch.relocated(moves, self.scalar_indices) for launch in alone.launches)
        return replace(self, launches=launches, workspace_bytes=alone.workspace_bytes)


@dataclass(frozen=True)
class Program:
    """Steps in stream order. Its buffers are numbered: the caller's `tensors`, the workspace, then the `constants`."""

    tensors: tuple[TensorSpec, ...]
    written: tuple[int, ...]  # the tensors that it may write
    steps: Sequence[Step]
    workspace_bytes: int = 0  # for a network, this is the arena that holds the activations
    constants: tuple[Constant, ...] = ()
    scalars: tuple[float, ...] = ()  # a network's, which are the same at every call

    @classmethod
    def of(cls, problem: Problem, launches: Iterable[KernelSpec] = (), workspace_bytes: int = 0) -> "Program":
        """A program of one problem, whose tensors are the caller's."""
        tensors = problem.tensors
        *addresses, workspace = map(Address, range(len(tensors) + 1))
        step = replace(
            Step.of(problem, addresses, workspace), launches=tuple(launches), workspace_bytes=workspace_bytes
        )
        return cls(tensors, problem.written, (step,), workspace_bytes)

    @property
    def workspace_buffer(self) -> int:
        return len(self.tensors)

    @property
    def launches(self) -> list[KernelSpec]:
        return [launch for step in self.steps for launch in step.launches]
