"""The host side of fprop.cuh: the depthwise family's configs and their costs."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from convsmith.kernels.codegen.source import Constants
from convsmith.kernels.direct import output_tile
from convsmith.kernels.direct.cost import SECTOR_BYTES, Transfer
from convsmith.kernels.direct.depthwise import layout
from convsmith.kernels.direct.mainloop import DirectFamily, Traits
from convsmith.kernels.epilogue import epilogue
from convsmith.kernels.family import Pins
from convsmith.spec.conv import FpropProblem
from convsmith.spec.sizes import ceil_div, round_up
from convsmith.spec.target import Target


class DepthwiseConfig(NamedTuple):
    tile_h: int
    tile_w: int
    tile_g: int
    thread_h: int
    thread_w: int
    thread_g: int
    schedule: str  # one of mainloop.SCHEDULES
    prefetch: bool  # whether the input is prefetched into L2 before the PDL wait
    tile_d: int = 1


_MAX_UNROLLED, _MAX_HELD_WEIGHTS = 2000, 60  # multiply-adds in the code, and registers
_MAX_UNROLLED_TAPS = 256  # 35 x 35 would take NVRTC 12 s
# (thread_h, thread_w). Sides of 7 divide the images of networks that begin at 224.
_THREAD_SHAPES = ((7, 2), (4, 4), (2, 7), (2, 14), (1, 14), (2, 8), (7, 1), (1, 7), (4, 2), (2, 4), (2, 2), (1, 1))
_COUNTS = (1, 2, 4, 7, 8, 14, 16, 28)


def _is_unrolled(problem: FpropProblem, config: DepthwiseConfig) -> bool:
    row_weights = problem.sub_convs[-1].taps * problem.c * problem.k * config.thread_g
    multiply_adds = (
        min(problem.phases, 2) * row_weights * problem.sub_convs[-2].taps * config.thread_h * config.thread_w
    )
    compiles_quickly = (
        multiply_adds <= _MAX_UNROLLED and problem.taps <= _MAX_UNROLLED_TAPS * problem.depth.sub_conv.taps
    )
    return compiles_quickly and _held_weights(problem, config) <= _MAX_HELD_WEIGHTS


def _held_weights(problem: FpropProblem, config: DepthwiseConfig) -> int:
    """In unrolled code, a row of weights stays in registers until the last row of accumulators has used it."""
    rows = min(problem.sub_convs[-2].taps, (config.thread_h - 1) * output_tile.lattices(problem)[0].step + 1)
    return (rows * problem.sub_convs[-1].taps * problem.c if config.thread_h > 1 else 1) * problem.k * config.thread_g


def _weight_line_bytes(problem: FpropProblem, config: DepthwiseConfig) -> int:
    """A line is padded by one access, which spreads the transposing stores over the banks."""
    size = problem.accumulator_type.size_bytes
    return config.tile_g * problem.k * size + math.gcd(config.thread_g * problem.k * size, 16)


@lru_cache(maxsize=4096)
def _traits(problem: FpropProblem, target: Target, config: DepthwiseConfig) -> Traits:
    height, width = output_tile.lattices(problem)
    size, accumulator_bytes = problem.input.dtype.size_bytes, problem.accumulator_type.size_bytes
    lanes, down = config.tile_g // config.thread_g, config.tile_h // config.thread_h
    threads = round_up(lanes * down * config.tile_w // config.thread_w, 32)
    inputs, outputs = config.thread_g * problem.c, config.thread_g * problem.k
    sides = (height.patch(config.tile_h), width.patch(config.tile_w))
    apart = (config.thread_h * height.step, config.thread_w * width.step)
    patch, conflicts = layout.smem_tile(problem.input, sides, lanes, inputs, down, apart)

    pixels, unrolled, warps = config.thread_h * config.thread_w, _is_unrolled(problem, config), threads // 32
    held = min(problem.phases, 2) * pixels * outputs + width.patch(config.thread_w) * inputs
    held += (_held_weights(problem, config) if unrolled else 4 * outputs) + (4 * outputs if problem.phased else 0)
    held += (outputs + 1) * sum(
        config.thread_w if epilogue.varies_by_pixel(operand) else 1 for operand in problem.operands
    )
    rows = height.patch(config.thread_h) * problem.depth.sub_conv.taps
    reads = rows * width.patch(config.thread_w) * inputs * size // math.gcd(inputs * size, 16)
    conversions = rows * width.patch(config.thread_w) * inputs if size < 4 else 0
    weight_bytes = problem.gemm_k * outputs * accumulator_bytes * (1 if unrolled else config.thread_h)
    others = reads + conversions + weight_bytes / math.gcd(outputs * accumulator_bytes, 16)
    store_bytes = problem.output.dtype.size_bytes * problem.output.vector_width(
        1, math.gcd(outputs, problem.output.shape[1])
    )
    stores = problem.phases * warps * pixels * outputs * problem.output.dtype.size_bytes / store_bytes
    run_bytes = store_bytes * (1 if problem.output.is_planar or store_bytes < outputs * size else min(lanes, 32))
    rate = target.rates.macs_in(problem.accumulator_type)
    busy = problem.phases * problem.tap_fraction  # the work of all phases, in units of the longest
    return Traits(
        threads,
        registers=held * accumulator_bytes // 4 + 26,
        channel_tiles=ceil_div(problem.groups, config.tile_g),
        weight_bytes=problem.phases * problem.gemm_k * _weight_line_bytes(problem, config),
        smem_tiles=(patch,),
        weights=Transfer.of(
            threads, config.tile_g * problem.k, problem.phases * problem.gemm_k, size, 128, size == accumulator_bytes
        ),
        multiply_clocks=busy * threads * pixels * outputs * problem.gemm_k / rate,
        others=busy * warps * (others + (0 if unrolled else rows * (4 + 2 * config.thread_h))),
        wavefronts=busy * warps * (reads * conflicts + weight_bytes * min(lanes, 32) / 128),
        stores=stores,
        stored_sectors=stores * 32 * store_bytes / run_bytes * ceil_div(run_bytes, SECTOR_BYTES),
    )


def _tiles(problem: FpropProblem, lanes: int, thread_h: int, thread_w: int) -> list[tuple[int, int]]:
    """For blocks of a few sizes, the output tiles that waste least on overhang and halo."""
    height, width = output_tile.lattices(problem)
    by_size: dict[int, tuple[float, int, int]] = {}
    for tile_h, tile_w in product(height.sides(thread_h, _COUNTS), width.sides(thread_w, _COUNTS)):
        if (threads := round_up(lanes * tile_h * tile_w // (thread_h * thread_w), 32)) <= 512:
            each = threads * thread_h * thread_w / lanes + height.patch(tile_h) * width.patch(tile_w) / problem.taps
            entry = (each * height.tiles(tile_h) * width.tiles(tile_w), tile_h, tile_w)
            size = (threads - 1).bit_length()
            by_size[size] = min(entry, by_size.get(size, entry))
    least = min(by_size.values(), default=(0,))[0]
    return [(tile_h, tile_w) for cost, tile_h, tile_w in by_size.values() if cost <= 1.3 * least]


class Depthwise(DirectFamily[FpropProblem, DepthwiseConfig]):
    name = "depthwise"
    config_type = DepthwiseConfig

    def why_unsupported(self, problem: FpropProblem, target: Target) -> str | None:
        return layout.why_unsupported(problem) or super().why_unsupported(problem, target)

    def proposals(self, problem: FpropProblem, target: Target, pins: Pins) -> Iterator[DepthwiseConfig]:
        height, width = output_tile.lattices(problem)
        prefetch, rows = output_tile.usually_prefetches(problem, target), []
        shapes = sorted({(min(h, height.outputs), min(w, width.outputs)) for h, w in _THREAD_SHAPES})
        for (tile_g, thread_g), (thread_h, thread_w) in product(layout.channel_tiles(problem), shapes):
            if thread_h * thread_w * thread_g * problem.k <= 64:
                for tile in _tiles(problem, tile_g // thread_g, thread_h, thread_w):
                    config = DepthwiseConfig(*tile, tile_g, thread_h, thread_w, thread_g, "once", prefetch)
                    rows += self.scheduled(problem, target, config)
        return map(DepthwiseConfig._make, pins.applied(DepthwiseConfig._fields, rows))

    def why_config_unsupported(self, problem: FpropProblem, target: Target, config: DepthwiseConfig) -> str | None:
        if config.tile_h % config.thread_h or config.tile_w % config.thread_w or config.tile_g % config.thread_g:
            return "thread_h, thread_w and thread_g must divide tile_h, tile_w and tile_g"
        return super().why_config_unsupported(problem, target, config)

    def plane_traits(self, problem: FpropProblem, target: Target, config: DepthwiseConfig) -> Traits:
        return _traits(problem, target, config._replace(schedule="once"))

    def specialisation(
        self, problem: FpropProblem, target: Target, config: DepthwiseConfig
    ) -> tuple[FpropProblem, Constants]:
        return replace(problem, groups=1), {
            "C": problem.c,
            "GROUPS_ALONG_CHANNELS": problem.groups_along_channels,
            "GROUP_K": problem.k,
            "TILE_N": config.tile_g * problem.k,
            "THREAD_H": config.thread_h,
            "THREAD_W": config.thread_w,
            "THREAD_G": config.thread_g,
            "UNROLLED": _is_unrolled(problem, config),
            "WEIGHT_LINE_BYTES": _weight_line_bytes(problem, config),
        }
