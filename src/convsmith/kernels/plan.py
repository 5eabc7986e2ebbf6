"""What a device runs, as plain data. A device binds it and knows no family."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from convsmith.kernels.parameters import ParameterBlock
from convsmith.spec.tensor import TensorSpec


@dataclass(frozen=True)
class KernelSpec:
    """One launch. `name` is also the kernel's symbol, and `source` needs no header."""

    name: str
    family: str
    config: Mapping[str, int | str | bool]
    source: str = field(repr=False)
    parameters: ParameterBlock = field(repr=False)
    grid: tuple[int, int, int]
    threads: int
    shared_bytes: int = 0
    cluster: tuple[int, int, int] = (1, 1, 1)
    multiply_adds: int = 0  # those of partly empty tiles included
    precision: str = "full"  # the permission that it makes use of
    dependent: bool = False  # may start before the launch ahead of it ends, and waits for that one itself
    early_reads: tuple[int, ...] = ()  # the buffers that it may read before it waits, since no launch writes them
    # (buffer, the one that holds it instead, bytes past its address)
    redirections: tuple[tuple[int, int, int], ...] = ()

    @property
    def can_turn(self) -> bool:
        return "backwards" in self.parameters.offsets

    def turned(self) -> "KernelSpec":
        """The same launch, from its last tile to its first."""
        return replace(self, parameters=self.parameters.with_integer("backwards", 1))

    def redirected(self, moves: Mapping[int, tuple[int, int]]) -> "KernelSpec":
        """As a part of a larger plan, in which each of these buffers lies so many bytes into another."""
        held = {buffer: (buffer, 0) for buffer in moves} | {b: (holder, past) for b, holder, past in self.redirections}
        onward = {buffer: (*moves.get(holder, (holder, 0)), past) for buffer, (holder, past) in held.items()}
        return replace(self, redirections=tuple((b, to, more + past) for b, (to, more, past) in onward.items()))

    def place_of(self, buffer: int, past: int = 0) -> tuple[int, int]:
        """The plan's buffer that holds one that this launch's parameters name, and the bytes past its address."""
        return next(((holder, more + past) for own, holder, more in self.redirections if own == buffer), (buffer, past))


@dataclass(frozen=True)
class Plan:
    """Launches in stream order. Their buffers are numbered: the `tensors`, then the workspace."""

    launches: tuple[KernelSpec, ...]
    tensors: tuple[TensorSpec, ...]
    written: int  # the one tensor that the plan may write
    workspace_bytes: int = 0
