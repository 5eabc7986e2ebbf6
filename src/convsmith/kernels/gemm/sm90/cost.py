"""The cost models of the wgmma family. A k-tile takes as long as its slowest resource, and an epilogue follows."""

import math
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from convsmith.kernels.core import warp_mma
from convsmith.kernels.costs import costs_of, soft_max
from convsmith.kernels.epilogue import cost as arithmetic
from convsmith.kernels.epilogue.epilogue import pixel_vector
from convsmith.kernels.gemm.sm90.config import (
    NO_FUSION,
    FpropTraits,
    Fusion,
    WgmmaConfig,
    WgmmaWgradConfig,
    WgradTraits,
    wgrad_pitch,
)
from convsmith.kernels.gemm.tma import conv_maps
from convsmith.kernels.transforms import wgrad
from convsmith.spec.conv import ConvProblem, WgradProblem
from convsmith.spec.sizes import ceil_div
from convsmith.spec.target import Target

_TRANSFORM_THREADS = 64
_FEW_FILTERS = 64  # as many as one wgmma instruction takes
_FLOOR_SHARPNESS = 12  # nearly a plain maximum, but the configs that meet the floor keep their order


class FpropCosts(NamedTuple):
    """In clocks, unless named otherwise."""

    launch_us: float
    multiply: float  # the time of wgmma, relative to the tensor cores' peak
    sustained: float  # the same, when every SM multiplies and the power limit sets the clock
    operand_bytes_per_clock: float  # that wgmma reads from shared memory
    load_bytes_per_clock: float  # into one SM
    l2_bytes_per_clock: float  # for each SM, when all load at once
    split_row: float  # the factor on TMA's time for a row that is not one line of L2
    partial_row: float  # added to that factor, if TMA fills a part of the row with zeros
    short_row: float  # the fraction of a row's missing bytes that TMA spends time on anyway
    transformed_bytes_per_clock: float  # by one Tf32Transform warp
    promotion_latency: float
    promotion_per_accumulator: float
    load_latency: float
    k_tile_latency: float  # of a warpgroup's waits and releases
    instruction_latency: float
    tile_latency: float
    tma_store_per_accumulator: float
    lone_store_per_accumulator: float  # added if the result does not have 16 bits, and so cannot use stmatrix
    staged_store_per_accumulator: float
    thread_store: float  # of one store instruction, where TMA does not store the result
    remote_per_accumulator: float  # read through distributed shared memory
    cluster_latency: float
    cluster_latency_per_rank: float
    cluster_latency_per_part: float
    sharing_an_sm: float  # the delay of a block that starts beside another of its grid
    memory: float  # relative to a plain copy
    k_tile_sharpness: float  # see soft_max
    total_sharpness: float


class WgradCosts(NamedTuple):
    """The names mean what they do in FpropCosts."""

    launch_us: float
    multiply: float
    operand_bytes_per_clock: float
    load_bytes_per_clock: float
    l2_bytes_per_clock: float
    repeated_load: float  # the share of L2's time for a byte that another SM of the GPC loads too
    partial_row: float  # the factor on TMA's time for rows that are not whole lines of L2
    transformed_bytes_per_clock: float
    load_latency: float
    k_tile_latency: float
    store_per_accumulator: float
    remote_per_accumulator: float
    cluster_latency: float
    prologue_issue: float  # of one instruction
    prologue_latency: float  # of a k-tile's fragments, and of the wait for the previous one
    reduction: float  # the factor on the usual estimate for the split-K reduction launch
    memory: float
    k_tile_sharpness: float
    total_sharpness: float


class ResidentCosts(NamedTuple):
    """Each of these replaces its namesake in FpropCosts, if a block's pipelines hold its whole reduction."""

    launch_us: float
    k_tile_latency: float
    l2_bytes_per_clock: float


class ClusterCosts(NamedTuple):
    sms_per_gpc: int  # a cluster needs SMs of one GPC, which leaves some idle; an H100's GPCs have 16 or 18
    # The factor on L2's bandwidth in a phased dgrad. L2 is faster for blocks that read the same filters at the same
    # time, and blocks in different phases do not.
    phased_l2: float
    window_bytes_per_clock: float  # for each SM: what L2 delivers of pixels that no other block reads at the same time


class FusionCosts(NamedTuple):
    """In clocks."""

    prologue_issue: float  # of one instruction, when each scheduler has a single warp to issue from
    prologue_throughput: float  # the same, however many warps it has
    prologue_latency: float  # of a k-tile's loads of operands, its fence and its barrier
    prologue_serial: float  # the share of a prologue's time that does not overlap with the rest of a k-tile
    statistics_issue: float  # of one instruction
    summand_issue: float  # of one instruction that computes what is summed, as for a norm's gradient
    statistics_latency: float  # of an atom's shuffles and stores
    statistics_serial: float  # the share of those two that no other tile's work can hide
    pool_per_accumulator: float  # of the maxima and the stores
    row_combining: float  # the factor on the usual estimate for the small launch that combines the slices of rows
    row_operand_issue: float  # for each operand and accumulator; the table's reads compete with those of wgmma
    row_operand_hidden_by: float  # the length of a mainloop from which on those reads cost nothing


class TransformCosts(NamedTuple):
    """In clocks, for the two warps that rewrite an input of 16 or 8 bits."""

    latency: float  # of each stage
    prologue_issue: float  # of one instruction
    prologue_special: float  # the factor on the time of the special function unit
    transposed_bytes_per_clock: float
    border_latency: float  # of a stage's loads from global memory
    border_per_row: float  # of a thread
    further_block: float  # what each further block of an SM adds to the rate; their warps share two schedulers
    serial: float  # the share of a transform's time by which it delays the consumers


def _transform_clocks(target: Target, transform: str, stage_bytes: int, rows: int, fusion: Fusion) -> float:
    """For one stage."""
    costs = costs_of(target, "wgmma_transform", TransformCosts)
    if transform == "border":
        return costs.border_latency + costs.border_per_row * ceil_div(rows, _TRANSFORM_THREADS)
    if transform == "row":
        return costs.latency + stage_bytes / costs.transposed_bytes_per_clock
    issue = costs.prologue_issue * (fusion.prologue_instructions - fusion.prologue_selections)
    per_element = max(issue, costs.prologue_special * fusion.prologue_special_clocks)
    return costs.latency + per_element * stage_bytes / 2 / _TRANSFORM_THREADS


def usable_sms(target: Target, cluster: int) -> int:
    sms, gpc = target.sm_count, costs_of(target, "clusters", ClusterCosts).sms_per_gpc
    return sms if cluster <= 2 else (sms // gpc) * (gpc // cluster) * cluster * 15 // 16 or sms


@lru_cache(maxsize=1024)
def _busiest_fraction(problem: ConvProblem, tiles: int) -> float:
    """The taps of an SM that takes so many phases in turn, longest first, relative to as many of the longest phase."""
    if not problem.phased:
        return 1
    rounds, rest = divmod(tiles, problem.phases)
    along = ([len(axis.taps_of(i)) for i in range(min(axis.phases, 64))] for axis in problem.axes)
    taps = sorted(map(math.prod, product(*along)), reverse=True)
    return (rounds * problem.phases * problem.tap_fraction + sum(taps[:rest]) / problem.taps) / tiles


@lru_cache(maxsize=64)
def _reread_bytes(problem: ConvProblem, target: Target) -> float:
    """Tiles in the order of the pixels return to a plane for each tap along the depth. It may have left L2 by then."""
    depth = problem.depth.sub_conv
    plane_bytes = problem.input.distinct_bytes / max(problem.input.shape[0] * depth.size, 1)
    if depth.extent * plane_bytes < target.l2_bytes / 2:
        return 0
    return max(depth.taps / depth.stride - 1, 0) * problem.input.distinct_bytes


@lru_cache(maxsize=64)
def _im2col_floor_us(problem: ConvProblem, target: Target) -> float:
    """The im2col load reads each pixel from L2 once for each tap. With few filters, nothing else takes as long.

    The other terms cover a layer that has strides or more filters, and phases share their pixels.
    """
    if problem.k > _FEW_FILTERS or problem.phased or any(axis.stride > 1 for axis in problem.axes):
        return 0
    window_bytes = problem.flops / 2 / problem.k * problem.input.dtype.size_bytes
    bytes_per_clock = costs_of(target, "clusters", ClusterCosts).window_bytes_per_clock * target.sm_count
    return window_bytes / (bytes_per_clock * target.rates.clock_ghz * 1e3)


def _store_clocks(problem: ConvProblem, costs: FpropCosts, config: WgmmaConfig, traits: FpropTraits) -> float:
    """For each of a thread's accumulators."""
    clocks = costs.tma_store_per_accumulator if traits.persistent else costs.staged_store_per_accumulator
    if traits.persistent and problem.output.dtype.size_bytes != 2:
        clocks += costs.lone_store_per_accumulator
    if config.store != "tma":
        result = problem.output if traits.patch else problem.output.flattened()
        width = result.vector_width(1, problem.k) if problem.phased or not result.is_planar else pixel_vector(result)
        stores = 1 / width - (0 if traits.persistent else 1 / 8)  # the staged store's constant includes vectors of 8
        clocks += costs.thread_store * stores * (2 if traits.patch and result.is_planar else 1)
    return clocks


def estimate_fprop(
    problem: ConvProblem, target: Target, config: WgmmaConfig, traits: FpropTraits, fusion: Fusion = NO_FUSION
) -> float:
    costs, split_k, loads = costs_of(target, "wgmma", FpropCosts), config.split_k, traits.loads
    if traits.is_resident:
        costs = costs._replace(**costs_of(target, "wgmma_resident", ResidentCosts)._asdict())
    sms = usable_sms(target, split_k)
    tiles_on_sm = ceil_div(traits.tiles * split_k, sms)
    k_tiles = ceil_div(traits.pixel_loads, split_k) * traits.k_tiles_per_load * _busiest_fraction(problem, tiles_on_sm)
    blocks_on_sm = min(ceil_div(traits.blocks * split_k, sms), config.blocks_per_sm)
    concurrent_tiles = min(tiles_on_sm, blocks_on_sm * traits.consumers)

    # The tensor cores' work in one k-tile.
    k_block, channel_tiles = warp_mma.k_block(problem), ceil_div(problem.c, loads.tile_k)
    overlaps = problem.c > loads.tile_k and problem.c % k_block == 0  # see KTile in tma/load.cuh
    skips_padding = overlaps or channel_tiles == 1
    k_blocks = ceil_div(problem.c, k_block) / channel_tiles if skips_padding else loads.tile_k / k_block
    k_blocks *= warp_mma.passes(problem, target, by_warpgroups=True)
    accumulators = traits.warpgroup_m * traits.warpgroup_n / 128
    instructions = config.tile_n // 64 * traits.parts_m * k_blocks
    multiply = instructions * 64 * traits.warpgroup_m * 16 / target.rates.tensor_macs
    operand_bytes = instructions * (64 + traits.warpgroup_m) * 32
    promoting = 0.0
    if loads.promotes:  # the tensor cores are idle meanwhile, unless another warpgroup uses them
        alone = costs.multiply * multiply / (traits.warpgroups // traits.consumers)
        promoting = alone + costs.promotion_latency + costs.promotion_per_accumulator * accumulators

    # Its loads.
    pixel_bytes = traits.pixel_bytes / traits.k_tiles_per_load
    filter_bytes = traits.filter_bytes / (tiles_on_sm if config.keep_filters else 1)
    loaded_bytes = (pixel_bytes + filter_bytes) * (1 + costs.short_row * (conv_maps.ROW_BYTES / loads.row_bytes - 1))
    if problem.c % loads.tile_k:
        loaded_bytes *= costs.split_row + (0 if overlaps else costs.partial_row / channel_tiles)
    l2_bytes_per_clock = costs.l2_bytes_per_clock
    if problem.phased:
        l2_bytes_per_clock *= costs_of(target, "clusters", ClusterCosts).phased_l2
    in_flight = (traits.pixel_stages - 1) * traits.k_tiles_per_load
    if not config.keep_filters:
        in_flight = min(in_flight, traits.filter_stages - 1)
    refills = not traits.is_resident and k_tiles * tiles_on_sm > in_flight + 1
    transforming = max(loads.transformed_bytes(pixel_bytes, filter_bytes)) / costs.transformed_bytes_per_clock

    k_tile = soft_max(
        costs.k_tile_sharpness,
        costs.multiply * multiply,
        max(promoting, transforming) / blocks_on_sm,
        operand_bytes / costs.operand_bytes_per_clock,
        loaded_bytes / costs.load_bytes_per_clock,
        loaded_bytes * min(traits.tiles * split_k / sms, 1) / l2_bytes_per_clock,
        costs.load_latency / in_flight / blocks_on_sm if refills else 0,
        (costs.k_tile_latency + costs.instruction_latency * k_blocks * traits.warpgroup_n / 64) / blocks_on_sm,
    )
    first_transform = 0.0
    if loads.transform:
        first_transform = _transform_clocks(target, loads.transform, traits.pixel_bytes, config.tile_m, fusion)
        rewriting = first_transform / traits.k_tiles_per_load
        own = costs_of(target, "wgmma_transform", TransformCosts)
        k_tile += own.serial * rewriting
        # A stage is loaded, rewritten and multiplied before it can be loaded again.
        round_trip = (costs.load_latency / traits.k_tiles_per_load + rewriting + k_tile) / traits.pixel_stages
        rate = 1 + own.further_block * (blocks_on_sm - 1)
        k_tile = soft_max(_FLOOR_SHARPNESS, k_tile, rewriting / rate, round_trip / blocks_on_sm)
    elif fusion.has_prologue:
        more = costs_of(target, "wgmma_fusion", FusionCosts)
        issue = fusion.prologue_instructions * config.tile_m * loads.tile_k / 128
        warpgroups = traits.warpgroups // traits.consumers
        rewriting = max(
            more.prologue_throughput * issue,
            (more.prologue_issue * issue / warpgroups + more.prologue_latency) / blocks_on_sm,
        )
        k_tile = more.prologue_serial * rewriting + soft_max(
            costs.k_tile_sharpness, k_tile, (1 - more.prologue_serial) * rewriting
        )
    mainloop = k_tiles * k_tile
    if (
        problem.folds_border and config.load != "im2col"
    ):  # a tile at the edge of a plane waits for its border as it would for a prologue
        counts = (traits.patches_down, traits.patches_across) if traits.patch else (traits.patches_across,)
        inside = math.prod(max(count - 2, 0) / count for count in counts)
        waits = (1 - inside) * k_tiles / traits.k_tiles_per_load / concurrent_tiles
        mainloop += waits * costs_of(target, "wgmma_fusion", FusionCosts).prologue_latency

    storing = accumulators * _store_clocks(problem, costs, config, traits)
    if fusion.pools:
        storing = accumulators * costs_of(target, "wgmma_fusion", FusionCosts).pool_per_accumulator
    epilogue = costs.tile_latency + storing
    if traits.residuals:  # their loads are issued when the tile begins
        epilogue += len(traits.residuals) * storing + (
            max(costs.load_latency - mainloop, 0) if tiles_on_sm > concurrent_tiles else 0
        )
    if traits.row_operands:
        more = costs_of(target, "wgmma_fusion", FusionCosts)
        reading = more.row_operand_issue * len(traits.row_operands) * accumulators
        mainloop += min(reading, max(more.row_operand_hidden_by - mainloop, 0))
    factors, computing = costs_of(target, "epilogue", arithmetic.Costs), 0.0
    if per_accumulator := arithmetic.epilogue_clocks(problem.epilogue) / split_k:
        epilogue += factors.wgmma_tile_latency + factors.wgmma_alone * per_accumulator * accumulators
        atoms = ceil_div(problem.k, 64) / ceil_div(problem.k, config.tile_n)  # of a tile, without the empty ones
        computing = factors.wgmma_shared * per_accumulator * atoms * config.tile_m / 2
        computing += factors.wgmma_tile_issue * traits.warpgroups / traits.consumers
    if fusion.statistics_instructions:
        more = costs_of(target, "wgmma_fusion", FusionCosts)
        gathering = more.statistics_issue * fusion.statistics_instructions * accumulators
        gathering += more.summand_issue * fusion.summand_instructions * accumulators
        gathering += 0 if fusion.gathers_rows else more.statistics_latency * traits.warpgroup_n / 64
        mainloop += more.statistics_serial * gathering * traits.warpgroups / traits.consumers
        epilogue += (1 - more.statistics_serial) * gathering
    if split_k > 1:
        reading = costs.remote_per_accumulator * (config.tile_m * config.tile_n / 128)
        epilogue += costs.cluster_latency_per_part * traits.parts_m
        epilogue += costs.cluster_latency + costs.cluster_latency_per_rank * split_k + reading

    # The last tile's epilogue is exposed. The others hide behind the mainloop of a concurrent tile, if there is one.
    tile = max(mainloop, (mainloop + epilogue) / concurrent_tiles)
    tile = max(tile, computing) + factors.wgmma_serial * min(tile, computing)
    clocks = (tiles_on_sm - 1) * tile + mainloop + max(epilogue, computing) + costs.sharing_an_sm * (blocks_on_sm - 1)
    clocks += first_transform * (ceil_div(tiles_on_sm, blocks_on_sm) if traits.has_one_tile else 1)
    if traits.has_one_tile:
        clocks += (ceil_div(tiles_on_sm, blocks_on_sm) - 1) * 2 * costs.load_latency

    clocks_per_us = target.rates.clock_ghz * 1e3
    sustained = costs.sustained * traits.tiles * traits.k_tiles * problem.tap_fraction * multiply / target.sm_count
    traffic_bytes = problem.traffic_bytes + (0 if traits.patch else _reread_bytes(problem, target))
    traffic_bytes -= 3 / 4 * problem.output.distinct_bytes if fusion.pools else 0
    memory_us = costs.memory * traffic_bytes / (target.rates.memory_gb_per_s * 1e3)
    busy_us = soft_max(costs.total_sharpness, clocks / clocks_per_us, sustained / clocks_per_us, memory_us)
    if config.load == "im2col":
        busy_us = soft_max(_FLOOR_SHARPNESS, busy_us, _im2col_floor_us(problem, target))
    return costs.launch_us + busy_us


def wgrad_swizzle(problem: WgradProblem, target: Target, config: WgmmaWgradConfig) -> tuple[int, float]:
    """Chooses the threadblock swizzle with which the blocks of a GPC load the fewest distinct bytes.

    It also returns the share of their loaded bytes that are distinct.
    """
    rows = ceil_div(wgrad.filters_of(problem), config.tile_m)
    columns = ceil_div(problem.taps * wgrad_pitch(problem), config.tile_n)
    blocks = min(costs_of(target, "clusters", ClusterCosts).sms_per_gpc, rows * columns)

    def distinct(swizzle: int) -> int:
        across = min(ceil_div(blocks, swizzle), columns)
        return ceil_div(blocks, across) * config.tile_m + across * config.tile_n

    swizzle = min((swizzle for swizzle in range(1, blocks + 1) if rows % swizzle == 0), key=distinct)
    return swizzle, distinct(swizzle) / (blocks * (config.tile_m + config.tile_n))


def estimate_wgrad(
    problem: WgradProblem, target: Target, config: WgmmaWgradConfig, traits: WgradTraits, fusion: Fusion = NO_FUSION
) -> float:
    costs, loads = costs_of(target, "wgmma_wgrad", WgradCosts), traits.loads
    blocks, k_tiles = traits.tiles * config.split_k, ceil_div(traits.k_tiles, config.split_k)
    blocks_on_sm = ceil_div(blocks, usable_sms(target, config.cluster))
    concurrent = min(blocks_on_sm, config.blocks_per_sm)

    passes = warp_mma.passes(problem, target, by_warpgroups=True)
    transformed = loads.transformed_bytes(traits.pixel_bytes, traits.filter_bytes)
    operand_bytes = passes * config.tile_n // 64 * (64 + config.tile_m) * loads.row_bytes
    loaded_bytes: float = traits.pixel_bytes + traits.filter_bytes
    if problem.c % loads.tile_k or problem.k % loads.tile_k:
        loaded_bytes *= costs.partial_row
    distinct = wgrad_swizzle(problem, target, config)[1] if config.cluster == 1 else 1  # clusters are scattered
    l2_bytes = loaded_bytes * (distinct + costs.repeated_load * (1 - distinct))
    k_tile = soft_max(
        costs.k_tile_sharpness,
        costs.multiply * passes * config.tile_m * config.tile_n * 64 / target.rates.tensor_macs,
        (operand_bytes + (1 + loads.copies) * sum(transformed)) / costs.operand_bytes_per_clock,
        max(transformed) * loads.copies / costs.transformed_bytes_per_clock / concurrent,
        loaded_bytes / costs.load_bytes_per_clock,
        l2_bytes * min(blocks / target.sm_count, 1) / costs.l2_bytes_per_clock,
        costs.load_latency / (traits.stages - 1) / concurrent if k_tiles > traits.stages else 0,
        costs.k_tile_latency / concurrent,
    )
    if loads.transform:
        rewriting = _transform_clocks(target, loads.transform, traits.filter_bytes, config.tile_n, NO_FUSION)
        rate = 1 + costs_of(target, "wgmma_transform", TransformCosts).further_block * (concurrent - 1)
        k_tile = soft_max(_FLOOR_SHARPNESS, k_tile, rewriting / rate)
    if fusion.has_prologue:
        own_clocks = max(fusion.prologue_instructions - fusion.prologue_selections, fusion.prologue_special_clocks)
        issue = costs.prologue_issue * own_clocks * config.tile_n * loads.tile_k / 128
        alone = (issue / config.warpgroups + costs.prologue_latency) / concurrent
        k_tile = soft_max(costs.k_tile_sharpness, k_tile, max(issue, alone))

    accumulators = config.tile_m * config.tile_n / 128
    epilogue = costs.store_per_accumulator * accumulators / math.sqrt(config.warpgroups * config.cluster)
    if config.cluster > 1:
        epilogue += costs.cluster_latency + costs.remote_per_accumulator * accumulators

    waves, clocks_per_us = ceil_div(blocks_on_sm, concurrent), target.rates.clock_ghz * 1e3
    memory_us = costs.memory * problem.traffic_bytes / (target.rates.memory_gb_per_s * 1e3)
    reduction_us = 0 if traits.direct else wgrad.reduction_us(problem, target, wgrad_pitch(problem), traits.splits)
    return (
        costs.launch_us
        + soft_max(costs.total_sharpness, blocks_on_sm * k_tiles * k_tile / clocks_per_us, memory_us)
        + (waves * epilogue + (waves - 1) * costs.load_latency) / clocks_per_us
        + costs.reduction * reduction_us
    )
