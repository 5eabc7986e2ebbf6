"""A network's program for inputs of given shapes and strides, with what the engine must know to call it."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from convsmith.engine.constants import Contents
from convsmith.program.program import Program
from convsmith.settings import Pin
from convsmith.spec.tensor import TensorSpec
from convsmith.spec.terms import Range
from convsmith.tuning.saved import Effort


class Request(NamedTuple):
    """All that a build depends on."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec | None, ...] = ()  # of the arrays that the caller gives to be filled
    values: tuple[tuple[str, bytes], ...] = ()  # of the inputs that decide shapes
    ranges: tuple[Range, ...] = ()  # for a class of sizes: those of the open sizes in the inputs' shapes


class Basis(NamedTuple):
    """What a program's kernels were chosen for, which tells whether a saved one suits the options in force."""

    sm_count: int
    effort: Effort | None  # the least with which any step was tuned
    family: str | None
    config: tuple[Pin, ...]


@dataclass(frozen=True, eq=False)
class Build:
    """The program's tensors are the network's inputs and then its outputs. Its workspace is the arena."""

    program: Program
    alive_bytes: int  # the most of the arena that is in use at once
    structure: Any  # how the outputs nest
    notes: tuple[str, ...]  # for `explain`
    basis: Basis | None  # None on the CPU

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return self.program.tensors[: len(self.program.tensors) - len(self.program.written)]

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self.program.tensors[len(self.inputs) :]


Saved = tuple[Build, Contents]  # a build, and the bytes of its constants
