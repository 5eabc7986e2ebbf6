"""Resize: each mode of interpolation is a table of taps for each axis."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convsmith.errors import InvalidProblem
from convsmith.graph.operators.pooling import check_table, grid
from convsmith.graph.operators.table import chosen, operator
from convsmith.graph.tensor import Taps, Tensor, apply, resample
from convsmith.spec.dtype import DType

Array = NDArray[Any]
_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


@dataclass(frozen=True)
class _Stretch:
    """One axis. `exact` is the output's length before it is rounded to `new`."""

    old: int
    new: int
    exact: float
    region: tuple[float, float]

    def coordinates(self, mode: str) -> Array:
        """Where each output lies among the inputs."""
        old, new, exact, (start, end), index = self.old, self.new, self.exact, self.region, grid(range(self.new), 1)

        def centres() -> Any:
            return (index + 0.5) * old / exact

        def corners() -> Any:
            """ONNX's reference divides by the unrounded length here; PyTorch and ONNX Runtime do not."""
            return index * (old - 1) / max(new - 1, 1)

        modes: dict[str, Callable[[], Array]] = {
            "half_pixel": lambda: centres() - 0.5,
            "half_pixel_symmetric": lambda: centres() - 0.5 + old / 2 * (1 - new / exact),
            "pytorch_half_pixel": lambda: centres() - 0.5 if new > 1 else np.zeros_like(index, float),
            "tf_half_pixel_for_nn": centres,
            "asymmetric": lambda: index * old / exact,
            "align_corners": corners,
            "tf_crop_and_resize": lambda: (
                start * (old - 1) + (end - start) * (corners() + ((old - 1) / 2 if new == 1 else 0))
            ),
        }
        return np.asarray(chosen("coordinate_transformation_mode", mode, modes)(), np.float64)


def _stretches(old: list[int], roi: Any, scales: Any, sizes: Any, policy: str) -> list[_Stretch]:
    """Given both, as from PyTorch, the sizes decide the result's shape and the scales its coordinates."""
    if not (scales or sizes) or any(each and (len(each) != len(old) or min(each) <= 0) for each in (scales, sizes)):
        raise InvalidProblem(f"scales is {scales} and sizes is {sizes}; one must be positive, with {len(old)} entries")
    fit = chosen("keep_aspect_ratio_policy", policy, {"stretch": None, "not_larger": min, "not_smaller": max})
    if sizes and fit:
        scales = [fit(new / length for new, length in zip(sizes, old, strict=True))] * len(old)
        sizes = [int(scale * length + 0.5) for scale, length in zip(scales, old, strict=True)]
    exact = [scale * length for scale, length in zip(scales, old, strict=True)] if scales else sizes
    sizes = sizes or [int(np.float32(length)) for length in exact]
    regions = (
        zip(roi[: len(old)], roi[len(old) :], strict=True) if len(roi or ()) == 2 * len(old) else [(0, 1)] * len(old)
    )
    return [_Stretch(*each) for each in zip(old, sizes, exact, regions, strict=True)]


def _cubic(distance: Array, a: float) -> Array:
    near, far = ((a + 2) * distance - (a + 3)) * distance**2 + 1, a * (((distance - 5) * distance + 8) * distance - 4)
    return np.where(distance <= 1, near, np.where(distance < 2, far, 0))


def _reach(a: float | None, width: float) -> int:
    """How many inputs count on either side of an output."""
    return math.ceil(width * (1 if a is None else 2))


def _weighted(at: Array, old: int, a: float | None, width: float, exclude_outside: int) -> tuple[Array, Array]:
    """Linear, or cubic with the coefficient `a`; either `width` times as wide."""
    reach = _reach(a, width)
    indices = grid(np.floor(at[:, 0]).astype(np.int64) - reach + 1, 2 * reach)
    distance = np.abs(indices - at) / width
    weights = np.maximum(1 - distance, 0) if a is None else _cubic(distance, a)
    if exclude_outside:
        weights *= (indices >= 0) & (indices < old)
    reductions = weights.sum(axis=1, keepdims=True)
    return np.where(weights != 0, np.clip(indices, 0, old - 1), -1), weights / np.where(reductions, reductions, 1)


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
    widths = [max(each.old / each.exact, 1) if antialias and each.old else 1 for each in stretches]
    for stretch, width in zip(stretches, widths, strict=True):
        check_table(stretch.new, 1 if mode == "nearest" else 2 * _reach(a, width))
    for axis, stretch, width in zip(along, stretches, widths, strict=True):
        old = stretch.old
        at = stretch.coordinates(coordinate_transformation_mode) if old else np.zeros((0, 1))
        if np.array_equal(at[:, 0], np.arange(old)):
            continue
        if mode == "nearest":
            # Scales are float32, so a coordinate that should be whole may miss by their rounding.
            legacy = "floor" if stretch.exact >= old else "ceil"  # what runtimes do before opset 11
            rounded = chosen("nearest_mode", legacy if nearest_mode == "legacy" else nearest_mode, _ROUNDINGS)(
                at.astype(np.float32)
            )
            tables.append(Taps(axis, np.clip(rounded, 0, old - 1)))
        else:
            tables.append(Taps(axis, *_weighted(at, old, a, width, exclude_outside)))
        if coordinate_transformation_mode == "tf_crop_and_resize":
            outside.append(((at < 0) | (at > old - 1)).reshape(-1, *[1] * (x.rank - 1 - axis)))

    if mode == "nearest":
        y = resample(x, tables, "copy")
    elif x.dtype.is_integer:
        limits = np.iinfo(x.dtype.numpy)
        y = apply("round", resample(x.cast(DType.float64), tables, "sum"))
        y = apply("minimum", apply("maximum", y, limits.min), limits.max).cast(x.dtype)
    else:
        y = resample(x, tables, "sum")
    for mask in outside:
        y = apply("where", x.builder.constant(mask), extrapolation_value, y)
    return y
