"""Checks a convolution's arguments against each other, and states them as a problem."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from convsmith.errors import InvalidProblem, Unsupported
from convsmith.ops.directions import OPERATORS, Frame, Operator, Settings
from convsmith.ops.geometry import INTEGER_LIMIT
from convsmith.runtime.arrays.library import ArrayInfo
from convsmith.runtime.overlap import overlaps_itself
from convsmith.spec.conv import ConvProblem, FpropProblem, WgradProblem
from convsmith.spec.dtype import CONV_TYPES, EIGHT_BIT, FACTOR_TYPES, FLOATS, DType, as_dtype, checked_precision
from convsmith.spec.expression import Expression
from convsmith.spec.tensor import TensorSpec, dense_like

_INTEGERS = (DType.int8, DType.uint8)
# For each type of input that differs from the rest: the types of its weight, of its bias, and of its result by default.
_PARTNERS = {
    **dict.fromkeys(_INTEGERS, (_INTEGERS, (DType.int32, *_INTEGERS), DType.int32)),
    DType.float8_e4m3fn: ((DType.float8_e4m3fn,), (*FLOATS[:3], DType.float8_e4m3fn), DType.float16),
}


@dataclass(frozen=True)
class Statement:
    problem: ConvProblem
    result: TensorSpec  # in the caller's axes
    frame: Frame
    notes: tuple[str, ...]


def state(settings: Settings, arrays: dict[str, ArrayInfo], expression: Expression) -> Statement:
    """`arrays` holds the operator's two, perhaps "out" and "bias", and then the epilogue's, under any other names."""
    specs, operator = {name: info.spec for name, info in arrays.items()}, OPERATORS[settings.operator]
    frame = operator.frame(settings, specs)
    dtype = _result_type(specs, operator, settings)
    if settings.flip not in (False, True):
        raise InvalidProblem(f"flip is {settings.flip!r}; it must be True or False")

    layout = frame.layouts[2]
    result = layout.to_caller(TensorSpec.dense(frame.shape, dtype, layout.result_order(frame.first, frame.second)))
    if settings.like:
        result = replace(result, strides=dense_like(result.shape, settings.like))
    if "out" in arrays:
        result = checked_out(arrays["out"], result, settings.out_dtype)

    operands = [_bias(specs["bias"], frame.shape)] if "bias" in specs else []
    for name, spec in specs.items():
        if name not in (*operator.operands, "out", "bias"):
            operands.append(layout.to_problem(broadcast(name, spec, result.shape)))
    make: Callable[..., ConvProblem] = partial(FpropProblem, weight=frame.second.canonical())
    if operator.direction == "wgrad":
        make = partial(WgradProblem, gradient=frame.second.canonical())
    problem = make(
        frame.first.canonical(),
        layout.to_problem(result).canonical(),
        frame.axes,
        frame.groups,
        settings.padding_mode,
        bool(settings.flip),
        expression.after_bias() if "bias" in specs else expression,
        tuple(operand.canonical() for operand in operands),
        precision=settings.precision,
    )
    weight = frame.shape if operator.direction == "wgrad" else frame.second.shape
    if max(weight[0], weight[1] * frame.groups, math.prod(weight[1:])) >= INTEGER_LIMIT:
        raise Unsupported(f"weight has shape {weight}; the filters, and each one's size, must be below 2^30")
    may_wrap = problem.accumulator_type.is_integer and problem.largest_accumulator >= 2**31
    notes = (f"a sum of {problem.gemm_k} such products may not fit int32, and would then wrap",) if may_wrap else ()
    if isinstance(problem, FpropProblem) and operator.direction == "dgrad":
        problem = _as_dgrad(problem)
    return Statement(problem, result, frame, notes)


def _as_dgrad(given: FpropProblem) -> FpropProblem:
    """`given` has the right arrays, but the forward convolution's axes and weight."""
    weight, groups = given.weight.transposed(), given.groups
    if groups > 1 and weight.shape[0] == 1:  # with one filter to a group, the groups can still follow the filters
        shape, step = (groups, given.c, *weight.shape[2:]), weight.strides[1]
        weight = replace(weight, shape=shape, strides=(given.c * step, *weight.strides[1:])).canonical()
    axes = tuple(axis.transposed(size) for axis, size in zip(given.axes, given.input.shape[2:], strict=True))
    mode = given.padding_mode if given.padded else "zeros"
    return replace(given, weight=weight, axes=axes, padding_mode=mode, flip=not given.flip, transposed=True)


def _result_type(specs: dict[str, TensorSpec], operator: Operator, settings: Settings) -> DType:
    """Also checks that the other types go together."""
    first, second = operator.operands
    dtype = as_dtype(specs[first].dtype, first, FACTOR_TYPES)
    if dtype in EIGHT_BIT and operator.direction == "wgrad":
        raise Unsupported(f"{first} has type {dtype}; a weight's gradient takes one of {', '.join(map(str, FLOATS))}")
    weights, biases, result = _PARTNERS.get(dtype, ((dtype,), (dtype,), dtype))
    for name, fitting in ((second, weights), ("bias", biases)):
        if name in specs and specs[name].dtype not in fitting:
            advice = f"it must be {' or '.join(map(str, fitting))}" if fitting[1:] else "convert one of them"
            if name == "bias" and dtype.is_integer:
                advice += ". A float bias goes after the scale, as in epilogue=lambda y: y * scale + bias"
            raise InvalidProblem(f"{name} has type {specs[name].dtype}, but {first} has {dtype}; {advice}")
    checked_precision(settings.precision, [dtype])
    return result if settings.out_dtype is None else as_dtype(settings.out_dtype, "out_dtype", CONV_TYPES)


def checked_out(out: ArrayInfo, new: TensorSpec, out_dtype: Any, name: str = "out") -> TensorSpec:
    if out.spec.shape != new.shape:
        raise InvalidProblem(f"{name} has shape {out.spec.shape}, but the result has {new.shape}")
    if out_dtype is not None and out.spec.dtype is not new.dtype:
        raise InvalidProblem(f"out has type {out.spec.dtype}, but out_dtype is {new.dtype}; leave out_dtype out")
    if not out.writable:
        raise InvalidProblem(f"{name} ({out.spec}) is read-only; pass a writable array, or leave it out for a new one")
    if overlaps_itself(out.spec):
        raise InvalidProblem(f"{name} ({out.spec}) overlaps itself; each element needs memory of its own")
    return out.spec


def _bias(bias: TensorSpec, shape: tuple[int, ...]) -> TensorSpec:
    if bias.shape != (shape[1],):
        raise InvalidProblem(f"bias has shape {bias.shape}; it must be ({shape[1]},), one value for each filter")
    return replace(bias, shape=shape, strides=(0, bias.strides[0], *[0] * (len(shape) - 2)))


def broadcast(name: str, spec: TensorSpec, shape: tuple[int, ...]) -> TensorSpec:
    missing = len(shape) - len(spec.shape)
    if missing < 0 or any(size not in (1, wanted) for size, wanted in zip(spec.shape, shape[missing:], strict=True)):
        raise InvalidProblem(f"{name} has shape {spec.shape}, which does not broadcast to the result's {shape}")
    return replace(spec, shape=shape, strides=(0,) * missing + spec.canonical().strides)
