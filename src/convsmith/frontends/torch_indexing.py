"""ATen's operators that gather, scatter, sort, scan or sample."""

import math
from collections.abc import Sequence
from typing import Any

from convsmith.errors import Unsupported
from convsmith.frontends.torch_operators import Scope, Translation, registering
from convsmith.graph.views import Slice
from convsmith.ops.trace_network import Traced
from convsmith.spec.dtype import DType
from convsmith.spec.elementwise import identity
from convsmith.spec.tensor import broadcast

_REDUCTIONS = {None: "none", "add": "add", "sum": "add", "mean": "add", "multiply": "mul", "prod": "mul"}
_REDUCTIONS |= {"amax": "max", "amin": "min"}
_FUNCTIONS = {"add": "add", "mul": "multiply", "max": "maximum", "min": "minimum"}
_MASK_TYPES = (DType.bool, DType.uint8)
INDEXING: dict[str, Translation] = {}
translates = registering(INDEXING)


def _with_an_axis(x: Traced) -> Traced:
    return x if x.ndim else x.reshape(1)


def _counting(s: Scope, count: int) -> Traced:
    return s("Range", *(s.value(n, DType.int64) for n in (0, count, 1, 0)))


def _to_the_front(x: Traced, axes: Sequence[int]) -> tuple[Traced, list[int]]:
    """Also gives the order that puts the axes back."""
    order = [*axes, *(axis for axis in range(x.ndim) if axis not in axes)]
    return x.permute(order), [order.index(axis) for axis in range(x.ndim)]


def _given(indices: Sequence[Traced | None]) -> tuple[list[int], list[Traced], bool]:
    """The indexed axes, their indices, and whether those axes are adjacent."""
    axes = [axis for axis, each in enumerate(indices) if each is not None]
    return axes, [each for each in indices if each is not None], axes[-1] - axes[0] < len(axes)


@translates("index")
def _index(s: Scope, x: Traced, indices: list[Traced | None]) -> Traced:
    axes, given, are_adjacent = _given(indices)
    if any(each.spec.dtype in _MASK_TYPES for each in given):
        raise Unsupported("by a mask, which makes its size depend on data")
    if len(given) == 1:
        return s("Gather", x, *given, axis=axes[0])
    return s("Index", x, *given, axis=axes[0]) if are_adjacent else s("Index", _to_the_front(x, axes)[0], *given)


def _in_turn(s: Scope, mask: Traced, rows: Traced) -> Traced:
    """Gives the first of the rows to the first true element of the mask, and so on."""
    places = s("CumSum", s.converted(mask, DType.int64).reshape(-1), axis=0, exclusive=1)
    return s("Gather", rows, places).reshape(*mask.shape, *rows.shape[1:])


def _put_by_a_mask(s: Scope, x: Traced, axis: int, mask: Traced, values: Traced, accumulate: bool) -> Traced:
    moved, back = _to_the_front(x, range(axis, axis + mask.ndim))
    values = values.reshape([1] * (x.ndim - mask.ndim + 1 - values.ndim) + [*values.shape])
    rows = _to_the_front(values, [axis])[0]
    if not rows.shape[0]:
        return x
    new = rows[0] if rows.shape[0] == 1 else _in_turn(s, mask, rows)
    test = s("Cast", mask, to="bool").reshape(*mask.shape, *[1] * (x.ndim - mask.ndim))
    return s("Where", test, s("Add", moved, new) if accumulate else new, moved).permute(back)


@translates("index_put")
def _index_put(s: Scope, x: Traced, indices: list[Traced | None], values: Traced, accumulate: bool) -> Traced:
    (axes, given, are_adjacent), values = _given(indices), s.converted(values, s.dtype)
    if any(each.spec.dtype in _MASK_TYPES for each in given):
        if len(given) > 1:
            raise Unsupported("by a mask together with other indices")
        return _put_by_a_mask(s, x, axes[0], given[0], values, accumulate)
    (moved, back), places = _to_the_front(x, axes), broadcast(*(each.shape for each in given))
    rank, first = len(places) + x.ndim - len(axes), axes[0] if are_adjacent else 0
    values = values.reshape([*[1] * rank, *values.shape][values.ndim :])
    updates = _to_the_front(values, range(first, first + len(places)))[0]
    return s("IndexPut", moved, updates, *given, reduction="add" if accumulate else "none").permute(back)


@translates("masked_scatter")
def _masked_scatter(s: Scope, x: Traced, mask: Traced, source: Traced) -> Traced:
    x, mask = (s("Expand", each, shape=s.shape) for each in (x, mask))
    return s("Where", mask, _in_turn(s, mask, source.reshape(-1)), x) if source.spec.size else x


@translates("slice_scatter")
def _slice_scatter(s: Scope, x: Traced, part: Traced, dim: int, start: Any, end: Any, step: int) -> Traced:
    taken, before = Slice.within(dim, x.shape[dim], start, end, step), [slice(None)] * (dim % x.ndim)
    if step != 1:
        places = _counting(s, x.shape[dim])[start:end:step]
        return _index_put(s, x, [*[None] * len(before), places], part, False)
    pieces = (x[(*before, slice(taken.start))], s.converted(part, s.dtype), x[(*before, slice(taken.stop, None))])
    return s("Concat", *pieces, axis=dim)


@translates("select_scatter")
def _select_scatter(s: Scope, x: Traced, part: Traced, dim: int, index: int) -> Any:
    at = index + x.shape[dim] if index < 0 else index
    return _slice_scatter(s, x, s("Unsqueeze", part, axes=[dim]), dim, at, at + 1, 1)


@translates("gather")
def _gather(s: Scope, x: Traced, dim: int, index: Traced, _: Any) -> Traced:
    if not index.spec.size:
        return s("Expand", s.value(0, s.dtype), shape=s.shape)
    return s("GatherElements", _with_an_axis(x), _with_an_axis(index), axis=dim).reshape(s.shape)


def _identity(reduction: str, dtype: DType) -> float:
    return reduction in ("mul", "min") if dtype is DType.bool else identity(_FUNCTIONS[reduction], dtype)


@translates("scatter", "scatter_reduce")
def _scatter(
    s: Scope, x: Traced, dim: int, index: Traced, source: Any, kind: str | None = None, includes_self: bool = True
) -> Traced:
    if not index.spec.size:
        return x
    x, index, reduction = _with_an_axis(x), _with_an_axis(index), _REDUCTIONS[kind]

    def scattered(into: Traced, values: Any, reduction: str) -> Traced:
        if isinstance(values, Traced):
            values = _with_an_axis(values)[tuple(map(slice, index.shape))]
        values = s("Cast", s.value(values, DType.float64 if isinstance(values, float) else s.dtype), to=into.dtype)
        return s("ScatterElements", into, index, values, axis=dim, reduction=reduction)

    start = x if includes_self else scattered(x, _identity(reduction, s.dtype), "none")
    total = scattered(start, source, reduction)
    if kind == "mean":
        counts = scattered(s("Expand", s.value(int(includes_self), DType.int64), shape=list(x.shape)), 1, "add")
        counts = s.promoted("Max", counts, 1)
        exact = s.promoted("Sub", total, s.promoted("Mod", total, counts)) if s.dtype.is_integer else total
        total = s.promoted("Div", exact, counts)
    return total.reshape(s.shape)


@translates("scatter_add")
def _scatter_add(s: Scope, x: Traced, dim: int, index: Traced, source: Traced) -> Traced:
    return _scatter(s, x, dim, index, source, "add")


@translates("topk")
def _top_k(s: Scope, x: Traced, k: int, dim: int, largest: bool, _: Any = None) -> list[Traced]:
    results = s.several("TopK", 2, _with_an_axis(x), k=k if x.ndim else 1, axis=dim, largest=int(largest))
    return [each.reshape(s.shape) for each in results]


@translates("sort")
def _sort(s: Scope, x: Traced, *rest: Any) -> list[Traced]:
    """It is always stable."""
    dim, descending = rest[-2:]
    return _top_k(s, x, _with_an_axis(x).shape[dim], dim, descending)


def _scan(operator: str) -> Translation:
    return lambda s, x, dim, _: s(operator, _with_an_axis(s("Cast", x, to=s.dtype.name)), axis=dim).reshape(s.shape)


translates("cumsum")(_scan("CumSum"))
translates("cumprod")(_scan("CumProd"))


@translates("unfold")
def _unfold(s: Scope, x: Traced, dim: int, size: int, step: int) -> Traced:
    x = _with_an_axis(x)
    axis = dim % x.ndim
    starts = _counting(s, (x.shape[axis] - size) // step + 1).reshape(-1, 1) * step
    windows = s("Gather", x, starts + _counting(s, size), axis=axis)
    return windows.permute(*range(axis + 1), *range(axis + 2, x.ndim + 1), axis + 1).reshape(s.shape)


@translates("diagonal")
def _diagonal(s: Scope, x: Traced, offset: int, first: int, second: int) -> Traced:
    """It is a view: in a matrix that lies row-major, the elements are a row and one more apart."""
    pair = (first % x.ndim, second % x.ndim)
    moved, columns = x.permute(*(axis for axis in range(x.ndim) if axis not in pair), *pair), x.shape[second]
    flat = moved.reshape(*s.shape[:-1], x.shape[first] * columns)
    return flat[..., offset if offset >= 0 else -offset * columns :: columns + 1][..., : s.shape[-1]]


@translates("col2im")
def _fold(s: Scope, x: Traced, size: Any, window: Any, dilation: Any, padding: Any, stride: Any) -> Traced:
    steps = {"dilations": dilation, "pads": [*padding, *padding], "strides": stride}
    batched = x.reshape(math.prod(x.shape[:-2]), *x.shape[-2:])
    return s("Col2Im", batched, image_shape=size, block_shape=window, **steps).reshape(s.shape)


@translates("grid_sampler_2d", "grid_sampler_3d", "cudnn_grid_sampler")
def _grid_sample(s: Scope, x: Traced, grid: Traced, mode: int = 0, padding: int = 0, aligned: bool = True) -> Traced:
    """The defaults are what cuDNN's operator does."""
    modes = {"mode": ("linear", "nearest", "cubic")[mode], "padding_mode": ("zeros", "border", "reflection")[padding]}
    return s("GridSample", x, grid, align_corners=int(aligned), **modes)


@translates("torchvision.roi_align")
def _roi_align(
    s: Scope, x: Traced, regions: Traced, scale: float, height: int, width: int, ratio: int, aligned: bool
) -> Traced:
    return s(
        "RoiAlign",
        x,
        regions[:, 1:],
        s.converted(regions[:, 0], DType.int64),
        coordinate_transformation_mode="half_pixel" if aligned else "output_half_pixel",
        output_height=height,
        output_width=width,
        sampling_ratio=ratio,
        spatial_scale=scale,
    )
