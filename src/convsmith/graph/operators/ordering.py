"""Scans, sorting, and the operators that select by them."""

import math
from typing import Any

from convsmith.errors import InvalidProblem
from convsmith.graph.ir import Ordered
from convsmith.graph.operator_table import listed, operator
from convsmith.graph.operators.arithmetic import equal
from convsmith.graph.tensor import Tensor, apply, concat
from convsmith.spec.dtype import DType, working_type
from convsmith.spec.elementwise import identity
from convsmith.spec.ordered import ASCENDING, DESCENDING
from convsmith.spec.sizes import ceil_div, is_open, least, most

_LONGEST_SCAN = 8192  # a block takes a whole row, so a longer one is scanned in two levels


def ordered(kind: str, function: str, shape: tuple[int, ...], dtype: DType, *operands: Tensor) -> Tensor:
    """A node for one of the problems of spec/ordered.py. The first operand decides the type that it computes in."""
    op = Ordered(kind, function, working_type([operands[0].dtype]))
    return operands[0].builder.add(op, [each.value for each in operands], shape, dtype, wide=kind == "scan")


def as_three_axes(x: Tensor, axis: int) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :]))


def _after_identities(rows: Tensor, function: str, count: int) -> Tensor:
    filler = rows.builder.constant(identity(function, rows.dtype), rows.dtype)
    return filler.expand(rows.shape[0], count, rows.shape[2])


def _shifted(rows: Tensor, function: str) -> Tensor:
    """An exclusive scan from an inclusive one."""
    return concat([_after_identities(rows, function, 1), rows.slice(1, 0, -1)], 1)


def scanned(rows: Tensor, function: str) -> Tensor:
    """Along the middle of three axes, in the compute type."""
    (outer, length, inner), dtype = rows.shape, working_type([rows.dtype])
    if is_open(length) or length <= _LONGEST_SCAN:
        return ordered("scan", function, rows.shape, dtype, rows)
    parts = ceil_div(length, part := _LONGEST_SCAN // 4)
    whole = concat([rows, _after_identities(rows, function, parts * part - length)], 1)
    own = scanned(whole.reshape(outer * parts, part, inner), function)
    earlier = _shifted(scanned(own.slice(1, -1, None).reshape(outer, parts, inner), function), function)
    joined = apply(function, earlier.reshape(outer * parts, 1, inner), own)
    return joined.reshape(outer, parts * part, inner).slice(1, 0, length)


def _register_scan(name: str, function: str) -> None:
    @operator(name, static=("axis",))
    def scan(x: Tensor, axis: Any, exclusive: int = 0, reverse: int = 0) -> Tensor:
        if not x.value.size:
            return x
        step = -1 if reverse else 1
        totals = scanned(as_three_axes(x, x.axis(listed(axis)[0])).slice(1, None, None, step), function)
        totals = _shifted(totals, function) if exclusive else totals
        return totals.slice(1, None, None, step).reshape(*x.shape).cast(x.dtype)


_register_scan("CumSum", "add")
_register_scan("CumProd", "multiply")


@operator("ArgSort")
def order_along(x: Tensor, *, axis: int, count: int, descending: int) -> Tensor:
    """Our own: the indices of the first `count` elements in order."""
    if not 0 <= count <= x.shape[axis := x.axis(axis)]:
        raise InvalidProblem(f"k is {count}, but axis {axis} of shape {x.shape} has {x.shape[axis]} elements")
    rest = [each for each in range(x.rank) if each != axis]
    keys = x.permute(*rest, axis).reshape(rows := math.prod(x.shape[each] for each in rest), x.shape[axis])
    order = ordered("sort", DESCENDING if descending else ASCENDING, (rows, count), DType.int64, keys)
    return order.reshape(*(x.shape[each] for each in rest), count).permute(*range(axis), -1, *range(axis, x.rank - 1))


@operator("RunningCount")
def running_count(x: Tensor) -> tuple[Tensor, Tensor]:
    """Our own: for each element in row-major order, how many up to it are not zero; and their total."""
    flags = equal(equal(x, 0), 0).cast(DType.int64).reshape(1, x.value.size, 1)
    counts = scanned(flags, "add").reshape(x.value.size)
    return counts, counts.slice(0, -1, None).reshape() if x.value.size else x.builder.constant(0, DType.int64)


@operator("Suppress", static=("limit",))
def suppress(
    boxes: Tensor,
    scores: Tensor,
    limit: Any = None,
    most_overlap: Tensor | None = None,
    least_score: Tensor | None = None,
    center_point_box: int = 0,
) -> Tensor:
    """Our own, with NonMaxSuppression's inputs. For each class it gives the kept boxes' indices, and then -1."""
    if scores.rank != 3 or boxes.shape != (scores.shape[0], scores.shape[2], 4):
        raise InvalidProblem(f"boxes of shape {boxes.shape} do not suit scores of shape {scores.shape}")
    first, second = boxes.upcast().slice(2, 0, 2), boxes.upcast().slice(2, 2, 4)
    if center_point_box:
        first, second = first - second / 2, first + second / 2
    ends = concat([apply("minimum", first, second), apply("maximum", first, second)], 2)
    given = (most_overlap or boxes.builder.constant(0.0), least_score or boxes.builder.constant(-math.inf))
    limits = concat([each.cast(ends.dtype, wide=True).reshape(1) for each in given], 0)
    wanted, count = listed(limit or 0)[0], scores.shape[2]
    order = order_along(scores, axis=2, count=count, descending=1)
    shape = (*scores.shape[:2], least(most(wanted, 0), count))
    return ordered("suppress", "", shape, DType.int64, ends, scores, order, limits)
