"""Quantising and dequantising, and how a product of two dequantised tensors comes to run on the 8-bit ones.

Dequantising makes floats, and notes their QuantParams. A convolution with those for both factors reads the 8-bit values
instead, and the floats that nothing else reads are pruned.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from convsmith.cpu.elementwise import nearest, unbroadcast
from convsmith.graph.ir import Compute, Concat, Convolve, QuantParams, Resample, Value
from convsmith.graph.tensor import Tensor, convolve, selecting_type
from convsmith.spec.dtype import EIGHT_BIT, DType
from convsmith.spec.formulas import Formula, Writer
from convsmith.spec.functions import QUANTISERS

# (type, zero point): the same values with their top bit flipped have zero point 0, which any kernel can pad with.
_CENTRED = {(DType.int8, -128): DType.uint8, (DType.uint8, 128): DType.int8}
_MAX_HOISTING = 8
_MAX_TERMS = 2**31 // (255 * 255)  # the longest reduction that is sure to fit int32
Argument = Value | float


def _chain(x: Value, *steps: tuple[str, Argument]) -> tuple[Formula, list[Value]]:
    """Each function takes the one before, and one more argument."""
    writer = Writer[Value]()
    last = writer.operand(x)
    for name, other in steps:
        if isinstance(other, Value) or other != {"subtract": 0, "multiply": 1, "divide": 1}.get(name):
            last = writer.step(name, last, writer.operand(other) if isinstance(other, Value) else writer.scalar(other))
    return writer.finish(last)


def quantiser(x: Value, scale: Argument, zero: Argument, dtype: DType) -> tuple[Compute, list[Value]]:
    """float8 has no zero point, and is rounded as it is stored."""
    formula, operands = _chain(x, ("divide", scale), *([(QUANTISERS[dtype], zero)] if dtype.is_integer else []))
    return Compute(formula, x.dtype.compute_type, x.shape), operands


def dequantiser(q_values: Value, scale: Argument, zero: Argument) -> tuple[Compute, list[Value]]:
    formula, operands = _chain(q_values, ("subtract", zero), ("multiply", scale))
    return Compute(formula, DType.float32, q_values.shape, dequantises=q_values.dtype in EIGHT_BIT), operands


def on_quantised(op: Any, scale: float, zero: int, dtype: DType) -> Any:
    """What an op that only selects elements becomes, if it is to select among quantised values."""
    if not isinstance(op, Resample):
        return op
    start = op.start / scale if dtype is DType.float8_e4m3fn else np.rint(op.start / scale) + zero
    return replace(
        op,
        start=nearest(start, dtype).astype(selecting_type(dtype).numpy).item(),
        compute_type=selecting_type(dtype),
    )


def _number(x: Tensor | None) -> float | None:
    """Its one value, if it is a constant that has only one. Nothing is zero."""
    if x is None:
        return 0
    data = None if x.value.data is None else unbroadcast(x.value.data).astype(np.float64)
    return float(data.flat[0]) if data is not None and data.size and (data == data.flat[0]).all() else None


def _argument(x: Tensor | None, rank: int) -> Argument:
    number = _number(x)
    return x.with_rank(rank).value if x is not None and number is None else number or 0


def _is_plain(scale: Argument, zero: Argument) -> bool:
    return not isinstance(scale, Value) and not isinstance(zero, Value) and 0 < scale < np.inf


def quantised(x: Tensor, scale: Tensor, zero: Tensor | None, dtype: DType) -> Tensor:
    """The scale and the zero point broadcast to `x`."""
    builder, parameters = x.builder, (_argument(scale, x.rank), _argument(zero, x.rank))
    if not _is_plain(*parameters) or dtype not in EIGHT_BIT or x.value.data is not None:
        return builder.add(*quantiser(x.value, *parameters, dtype), x.shape, dtype)
    step, offset = _number(scale) or 1, int(_number(zero) or 0)
    if (other := _CENTRED.get((dtype, offset))) is None:
        return _encoded(x, step, offset, dtype)
    q_values = _encoded(x, step, 0, other).value
    result = builder.add(*quantiser(q_values, 1, offset, dtype), x.shape, dtype)
    builder.quant_params[result.value] = QuantParams(q_values, np.array(1.0), np.array(-offset))
    return result


def _encoded(x: Tensor, scale: float, zero: int, dtype: DType, room: int = _MAX_HOISTING) -> Tensor:
    """It moves above views, concats and max pools, where it may meet a convolution or a dequantisation."""
    builder, node, key = x.builder, x.value.producer, (x.value, scale, zero, dtype)
    known = builder.quant_params.get(x.value)
    if known and known.q_values.dtype is dtype and (known.scale == scale).all() and (known.zero == zero).all():
        return Tensor(builder, known.q_values)
    if key not in builder.quantised_copies:
        if node and node.only_selects and room:
            count = len(node.inputs) if isinstance(node.op, Concat) else 1
            parts = [
                _encoded(Tensor(builder, part), scale, zero, dtype, room - 1).value for part in node.inputs[:count]
            ]
            q_values = builder.add(
                on_quantised(node.op, scale, zero, dtype), parts + node.inputs[count:], x.shape, dtype
            )
            if q_values.value.producer:
                q_values.value.producer.origins = node.origins
        else:
            q_values = builder.add(*quantiser(x.value, scale, zero, dtype), x.shape, dtype)
        builder.quantised_copies[key] = q_values.value
    return Tensor(builder, builder.quantised_copies[key])


def dequantised(q_values: Tensor, scale: Tensor, zero: Tensor | None, dtype: DType) -> Tensor:
    """The scale and the zero point broadcast to the quantised values."""
    builder, step, offset = q_values.builder, _argument(scale, q_values.rank), _argument(zero, q_values.rank)
    is_constant, is_plain = q_values.value.data is not None, _is_plain(step, offset)
    if is_plain and not is_constant and (other := _CENTRED.get((q_values.dtype, int(_number(zero) or 0)))):
        q_values, offset = _encoded(q_values, 1, -int(_number(zero) or 0), other), 0
    result = builder.add(*dequantiser(q_values.value, step, offset), q_values.shape, dtype)
    arrays = [each.data if isinstance(each, Value) else np.array(each) for each in (step, offset)]
    if q_values.dtype in EIGHT_BIT and (is_plain or is_constant) and arrays[0] is not None and arrays[1] is not None:
        whole = [np.broadcast_to(each, q_values.shape) if each.ndim else each for each in (arrays[0], arrays[1])]
        builder.quant_params[result.value] = QuantParams(q_values.value, *whole)
    return result


def _by_filter(array: Any) -> Any:
    """A weight's scales or zero points, one for each filter or one for all; None if they vary within a filter."""
    rows = unbroadcast(array).reshape(len(unbroadcast(array)) if array.ndim else 1, -1).astype(np.float64)
    return rows[:, 0] if rows.size and (rows == rows[:, :1]).all() else None


def product(x: Tensor, weight: Tensor, bias: Tensor | None, op: Convolve) -> Tensor:
    """As `convolve`, but on the factors' quantised values, if they have any that suit."""
    builder, floats = x.builder, convolve(x, weight, bias, op)
    a, b = builder.quant_params.get(x.value), builder.quant_params.get(weight.value)
    if not (a and b) or x.dtype.is_integer or a.scale.ndim or a.zero.ndim or not floats.value.producer:
        return floats
    scales, zeros = _by_filter(b.scale), _by_filter(b.zero)
    if scales is None or zeros is None or a.q_values.dtype.is_integer != b.q_values.dtype.is_integer:
        return floats
    q_values, filters = Tensor(builder, a.q_values), Tensor(builder, b.q_values)
    if a.q_values.dtype.is_integer:
        if (op.transposed and a.zero) or weight.value.size // weight.shape[0] >= _MAX_TERMS:
            return (
                floats  # the gaps in a dilated input are zeros, not the zero point; and the accumulators must not wrap
            )
        x_zero, weight_zero = builder.constant(a.zero, q_values.dtype), builder.constant(zeros, filters.dtype)
        accumulators = centred_product(q_values, filters, x_zero, weight_zero, op, DType.float32)
    elif a.zero or zeros.any():
        return floats
    else:
        accumulators = convolve(q_values, filters, None, op)
    y = accumulators * builder.constant((a.scale * scales).reshape(op.along(1)), DType.float32)
    return (y if bias is None else y + bias.reshape(*op.along(1))).cast(x.dtype)


def centred_product(
    x: Tensor, weight: Tensor, x_zero: Tensor | None, weight_zero: Tensor | None, op: Convolve, dtype: DType
) -> Tensor:
    """The sums of (x - its zero point) (weight - its zero points), to which padding adds nothing, as `dtype`."""
    builder, number = x.builder, _number(x_zero)

    def with_filters(filters: Tensor) -> Tensor:
        if x_zero is not None and number is None:
            level = x_zero.reshape(1).expand(1, *x.shape[1:])
            accumulators = convolve(x, filters, None, op) - convolve(level, filters, None, op)
        else:
            filter_sums = (
                (filters.reduce("sum", range(1, filters.rank)) * -int(number)).reshape(-1).cast(DType.int32)
                if number
                else None
            )
            accumulators = convolve(x, filters, filter_sums, replace(op, padding_value=int(number or 0)))
        return accumulators if dtype.is_integer else accumulators.cast(dtype, wide=True)

    if weight_zero is None or _number(weight_zero) == 0:
        return with_filters(weight)
    if weight.value.data is not None and weight_zero.value.data is not None:
        centred = weight.value.data.astype(np.int16) - weight_zero.value.data.reshape(op.along(0))
        if centred.min(initial=0) >= -128 and centred.max(initial=0) <= 127:
            return with_filters(builder.constant(centred, DType.int8))
    ones = builder.constant(1, DType.int8).expand(1 if op.groups == 1 else weight.shape[0], *weight.shape[1:])
    return with_filters(weight) - with_filters(ones) * weight_zero.reshape(*op.along(1)).cast(dtype)
