"""The host side of layout.cuh: the channel tiles and shared-memory layouts of the depthwise family."""

import math
from collections.abc import Iterator
from functools import lru_cache

from convsmith.kernels.direct import output_tile
from convsmith.kernels.direct.smem_tile import PixelSmemTile
from convsmith.spec.conv import ConvProblem
from convsmith.spec.sizes import ceil_div, round_up
from convsmith.spec.tensor import TensorSpec

_MAX_WIDTH = 8  # of a group, in channels and in filters
_PIXEL_BYTES = (16, 32, 64, 96, 128, 256)


def why_unsupported(problem: ConvProblem) -> str | None:
    if max(problem.c, problem.k) > _MAX_WIDTH:
        return f"a group has {problem.c} channels and {problem.k} filters, and a thread holds {_MAX_WIDTH} of each"
    return None


def divisors(number: int, most: int) -> list[int]:
    return [each for each in range(1, most + 1) if number % each == 0]


def channel_tiles(problem: ConvProblem) -> Iterator[tuple[int, int]]:
    """The pairs of `tile_g` and `thread_g` that are worth considering."""
    group_bytes, widest = problem.c * problem.input.dtype.size_bytes, max(problem.c, problem.k)
    owned = [count for count in (1, 2, 4) if count * widest <= 4 and count <= problem.groups]
    for thread_g in [count for count in owned if count * group_bytes >= 4] or owned[-1:] or [1]:
        wholes = {round_up(min(ceil_div(size, group_bytes), problem.groups), thread_g) for size in _PIXEL_BYTES}
        wholes |= {
            count
            for count in divisors(problem.groups, 512 // group_bytes)
            if count * group_bytes % 32 == 0 and count % thread_g == 0
        }
        thrifty = [count for count in sorted(wholes) if round_up(problem.groups, count) <= 1.15 * problem.groups]
        yield from ((tile_g, thread_g) for tile_g in thrifty or [min(wholes)])


@lru_cache(maxsize=4096)
def _banked(least: int, lanes: int, down: int, own_bytes: int, rows_apart: int, bytes_apart: int) -> tuple[int, int]:
    """The row pitch in bytes at which a warp's read takes the fewest wavefronts, and that number of wavefronts."""

    def wavefronts(pitch: int) -> int:
        places = [(lane % lanes, lane // lanes % down, lane // lanes // down) for lane in range(32)]
        addresses = (own * own_bytes + row * rows_apart * pitch + column * bytes_apart for own, row, column in places)
        return output_tile.wavefronts(addresses, math.gcd(own_bytes, 16))

    pitch = min(range(least, least + (128 if lanes * own_bytes % 128 else 16), 16), key=wavefronts)
    return pitch, wavefronts(pitch)


def smem_tile(
    source: TensorSpec, sides: tuple[int, int], lanes: int, own: int, down: int, apart: tuple[int, int]
) -> tuple[PixelSmemTile, int]:
    """A layout for a tile of `source`, and the wavefronts that one read of it takes.

    `lanes` threads each read `own` channels of a pixel. The next `down` such sets lie some rows `apart`, and the rest
    some columns.
    """
    own_bytes = own * source.dtype.size_bytes
    pixel_bytes, (rows, columns) = lanes * own_bytes, sides
    least = round_up(columns * pixel_bytes, 16)
    row_bytes, wavefronts = _banked(least, min(lanes, 32), down, own_bytes, apart[0], apart[1] * pixel_bytes)
    return PixelSmemTile.of(source, rows, columns, (1, lanes * own, lanes * own), (pixel_bytes, row_bytes)), wavefronts
