"""PyTorch's convolution layers on convsmith's kernels."""

from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from convsmith.errors import InvalidProblem
from convsmith.frontends.torch_tf32 import rounds_to_tf32, warn_of_tf32
from convsmith.ops.arguments import PRECISIONS
from convsmith.ops.call import convolve
from convsmith.ops.directions import TRANSPOSED
from convsmith.runtime.arrays.torch_tensors import autocast_type, is_autocast, jit_trace

ModuleT = TypeVar("ModuleT", bound=nn.Module)
_TYPE_OF = {name: getattr(torch, types[0].name) for name, types in PRECISIONS.items() if name != "full"}


def _checked(precision: Any) -> str:
    if not isinstance(precision, str) or precision not in PRECISIONS:
        raise InvalidProblem(f"precision is {precision!r}; it must be one of {', '.join(map(repr, PRECISIONS))}")
    return precision


def _settings(layer: Any, input: Tensor) -> tuple[Any, ...]:
    """A layer's precision is for one type, and autocast or `half()` may give it another."""
    precision = layer.precision
    if (
        precision != "full"
        and ((is_autocast(input) and autocast_type(input)) or input.dtype) is not _TYPE_OF[precision]
    ):
        precision = "full"
    return (
        2,
        layer.stride,
        layer.padding,
        layer.dilation,
        layer.groups,
        layer.padding_mode,
        "NCHW",
        False,
        precision,
        None,
    )


def _is_only_described(input: Any) -> bool:
    """An export, a symbolic trace and the meta device compute nothing. They get PyTorch's operator, which all know."""
    exporting = getattr(torch.compiler, "_is_exporting_flag", False)
    return exporting or not isinstance(input, Tensor) or input.is_meta or jit_trace() is not None


class Conv2d(nn.Conv2d):
    """`torch.nn.Conv2d`, with the `precision` of `convsmith.conv2d`."""

    def __init__(self, *args: Any, precision: str = "full", **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.precision = _checked(precision)

    def forward(self, input: Tensor) -> Any:
        own = self._parameters  # a module's attributes are found only after a failed look-up, which is slow
        if "weight" in own and "bias" in own:
            return self._conv_forward(input, own["weight"], own["bias"])
        return super().forward(input)

    def _conv_forward(self, input: Tensor, weight: Any, bias: Tensor | None) -> Any:
        if _is_only_described(input):
            return super()._conv_forward(input, weight, bias)
        return convolve(_settings(self, input), input, weight, bias, None, None)


class ConvTranspose2d(nn.ConvTranspose2d):
    """`torch.nn.ConvTranspose2d`, with the `precision` of `convsmith.conv2d`."""

    def __init__(self, *args: Any, precision: str = "full", **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.precision = _checked(precision)

    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Any:
        if _is_only_described(input):
            return super().forward(input, output_size)
        steps: Any = (self.stride, self.padding, self.kernel_size, 2, self.dilation)
        extra = self.output_padding if output_size is None else tuple(self._output_padding(input, output_size, *steps))
        return convolve((*_settings(self, input), TRANSPOSED, extra), input, self.weight, self.bias, None, None)


_SUBCLASSES: dict[type, type] = {nn.Conv2d: Conv2d, nn.ConvTranspose2d: ConvTranspose2d}
_SUBCLASSES |= {ours: ours for ours in _SUBCLASSES.values()}


def convert(model: ModuleT, precision: str = "full") -> ModuleT:
    """Put the model's layers of exactly the types Conv2d and ConvTranspose2d on convsmith's kernels, in place.

    Only their class changes, so parameters, buffers, hooks, `state_dict` keys and optimisers stay as they are.
    """
    if not isinstance(model, nn.Module):
        raise InvalidProblem(f"model is a {type(model).__name__}; it must be a torch.nn.Module")
    _checked(precision)
    layers: list[Any] = [module for module in model.modules() if type(module) in _SUBCLASSES]
    for layer in layers:
        layer.__class__, layer.precision = _SUBCLASSES[type(layer)], precision
    if precision not in ("tf32", "tf32x3") and any(rounds_to_tf32(layer.weight) for layer in layers):
        warn_of_tf32("That does not apply under autocast.")
    return model
