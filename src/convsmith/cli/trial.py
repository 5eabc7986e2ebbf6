"""Runs one call on NumPy arrays, checks its result against a float64 reference, and times it."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

import convsmith as cs
from convsmith.cpu.elementwise import evaluate, nearest
from convsmith.ops.geometry import resolve_axes
from convsmith.ops.layout import Layout, plain_layout
from convsmith.ops.reports import measure
from convsmith.ops.trace_epilogue import IDENTITY, trace
from convsmith.spec.dtype import CONV_TYPES, FLOATS, DType, as_dtype
from convsmith.tuning.reference.conv import SHORTCUT_ERRORS

_NUMPY_PADDING = {"zeros": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}
_GRADIENTS: dict[Callable[..., Any], int] = {  # of which argument
    **dict.fromkeys((cs.conv1d_input, cs.conv2d_input, cs.conv3d_input), 0),
    **dict.fromkeys((cs.conv1d_weight, cs.conv2d_weight, cs.conv3d_weight), 1),
}


@dataclass(frozen=True)
class Trial:
    result: NDArray[Any]
    report: cs.Report
    time_us: float  # on a GPU the plan's device time; elsewhere the call's wall time
    max_error: float


def run_trial(operator: Callable[..., Any], arrays: Sequence[Any], keywords: dict[str, Any]) -> Trial:
    result = operator(*arrays, **keywords)
    report = measure(operator, *arrays, **keywords)
    started = time.perf_counter()
    if not report.candidates:
        operator(*arrays, **keywords)
    time_us = report.candidates[0].time_us if report.candidates else (time.perf_counter() - started) * 1e6
    return Trial(result, report, time_us, _checked(result, operator, arrays, keywords) if result.size else 0.0)


def terms_of(operator: Callable[..., Any], arguments: Sequence[Any], keywords: dict[str, Any]) -> float:
    """The multiply-adds for each element of the result, on average."""
    x, weight, *rest = (getattr(each, "shape", each) for each in arguments)
    if operator not in _GRADIENTS:
        return float(math.prod(weight[1:]))
    return float(math.prod(rest[0]) * math.prod(weight[1:]) / max(math.prod((x, weight)[_GRADIENTS[operator]]), 1))


def _checked(
    result: NDArray[Any], operator: Callable[..., Any], arrays: Sequence[Any], keywords: dict[str, Any]
) -> float:
    """The largest error, if every element is within what rounding allows."""
    wide = [np.zeros(each) if isinstance(each, tuple) else each.astype(np.float64) for each in arrays]
    accumulators, compute_type = (
        _reference(*wide, wanted=_GRADIENTS.get(operator), **keywords),
        as_dtype(arrays[-1].dtype, "input", CONV_TYPES).compute_type,
    )
    expression, operands, numbers = trace(keywords["epilogue"]) if keywords.get("epilogue") else IDENTITY
    error = (
        64
        * np.sqrt(terms_of(operator, arrays, keywords) + 1)
        * compute_type.unit_roundoff
        * (np.abs(accumulators).max() + 1)
    )
    factor = DType[next(each for each in arrays if not isinstance(each, tuple)).dtype.name]
    shortcut = SHORTCUT_ERRORS.get(keywords.get("precision", "full"), 0) + SHORTCUT_ERRORS.get(factor.name, 0)
    error += shortcut * np.sqrt(terms_of(operator, arrays, keywords) + 1) * (np.abs(accumulators).max() + 1) / 2
    result_type = as_dtype(result.dtype, "result", CONV_TYPES)
    if factor.is_integer and keywords.get("epilogue") in (None, "relu"):
        error = 0
    with np.errstate(all="ignore"):
        truth, *nearby = (
            evaluate(expression, operands, numbers, DType.float64, accumulators=accumulators + shift)[-1]
            for shift in (0, -error, error)
        )
        allowed = np.abs(np.array(nearby) - truth).max(axis=0) + error
        allowed += 2 * result_type.unit_roundoff * np.abs(truth) + 2.0**-24 * (result.itemsize == 2)
        if result_type not in FLOATS:
            truth, *ends = (nearest(truth + side * allowed, result_type).astype(np.float64) for side in (0, -1, 1))
            allowed = np.abs(np.array(ends) - truth).max(axis=0)
        errors = np.abs(result.astype(np.float64) - truth)
        comparable = np.isfinite(nearest(truth + allowed, result_type).astype(np.float64))
    if wrong := np.count_nonzero(comparable & ~(errors <= allowed)):
        raise cs.DeviceError(f"{wrong} of {result.size} outputs differ from float64's; this is a bug, please report it")
    return float(errors[comparable].max(initial=0))


def _reference(x: Any, weight: Any, third: Any = None, *, wanted: int | None, **keywords: Any) -> NDArray[Any]:
    """A padded copy and one product for each tap: slow, and unlike any device's method.

    `third` is the bias; or the result's gradient, if that of `x` or of `weight` is wanted. That one comes as zeros.
    """
    dims, groups, mode = weight.ndim - 2, keywords.get("groups", 1), keywords.get("padding_mode", "zeros")
    filter_layout = Layout.named(keywords.get("layout", plain_layout(dims)), dims)
    layout = filter_layout if x.ndim == weight.ndim else filter_layout.unbatched()

    def viewed(array: Any, own: Layout) -> Any:
        return np.expand_dims(
            array.transpose(np.argsort(own.axes)), [axis for axis in range(own.rank) if axis not in own.axes]
        )

    images, filters = viewed(x, layout), viewed(weight, filter_layout)
    filters = np.flip(filters, tuple(range(2, filters.ndim))) if keywords.get("flip") else filters
    geometry = (keywords.get("stride", 1), keywords.get("padding", 0), keywords.get("dilation", 1))
    axes = resolve_axes(images.shape[-dims:], filters.shape[-dims:], *geometry, mode)
    sides = [(axis.before, axis.after) for axis in axes]
    padding: Any = partial(np.pad, mode=_NUMPY_PADDING[mode])
    padded, shape = padding(images, [(0, 0), (0, 0), *sides]), (len(images), len(filters), *(a.outputs for a in axes))
    y = np.zeros([shape[axis] for axis in layout.axes]) if wanted is None else third
    accumulators, by_group = viewed(y, layout), (len(images), groups, -1, math.prod(shape[2:]))

    for taps in product(*(range(axis.taps) for axis in axes)):
        window = [slice(tap * a.dilation, None, a.stride) for tap, a in zip(taps, axes, strict=True)]
        pixels, matrix = padded[..., *window][..., *map(slice, shape[2:])], filters[..., *taps]
        if wanted is None:
            accumulators += (matrix.reshape(groups, -1, matrix.shape[1]) @ pixels.reshape(by_group)).reshape(shape)
        elif wanted == 0:
            pixels += (
                matrix.reshape(groups, -1, matrix.shape[1]).swapaxes(1, 2) @ accumulators.reshape(by_group)
            ).reshape(pixels.shape)
        elif len(images):
            matrix += (
                (accumulators.reshape(by_group) @ pixels.reshape(by_group).swapaxes(2, 3)).sum(0).reshape(matrix.shape)
            )

    if wanted == 0:  # counted from one, so that a zero of the padding names no pixel
        sources = padding(np.arange(1, images[0, 0].size + 1).reshape(images.shape[2:]), sides)
        places: Any = (..., *np.unravel_index(sources[sources > 0] - 1, images.shape[2:]))
        np.add.at(images, places, padded[..., sources > 0])
    elif wanted is None and third is not None:
        accumulators += third.reshape(-1, *[1] * len(axes))
    result: NDArray[Any] = y if wanted is None else (x, weight)[wanted]
    return result
