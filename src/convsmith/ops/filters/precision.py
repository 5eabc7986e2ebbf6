"""Whether float32 accumulators give an image filter the results of SciPy, which accumulates in float64."""

import numpy as np

from convsmith.ops.filters.recipe import Recipe
from convsmith.spec.dtype import DType

_FLOAT32_MAX = float(np.finfo(np.float32).max)
_MAX_ERROR = 0.25  # of an integer result before it is truncated; the nudge adds as much again


def arithmetic(recipe: Recipe, source: DType, result: DType) -> tuple[DType, float]:
    """The accumulator's type, and the nudge: a bound on the relative error of a sum of like terms."""
    known = [weights for weights, window in zip(recipe.weights, recipe.windows, strict=True) if not window.on_gpu]
    wide = any(dtype.size_bytes > (2 if dtype.is_integer else 4) for dtype in (source, result))
    wide = wide or any(_FLOAT32_MAX < size < np.inf for size in (abs(recipe.cval), *(np.abs(w).max() for w in known)))
    if not result.is_integer:
        return DType.float64 if wide else DType.float32, 0.0

    all_known = len(known) == len(recipe.weights)
    whole = all_known and all((weights % 1 == 0).all() for weights in known)
    roundings = 2 + sum(np.prod([sweep.taps for sweep in window.sweeps], dtype=int) for window in recipe.windows)
    narrow = all_known and source.is_integer and source.size_bytes <= 2 and np.isfinite(recipe.cval)
    if narrow:
        largest, wraps = _range_of_sums(recipe, source, result)
        if whole and recipe.cval % 1 == 0:
            narrow = largest * DType.float32.unit_roundoff < 1
        else:  # where a result wraps, an error of one is an error of the type's whole range
            narrow = not wraps and largest * roundings * DType.float32.unit_roundoff < _MAX_ERROR
    accumulator = DType.float32 if narrow else DType.float64
    return accumulator, 0.0 if whole else float(roundings * accumulator.unit_roundoff)


def _range_of_sums(recipe: Recipe, source: DType, result: DType) -> tuple[float, bool]:
    """The largest magnitude of any partial sum, and whether any window's result can lie outside the result's type."""
    given, limits = np.iinfo(source.numpy), np.iinfo(result.numpy)
    low, high, largest, wraps = float(given.min), float(given.max), 0.0, False
    for weights, window in zip(recipe.weights, recipe.windows, strict=True):
        if recipe.summed:
            low, high = given.min, given.max
        if any(sweep.border == "zeros" for sweep in window.sweeps):
            low, high = min(low, recipe.cval), max(high, recipe.cval)
        gain, loss = np.maximum(weights, 0).sum(), np.maximum(-weights, 0).sum()
        largest = np.maximum(largest, (gain + loss) * max(-low, high) + (float(limits.max) if recipe.summed else 0))
        low, high = gain * low - loss * high, gain * high - loss * low
        if not limits.min - 0.5 < low <= high < limits.max + 0.5:
            wraps = True
            if recipe.truncates_between:
                low, high = limits.min, limits.max
    return largest, wraps
