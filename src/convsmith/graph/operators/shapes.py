"""Operators that read, make or rearrange shapes."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from convsmith.errors import InvalidProblem, Unsupported
from convsmith.graph.operator_table import chosen, listed, operator
from convsmith.graph.tensor import Builder, Tensor, concat
from convsmith.spec.dtype import DType
from convsmith.spec.sizes import ceil_div, is_open, largest, least, most, same_number

_MAX_RANGE = 1 << 28


@operator("Shape", reads_values=False)
def shape_of(x: Tensor, start: int = 0, end: int | None = None) -> Tensor:
    return x.builder.constant(x.shape[start:end], DType.int64)


@operator("Size", reads_values=False)
def size_of(x: Tensor) -> Tensor:
    return x.builder.constant(x.value.size, DType.int64)


@operator("ConstantOfShape", static=("shape",))
def constant_of_shape(shape: Any, value: Tensor | None = None, *, builder: Builder) -> Tensor:
    return (value or builder.constant(0, DType.float32)).reshape().expand(*listed(shape))


@operator("Range", static=("start", "limit", "delta"))
def count_from(start: Any, limit: Any, delta: Any, like: Tensor, stash_type: int = 1) -> Tensor:
    """`like` gives the type."""
    (start,), (limit,), (delta,) = listed(start), listed(limit), listed(delta)
    if largest(count := most(math.ceil((limit - start) / delta), 0)) > _MAX_RANGE:
        raise Unsupported(f"it has {count} elements; the limit is 2^28")
    if is_open(start) or is_open(delta):
        counted: Tensor = like.builder.counting(count, like.dtype) * delta + start
        return counted.cast(like.dtype)
    return like.builder.constant(start + np.arange(largest(count)) * delta, like.dtype).slice(0, 0, count)


@operator("Number")
def number(*, value: float, to: str, builder: Builder) -> Tensor:
    """Our own: a number that depends on open sizes."""
    return builder.constant(value, DType[to])


@operator("Reshape", static=("shape",))
def reshape(x: Tensor, shape: Any, allowzero: int = 0) -> Tensor:
    return x.reshape(
        *(size if allowzero or not same_number(size, 0) else x.shape[x.axis(i)] for i, size in enumerate(listed(shape)))
    )


@operator("Flatten")
def flatten(x: Tensor, axis: int = 1) -> Tensor:
    axis = axis if axis == x.rank else x.axis(axis)
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@operator("Squeeze", static=("axes",))
def squeeze(x: Tensor, axes: Any = None) -> Tensor:
    dropped = x.axes([] if axes is None else listed(axes)) or [
        i for i, size in enumerate(x.shape) if same_number(size, 1)
    ]
    if any(x.shape[axis] != 1 for axis in dropped):
        raise InvalidProblem(f"axes {axes} of shape {x.shape} do not all have length one")
    return x.reshape(*(size for axis, size in enumerate(x.shape) if axis not in dropped))


@operator("Unsqueeze", static=("axes",))
def unsqueeze(x: Tensor, axes: Any) -> Tensor:
    added, sizes = x.axes(listed(axes), len(listed(axes))), iter(x.shape)
    return x.reshape(*(1 if axis in added else next(sizes) for axis in range(x.rank + len(added))))


@operator("Transpose")
def transpose(x: Tensor, perm: Sequence[int] | None = None) -> Tensor:
    return x.permute(*(reversed(range(x.rank)) if perm is None else perm))


@operator("Expand", static=("shape",))
def expand(x: Tensor, shape: Any) -> Tensor:
    return x.expand(*listed(shape))


@operator("Tile", static=("repeats",))
def tile(x: Tensor, repeats: Any) -> Tensor:
    if len(counts := listed(repeats)) != x.rank:
        raise InvalidProblem(f"repeats is {repeats}; shape {x.shape} needs one for each axis")
    for axis, count in enumerate(counts):
        before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
        if count != 1:
            x = x.reshape(*before, 1, size, *after).expand(*before, count, size, *after)
            x = x.reshape(*before, count * size, *after)
    return x


@operator("Concat")
def concatenate(*parts: Tensor, axis: int) -> Tensor:
    return concat(parts, axis)


@operator("Split", static=("split",))
def split_up(x: Tensor, split: Any = None, *, axis: int = 0, num_outputs: int = 0, output_count: int) -> list[Tensor]:
    length, count = x.shape[x.axis(axis)], num_outputs or output_count
    if split:
        if sum(split) != length or any(size < 0 for size in split):
            raise InvalidProblem(f"split is {split}, which does not add up to the axis's {length}")
        edges = [0, *accumulate(split)]
    else:
        edges = [least(ceil_div(length, count) * part, length) for part in range(min(count, output_count) + 1)]
    return [x.slice(axis, start, stop) for start, stop in pairwise(edges)]


@operator("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    (n, c, h, w), b = x.shape, blocksize
    if chosen("mode", mode, {"DCR": True, "CRD": False}):
        blocks = x.reshape(n, b, b, c // b**2, h, w).permute(0, 3, 4, 1, 5, 2)
    else:
        blocks = x.reshape(n, c // b**2, b, b, h, w).permute(0, 1, 4, 2, 5, 3)
    return blocks.reshape(n, c // b**2, h * b, w * b)


@operator("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    (n, c, h, w), b = x.shape, blocksize
    order = chosen("mode", mode, {"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)})
    return x.reshape(n, c, h // b, b, w // b, b).permute(*order).reshape(n, c * b**2, h // b, w // b)
