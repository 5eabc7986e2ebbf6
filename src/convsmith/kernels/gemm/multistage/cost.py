"""The cost model of the families that tiled_gemm.cuh serves."""

from typing import NamedTuple

from convsmith.kernels.costs import costs_of, soft_max
from convsmith.kernels.epilogue.epilogue import pixel_vector
from convsmith.kernels.gemm.multistage import mainloop
from convsmith.kernels.transforms import wgrad
from convsmith.program.sizes import ceil_div
from convsmith.spec.conv import ConvProblem, WgradProblem
from convsmith.spec.target import SCHEDULERS_PER_SM, Target


class Penalties(NamedTuple):
    """Factors that both families share."""

    scattered_weight: float  # on the bytes of a weight whose channels are not contiguous: each element takes a sector
    transposed_load: float  # on wgrad's loads, which each find their pixel anew
    border_test: float  # added to that, if they must test the pixel against the border
    narrow_groups: float  # on wgrad's time, if its groups use only a part of each line of L2
    clocks_per_lone_element: float  # of a result that takes no vectors, so that a store fills only a part of a sector


class Costs(NamedTuple):
    """In clocks, unless named otherwise."""

    launch_us: float
    multiply: float  # relative to the units' peak
    read_issue: float  # what a warp's read of fragments takes from the multiplication
    read: float  # and from shared memory
    load_issue: float  # of a global load, with its address and its way into shared memory
    step_latency: float  # what a warp spends in a step without feeding the units
    load_latency: float
    tile_latency: float
    store_per_sum: float
    l2_bytes_per_clock: float
    memory: float  # relative to a plain copy
    second_launch_us: float
    partial_sums: float  # their traffic, relative to a plain copy
    step_sharpness: float
    total_sharpness: float


def estimate(
    problem: ConvProblem, target: Target, tiling: mainloop.Tiling, table: str, multiply: float, reads: float
) -> float:
    """A block's step takes `multiply` clocks at the peak rate, and makes `reads` reads of 16 bytes a lane."""
    costs, penalties = costs_of(target, table, Costs), costs_of(target, "multistage", Penalties)
    traits, (steps, shares) = mainloop.traits_of(problem), mainloop.shares_of(problem, tiling)
    blocks_on_sm = ceil_div(tiling.tiles(problem) * shares, target.sm_count) or 1
    turned, busy = isinstance(problem, WgradProblem), steps * problem.busy
    resident = min(mainloop.resident_blocks(problem, target.carrier or target, tiling), blocks_on_sm)
    warps = tiling.threads / 32 / SCHEDULERS_PER_SM

    loads = mainloop.loads_per_step(tiling, tiling.tile_m, traits.a.vector)
    loads += mainloop.loads_per_step(tiling, tiling.tile_n, traits.b.vector)
    addressing = penalties.transposed_load + penalties.border_test * problem.padded if turned else 1
    issue = costs.multiply * multiply + costs.read_issue * reads + costs.load_issue * addressing * loads * warps
    scattered = penalties.scattered_weight if problem.c > 1 and problem.second.strides[1] != 1 and not turned else 1
    step_bytes = (tiling.tile_m + scattered * tiling.tile_n) * tiling.tile_k * problem.input.dtype.size_bytes
    alone = max(issue / min(warps, 1) + costs.step_latency, costs.load_latency / (tiling.stages - 1))
    store = costs.store_per_sum * tiling.tile_m * tiling.tile_n / tiling.threads

    def wave(blocks: int) -> float:
        """Blocks that share an SM fill each other's gaps, up to the rate of its units."""
        if not blocks:
            return 0
        warps_in_turn = ceil_div(blocks * tiling.threads, 32 * SCHEDULERS_PER_SM)
        shared = (
            issue * warps_in_turn / warps,
            blocks * reads * costs.read,
            blocks * step_bytes / costs.l2_bytes_per_clock,
        )
        return busy * soft_max(costs.step_sharpness, alone, *shared) + costs.tile_latency + store * warps_in_turn

    clocks = blocks_on_sm // resident * wave(resident) + wave(blocks_on_sm % resident)
    bytes_per_us = target.rates.memory_gb_per_s * 1e3
    compute_us, memory_us = clocks / (target.rates.clock_ghz * 1e3), costs.memory * problem.traffic_bytes / bytes_per_us
    if turned:
        if problem.groups > 1 and problem.c * problem.input.dtype.size_bytes < 128:
            compute_us *= penalties.narrow_groups
        summing_us = (
            0 if wgrad.is_direct(problem, problem.c, shares) else wgrad.summing_us(problem, target, problem.c, shares)
        )
        return costs.launch_us + soft_max(costs.total_sharpness, compute_us, memory_us) + summing_us
    result = problem.output.flattened()
    if shares == 1 and max(result.vector_width(1, problem.k), pixel_vector(result) * (result.dtype.size_bytes > 2)) < 4:
        scattered_us = (
            penalties.clocks_per_lone_element * result.size / (target.sm_count * target.rates.clock_ghz * 1e3)
        )
        memory_us = max(memory_us, scattered_us / (2 if result.is_planar else result.vector_width(1, problem.k)))
    total_us = costs.launch_us + soft_max(costs.total_sharpness, compute_us, memory_us)
    if shares > 1:
        partial_bytes = shares * problem.output.size * problem.input.dtype.sum_type.size_bytes
        total_us += costs.second_launch_us + costs.partial_sums * partial_bytes / bytes_per_us
    return total_us
