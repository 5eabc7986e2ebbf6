"""The backward pass of `torch.compile`: its convolutions become convsmith's operators, and the rest stays PyTorch's."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from convsmith.ops.autograd.calls import Call, Layer
from convsmith.ops.autograd.derivatives import gradients
from convsmith.ops.autograd.recipe import padding_after
from convsmith.ops.directions import CONVOLUTION, INPUT_GRADIENT
from convsmith.ops.layout import plain_layout
from convsmith.settings import Options
from convsmith.spec.dtype import PRECISIONS, dtype_name

_TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def convolution_backward(
    options: Options,
    precision: str,
    gradient: Tensor,
    input: Tensor,
    weight: Tensor,
    _: Any,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    wanted: Sequence[bool],
) -> Any:
    """A decomposition of ATen's operator of that name."""
    if input.dtype not in _TYPES or input.device.type not in ("cpu", "cuda"):
        return NotImplemented
    is_row, dims = input.ndim == 3, max(input.ndim - 2, 2)

    def per_axis(values: Sequence[int], height: int) -> tuple[int, ...]:
        """ATen takes one value for all axes too."""
        given = tuple(map(int, values))
        return (height, *given) if is_row else given * (dims // len(given))

    if is_row:
        gradient, input, weight = (tensor.unsqueeze(2) for tensor in (gradient, input, weight))
    steps, sides = per_axis(stride, 1), tuple((side, side) for side in per_axis(padding, 0))
    permitted = precision if str(PRECISIONS[precision]) == dtype_name(input.dtype) else "full"
    layer = Layer(dims, steps, sides, per_axis(dilation, 1), int(groups), "zeros", plain_layout(dims), False, permitted)
    call = Call(layer, options, INPUT_GRADIENT if transposed else CONVOLUTION, input.dtype, (), (), is_kept=False)

    # An output_padding of a whole stride or more leaves room for further windows.
    more = [extra // step if transposed else 0 for extra, step in zip(per_axis(output_padding, 0), steps, strict=True)]
    padded = torch.nn.functional.pad(input, padding_after(more)) if any(more) else input
    of_input, of_weight, of_bias = gradients(call, padded, weight, weight, gradient, wanted)
    if of_input is not None and any(more):
        of_input = of_input[tuple(map(slice, input.shape))]
    return (*(each.squeeze(2) if is_row and each is not None else each for each in (of_input, of_weight)), of_bias)
