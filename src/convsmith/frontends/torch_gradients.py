"""The translations that only a training step needs: the gradients of pools and pads."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from convsmith.frontends.torch_operators import TRANSLATIONS, Scope, Translation, registering
from convsmith.graph.operators.gradients import choice_type
from convsmith.graph.operators.translations import padding_of, pool_attributes
from convsmith.ops.trace_network import Traced
from convsmith.spec.functions import GELU_CUBIC, GELU_SCALE

GRADIENTS: dict[str, Translation] = {"copy_": TRANSLATIONS["copy"]}  # the splitter has the result written in place
translates = registering(GRADIENTS)


def adjoint(s: Scope, gradient: Traced, dims: int, operator: str, attributes: dict[str, Any]) -> Traced:
    """The operator works on the last `dims` axes, perhaps of one image without a batch axis."""
    ones = [1] * (dims + 2 - gradient.ndim)
    batched = gradient.reshape(*ones, *gradient.shape)
    return s("Adjoint", batched, of=operator, shape=[*ones, *s.shape], attributes=attributes).reshape(s.shape)


def _register_for(dims: int) -> None:
    def of_a_pad(mode: str) -> Translation:
        return lambda s, gradient, _, sides: adjoint(s, gradient, dims, "Pad", padding_of(sides, mode))

    def average_pool(s: Scope, gradient: Traced, _: Traced, *rest: Any) -> Traced:
        size, stride, padding, ceil, padded, divisor = rest
        windows = pool_attributes(dims, size, stride, padding, 1, ceil)
        return adjoint(
            s, gradient, dims, "AveragePool", windows | {"count_include_pad": int(padded), "divisor": divisor}
        )

    def adaptive_pool(s: Scope, gradient: Traced, _: Traced) -> Traced:
        return adjoint(s, gradient, dims, "AdaptivePool", {"sizes": list(gradient.shape[-dims:]), "average": 1})

    GRADIENTS[f"reflection_pad{dims}d_backward"] = of_a_pad("reflect")
    GRADIENTS[f"replication_pad{dims}d_backward"] = of_a_pad("replicate")
    if dims > 1:
        GRADIENTS[f"avg_pool{dims}d_backward"] = average_pool
        GRADIENTS[f"_adaptive_avg_pool{dims}d_backward"] = adaptive_pool


for _dims in (1, 2, 3):
    _register_for(_dims)


@translates("gelu_backward")
def _gelu_backward(s: Scope, gradient: Traced, x: Traced, approximate: str) -> Traced:
    if approximate == "none":
        return gradient * s("Apply", x, function="gelu_slope")
    x = x if x.dtype == "float64" else s("Cast", x, to="float32")
    square = x * x
    gate = s("Sigmoid", x * (2 * GELU_SCALE + 2 * GELU_SCALE * GELU_CUBIC * square))
    return gradient * (gate + x * gate * (1 - gate) * (2 * GELU_SCALE + 6 * GELU_SCALE * GELU_CUBIC * square))


def adaptive_average(input: Tensor, output_size: Any) -> Tensor:
    """PyTorch restrides a global average in place, and the gradient of that is beyond an engine."""
    is_global = output_size in (1, (1, 1), [1, 1])
    return input.mean((-2, -1), keepdim=True) if is_global else functional.adaptive_avg_pool2d(input, output_size)


def adaptive_volume_average(input: Tensor, output_size: Any) -> Tensor:
    is_global = output_size in (1, (1, 1, 1), [1, 1, 1])
    return input.mean((-3, -2, -1), keepdim=True) if is_global else functional.adaptive_avg_pool3d(input, output_size)


# ---- Max pools. PyTorch scatters by eight-byte indices, and these gather by one byte. Only engines run them ----

_WINDOW = "int[] size, int[] stride, int[] padding, int[] dilation, bool ceil"
_POOLS: dict[int, Callable[..., Tensor]] = {4: functional.max_pool2d, 5: functional.max_pool3d}
torch.library.define("convsmith::max_pool_choices", f"(Tensor x, {_WINDOW}) -> Tensor")
torch.library.define(
    "convsmith::max_pool_gradient", f"(Tensor gradient, Tensor choices, SymInt[] shape, {_WINDOW}) -> Tensor"
)


@torch.library.register_fake("convsmith::max_pool_choices")  # type: ignore[untyped-decorator]
def _fake_choices(x: Tensor, *window: Any) -> Tensor:
    return torch.empty_like(_POOLS[x.ndim](x, *window), dtype=getattr(torch, choice_type(window[0]).name))


@torch.library.register_fake("convsmith::max_pool_gradient")  # type: ignore[untyped-decorator]
def _fake_gradient(gradient: Tensor, _: Tensor, shape: Sequence[int], *__: Any) -> Tensor:
    return gradient.new_empty(shape)


@translates("convsmith.max_pool_choices")
def _choices(s: Scope, x: Traced, *window: Any) -> Traced:
    return s("MaxPoolChoices", x, window=pool_attributes(x.ndim - 2, *window))


@translates("convsmith.max_pool_gradient")
def _gradient(s: Scope, gradient: Traced, choices: Traced, _: Any, *window: Any) -> Traced:
    return s("MaxPoolGradient", gradient, choices, shape=s.shape, window=pool_attributes(gradient.ndim - 2, *window))


def max_pool_backward(dims: int, gradient: Tensor, x: Tensor, *rest: Any) -> Any:
    """A decomposition. A 3-D pool is one over the height and the width, and then one over the depth."""
    if x.device.type not in ("cpu", "cuda") or x.ndim != dims + 2 or not x.numel():
        return NotImplemented
    (size, stride, padding, dilation, ceil, _), ours = rest, torch.ops.convsmith
    steps = [list(each) * (dims // len(each)) for each in (size, stride or size, padding, dilation)]

    def routed(gradient: Tensor, x: Tensor, window: Sequence[Any]) -> Any:
        return ours.max_pool_gradient(gradient, ours.max_pool_choices(x, *window), x.shape, *window)

    if dims == 2:
        return routed(gradient, x, (*steps, ceil))
    pairs = list(zip(steps, (1, 1, 0, 1), strict=True))
    in_planes = (*([idle, *each[1:]] for each, idle in pairs), ceil)
    in_depth = (*([each[0], idle, idle] for each, idle in pairs), ceil)
    return routed(routed(gradient, _POOLS[5](x, *in_planes), in_depth), x, in_planes)
