"""Runs one call on NumPy arrays, checks its result against a float64 reference, and times it."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

import convsmith as cs
from convsmith.ops.geometry import resolve_axes
from convsmith.ops.layout import Layout
from convsmith.ops.reports import measure
from convsmith.ops.tracing import IDENTITY, trace
from convsmith.spec.dtype import as_dtype

_NUMPY_PADDING = {"zeros": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


@dataclass(frozen=True)
class Trial:
    result: NDArray[Any]
    report: cs.Report
    time_us: float  # on a GPU the plan's device time; elsewhere the call's wall time
    max_error: float


def run_trial(operator: Callable[..., Any], arrays: Sequence[NDArray[Any]], keywords: dict[str, Any]) -> Trial:
    result = operator(*arrays, **keywords)
    report = measure(operator, *arrays, **keywords)
    started = time.perf_counter()
    if not report.candidates:
        operator(*arrays, **keywords)
    time_us = report.candidates[0].time_us if report.candidates else (time.perf_counter() - started) * 1e6
    return Trial(result, report, time_us, _checked(result, arrays, keywords) if result.size else 0.0)


def _checked(result: NDArray[Any], arrays: Sequence[NDArray[Any]], keywords: dict[str, Any]) -> float:
    """The largest error, if every element is within what rounding allows."""
    x, weight, *bias = arrays
    sums = _reference(x.astype(np.float64), weight.astype(np.float64), [b.astype(np.float64) for b in bias], keywords)
    program, operands, numbers = trace(keywords["epilogue"]) if keywords.get("epilogue") else IDENTITY
    error = 64 * np.sqrt(weight[0].size) * as_dtype(x.dtype, "input").sum_type.unit_roundoff * (np.abs(sums).max() + 1)
    with np.errstate(all="ignore"):
        truth, *nearby = (program.values(sums + shift, operands, numbers)[-1] for shift in (0, -error, error))
        allowed = np.abs(np.array(nearby) - truth).max(axis=0) + error
        allowed += 2 * as_dtype(result.dtype, "result").unit_roundoff * np.abs(truth) + 2.0**-24 * (
            result.itemsize == 2
        )
        errors = np.abs(result.astype(np.float64) - truth)
        comparable = np.isfinite((truth + allowed).astype(result.dtype).astype(np.float64))
    if wrong := np.count_nonzero(comparable & ~(errors <= allowed)):
        raise cs.DeviceError(f"{wrong} of {result.size} outputs differ from float64's; this is a bug, please report it")
    return float(errors[comparable].max(initial=0))


def _reference(x: Any, weight: Any, bias: Sequence[Any], keywords: dict[str, Any]) -> NDArray[Any]:
    """A padded copy and one product for each tap: slow, and unlike any device's method."""
    dims, groups, mode = weight.ndim - 2, keywords.get("groups", 1), keywords.get("padding_mode", "zeros")
    filter_layout = Layout.named(keywords.get("layout", "NCHW"), dims)
    layout = filter_layout if x.ndim == weight.ndim else filter_layout.unbatched()
    lacking = [axis for axis in range(4) if axis not in layout.axes]
    x = np.expand_dims(x.transpose(np.argsort(layout.axes)), lacking)
    weight = np.expand_dims(weight.transpose(np.argsort(filter_layout.axes)), [2] * (2 - dims))
    if keywords.get("flip"):
        weight = weight[:, :, ::-1, ::-1]
    geometry = (keywords.get("stride", 1), keywords.get("padding", 0), keywords.get("dilation", 1))
    axes = resolve_axes(x.shape[-dims:], weight.shape[-dims:], *geometry, mode)
    x = np.pad(x, [(0, 0), (0, 0), *((axis.before, axis.after) for axis in axes)], _NUMPY_PADDING[mode])  # type: ignore[call-overload]

    sums = np.zeros((len(x), len(weight), *(axis.outputs for axis in axes)))
    for taps in product(*(range(axis.taps) for axis in axes)):
        window = [slice(tap * a.dilation, None, a.stride) for tap, a in zip(taps, axes, strict=True)]
        pixels = x[..., *window][..., : sums.shape[2], : sums.shape[3]].reshape(len(x), groups, weight.shape[1], -1)
        sums += (weight[..., *taps].reshape(groups, -1, weight.shape[1]) @ pixels).reshape(sums.shape)
    sums += sum(b[:, None, None] for b in bias)
    return sums.squeeze(tuple(lacking)).transpose(np.argsort(np.argsort(layout.axes)))
