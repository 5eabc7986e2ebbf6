"""Slicing, gathering and padding."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from convsmith.errors import InvalidProblem
from convsmith.graph.operator_table import chosen, listed, operator
from convsmith.graph.operators.arithmetic import less
from convsmith.graph.operators.tap_tables import check_table, clipped, for_a_table, positions
from convsmith.graph.tensor import Taps, Tensor, apply, resample
from convsmith.spec.dtype import DType
from convsmith.spec.sizes import is_open, largest, most

_BORDERS = {"constant": "zeros", "reflect": "reflect", "edge": "replicate", "wrap": "circular"}


@operator("Slice", static=("starts", "ends", "axes", "steps"))
def slice_of(x: Tensor, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Tensor:
    count = len(listed(starts))
    along = x.axes(range(count) if axes is None else listed(axes))
    for axis, start, end, step in zip(along, listed(starts), listed(ends), listed(steps or [1] * count), strict=True):
        x = x.slice(
            axis, most(start, -x.shape[axis]) if start < 0 and step < 0 else start, end, step
        )  # unlike Python, ONNX clamps a start going down to 0
    return x


@operator("Gather")
def gather(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    """An index that arrives at run time and is out of range gives NaN, or 0 in an integer type."""
    length, known = x.shape[axis := x.axis(axis)], x.builder.on_the_device(indices.value).data
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    if not indices.dtype.is_integer:
        raise InvalidProblem(f"its indices have type {indices.dtype}; they must be integers")
    if known is None:
        table = apply("where", less(indices, 0), indices + length, indices).reshape(-1, 1)
        return resample(x, [Taps(axis, table.shape[0], table)], "copy", 0 if x.dtype.is_integer else np.nan).reshape(
            *shape
        )
    if known.size and not (-length <= int(known.min()) and int(known.max()) < length):
        raise InvalidProblem(f"its indices go from {known.min()} to {known.max()}, but the axis has length {length}")
    wanted = known.astype(np.int64).ravel()
    if not is_open(length):
        wanted %= max(length, 1)
    steps = set(np.diff(wanted).tolist()) or {1}
    if wanted.size and len(steps) == 1 and (step := steps.pop()) and (wanted[0] < 0) == (wanted[-1] < 0):
        return x.slice(axis, int(wanted[0]), None, step).slice(axis, 0, wanted.size).reshape(*shape)
    table = _column(x, wanted)
    if wanted.size and wanted.min() < 0:
        table = apply("where", less(table, 0), table + length, table)
    return resample(x, [Taps(axis, wanted.size, table)], "copy").reshape(*shape)


def _column(x: Tensor, indices: Any) -> Tensor:
    return for_a_table(x).builder.constant(np.reshape(indices, (-1, 1)), DType.int64)


@operator("Take")
def take(x: Tensor, *, indices: Sequence[Sequence[int]]) -> Tensor:
    """Our own, which saved engines may hold: a gather along each of the last axes."""
    along = zip(x.axes(range(-len(indices), 0)), map(list, indices), strict=True)
    tables = [Taps(axis, len(each), _column(x, each)) for axis, each in along if each != list(range(x.shape[axis]))]
    return resample(x, tables, "copy")


def _stand_ins(wanted: Tensor, size: int, border: str) -> Tensor:
    """The coordinate to read for each of a padded axis's. Zeros need none, as a tap outside the input is skipped."""
    if border == "reflect":
        folded = apply("fmod", apply("abs", wanted), most(2 * size - 2, 1))
        return -apply("abs", folded - (size - 1)) + (size - 1)
    if border == "circular":
        return apply("fmod", apply("fmod", wanted, size) + size, size)
    return wanted if border == "zeros" else clipped(wanted, 0, size - 1)


@operator("Pad", static=("pads", "value", "axes"))
def pad(x: Tensor, pads: Any, value: Any = None, axes: Any = None, mode: str = "constant") -> Tensor:
    along, border = x.axes(range(x.rank) if axes is None else listed(axes)), chosen("mode", mode, _BORDERS)
    if len(pads) != 2 * len(along):
        raise InvalidProblem(f"pads is {pads}; it needs two for each of {len(along)} axes")
    tables: list[Taps] = []
    sides = {}
    amounts = sorted(zip(along, pads[: len(along)], pads[len(along) :], strict=True))
    for axis, before, after in amounts:
        check_table((x.shape[axis] + before + after) * (largest(most(before, after)) > 0), 1)
    for axis, before, after in amounts:
        sides[axis] = ahead, behind = most(before, 0), most(after, 0)
        if x.shape[axis] + (before - ahead) + (after - behind) < int(border != "zeros" and bool(ahead or behind)):
            raise InvalidProblem(f"pads is {pads}, which leaves nothing of shape {x.shape}")
        x = x.slice(axis, ahead - before, x.shape[axis] + after - behind)
        if ahead or behind:
            outputs = ahead + x.shape[axis] + behind
            wanted = positions(x, outputs, DType.float64) - ahead
            tables.append(Taps(axis, outputs, _stand_ins(wanted, x.shape[axis], border)))
    fill = (listed(value) or [0])[0] or 0
    folds = (border != "zeros" or fill == 0) and not any(map(is_open, pads))  # into a convolution that follows
    return resample(x, tables, "copy", fill, (border, sides) if folds else None)


@operator("Trilu")
def triangle(x: Tensor, k: Tensor | None = None, upper: int = 1) -> Tensor:
    if x.rank < 2:
        raise InvalidProblem(f"its input has shape {x.shape}; it needs at least two axes")
    rows, columns = (x.builder.counting(size, DType.int64) for size in x.shape[-2:])
    offsets = columns - rows.reshape(x.shape[-2], 1) - (k.reshape() if k else 0)
    return apply("where", less(-1, offsets) if upper else less(offsets, 1), x, x.builder.constant(0, x.dtype))
