"""ONNX's quantised operators."""

from typing import Any

from convsmith.errors import InvalidProblem, Unsupported
from convsmith.graph.operator_table import operator
from convsmith.graph.operators.arithmetic import floating, overflowing
from convsmith.graph.operators.products import check_ranks, conv, convolution, matmul, with_a_height
from convsmith.graph.operators.windows import Sizes, window_axes
from convsmith.graph.quantised import centred_product, dequantised, quantised, quantiser
from convsmith.graph.tensor import Tensor, apply
from convsmith.graph.views import replaced
from convsmith.spec.dtype import ALL_TYPES, DType, as_dtype
from convsmith.spec.functions import QUANTISERS

_CODE_TYPES = (*QUANTISERS, DType.float8_e4m3fn)


def _aligned(name: str, parameter: Tensor | None, x: Tensor, axis: int, block_size: int = 0) -> Any:
    """A scale or a zero point, in a shape that broadcasts to `x`."""
    if parameter is None or parameter.value.size == 1:
        return parameter and parameter.reshape()
    axis, shape = x.axis(axis), parameter.shape
    if block_size > 0 and shape == replaced(x.shape, axis, -(-x.shape[axis] // block_size)):
        repeated = parameter.reshape(*shape[: axis + 1], 1, *shape[axis + 1 :])
        repeated = repeated.expand(*replaced(repeated.shape, axis + 1, block_size))
        return repeated.reshape(*replaced(shape, axis, -1)).slice(axis, 0, x.shape[axis])
    if block_size or shape != (x.shape[axis],):
        each = f"block of {block_size}" if block_size else "index"
        raise InvalidProblem(
            f"its {name} has shape {shape}; it needs one value, or one for each {each} along axis {axis} of {x.shape}"
        )
    return parameter.reshape(-1, *[1] * (x.rank - 1 - axis))


@operator("QuantizeLinear")
def quantize_linear(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: str | None = None,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    """`output_dtype` is a type's name. The division is in float32 at least, whatever `precision` permits."""
    dtype = as_dtype(output_dtype or (zero_point.dtype if zero_point else DType.uint8), "its result", _CODE_TYPES)
    scale, zero = _aligned("scale", scale, x, axis, block_size), _aligned("zero point", zero_point, x, axis, block_size)
    if dtype is DType.float8_e4m3fn and not saturate:
        return overflowing(x.cast(DType.float32, wide=True) / scale).cast(dtype)
    return quantised(x, scale, zero, dtype)


@operator("DequantizeLinear")
def dequantize_linear(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: str | None = None,
) -> Tensor:
    if zero_point and zero_point.dtype is not x.dtype:
        raise InvalidProblem(f"its zero point has type {zero_point.dtype}, but its input has {x.dtype}")
    as_dtype(x.dtype, "its input", _CODE_TYPES)
    scale, zero = _aligned("scale", scale, x, axis, block_size), _aligned("zero point", zero_point, x, axis, block_size)
    return dequantised(x, scale, zero, as_dtype(output_dtype or scale.dtype, "its result"))


@operator("DynamicQuantizeLinear")
def dynamic_quantize_linear(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    low, high = (apply(kind, floating(x).reduce(kind, range(x.rank)).reshape(), 0) for kind in ("minimum", "maximum"))
    scale = apply("where", high - low, (high - low) / 255, 1).cast(DType.float32, rounds=True, wide=True)
    zero = apply(QUANTISERS[DType.uint8], -low / scale, 0, dtype=DType.uint8)
    return quantised(x, scale, zero, DType.uint8), scale, zero


@operator("Saturate")
def saturated(x: Tensor, to: str) -> Tensor:
    """Our own: the nearest value of a type, as a convolution stores it."""
    dtype = as_dtype(to, "its result", ALL_TYPES)
    return x.builder.add(*quantiser(x.value, 1, 0, dtype), x.shape, dtype) if dtype in QUANTISERS else x.cast(dtype)


@operator("QLinearConv")
def qlinear_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero_point: Tensor,
    weight: Tensor,
    w_scale: Tensor,
    w_zero_point: Tensor,
    y_scale: Tensor,
    y_zero_point: Tensor,
    bias: Tensor | None = None,
    auto_pad: str = "NOTSET",
    dilations: Sizes = None,
    group: int = 1,
    kernel_shape: Sizes = None,
    pads: Sizes = None,
    strides: Sizes = None,
) -> Tensor:
    images, filters = dequantize_linear(x, x_scale, x_zero_point), dequantize_linear(weight, w_scale, w_zero_point, 0)
    biases = bias and bias * (x_scale.reshape() * w_scale.reshape(-1))
    y = conv(images, filters, biases, auto_pad, dilations, group, kernel_shape, pads, strides)
    return quantize_linear(y, y_scale, y_zero_point)


def _by_row(parameter: Tensor) -> Tensor:
    return parameter.reshape(-1, 1) if parameter.rank == 1 and parameter.value.size > 1 else parameter


@operator("QLinearMatMul")
def qlinear_matmul(
    a: Tensor,
    a_scale: Tensor,
    a_zero_point: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero_point: Tensor,
    y_scale: Tensor,
    y_zero_point: Tensor,
) -> Tensor:
    rows = dequantised(a, _by_row(a_scale), _by_row(a_zero_point), DType.float32)
    y = matmul(rows, dequantised(b, b_scale, b_zero_point, DType.float32))
    return quantised(
        y, _by_row(y_scale), _by_row(y_zero_point), as_dtype(y_zero_point.dtype, "its result", _CODE_TYPES)
    )


def _check_bytes(*pairs: tuple[Tensor, Tensor | None]) -> None:
    for factor, zero in pairs:
        if factor.dtype not in (DType.int8, DType.uint8) or (zero and zero.dtype is not factor.dtype):
            raise Unsupported(f"a factor has type {factor.dtype}; each must be int8 or uint8, like its zero point")


@operator("ConvInteger")
def conv_integer(
    x: Tensor,
    weight: Tensor,
    x_zero_point: Tensor | None = None,
    w_zero_point: Tensor | None = None,
    auto_pad: str = "NOTSET",
    dilations: Sizes = None,
    group: int = 1,
    kernel_shape: Sizes = None,
    pads: Sizes = None,
    strides: Sizes = None,
) -> Tensor:
    check_ranks(x, weight, kernel_shape)
    _check_bytes((x, x_zero_point), (weight, w_zero_point))
    zeros = (x_zero_point and x_zero_point.reshape(), _aligned("w_zero_point", w_zero_point, weight, 0))
    op = convolution(window_axes(x.shape[2:], weight.shape[2:], strides, dilations, pads, auto_pad), group)
    return with_a_height(x, weight, op, lambda x, w, op: centred_product(x, w, *zeros, op, DType.int32))


@operator("MatMulInteger")
def matmul_integer(
    a: Tensor, b: Tensor, a_zero_point: Tensor | None = None, b_zero_point: Tensor | None = None
) -> Tensor:
    _check_bytes((a, a_zero_point), (b, b_zero_point))
    rows, columns = a.with_rank(max(a.rank, 2)), b if b.rank > 1 else b.reshape(-1, 1)
    y, row_totals = matmul(rows, columns).cast(DType.int32), rows.reduce("sum", [-1])
    if a_zero_point:
        y = y - columns.reduce("sum", [-2]) * _by_row(a_zero_point)
        row_totals = row_totals - _by_row(a_zero_point).cast(DType.int64) * rows.shape[-1]
    y = y - row_totals * b_zero_point if b_zero_point else y
    kept = (size for size, factor in zip(y.shape[-2:], (a, b), strict=True) if factor.rank > 1)
    return y.reshape(*y.shape[:-2], *kept)
