"""The wgmma family's wgrad: the same kernel, on the tiles of tma_wgrad.cuh."""

import math
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from convsmith.kernels.codegen import conv_config
from convsmith.kernels.core import pdl, warp_mma
from convsmith.kernels.costs import costs_of, soft_max
from convsmith.kernels.family import ConvFamily, Pins
from convsmith.kernels.gemm.sm90 import config as sm90
from convsmith.kernels.gemm.sm90.config import MAX_CLUSTER, Feed
from convsmith.kernels.gemm.sm90.cost import usable_sms
from convsmith.kernels.gemm.sm90.wgmma_ptx import wgmma_wrapper
from convsmith.kernels.gemm.tma import conv_maps
from convsmith.kernels.transforms import wgrad
from convsmith.program import parameters as fields
from convsmith.program.program import Program
from convsmith.program.sizes import ceil_div, round_up
from convsmith.spec.conv import GRADIENT, INPUT, WgradProblem
from convsmith.spec.target import Target


class WgmmaWgradConfig(NamedTuple):
    tile_m: int  # filters
    tile_n: int  # weights of each, in bands of 64 channels at one tap
    warpgroups: int  # that divide the bands
    split_k: int
    cluster: int  # blocks of the split that add their sums in shared memory
    blocks_per_sm: int
    prefetch: bool  # ask L2 for the operands while the grid ahead still runs
    relayout: str = "none"


class Costs(NamedTuple):
    """In clocks, unless named otherwise."""

    launch_us: float
    multiply: float  # relative to the tensor cores' peak
    operand_bytes_per_clock: float  # of shared memory, read by wgmma
    load_bytes_per_clock: float  # into one SM
    l2_bytes_per_clock: float  # for each SM, when all load at once
    partial_row: float  # how much longer TMA takes over rows that are not whole lines of L2
    refined_bytes_per_clock: float  # by one warp
    load_latency: float
    step_latency: float
    store_per_sum: float
    remote_per_sum: float
    cluster_latency: float
    summing: float  # relative to the common estimate
    memory: float  # relative to a plain copy
    step_sharpness: float
    total_sharpness: float


_BANDS = ((64, 1), (128, 1), (128, 2), (192, 3), (256, 2))  # (tile_n, warpgroups)
_TILES_M = (16, 32, 64, 128, 192, 256)


def _pitch(problem: WgradProblem) -> int:
    return round_up(problem.c, conv_maps.row_terms(problem))


def _tiles(problem: WgradProblem, tile_m: int, tile_n: int) -> int:
    columns = ceil_div(problem.taps * _pitch(problem), tile_n)
    return ceil_div(wgrad.filters_of(problem), tile_m) * columns * problem.groups


class _Layout:
    """Shared memory holds the two rings, then barriers. The sums are staged over the rings."""

    def __init__(self, problem: WgradProblem, target: Target, config: WgmmaWgradConfig) -> None:
        self.feed = feed = Feed.of(problem)
        self.threads = 128 * config.warpgroups + feed.threads
        self.registers = target.registers_for(config.blocks_per_sm, self.threads)
        self.tiles, self.steps = _tiles(problem, config.tile_m, config.tile_n), ceil_div(problem.pixels, feed.terms)
        self.shares = config.split_k // config.cluster
        self.direct = wgrad.is_direct(problem, _pitch(problem), self.shares)
        self.slab_bytes = round_up(config.tile_m, feed.terms) * feed.row_bytes
        self.filter_bytes = config.tile_n * feed.row_bytes
        self.stage_bytes = feed.copies * (self.slab_bytes + self.filter_bytes)
        budget = target.shared_bytes_for(config.blocks_per_sm) - sm90.BARRIER_BYTES
        useful = min(max(ceil_div(self.steps, config.split_k), 2), sm90.MAX_STAGES)
        self.stages = min(budget // self.stage_bytes, useful)
        self.barriers = max(self.stages * self.stage_bytes, config.tile_m * sm90.staging_pitch(config.tile_n) * 4)
        self.fits = self.stages >= 2 and self.barriers <= budget


def _splits(steps: int, tiles: int, slots: int, cluster: int) -> set[int]:
    """Those that fill the GPU, or most of it; and the cluster alone, which needs no second launch."""
    most = min(slots // tiles, steps // 2, wgrad.MAX_SHARES) // cluster
    return {count * cluster for count in (most, most // 2, int(0 < most < 4 or cluster == 1)) if count}


class WgmmaWgrad(ConvFamily[WgradProblem, WgmmaWgradConfig]):
    name = "wgmma"
    config_type = WgmmaWgradConfig
    forms_addresses = False

    def rejects(self, problem: WgradProblem, target: Target) -> str | None:
        if obstacle := sm90.obstacle(problem, target):
            return obstacle
        if not problem.pixels:
            return "there is nothing to sum"
        if obstacle := conv_maps.obstacle(problem.gradient, problem.k):
            return f"the gradient {obstacle}"
        return (obstacle := conv_maps.window_obstacle(problem)) and f"TMA cannot load the windows: {obstacle}"

    def proposals(self, problem: WgradProblem, target: Target, pins: Pins) -> Iterator[WgmmaWgradConfig]:
        filters, columns = wgrad.filters_of(problem), problem.taps * _pitch(problem)
        tiles_m = [side for side in _TILES_M if min(filters, 64) <= side < max(1.5 * filters, 2 * min(filters, 64), 17)]
        bands = [row for row in _BANDS if pins or row[0] <= max(columns, 64)]
        (prefetched,) = pins.among("prefetch", [sm90.streams(problem) or problem.traffic_bytes < target.l2_bytes // 12])
        for tile_m, (tile_n, count), blocks_per_sm, cluster in product(
            pins.among("tile_m", tiles_m),
            pins.applied(("tile_n", "warpgroups"), bands),
            pins.among("blocks_per_sm", (1, 2)),
            pins.among("cluster", (1, 2, 3, 4, 6, 8)),
        ):
            slots, tiles = usable_sms(target, cluster) * blocks_per_sm, _tiles(problem, tile_m, tile_n)
            for split_k in pins.among(
                "split_k",
                sorted(_splits(ceil_div(problem.pixels, conv_maps.row_terms(problem)), tiles, slots, cluster)),
            ):
                yield WgmmaWgradConfig(tile_m, tile_n, count, split_k, cluster, blocks_per_sm, prefetched)

    def variants(self, config: WgmmaWgradConfig) -> list[WgmmaWgradConfig]:
        return [config._replace(prefetch=not config.prefetch)]

    def padded_channels(self, c: int, vector: int) -> int:
        return sm90.padded_channels(c, vector)

    def approach(self, config: WgmmaWgradConfig) -> object:
        return config.cluster > 1, config.cluster == config.split_k

    def flaw(self, problem: WgradProblem, target: Target, config: WgmmaWgradConfig) -> str | None:
        if config.tile_m % 16 or config.tile_m > 256 or (config.tile_n, config.warpgroups) not in _BANDS:
            return f"tile_m must be a multiple of 16 up to 256, and (tile_n, warpgroups) one of {_BANDS}"
        if config.cluster > MAX_CLUSTER or config.split_k % config.cluster:
            return f"cluster must divide split_k, and be at most {MAX_CLUSTER}"
        layout = _Layout(problem, target, config)
        if config.split_k > (most := min(layout.steps, wgrad.MAX_SHARES)):
            return f"split_k is {config.split_k}; here it can be at most {most}"
        if config.tile_m * config.tile_n // (128 * config.warpgroups) > sm90.most_sums(
            layout.registers, layout.feed.promotes
        ):
            return "the tile does not fit the registers"
        if layout.tiles > conv_config.MAX_GRID_X // 2:
            return "there are too many tiles to count in 32 bits"
        return None if layout.fits else "the stages do not fit shared memory"

    def estimate(self, problem: WgradProblem, target: Target, config: WgmmaWgradConfig) -> float:
        costs, layout, sms = (
            costs_of(target, "wgmma_wgrad", Costs),
            _Layout(problem, target, config),
            usable_sms(target, config.cluster),
        )
        blocks, steps = layout.tiles * config.split_k, ceil_div(layout.steps, config.split_k)
        on_sm = ceil_div(blocks, sms)
        together = min(on_sm, config.blocks_per_sm)
        feed, passes = layout.feed, warp_mma.passes(problem, target, by_warpgroups=True)
        loaded_bytes: float = layout.slab_bytes + layout.filter_bytes
        refined = feed.refined_bytes(layout.slab_bytes, layout.filter_bytes)
        operand_bytes = passes * config.tile_n // 64 * (64 + config.tile_m) * feed.row_bytes
        loaded_bytes *= costs.partial_row if problem.c % feed.terms or problem.k % feed.terms else 1
        step = soft_max(
            costs.step_sharpness,
            costs.multiply * passes * config.tile_m * config.tile_n * 64 / target.rates.tensor_macs,
            (operand_bytes + (1 + feed.copies) * sum(refined)) / costs.operand_bytes_per_clock,
            max(refined) * feed.copies / costs.refined_bytes_per_clock / together,
            loaded_bytes / costs.load_bytes_per_clock,
            loaded_bytes * min(blocks / target.sm_count, 1) / costs.l2_bytes_per_clock,
            (steps > layout.stages) * costs.load_latency / (layout.stages - 1) / together,
            costs.step_latency / together,
        )
        sums = config.tile_m * config.tile_n / 128
        finish = costs.store_per_sum * sums / math.sqrt(config.warpgroups * config.cluster)
        finish += (config.cluster > 1) * (costs.cluster_latency + costs.remote_per_sum * sums)
        waves, clocks_per_us = ceil_div(on_sm, together), target.rates.clock_ghz * 1e3
        memory_us = costs.memory * problem.traffic_bytes / (target.rates.memory_gb_per_s * 1e3)
        summing_us = 0 if layout.direct else wgrad.summing_us(problem, target, _pitch(problem), layout.shares)
        return (
            costs.launch_us
            + soft_max(costs.total_sharpness, on_sm * steps * step / clocks_per_us, memory_us)
            + (waves * finish + (waves - 1) * costs.load_latency) / clocks_per_us
            + costs.summing * summing_us
        )

    def build(self, problem: WgradProblem, target: Target, config: WgmmaWgradConfig) -> Program:
        layout, dtype = _Layout(problem, target, config), problem.input.dtype
        feed, precision = layout.feed, warp_mma.precision(problem, by_warpgroups=True)
        spans = pdl.spans(problem, target, (INPUT, GRADIENT) * config.prefetch, layout.tiles * config.split_k)
        steps, longer_shares = divmod(layout.steps, config.split_k)
        counts = {"tiles": layout.tiles, "steps": steps, "longer_shares": longer_shares, "split_k": config.split_k}
        return wgrad.plan(
            problem,
            target,
            pitch=_pitch(problem),
            count=layout.shares,
            direct=layout.direct,
            name=conv_config.kernel_name(self.name, problem, precision, f"{config.tile_m}x{config.tile_n}"),
            precision=precision,
            header="gemm/sm90/mainloop.cuh",
            constants={
                "TILE_M": config.tile_m,
                "TILE_N": config.tile_n,
                **feed.constants(problem),
                "WARPGROUP_M": config.tile_m,
                "WARPGROUP_N": config.tile_n // config.warpgroups,
                "TEAMS": 1,
                "SPLIT_K": config.cluster,
                "FILTERS_TURNED": True,
                **dict.fromkeys(("PERSISTENT", "KEEP_FILTERS", "TMA_STORE", "FIXED_WEIGHT"), False),
                "PIXEL_RING": 0,
                "PIXEL_STAGES": layout.stages,
                "SLAB_PITCH": layout.slab_bytes,
                "FILTER_RING": layout.stages * feed.copies * layout.slab_bytes,
                "FILTER_STAGES": layout.stages,
                "SUMS_IN_FLIGHT": min(sm90.most_sums(layout.registers), 64),  # the accumulators are free by then
                "STAGING_PITCH": sm90.staging_pitch(config.tile_n),
                "PIXEL_BARRIERS": layout.barriers,
                "FILTER_BARRIERS": layout.barriers + feed.barrier_bytes * layout.stages,
            },
            parameters={
                "x_map": fields.mapped(conv_maps.gradient_map(problem, feed.terms)),
                "f_map": fields.mapped(conv_maps.im2col_map(problem, feed.terms)),
                **spans,
                **{name: fields.integer(count) for name, count in counts.items()},
            },
            threads=layout.threads,
            blocks_per_sm=config.blocks_per_sm,
            wrappers=wgmma_wrapper(dtype, dtype, config.tile_m, True, True),
            family=self.name,
            config=config._asdict(),
            grid=(layout.tiles, config.split_k, 1),
            cluster=(1, config.cluster, 1),
            shared_bytes=target.shared_bytes_to_spread(
                layout.tiles * config.split_k, layout.barriers + 2 * feed.barrier_bytes * layout.stages
            ),
            multiply_adds=layout.tiles * layout.steps * config.tile_m * config.tile_n * feed.terms,
            dependent=True,
        )
