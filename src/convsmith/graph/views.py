"""Operations that move no data, and what each does to strides."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from numpy import broadcast_to
from numpy.typing import NDArray

Shape = tuple[int, ...]
# The elements to add to the offset, and the new strides; None if no strides can describe the result.
Moved = tuple[int, Shape] | None


@dataclass(frozen=True)
class Permute:
    axes: Shape

    def shape_from(self, shape: Shape) -> Shape:
        return tuple(shape[axis] for axis in self.axes)

    def move(self, shape: Shape, strides: Shape) -> Moved:
        return 0, self.shape_from(strides)

    def of(self, array: NDArray[Any]) -> NDArray[Any]:
        return array.transpose(self.axes)

    def inverse(self, source: Shape) -> "Permute":
        return Permute(tuple(sorted(range(len(source)), key=self.axes.__getitem__)))


@dataclass(frozen=True)
class _ToShape:
    shape: Shape

    def shape_from(self, shape: Shape) -> Shape:
        return self.shape


@dataclass(frozen=True)
class Reshape(_ToShape):
    def move(self, shape: Shape, strides: Shape) -> Moved:
        """From the innermost axis out, each new axis must fit in a stretch that the old ones step through evenly."""
        old = [(size, stride) for size, stride in zip(shape, strides, strict=True) if size > 1]
        new, left, step = [], 1, 1
        for size in reversed(self.shape):
            while left % size:
                more, stride = old.pop()
                if left == 1:
                    step = stride
                elif stride != left * step:
                    return None
                left *= more
            new.append(step)
            left, step = left // size, step * size
        return 0, tuple(reversed(new))

    def of(self, array: NDArray[Any]) -> NDArray[Any]:
        return array.reshape(self.shape)

    def inverse(self, source: Shape) -> "Reshape":
        return Reshape(source)


@dataclass(frozen=True)
class Expand(_ToShape):
    def move(self, shape: Shape, strides: Shape) -> Moved:
        return 0, tuple(
            stride if old == new else 0 for old, new, stride in zip(shape, self.shape, strides, strict=True)
        )

    def of(self, array: NDArray[Any]) -> NDArray[Any]:
        return broadcast_to(array, self.shape)


@dataclass(frozen=True)
class Slice:
    axis: int
    taken: range

    def shape_from(self, shape: Shape) -> Shape:
        return replaced(shape, self.axis, len(self.taken))

    def move(self, shape: Shape, strides: Shape) -> Moved:
        stride = strides[self.axis]
        return self.taken.start * stride, replaced(strides, self.axis, stride * self.taken.step)

    def of(self, array: NDArray[Any]) -> NDArray[Any]:
        start, stop, step = self.taken.start, self.taken.stop, self.taken.step
        return array[(*[slice(None)] * self.axis, slice(start, stop if stop >= 0 else None, step))]


@dataclass(frozen=True)
class Strided(_ToShape):
    """A stretch of a buffer whose layout is settled. It stands for a long chain of views, and is never a node."""

    offset: int
    strides: Shape

    def move(self, shape: Shape, strides: Shape) -> Moved:
        return self.offset, self.strides


View = Permute | Reshape | Expand | Slice
Invertible = Permute | Reshape


def replaced(values: Sequence[int], index: int, value: int) -> Shape:
    return (*values[:index], value, *values[index + 1 :])


def order_of(strides: Sequence[float]) -> Shape:
    """The axes from the outermost in. One that repeats goes outside."""
    return tuple(sorted(range(len(strides)), key=lambda axis: -(abs(strides[axis]) or math.inf)))


def row_order(strides: Sequence[int]) -> Shape:
    """The same order, but with the last axis innermost."""
    return (*order_of(strides[:-1]), len(strides) - 1)
