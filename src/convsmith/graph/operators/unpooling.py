"""The operators that need each tap of a window apart: the positions of maxima, unpooling, and folding."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

from convsmith.errors import InvalidProblem
from convsmith.graph.operator_table import operator
from convsmith.graph.operators.arithmetic import either, equal, less
from convsmith.graph.operators.gathering import counting_along, indexed, updated
from convsmith.graph.operators.indexing import pad
from convsmith.graph.operators.windows import Sizes, window_axes
from convsmith.graph.tensor import Tensor, apply
from convsmith.spec.conv import Axis
from convsmith.spec.tensor import dense_strides


def _tap_places(like: Tensor, axes: Sequence[Axis], outputs: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Where in a plane each tap of each window lies, and whether that is inside it. The taps' axes come first."""
    rank, places, inside = 2 * len(axes), [], []
    for index, (axis, count, stride) in enumerate(
        zip(axes, outputs, dense_strides([a.size for a in axes]), strict=True)
    ):
        taps, windows = (
            counting_along(like, index, axis.taps, rank),
            counting_along(like, len(axes) + index, count, rank),
        )
        at = windows * axis.stride + (taps * axis.dilation - axis.before)
        places.append(at * stride)
        inside.append(less(-1, at) * less(at, axis.size))
    return reduce(Tensor.__add__, places), reduce(Tensor.__mul__, inside)


@operator("MaxPoolPlaces")
def places_of_maxima(x: Tensor, maxima: Tensor, *, window: dict[str, Any], across_planes: int) -> Tensor:
    """Our own: the first place in each window that holds its maximum. `window` has the attributes of the MaxPool."""
    strides, dilations, pads = (window.get(name) for name in ("strides", "dilations", "pads"))
    auto_pad, sizes, planes = window.get("auto_pad", "NOTSET"), x.shape[2:], x.shape[0] * x.shape[1]
    axes = window_axes(sizes, window["kernel_shape"], strides, dilations, pads, auto_pad, bool(window.get("ceil_mode")))
    places, inside = (
        each.reshape(math.prod(a.taps for a in axes), -1) for each in _tap_places(x, axes, maxima.shape[2:])
    )
    taps = indexed(x.reshape(planes, plane := math.prod(sizes)), places * inside, axis=1, are_valid=[0])
    hits = either(equal(taps, maxima.reshape(planes, 1, places.shape[1])), equal(equal(taps, taps), 0)) * inside
    found = apply("where", hits, places, plane).reduce("minimum", [1])
    if window.get("storage_order"):
        steps = zip(dense_strides(sizes), sizes, dense_strides(sizes[::-1])[::-1], strict=True)
        found = reduce(Tensor.__add__, ((found / old - found / (old * n) * n) * new for old, n, new in steps))
    return (found + counting_along(x, 0, planes, 3) * plane if across_planes else found).reshape(*maxima.shape)


@operator("MaxUnpool", static=("output_shape",))
def max_unpool(
    x: Tensor,
    indices: Tensor,
    output_shape: Any = None,
    *,
    kernel_shape: Sequence[int],
    pads: Sizes = None,
    strides: Sizes = None,
) -> Tensor:
    """The indices count within the shape that the pool's own input had. A larger `output_shape` adds zeros."""
    dims = len(kernel_shape)
    rows = zip(x.shape[2:], kernel_shape, strides or [1] * dims, strict=True)
    sides = [(n - 1) * step + taps - sum((pads or ())[axis::dims]) for axis, (n, taps, step) in enumerate(rows)]
    zeros = x.builder.constant(0, x.dtype).expand(math.prod(shape := (*x.shape[:2], *sides)))
    y = updated(zeros, x, indices).reshape(*shape)
    return (
        pad(y, [0] * y.rank + [new - old for new, old in zip(output_shape, shape, strict=True)]) if output_shape else y
    )


@operator("Col2Im", static=("image_shape", "block_shape"))
def fold(
    x: Tensor, image_shape: Any, block_shape: Any, dilations: Sizes = None, pads: Sizes = None, strides: Sizes = None
) -> Tensor:
    axes = window_axes(image_shape, block_shape, strides, dilations, pads, "NOTSET")
    taps, plane, outputs = math.prod(block_shape), math.prod(image_shape), [axis.outputs for axis in axes]
    if x.rank != 3 or x.shape[1] % taps or x.shape[2] != math.prod(outputs):
        raise InvalidProblem(f"its input has shape {x.shape}, which is not {taps} taps of each of {outputs} windows")
    places, inside = _tap_places(x, axes, outputs)
    planes, slots = x.shape[0] * x.shape[1] // taps, apply("where", inside, places, -1).reshape(-1)
    zeros = x.builder.constant(0, x.dtype).expand(plane, planes)
    summed = updated(zeros, x.reshape(planes, slots.shape[0]).permute(1, 0), slots, reduction="add", are_valid=[0])
    return summed.permute(1, 0).reshape(x.shape[0], x.shape[1] // taps, *image_shape)
