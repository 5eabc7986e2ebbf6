"""The functions that a kernel's expression may use, in CUDA C++, NumPy and PyTorch. No activation swallows a NaN."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from convsmith.spec.dtype import DType


@dataclass(frozen=True)
class Function:
    """`cuda` is an expression in the arguments {0}, {1}, ..., whose type is {T}.

    `torch` is what autograd runs in an epilogue. Its first argument is the torch module, so that this file need not
    import that. Without it, the function of the same name in torch or torch.nn.functional is used.
    """

    cuda: str
    numpy: Callable[..., Any]
    defaults: tuple[float, ...] | None = None  # for an activation that may be named: its further arguments
    torch: Callable[..., Any] | None = None

    @property
    def arity(self) -> int:
        return sum(f"{{{index}}}" in self.cuda for index in range(3))


def _erf(x: Any) -> Any:
    return np.vectorize(math.erf, otypes=[x.dtype])(x)


def _sigmoid(x: Any) -> Any:
    return 1 / (1 + np.exp(-x))


def _gelu_slope(x: Any) -> Any:
    return 0.5 * (1 + _erf(x * math.sqrt(0.5))) + x * np.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)


def _quotient(a: Any, b: Any) -> Any:
    return (a - np.fmod(a, b)) // b


def _test(compare: Callable[..., Any]) -> Callable[..., Any]:
    return lambda a, b: compare(a, b).astype(a.dtype)


def _hardsigmoid(x: Any) -> Any:
    return np.clip(x + 3, 0, 6) / 6


def _bound(name: str, clamp: str) -> Callable[..., Any]:
    """PyTorch's minimum and maximum take no scalars."""

    def function(torch: Any, a: Any, b: Any) -> Any:
        a, b = (a, b) if torch.is_tensor(a) else (b, a)
        return getattr(torch, name if torch.is_tensor(b) else clamp)(a, b)

    return function


def _quantiser(dtype: DType) -> Function:
    low, high = dtype.limits
    if dtype is DType.int32:  # float32 cannot hold its upper limit, and a GPU's conversion saturates anyway
        return Function(
            "ptx::round({0}) + {1}", lambda x, zero: np.clip(np.rint(x, dtype=np.float64) + zero, low, high)
        )
    return Function(f"quantised({{0}}, {{1}}, {low}, {high})", lambda x, zero: np.clip(np.rint(x) + zero, low, high))


# Each rounds its first argument, adds its second, and saturates.
QUANTISERS = {dtype: f"to_{dtype}" for dtype in (DType.int8, DType.uint8, DType.int16, DType.uint16, DType.int32)}
# Rounding commutes with these, so they need no wider type for the accumulators.
EXACT_ACTIVATIONS = ("relu", "relu6")
# These map integers to integers, so an integer convolution computes them exactly.
EXACT_ON_INTEGERS = ("add", "subtract", "negative", "minimum", "maximum", "abs", "relu", "relu6")

TRIGONOMETRY = ("tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh")
_HARDSIGMOID = "(ptx::minimum(ptx::maximum({0} + 3, {T}(0)), {T}(6)) * {T}(1.0 / 6))"
GELU_SCALE, GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715

FUNCTIONS = {
    "add": Function("{0} + {1}", np.add, torch=lambda _, a, b: a + b),
    "subtract": Function("{0} - {1}", np.subtract, torch=lambda _, a, b: a - b),
    "multiply": Function("{0} * {1}", np.multiply, torch=lambda _, a, b: a * b),
    "divide": Function("{0} / {1}", np.divide, torch=lambda _, a, b: a / b),
    "negative": Function("-{0}", np.negative),
    "minimum": Function("ptx::minimum({0}, {1})", np.minimum, torch=_bound("minimum", "clamp_max")),
    "maximum": Function("ptx::maximum({0}, {1})", np.maximum, torch=_bound("maximum", "clamp_min")),
    "abs": Function("ptx::abs({0})", np.abs, ()),
    "exp": Function("ptx::exp({0})", np.exp, ()),
    "sqrt": Function("ptx::sqrt({0})", np.sqrt, ()),
    "round": Function("ptx::round({0})", np.rint, ()),
    "tanh": Function("ptx::tanh({0})", np.tanh, ()),
    "relu": Function("ptx::maximum({0}, {T}(0))", lambda x: np.maximum(x, 0), ()),
    "relu6": Function("ptx::minimum(ptx::maximum({0}, {T}(0)), {T}(6))", lambda x: np.clip(x, 0, 6), ()),
    "leaky_relu": Function(
        "{0} < 0 ? {0} * {1} : {0}",
        lambda x, slope: np.where(x < 0, x * slope, x),
        (0.01,),
        lambda torch, x, slope: torch.where(x > 0, x, x * slope),
    ),
    "elu": Function(
        "{0} < 0 ? {1} * ptx::expm1({0}) : {0}",
        lambda x, alpha: np.where(x < 0, alpha * np.expm1(x), x),
        (1.0,),
        lambda torch, x, alpha: torch.where(x > 0, x, alpha * torch.expm1(x.clamp_max(0))),
    ),
    "sigmoid": Function("sigmoid({0})", _sigmoid, ()),
    "silu": Function("{0} * sigmoid({0})", lambda x: x * _sigmoid(x), ()),
    "hardsigmoid": Function(_HARDSIGMOID, _hardsigmoid, ()),
    "hardswish": Function("{0} * " + _HARDSIGMOID, lambda x: x * _hardsigmoid(x), ()),
    "mish": Function("{0} * ptx::tanh(ptx::log1p(ptx::exp({0})))", lambda x: x * np.tanh(np.log1p(np.exp(x))), ()),
    "gelu": Function("gelu({0})", lambda x: x * 0.5 * (1 + _erf(x * math.sqrt(0.5))), ()),
    "gelu_tanh": Function(
        f"{{0}} * sigmoid({{0}} * ({{T}}({2 * GELU_SCALE}) + {{T}}({2 * GELU_SCALE * GELU_CUBIC}) * {{0}} * {{0}}))",
        lambda x: x * 0.5 * (1 + np.tanh(GELU_SCALE * (x + GELU_CUBIC * x * x * x))),
        (),
        lambda torch, x: torch.nn.functional.gelu(x, approximate="tanh"),
    ),
    # Networks use the rest. A truth value is 0 or 1.
    "plus_zero": Function("{0} + {T}(0)", lambda x: x + 0),
    "one": Function("(void({0}), {T}(1))", np.ones_like),
    "rough_silu": Function("rough_silu({0})", lambda x: x * _sigmoid(x)),
    "gelu_slope": Function("gelu_slope({0})", _gelu_slope),
    "erf": Function("ptx::erf({0})", _erf),
    "expm1": Function("ptx::expm1({0})", np.expm1),
    "log1p": Function("ptx::log1p({0})", np.log1p),
    "log": Function("ptx::log({0})", np.log),
    "sin": Function("ptx::sin({0})", np.sin),
    "cos": Function("ptx::cos({0})", np.cos),
    **{name: Function(f"ptx::{name}({{0}})", getattr(np, re.sub("^a", "arc", name))) for name in TRIGONOMETRY},
    "atan2": Function("ptx::atan2({0}, {1})", np.arctan2),
    "bitwise_and": Function("{0} & {1}", np.bitwise_and),
    "bitwise_or": Function("{0} | {1}", np.bitwise_or),
    "bitwise_xor": Function("{0} ^ {1}", np.bitwise_xor),
    "shift_left": Function("u64({1}) < 64 ? {T}(u64({0}) << {1}) : 0", np.left_shift),
    "shift_right": Function("u64({1}) < 64 ? {0} >> {1} : {0} >> 63 >> 1", np.right_shift),
    "floor": Function("ptx::floor({0})", np.floor),
    "rsqrt": Function("ptx::rsqrt({0})", lambda x: 1 / np.sqrt(x)),
    "power": Function("ptx::pow({0}, {1})", np.power),
    "fmod": Function("ptx::fmod({0}, {1})", np.fmod),
    "softplus": Function(
        "ptx::maximum({0}, {T}(0)) + ptx::log1p(ptx::exp(-ptx::abs({0})))", lambda x: np.logaddexp(x, x.dtype.type(0))
    ),
    "quotient": Function("{1} ? {0} / {1} : 0", _quotient),  # of integers, toward zero
    "less": Function("{0} < {1}", _test(np.less)),
    "equal": Function("{0} == {1}", _test(np.equal)),
    "where": Function("{0} != 0 ? {1} : {2}", lambda test, yes, no: np.where(test != 0, yes, no)),
    **{name: _quantiser(dtype) for dtype, name in QUANTISERS.items()},
}

# The reductions along axes, each with its binary operator. Saved tuning results hold these names.
REDUCTIONS = {"total_sum": "add", "total_product": "multiply", "total_maximum": "maximum", "total_minimum": "minimum"}
