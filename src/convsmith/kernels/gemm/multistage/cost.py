"""The cost model of the mma and simt families."""

from typing import NamedTuple

from convsmith.kernels.costs import costs_of, soft_max
from convsmith.kernels.epilogue import cost as arithmetic
from convsmith.kernels.epilogue.epilogue import pixel_vector
from convsmith.kernels.gemm.multistage import mainloop
from convsmith.kernels.transforms import wgrad
from convsmith.spec.conv import ConvProblem, WgradProblem
from convsmith.spec.sizes import ceil_div
from convsmith.spec.target import SCHEDULERS_PER_SM, Target


class Penalties(NamedTuple):
    """Factors that are the same for both families."""

    scattered_weight: float  # on the bytes of a weight whose channels are not contiguous: each element takes a sector
    transposed_load: float  # on wgrad's loads, each of which must compute its own pixel
    border_test: float  # added to that, if they must test the pixel against the border
    narrow_groups: float  # on wgrad's time, if its groups use only a part of each line of L2
    clocks_per_lone_element: float  # of a result that takes no vectors, so that a store fills only a part of a sector


class Costs(NamedTuple):
    """In clocks, unless named otherwise."""

    launch_us: float
    multiply: float  # relative to the units' peak
    read_issue: float  # the issue slots that a warp's read of fragments takes
    read: float  # the time that it takes of shared memory
    load_issue: float  # of a global load, with its address and its way into shared memory
    k_tile_latency: float  # what a warp spends in a k-tile without feeding the units
    load_latency: float
    tile_latency: float
    store_per_accumulator: float
    l2_bytes_per_clock: float
    memory: float  # relative to a plain copy
    second_launch_us: float
    partials: float  # the traffic of split-K's partial accumulators, relative to a plain copy
    k_tile_sharpness: float
    total_sharpness: float


def estimate(
    problem: ConvProblem, target: Target, tiling: mainloop.Tiling, table: str, multiply: float, reads: float
) -> float:
    """A block's k-tile takes `multiply` clocks at the peak rate, and makes `reads` reads of 16 bytes a lane."""
    costs, penalties = costs_of(target, table, Costs), costs_of(target, "multistage", Penalties)
    k_tiles, splits = mainloop.splits_of(problem, tiling)
    blocks_on_sm = ceil_div(tiling.tiles(problem) * splits, target.sm_count) or 1
    is_wgrad, busy = isinstance(problem, WgradProblem), k_tiles * problem.tap_fraction
    resident = min(mainloop.resident_blocks(problem, target.jit_target or target, tiling), blocks_on_sm)
    warps = tiling.threads / 32 / SCHEDULERS_PER_SM

    loads = mainloop.loads_per_k_tile(tiling, tiling.tile_m, tiling.a)
    loads += mainloop.loads_per_k_tile(tiling, tiling.tile_n, tiling.b)
    addressing = penalties.transposed_load + (penalties.border_test if problem.padded else 0) if is_wgrad else 1
    issue = costs.multiply * multiply + costs.read_issue * reads + costs.load_issue * addressing * loads * warps
    is_scattered = problem.c > 1 and problem.second.strides[1] != 1 and not tiling.b.transposed
    weight_rows = tiling.tile_n * (penalties.scattered_weight if is_scattered else 1)
    k_tile_bytes = (tiling.tile_m + weight_rows) * tiling.tile_k * problem.input.dtype.size_bytes
    alone = max(issue / min(warps, 1) + costs.k_tile_latency, costs.load_latency / (tiling.stages - 1))
    computing = costs_of(target, "epilogue", arithmetic.Costs).multistage * arithmetic.epilogue_clocks(problem.epilogue)
    store = (costs.store_per_accumulator + computing) * tiling.tile_m * tiling.tile_n / tiling.threads

    def wave(blocks: int) -> float:
        """Blocks that share an SM fill each other's gaps, up to the rate of its units."""
        if not blocks:
            return 0
        warps_in_turn = ceil_div(blocks * tiling.threads, 32 * SCHEDULERS_PER_SM)
        shared = (
            issue * warps_in_turn / warps,
            blocks * reads * costs.read,
            blocks * k_tile_bytes / costs.l2_bytes_per_clock,
        )
        return busy * soft_max(costs.k_tile_sharpness, alone, *shared) + costs.tile_latency + store * warps_in_turn

    clocks = blocks_on_sm // resident * wave(resident) + wave(blocks_on_sm % resident)
    bytes_per_us = target.rates.memory_gb_per_s * 1e3
    compute_us, memory_us = clocks / (target.rates.clock_ghz * 1e3), costs.memory * problem.traffic_bytes / bytes_per_us
    if is_wgrad:
        if problem.groups > 1 and problem.c * problem.input.dtype.size_bytes < 128:
            compute_us *= penalties.narrow_groups
        reduction_us = (
            0 if wgrad.is_direct(problem, problem.c, splits) else wgrad.reduction_us(problem, target, problem.c, splits)
        )
        return costs.launch_us + soft_max(costs.total_sharpness, compute_us, memory_us) + reduction_us
    result = problem.output.flattened()
    if splits == 1 and max(result.vector_width(1, problem.k), pixel_vector(result)) < 4:
        scattered_us = (
            penalties.clocks_per_lone_element * result.size / (target.sm_count * target.rates.clock_ghz * 1e3)
        )
        memory_us = max(memory_us, scattered_us / (2 if result.is_planar else result.vector_width(1, problem.k)))
    total_us = costs.launch_us + soft_max(costs.total_sharpness, compute_us, memory_us)
    if splits > 1:
        partial_bytes = splits * problem.output.size * problem.input.dtype.compute_type.size_bytes
        total_us += costs.second_launch_us + costs.partials * partial_bytes / bytes_per_us
    return total_us
