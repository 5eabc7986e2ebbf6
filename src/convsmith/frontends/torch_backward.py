"""The decompositions under `torch.compile`, which state both passes in operators that convsmith has."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from convsmith.frontends import torch_norms
from convsmith.frontends.torch_gradients import max_pool_backward
from convsmith.frontends.torch_graphs import is_translated
from convsmith.ops.autograd.calls import Call, Layer
from convsmith.ops.autograd.derivatives import gradients
from convsmith.ops.autograd.recipe import padding_after
from convsmith.ops.directions import CONVOLUTION, INPUT_GRADIENT
from convsmith.ops.layout import plain_layout
from convsmith.runtime.torch_private import core_decompositions
from convsmith.settings import Options
from convsmith.spec.dtype import PRECISIONS, dtype_name

_TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def decompositions(options: Options, precision: str, trains: bool) -> dict[Any, Callable[..., Any]]:
    aten = torch.ops.aten
    table = {op: rule for op, rule in core_decompositions().items() if not is_translated(op)} | torch_norms.STATEFUL
    table[aten.convolution_backward.default] = partial(_convolution_backward, options, precision)
    table[aten.max_pool2d_with_indices_backward.default] = partial(max_pool_backward, 2)
    table[aten.max_pool3d_with_indices_backward.default] = partial(max_pool_backward, 3)
    table[aten.native_dropout.default] = _dropout
    return table | (torch_norms.FOR_GRADIENTS if trains else {})


def _dropout(x: Tensor, ratio: float, trains: bool | None) -> Any:
    """The mask does not depend on x, so PyTorch can draw it before the engine runs."""
    if trains is False or not 0 < ratio < 1:
        return NotImplemented
    order = sorted(range(x.ndim), key=lambda axis: -x.stride()[axis])
    mask = torch.ops.aten.bernoulli.p(
        torch.empty_permuted(x.shape, order, dtype=torch.bool, device=x.device), 1 - ratio
    )
    return x * mask * (1 / (1 - ratio)), mask


def _convolution_backward(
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
