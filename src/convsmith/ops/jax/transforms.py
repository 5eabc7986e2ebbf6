"""The rules for `grad` and `vmap`. fprop, dgrad and wgrad are each other's derivatives, so any order can be taken."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax import numpy as jnp
from jax.custom_batching import custom_vmap

from convsmith.errors import InvalidProblem, Unsupported
from convsmith.ops.arguments import Statement
from convsmith.ops.directions import DERIVATIVES, INPUT_GRADIENT, TRANSPOSED, WEIGHT_GRADIENT, Settings
from convsmith.ops.jax.custom_call import custom_call, statement_of
from convsmith.ops.launch import frozen
from convsmith.ops.layout import Layout
from convsmith.ops.trace_epilogue import IDENTITY, Traced
from convsmith.settings import Options
from convsmith.spec.dtype import FLOATS
from convsmith.spec.expression import OPERAND, SCALAR, Expression
from convsmith.spec.functions import EXACT_ACTIVATIONS

# The functions of an epilogue that jax.nn and jax.numpy lack under our name, or define otherwise.
_SPELLED_OUT: dict[str, Callable[..., Any]] = {
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": jax.nn.gelu,
    "hardsigmoid": jax.nn.hard_sigmoid,
    "hardswish": jax.nn.hard_swish,
    "leaky_relu": lambda x, slope: jnp.where(x > 0, x, x * slope),
}


def convolve_traced(
    given: tuple[Any, ...], options: Options, stream: int | None, arrays: Sequence[Any], epilogue: Traced, out: Any
) -> Any:
    """`arrays` holds the operator's two, and perhaps a bias. An epilogue is fused unless the call is differentiated."""
    if out is not None or stream is not None:
        raise InvalidProblem(
            f"{'the stream option' if out is None else 'out'} is given, but JAX is tracing this call, and XLA chooses "
            "the stream and the result's memory; leave it out"
        )
    settings, count = Settings(*frozen(given)), len(arrays)
    operands = [jnp.asarray(each) for each in (*arrays, *epilogue.arrays)]
    statement = statement_of(settings, operands, count > 2, epilogue.expression)
    apart = partial(_with_epilogue_apart, settings, options, statement, epilogue._replace(arrays=()), count)
    if epilogue is IDENTITY:
        return apart(*operands)
    fused = custom_vmap(lambda *values: custom_call(statement, epilogue.scalars, options, values))
    fused.def_vmap(lambda _, mapped, *values: (jax.vmap(apart, tuple(0 if m else None for m in mapped))(*values), True))
    whole = jax.custom_vjp(fused)
    whole.defvjp(partial(jax.vjp, apart), lambda backward, gradient: backward(gradient))
    return whole(*operands)


def _with_epilogue_apart(
    given: Settings, options: Options, statement: Statement, epilogue: Traced, count: int, *operands: Any
) -> Any:
    """Restates the call with a batch and explicit padding, and leaves the epilogue to JAX's own functions."""
    problem, frame, dims, (first, second, *rest) = statement.problem, statement.frame, given.dims, operands
    instructions, dtype = epilogue.expression.instructions, statement.result.dtype
    is_exact = all(step.name in EXACT_ACTIVATIONS for step in instructions[1:])  # so it needs no wider accumulators
    if instructions[1:] and dtype not in FLOATS:
        raise Unsupported(
            f"an epilogue into {dtype} cannot be differentiated or mapped; make its batch an axis of the input"
        )

    if lacks_batch := first.ndim == dims + 1:
        first, second = first[None], second[None] if given.operator == WEIGHT_GRADIENT else second
    layout, axes, operator = Layout.named(given.layout, dims), frame.axes[-dims:], given.operator
    if operator == TRANSPOSED:  # an output_padding of a whole stride or more leaves room for further windows
        sides = (*frame.first.shape[:2], *(axis.outputs for axis in frame.axes))
        first = jnp.pad(first, [(0, sides[axis] - frame.first.shape[axis]) for axis in layout.axes])
    settings = given._replace(
        stride=tuple(axis.stride for axis in axes),
        padding=tuple((axis.before, axis.after) for axis in axes),
        dilation=tuple(axis.dilation for axis in axes),
        groups=frame.groups,
        out_dtype=(dtype if is_exact else problem.epilogue_spec.compute_type).name,
        operator=INPUT_GRADIENT if operator == TRANSPOSED else operator,
        size=tuple(frame.shape[axis] for axis in layout.axes),
    )
    result = _convolution(settings, options, first, second, *rest[: count - 2])
    result = result[0] if lacks_batch and operator != WEIGHT_GRADIENT else result

    def leaf(_: int, name: str, slot: int) -> Any:
        if name == OPERAND:
            return rest[count - 2 + slot].astype(result.dtype)
        return epilogue.scalars[slot] if name == SCALAR else result

    def apply(_: int, name: str, inputs: list[Any]) -> Any:
        return (_SPELLED_OUT.get(name) or getattr(jax.nn if hasattr(jax.nn, name) else jnp, name))(*inputs)

    return epilogue.expression.fold(leaf, apply)[-1].astype(dtype.numpy)


def _channel_axis(settings: Settings) -> int:
    return Layout.named(settings.layout, settings.dims).axes.index(1)


def _convolution(settings: Settings, options: Options, *operands: Any) -> Any:
    """Of two arrays, and perhaps a bias. The settings' `size` is the result's shape, whatever the operator."""

    def plain(*values: Any) -> Any:
        return custom_call(statement_of(settings, values, len(values) > 2, Expression()), (), options, values)

    def forward(*values: Any) -> tuple[Any, tuple[Any, ...]]:
        return _convolution(settings, options, *values), values

    def backward(values: tuple[Any, ...], gradient: Any) -> tuple[Any, ...]:
        if not {values[0].dtype.name, gradient.dtype.name} <= {each.name for each in FLOATS}:
            raise Unsupported("a convolution of 8-bit values, or into integers or float8, has no gradient")
        sources, gradients = (*values[:2], gradient.astype(values[0].dtype)), []
        for own, (operator, a, b) in zip(values, DERIVATIVES[settings.operator], strict=False):
            derived = settings._replace(operator=operator, size=own.shape, out_dtype=own.dtype.name)
            gradients.append(_convolution(derived, options, sources[a], sources[b]))
        others = tuple(axis for axis in range(gradient.ndim) if axis != _channel_axis(settings))
        return (*gradients, *(gradient.sum(others).astype(bias.dtype) for bias in values[2:]))

    launch = custom_vmap(plain)
    launch.def_vmap(lambda count, mapped, *values: (_mapped(settings, options, count, mapped, values), True))
    differentiable = jax.custom_vjp(launch)
    differentiable.defvjp(forward, backward)
    return differentiable(*operands)


def _mapped(settings: Settings, options: Options, count: int, mapped: Sequence[bool], values: Sequence[Any]) -> Any:
    """One convolution for all. Mapped images join the batch if they share a weight; otherwise each is a group."""
    is_wgrad, channels = settings.operator == WEIGHT_GRADIENT, _channel_axis(settings)
    if not count:
        return jnp.zeros((0, *settings.size), settings.out_dtype)

    def joined(value: Any, axis: int) -> Any:
        return jax.lax.collapse(jnp.moveaxis(value, 0, axis), axis, axis + 2)

    if not is_wgrad and not any(mapped[1:]):
        axis, operands = 0, [joined(values[0], 0), *values[1:]]
    else:
        whole = (
            each if has else jnp.broadcast_to(each, (count, *each.shape))
            for each, has in zip(values, mapped, strict=True)
        )
        operands = list(map(joined, whole, (channels, channels if is_wgrad else 0, 0)))
        axis, settings = 0 if is_wgrad else channels, settings._replace(groups=settings.groups * count)
    before, (own, *after) = settings.size[:axis], settings.size[axis:]
    result = _convolution(settings._replace(size=(*before, count * own, *after)), options, *operands)
    return jnp.moveaxis(result.reshape(*before, count, own, *after), axis, 0)
