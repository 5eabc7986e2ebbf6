"""The configs of the wgmma family, and the traits that follow from one: tiles, pipeline stages and shared memory."""

import math
from functools import cache, lru_cache
from typing import NamedTuple

from convsmith.kernels.codegen.conv_config import has_fill, needs_wide_counts, pixel_operands
from convsmith.kernels.codegen.source import Code, Constants
from convsmith.kernels.core import warp_mma
from convsmith.kernels.gemm.tma import conv_maps
from convsmith.kernels.transforms import wgrad
from convsmith.spec.conv import ConvProblem, WgradProblem
from convsmith.spec.dtype import DType
from convsmith.spec.sizes import ceil_div, least, round_up, typical
from convsmith.spec.target import Feature, Target

SWIZZLE_PERIOD_BYTES = 1024
BARRIER_BYTES = 1024  # for the mbarriers, of 8 bytes each: two or three for a stage, and one for each warpgroup
_MAX_STAGE_BARRIERS_BYTES = 960
MAX_STAGES, _MAX_STORE_BUFFERS, _MAX_ROW_OPERANDS = 12, 4, 2

# schedule: (consumers, a consumer's warpgroups along the pixels, and along the filters)
SCHEDULES = {"single": (1, 1, 1), "halve_m": (1, 2, 1), "halve_n": (1, 1, 2), "pingpong": (2, 1, 1)}

_MAX_ACCUMULATORS_BY_REGISTERS = ((232, 192), (168, 128), (128, 80), (96, 48), (64, 16))
MEMORY_BOUND_FLOPS_PER_BYTE = 130  # in float16: half of where an H100's tensor cores and memory balance
MAX_CLUSTER, MAX_ACCUMULATORS = 8, 128
ROW_LOADS = ("row", "planar_row")
HALO_LOADS = ("patch", *ROW_LOADS)  # one load serves every tap in a plane of the filter
PREFETCHES = ("none", "filters", "both")


def why_unsupported(problem: ConvProblem, target: Target) -> str | None:
    """What rules the family out, in any direction."""
    if not target.has(Feature.WGMMA | Feature.TMA | Feature.CLUSTERS):
        return f"it needs Hopper's wgmma and TMA, which {target.arch} lacks"
    if reason := warp_mma.why_unsupported(problem, target):
        return reason
    if has_fill(problem):
        return "TMA pads with zeros only, not with a zero point"
    return "TMA's coordinates have 32 bits" if needs_wide_counts(problem) else None


def is_memory_bound(problem: ConvProblem) -> bool:
    work = typical(problem.flops) * problem.input.dtype.size_bytes / 2 * (3 if problem.precision == "tf32x3" else 1)
    return work / typical(problem.traffic_bytes) < MEMORY_BOUND_FLOPS_PER_BYTE


@cache
def most_accumulators(registers: int, promotes: bool = False) -> int:
    """From ptxas's reports: a consumer needs 40 registers beside its accumulators, or more if registers are scarce."""
    held = next((most for least, most in _MAX_ACCUMULATORS_BY_REGISTERS if registers >= least), 0)
    return held // 2 if promotes else min(held, MAX_ACCUMULATORS)


class LoadTraits(NamedTuple):
    """How the operands get from TMA to wgmma. It depends on the problem, and hardly on the config."""

    tile_k: int
    row_bytes: int
    copies: int  # in a pipeline stage: the values, and for tf32x3 their remainders
    transforms_pixels: bool  # whether a Tf32Transform rewrites each stage of this operand
    transforms_filters: bool
    transform: str | None  # the other Transform of an input, if any: "border", "row" or "prologue"
    promotes: bool  # whether each k-tile is accumulated apart, and then added in float32

    @classmethod
    @lru_cache(maxsize=64)
    def of(cls, problem: ConvProblem, load: str = "im2col", has_prologue: bool = False) -> "LoadTraits":
        size, is_wgrad = problem.input.dtype.size_bytes, problem.direction == "wgrad"
        planar = load == "planar" or (load == "planar_row" and size == 4)
        tile_k, is_tf32x3 = conv_maps.tile_k(problem, planar), problem.precision == "tf32x3"
        transposed = (planar or is_wgrad, conv_maps.has_transposed_filters(problem) or is_wgrad)
        pixels, filters = (is_tf32x3 or (size == 4 and each) for each in transposed)
        transforms = {
            "border": load == "im2col" and problem.folds_border,
            "row": load == "planar_row" and size == 2,
            "prologue": load in HALO_LOADS and has_prologue,
        }
        transform = next((name for name, is_needed in transforms.items() if is_needed), None)
        one_k_tile = problem.taps == 1 and problem.c <= tile_k and not is_wgrad
        promotes = (is_tf32x3 or problem.input.dtype is DType.float8_e4m3fn) and not one_k_tile
        return cls(tile_k, tile_k * size, 2 if is_tf32x3 else 1, pixels, filters, transform, promotes)

    @property
    def has_transform_warps(self) -> bool:
        return self.transforms_pixels or self.transforms_filters or self.transform is not None

    @property
    def threads(self) -> int:
        """Two producer warps, and perhaps two transform warps."""
        return 128 if self.has_transform_warps else 64

    @property
    def barrier_bytes(self) -> int:
        """The mbarriers of one pipeline stage."""
        return 24 if self.has_transform_warps else 16

    def transformed_bytes(self, pixel_bytes: float, filter_bytes: float) -> tuple[float, float]:
        return pixel_bytes if self.transforms_pixels else 0, filter_bytes if self.transforms_filters else 0

    def constants(self, problem: ConvProblem) -> Constants:
        return {
            "TILE_K": self.tile_k,
            "ROW_BYTES": self.row_bytes,
            "PRECISION": Code(f"Precision::{warp_mma.precision(problem, by_warpgroups=True)}"),
            "PROMOTES": self.promotes,
            "PDL": True,
        }


def row_operands(problem: ConvProblem) -> list[int]:
    """The epilogue operands that have one value for each pixel, as far as row_operands.cuh can take them."""
    is_float = not problem.accumulator_type.is_integer
    indices = (i for i in pixel_operands(problem) if is_float and i < 31 and not problem.operands[i].strides[1])
    return list(indices)[:_MAX_ROW_OPERANDS]


def residual_operands(problem: ConvProblem) -> list[int]:
    """The other epilogue operands that vary by pixel."""
    return [index for index in pixel_operands(problem) if index not in row_operands(problem)]


def padded_channels(c: int, vector: int) -> int:
    """A copy is padded to whole 128-byte rows for TMA, unless that would more than double it."""
    return round_up(c, 8 * vector if 4 * vector < c < 8 * vector else 2 * vector)


def staging_pitch(tile_n: int) -> int:
    """In accumulators. The padding spreads a warp's transposing stores over all banks."""
    return tile_n + 4


class WgmmaConfig(NamedTuple):
    tile_m: int
    tile_n: int
    schedule: str  # a key of SCHEDULES
    load: str  # "im2col", "patch", "row", "planar_row" or "planar"
    store: str  # "tma", "threads" or "staged"
    split_k: int
    blocks_per_sm: int
    keep_filters: bool  # load a block's filters once, for all its tiles
    prefetch: str  # what is prefetched into L2 before the PDL wait: "none", "filters" or "both"
    one_tile: bool = False  # launch a block for each tile, and not a persistent grid; the staged store always does
    relayout: str = "none"


class Fusion(NamedTuple):
    """What a prologue and statistics add to a consumer's work, in instructions for each element."""

    prologue_instructions: int = 0
    prologue_operands: int = 0
    statistics_instructions: int = 0
    prologue_selections: int = 0  # of those instructions, the ones that choose between two images' operands
    prologue_special_clocks: int = 0  # of the special function unit
    summand_instructions: int = 0
    summand_operands: int = 0  # those that vary only by channel
    gathers_rows: bool = False
    pools: bool = False

    @property
    def has_prologue(self) -> bool:
        return self.prologue_instructions > 0

    def registers(self, load: str) -> int:
        """Beside the accumulators: up to 4 channels of each operand, and for a StagePrologue a batch of rows."""
        in_consumer = self.has_prologue and load == "im2col"
        return 16 + 4 * self.prologue_operands if in_consumer else 4 * self.summand_operands


NO_FUSION = Fusion()


class FpropTraits:
    """Everything that follows from a config. Shared memory holds both pipelines, the store's arrays, then mbarriers."""

    def __init__(self, problem: ConvProblem, target: Target, config: WgmmaConfig, has_prologue: bool) -> None:
        self.consumers, self.parts_m, parts_n = SCHEDULES[config.schedule]
        self.warpgroups = self.consumers * self.parts_m * parts_n
        self.loads = LoadTraits.of(problem, config.load, has_prologue)
        self.threads = 128 * self.warpgroups + self.loads.threads
        self.warpgroup_m, self.warpgroup_n = config.tile_m // self.parts_m, config.tile_n // parts_n
        self.k_tiles = ceil_div(problem.c, self.loads.tile_k) * problem.taps
        self.persistent = config.store != "staged"
        # The epilogue operands that TMA brings into the store buffers.
        self.residuals = residual_operands(problem) if config.store == "tma" else []
        self.row_operands = row_operands(problem) if config.store == "tma" else []
        self.subtile_side, result_bytes = conv_maps.subtile_columns(problem), problem.output.dtype.size_bytes
        pixels = self.subtile_side if problem.output.is_planar else min(self.warpgroup_m, self.subtile_side)
        self.subtile_bytes = pixels * 64 * result_bytes
        self._cut_into_tiles(problem, target, config)
        self._divide_shared_memory(target, config)

    def _cut_into_tiles(self, problem: ConvProblem, target: Target, config: WgmmaConfig) -> None:
        self.patch, row_bytes = config.load == "patch", self.loads.row_bytes
        self.patch_width, self.patch_height = (
            conv_maps.PATCH_STRIP * self.parts_m,
            self.warpgroup_m // conv_maps.PATCH_STRIP,
        )
        self.patches_across = ceil_div(problem.width.outputs, self.patch_width)
        self.patches_down = ceil_div(problem.height.outputs, self.patch_height)
        if self.patch:
            tiles_m = problem.input.shape[0] * problem.depth.outputs * self.patches_down * self.patches_across
            self.pixel_bytes = (
                math.prod(conv_maps.patch_sides(problem, self.patch_width, self.patch_height)) * row_bytes
            )
        elif config.load in ROW_LOADS:
            self.patches_across = ceil_div(problem.width.outputs, config.tile_m)
            tiles_m = problem.input.shape[0] * self.patches_across
            self.pixel_bytes = math.prod(conv_maps.row_boxes(problem, config.tile_m, config.load)) * row_bytes
        elif config.load == "planar":
            self.patches_across = ceil_div(problem.height.size * problem.width.size, config.tile_m)
            tiles_m = problem.input.shape[0] * self.patches_across
            self.pixel_bytes = self.parts_m * round_up(self.warpgroup_m, self.loads.tile_k) * row_bytes
        else:
            tiles_m, self.pixel_bytes = ceil_div(problem.pixels, config.tile_m), config.tile_m * row_bytes
        self.k_tiles_per_load = problem.height.taps * problem.width.taps if config.load in HALO_LOADS else 1
        self.pixel_loads = self.k_tiles // self.k_tiles_per_load

        columns = ceil_div(problem.k, config.tile_n) * problem.groups
        self.tiles = tiles_m * columns * problem.phases
        slots = target.sm_count * config.blocks_per_sm
        if config.keep_filters:
            slots = max(slots // columns, 1) * columns
        slots = slots // problem.phases * problem.phases or slots
        self.has_one_tile = config.one_tile or not self.persistent
        self.blocks = self.tiles if self.has_one_tile else least(self.tiles, slots)

    def _divide_shared_memory(self, target: Target, config: WgmmaConfig) -> None:
        self.pixel_stage_bytes = round_up(self.pixel_bytes, SWIZZLE_PERIOD_BYTES)
        self.filter_bytes = config.tile_n * self.loads.row_bytes
        pixel_stage, filter_stage = self.loads.copies * self.pixel_stage_bytes, self.loads.copies * self.filter_bytes
        side = self.subtile_side
        self.store_rows = self.warpgroup_m if self.warpgroup_m <= side else math.gcd(self.warpgroup_m, side)
        by_tma = config.store == "tma"
        buffer_bytes = self.warpgroups * self.subtile_bytes if self.persistent else 0
        table_bytes = self.warpgroups * self.warpgroup_m * 4 * len(self.row_operands)
        budget = target.shared_bytes_for(config.blocks_per_sm) - BARRIER_BYTES - table_bytes

        # A short reduction is bound by its stores, and gives them more room. A long one needs it for pipeline stages.
        self.store_buffers = 3 if by_tma and self.k_tiles <= 4 else 2
        if self.residuals:
            self.store_buffers = len(self.residuals) * self.warpgroup_n // 64 * ceil_div(self.warpgroup_m, side)
        room = budget - self.store_buffers * buffer_bytes
        if config.keep_filters:
            self.filter_stages = (
                self.k_tiles
                if self.k_tiles <= _MAX_STAGE_BARRIERS_BYTES // self.loads.barrier_bytes - MAX_STAGES
                else 0
            )
            self.pixel_stages = min((room - self.k_tiles * filter_stage) // pixel_stage, MAX_STAGES)
        elif config.load in HALO_LOADS:
            # With a third stage, a load, a transform and the multiplication all overlap.
            is_rewritten = config.load == "planar_row" or self.loads.transform is not None
            self.pixel_stages = 3 if is_rewritten and room >= 3 * pixel_stage + 4 * filter_stage else 2
            self.filter_stages = min((room - self.pixel_stages * pixel_stage) // filter_stage, MAX_STAGES)
        else:
            self.pixel_stages = self.filter_stages = min(room // (pixel_stage + filter_stage), MAX_STAGES)
        own_loads = ceil_div(self.pixel_loads, config.split_k)
        own_k_tiles = own_loads * self.k_tiles_per_load
        # With a stage for every load of its one tile, a block never has to release any.
        self.is_resident = (
            self.has_one_tile
            and own_loads * pixel_stage + own_k_tiles * filter_stage <= room
            and (own_loads + own_k_tiles) * self.loads.barrier_bytes <= _MAX_STAGE_BARRIERS_BYTES
        )
        if self.is_resident:
            self.pixel_stages, self.filter_stages = own_loads, own_k_tiles
        elif self.has_one_tile:  # stages beyond its loads would stay empty
            self.pixel_stages = min(self.pixel_stages, max(own_loads, 2))

        self.filter_offset = self.pixel_stages * pixel_stage
        self.store_offset = self.filter_offset + self.filter_stages * filter_stage
        if by_tma and not self.residuals:
            self.store_buffers = min((budget - self.store_offset) // buffer_bytes, _MAX_STORE_BUFFERS)
        staging_bytes = 0 if self.persistent else config.tile_m * staging_pitch(config.tile_n) * 4
        self.row_tables = max(self.store_offset + self.store_buffers * buffer_bytes, staging_bytes)
        self.pixel_barriers = self.row_tables + table_bytes
        self.filter_barriers = self.pixel_barriers + self.loads.barrier_bytes * self.pixel_stages
        self.residual_barriers = self.filter_barriers + self.loads.barrier_bytes * self.filter_stages
        self.shared_bytes = self.residual_barriers + (8 * self.warpgroups if self.residuals else 0)
        # A stage is released only once the next is in use, so a pipeline that is refilled needs two.
        has_stages = self.pixel_stages >= 2 and self.filter_stages >= (1 if config.keep_filters else 2)
        self.fits = self.row_tables <= budget and (has_stages or self.is_resident)


class WgmmaWgradConfig(NamedTuple):
    tile_m: int  # filters
    tile_n: int  # weights of each filter, in boxes of 64 channels at one tap
    warpgroups: int  # that divide those boxes
    split_k: int
    cluster: int  # how many of the splits add their accumulators through distributed shared memory
    blocks_per_sm: int
    prefetch: bool  # whether the operands are prefetched into L2 before the PDL wait
    relayout: str = "none"


def wgrad_pitch(problem: WgradProblem) -> int:
    """The columns of the result for each tap: its channels, padded to whole boxes."""
    return round_up(problem.c, conv_maps.tile_k(problem))


def wgrad_tiles(problem: WgradProblem, tile_m: int, tile_n: int) -> int:
    columns = ceil_div(problem.taps * wgrad_pitch(problem), tile_n)
    return ceil_div(wgrad.filters_of(problem), tile_m) * columns * problem.groups


class WgradTraits:
    """Everything that follows from a config. Shared memory holds both pipelines, and then their mbarriers."""

    def __init__(self, problem: WgradProblem, target: Target, config: WgmmaWgradConfig) -> None:
        self.loads = loads = LoadTraits.of(problem)
        self.threads = 128 * config.warpgroups + loads.threads
        self.registers = target.registers_for(config.blocks_per_sm, self.threads)
        self.tiles = wgrad_tiles(problem, config.tile_m, config.tile_n)
        self.k_tiles = ceil_div(problem.pixels, loads.tile_k)
        self.splits = config.split_k // config.cluster  # that reach global memory
        self.direct = wgrad.is_direct(problem, wgrad_pitch(problem), self.splits)
        self.pixel_bytes = round_up(config.tile_m, loads.tile_k) * loads.row_bytes
        self.filter_bytes = config.tile_n * loads.row_bytes
        self.stage_bytes = loads.copies * (self.pixel_bytes + self.filter_bytes)
        budget = target.shared_bytes_for(config.blocks_per_sm) - BARRIER_BYTES
        useful = min(max(ceil_div(self.k_tiles, config.split_k), 2), MAX_STAGES)
        self.stages = min(budget // self.stage_bytes, useful)
        # The staged store writes the accumulators over the stages.
        self.barriers = max(self.stages * self.stage_bytes, config.tile_m * staging_pitch(config.tile_n) * 4)
        self.fits = self.stages >= 2 and self.barriers <= budget
