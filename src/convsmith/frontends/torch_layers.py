"""PyTorch's convolution layers on convsmith's kernels."""

import warnings
from collections import Counter
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from convsmith.errors import InvalidProblem
from convsmith.frontends.torch_tf32 import rounds_to_tf32, warn_of_tf32
from convsmith.ops.call import convolve
from convsmith.ops.directions import TRANSPOSED
from convsmith.ops.layout import plain_layout
from convsmith.runtime.arrays.torch_tensors import autocast_type, is_autocast
from convsmith.runtime.torch_private import ConvLayer, is_exporting, jit_trace, output_padding, own_parameters
from convsmith.spec.dtype import PRECISIONS, checked_precision

ModuleT = TypeVar("ModuleT", bound=nn.Module)
_TYPE_OF = {name: getattr(torch, dtype.name) for name, dtype in PRECISIONS.items() if dtype}
_LAYOUTS = {dims: plain_layout(dims) for dims in (1, 2, 3)}


def _settings(layer: Any, input: Any) -> tuple[Any, ...] | None:
    """None for an export, a symbolic trace or the meta device. Those compute nothing, and get PyTorch's operator."""
    if is_exporting() or not isinstance(input, Tensor) or input.is_meta or jit_trace() is not None:
        return None
    precision = layer.precision if layer.precision == "full" else _precision_for(layer.precision, input)
    steps = (layer.stride, layer.padding, layer.dilation, layer.groups)
    dims = len(layer.kernel_size)
    return dims, *steps, layer.padding_mode, _LAYOUTS[dims], False, precision, None


def _precision_for(permitted: str, input: Tensor) -> str:
    """A layer's math mode is for one type, and autocast or `half()` may give it another."""
    dtype = (is_autocast(input) and autocast_type(input)) or input.dtype
    return permitted if dtype is _TYPE_OF[permitted] else "full"


class _Layer(ConvLayer):
    """It comes before PyTorch's own layer among a class's bases."""

    def __init__(self, *args: Any, precision: str = "full", **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.precision = checked_precision(precision)


class _Conv(_Layer):
    def forward(self, input: Tensor) -> Any:
        own = own_parameters(self)
        if "weight" in own and "bias" in own:
            return self._conv_forward(input, own["weight"], own["bias"])
        return super().forward(input)

    def _conv_forward(self, input: Tensor, weight: Any, bias: Tensor | None) -> Any:
        if (settings := _settings(self, input)) is None:
            return super()._conv_forward(input, weight, bias)
        return convolve(settings, input, weight, bias, None, None)


class _ConvTranspose(_Layer):
    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Any:
        if (settings := _settings(self, input)) is None:
            return super().forward(input, output_size)
        extra = self.output_padding if output_size is None else output_padding(self, input, output_size)
        return convolve((*settings, TRANSPOSED, extra), input, self.weight, self.bias, None, None)


class Conv1d(_Conv, nn.Conv1d):
    """`torch.nn.Conv1d`, with the `precision` of `convsmith.conv2d`."""


class Conv2d(_Conv, nn.Conv2d):
    """`torch.nn.Conv2d`, with the `precision` of `convsmith.conv2d`."""


class Conv3d(_Conv, nn.Conv3d):
    """`torch.nn.Conv3d`, with the `precision` of `convsmith.conv2d`."""


class ConvTranspose1d(_ConvTranspose, nn.ConvTranspose1d):
    """`torch.nn.ConvTranspose1d`, with the `precision` of `convsmith.conv2d`."""


class ConvTranspose2d(_ConvTranspose, nn.ConvTranspose2d):
    """`torch.nn.ConvTranspose2d`, with the `precision` of `convsmith.conv2d`."""


class ConvTranspose3d(_ConvTranspose, nn.ConvTranspose3d):
    """`torch.nn.ConvTranspose3d`, with the `precision` of `convsmith.conv2d`."""


_OURS = (Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d)
_SUBCLASSES: dict[type, type] = {given: ours for ours in _OURS for given in (ours, getattr(nn, ours.__name__))}


def convert(model: ModuleT, precision: str = "full") -> ModuleT:
    """Put the model's Conv1d, Conv2d, Conv3d and transposed layers on convsmith's kernels, in place.

    Only their class changes, so parameters, buffers, hooks, `state_dict` keys and optimisers stay as they are. A layer
    may be parametrized, as by a weight norm. Other subclasses may compute anything, so they stay, with a warning.
    """
    if not isinstance(model, nn.Module):
        raise InvalidProblem(f"model is a {type(model).__name__}; it must be a torch.nn.Module")
    checked_precision(precision)
    layers: list[Any] = []
    others = Counter[str]()
    for module in model.modules():
        if ours := _SUBCLASSES.get(plain := parametrize.type_before_parametrizations(module)):
            # A parametrized layer has a class of its own, with a property for each such tensor. Its copies share that.
            given = type(module)
            module.__class__ = ours if given is plain else type(given.__name__, (ours,), dict(vars(given)))
            layers.append(module)
        elif isinstance(module, ConvLayer) and not isinstance(module, _Layer):
            others[f"{plain.__module__}.{plain.__qualname__}"] += 1
    for layer in layers:
        layer.precision = precision
    for name, count in others.items():
        warnings.warn(
            f"convert leaves {count} x {name} to PyTorch, since a subclass may compute anything. "
            "torch.compile(model, backend='convsmith') and convsmith.compile reach the convolution inside it.",
            stacklevel=2,
        )
    # Reading a parametrized weight would compute it, and a spectral norm would then take a step of its iteration.
    weights = (weight for layer in layers for weight in layer.parameters())
    if precision not in ("tf32", "tf32x3") and any(map(rounds_to_tf32, weights)):
        warn_of_tf32("Pass precision='tf32' to do as it does. That does not apply under autocast.")
    return model
