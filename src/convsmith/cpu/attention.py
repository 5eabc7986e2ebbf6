"""Attention in NumPy, a block of scores at a time, so that memory grows with the tokens and not with their square."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convsmith.cpu.elementwise import downcast
from convsmith.spec.attention import AttentionProblem

_BLOCK_ELEMENTS = 1 << 22


def softmax_weights(
    problem: AttentionProblem, query: NDArray[Any], key: NDArray[Any], mask: NDArray[Any] | None, rows: NDArray[Any]
) -> NDArray[Any]:
    """For some of a head's queries, in their own type. `rows` are their positions."""
    scores = query @ key.swapaxes(-1, -2) * query.dtype.type(problem.scale)
    if mask is not None:
        scores += np.where(mask, 0, -np.inf) if mask.dtype == bool else mask.astype(scores.dtype)
    if problem.causal:
        scores[..., np.arange(problem.keys) > rows[:, None]] = -np.inf
    weights = np.exp(scores - scores.max(-1, keepdims=True, initial=np.finfo(scores.dtype).min))
    total = weights.sum(-1, keepdims=True)
    return np.asarray(weights / (np.where(total == 0, 1, total) if problem.zeroes_masked_rows else total))


def attend(problem: AttentionProblem, arrays: Sequence[NDArray[Any]], scalars: Sequence[float]) -> None:
    leading, compute_type = arrays[0].shape[:-2], problem.query.dtype.compute_type.numpy
    head_elements = max(problem.queries, problem.width, problem.value_width) * max(problem.keys, problem.width, 1)
    if math.prod(leading) > 1 and math.prod(leading) * head_elements > _BLOCK_ELEMENTS:
        axis = next(axis for axis, size in enumerate(leading) if size > 1)
        for half in zip(*(np.array_split(array, 2, axis) for array in arrays), strict=True):
            attend(problem, half, scalars)
        return

    result, query, key, value, *mask = arrays
    key, value = key.astype(compute_type), value.astype(compute_type)
    step = max(_BLOCK_ELEMENTS // max(problem.keys, 1), 1)
    with np.errstate(all="ignore"):
        for first in range(0, problem.queries, step):
            block, rows = np.s_[..., first : first + step, :], np.arange(first, min(first + step, problem.queries))
            own = query[block].astype(compute_type)
            weights = softmax_weights(problem, own, key, mask[0][block] if mask else None, rows)
            result[block] = downcast(weights @ value, problem.result.dtype)
