"""PyTorch's arguments as the attributes of our operators, for modules and for traced functions alike."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from convsmith.errors import InvalidProblem
from convsmith.graph.operator_table import chosen
from convsmith.spec.sizes import as_size, same_number

_PADDINGS = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}
_ENDLESS = 1e30  # a scale under which every output lies at the start
INTERPOLATIONS = {
    "nearest": 0,
    "nearest-exact": 0.5,
    "linear": None,
    "bilinear": None,
    "trilinear": None,
    "bicubic": None,
}


def per_axis(argument: str, value: Any, dims: int) -> list[int]:
    entries = np.atleast_1d(value)
    if entries.dtype.kind not in "iu" or entries.shape not in ((1,), (dims,)):
        raise InvalidProblem(f"{argument} is {value!r}; it must be an integer, or {dims} of them")
    return [int(entry) for entry in np.resize(entries, dims)]


def pool_attributes(dims: int, size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: Any) -> dict[str, Any]:
    return {
        "kernel_shape": per_axis("kernel_size", size, dims),
        "strides": per_axis("stride", size if stride is None or not np.size(stride) else stride, dims),
        "pads": per_axis("padding", padding, dims) * 2,
        "dilations": per_axis("dilation", dilation, dims),
        "ceil_mode": int(ceil_mode),
    }


def padding_of(sides: Sequence[int], mode: str, value: float | None = None) -> dict[str, Any]:
    return {
        "pads": [as_size(side) for side in (*sides[::2], *sides[1::2])],
        "axes": [-1 - axis for axis in range(len(sides) // 2)],
        "value": value if isinstance(value, int) else float(value or 0),
        "mode": chosen("mode", mode, _PADDINGS),
    }


def interpolation(
    shape: Sequence[int], sizes: list[int], scales: list[float] | None, mode: str, align_corners: bool, antialias: bool
) -> tuple[str, dict[str, Any]]:
    """The operator and its attributes, for the last axes."""
    if (offset := chosen("mode", mode, INTERPOLATIONS)) is not None:
        return "Nearest", {"sizes": sizes, "scales": scales, "offset": offset}
    if scales and (antialias or mode != "bicubic"):  # an axis that keeps its length is copied, whatever its scale
        scales = [1.0 if same_number(old, new) else scale for old, new, scale in zip(shape, sizes, scales, strict=True)]
    if antialias and align_corners:  # PyTorch then takes only its scale from the corners, and still centres the pixels
        scales = [
            (new - 1) / (old - 1) if old > 1 and new > 1 else _ENDLESS for old, new in zip(shape, sizes, strict=True)
        ]
        align_corners = False
    return "Resize", {
        "axes": list(range(-len(sizes), 0)),
        "sizes": sizes,
        "scales": None if align_corners else scales,
        "mode": "cubic" if mode == "bicubic" else "linear",
        "coordinate_transformation_mode": "align_corners" if align_corners else "half_pixel",
        **({"antialias": 1, "exclude_outside": 1, "cubic_coeff_a": -0.5} if antialias else {}),
    }
