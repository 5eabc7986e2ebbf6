"""Programs and resampling, on whole arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convsmith.spec.dtype import DType
from convsmith.spec.epilogue import NUMBER, OPERAND, Epilogue
from convsmith.spec.functions import FUNCTIONS, TOTALS

Taps = tuple[int, NDArray[Any], NDArray[Any] | None]  # a table's axis, indices and weights


def unbroadcast(array: NDArray[Any]) -> NDArray[Any]:
    """With length one on each axis that repeats."""
    return array[(..., *(slice(None if stride else 1) for stride in array.strides))]


def narrowed(values: Any, dtype: DType) -> NDArray[Any]:
    """A float that does not fit an integer type wraps, as it does on a GPU."""
    array = np.asarray(values)
    with np.errstate(all="ignore"):
        if array.dtype.kind == "f" and dtype.is_integer and dtype is not DType.bool:
            array = array.astype(np.int64)
        return array.astype(dtype.numpy, copy=False)


def evaluate(
    program: Epilogue,
    operands: Sequence[NDArray[Any]],
    numbers: Sequence[float],
    sum_type: DType,
    space: Sequence[int] = (),
    axes: tuple[int, ...] = (),
) -> Any:
    """The result in the sum type, which broadcasts to its shape."""
    values: list[Any] = []
    with np.errstate(all="ignore"):  # infinities and NaN are results like any other
        for name, inputs in program.steps:
            if name == OPERAND:
                values.append(unbroadcast(operands[inputs[0]]).astype(sum_type.numpy, copy=False))
            elif name == NUMBER:
                values.append(sum_type.numpy.type(numbers[inputs[0]]))
            elif name in TOTALS:
                join: Any = FUNCTIONS[TOTALS[name]].numpy
                # Along an outer axis NumPy adds one term at a time, which float32 would not bear.
                exact = np.float64 if name == "total_sum" and not sum_type.is_integer else None
                total = join.reduce(np.broadcast_to(values[inputs[0]], space), axes, exact, keepdims=True)
                values.append(total.astype(sum_type.numpy))
            else:
                values.append(FUNCTIONS[name].numpy(*(values[index] for index in inputs)))
    return values[-1]


def resample(x: NDArray[Any], tables: Sequence[Taps], combine: str, start: float, sum_type: DType) -> NDArray[Any]:
    """One axis after the other, with the axes in the order in which they lie in memory."""
    order = np.argsort([-abs(stride) for stride in x.strides], kind="stable")
    values, back = x.transpose(order).astype(sum_type.numpy, copy=False), np.argsort(order)
    for given, indices, weights in tables:
        axis = int(back[given])
        along = (-1, *[1] * (x.ndim - 1 - axis))
        outside = (indices < 0) | (indices >= x.shape[given])
        total = None
        for tap in range(indices.shape[1]):
            taken = values.take(indices[:, tap], axis, mode="clip")
            with np.errstate(all="ignore"):
                if weights is not None:
                    taken *= weights[:, tap].reshape(along)
                taken[(*[slice(None)] * axis, outside[:, tap])] = start
                total = (
                    taken if total is None else (np.add if combine == "sum" else np.maximum)(total, taken, out=total)
                )
        values = np.asarray(total)
    return values.transpose(back)
