"""Streams, events and memory, and what orders the accesses to it.

Work is done as soon as it is submitted. Vector clocks then show whether a GPU could have done it in another order, so
a missing event is found whatever the timing. The unit of a conflict is a whole allocation.
"""

from dataclasses import dataclass, field

import numpy as np

ALIGNMENT_BYTES = 256


class Finding(AssertionError):
    """The program did something whose result the driver's documents leave undefined."""


class Refusal(Exception):
    """Its argument is the name of a status code, without CUDA_ERROR_."""


def require(condition, status):
    if not condition:
        raise Refusal(status)


class Clock(dict):
    """For each stream, how many of its operations are known to be complete."""

    def join(self, other):
        self.update({stream: max(count, self.get(stream, 0)) for stream, count in other.items()})

    def has_passed(self, other):
        return all(count <= self.get(stream, 0) for stream, count in other.items())


@dataclass(eq=False)
class Stream:
    handle: int
    blocking: bool
    clock: Clock = field(default_factory=Clock)
    time_us: float = 0
    capture: object = None
    # The allocations that kernels have written since the last launch or copy that waited for all before it.
    being_written: set = field(default_factory=set)


@dataclass(eq=False)
class Event:
    timed: bool
    clock: Clock = field(default_factory=Clock)
    time_us: float | None = None


class Allocation:
    """Its address is never used again, so that a stale pointer is always noticed."""

    def __init__(self, size_bytes, pooled):
        self._storage = np.full(size_bytes + 2 * ALIGNMENT_BYTES, 0xFF, np.uint8)  # NaN in every float type
        self.address = self._storage.ctypes.data + -self._storage.ctypes.data % ALIGNMENT_BYTES
        self.size_bytes, self.pooled, self.freed = size_bytes, pooled, False
        self.written, self.read = Clock(), Clock()

    def holds(self, address, size_bytes=0):
        return self.address <= address <= self.address + self.size_bytes - size_bytes

    def conflict(self, stream, writes):
        """Records an access by the stream's latest operation, and says what is wrong with it, if anything."""
        if self.freed:
            return "memory that has been freed"
        if not stream.clock.has_passed(self.written):
            return "memory that another stream writes or allocates, with no event between them"
        if writes and not stream.clock.has_passed(self.read):
            return "memory that another stream still reads, with no event between them"
        (self.written if writes else self.read)[stream.handle] = stream.clock[stream.handle]
        return None
