"""Resize: each mode of interpolation is a table of taps for each axis."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from convsmith.errors import InvalidProblem
from convsmith.graph.operator_table import chosen, operator
from convsmith.graph.operators.tap_tables import check_table, clipped, positions, spread
from convsmith.graph.tensor import Taps, Tensor, apply, resample
from convsmith.spec.dtype import DType
from convsmith.spec.sizes import is_open, largest, most, same_number

_ROUNDINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "round_prefer_floor": lambda at: -apply("floor", -(at - 0.5)),
    "round_prefer_ceil": lambda at: apply("floor", at + 0.5),
    "floor": lambda at: apply("floor", at),
    "ceil": lambda at: -apply("floor", -at),
}


@dataclass(frozen=True)
class _Stretch:
    """One axis. `exact` is the output's length before it is rounded to `new`."""

    old: int
    new: int
    exact: float
    region: tuple[float, float]

    def coordinates(self, x: Tensor, mode: str) -> Tensor:
        """Where each output lies among the inputs."""
        old, new, exact, (start, end) = self.old, self.new, self.exact, self.region
        index = positions(x, new, DType.float64)

        def scaled(at: Tensor) -> Tensor:
            """A fixed scale keeps open sizes out of the table."""
            return at / (exact / old) if is_open(old) and not is_open(exact / old) else at * old / exact

        def corners() -> Tensor:
            """ONNX's reference divides by the unrounded length here; PyTorch and ONNX Runtime do not."""
            return index * (old - 1) / most(new - 1, 1)

        modes: dict[str, Callable[[], Tensor]] = {
            "half_pixel": lambda: scaled(index + 0.5) - 0.5,
            "half_pixel_symmetric": lambda: scaled(index + 0.5) - 0.5 + old / 2 * (1 - new / exact),
            "pytorch_half_pixel": lambda: scaled(index + 0.5) - 0.5 if new > 1 else index * 0,
            "tf_half_pixel_for_nn": lambda: scaled(index + 0.5),
            "asymmetric": lambda: scaled(index),
            "align_corners": corners,
            "tf_crop_and_resize": lambda: (
                (corners() + (0 if new > 1 else (old - 1) / 2)) * (end - start) + start * (old - 1)
            ),
        }
        coordinates: Tensor = chosen("coordinate_transformation_mode", mode, modes)()
        return coordinates


def _stretches(old: list[int], roi: Any, scales: Any, sizes: Any, policy: str) -> list[_Stretch]:
    """Given both, as from PyTorch, the sizes decide the result's shape and the scales its coordinates."""
    if not (scales or sizes) or any(
        each and (len(each) != len(old) or any(n <= 0 for n in each)) for each in (scales, sizes)
    ):
        raise InvalidProblem(f"scales is {scales} and sizes is {sizes}; one must be positive, with {len(old)} entries")
    fit = chosen("keep_aspect_ratio_policy", policy, {"stretch": None, "not_larger": min, "not_smaller": max})
    if sizes and fit:
        scales = [fit(new / length for new, length in zip(sizes, old, strict=True))] * len(old)
        sizes = [math.floor(scale * length + 0.5) for scale, length in zip(scales, old, strict=True)]
    exact = [scale * length for scale, length in zip(scales, old, strict=True)] if scales else sizes
    sizes = sizes or [math.floor(length if is_open(length) else np.float32(length)) for length in exact]
    regions = (
        zip(roi[: len(old)], roi[len(old) :], strict=True) if len(roi or ()) == 2 * len(old) else [(0, 1)] * len(old)
    )
    return [_Stretch(*each) for each in zip(old, sizes, exact, regions, strict=True)]


def cubic(distance: Tensor, a: float) -> Tensor:
    near = (distance * (a + 2) - (a + 3)) * (distance * distance) + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * a
    return apply("where", apply("less", 1, distance), apply("where", apply("less", distance, 2), far, 0), near)


def _reach(a: float | None, width: float) -> int:
    """How many inputs count on either side of an output."""
    return largest(math.ceil(width * (1 if a is None else 2)))


def _weighted(at: Tensor, old: int, a: float | None, width: float, exclude_outside: int) -> tuple[Tensor, Tensor]:
    """Linear, or cubic with the coefficient `a`; either `width` times as wide."""
    reach = _reach(a, width)
    indices = spread(apply("floor", at) - reach + 1, 2 * reach)
    distance, inside = apply("abs", indices - at) / width, clipped(indices, 0, old - 1)
    weights = apply("maximum", -distance + 1, 0) if a is None else cubic(distance, a)
    if exclude_outside:
        weights = weights * apply("equal", indices, inside)
    totals = weights.reduce("sum", [1])
    return apply("where", weights, inside, -1), weights / apply("where", totals, totals, 1)


def _nearest(axis: int, old: int, new: int, indices: Tensor) -> list[Taps]:
    """No table if each output takes the input at its own place. A whole scale needs no clipping, and so no size."""
    known, repeats = indices.value.data, new // most(old, 1)
    is_whole = not is_open(repeats) and new == old * repeats > 0
    if is_whole and known is not None and np.array_equal(known[:, 0], np.arange(len(known)) // repeats):
        return [Taps(axis, new, indices)] if repeats > 1 else []
    return [Taps(axis, new, clipped(indices, 0, old - 1))]


@operator("Nearest")
def nearest(x: Tensor, *, sizes: list[int], scales: list[float] | None, offset: float) -> Tensor:
    """Our own: PyTorch's resizing of the last axes. Its float32 arithmetic decides which input an output takes."""
    tables = []
    for index, (axis, new) in enumerate(zip(x.axes(range(-len(sizes), 0)), sizes, strict=True)):
        old = x.shape[axis]
        ignores_scale = not scales or (not offset and (same_number(new, old) or same_number(new, 2 * old)))
        step = 1 / scales[index] if scales and not ignores_scale else old / new
        at = (positions(x, new, DType.float32) + offset) * step
        tables += _nearest(axis, old, new, apply("floor", at).cast(DType.float64))
    return resample(x, tables, "copy")


@operator("Resize", static=("roi", "scales", "sizes"))
def resize(
    x: Tensor,
    roi: Any = None,
    scales: Any = None,
    sizes: Any = None,
    *,
    antialias: int = 0,
    axes: list[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    along = x.axes(range(x.rank) if axes is None else axes)
    a = chosen("mode", mode, {"nearest": None, "linear": None, "cubic": cubic_coeff_a})
    tables: list[Taps] = []
    outside = []
    stretches = _stretches([x.shape[axis] for axis in along], roi, scales, sizes, keep_aspect_ratio_policy)
    widths = [max(1, each.old / each.exact) if antialias and each.old else 1 for each in stretches]
    for stretch, width in zip(stretches, widths, strict=True):
        check_table(stretch.new, 1 if mode == "nearest" else 2 * _reach(a, width))
    for axis, stretch, width in zip(along, stretches, widths, strict=True):
        old, new = stretch.old, stretch.new
        if not old:
            continue
        at = stretch.coordinates(x, coordinate_transformation_mode)
        if new == old and at.value.data is not None and np.array_equal(at.value.data[:, 0], np.arange(largest(old))):
            continue
        if mode == "nearest":
            # Scales are float32, so a coordinate that should be whole may miss by their rounding.
            rounding = nearest_mode
            if rounding == "legacy":  # what runtimes do before opset 11
                rounding = "floor" if stretch.exact >= old else "ceil"
            rounded = chosen("nearest_mode", rounding, _ROUNDINGS)(at.cast(DType.float32, rounds=True))
            tables += _nearest(axis, old, new, rounded.cast(DType.float64))
        else:
            tables.append(Taps(axis, new, *_weighted(at, old, a, width, exclude_outside)))
        if coordinate_transformation_mode == "tf_crop_and_resize":
            is_outside = apply("equal", apply("equal", at, clipped(at, 0, old - 1)), 0, dtype=DType.bool)
            outside.append(is_outside.slice(0, 0, new).reshape(-1, *[1] * (x.rank - 1 - axis)))

    if mode == "nearest":
        y = resample(x, tables, "copy")
    elif x.dtype.is_integer:
        limits = np.iinfo(x.dtype.numpy)
        y = apply("round", resample(x.cast(DType.float64), tables, "sum"))
        y = apply("minimum", apply("maximum", y, limits.min), limits.max).cast(x.dtype)
    else:
        y = resample(x, tables, "sum")
    for mask in outside:
        y = apply("where", Tensor(x.builder, mask.value), extrapolation_value, y)
    return y
