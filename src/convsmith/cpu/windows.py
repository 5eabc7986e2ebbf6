"""Which inputs a block of outputs reads."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convsmith.spec.conv import Axis


def stand_ins(wanted: NDArray[Any], size: int, border: str) -> tuple[NDArray[Any], NDArray[Any]]:
    """For coordinates of a padded axis: the input coordinate to read, and whether the fill replaces the value."""
    if border == "reflect":
        read = size - 1 - np.abs(size - 1 - wanted % max(2 * size - 2, 1))
    elif border == "symmetric":
        read = np.minimum(wanted % (2 * size), (-1 - wanted) % (2 * size))
    elif border == "circular":
        read = wanted % size
    else:
        read = np.clip(wanted, 0, size - 1)
    return read, (read != wanted) & (border == "zeros")


def window_indices(axis: Axis, outputs: NDArray[Any], border: str) -> tuple[NDArray[Any], NDArray[Any]]:
    """The stand-ins for each of the outputs and each tap."""
    wanted = outputs[:, None] * axis.stride + np.arange(axis.taps) * axis.dilation - axis.before
    read, filled = stand_ins(wanted // axis.input_dilation, axis.size, border)
    return read, filled | (wanted % axis.input_dilation != 0)


def boxes(shape: Sequence[int], room: int) -> Iterator[tuple[slice, ...]]:
    """Boxes of at most `room` elements that cover the shape, each as long as it can be on the last axes."""
    cuts = []
    for size in reversed(shape):
        step = min(room, size)
        cuts.append([slice(start, min(start + step, size)) for start in range(0, size, step)])
        room //= step
    return product(*reversed(cuts))
