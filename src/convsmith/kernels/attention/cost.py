"""The cost model of the attention families. Each has its own table of constants."""

from typing import NamedTuple

from convsmith.kernels.attention.tile import Tile, folds_scale
from convsmith.kernels.costs import costs_of, soft_max
from convsmith.spec.attention import AttentionProblem
from convsmith.spec.sizes import ceil_div, round_up
from convsmith.spec.target import SCHEDULERS_PER_SM, Target

_LANES_PER_SM, _SHARED_BYTES_PER_CLOCK = 128, 128


class Costs(NamedTuple):
    """In clocks, unless named otherwise."""

    launch_us: float
    multiply: float  # relative to the units' peak
    per_score: float  # of a lane's softmax. An SM computes 16 exponentials a clock, so it is at least 8
    per_exact_score: float  # more, if the scale is not folded
    per_mask_entry: float  # more, for its load
    per_result: float  # of a lane's rescaling, in each tile of keys
    per_step: float  # of a lane's other work in each tile of keys
    per_stored: float  # of a lane's store
    shared: float  # relative to shared memory's peak
    load_bytes_per_clock: float  # into one SM
    serial: float  # the share of a warp's own work that cannot overlap with the rest of it
    step_latency: float
    tile_latency: float
    unordered: float  # on the time of a step, if warpgroups do not take turns
    memory: float  # relative to a plain copy
    step_sharpness: float
    total_sharpness: float


class Block(NamedTuple):
    """What the model needs to know of a config."""

    tile: Tile
    warps: int  # that compute
    resident: int  # how many such blocks an SM holds
    macs_per_clock: int  # of an SM
    shared_bytes_read: float  # in each tile of keys
    unordered: bool = False


def estimate(problem: AttentionProblem, target: Target, table: str, block: Block) -> float:
    """An SM is bound by its busiest unit, or by the latency of one warp's chain of products and softmaxes."""
    costs, tile = costs_of(target, table, Costs), block.tile
    scores, results, steps = tile.queries * tile.keys, tile.queries * tile.values, tile.mean_key_tiles(problem)
    multiply = costs.multiply * scores * (round_up(problem.width, 16) + tile.values) / block.macs_per_clock
    per_score = costs.per_score + (0 if folds_scale(problem) else costs.per_exact_score)
    per_score += costs.per_mask_entry if problem.mask else 0
    softmax = (per_score * scores + costs.per_result * results + costs.per_step * 32 * block.warps) / _LANES_PER_SM
    loads = tile.keys * (problem.width + tile.values) * problem.key.dtype.size_bytes / costs.load_bytes_per_clock
    shared = costs.shared * block.shared_bytes_read / _SHARED_BYTES_PER_CLOCK
    step = soft_max(costs.step_sharpness, multiply, softmax, loads, shared) * (
        costs.unordered if block.unordered else 1
    )
    store = costs.per_stored * results / _LANES_PER_SM

    alone = costs.serial * (steps * (multiply + softmax) + store) * SCHEDULERS_PER_SM / block.warps
    latency = alone + steps * costs.step_latency + costs.tile_latency
    tiles_on_sm = ceil_div(tile.count(problem), target.sm_count)
    clocks = soft_max(4, tiles_on_sm * (steps * step + store), ceil_div(tiles_on_sm, block.resident) * latency)
    memory_us = costs.memory * problem.traffic_bytes / (target.rates.memory_gb_per_s * 1e3)
    return costs.launch_us + soft_max(costs.total_sharpness, clocks / (target.rates.clock_ghz * 1e3), memory_us)
