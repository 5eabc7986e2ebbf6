"""How tensor cores read strips of 16 windows out of a patch: what the stem family shares among its directions."""

from typing import NamedTuple

from convsmith.kernels.core import warp_mma
from convsmith.kernels.direct import output_tile
from convsmith.kernels.direct.smem_tile import PixelTable, RowTable, Table, unbanked
from convsmith.program.sizes import ceil_div, round_up
from convsmith.spec.conv import ConvProblem
from convsmith.spec.target import Target

STRIP = 16
FILTER_TILES = (8, 16, 32, 64)
_MAX_STEPS = 72  # the code holds every one


class Terms(NamedTuple):
    """As the Terms of patch_terms.cuh."""

    pitch_c: int
    steps: int
    layers: int
    phases: int
    by_ldmatrix: bool

    @classmethod
    def of(cls, problem: ConvProblem, tile_g: int) -> "Terms":
        c, step, (height, width) = problem.c, output_tile.lattices(problem)[1].step, problem.sweeps
        terms = warp_mma.slice_terms(problem)
        word, vector = max(terms // 8, 1), terms // 2
        # A word must be aligned in every window, which may need more channels than there are.
        pitch_c = c if tile_g == 1 and step * c % word == 0 else round_up(c, word)
        pitch_c = round_up(c, vector) if c > max(4, vector // 2) else pitch_c
        stretch = round_up(width.taps * pitch_c, word)
        layers = 1 if stretch % terms else height.taps
        return cls(pitch_c, ceil_div(height.taps * stretch, terms), layers, problem.phases, pitch_c % vector == 0)

    @property
    def filter_bytes(self) -> int:
        """An odd number of 16 bytes, so that ldmatrix finds 8 filters in different banks."""
        return 32 * self.steps * self.phases + 16


def obstacle(problem: ConvProblem, target: Target) -> str | None:
    if obstacle := warp_mma.obstacle(problem, target):
        return obstacle
    most = _MAX_STEPS // warp_mma.passes(problem, target)
    limit = f"it keeps whole filters in a block, and takes up to {most * warp_mma.slice_terms(problem)} terms in each"
    return limit if Terms.of(problem, 1).steps > most else None


def _row_patch(problem: ConvProblem, tile_h: int, tile_w: int) -> RowTable | None:
    """For pixels that are not whole words, in rows that are: else each element would take a load and a store."""
    (height, width), x, c = output_tile.lattices(problem), problem.input, problem.c
    size, rows = x.dtype.size_bytes, x.widened(x.shape[3]) if x.has_gapless_rows else x
    vector, word = rows.vector_width(1, rows.shape[1]), 4 // size
    lead, used = -width.axis.before * c % vector, width.axis.taps * c
    if (
        c % word == 0
        or vector < word
        or problem.groups > 1
        or width.dilation > 1
        or (problem.padded and problem.padding_mode != "zeros")
        or lead % word > -used % word  # a stretch would grow
    ):
        return None
    vectors = ceil_div(lead + width.patch(tile_w) * c, vector)
    return RowTable(height.patch(tile_h), vectors, size * c, round_up(vectors * vector * size, 16), vector, lead)


def patch(problem: ConvProblem, tile_h: int, tile_w: int, tile_g: int) -> Table:
    (height, width), pitch_c = output_tile.lattices(problem), Terms.of(problem, tile_g).pitch_c
    if tile_g == 1 and pitch_c == problem.c and (table := _row_patch(problem, tile_h, tile_w)):
        return table
    size = problem.input.dtype.size_bytes
    columns = width.patch(tile_w) + ceil_div(
        -problem.width.taps * pitch_c % (4 // size), pitch_c
    )  # a word's masked end
    runs = (tile_g, problem.c, pitch_c) if pitch_c > problem.c else (1, tile_g * problem.c, tile_g * problem.c)
    pixel_bytes = unbanked(size * tile_g * pitch_c)
    return PixelTable.of(
        problem.input, height.patch(tile_h), columns, runs, (pixel_bytes, round_up(columns * pixel_bytes, 16))
    )


def filter_tiles(problem: ConvProblem) -> list[int]:
    covering = next((size for size in FILTER_TILES if size >= problem.k), FILTER_TILES[-1])
    return [size for size in FILTER_TILES if covering // 4 <= size <= covering]


def group_tiles(problem: ConvProblem) -> list[int]:
    return [count for count in (1, 2, 4, 8) if count == 1 or count * problem.c <= min(128, problem.input.shape[1])]
