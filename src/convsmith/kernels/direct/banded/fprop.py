"""The host side of fprop.cuh: the banded family's configs and their costs."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from convsmith.kernels.codegen.source import Constants
from convsmith.kernels.core import warp_mma
from convsmith.kernels.direct import output_tile
from convsmith.kernels.direct.cost import Transfer
from convsmith.kernels.direct.mainloop import DirectFamily, Traits
from convsmith.kernels.direct.smem_tile import PixelSmemTile, unbanked
from convsmith.kernels.epilogue import epilogue
from convsmith.kernels.family import Pins
from convsmith.spec.conv import FpropProblem
from convsmith.spec.sizes import ceil_div, round_up
from convsmith.spec.target import Target


class BandedConfig(NamedTuple):
    tile_h: int
    tile_w: int
    tile_g: int
    thread_h: int
    quads_h: int
    warps: int
    schedule: str  # one of mainloop.SCHEDULES
    prefetch: bool  # whether the input is prefetched into L2 before the PDL wait


_CHANNELS, _LEAST_COLUMNS = 8, 4  # a warp's channels, and the narrowest filter that this family takes
_MAX_UNROLLED_ROWS = 16
_REGISTERS = {1: 144, 2: 168, 3: 232}  # by thread_h


def _piece(thread_h: int, quads_h: int) -> tuple[int, int]:
    """A warp's rows and columns."""
    return quads_h * thread_h, 8 // quads_h * 16


def _patch(problem: FpropProblem, config: BandedConfig) -> PixelSmemTile:
    """Two quads read together, thread_h rows apart. The row pitch puts them in opposite halves of the banks."""
    height, width = output_tile.lattices(problem)
    columns, pixel_bytes = width.patch(config.tile_w), unbanked(2 * config.tile_g)
    least = columns * pixel_bytes
    row_bytes = next(each for each in range(least, least + 128, 16) if each * config.thread_h % 128 == 64)
    runs = (1, config.tile_g, config.tile_g)
    return PixelSmemTile.of(problem.input, height.patch(config.tile_h), columns, runs, (pixel_bytes, row_bytes))


def _is_staged(problem: FpropProblem, config: BandedConfig) -> bool:
    whole = problem.output.dtype.size_bytes == 2 and problem.output.vector_width(1, problem.groups) == _CHANNELS
    return whole and config.tile_g > _CHANNELS


def _lines(problem: FpropProblem, config: BandedConfig) -> float:
    """How many lines of 128 bytes a store touches, for each lane."""
    if not _is_staged(problem, config):
        return 1
    run_bytes, pixel_bytes = 2 * config.tile_g, 2 * problem.output.strides[3]
    straddled = 0 if run_bytes == pixel_bytes else 128 - math.gcd(128, run_bytes, pixel_bytes)
    return (run_bytes + straddled) / 8 / run_bytes


@lru_cache(maxsize=4096)
def _traits(problem: FpropProblem, target: Target, config: BandedConfig) -> Traits:
    (rows, columns), patch = (axis.taps for axis in problem.sub_convs), _patch(problem, config)
    piece_h, piece_w = _piece(config.thread_h, config.quads_h)
    count = config.tile_g // _CHANNELS * (config.tile_h // piece_h) * (config.tile_w // piece_w)
    rounds, spans, lines = round_up(count, config.warps), ceil_div(columns + 7, 8), rows * (columns + 1)
    input_pairs, tap_pairs = (rows + config.thread_h - 1) * (spans + spans // 2), rows * spans
    accumulators = 4 * config.thread_h * _CHANNELS
    pixels = min(epilogue.pixel_vector(problem.output), 2)
    stores = accumulators / max(pixels, min(problem.output.vector_width(1, problem.groups), _CHANNELS))
    staged = _is_staged(problem, config)
    return Traits(
        32 * config.warps,
        registers=_REGISTERS[config.thread_h] + 20 * config.thread_h * (spans % 2) + 16 * len(problem.operands[1:]),
        channel_tiles=ceil_div(problem.groups, config.tile_g),
        weight_bytes=(lines + (config.tile_h * config.tile_w if staged else 0)) * patch.pixel_bytes,
        smem_tiles=(patch,),
        weights=Transfer.of(32 * config.warps, config.tile_g, lines, 2, 2 * columns, False),
        multiply_clocks=rounds * accumulators * rows * spans * 256 / target.rates.tensor_macs,
        others=rounds * (12 * input_pairs + 10 * tap_pairs + 2 * accumulators),
        wavefronts=count
        * 8
        * (input_pairs * (2 if config.quads_h == 1 else 1) + tap_pairs + (stores if staged else 0)),
        stores=rounds * stores,
        stored_sectors=count * stores * (8 if problem.output.is_planar else 32 * _lines(problem, config)) * 4,
    )


class Banded(DirectFamily[FpropProblem, BandedConfig]):
    name = "banded"
    config_type = BandedConfig

    def why_unsupported(self, problem: FpropProblem, target: Target) -> str | None:
        if problem.has_depth:
            return "it takes no depth"
        if problem.c != 1 or problem.k != 1:
            return "it takes one channel and one filter to a group"
        if problem.input.dtype.size_bytes != 2:
            return "it takes float16 and bfloat16"
        if problem.width.taps < _LEAST_COLUMNS or any(each.step > 1 for each in output_tile.lattices(problem)):
            return f"it takes filters of {_LEAST_COLUMNS} columns or more, at a stride of 1"
        return warp_mma.why_unsupported(problem, target) or super().why_unsupported(problem, target)

    def takes_phases(self, problem: FpropProblem) -> bool:
        return False

    def proposals(self, problem: FpropProblem, target: Target, pins: Pins) -> Iterator[BandedConfig]:
        height, width = output_tile.lattices(problem)
        tiles_g = sorted({min(count, round_up(problem.groups, _CHANNELS)) for count in (8, 16, 24, 32, 48, 64, 96)})
        prefetch, rows = output_tile.usually_prefetches(problem, target), []

        def covered(shape: tuple[int, int]) -> int:
            piece_h, piece_w = _piece(*shape)
            return round_up(height.outputs, piece_h) * round_up(width.outputs, piece_w)

        shapes = [(h, quads) for h in _REGISTERS if h == 1 or problem.height.taps > 1 for quads in (8, 4, 2, 1)]
        for thread_h, quads_h in (shape for shape in shapes if covered(shape) <= 1.35 * min(map(covered, shapes))):
            piece_h, piece_w = _piece(thread_h, quads_h)
            for tile_h, tile_w, tile_g in product(
                height.sides(piece_h, (1, 2, 4)), width.sides(piece_w, (1, 2, 4)), tiles_g
            ):
                count = tile_g // _CHANNELS * (tile_h // piece_h) * (tile_w // piece_w)
                for warps in {count, count // 2 if count % 2 == 0 else 0} & set(range(1, 17)):
                    config = BandedConfig(tile_h, tile_w, tile_g, thread_h, quads_h, warps, "once", prefetch)
                    if warps >= 4 or (warps == count and tile_g == tiles_g[-1]):
                        rows += self.scheduled(problem, target, config)
        return map(BandedConfig._make, pins.applied(BandedConfig._fields, rows))

    def why_config_unsupported(self, problem: FpropProblem, target: Target, config: BandedConfig) -> str | None:
        if config.thread_h not in _REGISTERS or config.quads_h not in (1, 2, 4, 8):
            return f"thread_h must be at most {max(_REGISTERS)}, and quads_h 1, 2, 4 or 8"
        piece_h, piece_w = _piece(config.thread_h, config.quads_h)
        if config.tile_h % piece_h or config.tile_w % piece_w or config.tile_g % _CHANNELS:
            return f"tile_h, tile_w and tile_g must be multiples of {piece_h}, {piece_w} and {_CHANNELS}"
        return super().why_config_unsupported(problem, target, config)

    def plane_traits(self, problem: FpropProblem, target: Target, config: BandedConfig) -> Traits:
        return _traits(problem, target, config._replace(schedule="once"))

    def specialisation(
        self, problem: FpropProblem, target: Target, config: BandedConfig
    ) -> tuple[FpropProblem, Constants]:
        return replace(problem, groups=1), {
            "C": 1,
            "GROUPS_ALONG_CHANNELS": problem.groups_along_channels,
            "TILE_N": config.tile_g,
            "THREAD_H": config.thread_h,
            "QUADS_H": config.quads_h,
            "STAGED": _is_staged(problem, config),
            "UNROLLED": problem.height.taps <= _MAX_UNROLLED_ROWS,
            "WEIGHT_LINE_BYTES": unbanked(2 * config.tile_g),
            **warp_mma.constants(replace(problem, precision="full"), target),
        }
