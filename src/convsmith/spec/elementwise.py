"""The problems of a network other than convolution. Their tensors have any rank, strides and type."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from convsmith.spec.dtype import DType
from convsmith.spec.expression import Expression
from convsmith.spec.sizes import typical
from convsmith.spec.tensor import TensorSpec

# The tensors of a resampling problem are numbered in this order, with its tables last.
RESULT, FIRST_SOURCE = range(2)


class InNetwork:
    """The previous launch has just written its operands. A network drops the steps that have nothing to compute."""

    cold: tuple[int, ...] = ()
    has_work = True
    takes_pins = False

    @property
    @abstractmethod
    def tensors(self) -> tuple[TensorSpec, ...]: ...

    @property
    def traffic_bytes(self) -> int:
        return sum(tensor.distinct_bytes for tensor in self.tensors)


@dataclass(frozen=True)
class ElementwiseProblem(InNetwork):
    """An expression at each point of a space, with one tensor for each of its results.

    Any reductions in it run along `axes`. The results all have one shape, in which each of those axes has its full
    length or one. The axes of length one are the outermost in the main operand.
    """

    results: tuple[TensorSpec, ...]
    operands: tuple[TensorSpec, ...]  # broadcast to the space
    expression: Expression
    compute_type: DType
    axes: tuple[int, ...] = ()

    def __str__(self) -> str:
        along = f" along axes {self.axes}" if self.axes else ""
        return f"{self.kind} over {'x'.join(map(str, self.space))}{along} into {self.results[0].dtype}"

    @property
    def kind(self) -> str:
        return "reduce" if self.axes else "pointwise"

    @property
    def tensors(self) -> tuple[TensorSpec, ...]:
        return (*self.results, *self.operands)

    @property
    def written(self) -> tuple[int, ...]:
        return tuple(range(len(self.results)))

    @property
    def space(self) -> tuple[int, ...]:
        return self.tensors[-1].shape

    @property
    def main(self) -> int:
        """The index, among the tensors, of the largest operand. Threads follow its order in memory."""
        return max(
            range(len(self.results), len(self.tensors)), key=lambda index: typical(self.tensors[index].distinct_bytes)
        )

    def subject(self) -> dict[str, Any]:
        expression = {"expression": self.expression.as_lists(), "results": self.expression.results}
        return {**expression, "compute_type": self.compute_type.name, "axes": self.axes}

    def with_tensors(self, tensors: Sequence[TensorSpec]) -> Self:
        count = len(self.results)
        return replace(self, results=tuple(tensors[:count]), operands=tuple(tensors[count:]))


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
class ResampleProblem(InNetwork):
    """Pooling, resizing, padding and gathering: each output combines a few inputs along one or two axes.

    "sum" weighs them, "maximum" takes the greatest, and "copy" has one tap. The call's one scalar is where each starts,
    and so what an output gets that reads nothing.

    Two more serve a max pool's gradient. "argmax" gives the row-major number of the first tap that holds the maximum.
    "route" adds up the inputs whose element of `choices` equals the sum of their tap's weights.
    """

    result: TensorSpec
    input: TensorSpec
    tables: tuple[Table, ...]
    combine: str
    compute_type: DType
    fixed_tables: bool = False  # no launch writes them
    choices: TensorSpec | None = None  # in the input's shape

    kind = "resample"
    written = (RESULT,)

    def __str__(self) -> str:
        sides = ("x".join(map(str, tensor.shape)) for tensor in (self.input, self.result))
        return f"resample {' to '.join(sides)} {self.result.dtype}"

    @property
    def tensors(self) -> tuple[TensorSpec, ...]:
        arrays = (array for table in self.tables for array in table.arrays)
        return (self.result, self.input, *arrays, *([self.choices] if self.choices else []))

    def subject(self) -> dict[str, Any]:
        tables = [(table.axis, table.window) for table in self.tables]
        return {
            "tables": tables,
            "combine": self.combine,
            "compute_type": self.compute_type.name,
            "fixed": self.fixed_tables,
        }

    def with_tensors(self, tensors: Sequence[TensorSpec]) -> Self:
        result, input, *rest = tensors
        arrays = iter(rest)
        tables = tuple(t._replace(indices=next(arrays), weights=t.weights and next(arrays)) for t in self.tables)
        return replace(self, result=result, input=input, tables=tables, choices=next(arrays, None))


def identity(function: str, dtype: DType) -> Any:
    """The value that "add", "multiply", "maximum" or "minimum" ignores."""
    if function in ("add", "multiply"):
        return int(function == "multiply")
    low, high = (np.iinfo(dtype.numpy).min, np.iinfo(dtype.numpy).max) if dtype.is_integer else (-np.inf, np.inf)
    return low if function == "maximum" else high
