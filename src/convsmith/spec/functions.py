"""The table of functions that an epilogue may use, each in CUDA C++ and in NumPy. None swallows a NaN."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Function:
    """`cuda` is an expression in the arguments {0}, {1}, ..., whose type is `Sum`."""

    cuda: str
    numpy: Callable[..., Any]
    defaults: tuple[float, ...] | None = None  # for an activation that may be named: its further arguments


def _erf(x: Any) -> Any:
    return np.vectorize(math.erf, otypes=[x.dtype])(x)


def _sigmoid(x: Any) -> Any:
    return 1 / (1 + np.exp(-x))


def _hardsigmoid(x: Any) -> Any:
    return np.clip(x + 3, 0, 6) / 6


_SIGMOID = "ptx::reciprocal(1 + ptx::exp(-{0}))"
_HARDSIGMOID = "(ptx::minimum(ptx::maximum({0} + 3, Sum(0)), Sum(6)) * Sum(1.0 / 6))"
_GELU_SCALE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715

FUNCTIONS = {
    "add": Function("{0} + {1}", np.add),
    "subtract": Function("{0} - {1}", np.subtract),
    "multiply": Function("{0} * {1}", np.multiply),
    "divide": Function("{0} / {1}", np.divide),
    "negative": Function("-{0}", np.negative),
    "minimum": Function("ptx::minimum({0}, {1})", np.minimum),
    "maximum": Function("ptx::maximum({0}, {1})", np.maximum),
    "abs": Function("ptx::abs({0})", np.abs, ()),
    "exp": Function("ptx::exp({0})", np.exp, ()),
    "sqrt": Function("ptx::sqrt({0})", np.sqrt, ()),
    "round": Function("ptx::round({0})", np.rint, ()),
    "tanh": Function("ptx::tanh({0})", np.tanh, ()),
    "relu": Function("ptx::maximum({0}, Sum(0))", lambda x: np.maximum(x, 0), ()),
    "relu6": Function("ptx::minimum(ptx::maximum({0}, Sum(0)), Sum(6))", lambda x: np.clip(x, 0, 6), ()),
    "leaky_relu": Function("{0} < 0 ? {0} * {1} : {0}", lambda x, slope: np.where(x < 0, x * slope, x), (0.01,)),
    "elu": Function(
        "{0} < 0 ? {1} * ptx::expm1({0}) : {0}", lambda x, alpha: np.where(x < 0, alpha * np.expm1(x), x), (1.0,)
    ),
    "sigmoid": Function(_SIGMOID, _sigmoid, ()),
    "silu": Function("{0} * " + _SIGMOID, lambda x: x * _sigmoid(x), ()),
    "hardsigmoid": Function(_HARDSIGMOID, _hardsigmoid, ()),
    "hardswish": Function("{0} * " + _HARDSIGMOID, lambda x: x * _hardsigmoid(x), ()),
    "mish": Function("{0} * ptx::tanh(ptx::log1p(ptx::exp({0})))", lambda x: x * np.tanh(np.log1p(np.exp(x))), ()),
    "gelu": Function(
        f"{{0}} * Sum(0.5) * (1 + ptx::erf({{0}} * Sum({math.sqrt(0.5)})))",
        lambda x: x * 0.5 * (1 + _erf(x * math.sqrt(0.5))),
        (),
    ),
    "gelu_tanh": Function(
        f"{{0}} * Sum(0.5) * "
        f"(1 + ptx::tanh(Sum({_GELU_SCALE}) * ({{0}} + Sum({_GELU_CUBIC}) * {{0}} * {{0}} * {{0}})))",
        lambda x: x * 0.5 * (1 + np.tanh(_GELU_SCALE * (x + _GELU_CUBIC * x * x * x))),
        (),
    ),
}
