"""Exact tests of whether views share elements. NumPy solves them from addresses alone, so GPU arrays work too."""

import numpy as np

from convsmith.runtime.memory import view_at
from convsmith.spec.tensor import TensorSpec

_MAX_WORK = 1 << 20  # the question is NP-complete; past this effort we assume the worst
ANY_ADDRESS = 1 << 60  # for views whose buffer has no address yet


def _bytes_of(address: int, spec: TensorSpec) -> tuple[int, int]:
    low = address + spec.reach[0] * spec.dtype.size_bytes
    return low, low + spec.span_bytes


def share_elements(address_a: int, a: TensorSpec, address_b: int, b: TensorSpec) -> bool:
    (low_a, high_a), (low_b, high_b) = _bytes_of(address_a, a), _bytes_of(address_b, b)
    if high_a <= low_b or high_b <= low_a:
        return False
    try:
        return bool(np.shares_memory(view_at(address_a, a), view_at(address_b, b), max_work=_MAX_WORK))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def overlaps_itself(spec: TensorSpec) -> bool:
    """Two indices that meet first differ along some axis; slide both so that the lesser is 0 there."""
    for axis in range(len(spec.shape) if spec.size else 0):
        first = TensorSpec(spec.shape[axis + 1 :], spec.strides[axis + 1 :], spec.dtype)
        rest = TensorSpec((spec.shape[axis] - 1, *first.shape), spec.strides[axis:], spec.dtype)
        if share_elements(ANY_ADDRESS, first, ANY_ADDRESS + spec.strides[axis] * spec.dtype.size_bytes, rest):
            return True
    return False
