"""Several problems that run one after another, and pass their results through temporaries."""

from dataclasses import dataclass

from convsmith.spec.problem import ConvProblem
from convsmith.spec.tensor import TensorSpec


@dataclass(frozen=True)
class Stage:
    problem: ConvProblem
    places: tuple[tuple[int, int], ...]  # for each of its tensors: (the pipeline's buffer, bytes past its address)
    numbers: tuple[int, ...]  # for each of its numbers: which of the pipeline's it is


@dataclass(frozen=True)
class Pipeline:
    """Its buffers are numbered: the `tensors`, then the workspace, which begins with the temporaries."""

    tensors: tuple[TensorSpec, ...]
    written: int
    stages: tuple[Stage, ...]
    temporary_bytes: int
