"""Expressions and resampling, on whole arrays."""

from collections.abc import Collection, Iterator, Sequence
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convsmith.spec.dtype import DType
from convsmith.spec.elementwise import Window
from convsmith.spec.expression import LEAVES, OPERAND, SCALAR, Expression
from convsmith.spec.functions import FUNCTIONS, REDUCTIONS

Taps = tuple[int, NDArray[Any], NDArray[Any] | None, Window | None]  # a table's axis, indices, weights and window


def unbroadcast(array: NDArray[Any]) -> NDArray[Any]:
    """With length one on each axis that repeats."""
    return array[(..., *(slice(None if stride else 1) for stride in array.strides))]


def downcast(values: Any, dtype: DType) -> NDArray[Any]:
    """A float that does not fit an integer type wraps, as it does on a GPU."""
    if dtype is DType.float8_e4m3fn:
        return nearest(values, dtype)
    array = np.asarray(values)
    with np.errstate(all="ignore"):
        if array.dtype.kind == "f" and dtype.is_integer and dtype is not DType.bool:
            array = array.astype(np.int64)
        return array.astype(dtype.numpy, copy=False)


def nearest(values: Any, dtype: DType) -> NDArray[Any]:
    """The nearest value of the type, and the even one of two. An integer type or float8 saturates."""
    array = np.asarray(values)
    with np.errstate(all="ignore"):
        if dtype is DType.float8_e4m3fn:
            array = np.clip(array.astype(np.float32), *dtype.limits)
        elif dtype.is_integer and array.dtype != dtype.numpy:
            wide = dtype.size_bytes > 2 or array.itemsize > 4
            array = np.nan_to_num(np.clip(np.rint(array, dtype=np.float64 if wide else np.float32), *dtype.limits))
        return array.astype(dtype.numpy, copy=False)


def _in_rows(argument: Any, accumulators: NDArray[Any]) -> Any:
    """A number or a bias, repeated along a row of pixels: NumPy's vector loops need long runs of both arguments."""
    if argument.size > accumulators.shape[-1] or argument.shape[:-1].count(1) < argument.ndim - 1:
        return argument
    row = np.empty(accumulators.shape[-2:], accumulators.dtype)
    row[...] = argument.ravel()
    return row


def evaluate(
    expression: Expression,
    operands: Sequence[NDArray[Any]],
    scalars: Sequence[float],
    compute_type: DType,
    space: Sequence[int] = (),
    axes: tuple[int, ...] = (),
    accumulators: Any = None,
    out: Any = None,
    integers: Collection[int] = (),
) -> list[Any]:
    """The value of every instruction, in the compute type, or for the `integers` in int32. They may need broadcasting.

    `accumulators` are those of a convolution. Given an `out`, only the last value is kept: the others may overwrite
    the accumulators, and the last may be `out` itself.
    """
    instructions = expression.instructions
    last_use = {each: i for i, (name, inputs) in enumerate(instructions) if name not in LEAVES for each in inputs}

    def type_of(index: int) -> Any:
        return DType.int32.numpy if index in integers else compute_type.numpy

    def leaf(index: int, name: str, slot: int) -> Any:
        if name == OPERAND:
            return unbroadcast(operands[slot]).astype(type_of(index), copy=False)
        return compute_type.numpy.type(scalars[slot]) if name == SCALAR else accumulators

    def apply(index: int, name: str, arguments: list[Any]) -> Any:
        if name in REDUCTIONS:
            join: Any = FUNCTIONS[REDUCTIONS[name]].numpy
            # Along an outer axis NumPy adds one term at a time, which float32 would not bear.
            exact = np.float64 if name == "total_sum" and not compute_type.is_integer else None
            return join.reduce(np.broadcast_to(arguments[0], space), axes, exact, keepdims=True).astype(
                compute_type.numpy
            )
        inputs, function = zip(arguments, instructions[index].inputs, strict=True), FUNCTIONS[name].numpy
        frees_accumulators = (
            out is not None and not integers and any(v is accumulators and last_use[i] == index for v, i in inputs)
        )
        if integers:
            arguments = [each.astype(type_of(index), copy=False) for each in arguments]
        if name == "relu":
            arguments, function = [*arguments, type_of(index).type(0)], np.maximum
        if frees_accumulators and isinstance(function, np.ufunc):
            into = out if index + 1 == len(instructions) and out.dtype == accumulators.dtype else accumulators
            return function(*(_in_rows(each, accumulators) for each in arguments), out=into)
        return function(*arguments)

    with np.errstate(all="ignore"):  # infinities and NaN are results like any other
        return expression.fold(leaf, apply)


def resample(x: NDArray[Any], tables: Sequence[Taps], combine: str, start: float, compute_type: DType) -> NDArray[Any]:
    """One axis after the other, with the axes in the order in which they lie in memory."""
    order = np.argsort([-abs(stride) for stride in x.strides], kind="stable")
    values, back = x.transpose(order).astype(compute_type.numpy, copy=False), np.argsort(order)
    for given, indices, weights, window in tables:
        axis = int(back[given])
        along = (-1, *[1] * (x.ndim - 1 - axis))
        total = None
        for tap in range(window.taps if window else indices.shape[1]):
            column = indices[:, 0].astype(np.int64) + tap * window.dilation if window else indices[:, tap]
            taken = values.take(column, axis, mode="clip")
            with np.errstate(all="ignore"):
                if weights is not None:
                    taken *= weights[:, 0 if window else tap].reshape(along)
                taken[(*[slice(None)] * axis, (column < 0) | (column >= x.shape[given]))] = start
                total = (
                    taken if total is None else (np.add if combine == "sum" else np.maximum)(total, taken, out=total)
                )
        values = np.asarray(total)
    return values.transpose(back)


def _each_tap(tables: Sequence[Taps], *arrays: NDArray[Any]) -> Iterator[tuple[Any, ...]]:
    """For each combination of the axes' taps: whether it is inside, the sum of its weights, and what it reads."""
    counts = (range(window.taps if window else indices.shape[1]) for _, indices, _, window in tables)
    for taps in product(*counts):
        weight: Any = 0
        inside, taken = True, arrays
        for tap, (axis, indices, weights, window) in zip(taps, tables, strict=True):
            column = indices[:, 0].astype(np.int64) + tap * window.dilation if window else indices[:, tap]
            along = (-1, *[1] * (arrays[0].ndim - 1 - axis))
            inside = inside & ((column >= 0) & (column < arrays[0].shape[axis])).reshape(along)
            weight = weight + (0 if weights is None else weights[:, tap].reshape(along))
            taken = tuple(each.take(column, axis, mode="clip") for each in taken)
        yield inside, weight, *taken


def choices_of_maxima(x: NDArray[Any], tables: Sequence[Taps], compute_type: DType) -> Any:
    best: Any = 0
    choices: Any = -1
    for number, (inside, _, values) in enumerate(_each_tap(tables, x.astype(compute_type.numpy))):
        is_better = inside & ((choices < 0) | (values > best) | (values != values))
        best, choices = np.where(is_better, values, best), np.where(is_better, number, choices)
    return choices


def routed(x: NDArray[Any], choices: NDArray[Any], tables: Sequence[Taps], compute_type: DType) -> Any:
    taps = _each_tap(tables, x.astype(compute_type.numpy), choices)
    return sum(np.where(inside & (chosen == number), values, 0) for inside, number, values, chosen in taps)
