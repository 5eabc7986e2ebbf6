"""Convolution, and matrix products as 1x1 convolutions."""

import math
from collections.abc import Callable

from convsmith.errors import InvalidProblem, Unsupported
from convsmith.graph.ir import Convolve
from convsmith.graph.operator_table import operator
from convsmith.graph.operators.windows import Sizes, transposed_axes, window_axes
from convsmith.graph.quantised import product
from convsmith.graph.spelled_attention import recognised
from convsmith.graph.tensor import Tensor
from convsmith.spec.conv import NO_AXIS, Axis
from convsmith.spec.dtype import checked_precision
from convsmith.spec.tensor import broadcast


@operator("Conv")
def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    auto_pad: str = "NOTSET",
    dilations: Sizes = None,
    group: int = 1,
    kernel_shape: Sizes = None,
    pads: Sizes = None,
    strides: Sizes = None,
    precision: str = "full",
) -> Tensor:
    """`precision` is our own, and so are 8-bit factors."""
    check_ranks(x, weight, kernel_shape)
    axes = window_axes(x.shape[2:], weight.shape[2:], strides, dilations, pads, auto_pad)
    return with_a_height(
        x, weight, convolution(axes, group, False, precision), lambda x, w, op: product(x, w, bias, op)
    )


@operator("ConvTranspose")
def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    auto_pad: str = "NOTSET",
    dilations: Sizes = None,
    group: int = 1,
    kernel_shape: Sizes = None,
    output_padding: Sizes = None,
    output_shape: Sizes = None,
    pads: Sizes = None,
    strides: Sizes = None,
    precision: str = "full",
) -> Tensor:
    check_ranks(x, weight, kernel_shape)
    channels, filters, *taps = weight.shape
    if group < 1 or channels % group or channels != x.shape[1]:
        raise InvalidProblem(f"a weight of shape {weight.shape} in {group} groups does not fit an input of {x.shape}")
    axes = transposed_axes(x.shape[2:], taps, strides, dilations, pads, auto_pad, output_padding, output_shape)
    grouped = weight.reshape(group, channels // group, filters, *taps).permute(0, 2, 1, *range(3, x.rank + 1))
    weight, op = grouped.reshape(group * filters, channels // group, *taps), convolution(axes, group, True, precision)
    return with_a_height(x, weight, op, lambda x, w, op: product(x, w, bias, op))


def check_ranks(x: Tensor, weight: Tensor, kernel_shape: Sizes) -> None:
    if x.rank > 5:
        raise Unsupported(f"its input has shape {x.shape}; convsmith has 1-D to 3-D convolution, not {x.rank - 2}-D")
    if x.rank < 3 or weight.rank != x.rank or tuple(kernel_shape or weight.shape[2:]) != weight.shape[2:]:
        raise InvalidProblem(
            f"its weight of shape {weight.shape} does not suit its kernel_shape or an input of {x.shape}"
        )


def convolution(axes: list[Axis], groups: int, transposed: bool = False, precision: str = "full") -> Convolve:
    own = (NO_AXIS, *axes) if len(axes) == 1 else tuple(axes)
    return Convolve(own, groups, transposed=transposed, precision=checked_precision(precision))


def with_a_height(
    x: Tensor, weight: Tensor, op: Convolve, multiply: Callable[[Tensor, Tensor, Convolve], Tensor]
) -> Tensor:
    if x.rank > 3:
        return multiply(x, weight, op)
    x, weight = (each.reshape(*each.shape[:2], 1, each.shape[2]) for each in (x, weight))
    y = multiply(x, weight, op)
    return y.reshape(*y.shape[:2], y.shape[3])


def _rows_times(rows: Tensor, filters: Tensor, groups: int = 1) -> Tensor:
    """Each row, along the last axis, by each filter. Up to three leading axes keep their own strides."""
    leading = rows.shape[:-1]
    n, h, w = (math.prod(leading[:-2]), *leading[-2:]) if len(leading) > 2 else (*leading, 1, 1)[:3]
    if len(leading) == 2:
        h, w = w, h
    x = rows.reshape(n, h, w, rows.shape[-1]).permute(0, 3, 1, 2)
    y = product(x, filters.reshape(*filters.shape, 1, 1), None, Convolve((Axis(h, 1), Axis(w, 1)), groups))
    return y.permute(0, 2, 3, 1).reshape(*leading, filters.shape[0])


@operator("MatMul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    if not a.rank or not b.rank or a.shape[-1] != b.shape[max(b.rank - 2, 0)]:
        raise InvalidProblem(f"shapes {a.shape} and {b.shape} cannot be multiplied as matrices")
    # Attention's keys and values vary from call to call. A constant second factor is a linear layer's weight.
    if min(a.rank, b.rank) < 2 or a.dtype is not b.dtype or b.value.data is not None:
        return stored_matmul(a, b)
    batch = broadcast(a.shape[:-2], b.shape[:-2])
    left, right = (each.expand(*batch, 1, 1) for each in (a, b))
    result = recognised(left, right) or stored_matmul(a, b)
    a.builder.products[result.value] = (left.value, right.value)
    return result


def stored_matmul(a: Tensor, b: Tensor) -> Tensor:
    """The product as a convolution, even where it ends an attention."""
    batch, columns = broadcast(a.shape[:-2], b.shape[:-2]), b.shape[-1:] if b.rank > 1 else ()
    shape = (*batch, *a.shape[-2:-1], *columns)
    a, b = a.with_rank(max(a.rank, 2)), b if b.rank > 1 else b.reshape(b.shape[0], 1)
    (m, k), n, count = a.shape[-2:], b.shape[-1], math.prod(batch)
    if not count:
        return a.builder.constant(0, a.dtype).expand(*shape)
    if math.prod(b.shape[:-2]) == 1:
        return _rows_times(a, b.reshape(k, n).permute(1, 0)).reshape(*shape)
    # Each pair of matrices is a group.
    rows = a.expand(*batch, m, k).permute(-2, *range(len(batch)), -1).reshape(m, count * k)
    filters = b.expand(*batch, k, n).permute(*range(len(batch)), -1, -2).reshape(count * n, k)
    return _rows_times(rows, filters, count).reshape(m, count, n).permute(1, 0, 2).reshape(*shape)


@operator("Linear")
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Our own: the weight has a row for each output."""
    y = matmul(x, weight.permute(1, 0) if weight.rank > 1 else weight)
    return y if bias is None else (y + bias).cast(y.dtype)


@operator("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,  # noqa: N803
    transB: int = 0,  # noqa: N803
) -> Tensor:
    if (a.rank, b.rank) != (2, 2):
        raise InvalidProblem(f"its inputs have shapes {a.shape} and {b.shape}; both must be matrices")
    y = matmul(a.permute(1, 0) if transA else a, b.permute(1, 0) if transB else b)
    y = y if alpha == 1 else y * alpha
    return y if c is None or beta == 0 else y + (c if beta == 1 else c * beta)
