"""The host side of wgrad.cuh: the configs of the depthwise family's wgrad, and their costs."""

import math
from collections.abc import Iterator
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from convsmith.kernels.codegen.source import Constants
from convsmith.kernels.direct import output_tile
from convsmith.kernels.direct.depthwise import layout
from convsmith.kernels.direct.mainloop import DirectFamily, Traits, reducing_parts
from convsmith.kernels.family import Pins
from convsmith.spec.conv import WgradProblem
from convsmith.spec.sizes import ceil_div, round_up
from convsmith.spec.target import Target


class DepthwiseWgradConfig(NamedTuple):
    tile_h: int
    tile_w: int
    tile_g: int
    thread_h: int
    thread_w: int
    thread_g: int
    thread_r: int  # rows of the filter
    parts: int  # sets of threads that divide a tile's outputs
    schedule: str  # "loop" or "ahead"
    prefetch: bool  # whether the operands are prefetched into L2 before the PDL wait
    tile_d: int = 1


_MAX_ACCUMULATORS, _MAX_UNROLLED = 128, 2000  # registers, and multiply-adds in the code
# (thread_h, thread_w). Sides of 7 divide the images of networks that begin at 224.
_THREAD_SHAPES = ((7, 2), (2, 7), (4, 4), (1, 7), (1, 14), (2, 2))
_SIDES = (4, 7, 8, 14, 16, 28, 32)


def _row_accumulators(problem: WgradProblem, thread_g: int) -> int:
    return problem.width.taps * problem.c * problem.k * thread_g


def _is_ragged(problem: WgradProblem, config: DepthwiseWgradConfig) -> bool:
    sides = zip(output_tile.lattices(problem), (config.thread_h, config.thread_w), strict=True)
    return any(side > 1 and lattice.axis.outputs % (side * lattice.spacing) for lattice, side in sides)


@lru_cache(maxsize=4096)
def _traits(problem: WgradProblem, target: Target, config: DepthwiseWgradConfig) -> Traits:
    height, width = output_tile.lattices(problem)
    size, accumulator_bytes = problem.input.dtype.size_bytes, problem.accumulator_type.size_bytes
    lanes, r_tiles = config.tile_g // config.thread_g, problem.height.taps // config.thread_r
    down, inputs, outputs = config.tile_h // config.thread_h, config.thread_g * problem.c, config.thread_g * problem.k
    sides, block = (config.tile_h, config.tile_w), (config.thread_h, config.thread_w)
    apart = (config.thread_r if r_tiles > 1 else config.thread_h * height.step, config.thread_w * width.step)
    halo = (height.patch(config.tile_h), width.patch(config.tile_w))
    patch, x_conflicts = layout.smem_tile(problem.input, halo, lanes, inputs, r_tiles if r_tiles > 1 else down, apart)
    gradients, y_conflicts = layout.smem_tile(problem.gradient, sides, lanes, outputs, down, block)

    threads, accumulators = (
        round_up(lanes * r_tiles * problem.depth.taps * config.parts, 32),
        config.thread_r * _row_accumulators(problem, config.thread_g),
    )
    rounds = threads // 32 * ceil_div(down * config.tile_w // config.thread_w, config.parts)
    rows = min((config.thread_h - 1) * height.step + config.thread_r, config.thread_h * config.thread_r)
    values = (rows * width.patch(config.thread_w) * inputs, math.prod(block) * outputs)
    reads = [count * size / math.gcd(own * size, 16) for count, own in zip(values, (inputs, outputs), strict=True)]
    held = min(config.thread_h, ceil_div(config.thread_r, height.step)) * config.thread_w * outputs
    held += min(width.patch(config.thread_w), config.thread_w + 4 + problem.width.taps // 2) * inputs
    tests = 2 * math.prod(block) * config.thread_r if _is_ragged(problem, config) else 0
    rate = target.rates.float64_macs if accumulator_bytes == 8 else target.rates.float32_macs
    tile_accumulators = config.tile_g * problem.k * problem.gemm_k
    return Traits(
        threads,
        registers=(accumulators + held) * accumulator_bytes // 4 + 40,
        channel_tiles=ceil_div(problem.groups, config.tile_g),
        smem_tiles=(patch, gradients),
        weights=reducing_parts(tile_accumulators, config.parts, accumulator_bytes),
        multiply_clocks=32 * rounds * math.prod(block) * accumulators / rate,
        others=rounds * (16 + sum(reads) + (sum(values) if size == 2 else 0) + tests),
        wavefronts=rounds * (reads[0] * x_conflicts + reads[1] * y_conflicts),
        accumulators_bytes=accumulator_bytes * config.parts * tile_accumulators,
    )


def _tiles(problem: WgradProblem, members: int, thread_h: int, thread_w: int) -> Iterator[tuple[int, int, int]]:
    """For blocks of a few sizes: the output tile and the parts that waste least on overhang, halo and idle threads."""
    height, width = output_tile.lattices(problem)
    by_size: dict[tuple[int, int], tuple[float, int, int, int]] = {}
    heights, widths = (
        each.sides(unit, [ceil_div(side, unit) for side in _SIDES])
        for each, unit in ((height, thread_h), (width, thread_w))
    )
    for tile_h, tile_w, rounds in product(heights, widths, (1, 2, 4, 8, 14)):
        parts = ceil_div(tile_h * tile_w // (thread_h * thread_w), rounds)
        threads = round_up(members * parts, 32)
        if threads <= 512 and (rounds == 1 or 96 < threads <= 320) and (rounds <= 2 or members > 64):
            each = (
                threads * rounds * thread_h * thread_w / members
                + height.patch(tile_h) * width.patch(tile_w) * 2 / problem.taps
            )
            entry = (each * height.tiles(tile_h) * width.tiles(tile_w), tile_h, tile_w, parts)
            kind = ((max(threads, 64) - 1).bit_length(), rounds)
            by_size[kind] = min(entry, by_size.get(kind, entry))
    least = min(by_size.values(), default=(0,))[0]
    return iter(
        dict.fromkeys(
            (tile_h, tile_w, parts) for cost, tile_h, tile_w, parts in by_size.values() if cost <= 1.3 * least
        )
    )


class DepthwiseWgrad(DirectFamily[WgradProblem, DepthwiseWgradConfig]):
    name = "depthwise"
    config_type = DepthwiseWgradConfig

    def why_unsupported(self, problem: WgradProblem, target: Target) -> str | None:
        if reason := layout.why_unsupported(problem):
            return reason
        if _row_accumulators(problem, 1) * problem.accumulator_type.size_bytes > 4 * _MAX_ACCUMULATORS:
            return "the accumulators of one row of a group's filters do not fit a thread's registers"
        return super().why_unsupported(problem, target)

    def proposals(self, problem: WgradProblem, target: Target, pins: Pins) -> Iterator[DepthwiseWgradConfig]:
        (height, width), taps = output_tile.lattices(problem), problem.height.taps
        prefetch, rows = output_tile.usually_prefetches(problem, target), []
        shapes = sorted({(min(h, height.outputs), min(w, width.outputs)) for h, w in _THREAD_SHAPES})
        most = 4 * _MAX_ACCUMULATORS // problem.accumulator_type.size_bytes
        channel_tiles = [
            channel_tile
            for channel_tile in layout.channel_tiles(problem)
            if _row_accumulators(problem, channel_tile[1]) <= most
        ]
        for tile_g, thread_g in channel_tiles or [(min(problem.groups, 8), 1)]:
            row_accumulators = _row_accumulators(problem, thread_g)
            whole = layout.divisors(taps, most // row_accumulators)[-1]
            for thread_r, (thread_h, thread_w) in product(
                sorted({whole, 1 if whole * row_accumulators > 40 else whole}), shapes
            ):
                if thread_h * thread_w * thread_r * row_accumulators <= _MAX_UNROLLED and (
                    thread_r > 1 or thread_h < 4 or taps == 1
                ):
                    members = tile_g // thread_g * (taps // thread_r) * problem.depth.taps
                    for tile_h, tile_w, parts in _tiles(problem, members, thread_h, thread_w):
                        config = DepthwiseWgradConfig(
                            tile_h, tile_w, tile_g, thread_h, thread_w, thread_g, thread_r, parts, "loop", prefetch
                        )
                        rows += self.scheduled(problem, target, config)
        return map(DepthwiseWgradConfig._make, pins.applied(DepthwiseWgradConfig._fields, rows))

    def why_config_unsupported(self, problem: WgradProblem, target: Target, config: DepthwiseWgradConfig) -> str | None:
        if config.tile_h % config.thread_h or config.tile_w % config.thread_w or config.tile_g % config.thread_g:
            return "thread_h, thread_w and thread_g must divide tile_h, tile_w and tile_g"
        if problem.height.taps % config.thread_r:
            return "thread_r must divide the filter's height"
        return super().why_config_unsupported(problem, target, config)

    def plane_traits(self, problem: WgradProblem, target: Target, config: DepthwiseWgradConfig) -> Traits:
        return _traits(problem, target, config._replace(schedule="loop"))

    def specialisation(
        self, problem: WgradProblem, target: Target, config: DepthwiseWgradConfig
    ) -> tuple[WgradProblem, Constants]:
        return problem, {
            "TILE_FILTERS": config.tile_g * problem.k,
            "THREAD_H": config.thread_h,
            "THREAD_W": config.thread_w,
            "THREAD_G": config.thread_g,
            "THREAD_R": config.thread_r,
            "PARTS": config.parts,
            "RAGGED": _is_ragged(problem, config),
        }
