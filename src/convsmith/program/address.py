"""A place in one of a program's numbered buffers."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple


class Address(NamedTuple):
    buffer: int
    offset_bytes: int = 0

    def plus(self, offset_bytes: int) -> "Address":
        return Address(self.buffer, self.offset_bytes + offset_bytes)

    def moved(self, moves: "Moves") -> "Address":
        """The same byte, if each of these buffers now begins at another address."""
        start = moves.get(self.buffer)
        return self if start is None else start.plus(self.offset_bytes)

    def among(self, buffers: Sequence[int]) -> int:
        """The device's address, given those of the buffers."""
        return buffers[self.buffer] + self.offset_bytes


Moves = Mapping[int, Address]
