"""How ONNX describes the windows of a convolution or a pool."""

from collections.abc import Sequence
from dataclasses import replace

from convsmith.errors import InvalidProblem
from convsmith.graph.operators.table import chosen
from convsmith.spec.problem import Axis

Sizes = Sequence[int] | None
_LIMIT = 2**30


def window_axes(
    sizes: Sequence[int],
    taps: Sequence[int],
    strides: Sizes,
    dilations: Sizes,
    pads: Sizes,
    auto_pad: str,
    overhangs: bool = False,
) -> list[Axis]:
    """With `overhangs`, a window may reach past the padding by less than a stride."""
    rank = len(sizes)
    strides, dilations, pads = strides or [1] * rank, dilations or [1] * rank, pads or [0] * 2 * rank
    if not rank or {len(taps), len(strides), len(dilations), len(pads) / 2} != {rank}:
        raise InvalidProblem(f"its window, strides, dilations and pads do not all suit {rank} spatial axes")
    if not all(0 < n < _LIMIT for n in (*taps, *strides, *dilations)) or not all(0 <= n < _LIMIT for n in pads):
        raise InvalidProblem(
            "its window, strides and dilations must be positive, its pads not negative, all below 2^30"
        )
    odd_pixel_first = chosen("auto_pad", auto_pad, {"NOTSET": None, "VALID": None, "SAME_UPPER": 0, "SAME_LOWER": 1})
    axes = []
    for values in zip(sizes, taps, strides, dilations, pads[:rank], pads[rank:], strict=True):
        axis = Axis(*values) if auto_pad == "NOTSET" else Axis(*values[:4])
        if odd_pixel_first is not None:
            total = max((axis.size - 1) // axis.stride * axis.stride + axis.extent - axis.size, 0)
            before = (total + odd_pixel_first) // 2
            axis = replace(axis, before=before, after=total - before)
        if axis.extent > axis.padded + overhangs * (axis.stride - 1):
            raise InvalidProblem(f"its window spans {axis.extent}, but the padded input has only {axis.padded}")
        axes.append(axis)
    return axes
