"""Sampling at coordinates that arrive at run time. A launch computes a table of taps, and a Resample reads them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from convsmith.errors import InvalidProblem
from convsmith.graph.operator_table import chosen, operator
from convsmith.graph.operators.arithmetic import floating, less
from convsmith.graph.operators.gathering import counting_along
from convsmith.graph.operators.resize import cubic
from convsmith.graph.operators.tap_tables import clipped, for_a_table
from convsmith.graph.tensor import Taps, Tensor, apply, resample
from convsmith.spec.dtype import DType
from convsmith.spec.sizes import ceil_div, largest, most

_TAPS = {"nearest": 1, "linear": 2, "bilinear": 2, "cubic": 4, "bicubic": 4}
AxisTaps = tuple[Tensor, Tensor]  # coordinates, which are negative outside the input; and weights. The taps come last


def _table(x: Tensor, images: Tensor, axes: Sequence[AxisTaps]) -> Taps:
    """Every combination of the axes' taps, as places among all the pixels of all the images."""
    leading, places, weights, inside = axes[0][0].rank - 1, images.cast(DType.int64), None, None

    def spread(each: Tensor, index: int) -> Tensor:
        return each.reshape(*each.shape[:-1], *(each.shape[-1] if a == index else 1 for a in range(len(axes))))

    places = places.reshape(*places.shape, *[1] * len(axes))
    for index, ((at, own), size) in enumerate(zip(axes, x.shape[2:], strict=True)):
        at, own = spread(at, index), spread(own, index)
        is_inside = less(-1, at) * less(at, size)
        places = apply("where", is_inside, at, 0).cast(DType.int64) + places * size
        weights, inside = (own, is_inside) if weights is None or inside is None else (weights * own, inside * is_inside)
    assert weights is not None
    outputs, taps = math.prod(places.shape[:leading]), math.prod(places.shape[leading:])
    places, weights = apply("where", inside or 1, places, -1), weights.expand(*places.shape)
    return Taps(0, outputs, places.reshape(outputs, taps), weights.reshape(outputs, taps))


def _pixels(x: Tensor) -> Tensor:
    return x.permute(0, *range(2, x.rank), 1).reshape(x.shape[0] * math.prod(x.shape[2:]), x.shape[1])


def _within(at: Tensor, size: int, padding: str, aligned: int) -> Tensor:
    if padding == "reflection":
        low, span = (0.0, most(size - 1, 1)) if aligned else (-0.5, size)
        at = -apply("abs", apply("fmod", apply("abs", at - low), 2 * span) - span) + span + low
    return at if padding == "zeros" else clipped(at, 0, size - 1)


@operator("GridSample")
def grid_sample(
    x: Tensor, grid: Tensor, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Tensor:
    taps, dims = chosen("mode", mode, _TAPS), x.rank - 2
    chosen("padding_mode", padding_mode, dict.fromkeys(("zeros", "border", "reflection")))
    if dims < 1 or grid.rank != x.rank or (grid.shape[0], grid.shape[-1]) != (x.shape[0], dims):
        raise InvalidProblem(f"a grid of shape {grid.shape} does not suit an input of shape {x.shape}")
    points, axes = for_a_table(floating(grid)).upcast(), []
    for index, size in enumerate(floating(x).shape[2:]):
        unit = points.slice(-1, dims - 1 - index, dims - index) + 1
        at = unit / 2 * (size - 1) if align_corners else (unit * size - 1) / 2
        if taps < 4:
            at = _within(at, size, padding_mode, align_corners)
        if taps == 1:
            axes.append((apply("round", at), apply("one", at)))
            continue
        near = apply("floor", at) + at.builder.constant(np.arange(taps) - (taps // 2 - 1), at.dtype)
        distance = apply("abs", near - at)
        axes.append(
            (near, -distance + 1)
            if taps == 2
            else (_within(near, size, padding_mode, align_corners), cubic(distance, -0.75))
        )
    table = _table(x, counting_along(points, 0, x.shape[0], dims + 1), axes)
    y = (
        resample(_pixels(x), [table._replace(weights=None)], "copy")
        if taps == 1
        else resample(_pixels(x), [table], "sum")
    )
    return y.reshape(*grid.shape[:-1], x.shape[1]).permute(0, -1, *range(1, dims + 1))


def _bin_taps(start: Tensor, length: Tensor, size: int, bins: int, ratio: int, averages: bool) -> AxisTaps:
    """Regions x bins x taps. With no ratio, a bin has a sample for each pixel, up to the size of the image."""
    room, builder = ratio or largest(ceil_div(size, bins)) + 1, start.builder
    step, numbers = length / bins, builder.constant(np.arange(room).repeat(2), start.dtype)
    count: Any = ratio or apply("maximum", -apply("floor", -step), 1)
    at = start + builder.constant(np.arange(bins)[:, None], start.dtype) * step + (numbers + 0.5) * step / count
    inside = clipped(at, 0, size - 1)
    near = apply("floor", inside) + builder.constant(np.tile([0, 1], room), start.dtype)
    weights = (-apply("abs", near - inside) + 1) / (count if averages else 1)
    is_skipped = less(at, -1) + less(size, at)
    if not ratio:
        is_skipped, weights = (
            is_skipped + less(count - 1, numbers) + less(step, 2**-100),
            apply("where", less(room, count), math.nan, weights),
        )
    return apply("where", is_skipped, -1, apply("minimum", near, size - 1)), weights


@operator("RoiAlign")
def roi_align(
    x: Tensor,
    rois: Tensor,
    batch_indices: Tensor,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Tensor:
    """As in ONNX Runtime, "max" takes the greatest of the weighted pixels, and not of the interpolated samples."""
    is_centred = chosen(
        "coordinate_transformation_mode",
        coordinate_transformation_mode,
        {"half_pixel": True, "output_half_pixel": False},
    )
    averages, count = chosen("mode", mode, {"avg": True, "max": False}), batch_indices.value.size
    if x.rank != 4 or rois.shape != (count, 4):
        raise InvalidProblem(f"regions of shape {rois.shape} with {count} indices do not suit an input of {x.shape}")
    corners, axes = for_a_table(floating(rois)).upcast() * spatial_scale - (0.5 if is_centred else 0), []
    for first, size, bins in ((1, x.shape[2], output_height), (0, x.shape[3], output_width)):
        start, end = (corners.slice(1, at, at + 1).reshape(count, 1, 1) for at in (first, first + 2))
        length = end - start if is_centred else apply("maximum", end - start, 1)
        taps = _bin_taps(start, length, size, bins, max(sampling_ratio, 0), averages)
        shape = (count, bins, 1) if first else (count, 1, bins)
        axes.append((taps[0].reshape(*shape, taps[0].shape[2]), taps[1].reshape(*shape, taps[0].shape[2])))
    table = _table(x, for_a_table(batch_indices).reshape(count, 1, 1), axes)
    if averages:
        y = resample(_pixels(floating(x)), [table], "sum")
    else:
        assert table.weights is not None
        each = resample(_pixels(x), [Taps(0, table.indices.value.size, table.indices.reshape(-1, 1))], "copy")
        weighted = each.reshape(*table.indices.shape, x.shape[1]) * table.weights.reshape(*table.indices.shape, 1)
        y = weighted.reduce("maximum", [1]).cast(x.dtype)
    return y.reshape(count, output_height, output_width, x.shape[1]).permute(0, 3, 1, 2)
