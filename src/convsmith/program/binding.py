"""Fills a kernel's parameter block for a call. The GPU and the emulator differ only in how they encode a tensor map."""

import ctypes
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

from convsmith.program.address import Address
from convsmith.program.parameters import MAP_ALIGNMENT_BYTES, ParameterBlock, Patch, write_patches
from convsmith.program.tensor_map import TensorMap


@dataclass(slots=True)
class _Map:
    recipe: TensorMap
    location: int  # in host memory
    buffer: int
    offset_bytes: int
    address: int | None = None  # that it points to, once it is encoded
    handle: Any = None


def _picker(indices: Sequence[int]) -> Callable[[Sequence[float]], Any]:
    """A slice is much the quicker, and a filter may have a thousand weights."""
    run = range(indices[0], indices[0] + len(indices))
    return itemgetter(slice(run.start, run.stop)) if list(indices) == list(run) else itemgetter(*indices)


class BoundParameters(ABC):
    """Owns one copy of a block, which each call patches in place. Two threads may not use it at once."""

    def __init__(self, block: ParameterBlock) -> None:
        self._storage = ctypes.create_string_buffer(len(block.image) + MAP_ALIGNMENT_BYTES)
        start = -ctypes.addressof(self._storage) % MAP_ALIGNMENT_BYTES
        self.location, self.size_bytes = ctypes.addressof(self._storage) + start, len(block.image)
        self._bytes = memoryview(self._storage).cast("B")[start : start + self.size_bytes]
        self._bytes[:] = block.image
        self._words = self._bytes.cast("Q")
        self.point_at(block.pointers, block.tensor_maps)
        slots = block.scalars
        self._scalars = slots and (struct.Struct(slots.layout).pack_into, slots.offset, _picker(slots.indices))

    def point_at(self, pointers: Sequence[tuple[int, Address]], tensor_maps: Sequence[tuple[int, TensorMap]]) -> None:
        """Says what `bind` fills in, as a ParameterBlock does."""
        self._pointers = [(offset // 8, *address) for offset, address in pointers]
        self._maps = [_Map(recipe, self.location + offset, *recipe.address) for offset, recipe in tensor_maps]

    def patch(self, patches: Sequence[Patch], values: Sequence[int]) -> None:
        write_patches(self._bytes, patches, values)

    @abstractmethod
    def _encode_map(self, recipe: TensorMap, address: int, location: int) -> Any:
        """Write a tensor map for this device address at a location in the block. Returns a handle for `_move_map`."""

    @abstractmethod
    def _move_map(self, handle: Any, address: int) -> None:
        """Point an encoded map at another address, which is far quicker than encoding it again."""

    def bind(self, buffers: Sequence[int], scalars: Sequence[float]) -> None:
        words = self._words
        for word, buffer, offset_bytes in self._pointers:
            words[word] = buffers[buffer] + offset_bytes
        for each in self._maps:
            if (address := buffers[each.buffer] + each.offset_bytes) != each.address:
                if each.address is None:
                    each.handle = self._encode_map(each.recipe, address, each.location)
                else:
                    self._move_map(each.handle, address)
                each.address = address
        if self._scalars:
            pack_into, offset, pick = self._scalars
            pack_into(self._bytes, offset, *pick(scalars))
