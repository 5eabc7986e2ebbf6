"""The cost model of the wgmma_chain family."""

from typing import NamedTuple

from convsmith.kernels.chain.layers import Layers
from convsmith.kernels.chain.sm90.config import (
    Layout,
    WgmmaChainConfig,
    issues_together,
    lead_filters,
    lead_k_tiles,
    lead_tile_k,
    tile_n,
)
from convsmith.kernels.codegen import conv_config
from convsmith.kernels.costs import costs_of, soft_max
from convsmith.kernels.epilogue.cost import epilogue_clocks, instructions
from convsmith.kernels.gemm.sm90.back_to_back import WARPGROUP_ROWS
from convsmith.spec.sizes import ceil_div, round_up
from convsmith.spec.target import Target

_LEAD_SHARPNESS = 4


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
    lead_launch_us: float  # added; at batch 1, such a chain takes this much longer in a network than the rest predicts
    lead_multiply: float  # this and the next four are for a k-tile of the leading layer
    lead_shared_bytes_per_clock: float  # that wgmma reads and TMA writes
    lead_loaded_bytes_per_clock: float
    lead_latency: float  # of its waits and releases
    lead_load_latency: float
    memory: float  # relative to a plain copy
    unit_sharpness: float
    total_sharpness: float


def _lead_clocks(layers: Layers, target: Target, config: WgmmaChainConfig, layout: Layout, rounds: int) -> float:
    """Estimates the leading layer's clocks for one tile. No other work overlaps with that layer."""
    if not layers.lead:
        return 0
    costs, filters = costs_of(target, "wgmma_chain", Costs), lead_filters(layers)
    row_bytes = layers.element_bytes * lead_tile_k(layers, config)
    loaded_bytes = (config.tile_m + filters / (rounds if config.keep_weights else 1)) * row_bytes
    k_tile = soft_max(
        _LEAD_SHARPNESS,
        costs.lead_multiply * config.tile_m * filters * row_bytes / 2 / target.rates.tensor_macs,
        (loaded_bytes + config.warpgroups * (WARPGROUP_ROWS + filters) * row_bytes) / costs.lead_shared_bytes_per_clock,
        loaded_bytes / costs.lead_loaded_bytes_per_clock,
        costs.lead_latency,
        costs.lead_load_latency / (min(layout.hidden_stages, layout.expand_stages) - 1),
    )
    epilogue = costs.issue * (instructions(layers.lead.epilogue) + costs.per_result) * filters / 2
    return lead_k_tiles(layers, config) * k_tile + config.warpgroups * epilogue + costs.tile_latency


def estimate(layers: Layers, target: Target, config: WgmmaChainConfig, layout: Layout, traffic_bytes: int) -> float:
    costs, first, last = costs_of(target, "wgmma_chain", Costs), layers.first, layers.last
    chunks, filters = ceil_div(layers.hidden, config.tile_hidden), tile_n(layers) if layers.projection else 0
    hidden, widths = chunks * config.tile_hidden, round_up(first.c, layers.k_block) + filters
    moves, accesses = (
        layers.stores_hidden + len(layers.residuals),
        1 + len(conv_config.pixel_operands(last)) if layers.projection else 0,
    )

    # Of one warpgroup's part of a tile. It has a warp on each scheduler.
    terms = round_up(first.c, layers.k_block) * (costs.narrow if config.tile_hidden == 64 else 1) + filters
    multiplying = costs.multiply * WARPGROUP_ROWS * hidden * terms * layers.element_bytes / 2 / target.rates.tensor_macs
    per_hidden = max(instructions(first.epilogue), epilogue_clocks(first.epilogue)) + costs.per_stored_hidden * moves
    per_result = instructions(last.epilogue) + costs.per_result * accesses
    issuing = costs.issue * (hidden * (per_hidden + costs.per_hidden) + filters * per_result) / 2
    latency = chunks * (costs.chunk_latency + (0 if issues_together(layers, target, config) else costs.apart_latency))
    latency += costs.tile_latency + (costs.load_latency if layout.pixel_stages == 1 and not layers.lead else 0)

    rounds = ceil_div(ceil_div(first.pixels, config.tile_m), target.sm_count)
    weight_bytes = layers.element_bytes * hidden * widths / (rounds if config.keep_weights else 1)
    tile_bytes = weight_bytes + layers.element_bytes * config.tile_m * (
        first.c + layers.hidden * moves + last.k * accesses
    )
    busy = (config.warpgroups * multiplying, config.warpgroups * issuing, tile_bytes / costs.l2_bytes_per_clock)
    clocks = rounds * soft_max(costs.unit_sharpness, *busy, multiplying + issuing + latency)
    clocks *= 1 if config.pingpong else costs.unordered
    clocks += rounds * _lead_clocks(layers, target, config, layout, rounds)
    clocks_per_us, bytes_per_us = target.rates.clock_ghz * 1e3, target.rates.memory_gb_per_s * 1e3
    memory_us = costs.memory * traffic_bytes / bytes_per_us
    launch_us = costs.launch_us + (costs.lead_launch_us if layers.lead else 0)
    return launch_us + soft_max(costs.total_sharpness, clocks / clocks_per_us, memory_us)
