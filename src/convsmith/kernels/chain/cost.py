"""The cost model of the chain family."""

import math
from typing import NamedTuple

from convsmith.kernels.chain.config import CHUNK, MMA_M, ChainConfig, Traits, blocks_for_each_channel_tile
from convsmith.kernels.chain.layers import Layers
from convsmith.kernels.codegen import conv_config
from convsmith.kernels.costs import costs_of, soft_max
from convsmith.kernels.epilogue.cost import epilogue_clocks, instructions
from convsmith.spec.sizes import ceil_div
from convsmith.spec.target import SCHEDULERS_PER_SM, Feature, Target

_VALUES = 8  # that a lane holds of 16 pixels of one chunk
_MMA_MACS = MMA_M * 8 * 16
_QUANTISING = 3.5  # instructions for each 8-bit hidden value: to a float, to a byte, and to a float again
_FLOAT32_SHARE = 0.7  # of the instructions, which some GPUs issue at half the rate


class Costs(NamedTuple):
    """In clocks, unless named otherwise."""

    launch_us: float
    issue: float  # for each instruction of a scheduler's warps
    lone_warp: float  # for each instruction of a warp that has a scheduler to itself
    multiply: float  # relative to the tensor cores' peak
    wavefront: float
    cell: float  # the issue slots that copying one vector of the patch costs, its stalls included
    store: float  # the same, to store a vector of results or to load one of an operand
    tile: float  # instructions, to find a tile
    load_latency: float
    store_latency: float  # of an epilogue's loads, and of the barriers of a split
    weights_latency: float
    l2_bytes_per_clock: float  # for one SM
    memory: float  # relative to a plain copy
    unit_sharpness: float
    round_sharpness: float
    total_sharpness: float


class _Work(NamedTuple):
    """Of one warp."""

    instructions: float
    mmas: float
    wavefronts: float  # of shared memory and of shuffles
    special_clocks: float


def _chunk(layers: Layers, config: ChainConfig, traits: Traits, costs: Costs) -> _Work:
    inputs, outputs = traits.patch_rows * traits.patch_columns // MMA_M, config.tile_h * traits.mmas_m  # in mma tiles
    count = mmas = wavefronts = special = 0.0
    if layer := layers.expansion:
        k_blocks = traits.patch_c // layers.k_block
        reads = k_blocks * (1 + inputs if layers.depthwise else 1)
        masks = layers.depthwise is not None and layers.depthwise.padded
        converts = 0 if layers.element_bytes == 2 else _QUANTISING if layers.depthwise else 1
        count += reads + inputs * _VALUES * (instructions(layer.epilogue.without_bias()[0]) + masks + converts)
        mmas, wavefronts = 2 * k_blocks * inputs, 4 * reads
        special += inputs * _VALUES * epilogue_clocks(layer.epilogue)
        accesses = 2 * inputs * (layers.stores_hidden + len(layers.residuals))
        count, wavefronts = count + accesses + inputs * _VALUES * len(layers.residuals), wavefronts + 4 * accesses
    else:
        count, wavefronts = inputs * (2 + _VALUES * 2 / layers.element_bytes), 4 * inputs
    if prologue := layers.prologue:
        count += inputs * _VALUES * instructions(prologue.expression) + costs.store * len(prologue.operands)
        special += inputs * _VALUES * epilogue_clocks(prologue.expression)
    if layer := layers.depthwise:
        shuffles = 4 * traits.patch_rows * max(layer.width.taps - layer.width.stride, 0)
        epilogue = layer.epilogue.without_bias()[0] if layers.projection else layer.epilogue
        count += shuffles + layer.taps + outputs * _VALUES * (layer.taps + instructions(epilogue))
        wavefronts += shuffles + 2 * layer.taps
        special += outputs * _VALUES * epilogue_clocks(layer.epilogue)
    if layers.projection:
        mmas_n = layers.projected_filters // 8
        count += mmas_n + outputs * _VALUES / 2
        mmas, wavefronts = mmas + outputs * mmas_n, wavefronts + 2 * mmas_n
    else:
        count += outputs * _VALUES * (1 + costs.store * _accesses(layers))
    return _Work(count + mmas, mmas, wavefronts, special)


def _accesses(layers: Layers) -> float:
    """The stores, and the loads of operands, for each element of the result."""
    result, run = layers.last.output, 2 * math.gcd(layers.projected_filters // 8, 4) if layers.projection else 4
    return (1 + len(conv_config.pixel_operands(layers.last))) / min(run, result.vector_width(1, result.shape[1]))


def estimate(layers: Layers, target: Target, config: ChainConfig, traits: Traits, traffic_bytes: int) -> float:
    costs, source = costs_of(target, "chain", Costs), layers.first.input
    chunk, chunks = _chunk(layers, config, traits, costs), ceil_div(config.tile_hidden // CHUNK, config.split)
    size = layers.element_bytes
    patch_bytes = size * traits.patch_rows * traits.patch_columns * traits.patch_c
    cells = patch_bytes / (size * source.vector_width(1, source.shape[1]) * 32 * config.split)
    hidden_bytes = size * traits.patch_columns * layers.hidden if layers.stores_hidden else 0
    hidden_cells = hidden_bytes / (size * layers.hidden_vector * 32 * config.split)
    cells, patch_bytes = (
        cells + hidden_cells * len(layers.residuals),
        patch_bytes + hidden_bytes * len(layers.residuals),
    )
    count = chunks * chunk.instructions + costs.cell * cells + costs.store * hidden_cells + costs.tile
    latency = costs.load_latency * (1 if target.has(Feature.CP_ASYNC) else 1 + cells / 6)
    if layer := layers.projection:
        values = config.tile_h * traits.mmas_m * layers.projected_filters // 2
        count += values * (instructions(layer.epilogue) + costs.store * _accesses(layers)) / config.split
        count += 1.5 * values if config.split > 1 else 0
        latency += costs.store_latency * (1 + values / (8 * config.split) if config.split > 1 else 1)
    multiplying = costs.multiply * chunks * chunk.mmas * _MMA_MACS * SCHEDULERS_PER_SM / target.rates.tensor_macs
    issuing = costs.issue * count * max(1, _FLOAT32_SHARE * 32 * SCHEDULERS_PER_SM / target.rates.float32_macs)
    alone = latency + max(costs.lone_warp * count, multiplying)

    def round_of(teams: int) -> float:
        """The time in which so many teams on one SM each compute a tile."""
        warps = teams * config.split
        on_scheduler = ceil_div(warps, SCHEDULERS_PER_SM)
        units = (on_scheduler * each for each in (issuing, multiplying, chunks * chunk.special_clocks))
        shared = costs.wavefront * warps * chunks * chunk.wavefronts
        busy = soft_max(costs.unit_sharpness, *units, shared, teams * patch_bytes / costs.l2_bytes_per_clock)
        return soft_max(costs.round_sharpness, busy, alone) if teams else 0

    blocks = blocks_for_each_channel_tile(target, config, traits)
    blocks_on_sm = ceil_div(blocks * traits.channel_tiles, target.sm_count)
    rounds, rest = divmod(ceil_div(traits.tiles, blocks), teams := config.warps // config.split)
    clocks = rounds * round_of(blocks_on_sm * teams) + round_of(blocks_on_sm * rest)
    weights = costs.weights_latency + blocks_on_sm * traits.offsets.teams / costs.l2_bytes_per_clock
    clocks_per_us, bytes_per_us = target.rates.clock_ghz * 1e3, target.rates.memory_gb_per_s * 1e3
    busy_us = soft_max(costs.total_sharpness, clocks / clocks_per_us, costs.memory * traffic_bytes / bytes_per_us)
    return costs.launch_us + weights / clocks_per_us + busy_us
