"""Floats that stand for 8-bit codes: how they are made, and how a product of two becomes one of the codes.

Dequantising makes the floats, and notes their Coding. A convolution that finds one for each factor reads the codes
instead, and the floats that nothing else reads are pruned.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from convsmith.cpu.elementwise import nearest, unbroadcast
from convsmith.graph.ir import Coding, Compute, Concat, Convolve, Resample, Value
from convsmith.graph.tensor import Tensor, convolve, selecting_type
from convsmith.spec.dtype import EIGHT_BIT, DType
from convsmith.spec.formulas import Formula, Writer
from convsmith.spec.functions import QUANTISERS

# (type, zero point): the same codes with their top bit flipped have zero point 0, which any kernel can pad with.
_CENTRED = {(DType.int8, -128): DType.uint8, (DType.uint8, 128): DType.int8}
_MAX_HOISTING = 8
_MAX_TERMS = 2**31 // (255 * 255)  # whose sum is sure to fit int32
Argument = Value | float


def _chain(x: Value, *steps: tuple[str, Argument]) -> tuple[Formula, list[Value]]:
    """Each function takes the one before, and one more argument."""
    writer = Writer[Value]()
    last = writer.operand(x)
    for name, other in steps:
        if isinstance(other, Value) or other != {"subtract": 0, "multiply": 1, "divide": 1}.get(name):
            last = writer.step(name, last, writer.operand(other) if isinstance(other, Value) else writer.number(other))
    return writer.finish(last)


def encoder(x: Value, scale: Argument, zero: Argument, dtype: DType) -> tuple[Compute, list[Value]]:
    """float8 has no zero point, and is rounded as it is stored."""
    formula, operands = _chain(x, ("divide", scale), *([(QUANTISERS[dtype], zero)] if dtype.is_integer else []))
    return Compute(formula, x.dtype.sum_type, x.shape), operands


def decoder(codes: Value, scale: Argument, zero: Argument) -> tuple[Compute, list[Value]]:
    formula, operands = _chain(codes, ("subtract", zero), ("multiply", scale))
    return Compute(formula, DType.float32, codes.shape, decodes=codes.dtype in EIGHT_BIT), operands


def on_codes(op: Any, scale: float, zero: int, dtype: DType) -> Any:
    """What an op that only selects becomes, if it is to select among codes."""
    if not isinstance(op, Resample):
        return op
    start = op.start / scale if dtype is DType.float8_e4m3fn else np.rint(op.start / scale) + zero
    return replace(
        op, start=nearest(start, dtype).astype(selecting_type(dtype).numpy).item(), sum_type=selecting_type(dtype)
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
        return builder.add(*encoder(x.value, *parameters, dtype), x.shape, dtype)
    step, offset = _number(scale) or 1, int(_number(zero) or 0)
    if (other := _CENTRED.get((dtype, offset))) is None:
        return _encoded(x, step, offset, dtype)
    codes = _encoded(x, step, 0, other).value
    result = builder.add(*encoder(codes, 1, offset, dtype), x.shape, dtype)
    builder.codings[result.value] = Coding(codes, np.array(1.0), np.array(-offset))
    return result


def _encoded(x: Tensor, scale: float, zero: int, dtype: DType, room: int = _MAX_HOISTING) -> Tensor:
    """It goes above views, concats and max pools, where it may meet a convolution, or the codes themselves."""
    builder, node, key = x.builder, x.value.producer, (x.value, scale, zero, dtype)
    known = builder.codings.get(x.value)
    if known and known.codes.dtype is dtype and (known.scale == scale).all() and (known.zero == zero).all():
        return Tensor(builder, known.codes)
    if key not in builder.encoded:
        if node and node.only_selects and room:
            count = len(node.inputs) if isinstance(node.op, Concat) else 1
            parts = [
                _encoded(Tensor(builder, part), scale, zero, dtype, room - 1).value for part in node.inputs[:count]
            ]
            codes = builder.add(on_codes(node.op, scale, zero, dtype), parts + node.inputs[count:], x.shape, dtype)
            if codes.value.producer:
                codes.value.producer.origins = node.origins
        else:
            codes = builder.add(*encoder(x.value, scale, zero, dtype), x.shape, dtype)
        builder.encoded[key] = codes.value
    return Tensor(builder, builder.encoded[key])


def dequantised(codes: Tensor, scale: Tensor, zero: Tensor | None, dtype: DType) -> Tensor:
    """The scale and the zero point broadcast to the codes."""
    builder, step, offset = codes.builder, _argument(scale, codes.rank), _argument(zero, codes.rank)
    is_constant, is_plain = codes.value.data is not None, _is_plain(step, offset)
    if is_plain and not is_constant and (other := _CENTRED.get((codes.dtype, int(_number(zero) or 0)))):
        codes, offset = _encoded(codes, 1, -int(_number(zero) or 0), other), 0
    result = builder.add(*decoder(codes.value, step, offset), codes.shape, dtype)
    arrays = [each.data if isinstance(each, Value) else np.array(each) for each in (step, offset)]
    if codes.dtype in EIGHT_BIT and (is_plain or is_constant) and arrays[0] is not None and arrays[1] is not None:
        whole = [np.broadcast_to(each, codes.shape) if each.ndim else each for each in (arrays[0], arrays[1])]
        builder.codings[result.value] = Coding(codes.value, *whole)
    return result


def _by_filter(array: Any) -> Any:
    """A weight's scales or zero points, one for each filter or one for all; None if they vary within a filter."""
    rows = unbroadcast(array).reshape(len(unbroadcast(array)) if array.ndim else 1, -1).astype(np.float64)
    return rows[:, 0] if rows.size and (rows == rows[:, :1]).all() else None


def product(x: Tensor, weight: Tensor, bias: Tensor | None, op: Convolve) -> Tensor:
    """As `convolve`, but of the factors' codes if they have any that suit."""
    builder, floats = x.builder, convolve(x, weight, bias, op)
    a, b = builder.codings.get(x.value), builder.codings.get(weight.value)
    if not (a and b) or x.dtype.is_integer or a.scale.ndim or a.zero.ndim or not floats.value.producer:
        return floats
    scales, zeros = _by_filter(b.scale), _by_filter(b.zero)
    if scales is None or zeros is None or a.codes.dtype.is_integer != b.codes.dtype.is_integer:
        return floats
    codes, filters = Tensor(builder, a.codes), Tensor(builder, b.codes)
    if a.codes.dtype.is_integer:
        if (op.transposed and a.zero) or weight.value.size // weight.shape[0] >= _MAX_TERMS:
            return floats  # the gaps between spread inputs are not padded; and the sums must not wrap
        x_zero, weight_zero = builder.constant(a.zero, codes.dtype), builder.constant(zeros, filters.dtype)
        sums = centred_product(codes, filters, x_zero, weight_zero, op, DType.float32)
    elif a.zero or zeros.any():
        return floats
    else:
        sums = convolve(codes, filters, None, op)
    y = sums * builder.constant((a.scale * scales).reshape(-1, 1, 1), DType.float32)
    return (y if bias is None else y + bias.reshape(-1, 1, 1)).cast(x.dtype)


def centred_product(
    x: Tensor, weight: Tensor, x_zero: Tensor | None, weight_zero: Tensor | None, op: Convolve, dtype: DType
) -> Tensor:
    """The sums of (x - its zero point) (weight - its zero points), to which padding adds nothing, as `dtype`."""
    builder, number = x.builder, _number(x_zero)

    def with_filters(filters: Tensor) -> Tensor:
        if x_zero is not None and number is None:
            level = x_zero.reshape(1).expand(1, *x.shape[1:])
            sums = convolve(x, filters, None, op) - convolve(level, filters, None, op)
        else:
            totals = (filters.total("sum", (1, 2, 3)) * -int(number)).reshape(-1).cast(DType.int32) if number else None
            sums = convolve(x, filters, totals, replace(op, padding_value=int(number or 0)))
        return sums if dtype.is_integer else sums.cast(dtype, wide=True)

    if weight_zero is None or _number(weight_zero) == 0:
        return with_filters(weight)
    if weight.value.data is not None and weight_zero.value.data is not None:
        centred = weight.value.data.astype(np.int16) - weight_zero.value.data.reshape(-1, 1, 1, 1)
        if centred.min(initial=0) >= -128 and centred.max(initial=0) <= 127:
            return with_filters(builder.constant(centred, DType.int8))
    ones = builder.constant(1, DType.int8).expand(1 if op.groups == 1 else weight.shape[0], *weight.shape[1:])
    return with_filters(weight) - with_filters(ones) * weight_zero.reshape(-1, 1, 1).cast(dtype)
