"""Transposed convolution, and the two gradients of a convolution. Their keywords are those of `conv2d`."""

from collections.abc import Callable, Sequence
from typing import Any

from convsmith.errors import InvalidProblem
from convsmith.ops.call import convolve
from convsmith.ops.conv import Padding, Steps
from convsmith.ops.directions import INPUT_GRADIENT, TRANSPOSED, WEIGHT_GRADIENT


def conv_transpose2d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Steps = 1,
    padding: Padding = 0,
    output_padding: Steps = 0,
    groups: int = 1,
    dilation: Steps = 1,
    *,
    padding_mode: str = "zeros",
    layout: str = "NCHW",
    flip: bool = False,
    epilogue: str | Callable[[Any], Any] | None = None,
    precision: str = "full",
    out_dtype: Any = None,
    out: Any = None,
) -> Any:
    """2-D transposed convolution, as `torch.nn.functional.conv_transpose2d`: the adjoint of `conv2d`.

    Args:
        weight: C x K/groups x R x S for an input of C channels; C x R x S x K/groups in the layout "NHWC".
        padding: what is cropped from the result, in any of conv2d's forms. "same" multiplies the size by the stride.
        output_padding: an int or (h, w) to add at the result's end; below the stride or the dilation.
        padding_mode: other than with "zeros", what is cropped is added to the pixels that conv2d would pad it from.
    """
    settings = (2, stride, padding, dilation, groups, padding_mode, layout, flip, precision, out_dtype)
    return convolve((*settings, TRANSPOSED, output_padding), input, weight, bias, epilogue, out)


def conv_transpose1d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Steps = 1,
    padding: Padding = 0,
    output_padding: Steps = 0,
    groups: int = 1,
    dilation: Steps = 1,
    *,
    padding_mode: str = "zeros",
    layout: str = "NCHW",
    flip: bool = False,
    epilogue: str | Callable[[Any], Any] | None = None,
    precision: str = "full",
    out_dtype: Any = None,
    out: Any = None,
) -> Any:
    """1-D transposed convolution: `conv_transpose2d` without the height axis."""
    settings = (1, stride, padding, dilation, groups, padding_mode, layout, flip, precision, out_dtype)
    return convolve((*settings, TRANSPOSED, output_padding), input, weight, bias, epilogue, out)


def conv_transpose3d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Steps = 1,
    padding: Padding = 0,
    output_padding: Steps = 0,
    groups: int = 1,
    dilation: Steps = 1,
    *,
    padding_mode: str = "zeros",
    layout: str = "NCDHW",
    flip: bool = False,
    epilogue: str | Callable[[Any], Any] | None = None,
    precision: str = "full",
    out_dtype: Any = None,
    out: Any = None,
) -> Any:
    """3-D transposed convolution: `conv_transpose2d` with a depth before the height."""
    settings = (3, stride, padding, dilation, groups, padding_mode, layout, flip, precision, out_dtype)
    return convolve((*settings, TRANSPOSED, output_padding), input, weight, bias, epilogue, out)


def conv2d_input(
    input_size: Sequence[int],
    weight: Any,
    grad_output: Any,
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
    """The gradient of conv2d's input (dgrad), as `torch.nn.grad.conv2d_input`. It is of grad_output's kind.

    `input_size` is the input's shape. The other arguments are those of the forward call, but for `epilogue`,
    `out_dtype` and `out`, which apply to the gradient.
    """
    settings = (2, stride, padding, dilation, groups, padding_mode, layout, flip, precision, out_dtype)
    return convolve(
        (*settings, INPUT_GRADIENT, _shape("input_size", input_size)), grad_output, weight, None, epilogue, out
    )


def conv2d_weight(
    input: Any,
    weight_size: Sequence[int],
    grad_output: Any,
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
    """The gradient of conv2d's weight (wgrad), as `torch.nn.grad.conv2d_weight`. Every run gives the same bits.

    `weight_size` is the weight's shape. The other arguments are those of the forward call, but for `epilogue`,
    `out_dtype` and `out`, which apply to the gradient: `epilogue=lambda g: g + out` accumulates it.
    """
    settings = (2, stride, padding, dilation, groups, padding_mode, layout, flip, precision, out_dtype)
    return convolve(
        (*settings, WEIGHT_GRADIENT, _shape("weight_size", weight_size)), input, grad_output, None, epilogue, out
    )


def conv1d_input(
    input_size: Sequence[int],
    weight: Any,
    grad_output: Any,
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
    """The gradient of conv1d's input, as `torch.nn.grad.conv1d_input`. See `conv2d_input`."""
    settings = (1, stride, padding, dilation, groups, padding_mode, layout, flip, precision, out_dtype)
    return convolve(
        (*settings, INPUT_GRADIENT, _shape("input_size", input_size)), grad_output, weight, None, epilogue, out
    )


def conv1d_weight(
    input: Any,
    weight_size: Sequence[int],
    grad_output: Any,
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
    """The gradient of conv1d's weight, as `torch.nn.grad.conv1d_weight`. See `conv2d_weight`."""
    settings = (1, stride, padding, dilation, groups, padding_mode, layout, flip, precision, out_dtype)
    return convolve(
        (*settings, WEIGHT_GRADIENT, _shape("weight_size", weight_size)), input, grad_output, None, epilogue, out
    )


def conv3d_input(
    input_size: Sequence[int],
    weight: Any,
    grad_output: Any,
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
    """The gradient of conv3d's input, as `torch.nn.grad.conv3d_input`. See `conv2d_input`."""
    settings = (3, stride, padding, dilation, groups, padding_mode, layout, flip, precision, out_dtype)
    return convolve(
        (*settings, INPUT_GRADIENT, _shape("input_size", input_size)), grad_output, weight, None, epilogue, out
    )


def conv3d_weight(
    input: Any,
    weight_size: Sequence[int],
    grad_output: Any,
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
    """The gradient of conv3d's weight, as `torch.nn.grad.conv3d_weight`. See `conv2d_weight`."""
    settings = (3, stride, padding, dilation, groups, padding_mode, layout, flip, precision, out_dtype)
    return convolve(
        (*settings, WEIGHT_GRADIENT, _shape("weight_size", weight_size)), input, grad_output, None, epilogue, out
    )


def _shape(argument: str, given: Any) -> Any:
    if getattr(given, "ndim", 1) > 1:
        raise InvalidProblem(f"{argument} is an array; it must be a shape, so pass its .shape")
    return given
