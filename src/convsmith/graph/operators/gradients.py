"""Our own operators for the backward pass. All else in that pass is made of the ordinary ones."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convsmith.cpu import elementwise
from convsmith.errors import InvalidProblem, Unsupported
from convsmith.graph.ir import Compute, Resample, WeightGradient
from convsmith.graph.operator_table import OPERATORS, operator
from convsmith.graph.operators.pooling import first_taps
from convsmith.graph.operators.windows import Sizes, window_axes
from convsmith.graph.tensor import Builder, Taps, Tensor, resample
from convsmith.spec.conv import Axis
from convsmith.spec.dtype import FLOATS, DType, checked_precision
from convsmith.spec.elementwise import Window


@operator("ConvWeightGradient")
def weight_gradient(
    x: Tensor,
    gradient: Tensor,
    *,
    kernel_shape: Sequence[int],
    dilations: Sizes = None,
    group: int = 1,
    pads: Sizes = None,
    strides: Sizes = None,
    precision: str = "full",
) -> Tensor:
    """The attributes are those of the forward Conv, in two or three dimensions."""
    axes = tuple(window_axes(x.shape[2:], kernel_shape, strides, dilations, pads, "NOTSET"))
    if gradient.shape != (x.shape[0], gradient.shape[1], *(axis.outputs for axis in axes)):
        raise InvalidProblem(f"a gradient of shape {gradient.shape} does not suit an input of shape {x.shape}")
    if x.dtype not in FLOATS or gradient.dtype is not x.dtype:
        raise Unsupported(f"its factors have types {x.dtype} and {gradient.dtype}; they must have one float type")
    shape = (gradient.shape[1], x.shape[1] // group, *kernel_shape)
    if not x.value.size:
        return x.builder.constant(0, x.dtype).expand(*shape)
    op = WeightGradient(axes, group, checked_precision(precision))
    return x.builder.add(op, [x.value, gradient.value], shape, x.dtype)


@operator("TransposedMatMul")
def transposed_matmul(a: Tensor, b: Tensor) -> Tensor:
    """The transpose of one matrix times another, as in a linear layer's wgrad, which reads both by their rows."""
    gradient, x = (each.reshape(1, 1, *each.shape).permute(0, 3, 1, 2) for each in (a, b))
    return weight_gradient(x, gradient, kernel_shape=(1, 1)).reshape(a.shape[1], b.shape[1])


def _transposed(like: Tensor, axis: int, size: int, indices: Any, weights: Any, window: Window | None) -> Taps:
    """From a table of the inputs that each output reads, that of the outputs which read each input."""
    if indices is None:
        raise Unsupported("its table is not known until it runs")
    indices = indices[:, :1] + np.arange(window.taps) * window.dilation if window else indices
    outputs, taps = np.nonzero((indices >= 0) & (indices < int(size)))
    order = np.argsort(inputs := indices[outputs, taps].astype(np.int64), kind="stable")
    inputs, outputs, taps = inputs[order], outputs[order], taps[order]
    columns = np.arange(len(inputs)) - np.searchsorted(inputs, inputs)
    shape = (int(size), int(columns.max(initial=0)) + 1)
    readers, own_weights = np.full(shape, -1, np.int32), np.zeros(shape)
    readers[inputs, columns] = outputs
    own_weights[inputs, columns] = np.broadcast_to(weights, indices.shape)[outputs, taps]
    return Taps(axis, shape[0], like.builder.constant(readers), like.builder.constant(own_weights))


@operator("Adjoint")
def adjoint(gradient: Tensor, *, of: str, shape: Sequence[int], attributes: Mapping[str, Any]) -> Tensor:
    """The gradient of an input of this shape, through an average pool, a resize or a pad that repeats pixels.

    Such an operator is linear, so its gradient is the same steps in reverse order, with each table transposed.
    """
    source = (scratch := Builder()).input("input", tuple(shape), DType.float64)
    value = OPERATORS[of].lower(scratch, [source], attributes, 1)[0].value
    while node := value.producer:
        op, (value, *rest) = node.op, node.inputs
        if isinstance(op, Resample):
            arrays = iter(each.data for each in rest)
            tables = [
                _transposed(gradient, axis, value.shape[axis], next(arrays), next(arrays) if op.is_weighted else 1, w)
                for axis, w in zip(op.axes, op.windows, strict=False)
            ]
            gradient = resample(gradient, tables, "sum")
        elif isinstance(op, Compute) and not rest:  # a factor, or the sum of a window that covers whole axes
            one, formula = np.ones((1,) * len(op.space)), op.formula
            factor = elementwise.evaluate(
                formula.expression, [one], formula.scalars, op.compute_type, one.shape, op.axes
            )
            gradient = (gradient if (number := factor[-1].item()) == 1 else gradient * number).expand(*value.shape)
        else:
            raise Unsupported("it crops its input")
    return gradient


def _pooled_axes(shape: Sequence[int], window: Mapping[str, Any]) -> dict[int, Axis]:
    """`window` has the attributes of a MaxPool that leaves all but one or two axes alone."""
    steps = (window["strides"], window["dilations"], window["pads"])
    axes = window_axes(shape[2:], window["kernel_shape"], *steps, "NOTSET", bool(window["ceil_mode"]))
    return {index: a for index, a in enumerate(axes, 2) if (a.taps, a.stride) != (1, 1)} or {2: axes[0]}


def choice_type(taps: Sequence[int]) -> DType:
    return DType.uint8 if math.prod(taps) <= 256 else DType.int32


@operator("MaxPoolChoices")
def choices_of_maxima(x: Tensor, *, window: Mapping[str, Any]) -> Tensor:
    """Which tap of each window, in row-major order, first holds its maximum."""
    tables = [first_taps(x, index, axis, window["ceil_mode"]) for index, axis in _pooled_axes(x.shape, window).items()]
    return resample(x, tables, "argmax", dtype=choice_type(window["kernel_shape"]))


@operator("MaxPoolGradient")
def max_pool_gradient(gradient: Tensor, choices: Tensor, *, shape: Sequence[int], window: Mapping[str, Any]) -> Tensor:
    tables, later_taps = list[Taps](), math.prod(window["kernel_shape"])
    for index, axis in _pooled_axes(shape, window).items():
        later_taps //= axis.taps
        firsts: NDArray[Any] = np.arange(int(gradient.shape[index]))[:, None] * axis.stride - axis.before
        numbers = np.arange(axis.taps) * later_taps
        tables.append(_transposed(gradient, index, axis.size, firsts, numbers, Window(axis.taps, axis.dilation)))
    return resample(gradient, tables, "route", choices=choices)
