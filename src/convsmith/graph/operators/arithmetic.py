"""Activations, broadcast arithmetic, comparisons and casts."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

from convsmith.errors import InvalidProblem, Unsupported
from convsmith.graph.operator_table import chosen, listed, operator
from convsmith.graph.tensor import Tensor, apply
from convsmith.spec.dtype import ALL_TYPES, DType, as_dtype
from convsmith.spec.functions import FUNCTIONS, TRIGONOMETRY

_SHIFTS = {"LEFT": "shift_left", "RIGHT": "shift_right"}
_SELU_ALPHA, _SELU_GAMMA = 1.67326319217681884765625, 1.05070102214813232421875


def floating(x: Tensor) -> Tensor:
    if x.dtype.is_integer:
        raise InvalidProblem(f"its input has type {x.dtype}; it must have a float type")
    return x


def integer(x: Tensor) -> Tensor:
    if not x.dtype.is_integer:
        raise InvalidProblem(f"its input has type {x.dtype}; it must have an integer type")
    return x


def less(a: Any, b: Any) -> Tensor:
    return apply("less", a, b, dtype=DType.bool)


def equal(a: Any, b: Any) -> Tensor:
    return apply("equal", a, b, dtype=DType.bool)


def either(a: Tensor, b: Tensor) -> Tensor:
    return apply("maximum", a, b)


def magnitude(x: Tensor) -> Tensor:
    return apply("where", less(x, 0), -x, x) if x.dtype.is_integer else apply("abs", x)


def overflowing(x: Tensor) -> Tensor:
    """With NaN for what would round to more than float8 holds."""
    return apply("where", less(464, magnitude(x)), float("nan"), x, dtype=x.dtype.compute_type)


@operator("Apply")
def function_of_the_table(*arguments: Tensor, function: str) -> Tensor:
    """Our own."""
    if len(arguments) != chosen("function", function, FUNCTIONS).arity:
        raise InvalidProblem(f"{function} cannot take {len(arguments)} arguments")
    if all(each.dtype.is_integer for each in arguments) and function not in ("minimum", "maximum", "relu"):
        floating(arguments[0])
    return apply(function, *arguments)


def _of_a_float(function: str) -> Callable[[Tensor], Tensor]:
    return lambda x: apply(function, floating(x))


for _name in ("Sqrt", "Exp", "Log", "Floor", "Round", "Erf", "Sin", "Cos"):
    operator(_name)(_of_a_float(_name.lower()))
for _name in ("Sigmoid", "Tanh", "HardSwish", "Mish", "Softplus", *map(str.capitalize, TRIGONOMETRY)):
    operator(_name)(_of_a_float(_name.lower()))

_ONE_LINERS: dict[str, Callable[..., Tensor]] = {
    "Identity": lambda x: x,
    "Add": lambda a, b: a + b,
    "Sub": lambda a, b: a - b,
    "Mul": lambda a, b: a * b,
    "Div": lambda a, b: a / b,
    "Neg": lambda x: -x,
    "Abs": magnitude,
    "Reciprocal": lambda x: apply("divide", 1, floating(x)),
    "Ceil": lambda x: -apply("floor", -floating(x)),
    "Min": lambda *parts: reduce(partial(apply, "minimum"), parts),
    "Max": lambda *parts: reduce(partial(apply, "maximum"), parts),
    "Sum": lambda *parts: reduce(Tensor.__add__, parts),
    "Mean": lambda *parts: reduce(Tensor.__add__, parts) / len(parts),
    "Equal": equal,
    "Less": less,
    "Greater": lambda a, b: less(b, a),
    "LessOrEqual": lambda a, b: either(less(a, b), equal(a, b)),
    "GreaterOrEqual": lambda a, b: either(less(b, a), equal(a, b)),
    "IsNaN": lambda x: equal(equal(x, x), 0),
    "Atan2": lambda a, b: apply("atan2", floating(a), b),  # our own
    "BitwiseAnd": lambda a, b: apply("bitwise_and", integer(a), b),
    "BitwiseOr": lambda a, b: apply("bitwise_or", integer(a), b),
    "BitwiseXor": lambda a, b: apply("bitwise_xor", integer(a), b),
    "BitwiseNot": lambda x: -integer(x) - 1,
    "BitShift": lambda a, b, direction: apply(chosen("direction", direction, _SHIFTS), integer(a), b),
    "Not": lambda x: equal(x, 0),
    "And": lambda a, b: a * b,
    "Or": either,
    "Xor": lambda a, b: equal(equal(a, b), 0),
    "Where": lambda test, yes, no: apply("where", test, yes, no),
    "Relu": lambda x: apply("relu", x),
    "LeakyRelu": lambda x, alpha=0.01: apply("leaky_relu", floating(x), alpha),
    "ThresholdedRelu": lambda x, alpha=1.0: apply("where", less(alpha, x), x, 0),
    "Elu": lambda x, alpha=1.0: apply("elu", floating(x), alpha),
    "Selu": lambda x, alpha=_SELU_ALPHA, gamma=_SELU_GAMMA: apply("elu", floating(x), alpha) * gamma,
    "Softsign": lambda x: floating(x) / (magnitude(x) + 1),
    "Swish": lambda x, alpha=1.0: apply("silu", floating(x)) if alpha == 1 else x * apply("sigmoid", x * alpha),
}
for _name, _function in _ONE_LINERS.items():
    operator(_name)(_function)


@operator("Sign")
def sign(x: Tensor) -> Tensor:
    unit = apply("subtract", less(0, x), less(x, 0), dtype=x.dtype)
    return unit if x.dtype.is_integer else apply("where", equal(x, x), unit, x)


@operator("IsInf")
def is_infinite(x: Tensor, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    ends = (-math.inf if detect_negative else math.nan, math.inf if detect_positive else math.nan)
    return either(*(equal(floating(x), end) for end in ends))


@operator("FloorDiv")
def floor_divide(a: Tensor, b: Tensor) -> Tensor:
    """Our own: Python's // of floats. The floor of the rounded quotient would make 1 // 0.1 ten."""
    a, b, dtype = floating(a).upcast(), b.upcast(), apply("add", a, b).dtype
    rest = apply("fmod", a, b)
    signs_differ = apply("where", less(b, 0), less(0, rest), less(rest, 0))
    return apply("where", equal(b, 0), a / b, apply("round", (a - rest) / b) - signs_differ).cast(dtype)


@operator("Celu")
def celu(x: Tensor, alpha: float = 1.0) -> Tensor:
    return apply("where", less(x, 0), (apply("exp", floating(x) / alpha) - 1) * alpha, x)


@operator("Mod")
def modulo(a: Tensor, b: Tensor, fmod: int = 0) -> Tensor:
    rest = a - a / b * b if a.dtype.is_integer else apply("fmod", a, b)
    if fmod:
        return rest
    return apply("where", apply("where", less(b, 0), less(0, rest), less(rest, 0)), rest + b, rest)


@operator("Pow")
def power(x: Tensor, exponent: Tensor) -> Tensor:
    known = exponent.value.data
    if known is not None and known.size == 1 and known.ndim <= x.rank and known.flat[0] in (1, 2, 3):
        return reduce(Tensor.__mul__, [x] * int(known.flat[0]))
    if not x.dtype.is_integer:
        return apply("power", x, exponent, dtype=x.dtype)
    exact = apply("power", x.cast(DType.float64), exponent)
    # The library's power may fall just short of a whole number.
    return apply("where", less(exponent, 0), exact, exact + exact * 2.0**-50).cast(x.dtype)


@operator("PRelu")
def prelu(x: Tensor, slope: Tensor, by_channel: int = 0) -> Tensor:
    """Before opset 7 the slopes go `by_channel`."""
    if by_channel and slope.rank == 1 and x.rank > 1:
        slope = slope.reshape(-1, *[1] * (x.rank - 2))
    return apply("leaky_relu", x, slope)


@operator("Gelu")
def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    return apply(chosen("approximate", approximate, {"none": "gelu", "tanh": "gelu_tanh"}), floating(x))


@operator("Clip")
def clip(x: Tensor, min: Tensor | float | None = None, max: Tensor | float | None = None) -> Tensor:
    for function, bound in (("maximum", min), ("minimum", max)):
        x = x if bound is None else apply(function, x, bound, dtype=x.dtype)
    return x


@operator("HardSigmoid")
def hard_sigmoid(x: Tensor, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return clip(floating(x) * alpha + beta, 0, 1)


@operator("Cast")
def cast(x: Tensor, to: str, saturate: int = 1, round_mode: str = "up") -> Tensor:
    """`to` is a type's name. `round_mode` concerns a type that convsmith lacks."""
    dtype = as_dtype(to, "its result", ALL_TYPES)
    x = overflowing(x) if dtype is DType.float8_e4m3fn and not saturate else x
    return x.cast(dtype, rounds=dtype.unit_roundoff > x.dtype.unit_roundoff and dtype.size_bytes == 2)


@operator("Narrow")
def downcast(x: Tensor, to: str) -> Tensor:
    """Our own: a cast whose rounding a fused kernel may skip."""
    return x.cast(as_dtype(to, "its result", ALL_TYPES))


@operator("CastLike")
def cast_like(x: Tensor, other: Tensor, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return cast(x, other.dtype.name, saturate)


@operator("Dropout", static=("ratio", "training_mode"))
def dropout(x: Tensor, ratio: Any = 0.5, training_mode: Any = False, seed: int = 0) -> tuple[Tensor, Tensor]:
    if listed(training_mode)[0] and listed(ratio)[0] != 0:
        raise Unsupported("it is in training mode; export the model for inference, after model.eval()")
    return x, x.builder.constant(True).expand(*x.shape)


@operator("AlignAt")
def align_at(b: Tensor, a: Tensor, axis: int) -> Tensor:
    """Our own: before opset 7, a second operand's axes could begin at any of the first's."""
    return b.reshape(*b.shape, *[1] * (a.rank - a.axis(axis) - b.rank))
