"""The values of the arrays that a model closes over, which become its constants."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convsmith.engine.dispatch import on_the_host


@dataclass
class _Snapshot:
    array: Callable[[], Any]  # a weak reference, where the array allows one
    values: NDArray[Any]  # as they were first met, or for a scratch array, last
    at_the_start: NDArray[Any]  # of the trace that is running
    is_scratch: bool = False


class Snapshots:
    """An array keeps the values that the first trace met, so that an engine has the same weights for every shape.

    The exception is an array that the traced code itself refills. That one gives what it holds at each use.
    """

    def __init__(self) -> None:
        self._by_id: dict[int, _Snapshot] = {}

    def begin_trace(self) -> None:
        """Notes what each array holds now, to tell a change made between traces from one made during this one."""
        for key, snapshot in list(self._by_id.items()):
            if (array := snapshot.array()) is None:
                del self._by_id[key]
            else:
                snapshot.at_the_start = _unless_equal(_copy(array), snapshot.values)

    def values_of(self, array: Any) -> NDArray[Any]:
        """Equal values of one array are the same object."""
        snapshot, now = self._by_id.get(id(array)), _copy(array)
        if snapshot is None or snapshot.array() is not array:
            self._by_id[id(array)] = snapshot = _Snapshot(_reference(array), now, now)
        snapshot.is_scratch |= _unless_equal(now, snapshot.at_the_start) is not snapshot.at_the_start
        if snapshot.is_scratch:
            snapshot.values = _unless_equal(now, snapshot.values)
        return snapshot.values


def _copy(array: Any) -> NDArray[Any]:
    copy: NDArray[Any] = on_the_host(array.detach() if hasattr(array, "detach") else array, "a value in the function")
    return copy


def _unless_equal(new: NDArray[Any], old: NDArray[Any]) -> NDArray[Any]:
    """The old array if the two have the same bits, and otherwise the new one."""
    bits = f"u{new.itemsize}"
    return old if new is old or (new.dtype == old.dtype and np.array_equal(new.view(bits), old.view(bits))) else new


def _reference(array: Any) -> Callable[[], Any]:
    try:
        return weakref.ref(array)
    except TypeError:
        return lambda: array
