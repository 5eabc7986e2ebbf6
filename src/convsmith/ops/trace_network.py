"""While `cs.compile` traces a function, the operators add nodes to a model and compute nothing."""

import math
import numbers
from collections import Counter
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from convsmith.errors import InvalidProblem
from convsmith.graph.recorder import Recorder
from convsmith.graph.views import Slice
from convsmith.ops.snapshots import Snapshots
from convsmith.runtime.arrays.symbol import Symbol
from convsmith.spec.dtype import ALL_TYPES, DType, as_dtype, working_type
from convsmith.spec.sizes import Size, as_size, is_open
from convsmith.spec.tensor import TensorSpec


class Trace:
    def __init__(self, snapshots: Snapshots | None = None) -> None:
        self.recorder, self._snapshots = Recorder(), snapshots or Snapshots()
        self._snapshots.begin_trace()
        self._names: dict[int, str] = {}  # by the id of a constant's values
        self._counts = Counter[str]()

    def label(self, stem: str) -> str:
        """A new node's name, such as conv2d_3."""
        self._counts[stem] += 1
        return f"{stem}_{self._counts[stem]}"

    def traced(self, name: str) -> "Traced":
        tensor = self.recorder.tensors[name]
        return Traced(TensorSpec.dense(tensor.shape, tensor.dtype), self, name)

    def value(self, argument: Any, like: DType = DType.float32) -> "Traced":
        """An array becomes a constant, and so does a number, of a type that suits `like`."""
        if isinstance(argument, Traced):
            if argument.trace is not self:
                raise InvalidProblem("the function uses a value that was kept from another trace")
            return argument
        if is_open(argument):
            dtype = working_type([like]) if isinstance(argument, Size) or not like.is_integer else DType.float32
            return self.call("Number", self.label("size"), value=argument, to=dtype.name)
        if isinstance(argument, numbers.Real) or type(argument).__module__ == "ml_dtypes":
            if like.is_integer and not isinstance(argument, numbers.Integral):
                raise InvalidProblem(f"{argument!r} meets a value of type {like}; convert that with .astype first")
            return self.traced(self.recorder.constant(np.array(argument, working_type([like]).numpy)))
        if isinstance(argument, Symbol):
            raise InvalidProblem(f"the function uses {argument}, which has no data; pass it to cs.compile as an input")
        return self.constant(self._snapshots.values_of(argument))

    def constant(self, values: NDArray[Any]) -> "Traced":
        if id(values) not in self._names:
            self._names[id(values)] = self.recorder.constant(values)
        return self.traced(self._names[id(values)])

    def call(self, operator: str, label: str, *arguments: Any, **attributes: Any) -> "Traced":
        inputs = [None if each is None else self.value(each).name for each in arguments]
        return self.traced(self.recorder.call(operator, label, inputs, **attributes))

    def arithmetic(self, operator: str, stem: str, *arguments: Any, **attributes: Any) -> "Traced":
        """The result has the type of the first argument that is traced, as in a convolution's epilogue."""
        lead = self.value(next((each for each in arguments if isinstance(each, Traced)), arguments[0]))
        values, label = [self.value(each, lead.spec.dtype) for each in arguments], self.label(stem)
        if lead.spec.dtype.is_integer and (floats := [each for each in values if not each.spec.dtype.is_integer]):
            lead = floats[0]
        result = self.call(operator, label, *values, **attributes)
        return result if result.dtype == lead.dtype else self.call("Narrow", label, result, to=lead.dtype)


current_trace: ContextVar[Trace | None] = ContextVar("convsmith_trace", default=None)


def trace_for(function: str) -> Trace:
    if (trace := current_trace.get()) is None:
        raise InvalidProblem(
            f"{function} builds a network, and is for use in a function given to cs.compile, "
            f"as in cs.compile(lambda x: cs.{function}(x, ...), x)"
        )
    return trace


def _operator(name: str) -> tuple[Callable[..., "Traced"], Callable[..., "Traced"]]:
    def forward(self: "Traced", other: Any) -> "Traced":
        return self.trace.arithmetic(name, name.lower(), self, other)

    def backward(self: "Traced", other: Any) -> "Traced":
        return self.trace.arithmetic(name, name.lower(), other, self)

    return forward, backward


def _spread(sizes: tuple[Any, ...]) -> list[int]:
    """Given one by one, or as one sequence."""
    return [as_size(size) for size in (sizes[0] if len(sizes) == 1 and isinstance(sizes[0], list | tuple) else sizes)]


@dataclass(frozen=True, eq=False, repr=False)
class Traced(Symbol):
    """What a traced function receives and returns. Its methods are NumPy's, with PyTorch's `permute` and `flatten`."""

    trace: Trace
    name: str
    __array_ufunc__ = None  # so that `array + value` comes to us

    __add__, __radd__ = _operator("Add")
    __sub__, __rsub__ = _operator("Sub")
    __mul__, __rmul__ = _operator("Mul")
    __truediv__, __rtruediv__ = _operator("Div")
    __pow__, __rpow__ = _operator("Pow")
    __matmul__, __rmatmul__ = _operator("MatMul")

    def _then(self, operator: str, **attributes: Any) -> "Traced":
        return self.trace.call(operator, self.trace.label(operator.lower()), self, **attributes)

    def __neg__(self) -> "Traced":
        return self._then("Neg")

    def __abs__(self) -> "Traced":
        return self._then("Abs")

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def astype(self, dtype: Any) -> "Traced":
        return self._then("Cast", to=as_dtype(dtype, "dtype", ALL_TYPES).name)

    def reshape(self, *shape: Any) -> "Traced":
        return self._then("Reshape", shape=_spread(shape), allowzero=1)

    def transpose(self, *axes: Any) -> "Traced":
        return self._then("Transpose", perm=_spread(axes) or None)

    permute = transpose

    def flatten(self, start_dim: int = 0) -> "Traced":
        return self.reshape(*self.shape[:start_dim], math.prod(self.shape[start_dim:]))

    def _reduced(self, operator: str, axis: Any, keepdims: bool) -> "Traced":
        return self._then(operator, axes=None if axis is None else _spread((axis,)), keepdims=int(keepdims))

    def mean(self, axis: Any = None, keepdims: bool = False) -> "Traced":
        return self._reduced("ReduceMean", axis, keepdims)

    def sum(self, axis: Any = None, keepdims: bool = False) -> "Traced":
        return self._reduced("ReduceSum", axis, keepdims)

    def max(self, axis: Any = None, keepdims: bool = False) -> "Traced":
        return self._reduced("ReduceMax", axis, keepdims)

    def argmax(self, axis: int, keepdims: bool = False) -> "Traced":
        return self._then("ArgMax", axis=int(axis), keepdims=int(keepdims))

    def __getitem__(self, key: Any) -> "Traced":
        """By integers, slices, None and an ellipsis."""
        keys = list(key) if isinstance(key, tuple) else [key]
        if not all(each is None or each is ... or isinstance(each, slice | numbers.Integral | Size) for each in keys):
            raise InvalidProblem(f"a traced value is indexed by {key!r}; it takes integers, slices, None and ...")
        indexed = sum(each is not None and each is not ... for each in keys)
        if indexed > self.ndim or keys.count(...) > 1:
            raise IndexError(f"{key!r} is no index of shape {self.shape}")
        at = keys.index(...) if ... in keys else len(keys)
        keys[at : at + 1] = [slice(None)] * (self.ndim - indexed)
        shape, parts = list[int](), list[Slice]()
        for each in keys:
            if each is None:
                shape.append(1)
                continue
            size = self.shape[axis := len(parts)]
            if isinstance(each, slice):
                start, stop = (None if end is None else as_size(end) for end in (each.start, each.stop))
                parts.append(Slice.within(axis, size, start, stop, 1 if each.step is None else int(each.step)))
                shape.append(parts[-1].count)
            elif -size <= (index := as_size(each)) < size:
                parts.append(Slice(axis, index + size if index < 0 else index, 1))
            else:
                raise IndexError(f"index {each} is out of bounds for axis {axis} of shape {self.shape}")
        ends = [part.stop if part.stop >= 0 else -size - 1 for part, size in zip(parts, self.shape, strict=True)]
        starts, steps = [part.start for part in parts], [part.step for part in parts]
        return self._then("Slice", starts=starts, ends=ends, steps=steps).reshape(shape)

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise InvalidProblem(
            "the function compares, branches on or converts a traced value, which has no data; "
            "use arithmetic and convsmith's functions, such as cs.relu"
        )

    __bool__ = __float__ = __array__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
