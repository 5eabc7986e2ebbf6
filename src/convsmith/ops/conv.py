"""Forward convolution."""

from collections.abc import Callable, Sequence
from typing import Any

from convsmith.ops.call import convolve

Steps = int | Sequence[int]
Padding = int | str | Sequence[int | Sequence[int]]


def conv2d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Steps = 1,
    padding: Padding = 0,
    dilation: Steps = 1,
    groups: int = 1,
    *,
    padding_mode: str = "zeros",
    layout: str = "NCHW",
    flip: bool = False,
    epilogue: str | Callable[[Any], Any] | None = None,
    precision: str = "full",
    out_dtype: Any = None,
    out: Any = None,
) -> Any:
    """2-D convolution, as `torch.nn.functional.conv2d`. The result is of the input's kind and on its device.

    Args:
        input: N x C x H x W, or C x H x W for one image. Any strides.
        weight: K x C/groups x R x S, of the input's type. int8 and uint8 may be mixed.
        bias: K values of the input's type; for integers also int32, and for float8 also a wider float.
        stride: an int or (h, w).
        padding: an int, (h, w), ((top, bottom), (left, right)), "valid", or "same" (the odd pixel goes last).
        dilation: an int or (h, w).
        groups: how many independent convolutions the channels are divided into.
        padding_mode: "zeros", "reflect", "replicate" or "circular".
        layout: the order of the axes: "NCHW", or "NHWC" with K x R x S x C weights. The order in memory comes from
            the strides; a new result is channels-last if either operand is.
        flip: reverse the filter, for true convolution in place of correlation.
        epilogue: an activation's name, or a function to trace. It runs inside the kernel, after the bias.
        precision: the math mode: "full"; or the faster "tf32" or "tf32x3" for float32, and "half" for float16.
        out_dtype: the result's type; by default the input's, but int32 for integers and float16 for float8. Converting
            to an integer or float8 rounds half to even, and saturates.
        out: a writable view to fill and return. It may be an epilogue operand, but not overlap input or weight.

    Raises:
        InvalidProblem: the arguments do not fit together. Nothing has been launched or written.
    """
    settings = (2, stride, padding, dilation, groups, padding_mode, layout, flip, precision, out_dtype)
    return convolve(settings, input, weight, bias, epilogue, out)


def conv1d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Steps = 1,
    padding: Padding = 0,
    dilation: Steps = 1,
    groups: int = 1,
    *,
    padding_mode: str = "zeros",
    layout: str = "NCHW",
    flip: bool = False,
    epilogue: str | Callable[[Any], Any] | None = None,
    precision: str = "full",
    out_dtype: Any = None,
    out: Any = None,
) -> Any:
    """1-D convolution, as `torch.nn.functional.conv1d`: `conv2d` without the height axis.

    Uneven padding is ((left, right),). The layouts may also be spelled "NCW" and "NWC".
    """
    settings = (1, stride, padding, dilation, groups, padding_mode, layout, flip, precision, out_dtype)
    return convolve(settings, input, weight, bias, epilogue, out)


def conv3d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Steps = 1,
    padding: Padding = 0,
    dilation: Steps = 1,
    groups: int = 1,
    *,
    padding_mode: str = "zeros",
    layout: str = "NCDHW",
    flip: bool = False,
    epilogue: str | Callable[[Any], Any] | None = None,
    precision: str = "full",
    out_dtype: Any = None,
    out: Any = None,
) -> Any:
    """3-D convolution, as `torch.nn.functional.conv3d`: `conv2d` with a depth before the height.

    Uneven padding is ((front, back), (top, bottom), (left, right)), so a causal layer needs no padded copy. The layout
    is "NCDHW", or "NDHWC" with K x T x R x S x C weights.
    """
    settings = (3, stride, padding, dilation, groups, padding_mode, layout, flip, precision, out_dtype)
    return convolve(settings, input, weight, bias, epilogue, out)
