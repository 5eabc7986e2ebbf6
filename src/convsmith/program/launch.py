"""One launch of one kernel."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from convsmith.program.address import Moves
from convsmith.program.parameters import ParameterBlock

# Graphs can hold a programmatic dependent launch (PDL) from CUDA 12.3 on, and any launch may be captured into one.
FIRST_DRIVER_FOR_PDL = 12030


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
    precision: str = "full"  # the math mode that it makes use of
    dependent: bool = False  # it uses PDL: it may start before the previous launch ends, and waits for that one itself
    early_reads: tuple[int, ...] = ()  # the problem's tensors that it may read before it waits, as nothing writes them

    @property
    def can_reverse(self) -> bool:
        return self.parameters.offset_of("reverse_tiles") is not None

    def reversed(self) -> "KernelSpec":
        """The same launch, taking its tiles from the last to the first."""
        return replace(self, parameters=self.parameters.with_integer("reverse_tiles", 1))

    def relocated(self, moves: Moves, scalar_indices: Sequence[int] | None = None) -> "KernelSpec":
        """The same launch within a larger program, which has its buffers at these addresses and its scalars here."""
        return replace(self, parameters=self.parameters.relocated(moves, scalar_indices))
