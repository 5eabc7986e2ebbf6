"""The host side of layout.cuh: how the stem family lays out a patch and the reduction over a window."""

from typing import NamedTuple

from convsmith.kernels.core import warp_mma
from convsmith.kernels.direct import output_tile
from convsmith.kernels.direct.smem_tile import PixelSmemTile, RowSmemTile, SmemTile, WidenedSmemTile, unbanked
from convsmith.spec.conv import ConvProblem
from convsmith.spec.sizes import ceil_div, round_up
from convsmith.spec.target import Target

STRIP = 16
FILTER_TILES = (8, 16, 32, 64)
_MAX_K_BLOCKS = 72  # they are all unrolled


class WindowLayout(NamedTuple):
    """As in layout.cuh."""

    pitch_c: int
    row_k: int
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
        # If a filter row is whole k-blocks, rows of outputs share their fragments. Integers need no mask for that.
        is_free = height.taps * round_up(row_k, window) == round_up(height.taps * row_k, window)
        if is_free and height.taps > 1 and pitch_c % word == 0 and problem.input.dtype.is_integer:
            row_k = round_up(row_k, window)
        rows_per_pass = 1 if row_k % window else height.taps
        planes = problem.phases * problem.depth.sub_conv.taps
        return cls(pitch_c, row_k, ceil_div(height.taps * row_k, window), rows_per_pass, planes, pitch_c % vector == 0)

    @property
    def constants(self) -> dict[str, int]:
        return {"PITCH_C": self.pitch_c, "ROW_K": self.row_k}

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


def _widened_patch(problem: ConvProblem, rows: int, columns: int) -> WidenedSmemTile | None:
    """This serves a picture with three bytes to a pixel, if its rows are whole words."""
    x, width = problem.input, output_tile.lattices(problem)[1]
    if x.dtype.size_bytes > 1 or not x.shape[1] == problem.c == 3 or not x.has_dense_rows or problem.folds_border:
        return None
    if width.dilation > 1 or x.widened(x.shape[-1]).vector_width(1, 3 * x.shape[-1]) < 4:
        return None
    lead = -width.axis.before % 4
    cells = ceil_div(lead + columns, 4)
    return WidenedSmemTile(rows, cells, 4, 16 * cells, 16, 4 * lead)


def patch(problem: ConvProblem, tile_h: int, tile_w: int, tile_g: int) -> SmemTile:
    (height, width), window = output_tile.lattices(problem), WindowLayout.of(problem, tile_g)
    size, pitch_c = problem.input.dtype.size_bytes, window.pitch_c
    if tile_g == 1 and pitch_c == problem.c and (smem_tile := _row_patch(problem, tile_h, tile_w)):
        return smem_tile
    # The padding of a filter row may reach into further pixels.
    columns = width.patch(tile_w) + ceil_div(window.row_k, pitch_c) - problem.width.sub_conv.taps
    if pitch_c == 4 and (smem_tile := _widened_patch(problem, height.patch(tile_h), columns)):
        return smem_tile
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
