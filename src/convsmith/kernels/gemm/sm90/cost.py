"""The wgmma family's cost model."""

from functools import lru_cache
from typing import NamedTuple

from convsmith.kernels.core import warp_mma
from convsmith.kernels.costs import costs_of, soft_max
from convsmith.kernels.epilogue.epilogue import pixel_vector
from convsmith.kernels.gemm.sm90.config import Arrangement, WgmmaConfig
from convsmith.kernels.gemm.tma import conv_maps
from convsmith.program.sizes import ceil_div
from convsmith.spec.conv import ConvProblem
from convsmith.spec.target import Target


class Costs(NamedTuple):
    """In clocks, unless named otherwise."""

    launch_us: float
    multiply: float  # relative to the tensor cores' peak
    sustained: float  # likewise, when every SM multiplies and power sets the pace
    operand_bytes_per_clock: float  # of shared memory, read by wgmma
    load_bytes_per_clock: float  # into one SM
    l2_bytes_per_clock: float  # for each SM, when all load at once
    split_row: float  # how much longer TMA takes over a row that is not one line of L2
    partial_row: float  # and longer still, if it fills a part with zeros
    short_row: float  # what a row takes of the time that its shortness might have saved
    refined_bytes_per_clock: float  # by one warp
    promotion_latency: float
    promotion_per_sum: float
    load_latency: float
    step_latency: float  # of a warpgroup's waits and releases
    instruction_latency: float
    tile_latency: float
    tma_store_per_sum: float
    lone_store_per_sum: float  # more, if the result does not have 16 bits
    staged_store_per_sum: float
    thread_store: float  # of a store instruction, where TMA does not write the result
    remote_per_sum: float
    cluster_latency: float
    cluster_latency_per_rank: float
    cluster_latency_per_part: float
    sharing_an_sm: float  # a block that starts beside another of its grid
    memory: float  # relative to a plain copy
    step_sharpness: float
    total_sharpness: float


class ClusterCosts(NamedTuple):
    sms_per_gpc: int  # a cluster's blocks need SMs of one GPC, which leaves some idle; an H100's have 16 or 18
    # L2 serves blocks faster that read the same filters at the same time, and those in different phases do not.
    phased_l2: float


def usable_sms(target: Target, cluster: int) -> int:
    sms, gpc = target.sm_count, costs_of(target, "clusters", ClusterCosts).sms_per_gpc
    return sms if cluster <= 2 else (sms // gpc) * (gpc // cluster) * cluster * 15 // 16 or sms


@lru_cache(maxsize=1024)
def _busiest_share(problem: ConvProblem, tiles: int) -> float:
    """The taps of so many phases in turn, from the longest on, relative to as many of the longest."""
    if not problem.phased:
        return 1
    rounds, rest = divmod(tiles, problem.phases)
    down, across = (
        [len(axis.taps_of(i)) for i in range(min(axis.phases, 64))] for axis in (problem.height, problem.width)
    )
    taps = sorted((r * s for r in down for s in across), reverse=True)
    return (rounds * problem.phases * problem.busy + sum(taps[:rest]) / problem.taps) / tiles


def estimate(problem: ConvProblem, target: Target, config: WgmmaConfig, layout: Arrangement) -> float:
    costs, split_k = costs_of(target, "wgmma", Costs), config.split_k
    sms = usable_sms(target, split_k)
    tiles_on_sm = ceil_div(layout.tiles * split_k, sms)
    steps = ceil_div(layout.slabs, split_k) * layout.slab_steps * _busiest_share(problem, tiles_on_sm)
    blocks_on_sm = min(ceil_div(layout.blocks * split_k, sms), config.blocks_per_sm)
    together = min(tiles_on_sm, blocks_on_sm * layout.teams)

    feed, slice_terms = layout.feed, warp_mma.slice_terms(problem)
    chunks, overlaps = ceil_div(problem.c, feed.terms), problem.c > feed.terms and problem.c % slice_terms == 0
    slices = ceil_div(problem.c, slice_terms) / chunks if overlaps or chunks == 1 else feed.terms / slice_terms
    slices *= warp_mma.passes(problem, target, by_warpgroups=True)
    sums = layout.warpgroup_m * layout.warpgroup_n / 128
    instructions = config.tile_n // 64 * layout.parts_m * slices
    multiply = instructions * 64 * layout.warpgroup_m * 16 / target.rates.tensor_macs
    operand_bytes = instructions * (64 + layout.warpgroup_m) * 32
    loads = (layout.slab_bytes / layout.slab_steps, layout.filter_bytes / (tiles_on_sm if config.keep_filters else 1))
    loaded_bytes = sum(loads) * (1 + costs.short_row * (conv_maps.ROW_BYTES / feed.row_bytes - 1))
    # A warpgroup that promotes its sums leaves the tensor cores idle meanwhile, unless another is at work.
    alone = costs.multiply * multiply / (layout.warpgroups // layout.teams)
    promoting = feed.promotes * (alone + costs.promotion_latency + costs.promotion_per_sum * sums)
    if problem.c % feed.terms:
        loaded_bytes *= costs.split_row + (not overlaps) * costs.partial_row / chunks
    l2_bytes_per_clock = costs.l2_bytes_per_clock * (
        costs_of(target, "clusters", ClusterCosts).phased_l2 if problem.phased else 1
    )
    ahead = (layout.pixel_stages - 1) * layout.slab_steps
    if not config.keep_filters:
        ahead = min(ahead, layout.filter_stages - 1)
    step = soft_max(
        costs.step_sharpness,
        costs.multiply * multiply,
        max(promoting, max(feed.refined_bytes(*loads)) / costs.refined_bytes_per_clock) / blocks_on_sm,
        operand_bytes / costs.operand_bytes_per_clock,
        loaded_bytes / costs.load_bytes_per_clock,
        loaded_bytes * min(layout.tiles * split_k / sms, 1) / l2_bytes_per_clock,
        (steps * tiles_on_sm > ahead + 1) * costs.load_latency / ahead / blocks_on_sm,
        (costs.step_latency + costs.instruction_latency * slices * layout.warpgroup_n / 64) / blocks_on_sm,
    )

    per_sum = costs.tma_store_per_sum if layout.persistent else costs.staged_store_per_sum
    per_sum += costs.lone_store_per_sum * (layout.persistent and problem.output.dtype.size_bytes != 2)
    if config.store != "tma":
        result = problem.output if layout.patch else problem.output.flattened()
        width = result.vector_width(1, problem.k) if problem.phased or not result.is_planar else pixel_vector(result)
        per_sum += (
            costs.thread_store * (1 / width - (not layout.persistent) / 8) * (1 + layout.patch * result.is_planar)
        )
    finish = costs.tile_latency + sums * per_sum
    if layout.residual is not None:  # it is asked for when the tile begins
        finish += sums * per_sum + max(costs.load_latency - steps * step, 0) * (tiles_on_sm > together)
    if split_k > 1:
        remote_sums = config.tile_m * config.tile_n / 128
        finish += costs.cluster_latency_per_part * layout.parts_m
        finish += costs.cluster_latency + costs.cluster_latency_per_rank * split_k + costs.remote_per_sum * remote_sums
    # The last tile's epilogue hides behind nothing; the others hide behind a neighbour's multiplication, if any.
    tile = max(steps * step, (steps * step + finish) / together)
    clocks = (tiles_on_sm - 1) * tile + steps * step + finish + costs.sharing_an_sm * (blocks_on_sm - 1)
    if config.store == "staged":
        clocks += (ceil_div(tiles_on_sm, blocks_on_sm) - 1) * 2 * costs.load_latency

    clocks_per_us = target.rates.clock_ghz * 1e3
    return costs.launch_us + soft_max(
        costs.total_sharpness,
        clocks / clocks_per_us,
        costs.sustained * layout.tiles * layout.steps * problem.busy * multiply / target.sm_count / clocks_per_us,
        costs.memory * problem.traffic_bytes / (target.rates.memory_gb_per_s * 1e3),
    )
