"""Reductions along axes."""

from collections.abc import Callable, Sequence
from typing import Any

from convsmith.errors import InvalidProblem
from convsmith.graph.operator_table import listed, operator
from convsmith.graph.operators.arithmetic import either, equal, magnitude
from convsmith.graph.tensor import Tensor, apply
from convsmith.spec.dtype import DType, working_type
from convsmith.spec.elementwise import identity
from convsmith.spec.sizes import largest

Reduction = Callable[[Tensor, Sequence[int]], Tensor]


def _without(y: Tensor, axes: Sequence[int], keepdims: int) -> Tensor:
    return y if keepdims else y.reshape(*(size for axis, size in enumerate(y.shape) if axis not in axes))


def _register(name: str, reduction: Reduction) -> None:
    @operator(name, static=("axes",))
    def reduce(x: Tensor, axes: Any = None, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
        along = x.axes([] if axes is None else listed(axes)) or (() if noop_with_empty_axes else range(x.rank))
        return _without(reduction(x, along).cast(x.dtype), along, keepdims)


def _extreme(kind: str) -> Reduction:
    def reduction(x: Tensor, axes: Sequence[int]) -> Tensor:
        total = x.reduce(kind, axes)
        if x.value.size:
            return total
        empty = kind == "minimum" if x.dtype is DType.bool else identity(kind, x.dtype)
        return x.builder.constant(empty, x.dtype).expand(*total.shape)

    return reduction


def _sum_of_squares(x: Tensor, axes: Sequence[int]) -> Tensor:
    wide = x.upcast()
    return (wide * wide).reduce("sum", axes)


def _length(x: Tensor, axes: Sequence[int]) -> Tensor:
    return apply("sqrt", _sum_of_squares(x.cast(DType.float64) if x.dtype.is_integer else x, axes))


_register("ReduceSum", lambda x, axes: x.reduce("sum", axes))
_register("ReduceProd", lambda x, axes: x.reduce("product", axes))
_register("ReduceMean", Tensor.mean)
_register("ReduceMax", _extreme("maximum"))
_register("ReduceMin", _extreme("minimum"))
_register("ReduceL1", lambda x, axes: magnitude(x.upcast()).reduce("sum", axes))
_register("ReduceL2", _length)
_register("ReduceSumSquare", _sum_of_squares)


def _register_position(name: str, kind: str) -> None:
    @operator(name)
    def position(x: Tensor, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
        """The first or last place that holds the extreme. A NaN is more extreme than any number."""
        if not (length := x.shape[axis := x.axis(axis)]):
            raise InvalidProblem(f"axis {axis} of shape {x.shape} is empty")
        counts_in = DType.int64 if largest(length) > 2**24 else working_type([x.dtype])
        places = x.builder.counting(length, counts_in).reshape(length, *[1] * (x.rank - 1 - axis))
        hits = either(equal(x, x.reduce(kind, [axis])), equal(equal(x, x), 0))
        found = apply("where", hits, places, 0 if select_last_index else length)
        found.value.wide = True
        first = found.reduce("maximum" if select_last_index else "minimum", [axis])
        return _without(first.cast(DType.int64), [axis], keepdims)


_register_position("ArgMax", "maximum")
_register_position("ArgMin", "minimum")


@operator("Variance")
def variance(x: Tensor, *, axes: Sequence[int], divisor: float) -> Tensor:
    """Our own. The axes stay."""
    return (_sum_of_squares(x.upcast() - x.mean(axes), axes) / divisor).cast(x.dtype)
