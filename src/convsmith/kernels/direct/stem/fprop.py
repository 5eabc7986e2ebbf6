"""The host side of fprop.cuh: the stem family's configs and their costs."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from convsmith.kernels.codegen.source import Constants
from convsmith.kernels.core import warp_mma
from convsmith.kernels.direct import output_tile
from convsmith.kernels.direct.cost import SECTOR_BYTES, Transfer
from convsmith.kernels.direct.mainloop import DirectFamily, Traits
from convsmith.kernels.direct.stem import layout
from convsmith.kernels.direct.stem.layout import FILTER_TILES, STRIP, WindowLayout
from convsmith.kernels.epilogue import epilogue
from convsmith.kernels.family import Pins
from convsmith.spec.conv import FpropProblem
from convsmith.spec.sizes import ceil_div, round_up
from convsmith.spec.target import Feature, Target

_MAX_JOINT_PHASES, _MAX_JOINT_ACCUMULATORS = 4, 112


class StemConfig(NamedTuple):
    tile_h: int
    tile_w: int
    tile_g: int
    tile_n: int
    warp_h: int
    warps: int
    schedule: str  # one of mainloop.SCHEDULES
    prefetch: bool  # whether the input is prefetched into L2 before the PDL wait
    tile_d: int = 1


@lru_cache(maxsize=256)
def _read_wavefronts(window_bytes: int, by_ldmatrix: bool) -> int:
    if by_ldmatrix:
        return 4 * output_tile.wavefronts((row * window_bytes for row in range(8)), 16)
    return 4 * output_tile.wavefronts((lane // 4 * window_bytes + lane % 4 * 4 for lane in range(32)), 4)


def _phases_per_mma(problem: FpropProblem, config: StemConfig) -> int:
    """When a warp computes all phases at once, up to four filters leave half of an mma's columns to a second one."""
    has_room = problem.k <= 4 and config.tile_n == 8 and problem.precision == "full"
    return 2 if has_room and problem.width.phases == 2 else 1


def _joins_phases(problem: FpropProblem, config: StemConfig) -> bool:
    """It pays where few filters share a fragment of the patch, and that is where the accumulators fit."""
    is_plain = not problem.has_depth and problem.input.dtype.size_bytes == 2 and problem.taps > 1
    accumulators = problem.phases * config.warp_h * config.tile_n // 2
    return is_plain and 1 < problem.phases <= _MAX_JOINT_PHASES and accumulators <= _MAX_JOINT_ACCUMULATORS


@lru_cache(maxsize=4096)
def _traits(problem: FpropProblem, target: Target, config: StemConfig) -> Traits:
    (height, width), window = output_tile.lattices(problem), WindowLayout.of(problem, config.tile_g)
    threads, by_ldmatrix, size = 32 * config.warps, window.by_ldmatrix, problem.input.dtype.size_bytes
    passes, preparation = warp_mma.passes(problem, target), 4 * warp_mma.preparation(problem, target)
    patch = layout.patch(problem, config.tile_h, config.tile_w, config.tile_g)

    count, tiles_n = config.tile_g * config.tile_h // config.warp_h * config.tile_w // STRIP, config.tile_n // 8
    lines = min((config.warp_h - 1) * height.step + window.rows_per_pass, config.warp_h * window.rows_per_pass)
    reads: float = lines * window.k_blocks // window.rows_per_pass
    filter_reads = window.k_blocks * max(tiles_n / 2, 1)
    pixels = min(epilogue.pixel_vector(problem.output), 2) if width.spacing == 1 and not problem.phased else 1
    filters = min(problem.output.vector_width(1, problem.k), 2 * tiles_n)
    stores = config.warp_h * 4 * min(tiles_n, ceil_div(problem.k, 8)) / (pixels * filters)
    result_bytes = problem.output.dtype.size_bytes
    runs, run_bytes = (4, 8 * pixels * result_bytes) if problem.output.is_planar else (8, 4 * filters * result_bytes)
    f_vector = problem.weight.vector_width(1, problem.c)
    registers = 4 * config.warp_h * (tiles_n + 2) + (
        0 if by_ldmatrix else 16 + min(window.k_blocks, 12) * config.warp_h // 2
    )
    registers += 4 * tiles_n if filters == 1 else 0  # the addresses of single elements
    registers += 2 * tiles_n * sum(3 if epilogue.varies_by_pixel(operand) else 1 for operand in problem.operands)
    registers += (32 + 8 * config.warp_h if preparation else 0) + (24 if passes == 3 else 0)
    fragments, busy = problem.phases, problem.tap_fraction * problem.depth.sub_conv.taps
    if _joins_phases(problem, config):
        registers += 4 * config.warp_h * tiles_n * (problem.phases - 1)
        fragments //= _phases_per_mma(problem, config)
        reads = height.patch(config.warp_h) * width.patch(1) * window.pitch_c // warp_mma.k_block(problem)
        reads /= busy * fragments
    rounds, count = round_up(count, config.warps) * fragments, count * fragments
    return Traits(
        threads,
        registers=max(registers, 32) + 36,
        channel_tiles=ceil_div(problem.groups, config.tile_g) * ceil_div(problem.k, config.tile_n),
        weight_bytes=config.tile_g * config.tile_n * window.filter_bytes,
        smem_tiles=(patch,),
        weights=Transfer.of(
            threads,
            config.tile_g * config.tile_n,
            32 // size * window.k_blocks * window.planes // f_vector,
            size * f_vector,
            128,
            target.has(Feature.CP_ASYNC),
        ),
        multiply_clocks=busy
        * rounds
        * passes
        * config.warp_h
        * window.k_blocks
        * STRIP
        * config.tile_n
        * 16
        / target.rates.tensor_macs,
        others=rounds
        * (
            busy * (reads * (1 if by_ldmatrix else 5) + filter_reads + preparation * (reads + filter_reads))
            + 6 * config.warp_h * tiles_n
        ),
        wavefronts=busy
        * count
        * (
            reads * _read_wavefronts(width.step * patch.pixel_bytes * pixels, by_ldmatrix)
            + 2 * window.k_blocks * tiles_n
        ),
        stores=rounds * stores,
        stored_sectors=count * stores * runs * ceil_div(run_bytes, SECTOR_BYTES),
    )


class Stem(DirectFamily[FpropProblem, StemConfig]):
    name = "stem"
    config_type = StemConfig

    def why_unsupported(self, problem: FpropProblem, target: Target) -> str | None:
        return layout.why_unsupported(problem, target) or super().why_unsupported(problem, target)

    def takes_phases(self, problem: FpropProblem) -> bool:
        return WindowLayout.of(problem, 1).pitch_c % warp_mma.k_block(problem) == 0 and super().takes_phases(problem)

    def proposals(self, problem: FpropProblem, target: Target, pins: Pins) -> Iterator[StemConfig]:
        height, width = output_tile.lattices(problem)
        tiles_n, tiles_g = layout.filter_tiles(problem), layout.group_tiles(problem)
        heights = sorted({min(rows, height.outputs) for rows in (1, 2, 4, 7) if rows < 7 or problem.c > 4})
        prefetch, rows = output_tile.usually_prefetches(problem, target), []
        for tile_g, tile_n, warp_h, warps in product(tiles_g, tiles_n, heights, (4, 8)):
            for tile_h, tile_w in product(height.sides(warp_h, (1, 2, 4, 8)), width.sides(STRIP, (1, 2, 4, 8))):
                count = tile_g * tile_h // warp_h * tile_w // STRIP
                whole = tile_h >= min(height.outputs, 8 * warp_h) and tile_w >= min(width.outputs, 8 * STRIP)
                if (count >= warps or (whole and warps == 4)) and count <= 4 * warps and warp_h * tile_n <= 256:
                    config = StemConfig(tile_h, tile_w, tile_g, tile_n, warp_h, warps, "once", prefetch)
                    rows += self.scheduled(problem, target, config)
        return map(StemConfig._make, pins.applied(StemConfig._fields, rows))

    def why_config_unsupported(self, problem: FpropProblem, target: Target, config: StemConfig) -> str | None:
        if config.tile_n not in FILTER_TILES:
            return f"tile_n is {config.tile_n}; it must be one of {', '.join(map(str, FILTER_TILES))}"
        if config.tile_w % STRIP or config.tile_h % config.warp_h:
            return f"tile_w must be a multiple of {STRIP}, and tile_h of warp_h"
        return super().why_config_unsupported(problem, target, config)

    def precision(self, problem: FpropProblem) -> str:
        return warp_mma.precision(problem)

    def plane_traits(self, problem: FpropProblem, target: Target, config: StemConfig) -> Traits:
        return _traits(problem, target, config._replace(schedule="once"))

    def specialisation(
        self, problem: FpropProblem, target: Target, config: StemConfig
    ) -> tuple[FpropProblem, Constants]:
        window, joins = WindowLayout.of(problem, config.tile_g), _joins_phases(problem, config)
        return problem, {
            "TILE_N": config.tile_n,
            "WARP_H": config.warp_h,
            "JOINT_PHASES": joins,
            "PAIRED_PHASES": joins and _phases_per_mma(problem, config) == 2,
            **warp_mma.constants(problem, target),
            **window.constants,
            "FILTER_BYTES": window.filter_bytes,
            "F_VECTOR": problem.weight.vector_width(1, problem.c),
        }
