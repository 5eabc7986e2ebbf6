"""The host side of layout.cuh: how the stem family lays out a patch and the reduction over a window."""

from typing import NamedTuple

from convsmith.kernels.core import warp_mma
from convsmith.kernels.direct import output_tile
from convsmith.kernels.direct.smem_tile import PixelSmemTile, RowSmemTile, SmemTile, unbanked
from convsmith.spec.conv import ConvProblem
from convsmith.spec.sizes import ceil_div, round_up
from convsmith.spec.target import Target

STRIP = 16
FILTER_TILES = (8, 16, 32, 64)
_MAX_K_BLOCKS = 72  # they are all unrolled


class WindowLayout(NamedTuple):
    """As in layout.cuh."""

    pitch_c: int
    k_blocks: int  # in one plane of the filter
    rows_per_pass: int
    planes: int  # of the filter, in all phases
    by_ldmatrix: bool

    @classmethod
    def of(cls, problem: ConvProblem, tile_g: int) -> "WindowLayout":
        c, step, (height, width) = problem.c, output_tile.lattices(problem)[1].step, problem.sub_convs[-2:]
        window = warp_mma.k_block(problem)
        word, vector = max(window // 8, 1), window // 2
        # A word must be aligned in every window, which may need more channels than there are.
        pitch_c = c if tile_g == 1 and step * c % word == 0 else round_up(c, word)
        pitch_c = round_up(c, vector) if c > max(4, vector // 2) else pitch_c
        row_k = round_up(width.taps * pitch_c, word)
        rows_per_pass = 1 if row_k % window else height.taps
        planes = problem.phases * problem.depth.sub_conv.taps
        return cls(pitch_c, ceil_div(height.taps * row_k, window), rows_per_pass, planes, pitch_c % vector == 0)

    @property
    def filter_bytes(self) -> int:
        """An odd number of 16 bytes, so that ldmatrix finds 8 filters in different banks."""
        return 32 * self.k_blocks * self.planes + 16


def why_unsupported(problem: ConvProblem, target: Target) -> str | None:
    if reason := warp_mma.why_unsupported(problem, target):
        return reason
    most = _MAX_K_BLOCKS // warp_mma.passes(problem, target)
    limit = f"it keeps whole filters in a block, and takes up to {most * warp_mma.k_block(problem)} weights to a plane"
    return limit if WindowLayout.of(problem, 1).k_blocks > most else None


def _row_patch(problem: ConvProblem, tile_h: int, tile_w: int) -> RowSmemTile | None:
    """For rows that are whole words, of pixels that are not. Otherwise each element would take a load and a store."""
    (height, width), x, c = output_tile.lattices(problem), problem.input, problem.c
    size, rows = x.dtype.size_bytes, x.widened(x.shape[-1]) if x.has_dense_rows else x
    vector, word = rows.vector_width(1, rows.shape[1]), 4 // size
    lead, used = -width.axis.before * c % vector, width.axis.taps * c
    if (
        c % word == 0
        or vector < word
        or problem.groups > 1
        or width.dilation > 1
        or problem.folds_border
        or lead % word > -used % word  # a filter row would need more padding
    ):
        return None
    vectors = ceil_div(lead + width.patch(tile_w) * c, vector)
    return RowSmemTile(height.patch(tile_h), vectors, size * c, round_up(vectors * vector * size, 16), vector, lead)


def patch(problem: ConvProblem, tile_h: int, tile_w: int, tile_g: int) -> SmemTile:
    (height, width), pitch_c = output_tile.lattices(problem), WindowLayout.of(problem, tile_g).pitch_c
    if tile_g == 1 and pitch_c == problem.c and (smem_tile := _row_patch(problem, tile_h, tile_w)):
        return smem_tile
    size = problem.input.dtype.size_bytes
    columns = width.patch(tile_w) + ceil_div(
        -problem.width.taps * pitch_c % (4 // size), pitch_c
    )  # a window's last word may reach into further pixels
    runs = (tile_g, problem.c, pitch_c) if pitch_c > problem.c else (1, tile_g * problem.c, tile_g * problem.c)
    pixel_bytes = unbanked(size * tile_g * pitch_c)
    return PixelSmemTile.of(
        problem.input, height.patch(tile_h), columns, runs, (pixel_bytes, round_up(columns * pixel_bytes, 16))
    )


def filter_tiles(problem: ConvProblem) -> list[int]:
    covering = next((size for size in FILTER_TILES if size >= problem.k), FILTER_TILES[-1])
    return [size for size in FILTER_TILES if covering // 4 <= size <= covering]


def group_tiles(problem: ConvProblem) -> list[int]:
    return [count for count in (1, 2, 4, 8) if count == 1 or count * problem.c <= min(128, problem.input.shape[1])]
