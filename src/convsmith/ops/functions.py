"""The functions of epilogues and traced networks, with PyTorch's parameters and defaults. `inplace` has no effect."""

from typing import Any

from convsmith.errors import InvalidProblem
from convsmith.ops.trace_epilogue import apply


def relu(input: Any, inplace: bool = False) -> Any:
    """max(x, 0)."""
    return apply("relu", input)


def relu6(input: Any, inplace: bool = False) -> Any:
    """min(max(x, 0), 6)."""
    return apply("relu6", input)


def leaky_relu(input: Any, negative_slope: Any = 0.01, inplace: bool = False) -> Any:
    """x, times `negative_slope` where it is negative. The slope may be an array, which gives PReLU."""
    return apply("leaky_relu", input, negative_slope)


def elu(input: Any, alpha: Any = 1.0, inplace: bool = False) -> Any:
    """x, or alpha * (exp(x) - 1) where it is negative."""
    return apply("elu", input, alpha)


def sigmoid(input: Any) -> Any:
    """1 / (1 + exp(-x))."""
    return apply("sigmoid", input)


def tanh(input: Any) -> Any:
    """The hyperbolic tangent."""
    return apply("tanh", input)


def silu(input: Any, inplace: bool = False) -> Any:
    """x * sigmoid(x)."""
    return apply("silu", input)


def hardsigmoid(input: Any, inplace: bool = False) -> Any:
    """relu6(x + 3) / 6."""
    return apply("hardsigmoid", input)


def hardswish(input: Any, inplace: bool = False) -> Any:
    """x * hardsigmoid(x)."""
    return apply("hardswish", input)


def gelu(input: Any, approximate: str = "none") -> Any:
    """x times the normal distribution function at x; with approximate="tanh", the usual approximation."""
    if approximate not in ("none", "tanh"):
        raise InvalidProblem(f"approximate is {approximate!r}; it must be 'none' or 'tanh'")
    return apply("gelu" if approximate == "none" else "gelu_tanh", input)


def mish(input: Any, inplace: bool = False) -> Any:
    """x * tanh(softplus(x))."""
    return apply("mish", input)


def clip(input: Any, min: Any = None, max: Any = None) -> Any:
    """x, held between the bounds, of which one may be left out."""
    if min is None and max is None:
        raise InvalidProblem("min and max are both None; clip needs at least one of them")
    floored = input if min is None else maximum(input, min)
    return floored if max is None else minimum(floored, max)


def minimum(input: Any, other: Any) -> Any:
    """The lesser value, or NaN if either is."""
    return apply("minimum", input, other)


def maximum(input: Any, other: Any) -> Any:
    """The greater value, or NaN if either is."""
    return apply("maximum", input, other)


def abs(input: Any) -> Any:
    """The magnitude."""
    return apply("abs", input)


def exp(input: Any) -> Any:
    """e to the x."""
    return apply("exp", input)


def sqrt(input: Any) -> Any:
    """The square root."""
    return apply("sqrt", input)


def round(input: Any, decimals: int = 0) -> Any:
    """To the nearest multiple of 10 ** -decimals, halves to even."""
    if decimals < 0:
        return apply("multiply", apply("round", apply("divide", input, 10.0**-decimals)), 10.0**-decimals)
    if decimals > 0:
        return apply("divide", apply("round", apply("multiply", input, 10.0**decimals)), 10.0**decimals)
    return apply("round", input)
