"""A kernel's parameter block. One list of fields gives both the C++ struct and the bytes that fill it."""

import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from convsmith.program.address import Address, Moves
from convsmith.program.tensor_map import TensorMap
from convsmith.spec.dtype import DType
from convsmith.spec.sizes import Ratio, Size, Undecided, is_open, largest, round_up, typical

MAP_BYTES, MAP_ALIGNMENT_BYTES = 128, 64
MAX_BLOCK_BYTES = 4096


class Patch(NamedTuple):
    """An integer in a block that depends on open sizes."""

    offset: int
    size_bytes: int
    value: int


class ScalarSlots(NamedTuple):
    """Where a block takes some of a call's scalars, such as an epilogue's scale."""

    offset: int
    code: str  # of one number, for `struct`
    indices: Sequence[int]  # among the call's scalars

    @property
    def layout(self) -> str:
        return f"{len(self.indices)}{self.code}"


@dataclass(frozen=True)
class Field:
    """`image` holds what is known when the program is made. Offsets count from the start of the field."""

    cuda_type: str
    image: bytes
    alignment_bytes: int
    length: int | None = None  # of an array
    pointers: tuple[tuple[int, Address], ...] = ()
    patches: tuple[Patch, ...] = ()
    tensor_map: TensorMap | None = None
    scalars: ScalarSlots | None = None


def _of_integers(cuda_type: str, codes: str, *values: int, address: Address | None = None) -> Field:
    """A struct of integers with these `struct` codes, after a pointer if an address is given."""
    image, patches = b"" if address is None else struct.pack("Q", typical(address.offset_bytes)), []
    for code, value in zip(codes, values, strict=True):
        if isinstance(value, Size):
            patches.append(Patch(len(image), struct.calcsize(code), value))
            if code == "i" and largest(value) >= 2**31:
                raise Undecided(f"{value} does not always fit in 32 bits", value - 2**31)
        image += struct.pack(code, 0 if isinstance(value, Size) else value)
    pointers = () if address is None else ((0, address),)
    return Field(cuda_type, image, min(len(image), 8), pointers=pointers, patches=tuple(patches))


def integer(value: int, wide: bool = False) -> Field:
    return _of_integers("i64", "q", value) if wide else _of_integers("int", "i", value)


def divisor(value: int) -> Field:
    """The round-up multiplier of Granlund and Montgomery. Only 64-bit dividends meet a value too large for it."""
    shift = (value - 1).bit_length()
    multiplier = (((1 << shift) - value) << 32) // value + 1
    return _of_integers("Divisor", "qII", value, multiplier, shift)


def view(buffer: int, strides: Sequence[int] = (0, 0, 0, 0), offset_bytes: int = 0) -> Field:
    """The strides are those of N x C x H x W, or of N x C x D x H x W."""
    n, c, *depth, h, w = strides
    cuda_type, address = "VolumeView" if depth else "View", Address(buffer, offset_bytes)
    return _of_integers(cuda_type, "q" * len(strides), n, c, h, w, *depth, address=address)


def pointer(buffer: int) -> Field:
    return _of_integers("void*", "", address=Address(buffer))


def span(buffer: int, size_bytes: int, blocks: int) -> Field:
    bytes_per_block = round_up(size_bytes // blocks + 1, 1024)
    return _of_integers("Span", "II", size_bytes // 16 * 16, bytes_per_block, address=Address(buffer))


def array(items: Sequence[Field]) -> Field:
    """The fields end to end, under the first one's type."""
    image, pointers, patches = b"", list[tuple[int, Address]](), list[Patch]()
    for item in items:
        pointers += [(len(image) + offset, address) for offset, address in item.pointers]
        patches += [patch._replace(offset=len(image) + patch.offset) for patch in item.patches]
        image += item.image
    return Field(items[0].cuda_type, image, items[0].alignment_bytes, len(items), tuple(pointers), tuple(patches))


def views(first_buffer: int, strides: Sequence[Sequence[int]]) -> Field:
    """C++ has no empty array, so there is always at least one entry."""
    return array([view(first_buffer + i, each) for i, each in enumerate(strides)] or [replace(view(0), pointers=())])


def scalars(count: int, dtype: DType, first: int = 0) -> Field:
    length = max(count, 1)
    slots = ScalarSlots(0, dtype.numpy.char, range(first, first + count)) if count else None
    return Field(dtype.cuda_name, bytes(length * dtype.size_bytes), dtype.size_bytes, length, scalars=slots)


def numbers(values: Sequence[float], dtype: DType) -> Field:
    """An array of numbers that are the same at every call."""
    with np.errstate(over="ignore"):
        return Field(dtype.cuda_name, np.array(values, dtype.numpy).tobytes(), dtype.size_bytes, len(values))


def mapped(tensor_map: TensorMap) -> Field:
    return Field("TensorMap", bytes(MAP_BYTES), MAP_ALIGNMENT_BYTES, tensor_map=tensor_map)


def write_patches(image: bytearray | memoryview, patches: Sequence[Patch], values: Sequence[int]) -> None:
    for (offset, size_bytes, _), value in zip(patches, values, strict=True):
        image[offset : offset + size_bytes] = value.to_bytes(8, "little", signed=True)[:size_bytes]


@dataclass(frozen=True)
class ParameterBlock:
    """The bytes of a kernel's one argument, and where a launch must fill in the rest. Offsets count bytes."""

    image: bytes
    pointers: tuple[tuple[int, Address], ...] = ()
    tensor_maps: tuple[tuple[int, TensorMap], ...] = ()
    scalars: ScalarSlots | None = None
    patches: tuple[Patch, ...] = ()
    # A block from an engine file has neither of these, as its source is already written.
    declarations: tuple[str, ...] = ()
    offsets: tuple[tuple[str, int], ...] = ()

    def __post_init__(self) -> None:
        """Patches whose sizes have been given values go into the image."""
        if self.patches:
            image, known = bytearray(self.image), [patch for patch in self.patches if type(patch.value) is not Size]
            write_patches(image, known, [patch.value for patch in known])
            vars(self).update(image=bytes(image), patches=tuple(p for p in self.patches if type(p.value) is Size))

    @classmethod
    def of(cls, fields: Mapping[str, Field]) -> "ParameterBlock":
        """The most aligned fields go first, which leaves no padding between any two."""
        ordered = dict(sorted(fields.items(), key=lambda item: -item[1].alignment_bytes))
        whole, declarations, offsets, tensor_maps, slots = array(list(ordered.values())), [], [], [], None
        offset = 0
        for name, field in ordered.items():
            declarations.append(f"{field.cuda_type} {name}{f'[{field.length}]' if field.length else ''};")
            offsets.append((name, offset))
            if field.tensor_map:
                tensor_maps.append((offset, field.tensor_map))
            if field.scalars:
                slots = field.scalars._replace(offset=offset)
            offset += len(field.image)
        image = whole.image.ljust(round_up(offset, whole.alignment_bytes), b"\0")
        return cls(image, whole.pointers, tuple(tensor_maps), slots, whole.patches, tuple(declarations), tuple(offsets))

    def offset_of(self, name: str) -> int | None:
        return dict(self.offsets).get(name)

    def _with(self, offset: int, layout: str, *values: float) -> "ParameterBlock":
        image = bytearray(self.image)
        struct.pack_into(layout, image, offset, *values)
        return replace(self, image=bytes(image))

    def with_integer(self, name: str, value: int) -> "ParameterBlock":
        return self._with(dict(self.offsets)[name], "i", value)

    def with_scalars(self, scalars: Sequence[float]) -> "ParameterBlock":
        """With these scalars in its image for good, so that it takes none from a call."""
        if (slots := self.scalars) is None:
            return self
        values, size_bytes = [scalars[index] for index in slots.indices], struct.calcsize(slots.code)
        opened: list[tuple[int, Any]] = [(at, value) for at, value in enumerate(values) if is_open(value)]
        patches = (
            Patch(slots.offset + at * size_bytes, size_bytes, Ratio.of(n).bits(size_bytes) if slots.code in "fd" else n)
            for at, n in opened
        )
        filled = self._with(slots.offset, slots.layout, *(0 if is_open(value) else value for value in values))
        return replace(filled, scalars=None, patches=(*self.patches, *patches))

    def relocated(self, moves: Moves, scalar_indices: Sequence[int] | None = None) -> "ParameterBlock":
        slots = self.scalars
        if slots and scalar_indices is not None:
            slots = slots._replace(indices=tuple(scalar_indices[index] for index in slots.indices))
        return replace(
            self,
            pointers=tuple((offset, address.moved(moves)) for offset, address in self.pointers),
            tensor_maps=tuple((at, replace(each, address=each.address.moved(moves))) for at, each in self.tensor_maps),
            scalars=slots,
        )
