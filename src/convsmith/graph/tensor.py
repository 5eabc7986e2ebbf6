"""What operators are written in: array-like handles, whose methods check their arguments and add nodes to a graph."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from convsmith.cpu.elementwise import unbroadcast
from convsmith.errors import InvalidProblem, Unsupported
from convsmith.graph.constant_folding import fold, uniform_result
from convsmith.graph.ir import Compute, Concat, Convolve, Graph, Node, QuantParams, Resample, Value
from convsmith.graph.size_arrays import array_of, computed, holds_sizes
from convsmith.graph.views import Expand, Permute, Reshape, Shape, Slice, View, replaced
from convsmith.spec.dtype import ALL_TYPES, EIGHT_BIT, DType, as_dtype, working_type
from convsmith.spec.elementwise import Window, identity
from convsmith.spec.expression import Expression
from convsmith.spec.formulas import COPY, Formula, Writer
from convsmith.spec.functions import REDUCTIONS
from convsmith.spec.sizes import largest, most
from convsmith.spec.tensor import broadcast

MAX_RANK, MAX_ELEMENTS = 12, 2**40
_MAX_VIEW_DEPTH = 32  # a copy follows so many views of views, since finding where one lies walks through them all


@dataclass
class Builder:
    graph: Graph = field(default_factory=Graph)
    origin: str = ""  # the model's node that is being lowered
    count: int = 0
    makes_a_table: bool = False  # see operators/tap_tables.py
    view_depths: dict[Value, int] = field(default_factory=dict)
    quant_params: dict[Value, QuantParams] = field(
        default_factory=dict
    )  # of the values that are known to stand for 8-bit ones
    quantised_copies: dict[tuple[Value, float, int, DType], Value] = field(
        default_factory=dict
    )  # by scale and zero point
    # For graph/spelled_attention.py: the factors of each matrix product; and the input of each softmax along the last
    # axis, with whether it zeroes a wholly masked row.
    products: dict[Value, tuple[Value, Value]] = field(default_factory=dict)
    softmaxes: dict[Value, tuple[Value, bool]] = field(default_factory=dict)

    def input(self, name: str, shape: Shape, dtype: DType) -> "Tensor":
        self.graph.inputs.append(Value(name, shape, dtype))
        return Tensor(self, self.graph.inputs[-1])

    def constant(self, data: Any, dtype: DType | None = None) -> "Tensor":
        """With a `dtype`, the data may hold open sizes."""
        with np.errstate(over="ignore"):
            array = array_of(data, dtype) if dtype else np.asarray(data)
        dtype = dtype or as_dtype(array.dtype, "a constant", ALL_TYPES)
        return Tensor(self, Value("constant", array.shape, dtype, data=array))

    def counting(self, count: int, dtype: DType) -> "Tensor":
        """0, 1, 2 and so on."""
        whole = self.constant(np.arange(largest(count)), dtype)
        return whole.slice(0, 0, count)

    def add(self, op: Any, inputs: Sequence[Value], shape: Shape, dtype: DType, wide: bool = False) -> "Tensor":
        if len(shape) > MAX_RANK or math.prod(map(largest, shape)) > MAX_ELEMENTS:
            raise Unsupported(f"a result has shape {shape}; the limits are {MAX_RANK} axes and 2^40 elements")
        shape = tuple(size if size > 0 else 0 for size in shape)  # an open size must be empty always or never
        self.count += 1
        result = Value(f"{self.origin} #{self.count}", shape, dtype, wide=wide, keeps_type=self.makes_a_table)
        node = Node(op, list(inputs), result, (self.origin,))
        expands_a_constant = isinstance(op, Expand) and inputs[0].data is not None
        if not expands_a_constant and (data := uniform_result(node)) is not None:
            return self.constant(data).expand(*shape)
        if (data := fold(node)) is not None:
            return self.constant(data, dtype if holds_sizes(data) else None)
        node.inputs = list(map(self.on_the_device, inputs))
        self.graph.nodes.append(node)
        return Tensor(self, node.result)

    def on_the_device(self, value: Value) -> Value:
        """A constant that holds open sizes is written by launches, which take them as scalars."""
        if value.data is None or not holds_sizes(value.data):
            return value
        builder, parts = replace(self, origin=f"{self.origin} sizes"), []
        for number in value.data.flat:
            writer, zero = Writer[Value](), builder.constant([0], value.dtype).value
            formula, operands = writer.finish(writer.step("add", writer.operand(zero), writer.scalar(number)))
            compute_type = DType.float64 if value.dtype.is_integer else working_type([value.dtype])
            parts.append(builder.add(Compute(formula, compute_type, (1,)), operands, (1,), value.dtype, wide=True))
        return concat(parts, 0).reshape(*value.shape).value


@dataclass(frozen=True, eq=False)
class Tensor:
    builder: Builder
    value: Value
    __array_ufunc__ = None

    @property
    def shape(self) -> Shape:
        return self.value.shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> DType:
        return self.value.dtype

    def axis(self, axis: int, extra: int = 0) -> int:
        """Counted from the front, among this tensor's axes and `extra` more."""
        if not -self.rank - extra <= axis < self.rank + extra:
            raise InvalidProblem(f"axis {axis} does not exist in shape {self.shape}")
        return axis % (self.rank + extra)

    def axes(self, axes: Iterable[int], extra: int = 0) -> Shape:
        found = tuple(self.axis(axis, extra) for axis in axes)
        if len(set(found)) < len(found):
            raise InvalidProblem(f"axes {found} name one twice")
        return found

    # ---- Views ----

    def _view(self, view: View) -> "Tensor":
        source, depths = self.value, self.builder.view_depths
        if depths.get(source, 0) >= _MAX_VIEW_DEPTH and source.data is None:
            copy = Compute(COPY, working_type([self.dtype]), self.shape)
            source = self.builder.add(copy, [source], self.shape, self.dtype, source.wide).value
        result = self.builder.add(view, [source], view.shape_from(self.shape), self.dtype, source.wide)
        depths[result.value] = depths.get(source, 0) + 1
        if quant := self.builder.quant_params.get(self.value):
            scale, zero = (view.of(each) if each.ndim else each for each in quant[1:])
            self.builder.quant_params[result.value] = QuantParams(
                Tensor(self.builder, quant.q_values)._view(view).value, scale, zero
            )
        return result

    def reshape(self, *sizes: int) -> "Tensor":
        """One size may be -1."""
        rest = math.prod(size for size in sizes if size != -1)
        shape = tuple(self.value.size // most(rest, 1) if size == -1 else size for size in sizes)
        if sizes.count(-1) > 1 or any(size < 0 for size in shape) or math.prod(shape) != self.value.size:
            raise InvalidProblem(f"shape {self.shape} cannot be reshaped to {sizes}")
        if shape == self.shape:
            return self
        # The shape in between may be one that the layout cannot give, though it can give this one.
        node = self.value.producer
        skips = node and isinstance(node.op, Reshape) and self.value not in self.builder.quant_params
        return (Tensor(self.builder, node.inputs[0]) if node and skips else self)._view(Reshape(shape))

    def permute(self, *axes: int) -> "Tensor":
        if len(order := self.axes(axes)) != self.rank:
            raise InvalidProblem(f"{axes} is no order of the axes of shape {self.shape}")
        return self if order == tuple(range(self.rank)) else self._view(Permute(order))

    def slice(self, axis: int, start: int | None, stop: int | None, step: int = 1) -> "Tensor":
        size = self.shape[axis := self.axis(axis)]
        taken = Slice.within(axis, size, start, stop, step)
        return self if taken == Slice(axis, 0, size) else self._view(taken)

    def with_rank(self, rank: int) -> "Tensor":
        return self.reshape(*[1] * (rank - self.rank), *self.shape)

    def expand(self, *sizes: int) -> "Tensor":
        shape = broadcast(self.shape, sizes)
        source = self.with_rank(len(shape))
        return source if shape == source.shape else source._view(Expand(shape))

    # ---- Arithmetic ----

    def __add__(self, other: Any) -> "Tensor":
        return apply("add", self, other)

    def __sub__(self, other: Any) -> "Tensor":
        return apply("subtract", self, other)

    def __mul__(self, other: Any) -> "Tensor":
        return apply("multiply", self, other)

    def __truediv__(self, other: Any) -> "Tensor":
        return apply("quotient" if self.dtype.is_integer else "divide", self, other)

    def __neg__(self) -> "Tensor":
        return apply("negative", self)

    def cast(self, dtype: DType, rounds: bool = False, wide: bool = False) -> "Tensor":
        """Unless it `rounds`, a later formula may go on from the exact value. A `wide` result keeps its type."""
        if dtype is self.dtype and not self.value.wide:
            return self
        if dtype is DType.bool:
            return apply("equal", apply("equal", self, 0), 0, dtype=dtype)
        op = Compute(COPY, working_type([self.dtype, dtype]), self.shape, rounds=rounds)
        return self.builder.add(op, [self.value], self.shape, dtype, wide)

    def upcast(self) -> "Tensor":
        """Upcast to its compute type, which it keeps even if the network is given a lower type."""
        dtype = working_type([self.dtype])
        return self.builder.add(Compute(COPY, dtype, self.shape), [self.value], self.shape, dtype, wide=True)

    def reduce(self, kind: str, axes: Iterable[int]) -> "Tensor":
        """A "sum", "product", "maximum" or "minimum", in the compute type. The axes stay, with length one."""
        along = tuple(sorted(axis for axis in self.axes(axes) if self.shape[axis] != 1))
        shape = tuple(1 if axis in along else size for axis, size in enumerate(self.shape))
        dtype, terms = working_type([self.dtype]), math.prod(self.shape[axis] for axis in along)
        if not along:
            return self.upcast()
        if not terms:
            return self.builder.constant(identity(REDUCTIONS[f"total_{kind}"], dtype), dtype).expand(*shape)
        writer = Writer[Value]()
        formula, _ = writer.finish(writer.step(f"total_{kind}", writer.operand(self.value)))
        return self.builder.add(Compute(formula, dtype, self.shape, along), [self.value], shape, dtype, wide=True)

    def mean(self, axes: Sequence[int]) -> "Tensor":
        terms, total = math.prod(self.shape[axis] for axis in axes), self.reduce("sum", axes)
        return total / terms if self.dtype.is_integer or not terms else total * (1 / terms)


def apply(name: str, *arguments: Tensor | float, dtype: DType | None = None) -> Tensor:
    """A function of the table. The result has the widest float type among the arguments, or else the first's type."""
    tensors = [each for each in arguments if isinstance(each, Tensor)]
    typed = tensors[1:] if name == "where" and len(tensors) > 1 else tensors
    floats = [tensor.dtype for tensor in typed if not tensor.dtype.is_integer]
    dtype = dtype or max(floats, key=lambda each: each.size_bytes, default=typed[0].dtype)
    name = "maximum" if (name, dtype) == ("add", DType.bool) else name  # the sum of two truths is true, and not 2
    builder, shape = tensors[0].builder, broadcast(*(tensor.shape for tensor in tensors))
    compute_type, writer = working_type([dtype, *(tensor.dtype for tensor in tensors)]), Writer[Value]()
    values = [each if isinstance(each, Tensor) else builder.constant(each, compute_type) for each in arguments]
    known = [each.value.data for each in values if each.value.data is not None]
    is_arithmetic_on_sizes = len(known) == len(values) and any(map(holds_sizes, known))
    if is_arithmetic_on_sizes and not builder.makes_a_table and (sizes := computed(name, known, dtype)) is not None:
        return builder.constant(sizes, dtype)
    # A launch needs an operand, so if all the arguments are numbers, an open one becomes that.
    lacks_operands = len(known) == len(values) and all(unbroadcast(data).size == 1 for data in known)

    def leaf(tensor: Tensor) -> int:
        data = tensor.value.data
        if data is not None and unbroadcast(data).size == 1:
            is_size = holds_sizes(data)
            if not lacks_operands if is_size else not compute_type.is_integer:
                return writer.scalar(data.flat[0])
        return writer.operand(tensor.with_rank(len(shape)).value)

    formula, operands = writer.finish(writer.step(name, *map(leaf, values)))
    wide = all(operand.wide for operand in operands if operand.data is None)
    return builder.add(Compute(formula, compute_type, shape), operands, shape, dtype, wide)


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    first, axis = parts[0], parts[0].axis(axis)
    if any(replaced(p.shape, axis, 0) != replaced(first.shape, axis, 0) or p.dtype is not first.dtype for p in parts):
        given = ", ".join(f"{part.shape} {part.dtype}" for part in parts)
        raise InvalidProblem(f"{given} cannot be joined along axis {axis}; the other sizes and the types must agree")
    if len(kept := [part for part in parts if part.shape[axis]] or [first]) == 1:
        return kept[0]
    shape = replaced(first.shape, axis, sum(part.shape[axis] for part in kept))
    return first.builder.add(Concat(axis), [part.value for part in kept], shape, first.dtype)


class Taps(NamedTuple):
    """Which inputs each output along an axis reads, as in `spec.elementwise.Table`, and for a sum their weights."""

    axis: int
    outputs: int  # if that is open, the tables have rows for as many as it can be
    indices: Tensor
    weights: Tensor | None = None
    window: Window | None = None


def selecting_type(dtype: DType) -> DType:
    """That in which a Resample holds such values."""
    return DType.int32 if dtype in (DType.int8, DType.uint8) else working_type([dtype])


def _integer_fill(value: float, dtype: DType) -> int:
    """A fraction is dropped, as PyTorch does."""
    if dtype is DType.bool:
        return int(value != 0)
    if not dtype.limits[0] <= value <= dtype.limits[1]:
        raise InvalidProblem(f"its value is {value}, which {dtype} cannot hold")
    return int(value)


def resample(
    x: Tensor,
    tables: Sequence[Taps],
    combine: str,
    start: float = 0,
    padding: Any = None,
    dtype: DType | None = None,
    choices: Tensor | None = None,
) -> Tensor:
    """A node takes two axes. `start` is what an output gets that reads nothing. The result may have its own `dtype`."""
    builder, compute_type = x.builder, selecting_type(x.dtype)
    if combine == "maximum":
        start = identity(combine, compute_type)
    elif x.dtype.is_integer:
        start = _integer_fill(start, x.dtype)
    for first in range(0, len(tables), 2):
        pair, shape, inputs = tables[first : first + 2], x.shape, [x.value]
        # A pad is below 2^30.
        reach = max(map(largest, x.shape)) + max(w.taps * w.dilation + 2**30 if w else 0 for *_, w in pair)
        for axis, outputs, indices, weights, _ in pair:
            index_type = DType.int32 if reach < 2**31 else DType.int64
            inputs.append((indices.cast(index_type) if indices.builder.makes_a_table else indices).value)
            if weights is not None:
                inputs.append(weights.cast(compute_type, wide=True).value)
                inputs[-1].keeps_type = False
            shape = replaced(shape, axis, outputs)
        op = Resample(
            tuple(table.axis for table in pair),
            combine,
            start,
            compute_type,
            windows=tuple(table.window for table in pair),
        )
        if padding:
            op = replace(op, padding=(padding[0], tuple(padding[1][axis] for axis in op.axes)))
        x = builder.add(op, inputs + ([choices.value] if choices else []), shape, dtype or x.dtype, x.value.wide)
    return x


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, op: Convolve) -> Tensor:
    """Both have their channels first. 8-bit factors give their accumulators, in int32 or float32."""
    filters, groups, integers = weight.shape[0], op.groups, (DType.int8, DType.uint8)
    if x.dtype.is_integer and x.dtype not in integers:
        raise Unsupported(f"its input has type {x.dtype}; convolutions and matrix products take floats, int8 or uint8")
    if weight.dtype not in (integers if x.dtype.is_integer else (x.dtype,)):
        raise InvalidProblem(f"its weight has type {weight.dtype}, but its input has {x.dtype}")
    if groups < 1 or x.shape[1] != weight.shape[1] * groups or filters % groups:
        raise InvalidProblem(f"a weight of shape {weight.shape} in {groups} groups does not fit an input of {x.shape}")
    if bias is not None and bias.shape != (filters,):
        raise InvalidProblem(f"its bias has shape {bias.shape}; it must be ({filters},)")
    shape = (x.shape[0], filters, *(axis.outputs for axis in op.axes))
    dtype = DType.int32 if x.dtype.is_integer else DType.float32 if x.dtype in EIGHT_BIT else x.dtype
    biases = [] if bias is None else [bias.reshape(1, filters, *[1] * len(op.axes))]
    if not x.value.size:
        return sum(biases, x.builder.constant(0, dtype).expand(*shape))
    wide = x.dtype is DType.float8_e4m3fn
    op = replace(
        op,
        compute_type=x.dtype.compute_type,
        formula=Formula(Expression().after_bias() if biases else Expression()),
    )
    return x.builder.add(op, [each.value for each in (x, weight, *biases)], shape, dtype, wide)
