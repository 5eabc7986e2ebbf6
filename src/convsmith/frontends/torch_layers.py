"""PyTorch's convolution layers on convsmith's kernels."""

from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from convsmith.errors import InvalidProblem
from convsmith.frontends.torch_tf32 import rounds_to_tf32, warn_of_tf32
from convsmith.ops.call import convolve
from convsmith.ops.directions import TRANSPOSED
from convsmith.runtime.arrays.torch_tensors import autocast_type, is_autocast
from convsmith.runtime.torch_private import is_exporting, jit_trace, output_padding, own_parameters
from convsmith.spec.dtype import PRECISIONS, checked_precision

ModuleT = TypeVar("ModuleT", bound=nn.Module)
_TYPE_OF = {name: getattr(torch, dtype.name) for name, dtype in PRECISIONS.items() if dtype}


def _settings(layer: Any, input: Any) -> tuple[Any, ...] | None:
    """None for an export, a symbolic trace or the meta device. Those compute nothing, and get PyTorch's operator."""
    if is_exporting() or not isinstance(input, Tensor) or input.is_meta or jit_trace() is not None:
        return None
    precision = layer.precision if layer.precision == "full" else _precision_for(layer.precision, input)
    steps = (layer.stride, layer.padding, layer.dilation, layer.groups)
    return 2, *steps, layer.padding_mode, "NCHW", False, precision, None


def _precision_for(permitted: str, input: Tensor) -> str:
    """A layer's math mode is for one type, and autocast or `half()` may give it another."""
    dtype = (is_autocast(input) and autocast_type(input)) or input.dtype
    return permitted if dtype is _TYPE_OF[permitted] else "full"


class Conv2d(nn.Conv2d):
    """`torch.nn.Conv2d`, with the `precision` of `convsmith.conv2d`."""

    def __init__(self, *args: Any, precision: str = "full", **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.precision = checked_precision(precision)

    def forward(self, input: Tensor) -> Any:
        own = own_parameters(self)
        if "weight" in own and "bias" in own:
            return self._conv_forward(input, own["weight"], own["bias"])
        return super().forward(input)

    def _conv_forward(self, input: Tensor, weight: Any, bias: Tensor | None) -> Any:
        if (settings := _settings(self, input)) is None:
            return super()._conv_forward(input, weight, bias)
        return convolve(settings, input, weight, bias, None, None)


class ConvTranspose2d(nn.ConvTranspose2d):
    """`torch.nn.ConvTranspose2d`, with the `precision` of `convsmith.conv2d`."""

    def __init__(self, *args: Any, precision: str = "full", **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.precision = checked_precision(precision)

    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Any:
        if (settings := _settings(self, input)) is None:
            return super().forward(input, output_size)
        extra = self.output_padding if output_size is None else output_padding(self, input, output_size)
        return convolve((*settings, TRANSPOSED, extra), input, self.weight, self.bias, None, None)


_SUBCLASSES: dict[type, type] = {nn.Conv2d: Conv2d, nn.ConvTranspose2d: ConvTranspose2d}
_SUBCLASSES |= {ours: ours for ours in _SUBCLASSES.values()}


def convert(model: ModuleT, precision: str = "full") -> ModuleT:
    """Put the model's layers of exactly the types Conv2d and ConvTranspose2d on convsmith's kernels, in place.

    Only their class changes, so parameters, buffers, hooks, `state_dict` keys and optimisers stay as they are.
    """
    if not isinstance(model, nn.Module):
        raise InvalidProblem(f"model is a {type(model).__name__}; it must be a torch.nn.Module")
    checked_precision(precision)
    layers: list[Any] = [module for module in model.modules() if type(module) in _SUBCLASSES]
    for layer in layers:
        layer.__class__, layer.precision = _SUBCLASSES[type(layer)], precision
    if precision not in ("tf32", "tf32x3") and any(rounds_to_tf32(layer.weight) for layer in layers):
        warn_of_tf32("Pass precision='tf32' to do as it does. That does not apply under autocast.")
    return model
