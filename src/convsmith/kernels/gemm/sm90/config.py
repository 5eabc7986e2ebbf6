"""How a wgmma config divides a problem among blocks and warpgroups, and lays out their shared memory."""

import math
from typing import NamedTuple

from convsmith.kernels.codegen.conv_config import has_fill, needs_wide_counts, pixel_operands
from convsmith.kernels.codegen.source import Code, Constants
from convsmith.kernels.core import warp_mma
from convsmith.kernels.gemm.tma import conv_maps
from convsmith.program.sizes import ceil_div, round_up
from convsmith.spec.conv import ConvProblem
from convsmith.spec.dtype import DType
from convsmith.spec.target import Feature, Target

SWIZZLE_PERIOD_BYTES = 1024
BARRIER_BYTES = 1024  # 8 each: two or three for a stage, and one for each warpgroup
_MAX_STAGE_BARRIERS_BYTES = 960
MAX_STAGES, _MAX_STORE_BUFFERS = 12, 4

# schedule: (teams, parts along the pixels, parts along the filters). Each part of a team is a warpgroup.
SCHEDULES = {"single": (1, 1, 1), "halve_m": (1, 2, 1), "halve_n": (1, 1, 2), "pingpong": (2, 1, 1)}

_MAX_SUMS_BY_REGISTERS = ((232, 192), (168, 128), (128, 80), (96, 48), (64, 16), (0, 0))
_MEMORY_BOUND_FLOPS_PER_BYTE = 130  # in float16: half of where an H100's tensor cores and memory balance
MAX_CLUSTER, MAX_SUMS_PER_THREAD = 8, 128
PREFETCHES = ("none", "filters", "both")


def obstacle(problem: ConvProblem, target: Target) -> str | None:
    """What rules the family out, in any direction."""
    if not target.has(Feature.WGMMA | Feature.TMA | Feature.CLUSTERS):
        return f"it needs Hopper's wgmma and TMA, which {target.arch} lacks"
    if reason := warp_mma.obstacle(problem, target):
        return reason
    if has_fill(problem):
        return "TMA pads with zeros only, not with a zero point"
    if problem.padded and problem.padding_mode != "zeros":
        return f"TMA pads with zeros only, not by {problem.padding_mode!r}"
    return "TMA's coordinates have 32 bits" if needs_wide_counts(problem) else None


def streams(problem: ConvProblem) -> bool:
    """Whether memory, and not the tensor cores, sets the pace."""
    work = problem.flops * problem.input.dtype.size_bytes / 2 * (3 if problem.precision == "tf32x3" else 1)
    return work / problem.traffic_bytes < _MEMORY_BOUND_FLOPS_PER_BYTE


def most_sums(registers: int, promotes: bool = False) -> int:
    """From ptxas's reports: a consumer needs 40 registers beside its sums, and more if the block has few to spare."""
    held = next(most for least, most in _MAX_SUMS_BY_REGISTERS if registers >= least)
    return held // 2 if promotes else min(held, MAX_SUMS_PER_THREAD)


class Feed(NamedTuple):
    """How the operands get from TMA to the sums, as in wgmma.cuh."""

    terms: int  # of a step
    row_bytes: int
    copies: int  # that a stage holds: the values, and for tf32x3 their remainders
    refines_pixels: bool
    refines_filters: bool
    promotes: bool

    @classmethod
    def of(cls, problem: ConvProblem, planar: bool = False) -> "Feed":
        size, terms, is_wgrad = (
            problem.input.dtype.size_bytes,
            conv_maps.row_terms(problem, planar),
            problem.direction == "wgrad",
        )
        splits, turned = (
            problem.precision == "tf32x3",
            (planar or is_wgrad, conv_maps.turns_filters(problem) or is_wgrad),
        )
        one_step = problem.taps == 1 and problem.c <= terms and not is_wgrad
        promotes = (splits or problem.input.dtype is DType.float8_e4m3fn) and not one_step
        refined = [splits or (size == 4 and each) for each in turned]
        return cls(terms, terms * size, 1 + splits, refined[0], refined[1], promotes)

    @property
    def threads(self) -> int:
        """Two producing warps, and perhaps two refining ones."""
        return 128 if self.refines_pixels or self.refines_filters else 64

    @property
    def barrier_bytes(self) -> int:
        """Of a stage."""
        return 24 if self.refines_pixels or self.refines_filters else 16

    def refined_bytes(self, pixel_bytes: float, filter_bytes: float) -> tuple[float, float]:
        return self.refines_pixels * pixel_bytes, self.refines_filters * filter_bytes

    def constants(self, problem: ConvProblem) -> Constants:
        return {
            "TILE_K": self.terms,
            "ROW_BYTES": self.row_bytes,
            "PRECISION": Code(f"Precision::{warp_mma.precision(problem, by_warpgroups=True)}"),
            "PROMOTES": self.promotes,
        }


def padded_channels(c: int, vector: int) -> int:
    """Whole rows for TMA, unless that would more than double a copy."""
    return round_up(c, 8 * vector if 4 * vector < c < 8 * vector else 2 * vector)


def staging_pitch(tile_n: int) -> int:
    """In floats. The 4 spread a warp's transposing stores over all banks."""
    return tile_n + 4


class WgmmaConfig(NamedTuple):
    tile_m: int
    tile_n: int
    schedule: str  # a key of SCHEDULES
    load: str  # "im2col", "patch" or "planar"
    store: str  # "tma", "threads" or "staged"
    split_k: int
    blocks_per_sm: int
    keep_filters: bool  # load a block's filters once, for all its tiles
    prefetch: str  # what L2 is asked for while the grid ahead still runs: "none", "filters" or "both"
    relayout: str = "none"


class Arrangement:
    """Everything that follows from a config. Shared memory holds the two rings, the store buffers, then barriers."""

    def __init__(self, problem: ConvProblem, target: Target, config: WgmmaConfig) -> None:
        self.teams, self.parts_m, parts_n = SCHEDULES[config.schedule]
        self.warpgroups = self.teams * self.parts_m * parts_n
        self.feed = Feed.of(problem, config.load == "planar")
        self.threads = 128 * self.warpgroups + self.feed.threads
        self.warpgroup_m, self.warpgroup_n = config.tile_m // self.parts_m, config.tile_n // parts_n
        self.steps = ceil_div(problem.c, self.feed.terms) * problem.taps
        self.persistent = config.store != "staged"
        # The epilogue operand that TMA brings into the store buffers, if any.
        self.residual = next(iter(pixel_operands(problem)), None) if config.store == "tma" else None
        self.piece_side, result_bytes = conv_maps.piece_columns(problem), problem.output.dtype.size_bytes
        pixels = self.piece_side if problem.output.is_planar else min(self.warpgroup_m, self.piece_side)
        self.piece_bytes = pixels * 64 * result_bytes
        self._cut_into_tiles(problem, target, config)
        self._divide_shared_memory(target, config)

    def _cut_into_tiles(self, problem: ConvProblem, target: Target, config: WgmmaConfig) -> None:
        self.patch, row_bytes = config.load == "patch", self.feed.row_bytes
        self.patch_width, self.patch_height = (
            conv_maps.PATCH_STRIP * self.parts_m,
            self.warpgroup_m // conv_maps.PATCH_STRIP,
        )
        self.patches_across = ceil_div(problem.width.outputs, self.patch_width)
        self.patches_down = ceil_div(problem.height.outputs, self.patch_height)
        if self.patch:
            tiles_m = problem.input.shape[0] * self.patches_down * self.patches_across
            self.slab_bytes = math.prod(conv_maps.patch_sides(problem, self.patch_width, self.patch_height)) * row_bytes
        elif config.load == "planar":
            self.patches_across = ceil_div(problem.height.size * problem.width.size, config.tile_m)
            tiles_m = problem.input.shape[0] * self.patches_across
            self.slab_bytes = self.parts_m * round_up(self.warpgroup_m, self.feed.terms) * row_bytes
        else:
            tiles_m, self.slab_bytes = ceil_div(problem.pixels, config.tile_m), config.tile_m * row_bytes
        self.slab_steps = problem.taps if self.patch else 1
        self.slabs = self.steps // self.slab_steps

        columns = ceil_div(problem.k, config.tile_n) * problem.groups
        self.tiles = tiles_m * columns * problem.phases
        slots = target.sm_count * config.blocks_per_sm
        if config.keep_filters:
            slots = max(slots // columns, 1) * columns
        slots = slots // problem.phases * problem.phases or slots
        self.blocks = min(self.tiles, slots) if self.persistent else self.tiles

    def _divide_shared_memory(self, target: Target, config: WgmmaConfig) -> None:
        self.slab_pitch = round_up(self.slab_bytes, SWIZZLE_PERIOD_BYTES)
        self.filter_bytes = config.tile_n * self.feed.row_bytes
        slab_stage, filter_stage = self.feed.copies * self.slab_pitch, self.feed.copies * self.filter_bytes
        side = self.piece_side
        self.store_rows = self.warpgroup_m if self.warpgroup_m <= side else math.gcd(self.warpgroup_m, side)
        by_tma = config.store == "tma"
        buffer_bytes = self.warpgroups * self.piece_bytes if self.persistent else 0
        budget = target.shared_bytes_for(config.blocks_per_sm) - BARRIER_BYTES

        # A short reduction is bound by its stores, and gives them more room; a long one needs it for the rings.
        self.store_buffers = 3 if by_tma and self.steps <= 4 else 2
        if self.residual is not None:
            self.store_buffers = self.warpgroup_n // 64 * ceil_div(self.warpgroup_m, side)
        room = budget - self.store_buffers * buffer_bytes
        if config.keep_filters:
            self.filter_stages = (
                self.steps if self.steps <= _MAX_STAGE_BARRIERS_BYTES // self.feed.barrier_bytes - MAX_STAGES else 0
            )
            self.pixel_stages = min((room - self.steps * filter_stage) // slab_stage, MAX_STAGES)
        elif self.patch:
            self.pixel_stages = 2
            self.filter_stages = min((room - 2 * slab_stage) // filter_stage, MAX_STAGES)
        else:
            self.pixel_stages = self.filter_stages = min(room // (slab_stage + filter_stage), MAX_STAGES)
        if not self.persistent:  # one tile to a block: stages beyond its loads would stay empty
            slabs = ceil_div(self.slabs, config.split_k)
            self.pixel_stages = min(self.pixel_stages, max(slabs, 2))
            self.filter_stages = min(self.filter_stages, max(slabs * self.slab_steps, 2))

        self.filter_ring = self.pixel_stages * slab_stage
        self.store_buffer = self.filter_ring + self.filter_stages * filter_stage
        if by_tma and self.residual is None:
            self.store_buffers = min((budget - self.store_buffer) // buffer_bytes, _MAX_STORE_BUFFERS)
        staging_bytes = 0 if self.persistent else config.tile_m * staging_pitch(config.tile_n) * 4
        self.pixel_barriers = max(self.store_buffer + self.store_buffers * buffer_bytes, staging_bytes)
        self.filter_barriers = self.pixel_barriers + self.feed.barrier_bytes * self.pixel_stages
        self.residual_barriers = self.filter_barriers + self.feed.barrier_bytes * self.filter_stages
        self.shared_bytes = self.residual_barriers + 8 * self.warpgroups * (self.residual is not None)
        # A stage is released only once the next is in use, so a ring that turns needs two.
        self.fits = (
            self.pixel_barriers <= budget
            and self.pixel_stages >= 2
            and self.filter_stages >= (1 if config.keep_filters else 2)
        )
