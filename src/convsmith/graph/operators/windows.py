"""How ONNX describes the windows of a convolution or a pool."""

from collections.abc import Sequence
from dataclasses import replace

from convsmith.errors import InvalidProblem
from convsmith.graph.operator_table import chosen
from convsmith.spec.conv import Axis
from convsmith.spec.sizes import most

Sizes = Sequence[int] | None
_LIMIT = 2**30
_ODD_PIXEL_FIRST = {"NOTSET": None, "VALID": None, "SAME_UPPER": 0, "SAME_LOWER": 1}


def _as_given(
    sizes: Sequence[int], taps: Sequence[int], strides: Sizes, dilations: Sizes, pads: Sizes, auto_pad: str
) -> list[Axis]:
    rank = len(sizes)
    strides, dilations, pads = strides or [1] * rank, dilations or [1] * rank, pads or [0] * 2 * rank
    if not rank or {len(taps), len(strides), len(dilations), len(pads) / 2} != {rank}:
        raise InvalidProblem(f"its window, strides, dilations and pads do not all suit {rank} spatial axes")
    if not all(0 < n < _LIMIT for n in (*taps, *strides, *dilations)) or not all(0 <= n < _LIMIT for n in pads):
        raise InvalidProblem(
            "its window, strides and dilations must be positive, its pads not negative, all below 2^30"
        )
    rows = zip(sizes, taps, strides, dilations, pads[:rank], pads[rank:], strict=True)
    return [Axis(*values) if auto_pad == "NOTSET" else Axis(*values[:4]) for values in rows]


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
    odd_pixel_first, axes = chosen("auto_pad", auto_pad, _ODD_PIXEL_FIRST), []
    for axis in _as_given(sizes, taps, strides, dilations, pads, auto_pad):
        if odd_pixel_first is not None:
            total = most((axis.size - 1) // axis.stride * axis.stride + axis.extent - axis.size, 0)
            before = (total + odd_pixel_first) // 2
            axis = replace(axis, before=before, after=total - before)
        if axis.extent > axis.padded + (axis.stride - 1 if overhangs else 0):
            raise InvalidProblem(f"its window spans {axis.extent}, but the padded input has only {axis.padded}")
        axes.append(axis)
    return axes


def transposed_axes(
    sizes: Sequence[int],
    taps: Sequence[int],
    strides: Sizes,
    dilations: Sizes,
    pads: Sizes,
    auto_pad: str,
    output_padding: Sizes,
    output_shape: Sizes,
) -> list[Axis]:
    """A given or "same" shape overrides the pads. What it crops goes evenly from both ends; what it adds goes last."""
    rank, is_same = len(sizes), chosen("auto_pad", auto_pad, _ODD_PIXEL_FIRST) is not None
    extras, axes = output_padding or [0] * rank, []
    if len(extras) != rank or (output_shape and len(output_shape) not in (rank, rank + 2)):
        raise InvalidProblem(f"its output_padding and output_shape do not suit {rank} spatial axes")
    for index, axis in enumerate(_as_given(sizes, taps, strides, dilations, pads, auto_pad)):
        bare, choices = (axis.size - 1) * axis.stride + axis.extent, max(axis.stride, axis.dilation)
        whole, before = bare + extras[index], axis.before
        if not 0 <= extras[index] < choices:
            least = bare - axis.before - axis.after
            raise InvalidProblem(
                f"its output_padding is {list(extras)}; on spatial axis {index} it must be 0 to {choices - 1}, "
                f"for a size of {least} to {least + choices - 1}"
            )
        size = whole - axis.before - axis.after
        if output_shape or is_same:
            size = output_shape[index - rank] if output_shape else axis.size * axis.stride
            before = (max(whole - size, 0) + (0 if auto_pad == "SAME_UPPER" else 1)) // 2
        if not 0 < size < _LIMIT:
            raise InvalidProblem(f"its result would have size {size} on spatial axis {index}; uncropped it has {whole}")
        axes.append(replace(axis, size=size, before=before).transposed(axis.size))
    return axes
