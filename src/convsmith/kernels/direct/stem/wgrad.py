"""The host side of wgrad.cuh: the configs of the stem family's wgrad, and their costs."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from convsmith.kernels.codegen.source import Constants
from convsmith.kernels.core import warp_mma
from convsmith.kernels.direct import output_tile
from convsmith.kernels.direct.mainloop import DirectFamily, Traits, reducing_parts
from convsmith.kernels.direct.smem_tile import PixelSmemTile, unbanked
from convsmith.kernels.direct.stem import layout
from convsmith.kernels.direct.stem.layout import FILTER_TILES, STRIP, WindowLayout
from convsmith.kernels.family import Pins
from convsmith.spec.conv import WgradProblem
from convsmith.spec.sizes import ceil_div
from convsmith.spec.target import Target


class StemWgradConfig(NamedTuple):
    tile_h: int
    tile_w: int
    tile_g: int
    tile_n: int
    warp_steps: int  # WARP_MMAS_M: each is 16 positions of a window
    parts: int  # sets of warps that divide a tile's strips
    schedule: str  # "loop" or "ahead"
    prefetch: bool  # whether the operands are prefetched into L2 before the PDL wait
    tile_d: int = 1


_MAX_ACCUMULATORS = 144


def _tile_filters(problem: WgradProblem, config: StemWgradConfig) -> int:
    return config.tile_g * min(config.tile_n, problem.k)


def _is_ragged(problem: WgradProblem) -> bool:
    width = output_tile.lattices(problem)[1]
    return width.axis.outputs % (STRIP * width.spacing) != 0


@lru_cache(maxsize=4096)
def _traits(problem: WgradProblem, target: Target, config: StemWgradConfig) -> Traits:
    window, tiles_n, step = (
        WindowLayout.of(problem, config.tile_g),
        config.tile_n // 8,
        output_tile.lattices(problem)[1].step,
    )
    members = config.tile_g * problem.depth.taps * ceil_div(window.k_blocks, config.warp_steps)
    patch = layout.patch(problem, config.tile_h, config.tile_w, config.tile_g)
    pixel_bytes = unbanked(2 * config.tile_g * config.tile_n)
    runs, pitches = (config.tile_g, problem.k, config.tile_n), (pixel_bytes, config.tile_w * pixel_bytes)
    gradients = PixelSmemTile.of(problem.gradient, config.tile_h, config.tile_w, runs, pitches)

    window_bytes, by_pairs = step * patch.pixel_bytes, window.pitch_c % 8 != 0
    places = (lane % 4 * 2 * window_bytes + lane // 4 * 4 for lane in range(32))
    read = (
        output_tile.wavefronts(places, 4)
        if by_pairs
        else output_tile.wavefronts(range(0, 8 * window_bytes, window_bytes), 16)
    )
    rounds = members * config.parts * ceil_div(config.tile_h * config.tile_w // STRIP, config.parts)
    threads, tile_accumulators = 32 * members * config.parts, _tile_filters(problem, config) * problem.gemm_k
    return Traits(
        threads,
        registers=config.warp_steps * (4 * tiles_n + 1) + 2 * tiles_n + 56,
        channel_tiles=ceil_div(problem.groups, config.tile_g) * ceil_div(problem.k, config.tile_n),
        smem_tiles=(patch, gradients),
        weights=reducing_parts(tile_accumulators, config.parts, 4),
        multiply_clocks=rounds * config.warp_steps * STRIP * config.tile_n * 16 / target.rates.tensor_macs,
        others=rounds
        * (8 + tiles_n / 2 + config.warp_steps * ((9 if by_pairs else 2) + (4 if _is_ragged(problem) else 0))),
        wavefronts=rounds * 4 * (config.warp_steps * read + ceil_div(tiles_n, 2)),
        accumulators_bytes=4 * config.parts * tile_accumulators,
    )


class StemWgrad(DirectFamily[WgradProblem, StemWgradConfig]):
    name = "stem"
    config_type = StemWgradConfig

    def why_unsupported(self, problem: WgradProblem, target: Target) -> str | None:
        if problem.input.dtype.size_bytes != 2:
            return "its wgrad transposes with ldmatrix, which takes float16 and bfloat16"
        return layout.why_unsupported(problem, target) or super().why_unsupported(problem, target)

    def proposals(self, problem: WgradProblem, target: Target, pins: Pins) -> Iterator[StemWgradConfig]:
        height, width = output_tile.lattices(problem)
        prefetch, rows = output_tile.usually_prefetches(problem, target), []
        tiles = list(product(height.sides(1, (2, 4, 7, 8, 14, 16)), width.sides(STRIP, (1, 2, 4, 7))))
        for tile_g, tile_n in product(layout.group_tiles(problem), layout.filter_tiles(problem)[-2:]):
            k_blocks = WindowLayout.of(problem, tile_g).k_blocks
            lengths = {
                ceil_div(k_blocks, warps_m) for warps_m in range(1, max(12 // (tile_g * problem.depth.taps), 1) + 1)
            }
            fitting = sorted(length for length in lengths if length * tile_n // 2 <= _MAX_ACCUMULATORS)[-3:]
            for warp_steps, (tile_h, tile_w) in product(fitting if tile_g == 1 or tile_n >= problem.k else (), tiles):
                members, count = tile_g * problem.depth.taps * ceil_div(k_blocks, warp_steps), tile_h * tile_w // STRIP
                for parts in sorted({min(max(warps // members, 1), count) for warps in (4, 10)}):
                    if count <= 32 * parts and (count >= 2 * parts or (tile_h, tile_w) == tiles[-1]):
                        config = StemWgradConfig(tile_h, tile_w, tile_g, tile_n, warp_steps, parts, "loop", prefetch)
                        rows += self.scheduled(problem, target, config)
        return map(StemWgradConfig._make, pins.applied(StemWgradConfig._fields, rows))

    def why_config_unsupported(self, problem: WgradProblem, target: Target, config: StemWgradConfig) -> str | None:
        if config.tile_n not in FILTER_TILES or config.tile_w % STRIP:
            return f"tile_n must be one of {', '.join(map(str, FILTER_TILES))}, and tile_w a multiple of {STRIP}"
        if config.tile_g > 1 and config.tile_n < problem.k:
            return "a tile of several groups must hold all their filters"
        return super().why_config_unsupported(problem, target, config)

    def plane_traits(self, problem: WgradProblem, target: Target, config: StemWgradConfig) -> Traits:
        return _traits(problem, target, config._replace(schedule="loop"))

    def specialisation(
        self, problem: WgradProblem, target: Target, config: StemWgradConfig
    ) -> tuple[WgradProblem, Constants]:
        return problem, {
            "TILE_N": config.tile_n,
            "TILE_FILTERS": _tile_filters(problem, config),
            "WARP_MMAS_M": config.warp_steps,
            "PARTS": config.parts,
            "RAGGED": _is_ragged(problem),
            **warp_mma.constants(problem, target),
            **WindowLayout.of(problem, config.tile_g).constants,
        }
