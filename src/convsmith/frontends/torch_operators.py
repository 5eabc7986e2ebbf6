"""ATen's operators in terms of ours. A translation gets its arguments in the order of the schema, defaults included."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn, TypeVar

from convsmith.errors import Unsupported
from convsmith.graph.operator_table import listed
from convsmith.graph.operators.translations import interpolation, padding_of, pool_attributes
from convsmith.graph.views import Permute
from convsmith.ops.directions import CONVOLUTION, INPUT_GRADIENT, WEIGHT_GRADIENT, Settings
from convsmith.ops.layers import record_convolution
from convsmith.ops.layout import plain_layout
from convsmith.ops.snapshots import Snapshots
from convsmith.ops.trace_network import Trace, Traced
from convsmith.spec.dtype import DType
from convsmith.spec.functions import TRIGONOMETRY
from convsmith.spec.sizes import Ratio, most, same_number


class Scope(Trace):
    """The trace of a PyTorch graph, with what is known of the node that is being translated."""

    def __init__(self, snapshots: Snapshots | None = None) -> None:
        super().__init__(snapshots)
        self.node = ""
        self.shape: list[int] = []  # of its first result
        self.dtype = DType.float32
        self.wants_indices = False  # whether its second result is used
        self.trains = False  # whether it is a pass of a training step, whose casts may be skipped as Inductor's are
        self.may_draw = False  # random numbers
        self.symbols: Mapping[Any, int] = {}  # the open size that each of PyTorch's symbols stands for
        self.evaluated: dict[str, set[str]] = {}  # the constants that each operator read which PyTorch ran for us

    def label(self, stem: str) -> str:
        return self.node

    def __call__(self, operator: str, *arguments: Any, **attributes: Any) -> Traced:
        return self.call(operator, self.node, *arguments, **attributes)

    def several(self, operator: str, count: int, *arguments: Any, **attributes: Any) -> list[Traced]:
        inputs = [None if each is None else each.name for each in arguments]
        return list(map(self.traced, self.recorder.several(operator, count, self.node, inputs, attributes)))

    def promoted(self, operator: str, *arguments: Any, **attributes: Any) -> Traced:
        """With integer tensors made float where PyTorch would, and numbers in a type that keeps them."""
        values = [each for each in arguments if isinstance(each, Traced)]
        floats = [each.spec.dtype for each in values if not each.spec.dtype.is_integer]
        floats += ([] if self.dtype.is_integer else [self.dtype]) + [
            DType.float32 for each in arguments if isinstance(each, float | Ratio)
        ]
        like = floats[0] if floats else DType.int64
        converted = [
            self.converted(each, like.compute_type)
            if floats and isinstance(each, Traced) and each.spec.dtype.is_integer
            else each
            for each in arguments
        ]
        if not floats and self.dtype is not DType.bool:
            converted = [self.converted(each, self.dtype) if isinstance(each, Traced) else each for each in converted]
        return self(operator, *(each if each is None else self.value(each, like) for each in converted), **attributes)

    def converted(self, value: Traced, dtype: DType) -> Traced:
        return value if value.spec.dtype is dtype else self("Narrow", value, to=dtype.name)


Translation = Callable[..., Traced | Sequence[Traced | None]]
T = TypeVar("T", bound=Translation)
TRANSLATIONS: dict[str, Translation] = {}


def lacks(what: str) -> NoReturn:
    """`what` names the argument at fault, and follows the operator's name in the message."""
    raise Unsupported(what)


def registering(table: dict[str, Translation]) -> Callable[..., Callable[[T], T]]:
    """Makes a decorator that enters a translation in the table under the given names."""

    def register(names: Sequence[str], translation: T) -> T:
        table.update(dict.fromkeys(names, translation))
        return translation

    return lambda *names: partial(register, names)


translates = registering(TRANSLATIONS)


def _as(operator: str, count: int, **attributes: Any) -> Translation:
    """Of the first `count` arguments; the rest say where and how the result is stored."""
    return lambda s, *arguments: s.promoted(operator, *arguments[:count], **attributes)


def _scaled(s: Scope, value: Any, factor: Any) -> Any:
    if factor == 1:
        return value
    return s.promoted("Mul", value, factor) if isinstance(value, Traced) else value * factor


_UNARY = "Relu Sigmoid Tanh Exp Log Sqrt Erf Sin Cos Abs Neg Floor Ceil Reciprocal Mish HardSwish"
_BINARY = {"mul": "Mul", "maximum": "Max", "minimum": "Min", "clamp_min": "Max", "clamp_max": "Min"}
_BINARY |= {"eq": "Equal", "lt": "Less", "gt": "Greater", "le": "LessOrEqual", "ge": "GreaterOrEqual"}
TRANSLATIONS |= {name.lower(): _as(name, 1) for name in (*_UNARY.split(), *map(str.capitalize, TRIGONOMETRY))}
TRANSLATIONS |= {name: _as(operator, 2) for name, operator in _BINARY.items()}
TRANSLATIONS |= {name: _as("Apply", 1, function=name) for name in ("silu", "hardsigmoid", "rsqrt", "expm1", "log1p")}
TRANSLATIONS |= {
    "add": lambda s, a, b, alpha: s.promoted("Add", a, _scaled(s, b, alpha)),
    "sub": lambda s, a, b, alpha: s.promoted("Sub", a, _scaled(s, b, alpha)),
    "rsub": lambda s, a, b, alpha: s.promoted("Sub", b, _scaled(s, a, alpha)),
    "remainder": _as("Mod", 2),
    "fmod": _as("Mod", 2, fmod=1),
    "ne": lambda s, a, b: s("Not", s.promoted("Equal", a, b)),
    "sign": lambda s, x: s.promoted("Where", s("Equal", x, x), s("Sign", x), 0),  # which is 0 for NaN
    "any": lambda s, x, dims=None, *_: _reduced(s, "ReduceMax", s("Cast", x, to="bool"), dims),
    "logical_not": lambda s, x: s("Not", x),
    "where": lambda s, test, yes, no: s.promoted("Where", test, yes, no),
    "clamp": _as("Clip", 3),
    "hardtanh": _as("Clip", 3),
    "leaky_relu": lambda s, x, slope: s("LeakyRelu", x, alpha=slope),
    "_prelu_kernel": _as("PRelu", 2),
    "gelu": lambda s, x, approximate: s("Gelu", x, approximate=approximate),
    "elu": lambda s, x, alpha, scale, input_scale: (
        _scaled(s, s("Elu", x, alpha=alpha), scale)
        if input_scale == 1
        else s("Celu", x, alpha=alpha)
        if (scale, input_scale) == (1, 1 / alpha)
        else lacks(f"with input_scale={input_scale}")
    ),
    "softplus": lambda s, x, beta, threshold: s.promoted(
        "Where",
        s.promoted("Greater", scaled := _scaled(s, x, beta), threshold),
        x,
        _scaled(s, s("Softplus", scaled), 1 / beta),
    ),
    "_softmax": lambda s, x, dim, _: s("Softmax", x, axis=dim),
    "_safe_softmax": lambda s, x, dim, _: s("Softmax", s.converted(x, s.dtype), axis=dim, zeroes=1),
    "isnan": lambda s, x: s("IsNaN", x),
    "isinf": lambda s, x: s("IsNaN" if x.spec.dtype.is_integer else "IsInf", x),  # neither holds of an integer
    "atan2": _as("Atan2", 2),
    "trunc": lambda s, x: x if s.dtype.is_integer else _truncated(s, x),
    "_log_softmax": lambda s, x, dim, _: s("LogSoftmax", x, axis=dim),
    "bmm": _as("MatMul", 2),
    "linear": lambda s, x, weight, bias: s("Linear", x, weight, bias),
    "addmm": lambda s, c, a, b, beta, alpha: s("Gemm", a, b, c, alpha=alpha, beta=beta),
    "_to_copy": lambda s, x, *_: s("Narrow" if s.trains else "Cast", x, to=s.dtype.name),
    "copy": lambda s, _, x, *__: s("Expand", s("Cast", x, to=s.dtype.name), shape=s.shape),
    "expand": lambda s, x, *_: s("Expand", x, shape=s.shape),
    "repeat": lambda s, x, counts: s("Tile", x.reshape([1] * (len(counts) - x.ndim) + [*x.shape]), repeats=counts),
    "permute": lambda s, x, dims: s("Transpose", x, perm=dims),
    "slice": lambda s, x, dim, start, end, step: x[(*[slice(None)] * (dim % x.ndim), slice(start, end, step))],
    "select": lambda s, x, dim, index: x[(*[slice(None)] * (dim % x.ndim), index)],
    "flip": lambda s, x, dims: x[
        tuple(slice(None, None, -1 if a in dims or a - x.ndim in dims else 1) for a in range(x.ndim))
    ],
    "index_select": lambda s, x, dim, index: s("Gather", x, index.reshape(-1), axis=dim),
    "embedding": lambda s, table, indices, *_: s("Gather", table, indices),
    "cat": lambda s, parts, dim: s(
        "Concat", *(s.converted(p, s.dtype) for p in parts if p.ndim == len(s.shape)), axis=dim
    ),
    "constant_pad_nd": lambda s, x, sides, value: s("Pad", x, **padding_of(sides, "constant", value)),
    "pad": lambda s, x, sides, mode, value: s("Pad", x, **padding_of(sides, mode, value)),
    "native_layer_norm": lambda s, x, shape, weight, bias, eps: [
        s("LayerNormalization", x, weight, bias, axis=-len(shape), epsilon=eps)
    ],
    "native_group_norm": lambda s, x, weight, bias, n, c, hw, groups, eps: [
        s("GroupNormalization", x, weight, bias, num_groups=groups, epsilon=eps)
    ],
    "_native_batch_norm_legit_no_training": lambda s, x, weight, bias, mean, variance, momentum, eps: [
        s("BatchNormalization", x, weight, bias, mean, variance, epsilon=eps)
    ],
}
TRANSLATIONS["prims.convert_element_type"] = TRANSLATIONS["_to_copy"]
for _name in ("alias", "clone", "detach", "lift_fresh_copy"):
    TRANSLATIONS[_name] = lambda s, x, *_: x
for _name in ("view", "_unsafe_view", "unsqueeze"):
    TRANSLATIONS[_name] = lambda s, x, *_: x.reshape(s.shape) if x.spec.dtype is s.dtype else lacks("as another type")
for _name, _operator in (("and", "And"), ("or", "Or"), ("xor", "Xor")):

    @translates(f"logical_{_name}", f"bitwise_{_name}")
    def _logical(s: Scope, a: Any, b: Any, operator: str = _operator) -> Traced:
        if s.dtype is not DType.bool:
            return s.promoted(f"Bitwise{operator}", a, b)
        return s(operator, *(s("Cast", s.value(each), to="bool") for each in (a, b)))


@translates("squeeze")
def _squeeze(s: Scope, x: Traced, dims: Any = None) -> Traced:
    """An open size that may be one would change the rank."""
    named = range(x.ndim) if dims is None or not x.ndim else [dim % x.ndim for dim in listed(dims)]
    return x.reshape([size for axis, size in enumerate(x.shape) if axis not in named or not same_number(size, 1)])


@translates("bitwise_not")
def _bitwise_not(s: Scope, x: Traced) -> Traced:
    return s("Not" if s.dtype is DType.bool else "BitwiseNot", x)


@translates("round")
def _round(s: Scope, x: Traced, decimals: int = 0) -> Traced:
    return lacks(f"with decimals={decimals}") if decimals else s("Round", x)


def _truncated(s: Scope, x: Traced) -> Traced:
    return s("Where", s.promoted("Less", x, 0), s("Ceil", x), s("Floor", x))


@translates("pow")
def _power(s: Scope, base: Any, exponent: Any) -> Traced:
    """Integers are raised by squaring, so that they are exact and wrap as PyTorch's do."""
    if not s.dtype.is_integer or (isinstance(exponent, int) and 0 <= exponent <= 3):
        return s.promoted("Pow", base, exponent)
    bits = exponent.bit_length() if isinstance(exponent, int) else 8 * s.dtype.size_bytes
    result, square, rest = s.value(1, s.dtype), base, exponent
    for _ in range(bits):
        bit = s.promoted("Mod", rest, 2)
        result = s.promoted("Where", bit, s.promoted("Mul", result, square), result)
        square, rest = s.promoted("Mul", square, square), s.promoted("Div", s.promoted("Sub", rest, bit), 2)
    is_unit = s("Equal", s.promoted("Abs", base), 1)
    return s.promoted("Where", s("Less", s.value(exponent), 0), s.promoted("Where", is_unit, result, 0), result)


@translates("div")
def _divide(s: Scope, a: Any, b: Any, rounding: str | None = None) -> Traced:
    if rounding is not None and not s.dtype.is_integer:
        if rounding == "floor":
            return s.promoted("FloorDiv", a, b)
        return _truncated(s, s("Cast", s.promoted("Div", a, b), to=s.dtype.name))
    if rounding == "floor":
        a = s.promoted("Sub", a, s.promoted("Mod", a, b))
    return s.promoted("Div", a, b)


@translates("convolution")
def _convolution(
    s: Scope,
    x: Traced,
    weight: Traced,
    bias: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    output_padding: Any,
    groups: int,
) -> Traced:
    steps = pool_attributes(x.ndim - 2, weight.shape[2:], stride, padding, dilation, False)
    del steps["ceil_mode"]
    if transposed:
        steps["output_padding"] = list(output_padding) * ((x.ndim - 2) // len(output_padding))
    return s("ConvTranspose" if transposed else "Conv", x, weight, bias, group=groups, **steps)


def _our_own(operator: str) -> Translation:
    """A converted layer, or a call of convsmith's in the model."""

    def translation(s: Scope, first: Traced, second: Traced, bias: Any, size: Any, _: Any, *rest: Any) -> Traced:
        stride, sides, dilation, groups, mode, flip, precision, dtype, _ = rest
        dims, steps = len(stride), (tuple(stride), tuple(zip(sides[::2], sides[1::2], strict=True)), tuple(dilation))
        settings = Settings(
            dims, *steps, groups, mode, plain_layout(dims), flip, precision, dtype, operator, tuple(size)
        )
        return record_convolution(s, settings, first, second, bias, None)

    return translation


for _name, _direction in (("", CONVOLUTION), ("_input", INPUT_GRADIENT), ("_weight", WEIGHT_GRADIENT)):
    TRANSLATIONS[f"convsmith.conv2d{_name}"] = _our_own(_direction)


@translates("mm")
def _matrix_product(s: Scope, a: Traced, b: Traced) -> Traced:
    producer = s.recorder.tensors[a.name].value.producer
    if s.trains and producer and isinstance(producer.op, Permute) and not s.dtype.is_integer:
        return s("TransposedMatMul", a.permute(1, 0), b)
    return s.promoted("MatMul", a, b)


@translates("instance_norm")
def _instance_norm(
    s: Scope, x: Traced, weight: Any, bias: Any, mean: Any, variance: Any, own: bool, _: Any, eps: float, *__: Any
) -> Traced:
    if own:
        return s("InstanceNormalization", x, weight, bias, epsilon=eps)
    return s("BatchNormalization", x, weight, bias, mean, variance, epsilon=eps)


@translates("_native_batch_norm_legit", "native_batch_norm")
def _batch_norm(s: Scope, x: Traced, weight: Any, bias: Any, *rest: Any) -> list[Traced]:
    """Without running statistics, and on one image, it is an instance norm."""
    *statistics, training, _, eps = rest
    if not training:
        return [s("BatchNormalization", x, weight, bias, *statistics, epsilon=eps)]
    if x.shape[0] != 1 or any(each is not None for each in statistics):
        lacks("with training=True")
    return [s("InstanceNormalization", x, weight, bias, epsilon=eps)]


def _batched(s: Scope, dims: int, x: Traced, operator: str, **attributes: Any) -> Traced:
    return s(operator, x if x.ndim == dims + 2 else x[None], **attributes).reshape(s.shape)


def _register_for(dims: int) -> None:
    @translates(f"max_pool{dims}d_with_indices")
    def max_pool(s: Scope, x: Traced, *window: Any) -> list[Traced]:
        x, attributes = x if x.ndim == dims + 2 else x[None], pool_attributes(dims, *window)
        results = [s("MaxPool", x, **attributes)]
        if s.wants_indices:
            results.append(s("MaxPoolPlaces", x, results[0], window=attributes, across_planes=0))
        return [each.reshape(s.shape) for each in results]

    @translates(f"avg_pool{dims}d")
    def average_pool(
        s: Scope, x: Traced, size: Any, stride: Any, padding: Any, ceil: bool, padded: bool, divisor: Any = None
    ) -> Traced:
        windows = pool_attributes(dims, size, stride, padding, 1, ceil)
        return _batched(s, dims, x, "AveragePool", **windows, count_include_pad=int(padded), divisor=divisor)

    TRANSLATIONS.update(
        {
            f"adaptive_avg_pool{dims}d": lambda s, x, _: s("AdaptivePool", x, sizes=s.shape[-dims:], average=1),
            f"adaptive_max_pool{dims}d": lambda s, x, _: [s("AdaptivePool", x, sizes=s.shape[-dims:], average=0)],
            f"reflection_pad{dims}d": lambda s, x, sides: s("Pad", x, **padding_of(sides, "reflect")),
            f"replication_pad{dims}d": lambda s, x, sides: s("Pad", x, **padding_of(sides, "replicate")),
            f"upsample_nearest{dims}d": _upsample("nearest"),
            f"_upsample_nearest_exact{dims}d": _upsample("nearest-exact"),
        }
    )


def _upsample(mode: str, antialias: bool = False) -> Translation:
    def translation(s: Scope, x: Traced, _: Any, *rest: Any) -> Traced:
        """The scales come last, as one list or one by one."""
        aligned, *scales = (False, *rest) if mode.startswith("nearest") else rest
        scales = scales[0] if isinstance(scales[0], list) else scales
        operator, attributes = interpolation(
            x.shape[2:], s.shape[2:], scales if all(scales) else None, mode, aligned, antialias
        )
        if operator != "Resize" or not s.dtype.is_integer:
            return s(operator, x, **attributes)
        for axis in reversed(attributes["axes"]):  # PyTorch rounds and clips uint8 after each axis, the last first
            one = {name: [attributes[name][axis]] for name in ("axes", "sizes", "scales") if attributes[name]}
            exact = s(operator, s.converted(x, DType.float32), **attributes | one)
            x = s.promoted("Clip", s("Floor", s.promoted("Add", exact, 0.5)), 0, 255)
        return x

    return translation


for _dims in (1, 2, 3):
    _register_for(_dims)
for _name in ("linear1d", "bilinear2d", "trilinear3d", "bicubic2d"):
    TRANSLATIONS[f"upsample_{_name}"] = _upsample(_name[:-2])
for _name in ("bilinear", "bicubic"):
    TRANSLATIONS[f"_upsample_{_name}2d_aa"] = _upsample(_name, antialias=True)
for _name in ("adaptive_avg_pool2d", "adaptive_avg_pool3d"):
    TRANSLATIONS[f"_{_name}"] = TRANSLATIONS[_name]


def _reduced(s: Scope, operator: str, x: Traced, dims: Any) -> Traced:
    """No axes mean all of them."""
    axes = [dims] if isinstance(dims, int) else dims if isinstance(dims, list) else None
    return s(operator, x, axes=axes if x.ndim else None).reshape(s.shape)


def _reduction(operator: str) -> Translation:
    def translation(s: Scope, x: Traced, dims: Any = None, *_: Any) -> Traced:
        return _reduced(
            s, operator, s.converted(x, s.dtype) if x.spec.dtype.is_integer or s.dtype.is_integer else x, dims
        )

    return translation


def _position(s: Scope, operator: str, x: Traced, dim: int | None) -> Traced:
    return s(operator, x.reshape(-1) if dim is None else x, axis=dim or 0).reshape(s.shape)


def _extreme(kind: str) -> Translation:
    def translation(s: Scope, x: Traced, other: Any = None, *_: Any) -> Traced | list[Traced]:
        if isinstance(other, Traced):
            return s.promoted(kind, x, other)
        values = _reduced(s, f"Reduce{kind}", x, other)
        return values if other is None else [values, _position(s, f"Arg{kind}", x, other)]

    return translation


_REDUCTIONS = {"mean": "Mean", "sum": "Sum", "prod": "Prod", "amax": "Max", "amin": "Min"}
TRANSLATIONS |= {name: _reduction(f"Reduce{kind}") for name, kind in _REDUCTIONS.items()}
TRANSLATIONS |= {
    "max": _extreme("Max"),
    "min": _extreme("Min"),
    "argmax": lambda s, x, dim, _: _position(s, "ArgMax", x, dim),
    "argmin": lambda s, x, dim, _: _position(s, "ArgMin", x, dim),
    "linalg_vector_norm": lambda s, x, order, dims, *_: (
        _reduced(s, f"ReduceL{int(order)}", x, dims) if order in (1, 2) else lacks(f"with ord={order}")
    ),
}


@translates("var")
def _variance(s: Scope, x: Traced, *rest: Any) -> Traced:
    dims, correction = rest[:2] if len(rest) == 3 else (None, *rest)
    correction = 1 if correction is None else float(correction)
    terms = math.prod(x.shape) // most(math.prod(s.shape), 1)
    return s("Variance", x, axes=dims or list(range(x.ndim)), divisor=max(terms - correction, 0)).reshape(s.shape)


@translates("var_mean")
def _variance_and_mean(s: Scope, x: Traced, *rest: Any) -> list[Traced]:
    return [_variance(s, x, *rest), _reduced(s, "ReduceMean", x, rest[0] if len(rest) == 3 else None)]


@translates("split_with_sizes")
def _split(s: Scope, x: Traced, sizes: list[int], dim: int) -> list[Traced]:
    starts = [sum(sizes[:index]) for index in range(len(sizes))]
    return [s("Slice", x, starts=[at], ends=[at + size], axes=[dim]) for at, size in zip(starts, sizes, strict=True)]
