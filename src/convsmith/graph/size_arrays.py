"""Constants that hold open sizes, as the result of ONNX's Shape does. NumPy keeps them in arrays of objects."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convsmith.spec.dtype import DType
from convsmith.spec.sizes import Size, Undecided, is_open, least, most, same_number

_MAX_ELEMENTS = 64  # longer arrays are data, and are left to the device


def _toward_zero(value: float) -> int:
    """A whole number stays as it is, whichever sign it may have."""
    if isinstance(value, Size):
        return value
    return math.floor(value) if value >= 0 else math.ceil(value)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "negative": operator.neg,
    "abs": abs,
    "floor": math.floor,
    "minimum": least,
    "maximum": most,
    "quotient": lambda a, b: _toward_zero(a / b),
    "fmod": lambda a, b: a - _toward_zero(a / b) * b,
    "less": lambda a, b: int(a < b),
    "equal": lambda a, b: int(same_number(a, b)),
    "where": lambda test, yes, no: no if same_number(test, 0) else yes,
}


def holds_sizes(data: NDArray[Any] | None) -> bool:
    return data is not None and data.dtype.hasobject


def array_of(values: Any, dtype: DType) -> NDArray[Any]:
    """An array of this type, unless one of the values is open."""
    if isinstance(values, np.ndarray) and not holds_sizes(values):
        return np.asarray(values, dtype.numpy)
    objects = np.asarray(values, object)
    return objects if any(map(is_open, objects.flat)) else np.asarray(objects.tolist(), dtype.numpy)


def computed(function: str | None, arrays: Sequence[NDArray[Any]], dtype: DType) -> NDArray[Any] | None:
    """A function of the table, or with None a cast. The result is None if only the device can compute it."""
    apply = _FUNCTIONS.get(function) if function else lambda value: value
    if apply is None or np.broadcast(*arrays).size > _MAX_ELEMENTS:
        return None

    def one(*arguments: Any) -> Any:
        value = apply(*arguments)
        return _toward_zero(value) if dtype.is_integer else value

    try:
        return array_of(np.frompyfunc(one, len(arrays), 1)(*(each.astype(object) for each in arrays)), dtype)
    except (Undecided, ArithmeticError):
        return None
