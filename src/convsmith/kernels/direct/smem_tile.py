"""The host side of smem_tile.cuh: the layouts of pixels in shared memory."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from convsmith.kernels.direct.cost import Transfer
from convsmith.spec.sizes import round_up
from convsmith.spec.target import Feature, Target
from convsmith.spec.tensor import TensorSpec


def unbanked(pixel_bytes: int) -> int:
    """A pixel stride that is no multiple of 32 bytes, so that ldmatrix finds 8 pixels in different banks."""
    return pixel_bytes if pixel_bytes % 32 else pixel_bytes + 16


class PixelSmemTile(NamedTuple):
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
    planes: int = 1

    @classmethod
    def of(
        cls, source: TensorSpec, rows: int, columns: int, runs: Sequence[int], pitches: Sequence[int]
    ) -> "PixelSmemTile":
        """`runs` holds RUNS, RUN_C and RUN_PITCH, and `pitches` holds PIXEL_BYTES and ROW_BYTES."""
        (count, length, pitch), (pixel_bytes, row_bytes), channels = runs, pitches, source.shape[1]
        vector = source.vector_width(1, math.gcd(length, pitch, channels))
        return cls(rows, columns, count, length, pitch, pixel_bytes, row_bytes, channels, vector, source.is_planar)

    @property
    def size_bytes(self) -> int:
        return round_up(self.planes * self.rows * self.row_bytes, 128)

    @property
    def cuda_type(self) -> str:
        return f"PixelSmemTile<{', '.join(str(int(each)) for each in self)}>"

    def run_bytes(self, size: int) -> int:
        """The length of a contiguous read from the source."""
        read = 1 if self.by_pixel else self.runs * min(self.run_c, self.run_pitch)
        return size * read * (self.columns if self.by_pixel or read >= self.channels else 1)

    def transfer(self, threads: int, size: int, target: Target) -> Transfer:
        cells = self.planes * self.columns * self.runs * self.run_pitch // self.vector
        return Transfer.of(
            threads, self.rows, cells, self.vector * size, self.run_bytes(size), target.has(Feature.CP_ASYNC)
        )

    @property
    def conflicts(self) -> int:
        """From NCHW, a warp stores one channel of adjacent pixels, and those may share a bank."""
        return min(math.gcd(self.pixel_bytes // 4, 32), self.columns) - 1 if self.by_pixel else 0


class RowSmemTile(NamedTuple):
    rows: int
    vectors: int
    pixel_bytes: int
    row_bytes: int
    vector: int
    lead: int
    planes: int = 1

    @property
    def size_bytes(self) -> int:
        return round_up(self.planes * self.rows * self.row_bytes, 128)

    @property
    def cuda_type(self) -> str:
        return f"{type(self).__name__}<{', '.join(map(str, self))}>"

    def run_bytes(self, size: int) -> int:
        return self.vectors * self.vector * size

    def transfer(self, threads: int, size: int, target: Target) -> Transfer:
        able = target.has(Feature.CP_ASYNC)
        return Transfer.of(
            threads, self.rows, self.planes * self.vectors, self.vector * size, self.run_bytes(size), able
        )

    @property
    def conflicts(self) -> int:
        return 0


class WidenedSmemTile(RowSmemTile):
    """Its vectors are those in shared memory. Each is loaded as three words, through registers."""

    def run_bytes(self, size: int) -> int:
        return self.vectors * 12

    def transfer(self, threads: int, size: int, target: Target) -> Transfer:
        return Transfer.of(threads, self.rows, 3 * self.planes * self.vectors, 4, self.run_bytes(size), able=False)


SmemTile = PixelSmemTile | RowSmemTile
