"""fprop, dgrad and wgrad as PyTorch sees them. Each one's derivatives are the other two, so any order can be taken.

A call goes the cheapest way that serves: straight to its launch; through an autograd function if it needs a gradient;
or through a custom operator if something traces it. The dispatcher's round trip would cost an eager call more than the
launch does.
"""

import json
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from convsmith.errors import InvalidProblem
from convsmith.ops.directions import CONVOLUTION, INPUT_GRADIENT, WEIGHT_GRADIENT
from convsmith.ops.launch import launch
from convsmith.ops.tracing import IDENTITY
from convsmith.runtime.arrays import library_of
from convsmith.runtime.arrays.torch_tensors import is_traced, is_transformed, needs_gradient
from convsmith.settings import Options
from convsmith.spec.tensor import gapless_like

_TORCH = library_of(torch.empty(0), "a tensor")
_NAMES = {CONVOLUTION: "conv2d", INPUT_GRADIENT: "conv2d_input", WEIGHT_GRADIENT: "conv2d_weight"}


class Layer(NamedTuple):
    """The forward convolution, on N x C x H x W. These are the first fields of Settings."""

    dims: int
    stride: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    dilation: tuple[int, ...]
    groups: int
    padding_mode: str
    layout: str
    flip: bool
    precision: str


class Call(NamedTuple):
    """From `dtype` on, these describe the result; up to `like` they are the last fields of Settings."""

    layer: Layer
    dtype: torch.dtype
    operator: str
    size: tuple[int, ...]
    like: tuple[int, ...]
    options: Options


def run(call: Call, first: Tensor, second: Tensor, bias: Tensor | None = None) -> Tensor:
    """`second` is converted to the type of `first`. Its gradient comes in its own type, with no further launch."""
    result: Tensor
    if is_traced():
        second = second.to(first.dtype)
        result = (_Transformable.apply if is_transformed() else _through_the_dispatcher)(first, second, bias, call)
    elif needs_gradient((first, second, bias)):
        result = _differentiable(first, second, bias, call)
    else:
        result = _launch(call, first, second if second.dtype is first.dtype else second.to(first.dtype), bias)
    return result


def _launch(call: Call, first: Tensor, second: Tensor, bias: Tensor | None = None) -> Any:
    arrays = [first, second] if bias is None else [first, second, bias]
    return launch(call.options, None, call.layer + call[1:5], _TORCH, arrays, IDENTITY, None)


def gradients(call: Call, first: Tensor, second: Tensor, converted: Tensor, gradient: Tensor, wanted: Any) -> list[Any]:
    """Of the two operands and the bias, as far as they are wanted. Each lies in memory as its operand does."""
    layer, _, operator, _, _, options = call
    through = gradient if gradient.dtype is first.dtype else gradient.to(first.dtype)
    if operator == CONVOLUTION:
        recipes = (INPUT_GRADIENT, through, converted), (WEIGHT_GRADIENT, first, through)
    elif operator == INPUT_GRADIENT:
        recipes = (CONVOLUTION, through, converted), (WEIGHT_GRADIENT, through, first)
    else:
        recipes = (INPUT_GRADIENT, converted, through), (CONVOLUTION, first, through)
    go = run if torch.is_grad_enabled() or forward_ad._current_level >= 0 or is_traced() else _launch
    results = [
        go(Call(layer, operand.dtype, how, operand.shape, operand.stride(), options), a, b) if needed else None
        for operand, (how, a, b), needed in zip((first, second), recipes, wanted, strict=False)
    ]
    return [*results, gradient.sum((0, 2, 3)).to(first.dtype) if wanted[2] else None]


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, first: Tensor, second: Tensor, bias: Tensor | None, call: Call) -> Any:
        converted = second if second.dtype is first.dtype else second.to(first.dtype)
        _remember(ctx, call, first, second, converted)
        return _launch(call, first, converted, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        first, second, converted = ctx.saved_tensors
        if torch.is_grad_enabled() or forward_ad._current_level >= 0:  # the saved conversion has no history
            converted = second.to(first.dtype)
        return (*gradients(ctx.call, first, second, converted, gradient, ctx.needs_input_grad), None)

    @staticmethod
    def jvp(ctx: Any, of_first: Tensor, of_second: Tensor, of_bias: Tensor | None, _: None) -> Tensor:
        first, second = ctx.saved_tensors[:2]
        return run(ctx.call, of_first, second, of_bias) + run(ctx.call, first, of_second)


def _remember(ctx: Any, call: Call, *tensors: Tensor) -> None:
    ctx.call = call
    ctx.save_for_backward(*tensors)
    if forward_ad._current_level >= 0:
        ctx.save_for_forward(*tensors)


# Function.apply only serves torch.func before it calls this, and takes several microseconds over it.
_differentiable: Any = super(torch.autograd.Function, _Differentiable).apply


class _Transformable(_Differentiable):
    """The form that torch.func needs."""

    generate_vmap_rule = True

    @staticmethod
    def forward(first: Tensor, second: Tensor, bias: Tensor | None, call: Call) -> Any:  # type: ignore[override]
        return _through_the_dispatcher(first, second, bias, call)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _remember(ctx, inputs[3], *inputs[:2], inputs[1])


# ---- The custom operators ----

_SCHEMA = (
    "(Tensor first, Tensor second, Tensor? bias, SymInt[] size, SymInt[] like, int[] stride, SymInt[] padding, "
    "int[] dilation, int groups, str padding_mode, bool flip, str precision, ScalarType dtype, str options) -> Tensor"
)


def operator_arguments(call: Call) -> tuple[Any, ...]:
    """What follows the tensors."""
    layer = call.layer
    steps = (list(layer.stride), [side for sides in layer.padding for side in sides], list(layer.dilation))
    kinds = (layer.groups, layer.padding_mode, layer.flip, layer.precision, call.dtype)
    return (list(call.size), list(call.like), *steps, *kinds, json.dumps(call.options))


def _call_of(operator: str, size: Any, like: Any, stride: Any, padding: Any, dilation: Any, *rest: Any) -> Call:
    groups, mode, flip, precision, dtype, options = rest
    sides = ((padding[0], padding[1]), (padding[2], padding[3]))
    layer = Layer(2, tuple(stride), sides, tuple(dilation), groups, mode, "NCHW", flip, precision)
    return Call(layer, dtype, operator, tuple(size), tuple(like), _options_of(options))


@lru_cache(maxsize=64)
def _options_of(text: str) -> Options:
    options = Options(*json.loads(text))
    return options._replace(config=tuple((field, value) for field, value in options.config))


def _through_the_dispatcher(first: Tensor, second: Tensor, bias: Tensor | None, call: Call) -> Any:
    return getattr(torch.ops.convsmith, _NAMES[call.operator])(first, second, bias, *operator_arguments(call))


def _kernel(operator: str, first: Tensor, second: Tensor, bias: Tensor | None, *arguments: Any) -> Any:
    result = _launch(call := _call_of(operator, *arguments), first, second, bias)
    if result.shape != call.size:
        raise InvalidProblem(f"size is {call.size}, but the result has shape {tuple(result.shape)}")
    return result


def _fake(operator: str, first: Tensor, second: Tensor, bias: Tensor | None, *arguments: Any) -> Tensor:
    call = _call_of(operator, *arguments)
    return first.new_empty_strided(call.size, gapless_like(call.size, call.like), dtype=call.dtype)


def _setup(operator: str, ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _remember(ctx, _call_of(operator, *inputs[3:]), *inputs[:2])


def _backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    first, second = ctx.saved_tensors
    own = gradients(ctx.call, first, second, second, gradient, ctx.needs_input_grad)
    return (*own, *[None] * (len(ctx.needs_input_grad) - len(own)))


for _operator, _name in _NAMES.items():
    _custom = torch.library.custom_op(
        f"convsmith::{_name}", partial(_kernel, _operator), mutates_args=(), schema=_SCHEMA
    )
    _custom.register_fake(partial(_fake, _operator))
    _custom.register_autograd(_backward, setup_context=partial(_setup, _operator))
