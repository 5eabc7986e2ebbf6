"""An image filter: a convolution in which every plane has the same weights, with SciPy's borders and integers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

from convsmith.spec.conv import FpropProblem
from convsmith.spec.dtype import DType
from convsmith.spec.tensor import TensorSpec

HEIGHT, WIDTH = 0, 1
MAX_SEPARABLE_TAPS = 65  # beyond, the halo that one pass computes twice costs more than a second pass
# A call's scalars. The weights that are not in an array follow, a row at a time, and a column before a row.
FILL, NUDGE, FIRST_WEIGHT = range(3)


@dataclass(frozen=True)
class FilterProblem(FpropProblem):
    """Each channel is a group. A weight tensor with no elements stands for weights that come as scalars.

    A result of an integer type is the accumulator times (1 + the nudge), truncated and wrapped.
    """

    borders: tuple[str, ...] = ()  # for each axis, a padding mode or "symmetric", where "zeros" is the fill value
    accumulator: DType = DType.float32
    skips_zeros: bool = False  # a weight of zero is no part of the window, and passes on no NaN
    # For a separable filter, of which `weight` is the column:
    row_weight: TensorSpec | None = None
    first_axis: int = HEIGHT
    truncates_between: bool = False

    __hash__ = FpropProblem.__hash__

    @classmethod
    def of(cls, problem: FpropProblem) -> "FilterProblem":
        """A convolution of one channel to a group, in these terms."""
        if isinstance(problem, FilterProblem):
            return problem
        shared = {field.name: getattr(problem, field.name) for field in fields(FpropProblem)}
        return cls(**shared, borders=(problem.padding_mode,) * len(problem.axes), accumulator=problem.accumulator_type)

    def __str__(self) -> str:
        taps = (" + " if self.row_weight else "x").join(str(axis.taps) for axis in self.axes)
        return f"{'x'.join(map(str, self.input.shape))} {self.input.dtype} under {taps} taps"

    @property
    def kind(self) -> str:
        return "filter"

    def subject(self) -> dict[str, Any]:
        own = ("borders", "skips_zeros", "first_axis", "truncates_between")
        return super().subject() | {"sums": self.accumulator.name, **{name: getattr(self, name) for name in own}}

    def with_tensors(self, tensors: Sequence[TensorSpec]) -> Self:
        if self.row_weight is None:
            return super().with_tensors(tensors)
        return replace(super().with_tensors(tensors[:-1]), row_weight=tensors[-1])

    @property
    def accumulator_type(self) -> DType:
        return self.accumulator

    @property
    def saturates(self) -> bool:
        return False

    @property
    def tensors(self) -> tuple[TensorSpec, ...]:
        return (*super().tensors, *self.weights[1:])

    @property
    def weights(self) -> tuple[TensorSpec, ...]:
        return (self.weight, self.row_weight) if self.row_weight else (self.weight,)

    @property
    def weight_scalars(self) -> list[range]:
        """For each of the weights, which of the call's scalars they are."""
        ranges, first = [], FIRST_WEIGHT
        for weight in self.weights:
            ranges.append(range(first, first := first + (0 if weight.size else math.prod(weight.shape[2:]))))
        return ranges
