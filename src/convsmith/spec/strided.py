"""The problems of a network other than convolution. Their arrays have any rank, strides and type."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from convsmith.spec.dtype import DType
from convsmith.spec.epilogue import Epilogue
from convsmith.spec.tensor import TensorSpec

# Their arrays are numbered in this order.
RESULT, FIRST_SOURCE = range(2)


@dataclass(frozen=True)
class ProgramProblem:
    """A program at each point of a space. Its totals run along `axes`, on which the result has full length or one."""

    result: TensorSpec
    operands: tuple[TensorSpec, ...]  # broadcast to the space
    program: Epilogue
    sum_type: DType
    axes: tuple[int, ...] = ()

    @property
    def tensors(self) -> tuple[TensorSpec, ...]:
        return (self.result, *self.operands)

    @property
    def space(self) -> tuple[int, ...]:
        return self.tensors[-1].shape


class Window(NamedTuple):
    taps: int
    dilation: int


class Table(NamedTuple):
    """Which inputs each output along an axis reads: outputs x taps. An index outside the input is skipped.

    With a window, each output has one index and one weight: its first tap's. The further taps follow from those.
    """

    axis: int
    indices: TensorSpec
    weights: TensorSpec | None = None
    window: Window | None = None

    @property
    def arrays(self) -> tuple[TensorSpec, ...]:
        return (self.indices, self.weights) if self.weights else (self.indices,)

    @property
    def taps(self) -> int:
        return self.window.taps if self.window else self.indices.shape[1]


@dataclass(frozen=True)
class ResampleProblem:
    """Pooling, resizing, padding and gathering: each output combines a few inputs along one or two axes.

    "sum" weighs them, "maximum" takes the greatest, and "copy" has one tap. The call's one number is where each starts,
    and so what an output gets that reads nothing.
    """

    result: TensorSpec
    input: TensorSpec
    tables: tuple[Table, ...]
    combine: str
    sum_type: DType
    fixed_tables: bool = False  # no launch writes them

    @property
    def tensors(self) -> tuple[TensorSpec, ...]:
        return (self.result, self.input, *(array for table in self.tables for array in table.arrays))


def neutral(function: str, dtype: DType) -> Any:
    """The value that "add", "multiply", "maximum" or "minimum" ignores."""
    if function in ("add", "multiply"):
        return int(function == "multiply")
    low, high = (np.iinfo(dtype.numpy).min, np.iinfo(dtype.numpy).max) if dtype.is_integer else (-np.inf, np.inf)
    return low if function == "maximum" else high
