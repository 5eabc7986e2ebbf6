"""The records of engine.json. Their fields' names are those of the file, and so may never change."""

from typing import Any, NamedTuple

from convsmith.engine.arguments import Arguments
from convsmith.engine.build import Basis
from convsmith.graph.model import Port, Weight
from convsmith.graph.operation import Operation
from convsmith.program.address import Address
from convsmith.program.program import Label
from convsmith.spec.dtype import DType
from convsmith.spec.tensor import TensorSpec
from convsmith.spec.terms import Range

FORMAT = 2  # format 1 is the same without programs, and is read by the same code
KIND, INDEX, TABLE = "convsmith engine", "engine.json", "programs"


class ArrayEntry(NamedTuple):
    shape: tuple[int, ...]
    dtype: DType


class ModelEntry(NamedTuple):
    inputs: list[Port]
    outputs: list[Port]
    operations: list[Operation]
    constants: dict[str, int]  # each is an index among the file's
    orders: dict[str, tuple[int, ...]]
    structure: Any
    weights: dict[str, Weight] | None = None  # format 1 has none


class LaunchEntry(NamedTuple):
    """What reports show of a launch, beside what the program table holds."""

    family: str
    config: dict[str, int | str]
    multiply_adds: int
    precision: str


class StepEntry(NamedTuple):
    label: Label
    tensors: tuple[TensorSpec, ...]
    addresses: tuple[Address, ...]
    written: tuple[int, ...]
    workspace: Address
    workspace_bytes: int
    launches: list[LaunchEntry]


class ProgramEntry(NamedTuple):
    position: int  # in the program table
    digests: list[str]  # of its constants
    steps: list[StepEntry]
    alive_bytes: int
    structure: Any
    notes: tuple[str, ...]
    basis: Basis


class BuildEntry(NamedTuple):
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec | None, ...]
    values: dict[str, str]  # in hexadecimal
    program: ProgramEntry | None = None  # format 1 has none, and neither has an engine that was built for the CPU
    ranges: tuple[Range, ...] = ()  # for a class of sizes; any number above may then be open, as `stored` writes it


class Index(NamedTuple):
    kind: str
    format: int
    release: str
    types: dict[str, Any]
    inputs: list[Port]
    constants: list[ArrayEntry]
    models: list[ModelEntry]
    builds: list[BuildEntry]
    kit: dict[str, Any] | None  # a KernelBundle, with a list of its cubins' keys
    ranges: tuple[Range, ...] = ()
    arguments: Arguments | None = None
