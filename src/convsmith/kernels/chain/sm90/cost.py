"""The cost model of the wgmma_chain family."""

from typing import NamedTuple

from convsmith.kernels.chain.layers import Layers
from convsmith.kernels.chain.sm90.config import Layout, WgmmaChainConfig, issues_together, tile_n
from convsmith.kernels.codegen import conv_config
from convsmith.kernels.costs import costs_of, soft_max
from convsmith.kernels.epilogue.cost import epilogue_clocks, instructions
from convsmith.kernels.gemm.sm90.back_to_back import WARPGROUP_ROWS
from convsmith.spec.sizes import ceil_div, round_up
from convsmith.spec.target import Target


class Costs(NamedTuple):
    """In clocks, unless named otherwise."""

    launch_us: float
    multiply: float  # relative to the tensor cores' peak
    narrow: float  # a further factor on the expansion, if its 64 columns leave it waiting for shared memory
    issue: float  # for each instruction of a scheduler's warps
    per_hidden: float  # instructions, beside the epilogue's, for each hidden value of a lane
    per_stored_hidden: float
    per_result: float  # instructions, for each access to a lane's result or to its residual
    chunk_latency: float
    apart_latency: float  # more for each chunk, if its two products are not issued together
    tile_latency: float
    load_latency: float  # of a tile's pixels, where no second stage hides it
    unordered: float  # a factor, without the ping-pong schedule
    l2_bytes_per_clock: float  # for one SM
    memory: float  # relative to a plain copy
    unit_sharpness: float
    total_sharpness: float


def estimate(layers: Layers, target: Target, config: WgmmaChainConfig, layout: Layout, traffic_bytes: int) -> float:
    costs, first, last = costs_of(target, "wgmma_chain", Costs), layers.first, layers.last
    chunks, filters = ceil_div(layers.hidden, config.tile_hidden), tile_n(layers)
    hidden, widths = chunks * config.tile_hidden, round_up(first.c, 16) + filters
    moves, accesses = layers.stores_hidden + len(layers.residuals), 1 + len(conv_config.pixel_operands(last))

    # Of one warpgroup's part of a tile. It has a warp on each scheduler.
    terms = round_up(first.c, 16) * (costs.narrow if config.tile_hidden == 64 else 1) + filters
    multiplying = costs.multiply * WARPGROUP_ROWS * hidden * terms / target.rates.tensor_macs
    per_hidden = max(instructions(first.epilogue), epilogue_clocks(first.epilogue)) + costs.per_stored_hidden * moves
    per_result = instructions(last.epilogue) + costs.per_result * accesses
    issuing = costs.issue * (hidden * (per_hidden + costs.per_hidden) + filters * per_result) / 2
    latency = chunks * (costs.chunk_latency + (0 if issues_together(layers, target, config) else costs.apart_latency))
    latency += costs.tile_latency + (costs.load_latency if layout.pixel_stages == 1 else 0)

    rounds = ceil_div(ceil_div(first.pixels, config.tile_m), target.sm_count)
    weight_bytes = 2 * hidden * widths / (rounds if config.keep_weights else 1)
    tile_bytes = weight_bytes + 2 * config.tile_m * (first.c + layers.hidden * moves + last.k * accesses)
    busy = (config.warpgroups * multiplying, config.warpgroups * issuing, tile_bytes / costs.l2_bytes_per_clock)
    clocks = rounds * soft_max(costs.unit_sharpness, *busy, multiplying + issuing + latency)
    clocks *= 1 if config.pingpong else costs.unordered
    clocks_per_us, bytes_per_us = target.rates.clock_ghz * 1e3, target.rates.memory_gb_per_s * 1e3
    memory_us = costs.memory * traffic_bytes / bytes_per_us
    return costs.launch_us + soft_max(costs.total_sharpness, clocks / clocks_per_us, memory_us)
