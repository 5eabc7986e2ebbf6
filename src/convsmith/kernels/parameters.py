"""A kernel's parameter block. One list of fields gives both the C++ struct and the bytes that fill it."""

import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from convsmith.kernels.arithmetic import round_up
from convsmith.kernels.tensor_map import TensorMap
from convsmith.spec.dtype import DType

MAP_BYTES, MAP_ALIGNMENT_BYTES = 128, 64
MAX_BLOCK_BYTES = 4096


@dataclass(frozen=True)
class Field:
    """`image` holds what is known when the plan is made. The rest is filled in at each call."""

    cuda_type: str
    image: bytes
    alignment_bytes: int
    length: int | None = None  # of an array
    pointers: tuple[tuple[int, int], ...] = ()  # (offset in the field, the buffer whose address is added there)
    tensor_map: TensorMap | None = None
    numbers: tuple[str, slice] | None = None  # (struct format, which of the call's numbers)


def integer(value: int, wide: bool = False) -> Field:
    return Field("i64", struct.pack("q", value), 8) if wide else Field("int", struct.pack("i", value), 4)


def divisor(value: int) -> Field:
    """The round-up multiplier of Granlund and Montgomery. Only 64-bit dividends meet a value too large for it."""
    shift = (value - 1).bit_length()
    multiplier = (((1 << shift) - value) << 32) // value + 1
    return Field("Divisor", struct.pack("qII", value, multiplier, shift), 8)


def view(buffer: int, strides: Sequence[int] = (0, 0, 0, 0), offset_bytes: int = 0) -> Field:
    return Field("View", struct.pack("Q4q", offset_bytes, *strides), 8, pointers=((0, buffer),))


def pointer(buffer: int) -> Field:
    return Field("void*", bytes(8), 8, pointers=((0, buffer),))


def array(items: Sequence[Field]) -> Field:
    size = len(items[0].image)
    pointers = tuple((size * i + at, buffer) for i, item in enumerate(items) for at, buffer in item.pointers)
    image = b"".join(item.image for item in items)
    return Field(items[0].cuda_type, image, items[0].alignment_bytes, len(items), pointers)


def views(first_buffer: int, strides: Sequence[Sequence[int]]) -> Field:
    """C++ has no empty array, so there is always at least one entry."""
    return array([view(first_buffer + i, each) for i, each in enumerate(strides)] or [replace(view(0), pointers=())])


def span(buffer: int, size_bytes: int, blocks: int) -> Field:
    share = round_up(size_bytes // blocks + 1, 1024)
    return Field("Span", struct.pack("QII", 0, size_bytes // 16 * 16, share), 8, pointers=((0, buffer),))


def numbers(count: int, dtype: DType, first: int = 0) -> Field:
    length, code = max(count, 1), dtype.numpy.char
    image = bytes(length * dtype.size_bytes)
    taken = (f"{count}{code}", slice(first, first + count)) if count else None
    return Field(dtype.cuda_name, image, dtype.size_bytes, length, numbers=taken)


def mapped(tensor_map: TensorMap) -> Field:
    return Field("TensorMap", bytes(MAP_BYTES), MAP_ALIGNMENT_BYTES, tensor_map=tensor_map)


@dataclass(frozen=True)
class ParameterBlock:
    declarations: tuple[str, ...]
    image: bytes
    pointers: tuple[tuple[int, int, int], ...]  # (offset, buffer, bytes past its address)
    tensor_maps: tuple[tuple[int, TensorMap], ...]  # (offset, recipe)
    numbers: tuple[int, str, slice] | None  # (offset, struct format, which of the call's numbers)
    offsets: Mapping[str, int]

    def with_integer(self, name: str, value: int) -> "ParameterBlock":
        image = bytearray(self.image)
        struct.pack_into("i", image, self.offsets[name], value)
        return replace(self, image=bytes(image))

    @classmethod
    def of(cls, fields: Mapping[str, Field]) -> "ParameterBlock":
        """The most aligned fields go first, which leaves no padding between any two."""
        ordered = sorted(fields.items(), key=lambda item: -item[1].alignment_bytes)
        declarations, image, pointers, tensor_maps, number_slot = [], b"", [], [], None
        offsets = {}
        for name, field in ordered:
            offsets[name] = len(image)
            declarations.append(f"{field.cuda_type} {name}{f'[{field.length}]' if field.length else ''};")
            pointers += [
                (len(image) + at, buffer, struct.unpack_from("Q", field.image, at)[0]) for at, buffer in field.pointers
            ]
            if field.tensor_map:
                tensor_maps.append((len(image), field.tensor_map))
            if field.numbers:
                number_slot = (len(image), *field.numbers)
            image += field.image
        image = image.ljust(round_up(len(image), ordered[0][1].alignment_bytes), b"\0")
        return cls(tuple(declarations), image, tuple(pointers), tuple(tensor_maps), number_slot, offsets)
