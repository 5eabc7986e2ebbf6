"""fprop, dgrad and wgrad as PyTorch sees them. Each one's derivatives are the other two, so any order can be taken.

A call goes the cheapest way that serves: straight to its launch; through an autograd function if it needs a gradient;
or through a custom operator if something traces it. The dispatcher's round trip would cost an eager call more than its
launch does.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from convsmith.ops.autograd import operators
from convsmith.ops.autograd.calls import Call
from convsmith.runtime.arrays.torch_tensors import converted, is_traced, needs_gradient
from convsmith.runtime.torch_private import bare_apply, in_forward_mode, is_batched, is_known_zero, is_transformed


def run(first: Tensor, second: Tensor, bias: Tensor | None, call: Call) -> Any:
    """The others are converted to the type of `first`. The gradient of `second` is then written in its own."""
    if is_traced():
        through = _Transformable.apply if is_transformed() else operators.dispatch
        return through(first, converted(second, first.dtype), converted(bias, first.dtype), call)
    if needs_gradient((first, second, bias)):
        return differentiable(first, second, bias, call)
    return call.launch(first, converted(second, first.dtype), converted(bias, first.dtype))


def needs_only_values(gradient: Tensor) -> bool:
    """Whether nothing differentiates, traces or batches this backward pass."""
    return not (torch.is_grad_enabled() or in_forward_mode() or is_traced() or is_batched(gradient))


def bias_gradient(gradient: Tensor) -> Tensor:
    """Autograd converts it to the bias's type."""
    return gradient.sum((0, *range(2, gradient.ndim)))


def gradients(call: Call, first: Tensor, second: Tensor, downcast: Tensor, gradient: Tensor, wanted: Any) -> list[Any]:
    """The wanted gradients of the two operands and the bias. `downcast` is `second` as the forward pass took it."""
    through, is_plain = operators.dispatch if is_batched(gradient) else run, needs_only_values(gradient)
    sources = (first, downcast if is_plain else converted(second, first.dtype), converted(gradient, first.dtype))
    results: list[Any] = [None, None, bias_gradient(gradient) if wanted[2] else None]
    for index, (derived, a, b) in enumerate(call.derived(first, second)):
        if wanted[index] and is_plain:
            results[index] = derived.launch(sources[a], sources[b])
        elif wanted[index]:
            results[index] = through(sources[a], sources[b], None, derived)
    return results


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, first: Tensor, second: Tensor, bias: Tensor | None, call: Call) -> Any:
        downcast = converted(second, first.dtype)
        _remember(ctx, call, first, second, downcast)
        return call.launch(first, downcast, bias if bias is None else converted(bias, first.dtype))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        first, second, downcast = ctx.saved_tensors
        return (*gradients(ctx.call, first, second, downcast, gradient, ctx.needs_input_grad), None)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        first, second, _ = ctx.saved_tensors
        # A tangent that is known to be zero may have no memory.
        of_first, of_second, of_bias = (t.clone() if t is not None and is_known_zero(t) else t for t in tangents[:3])
        return run(of_first, second, of_bias, ctx.call) + run(first, of_second, None, ctx.call)


def _remember(ctx: Any, call: Call, *tensors: Tensor) -> None:
    ctx.call = call
    ctx.save_for_backward(*tensors)
    if in_forward_mode():
        ctx.save_for_forward(*tensors)


differentiable: Any = bare_apply(_Differentiable)


class _Transformable(_Differentiable):
    """The form that torch.func needs."""

    generate_vmap_rule = True

    @staticmethod
    def forward(first: Tensor, second: Tensor, bias: Tensor | None, call: Call) -> Any:  # type: ignore[override]
        return operators.dispatch(first, second, bias, call)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        first, second, _, call = inputs
        _remember(ctx, replace(call, _derived=[]), first, second, second)


def _register(operator: str) -> None:
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _remember(ctx, operators.call_of(operator, *inputs[3:]), *inputs[:2])

    def backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
        first, second = ctx.saved_tensors
        own = gradients(ctx.call, first, second, second, gradient, ctx.needs_input_grad)
        return (*own, *[None] * (len(ctx.needs_input_grad) - len(own)))

    operators.OPERATORS[operator].register_autograd(backward, setup_context=setup_context)


for _operator in operators.OPERATORS:
    _register(_operator)
