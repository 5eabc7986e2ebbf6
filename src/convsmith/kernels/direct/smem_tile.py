"""How pixels lie in shared memory: the host side of tables.cuh."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from convsmith.kernels.direct.cost import Transfer
from convsmith.program.sizes import round_up
from convsmith.spec.target import Feature, Target
from convsmith.spec.tensor import TensorSpec


def unbanked(pixel_bytes: int) -> int:
    """No multiple of 32 bytes, so that ldmatrix finds 8 pixels in different banks."""
    return pixel_bytes + 16 * (pixel_bytes % 32 == 0)


class PixelTable(NamedTuple):
    rows: int
    columns: int
    runs: int
    run_c: int
    run_pitch: int
    pixel_bytes: int
    row_bytes: int
    channels: int
    vector: int
    by_pixel: bool

    @classmethod
    def of(
        cls, source: TensorSpec, rows: int, columns: int, runs: Sequence[int], pitches: Sequence[int]
    ) -> "PixelTable":
        """`runs` are their count, length and pitch; `pitches` the bytes of a pixel and of a row."""
        (count, length, pitch), (pixel_bytes, row_bytes), channels = runs, pitches, source.shape[1]
        vector = source.vector_width(1, math.gcd(length, pitch, channels))
        return cls(rows, columns, count, length, pitch, pixel_bytes, row_bytes, channels, vector, source.is_planar)

    @property
    def size_bytes(self) -> int:
        return round_up(self.rows * self.row_bytes, 128)

    @property
    def cuda_type(self) -> str:
        return f"PixelTable<{', '.join(str(int(each)) for each in self)}>"

    def run_bytes(self, size: int) -> int:
        """What is contiguous in the source."""
        read = 1 if self.by_pixel else self.runs * min(self.run_c, self.run_pitch)
        return size * read * (self.columns if self.by_pixel or read >= self.channels else 1)

    def transfer(self, threads: int, size: int, target: Target) -> Transfer:
        cells = self.columns * self.runs * self.run_pitch // self.vector
        return Transfer.of(
            threads, self.rows, cells, self.vector * size, self.run_bytes(size), target.has(Feature.CP_ASYNC)
        )

    @property
    def conflicts(self) -> int:
        """From planes, a warp's stores go to one channel of neighbouring pixels, which may share a bank."""
        return (min(math.gcd(self.pixel_bytes // 4, 32), self.columns) - 1) * self.by_pixel


class RowTable(NamedTuple):
    rows: int
    vectors: int
    pixel_bytes: int
    row_bytes: int
    vector: int
    lead: int

    @property
    def size_bytes(self) -> int:
        return round_up(self.rows * self.row_bytes, 128)

    @property
    def cuda_type(self) -> str:
        return f"RowTable<{', '.join(map(str, self))}>"

    def run_bytes(self, size: int) -> int:
        return self.vectors * self.vector * size

    def transfer(self, threads: int, size: int, target: Target) -> Transfer:
        able = target.has(Feature.CP_ASYNC)
        return Transfer.of(threads, self.rows, self.vectors, self.vector * size, self.run_bytes(size), able)

    @property
    def conflicts(self) -> int:
        return 0


Table = PixelTable | RowTable
