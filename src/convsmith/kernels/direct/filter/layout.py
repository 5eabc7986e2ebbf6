"""How a filter config divides a problem among blocks, and lays out their shared memory."""

import math
from typing import NamedTuple

from convsmith.kernels.direct import output_tile
from convsmith.program.parameters import MAX_BLOCK_BYTES
from convsmith.spec.filter import HEIGHT, MAX_SEPARABLE_TAPS, FilterProblem
from convsmith.spec.sizes import ceil_div, round_up
from convsmith.spec.target import Target

SCALAR_BYTES = MAX_BLOCK_BYTES - 512  # what the other parameters leave
_CHUNK_SIDE = 33  # of a filter that extends along both axes
_MAX_UNROLLED, _MAX_HELD_WEIGHTS = 1600, 64  # multiply-adds in the code, and registers


class FilterConfig(NamedTuple):
    tile_h: int
    tile_w: int
    planes: int
    thread_h: int
    thread_w: int
    prefetch: bool  # whether the input is prefetched into L2 before the PDL wait


def _chunk(taps: int, most: int) -> int:
    """The size of equal chunks. It is a multiple of 4, so that every chunk is as aligned as the first."""
    return taps if taps <= most else round_up(ceil_div(taps, ceil_div(taps, most - 1)), 4)


class Layout:
    """Everything that follows from a config. Shared memory holds patches, intermediate tiles, and then weights."""

    def __init__(self, problem: FilterProblem, target: Target, config: FilterConfig) -> None:
        height, width = output_tile.lattices(problem)
        rows, columns, size = problem.height.taps, problem.width.taps, problem.accumulator_type.size_bytes
        self.threads = round_up(
            config.planes * config.tile_h * config.tile_w // (config.thread_h * config.thread_w), 32
        )
        self.plane_tiles = ceil_div(math.prod(problem.output.shape[:2]), config.planes)
        self.blocks = (
            self.plane_tiles * problem.depth.outputs * height.tiles(config.tile_h) * width.tiles(config.tile_w)
        )

        self.separable = problem.row_weight is not None
        linear = self.separable or 1 in (rows, columns)
        self.chunk_h, self.chunk_w = (_chunk(n, MAX_SEPARABLE_TAPS if linear else _CHUNK_SIDE) for n in (rows, columns))
        self.chunks = problem.depth.taps * ceil_div(rows, self.chunk_h) * ceil_div(columns, self.chunk_w)
        self.vector = problem.input.vector_width(-1, 16 // size) if width.dilation == 1 else 1
        self.lead = -problem.width.before % self.vector
        self.row_cells = round_up(
            self.lead + (config.thread_w - 1) * width.step + self.chunk_w, 4
        )  # what one thread reads of a row
        self.patch_h = (config.tile_h - 1) * height.step + self.chunk_h
        self.patch_w = (config.tile_w - config.thread_w) * width.step + self.row_cells
        self.row_bytes = self.patch_w * size
        self.plane_bytes = self.patch_h * self.row_bytes | 16  # an odd number of vectors spreads planes over the banks

        self.result_vector = problem.output.vector_width(-1, 4) if width.spacing == 1 else 1
        self.interleaves_columns = self.result_vector < 4 and config.tile_w >= 8 * config.thread_w
        self.interleaves_columns |= self.result_vector == 1 and config.tile_w >= 3 * config.thread_w

        self.vertical_first = problem.first_axis == HEIGHT
        self.middle_thread_h = math.gcd(config.tile_h, 8) if self.vertical_first else 1
        self.middle_h, self.middle_w = (
            (config.tile_h, self.patch_w) if self.vertical_first else (self.patch_h, config.tile_w)
        )
        self.middle_plane_bytes = self.middle_h * self.middle_w * size | 16 if self.separable else 0
        self.middle = config.planes * self.plane_bytes

        # For each of the weights: whether the kernel takes them as scalars, and their cells in shared memory.
        self.by_value = [0 < len(scalars) * size <= SCALAR_BYTES for scalars in problem.weight_scalars]
        accumulators = config.thread_h * config.thread_w
        held_weights = min(self.chunk_h, (config.thread_h - 1) * height.step + 1) * (1 if linear else self.chunk_w)
        held_weights = 0 if all(self.by_value) else max(held_weights, self.chunk_w if config.thread_h > 1 else 0)
        small = accumulators * self.chunk_h * self.chunk_w <= _MAX_UNROLLED and held_weights <= _MAX_HELD_WEIGHTS
        self.unrolled = linear or small
        chunks = [(self.chunk_h, 1), (1, self.chunk_w)] if self.separable else [(self.chunk_h, self.chunk_w)]
        self.weight_cells = [
            0 if by_value and self.unrolled else round_up(r * (round_up(s, 4) if s > 1 else 1), 4)
            for by_value, (r, s) in zip(self.by_value, chunks, strict=True)
        ]
        self.weights = self.middle + config.planes * self.middle_plane_bytes
        self.row_weights = self.weights + config.planes * self.weight_cells[0] * size
        self.shared_bytes = self.weights + config.planes * sum(self.weight_cells) * size

        held = (
            max(accumulators, 4 * self.middle_thread_h if self.separable else 0)
            + self.row_cells
            + (held_weights if self.unrolled else 8)
        )
        self.registers = max(held * size // 4 + 8 * len(problem.operands) + 22, 56 if problem.input.is_planar else 80)
        self.resident = target.resident_blocks(self.threads, self.registers, self.shared_bytes)
