"""The problems of spec/ordered.py, in NumPy."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convsmith.cpu.elementwise import downcast
from convsmith.spec.dtype import DType
from convsmith.spec.functions import FUNCTIONS
from convsmith.spec.ordered import DESCENDING, REPLACE

Array = NDArray[Any]


def _scan(function: str, compute_type: DType, shape: Sequence[int], x: Array) -> Any:
    """NumPy adds one term at a time, which float32 would not bear."""
    join: Any = FUNCTIONS[function].numpy
    return join.accumulate(x.astype(compute_type.numpy if compute_type.is_integer else np.float64), 1)


def _sort(function: str, compute_type: DType, shape: Sequence[int], keys: Array) -> Any:
    keys = keys.astype(compute_type.numpy)
    if function == DESCENDING:  # equal keys keep their order, and so the ascending order cannot just be reversed
        return (keys.shape[1] - 1 - np.argsort(keys[:, ::-1], 1, "stable"))[:, ::-1][:, : shape[1]]
    return np.argsort(keys, 1, "stable")[:, : shape[1]]


def _scatter(
    function: str, compute_type: DType, shape: Sequence[int], data: Array, updates: Array, slots: Array, order: Array
) -> Any:
    result, inside = data.astype(compute_type.numpy), (slots >= 0) & (slots < len(data))
    slots, updates = slots[inside], updates[order[inside]].astype(compute_type.numpy)
    if function == REPLACE:
        is_last = np.diff(slots, append=-1) != 0
        result[slots[is_last]] = updates[is_last]
    else:
        join: Any = FUNCTIONS[function].numpy
        join.at(result, slots, updates)
    return result


def _search(function: str, compute_type: DType, shape: Sequence[int], counts: Array) -> Any:
    return np.searchsorted(counts, np.arange(shape[0]), "right")


def _suppress(
    function: str, compute_type: DType, shape: Sequence[int], boxes: Array, scores: Array, order: Array, limits: Array
) -> Any:
    boxes, scores, (most_overlap, least_score) = (each.astype(compute_type.numpy) for each in (boxes, scores, limits))
    result, areas = np.full(shape, -1), (boxes[..., 2:] - boxes[..., :2]).prod(-1)
    for image, label in np.ndindex(*shape[:2]):
        waiting = order[image, label][scores[image, label, order[image, label]] > least_score]
        for place in range(shape[2]):
            if not waiting.size:
                break
            best = result[image, label, place] = waiting[0]
            own, others = boxes[image, best], boxes[image, waiting := waiting[1:]]
            shared = np.maximum(np.minimum(own[2:], others[:, 2:]) - np.maximum(own[:2], others[:, :2]), 0).prod(-1)
            waiting = waiting[~(shared / (areas[image, best] + areas[image, waiting] - shared) > most_overlap)]
    return result


def _advance(function: str, compute_type: DType, shape: Sequence[int], state: Array) -> Any:
    state[1:] += 1
    return state[1:] - 1


KINDS: dict[str, Callable[..., Any]] = {
    each.__name__[1:]: each for each in (_scan, _sort, _scatter, _search, _suppress, _advance)
}


def computed(
    kind: str, function: str, compute_type: DType, shape: Sequence[int], dtype: DType, *operands: Array
) -> Array:
    with np.errstate(all="ignore"):
        return downcast(KINDS[kind](function, compute_type, shape, *operands), dtype)
