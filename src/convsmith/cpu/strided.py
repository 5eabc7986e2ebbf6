"""Programs and resampling, on whole arrays."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convsmith.spec.dtype import DType
from convsmith.spec.epilogue import LEAVES, NUMBER, OPERAND, SUM, Epilogue
from convsmith.spec.functions import FUNCTIONS, TOTALS
from convsmith.spec.strided import Window

Taps = tuple[int, NDArray[Any], NDArray[Any] | None, Window | None]  # a table's axis, indices, weights and window


def unbroadcast(array: NDArray[Any]) -> NDArray[Any]:
    """With length one on each axis that repeats."""
    return array[(..., *(slice(None if stride else 1) for stride in array.strides))]


def narrowed(values: Any, dtype: DType) -> NDArray[Any]:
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


def _in_rows(argument: Any, sums: NDArray[Any]) -> Any:
    """A number or a bias, repeated along a row of pixels: NumPy's vector loops need long runs of both arguments."""
    if argument.size > sums.shape[-1] or argument.shape[:-1].count(1) < argument.ndim - 1:
        return argument
    row = np.empty(sums.shape[-2:], sums.dtype)
    row[...] = argument.ravel()
    return row


def evaluate(
    program: Epilogue,
    operands: Sequence[NDArray[Any]],
    numbers: Sequence[float],
    sum_type: DType,
    space: Sequence[int] = (),
    axes: tuple[int, ...] = (),
    sums: Any = None,
    out: Any = None,
    whole: Collection[int] = (),
) -> Any:
    """The result in the sum type, which broadcasts to its shape.

    A convolution's `sums` may be overwritten, and the result may be `out`. The `whole` steps are in int32 instead.
    """
    values: list[Any] = []
    last_use = {each: i for i, (name, inputs) in enumerate(program.steps) if name not in LEAVES for each in inputs}
    with np.errstate(all="ignore"):  # infinities and NaN are results like any other
        for index, (name, inputs) in enumerate(program.steps):
            own = DType.int32.numpy if index in whole else sum_type.numpy
            if name == SUM:
                values.append(sums)
            elif name == OPERAND:
                values.append(unbroadcast(operands[inputs[0]]).astype(own, copy=False))
            elif name == NUMBER:
                values.append(sum_type.numpy.type(numbers[inputs[0]]))
            elif name in TOTALS:
                join: Any = FUNCTIONS[TOTALS[name]].numpy
                # Along an outer axis NumPy adds one term at a time, which float32 would not bear.
                exact = np.float64 if name == "total_sum" and not sum_type.is_integer else None
                total = join.reduce(np.broadcast_to(values[inputs[0]], space), axes, exact, keepdims=True)
                values.append(total.astype(sum_type.numpy))
            else:
                arguments, function = [values[each] for each in inputs], FUNCTIONS[name].numpy
                if whole:
                    arguments = [each.astype(own, copy=False) for each in arguments]
                if name == "relu":
                    arguments, function = [*arguments, own.type(0)], np.maximum
                spent = not whole and any(values[each] is sums and last_use[each] == index for each in inputs)
                if spent and isinstance(function, np.ufunc):
                    into = (
                        out if index + 1 == len(program.steps) and out is not None and out.dtype == sums.dtype else sums
                    )
                    values.append(function(*(_in_rows(each, sums) for each in arguments), out=into))
                else:
                    values.append(function(*arguments))
    return values[-1]


def resample(x: NDArray[Any], tables: Sequence[Taps], combine: str, start: float, sum_type: DType) -> NDArray[Any]:
    """One axis after the other, with the axes in the order in which they lie in memory."""
    order = np.argsort([-abs(stride) for stride in x.strides], kind="stable")
    values, back = x.transpose(order).astype(sum_type.numpy, copy=False), np.argsort(order)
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
