"""Operations that move no data, and what each does to strides."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from numpy import broadcast_to
from numpy.typing import NDArray

from convsmith.spec.sizes import ceil_div, least, most, typical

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
        old = [(size, stride) for size, stride in zip(shape, strides, strict=True) if size != 1]
        new, left, step = [], 1, 1
        for size in reversed(self.shape):
            while left % size:
                if not old:  # open sizes whose products are equal, though their factors do not show it
                    return None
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
    start: int
    count: int
    step: int = 1

    @classmethod
    def within(cls, axis: int, size: int, start: int | None, stop: int | None, step: int = 1) -> "Slice":
        """What Python's `[start:stop:step]` takes of an axis of this size."""
        if not step:
            raise ValueError("a slice's step cannot be zero")
        low, high = (0, size) if step > 0 else (-1, size - 1)
        first, end = (
            default if index is None else most(index + size, low) if index < 0 else least(index, high)
            for index, default in zip((start, stop), (low, high) if step > 0 else (high, low), strict=True)
        )
        count = most(ceil_div(end - first if step > 0 else first - end, abs(step)), 0)
        return cls(axis, first if count else 0, count, 1 if count in (0, 1) else step)

    @property
    def stop(self) -> int:
        return self.start + self.count * self.step

    def shape_from(self, shape: Shape) -> Shape:
        return replaced(shape, self.axis, self.count)

    def move(self, shape: Shape, strides: Shape) -> Moved:
        stride = strides[self.axis]
        return self.start * stride, replaced(strides, self.axis, stride * self.step)

    def of(self, array: NDArray[Any]) -> NDArray[Any]:
        return array[(*[slice(None)] * self.axis, slice(self.start, self.stop if self.stop >= 0 else None, self.step))]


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
    return tuple(sorted(range(len(strides)), key=lambda axis: -(abs(typical(strides[axis])) or math.inf)))


def row_order(strides: Sequence[int]) -> Shape:
    """The same order, but with the last axis innermost."""
    return (*order_of(strides[:-1]), len(strides) - 1)
