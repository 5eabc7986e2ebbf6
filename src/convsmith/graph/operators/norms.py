"""Normalisations and softmax. They are written as reductions and arithmetic, which the passes fuse."""

from collections.abc import Sequence

import numpy as np

from convsmith.errors import InvalidProblem
from convsmith.graph.operator_table import chosen, operator
from convsmith.graph.operators.arithmetic import equal, floating, magnitude
from convsmith.graph.operators.tap_tables import positions, spread
from convsmith.graph.tensor import Taps, Tensor, apply, resample
from convsmith.graph.views import Reshape
from convsmith.spec.dtype import DType


def _by_channel(values: Tensor, x: Tensor) -> Tensor:
    if x.rank < 2 or values.shape != x.shape[1 : 1 + max(values.rank, 1)]:
        raise InvalidProblem(f"a parameter has shape {values.shape}; an input of {x.shape} needs one for each channel")
    return values.reshape(1, *values.shape, *[1] * (x.rank - 1 - values.rank))


def _affine(y: Tensor, scale: Tensor | None, bias: Tensor | None, like: Tensor) -> Tensor:
    y = y if scale is None else y * scale
    y = y if bias is None else y + bias
    if y.shape != like.shape:
        raise InvalidProblem(f"its scale and bias do not broadcast to its input's shape, {like.shape}")
    return y.cast(like.dtype)


def _standardised(x: Tensor, axes: Sequence[int], epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """With the mean, and the deviation's reciprocal. Each use subtracts anew, so no difference is stored."""
    mean = floating(x).mean(axes)
    centred = x.upcast() - mean
    scale = apply("rsqrt", (centred * centred).mean(axes) + epsilon)
    return (x - mean) * scale, mean, scale


@operator("BatchNormalization")
def batch_norm(
    x: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Tensor | tuple[Tensor, ...]:
    """`training_mode` takes the batch's own statistics, as networks that standardise their weights do."""
    if training_mode:
        axes = [0, *range(2, x.rank)]
        y, own_mean, _ = _standardised(x, axes, epsilon)
        centred = x.upcast() - own_mean
        running = (
            (old * momentum + new.reshape(*old.shape) * (1 - momentum)).cast(old.dtype)
            for old, new in ((mean, own_mean), (variance, (centred * centred).mean(axes)))
        )
        return _affine(y, scale and _by_channel(scale, x), bias and _by_channel(bias, x), x), *running
    factor = apply("rsqrt", _by_channel(floating(variance), x).upcast() + epsilon)
    if scale is not None:
        factor = factor * _by_channel(scale, x)
    return _affine(floating(x).upcast() - _by_channel(mean, x), factor, bias and _by_channel(bias, x), x)


@operator("LayerNormalization")
def layer_norm(
    x: Tensor,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Tensor, Tensor, Tensor]:
    y, mean, factor = _standardised(x, range(x.axis(axis), x.rank), epsilon)
    return _affine(y, scale, bias, x), mean, factor


@operator("GroupNormalization")
def group_norm(
    x: Tensor,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    """Opset 18 has a scale and a bias for each group, and later ones for each channel."""
    if x.rank < 2 or num_groups < 1 or x.shape[1] % num_groups:
        raise InvalidProblem(f"the channels of shape {x.shape} do not form {num_groups} groups")
    grouped = x.reshape(x.shape[0], num_groups, x.shape[1] // num_groups, *x.shape[2:])
    scale, bias = (
        each and _by_channel(each if each.shape == (num_groups,) else each.reshape(*grouped.shape[1:3]), grouped)
        for each in (scale, bias)
    )
    return _affine(_standardised(grouped, range(2, grouped.rank), epsilon)[0], scale, bias, grouped).reshape(*x.shape)


@operator("InstanceNormalization")
def instance_norm(x: Tensor, scale: Tensor | None = None, bias: Tensor | None = None, epsilon: float = 1e-5) -> Tensor:
    grouped = _in_groups(x)
    y = _standardised(grouped, range(2, grouped.rank), epsilon)[0]
    y = _affine(y, scale and _by_channel(scale, grouped), bias and _by_channel(bias, grouped), grouped)
    return y.reshape(*x.shape)


def _in_groups(x: Tensor) -> Tensor:
    """Exporters spell a group norm as an instance norm of N x groups x the rest, which no channels-last tensor can be.

    This gives the channels of a group and the pixels their own axes again.
    """
    node = x.value.producer
    if not (node and isinstance(node.op, Reshape) and x.rank == 3 and len(shape := node.inputs[0].shape) > 2):
        return x
    is_grouped = shape[0] == x.shape[0] and shape[1] % x.shape[1] == 0
    return x.reshape(*x.shape[:2], shape[1] // x.shape[1], *shape[2:]) if is_grouped else x


@operator("LRN")
def local_response_norm(x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Tensor:
    if size < 1:
        raise InvalidProblem(f"size is {size}; it must be positive")
    wide, channels = floating(x).upcast(), x.shape[x.axis(1)]
    window = spread(positions(x, channels, DType.float64), size) - (size - 1) // 2
    energy = resample(wide * wide, [Taps(1, channels, window, window * 0 + alpha / size)], "sum")
    return (x * apply("power", energy + bias, -beta)).cast(x.dtype)


@operator("LpNormalization")
def lp_norm(x: Tensor, axis: int = -1, p: int = 2) -> Tensor:
    wide = floating(x).upcast()
    total = chosen("p", p, {1: magnitude(wide), 2: wide * wide}).reduce("sum", [axis])
    norm = apply("sqrt", total) if p == 2 else total
    return (x / apply("where", equal(norm, 0), 1, norm)).cast(x.dtype)


def _softmax_parts(x: Tensor, axis: int, flattens: int, zeroes: int = 0) -> tuple[Tensor, Tensor]:
    """The input less its maximum, and the sum of the exponentials. Before opset 13 the axes from `axis` on are one."""
    axes = range(x.axis(axis), x.rank) if flattens else [axis]
    greatest = floating(x).reduce("maximum", axes)
    if zeroes:
        greatest = apply("where", equal(greatest, -np.inf), 0, greatest)
    total = apply("exp", x - greatest).reduce("sum", axes)
    return x - greatest, apply("where", equal(total, 0), 1, total) if zeroes else total


@operator("Softmax")
def softmax(x: Tensor, axis: int = -1, flattens: int = 0, zeroes: int = 0) -> Tensor:
    """`zeroes` is our own: a row that is all minus infinity gives zeros, and not NaN."""
    shifted, total = _softmax_parts(x, axis, flattens, zeroes)
    result = (apply("exp", shifted) * apply("divide", 1, total)).cast(x.dtype)
    if x.rank > 1 and x.axis(axis) == x.rank - 1:
        x.builder.softmaxes[result.value] = (x.value, bool(zeroes))
    return result


@operator("LogSoftmax")
def log_softmax(x: Tensor, axis: int = -1, flattens: int = 0) -> Tensor:
    shifted, total = _softmax_parts(x, axis, flattens)
    return (shifted - apply("log", total)).cast(x.dtype)
