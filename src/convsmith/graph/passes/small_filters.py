"""Keeps a float16 layer exact where its weights, perhaps with a scale folded in, are too small for that type."""

from dataclasses import replace
from typing import Any

import numpy as np

from convsmith.graph.ir import Convolve, Graph, Value
from convsmith.spec.dtype import DType
from convsmith.spec.expression import ACCUMULATOR
from convsmith.spec.formulas import Writer

# A filter whose largest weight is below this has its typical ones among float16's subnormal numbers.
_SMALLEST_PEAK = 2.0**-12
_FIRST_CHANNELS = 4  # nearly always show that a filter is not small, so that the rest need not be read


def _peaks(filters: Any) -> Any:
    return np.abs(filters).max(tuple(range(1, filters.ndim)), initial=0).astype(np.float32)


def small_filter_exponents(weight: Value) -> Any:
    """For each filter, the power of two of its largest weight if rounding would underflow it, and otherwise 0."""
    if weight.data is None or weight.dtype is not DType.float16 or weight.data.dtype == np.float16:
        return np.zeros(weight.shape[0], np.int32)
    peaks = _peaks(weight.data[:, :_FIRST_CHANNELS])
    doubtful = peaks < _SMALLEST_PEAK
    peaks[doubtful] = _peaks(weight.data[doubtful])
    return np.where(peaks < _SMALLEST_PEAK, np.frexp(peaks)[1], 0)


def rescale_small_filters(graph: Graph) -> None:
    """Such a filter is scaled up by a power of two, and the epilogue begins by scaling its accumulator down."""
    for node in graph.nodes:
        if not isinstance(op := node.op, Convolve) or not (exponents := small_filter_exponents(node.inputs[1])).any():
            continue
        data: Any = node.inputs[1].data
        weight = replace(node.inputs[1], data=np.ldexp(data.astype(np.float32), -exponents.reshape(op.along(0))))
        scales, writer = np.ldexp(np.float32(1), exponents).reshape(op.along(1)), Writer[Value]()
        factor = writer.operand(Value("filter scales", scales.shape, DType.float32, data=scales))
        accumulator = [step.name for step in op.formula.expression.instructions].index(ACCUMULATOR)
        known = {accumulator: writer.step("multiply", writer.step(ACCUMULATOR), factor)}
        read = [writer.operand(value) for value in node.inputs[2:]]
        formula, operands = writer.finish(writer.inline(op.formula, read, known))
        node.op, node.inputs[1:] = replace(op, formula=formula), [weight, *operands]
