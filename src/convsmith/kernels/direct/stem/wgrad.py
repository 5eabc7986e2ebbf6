"""The stem family's wgrad."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from convsmith.kernels.codegen.source import Constants
from convsmith.kernels.core import warp_mma
from convsmith.kernels.direct import output_tile
from convsmith.kernels.direct.mainloop import PatchFamily, Walk, laying_sums
from convsmith.kernels.direct.smem_tile import PixelTable, unbanked
from convsmith.kernels.direct.stem import layout
from convsmith.kernels.direct.stem.layout import FILTER_TILES, STRIP, Terms
from convsmith.kernels.family import Pins
from convsmith.program.sizes import ceil_div
from convsmith.spec.conv import WgradProblem
from convsmith.spec.target import Target


class StemWgradConfig(NamedTuple):
    tile_h: int
    tile_w: int
    tile_g: int
    tile_n: int
    warp_steps: int  # of 16 terms
    parts: int  # sets of warps that divide a tile's strips
    schedule: str  # "loop" or "ahead"
    prefetch: bool  # ask L2 for the operands while the grid ahead still runs


_MAX_SUMS = 144


def _slab_filters(problem: WgradProblem, config: StemWgradConfig) -> int:
    return config.tile_g * min(config.tile_n, problem.k)


def _is_ragged(problem: WgradProblem) -> bool:
    width = output_tile.lattices(problem)[1]
    return width.axis.outputs % (STRIP * width.spacing) != 0


@lru_cache(maxsize=4096)
def _walk(problem: WgradProblem, target: Target, config: StemWgradConfig) -> Walk:
    terms, tiles_n, step = Terms.of(problem, config.tile_g), config.tile_n // 8, output_tile.lattices(problem)[1].step
    members = config.tile_g * ceil_div(terms.steps, config.warp_steps)
    patch = layout.patch(problem, config.tile_h, config.tile_w, config.tile_g)
    pixel_bytes = unbanked(2 * config.tile_g * config.tile_n)
    runs, pitches = (config.tile_g, problem.k, config.tile_n), (pixel_bytes, config.tile_w * pixel_bytes)
    gradients = PixelTable.of(problem.gradient, config.tile_h, config.tile_w, runs, pitches)

    window_bytes, by_pairs = step * patch.pixel_bytes, terms.pitch_c % 8 != 0
    places = (lane % 4 * 2 * window_bytes + lane // 4 * 4 for lane in range(32))
    read = (
        output_tile.wavefronts(places, 4)
        if by_pairs
        else output_tile.wavefronts(range(0, 8 * window_bytes, window_bytes), 16)
    )
    turns = members * config.parts * ceil_div(config.tile_h * config.tile_w // STRIP, config.parts)
    threads, slab_sums = 32 * members * config.parts, _slab_filters(problem, config) * problem.terms
    return Walk(
        threads,
        registers=config.warp_steps * (4 * tiles_n + 1) + 2 * tiles_n + 56,
        slabs=ceil_div(problem.groups, config.tile_g) * ceil_div(problem.k, config.tile_n),
        tables=(patch, gradients),
        weights=laying_sums(slab_sums, config.parts, 4),
        multiply_clocks=turns * config.warp_steps * STRIP * config.tile_n * 16 / target.rates.tensor_macs,
        others=turns * (8 + tiles_n / 2 + config.warp_steps * ((9 if by_pairs else 2) + 4 * _is_ragged(problem))),
        wavefronts=turns * 4 * (config.warp_steps * read + ceil_div(tiles_n, 2)),
        sums_bytes=4 * config.parts * slab_sums,
    )


class StemWgrad(PatchFamily[WgradProblem, StemWgradConfig]):
    name = "stem"
    config_type = StemWgradConfig

    def rejects(self, problem: WgradProblem, target: Target) -> str | None:
        if problem.input.dtype.size_bytes != 2:
            return "its wgrad transposes with ldmatrix, which takes float16 and bfloat16"
        return layout.obstacle(problem, target) or super().rejects(problem, target)

    def proposals(self, problem: WgradProblem, target: Target, pins: Pins) -> Iterator[StemWgradConfig]:
        height, width = output_tile.lattices(problem)
        prefetch, rows = output_tile.usually_prefetches(problem, target), []
        tiles = list(product(height.sides(1, (2, 4, 7, 8, 14, 16)), width.sides(STRIP, (1, 2, 4, 7))))
        for tile_g, tile_n in product(layout.group_tiles(problem), layout.filter_tiles(problem)[-2:]):
            steps = Terms.of(problem, tile_g).steps
            lengths = {ceil_div(steps, bands) for bands in range(1, 12 // tile_g + 1)}
            fitting = sorted(length for length in lengths if length * tile_n // 2 <= _MAX_SUMS)[-3:]
            for warp_steps, (tile_h, tile_w) in product(fitting if tile_g == 1 or tile_n >= problem.k else (), tiles):
                members, count = tile_g * ceil_div(steps, warp_steps), tile_h * tile_w // STRIP
                for parts in sorted({min(max(warps // members, 1), count) for warps in (4, 10)}):
                    if count <= 32 * parts and (count >= 2 * parts or (tile_h, tile_w) == tiles[-1]):
                        config = StemWgradConfig(tile_h, tile_w, tile_g, tile_n, warp_steps, parts, "loop", prefetch)
                        rows += self.scheduled(problem, target, config)
        return map(StemWgradConfig._make, pins.applied(StemWgradConfig._fields, rows))

    def flaw(self, problem: WgradProblem, target: Target, config: StemWgradConfig) -> str | None:
        if config.tile_n not in FILTER_TILES or config.tile_w % STRIP:
            return f"tile_n must be one of {', '.join(map(str, FILTER_TILES))}, and tile_w a multiple of {STRIP}"
        if config.tile_g > 1 and config.tile_n < problem.k:
            return "a tile of several groups must hold all their filters"
        return super().flaw(problem, target, config)

    def walk(self, problem: WgradProblem, target: Target, config: StemWgradConfig) -> Walk:
        return _walk(problem, target, config._replace(schedule="loop"))

    def specialisation(
        self, problem: WgradProblem, target: Target, config: StemWgradConfig
    ) -> tuple[WgradProblem, Constants]:
        return problem, {
            "TILE_N": config.tile_n,
            "SLAB_FILTERS": _slab_filters(problem, config),
            "WARP_STEPS": config.warp_steps,
            "PARTS": config.parts,
            "RAGGED": _is_ragged(problem),
            **warp_mma.constants(problem, target),
            "PITCH_C": Terms.of(problem, config.tile_g).pitch_c,
        }
