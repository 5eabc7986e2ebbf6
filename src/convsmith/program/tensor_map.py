"""Recipes for TMA's tensor maps, and the limits that the driver's encoder documents."""

from collections.abc import Sequence
from dataclasses import dataclass

from convsmith.program.address import Address
from convsmith.spec.sizes import round_up

SWIZZLES_BYTES = (32, 64, 128)
# Drivers up to CUDA 13.1 set a bit in a map's second word that is unsafe for small tensors. CUTLASS clears it too.
LAST_FAULTY_DRIVER, FAULTY_BIT = 13010, 1 << 21
_SMALL_TENSOR_BYTES = 128 * 1024
IM2COL_BITS = {2: 8, 3: 5}  # of each corner and each offset, by the number of axes that a window moves along


@dataclass(frozen=True)
class Im2col:
    """Each goes (width, height) or (width, height, depth). The corners bound the positions of a window's first tap."""

    lower: tuple[int, ...]
    upper: tuple[int, ...]
    steps: tuple[int, ...]


@dataclass(frozen=True)
class TensorMap:
    """A map of rank 4 or 5 with zeros out of bounds, swizzled across its box's rows.

    Axes go from the innermost out. An im2col map's box is (channels, pixels).
    """

    address: Address
    element_bytes: int
    sizes: tuple[int, ...]
    strides_bytes: tuple[int, ...]  # of all axes but the innermost
    box: tuple[int, ...]
    im2col: Im2col | None = None
    rounds_to_tf32: bool = False

    @classmethod
    def of(
        cls,
        buffer: int,
        element_bytes: int,
        axes: Sequence[tuple[int, int]],
        box: Sequence[int],
        im2col: Im2col | None = None,
    ) -> "TensorMap":
        """From (size, stride in elements) pairs. An axis of length one gets a stride that the encoder accepts."""
        padded = [*axes, *[(1, 0)] * (4 - len(axes))]
        strides, below = [], padded[0][0] * element_bytes
        for size, stride in padded[1:]:
            strides.append(stride * element_bytes if size != 1 else round_up(below, 16))
            below = size * strides[-1]
        full_box = tuple(box) if im2col else (*box, *[1] * (len(padded) - len(box)))
        return cls(Address(buffer), element_bytes, tuple(size for size, _ in padded), tuple(strides), full_box, im2col)

    @property
    def row_bytes(self) -> int:
        return self.box[0] * self.element_bytes

    @property
    def span_bytes(self) -> int:
        return self.sizes[-1] * self.strides_bytes[-1]

    @property
    def is_small(self) -> bool:
        """Whether FAULTY_BIT must be cleared after a driver up to LAST_FAULTY_DRIVER has encoded it."""
        return self.span_bytes < _SMALL_TENSOR_BYTES

    @property
    def element_type(self) -> str:
        """The end of its name in CUtensorMapDataType."""
        return "TFLOAT32" if self.rounds_to_tf32 else f"UINT{8 * self.element_bytes}"

    @property
    def element_strides(self) -> tuple[int, ...]:
        return (1, *self.im2col.steps, 1) if self.im2col else (1,) * len(self.sizes)

    def why_unsupported(self) -> str | None:
        """The first limit that this map breaks, if any."""
        if not all(1 <= size <= 2**32 for size in self.sizes):
            return f"sizes {self.sizes} are not all within 1 to 2^32"
        if any(stride % 16 or not 0 < stride < 2**40 for stride in self.strides_bytes):
            return f"byte strides {self.strides_bytes} are not all positive multiples of 16 below 2^40"
        inner_strides = (self.element_bytes, *self.strides_bytes)
        if any(
            outer < size * inner
            for size, inner, outer in zip(self.sizes, inner_strides, self.strides_bytes, strict=False)
        ):
            return f"byte strides {self.strides_bytes} do not each span the axis below"
        if self.row_bytes not in SWIZZLES_BYTES:
            return f"the box's rows have {self.row_bytes} bytes, not one of {SWIZZLES_BYTES}"
        if self.im2col is None:
            return None if all(1 <= side <= 256 for side in self.box) else f"the box {self.box} has a side above 256"
        lower, upper, steps = self.im2col.lower, self.im2col.upper, self.im2col.steps
        if not 1 <= self.box[1] <= 1024:
            return f"a column of {self.box[1]} pixels is not within 1 to 1024"
        limit = 2 ** (IM2COL_BITS[len(steps)] - 1)
        if not all(-limit <= corner < limit for corner in lower + upper):
            return f"the window's corners {lower} and {upper} are not within {-limit} to {limit - 1}"
        if not all(1 <= step <= 8 for step in steps):
            return f"the steps {steps} are not within 1 to 8"
        if any(size + high - low < 1 for size, low, high in zip(self.sizes[1:-1], lower, upper, strict=True)):
            return f"the corners {lower} and {upper} leave no position for the window"
        return None
