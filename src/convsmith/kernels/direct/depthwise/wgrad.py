"""The depthwise family's wgrad."""

import math
from collections.abc import Iterator
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from convsmith.kernels.codegen.source import Constants
from convsmith.kernels.direct import output_tile
from convsmith.kernels.direct.depthwise import layout
from convsmith.kernels.direct.mainloop import PatchFamily, Walk, laying_sums
from convsmith.kernels.family import Pins
from convsmith.program.sizes import ceil_div, round_up
from convsmith.spec.conv import WgradProblem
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
    prefetch: bool  # ask L2 for the operands while the grid ahead still runs


_MAX_SUMS, _MAX_UNROLLED = 128, 2000  # registers, and multiply-adds in the code
# (thread_h, thread_w). Sides of 7 divide the images of networks that begin at 224.
_THREAD_SHAPES = ((7, 2), (2, 7), (4, 4), (1, 7), (1, 14), (2, 2))
_SIDES = (4, 7, 8, 14, 16, 28, 32)


def _row_sums(problem: WgradProblem, thread_g: int) -> int:
    return problem.width.taps * problem.c * problem.k * thread_g


def _is_ragged(problem: WgradProblem, config: DepthwiseWgradConfig) -> bool:
    sides = zip(output_tile.lattices(problem), (config.thread_h, config.thread_w), strict=True)
    return any(side > 1 and lattice.axis.outputs % (side * lattice.spacing) for lattice, side in sides)


@lru_cache(maxsize=4096)
def _walk(problem: WgradProblem, target: Target, config: DepthwiseWgradConfig) -> Walk:
    height, width = output_tile.lattices(problem)
    size, sum_bytes = problem.input.dtype.size_bytes, problem.sum_type.size_bytes
    lanes, bands = config.tile_g // config.thread_g, problem.height.taps // config.thread_r
    down, inputs, outputs = config.tile_h // config.thread_h, config.thread_g * problem.c, config.thread_g * problem.k
    sides, block = (config.tile_h, config.tile_w), (config.thread_h, config.thread_w)
    apart = (config.thread_r if bands > 1 else config.thread_h * height.step, config.thread_w * width.step)
    halo = (height.patch(config.tile_h), width.patch(config.tile_w))
    patch, x_conflicts = layout.table(problem.input, halo, lanes, inputs, bands if bands > 1 else down, apart)
    gradients, y_conflicts = layout.table(problem.gradient, sides, lanes, outputs, down, block)

    threads, sums = round_up(lanes * bands * config.parts, 32), config.thread_r * _row_sums(problem, config.thread_g)
    turns = threads // 32 * ceil_div(down * config.tile_w // config.thread_w, config.parts)
    rows = min((config.thread_h - 1) * height.step + config.thread_r, config.thread_h * config.thread_r)
    values = (rows * width.patch(config.thread_w) * inputs, math.prod(block) * outputs)
    reads = [count * size / math.gcd(own * size, 16) for count, own in zip(values, (inputs, outputs), strict=True)]
    held = min(config.thread_h, ceil_div(config.thread_r, height.step)) * config.thread_w * outputs
    held += min(width.patch(config.thread_w), config.thread_w + 4 + problem.width.taps // 2) * inputs
    tests = _is_ragged(problem, config) * 2 * math.prod(block) * config.thread_r
    rate = target.rates.float64_macs if sum_bytes == 8 else target.rates.float32_macs
    slab_sums = config.tile_g * problem.k * problem.terms
    return Walk(
        threads,
        registers=(sums + held) * sum_bytes // 4 + 40,
        slabs=ceil_div(problem.groups, config.tile_g),
        tables=(patch, gradients),
        weights=laying_sums(slab_sums, config.parts, sum_bytes),
        multiply_clocks=32 * turns * math.prod(block) * sums / rate,
        others=turns * (16 + sum(reads) + sum(values) * (size == 2) + tests),
        wavefronts=turns * (reads[0] * x_conflicts + reads[1] * y_conflicts),
        sums_bytes=sum_bytes * config.parts * slab_sums,
    )


def _tiles(problem: WgradProblem, members: int, thread_h: int, thread_w: int) -> Iterator[tuple[int, int, int]]:
    """For blocks of a few sizes: the rectangle and the parts that waste least on overhang, halo and idle threads."""
    height, width = output_tile.lattices(problem)
    by_size: dict[tuple[int, int], tuple[float, int, int, int]] = {}
    heights, widths = (
        each.sides(unit, [ceil_div(side, unit) for side in _SIDES])
        for each, unit in ((height, thread_h), (width, thread_w))
    )
    for tile_h, tile_w, turns in product(heights, widths, (1, 2, 4, 8, 14)):
        parts = ceil_div(tile_h * tile_w // (thread_h * thread_w), turns)
        threads = round_up(members * parts, 32)
        if threads <= 512 and (turns == 1 or 96 < threads <= 320) and (turns <= 2 or members > 64):
            each = (
                threads * turns * thread_h * thread_w / members
                + height.patch(tile_h) * width.patch(tile_w) * 2 / problem.taps
            )
            entry = (each * height.tiles(tile_h) * width.tiles(tile_w), tile_h, tile_w, parts)
            kind = ((max(threads, 64) - 1).bit_length(), turns)
            by_size[kind] = min(entry, by_size.get(kind, entry))
    least = min(by_size.values(), default=(0,))[0]
    return iter(
        dict.fromkeys(
            (tile_h, tile_w, parts) for cost, tile_h, tile_w, parts in by_size.values() if cost <= 1.3 * least
        )
    )


class DepthwiseWgrad(PatchFamily[WgradProblem, DepthwiseWgradConfig]):
    name = "depthwise"
    config_type = DepthwiseWgradConfig

    def rejects(self, problem: WgradProblem, target: Target) -> str | None:
        if reason := layout.obstacle(problem):
            return reason
        if _row_sums(problem, 1) * problem.sum_type.size_bytes > 4 * _MAX_SUMS:
            return "the sums of one row of a group's filters do not fit a thread's registers"
        return super().rejects(problem, target)

    def proposals(self, problem: WgradProblem, target: Target, pins: Pins) -> Iterator[DepthwiseWgradConfig]:
        (height, width), taps = output_tile.lattices(problem), problem.height.taps
        prefetch, rows = output_tile.usually_prefetches(problem, target), []
        shapes = sorted({(min(h, height.outputs), min(w, width.outputs)) for h, w in _THREAD_SHAPES})
        most = 4 * _MAX_SUMS // problem.sum_type.size_bytes
        slabs = [slab for slab in layout.slabs(problem) if _row_sums(problem, slab[1]) <= most]
        for tile_g, thread_g in slabs or [(min(problem.groups, 8), 1)]:
            row_sums = _row_sums(problem, thread_g)
            whole = layout.divisors(taps, most // row_sums)[-1]
            for thread_r, (thread_h, thread_w) in product(
                sorted({whole, 1 if whole * row_sums > 40 else whole}), shapes
            ):
                if thread_h * thread_w * thread_r * row_sums <= _MAX_UNROLLED and (
                    thread_r > 1 or thread_h < 4 or taps == 1
                ):
                    for *tile, parts in _tiles(problem, tile_g // thread_g * (taps // thread_r), thread_h, thread_w):
                        config = DepthwiseWgradConfig._make(
                            (*tile, tile_g, thread_h, thread_w, thread_g, thread_r, parts, "loop", prefetch)
                        )
                        rows += self.scheduled(problem, target, config)
        return map(DepthwiseWgradConfig._make, pins.applied(DepthwiseWgradConfig._fields, rows))

    def flaw(self, problem: WgradProblem, target: Target, config: DepthwiseWgradConfig) -> str | None:
        if config.tile_h % config.thread_h or config.tile_w % config.thread_w or config.tile_g % config.thread_g:
            return "thread_h, thread_w and thread_g must divide tile_h, tile_w and tile_g"
        if problem.height.taps % config.thread_r:
            return "thread_r must divide the filter's height"
        return super().flaw(problem, target, config)

    def walk(self, problem: WgradProblem, target: Target, config: DepthwiseWgradConfig) -> Walk:
        return _walk(problem, target, config._replace(schedule="loop"))

    def specialisation(
        self, problem: WgradProblem, target: Target, config: DepthwiseWgradConfig
    ) -> tuple[WgradProblem, Constants]:
        return problem, {
            "SLAB_FILTERS": config.tile_g * problem.k,
            "THREAD_H": config.thread_h,
            "THREAD_W": config.thread_w,
            "THREAD_G": config.thread_g,
            "THREAD_R": config.thread_r,
            "PARTS": config.parts,
            "RAGGED": _is_ragged(problem, config),
        }
