"""Slicing, gathering and padding."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from convsmith.cpu.windows import stand_ins
from convsmith.errors import InvalidProblem
from convsmith.graph.operators.arithmetic import less
from convsmith.graph.operators.pooling import check_table, grid
from convsmith.graph.operators.table import chosen, listed, operator
from convsmith.graph.tensor import Taps, Tensor, apply, resample
from convsmith.spec.dtype import DType

_BORDERS = {"constant": "zeros", "reflect": "reflect", "edge": "replicate", "wrap": "circular"}


@operator("Slice", static=("starts", "ends", "axes", "steps"))
def slice_of(x: Tensor, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Tensor:
    count = len(listed(starts))
    along = x.axes(range(count) if axes is None else listed(axes))
    for axis, start, end, step in zip(along, listed(starts), listed(ends), listed(steps or [1] * count), strict=True):
        x = x.slice(axis, max(start, -x.shape[axis]), end, step)  # unlike Python, ONNX clamps a start going down to 0
    return x


@operator("Gather")
def gather(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    """An index that arrives at run time and is out of range gives NaN, or 0 in an integer type."""
    length, known = x.shape[axis := x.axis(axis)], indices.value.data
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    if not indices.dtype.is_integer:
        raise InvalidProblem(f"its indices have type {indices.dtype}; they must be integers")
    if known is None:
        table = apply("where", less(indices, 0), indices + length, indices).reshape(-1, 1)
        return resample(x, [Taps(axis, table)], "copy", 0 if x.dtype.is_integer else np.nan).reshape(*shape)
    if known.size and not -length <= known.min() <= known.max() < length:
        raise InvalidProblem(f"its indices go from {known.min()} to {known.max()}, but the axis has length {length}")
    wanted = known.astype(np.int64).ravel() % max(length, 1)
    steps = set(np.diff(wanted).tolist()) or {1}
    if wanted.size and len(steps) == 1 and (step := steps.pop()):
        return x.slice(axis, int(wanted[0]), None, step).slice(axis, 0, wanted.size).reshape(*shape)
    return resample(x, [Taps(axis, wanted[:, None])], "copy").reshape(*shape)


@operator("Take")
def take(x: Tensor, *, indices: Sequence[Sequence[int]]) -> Tensor:
    """Our own: a gather along each of the last axes."""
    along = zip(x.axes(range(-len(indices), 0)), map(list, indices), strict=True)
    tables = [Taps(axis, np.array(each)[:, None]) for axis, each in along if each != list(range(x.shape[axis]))]
    return resample(x, tables, "copy")


@operator("Pad", static=("pads", "value", "axes"))
def pad(x: Tensor, pads: Any, value: Any = None, axes: Any = None, mode: str = "constant") -> Tensor:
    along, border = x.axes(range(x.rank) if axes is None else listed(axes)), chosen("mode", mode, _BORDERS)
    if len(pads) != 2 * len(along):
        raise InvalidProblem(f"pads is {pads}; it needs two for each of {len(along)} axes")
    tables: list[Taps] = []
    sides = {}
    amounts = sorted(zip(along, pads[: len(along)], pads[len(along) :], strict=True))
    for axis, before, after in amounts:
        check_table((x.shape[axis] + before + after) * (max(before, after) > 0), 1)
    for axis, before, after in amounts:
        if x.shape[axis] + min(before, 0) + min(after, 0) < (border != "zeros" and max(before, after) > 0):
            raise InvalidProblem(f"pads is {pads}, which leaves nothing of shape {x.shape}")
        x = x.slice(axis, -min(before, 0), x.shape[axis] + min(after, 0))
        sides[axis] = before, after = max(before, 0), max(after, 0)
        if before or after:
            wanted = grid(range(-before, x.shape[axis] + after), 1)
            tables.append(Taps(axis, wanted if border == "zeros" else stand_ins(wanted, x.shape[axis], border)[0]))
    fill = (listed(value) or [0])[0] or 0
    return resample(x, tables, "copy", fill, (border, sides) if border != "zeros" or fill == 0 else None)


@operator("Trilu")
def triangle(x: Tensor, k: Tensor | None = None, upper: int = 1) -> Tensor:
    if x.rank < 2:
        raise InvalidProblem(f"its input has shape {x.shape}; it needs at least two axes")
    rows, columns = (x.builder.constant(np.arange(size), DType.int64) for size in x.shape[-2:])
    offsets = columns - rows.reshape(x.shape[-2], 1) - (k.reshape() if k else 0)
    return apply("where", less(-1, offsets) if upper else less(offsets, 1), x, x.builder.constant(0, x.dtype))
