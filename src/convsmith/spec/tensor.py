"""An array without its data: shape, strides, type and the alignment of its first element."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

from convsmith.errors import InvalidProblem
from convsmith.spec.dtype import DType
from convsmith.spec.sizes import gcd, largest, most, typical

WIDEST_ACCESS_BYTES = 16


def channels_last(rank: int) -> tuple[int, ...]:
    """The order of the axes in NHWC, or at rank 5 in NDHWC."""
    return (0, *range(2, rank), 1)


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> tuple[int, ...]:
    """The strides of a dense array whose axes lie in `order`, outermost first."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(order or range(len(shape))):
        strides[axis] = step
        step *= most(shape[axis], 1)
    return tuple(strides)


def dense_like(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    """These very strides if they leave no gap and no overlap; otherwise dense ones in their order."""
    order = sorted(range(len(shape)), key=lambda axis: (bool(strides[axis]), -abs(strides[axis])))
    gapless = dense_strides(shape, order)
    same = all(size == 1 or own == given for size, own, given in zip(shape, gapless, strides, strict=True))
    return tuple(strides) if same else gapless


def broadcast(*shapes: Sequence[int]) -> tuple[int, ...]:
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, -len(shape)):
            if size < 0 or (size != 1 and result[axis] not in (1, size)):
                raise InvalidProblem(f"shapes {' and '.join(str(tuple(s)) for s in shapes)} do not broadcast")
            result[axis] = result[axis] if size == 1 else size
    return tuple(result)


def alignment_of(address: int) -> int:
    return gcd(address, WIDEST_ACCESS_BYTES)


@dataclass(frozen=True)
class TensorSpec:
    """Strides count elements, and may be zero or negative."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: DType
    alignment_bytes: int = WIDEST_ACCESS_BYTES

    @classmethod
    def dense(cls, shape: Sequence[int], dtype: DType, order: Sequence[int] | None = None) -> "TensorSpec":
        return cls(tuple(shape), dense_strides(shape, order), dtype)

    def __str__(self) -> str:
        return f"{'x'.join(map(str, self.shape))} {self.dtype}, strides {self.strides}"

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def reach(self) -> tuple[int, int]:
        """The lowest and highest offset of any element from the first."""
        ends = [most(size - 1, 0) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        low = sum(end for end, stride in zip(ends, self.strides, strict=True) if stride < 0)
        return low, sum(ends) - low

    @property
    def needs_wide_offsets(self) -> bool:
        """Whether some element's offset from another does not fit 32 bits."""
        low, high = self.reach
        return largest(high - low) >= 2**31

    @cached_property
    def span_bytes(self) -> int:
        low, high = self.reach
        return (high - low + 1) * self.dtype.size_bytes if self.size else 0

    @property
    def distinct_bytes(self) -> int:
        """The bytes of the elements, with broadcast ones counted once."""
        sizes = (size for size, stride in zip(self.shape, self.strides, strict=True) if stride)
        return math.prod(sizes) * self.dtype.size_bytes

    # The members from here to `flattened` are for images: N x C x H x W, or N x C x D x H x W.

    @property
    def pixel_stride(self) -> int | None:
        """The distance from each pixel to the next, if it is the same across rows, planes and images."""
        inward = channels_last(len(self.shape))[:-1]
        axes = [(self.shape[axis], self.strides[axis]) for axis in reversed(inward) if self.shape[axis] != 1]
        even = all(outer == size * inner for (size, inner), (_, outer) in pairwise(axes))
        return (axes[0][1] if axes else 0) if even else None

    @property
    def is_planar(self) -> bool:
        """Whether a row's pixels lie closer together than a pixel's channels."""
        step = self.strides[-1] or self.strides[-2] or self.strides[2]
        return self.shape[1] == 1 or 0 < abs(typical(step)) < abs(typical(self.strides[1]))

    @property
    def has_dense_rows(self) -> bool:
        """Whether a row is its pixels' channels, end to end."""
        return self.strides[-1] == self.shape[1] and (self.shape[1] == 1 or self.strides[1] == 1)

    def widened(self, pixels: int) -> "TensorSpec":
        """For dense rows: the same memory, with so many adjacent pixels taken as one."""
        n, c, *sides, w = self.shape
        strides = (self.strides[0], 1, *self.strides[2:-1], c * pixels)
        return replace(self, shape=(n, c * pixels, *sides, w // pixels), strides=strides).canonical()

    def flattened(self) -> "TensorSpec":
        """With each plane as one row, and then each image, as far as their rows follow each other evenly."""
        flat = self
        for axis in range(len(self.shape) - 2, 1, -1):
            if (joined := flat.joined(axis, -1)) is None:
                break
            flat = joined
        return flat

    def joined(self, outer: int, inner: int) -> "TensorSpec | None":
        """With the `inner` axis running on through the `outer` one, which gets length one. None if no stride can."""
        shape, strides = list(self.shape), list(self.strides)
        if shape[outer] == 1:
            return self
        if shape[inner] != 1 and strides[outer] != shape[inner] * strides[inner]:
            return None
        strides[inner], strides[outer] = strides[inner if shape[inner] != 1 else outer], 0
        shape[inner], shape[outer] = shape[inner] * shape[outer], 1
        return replace(self, shape=tuple(shape), strides=tuple(strides))

    def transposed(self) -> "TensorSpec":
        """With its first two axes swapped."""
        return self.permuted((1, 0, *range(2, len(self.shape))))

    def permuted(self, axes: Sequence[int]) -> "TensorSpec":
        return replace(self, shape=tuple(self.shape[a] for a in axes), strides=tuple(self.strides[a] for a in axes))

    def sliced(self, axis: int, picks: range) -> tuple["TensorSpec", int]:
        """The view, and how many bytes past this array's address it begins."""
        return self.part(axis, picks.start, len(picks), picks.step)

    def part(self, axis: int, start: int, count: int, step: int = 1) -> tuple["TensorSpec", int]:
        """The same, for sizes that may be open."""
        shape, strides = list(self.shape), list(self.strides)
        offset_bytes = start * strides[axis] * self.dtype.size_bytes if count else 0
        shape[axis], strides[axis] = count, 0 if count in (0, 1) else strides[axis] * step
        alignment_bytes = gcd(self.alignment_bytes, offset_bytes)
        return TensorSpec(tuple(shape), tuple(strides), self.dtype, alignment_bytes), offset_bytes

    def canonical(self) -> "TensorSpec":
        """With a zero stride on each axis of length one, so that equal views compare equal."""
        strides = (0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True))
        return replace(self, strides=tuple(strides))

    def compacted(self) -> "TensorSpec":
        """A dense, aligned copy with the axes in the same order. Broadcast axes stay broadcast."""
        stored = [size if stride else 1 for size, stride in zip(self.shape, self.strides, strict=True)]
        order = sorted(range(len(stored)), key=lambda axis: -abs(typical(self.strides[axis])))
        strides = TensorSpec.dense(stored, self.dtype, order).canonical().strides
        return TensorSpec(self.shape, strides, self.dtype)

    def vector_width(self, axis: int, run: int) -> int:
        """How many elements one aligned access can move, if each begins at a multiple of `run` along `axis`."""
        if self.strides[axis] != 1:
            return 1
        others = (stride for other, stride in enumerate(self.strides) if other != axis % len(self.strides))
        return gcd(max(self.alignment_bytes // self.dtype.size_bytes, 1), run, *others)
