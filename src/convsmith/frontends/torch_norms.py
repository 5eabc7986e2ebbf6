"""The norms of a training step, in both passes, as reductions and arithmetic that the partitioner may recompute.

PyTorch has such decompositions too. These keep every statistic in the shape in which it broadcasts, so that no view
parts a reduction from what follows it, and they never merge an image's axes, so that any layout stays as it is.
They make no float of a size, since PyTorch turns an open one into a tensor on the CPU.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _shaped(parameter: Tensor | None, shape: Sequence[int]) -> Any:
    return None if parameter is None else parameter.reshape(shape)


def _normalised(x: Tensor, axes: Sequence[int], weight: Any, bias: Any, eps: float) -> tuple[Tensor, ...]:
    """With the mean, the deviation's reciprocal, and the variance."""
    variance, mean = torch.var_mean(_wide(x), list(axes), correction=0, keepdim=True)
    y = (x - mean) * (scale := (variance + eps).rsqrt())
    y = y if weight is None else y * weight
    return (y if bias is None else y + bias).to(x.dtype), mean, scale, variance


def _total(x: Tensor, axes: Sequence[int]) -> Tensor:
    """No axes mean none here, and not all."""
    return _wide(x).sum(list(axes), keepdim=True) if axes else _wide(x)


def _wanted(mask: Sequence[bool], like: Sequence[Any], *gradients: Tensor) -> tuple[Tensor | None, ...]:
    rows = zip(mask, like, gradients, strict=True)
    return tuple(each.reshape(own.shape).to(own.dtype) if is_wanted else None for is_wanted, own, each in rows)


def _by_channel(x: Tensor) -> tuple[list[int], list[int]]:
    """The shape of a batch norm's statistics, and the axes that they are taken over."""
    return [1, x.shape[1], *[1] * (x.ndim - 2)], [0, *range(2, x.ndim)]


def _batch_norm(x: Tensor, weight: Any, bias: Any, *rest: Any) -> Any:
    *running, training, momentum, eps = rest
    if not training:
        return NotImplemented
    shape, axes = _by_channel(x)
    y, mean, scale, variance = _normalised(x, axes, _shaped(weight, shape), _shaped(bias, shape), eps)
    terms = x.numel() // x.shape[1]
    updated = (
        (old.reshape(new.shape) * (1 - momentum) + new * momentum).to(old.dtype).flatten()
        for old, new in zip(running, (mean, variance * terms / (terms - 1)), strict=False)
    )
    return y, mean.flatten(), scale.flatten(), *updated


def _batch_norm_backward(gradient: Tensor, x: Tensor, weight: Any, *rest: Any) -> Any:
    (running_mean, running_variance, mean, scale, training, eps, mask), (shape, axes) = rest, _by_channel(x)
    if not training:
        mean, scale = _wide(running_mean), (_wide(running_variance) + eps).rsqrt()
    unit = (x - mean.reshape(shape)) * (scale := scale.reshape(shape))
    of_bias, of_weight = _total(gradient, axes), _total(gradient * unit, axes)
    terms = x.numel() // x.shape[1]
    of_unit = gradient - (unit * (of_weight / terms) + of_bias / terms) if training else gradient
    of_x = of_unit * scale if weight is None else of_unit * scale * weight.reshape(shape)
    like = mean if weight is None else weight
    return _wanted(mask, (x, like, like), of_x, of_weight, of_bias)


def _layer_norm(x: Tensor, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> Any:
    return _normalised(x, range(x.ndim - len(shape), x.ndim), weight, bias, eps)[:3]


def _layer_norm_backward(gradient: Tensor, x: Tensor, shape: Sequence[int], *rest: Any) -> Any:
    (mean, scale, weight, bias, mask), rows = rest, range(x.ndim - len(shape))
    unit, axes = (x - mean) * scale, list(range(len(rows), x.ndim))
    of_unit = _wide(gradient) if weight is None else _wide(gradient) * weight
    of_x = (of_unit - of_unit.mean(axes, keepdim=True) - unit * (of_unit * unit).mean(axes, keepdim=True)) * scale
    return _wanted(mask, (x, weight, bias), of_x, _total(gradient * unit, rows), _total(gradient, rows))


def _in_groups(x: Tensor, groups: int) -> tuple[Tensor, list[int]]:
    """Also gives the shape of a parameter."""
    grouped = x.reshape(x.shape[0], groups, x.shape[1] // groups, *x.shape[2:])
    return grouped, [1, *grouped.shape[1:3], *[1] * (x.ndim - 2)]


def _group_norm(x: Tensor, weight: Any, bias: Any, *rest: Any) -> Any:
    (grouped, shape), eps = _in_groups(x, rest[3]), rest[4]
    y, mean, scale, _ = _normalised(grouped, range(2, grouped.ndim), _shaped(weight, shape), _shaped(bias, shape), eps)
    return y.reshape(x.shape), mean.flatten(1), scale.flatten(1)


def _group_norm_backward(gradient: Tensor, x: Tensor, mean: Tensor, scale: Tensor, weight: Any, *rest: Any) -> Any:
    """One pass gathers two sums for each channel of each image. All the other sums follow from those."""
    groups, mask = rest[3:]
    (grouped, shape), gradient = _in_groups(x, groups), _in_groups(gradient, groups)[0]
    mean, scale = (each.reshape(x.shape[0], groups, *[1] * (x.ndim - 1)) for each in (mean, scale))
    unit, pixels = (grouped - mean) * scale, range(3, grouped.ndim)
    sums, factor = (_total(gradient * unit, pixels), _total(gradient, pixels)), _shaped(weight, shape)
    terms = x.numel() // (x.shape[0] * groups)
    slope, shift = (_total(each if factor is None else each * factor, [2]) / terms for each in sums)
    of_unit = gradient if factor is None else _wide(gradient) * factor
    of_x = (of_unit - (unit * slope + shift)) * scale
    like = sums[0][0].flatten() if weight is None else weight
    return _wanted(mask, (x, like, like), of_x, *(_total(each, [0]) for each in sums))


# Running statistics are updated without gradients too. The rest of these would only slow an engine that infers.
STATEFUL: dict[Any, Callable[..., Any]] = {aten._native_batch_norm_legit_functional.default: _batch_norm}
FOR_GRADIENTS: dict[Any, Callable[..., Any]] = {
    aten._native_batch_norm_legit.no_stats: _batch_norm,
    aten.native_batch_norm_backward.default: _batch_norm_backward,
    aten.native_layer_norm.default: _layer_norm,
    aten.native_layer_norm_backward.default: _layer_norm_backward,
    aten.native_group_norm.default: _group_norm,
    aten.native_group_norm_backward.default: _group_norm_backward,
}


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """PyTorch would copy the input to row-major, to make a batch norm of it. Autocast leaves its type alone."""
    if running_mean is not None or not use_input_stats or (bias is not None and weight is None):
        return torch.nn.functional.instance_norm(
            input, running_mean, running_var, weight, bias, use_input_stats, momentum, eps
        )
    shape = _by_channel(input)[0]
    return _InstanceNorm.apply(input, weight, bias, eps, shape)  # type: ignore[no-any-return,no-untyped-call]


class _InstanceNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Any, bias: Any, eps: float, shape: list[int]) -> Tensor:
        y, mean, scale, _ = _normalised(x, range(2, x.ndim), _shaped(weight, shape), _shaped(bias, shape), eps)
        ctx.save_for_backward(x, mean, scale, weight)
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        x, mean, scale, weight = ctx.saved_tensors
        sizes = (None, None, None, x.shape[1], ctx.needs_input_grad[:3])
        return *_group_norm_backward(gradient, x, mean, scale, weight, *sizes), None, None
