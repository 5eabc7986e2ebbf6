"""Keeps `interpolate` whole under `torch.compile`, which would otherwise spell it out in gathers before we see it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional

from convsmith.frontends.torch_gradients import adjoint
from convsmith.frontends.torch_operators import Scope, translates
from convsmith.graph.operators.translations import INTERPOLATIONS, interpolation
from convsmith.ops.trace_network import Traced


def _in_pytorch(
    x: torch.Tensor, sizes: list[int], scales: list[float] | None, mode: str, aligned: bool | None, antialias: bool
) -> torch.Tensor:
    y: torch.Tensor = functional.interpolate(x, None if scales else sizes, scales, mode, aligned, antialias=antialias)
    return y


_whole = torch.library.custom_op("convsmith::interpolate", _in_pytorch, mutates_args=())
_whole.register_fake(_in_pytorch)


def _gradient_in_pytorch(gradient: torch.Tensor, shape: Sequence[int], *arguments: Any) -> Any:
    return torch.func.vjp(lambda x: _in_pytorch(x, *arguments), gradient.new_zeros(shape))[1](gradient)[0].contiguous()


_gradient = torch.library.custom_op(
    "convsmith::interpolate_gradient",
    _gradient_in_pytorch,
    mutates_args=(),
    schema="(Tensor gradient, SymInt[] shape, SymInt[] sizes, float[]? scales, str mode, bool? aligned, bool antialias)"
    " -> Tensor",
)
_gradient.register_fake(lambda gradient, shape, *_: gradient.new_empty(shape))
_whole.register_autograd(
    lambda ctx, gradient: (_gradient(gradient, *ctx.arguments), *[None] * 5),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "arguments", (inputs[0].shape, *inputs[1:])),
)


@translates("convsmith.interpolate_gradient")
def _gradient_translation(s: Scope, gradient: Traced, shape: list[int], sizes: list[int], *rest: Any) -> Traced:
    scales, mode, aligned, antialias = rest
    return adjoint(s, gradient, len(sizes), *interpolation(shape[2:], sizes, scales, mode, bool(aligned), antialias))


@translates("convsmith.interpolate")
def _translation(
    s: Scope, x: Traced, sizes: list[int], scales: list[float] | None, mode: str, aligned: bool | None, antialias: bool
) -> Traced:
    operator, attributes = interpolation(x.shape[2:], sizes, scales, mode, bool(aligned), antialias)
    return s(operator, x, **attributes)


def interpolate(
    input: torch.Tensor,
    size: int | list[int] | None = None,
    scale_factor: float | list[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> torch.Tensor:
    """PyTorch's own result gives the shape and the type, and is then dropped as dead code."""
    like: torch.Tensor = functional.interpolate(
        input, size, scale_factor, mode, align_corners, recompute_scale_factor, antialias
    )
    scales = None
    if scale_factor is not None and not recompute_scale_factor:
        scales = list(scale_factor) if isinstance(scale_factor, list | tuple) else [scale_factor] * (input.ndim - 2)
    plain = all(isinstance(scale, int | float) for scale in scales or ()) and like.is_floating_point()
    if mode not in INTERPOLATIONS or not plain:
        return like
    y: torch.Tensor = _whole(
        input.to(like.dtype), list(like.shape[2:]), scales and list(map(float, scales)), mode, align_corners, antialias
    )
    return y
