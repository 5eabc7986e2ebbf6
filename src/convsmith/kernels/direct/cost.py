"""The cost model of the direct families: stem, depthwise, banded and filter."""

from typing import NamedTuple

from convsmith.kernels.costs import costs_of, soft_max
from convsmith.kernels.direct.output_tile import HELD_WORDS
from convsmith.kernels.epilogue import cost as arithmetic
from convsmith.spec.conv import ConvProblem
from convsmith.spec.sizes import ceil_div
from convsmith.spec.target import SCHEDULERS_PER_SM, Target

SECTOR_BYTES = 32


class Transfer(NamedTuple):
    """What one copy_to_smem costs a block."""

    columns: float  # warp instructions that compute a column's address
    cells: float  # warp instructions that load a cell
    waits: float  # memory latencies that do not overlap
    sectors: float

    @classmethod
    def of(cls, threads: int, rows: int, columns: int, cell_bytes: int, run_bytes: int, able: bool) -> "Transfer":
        """`run_bytes` are contiguous in memory. Cells go by cp.async if the GPU and the types are `able` to."""
        band = ceil_div(rows, max(threads // columns, 1))
        items = columns * ceil_div(rows, band)
        batches = ceil_div(band, HELD_WORDS // ceil_div(cell_bytes, 4)) * ceil_div(items, threads)
        sectors = rows * columns * cell_bytes / run_bytes * ceil_div(run_bytes, SECTOR_BYTES)
        return cls(ceil_div(items, 32), ceil_div(items, 32) * band, 0 if able and cell_bytes >= 4 else batches, sectors)


class Work(NamedTuple):
    """The work of a launch. Counts are for one tile, and are of warp instructions unless named otherwise."""

    tiles: int
    blocks: int
    threads: int
    resident: int  # blocks that fit an SM
    schedule: str  # one of mainloop.SCHEDULES
    rounds: int  # the most tiles that one block takes
    weights: Transfer  # once for each block
    patch: Transfer
    multiply_clocks: float  # at the SM's peak rate
    others: float  # reads of shared memory, conversions and branches
    wavefronts: float
    stores: float
    stored_sectors: float
    run_bytes: int  # the contiguous bytes of the input that a block reads


class Costs(NamedTuple):
    """In clocks, unless named otherwise."""

    launch_us: float
    multiply: float  # relative to the units' peak
    other: float  # this and the next three count issue slots
    column: float
    cell: float
    store: float
    tile_per_warp: float
    wavefront: float
    loaded_sector: float
    stored_sector: float
    lone_warp: float  # for each instruction of a warp that has a scheduler to itself
    load_latency: float
    wait_latency: float
    looped_latency: float
    overlapped_latency: float
    block_latency: float
    memory: float  # relative to a plain copy
    short_run_bytes: float  # what each contiguous run costs memory, beside its bytes
    unhidden: float  # the fraction of one round of tiles that overlaps no memory traffic
    unit_sharpness: float
    round_sharpness: float
    total_sharpness: float


def estimate(problem: ConvProblem, target: Target, work: Work, table: str) -> float:
    costs = costs_of(target, table, Costs)
    warps, tiles_on_sm = work.threads / 32, ceil_div(work.tiles, target.sm_count)
    together = min(work.resident, ceil_div(work.blocks, target.sm_count))
    new_blocks = work.blocks / work.tiles  # for each tile

    def issue(transfer: Transfer) -> float:
        return costs.column * transfer.columns + costs.cell * transfer.cells

    slots = SCHEDULERS_PER_SM * costs.multiply * work.multiply_clocks + costs.other * work.others
    slots += (
        costs.store * work.stores + costs.tile_per_warp * warps + issue(work.patch) + new_blocks * issue(work.weights)
    )
    computing = costs_of(target, "epilogue", arithmetic.Costs).direct * arithmetic.epilogue_clocks(problem.epilogue)
    slots += computing * problem.output.size / (32 * work.tiles)
    wavefronts = costs.wavefront * (work.wavefronts + work.patch.sectors / 4)
    sectors = costs.loaded_sector * (work.patch.sectors + new_blocks * work.weights.sectors)
    sectors += costs.stored_sector * work.stored_sectors
    latencies = {"once": costs.load_latency, "loop": costs.looped_latency, "ahead": costs.overlapped_latency}
    alone = costs.lone_warp * slots / warps + costs.wait_latency * (work.patch.waits + new_blocks * work.weights.waits)
    alone += latencies[work.schedule] + new_blocks * costs.block_latency

    def busy(blocks: int) -> float:
        issuing = ceil_div(blocks * work.threads, 32 * SCHEDULERS_PER_SM) * slots / warps  # on the fullest scheduler
        return soft_max(costs.unit_sharpness, issuing, blocks * wavefronts, blocks * sectors)

    def round_of(blocks: int) -> float:
        return soft_max(costs.round_sharpness, busy(blocks), alone) if blocks else 0

    clocks = tiles_on_sm // together * round_of(together) + round_of(tiles_on_sm % together)
    clocks = max(clocks, (work.rounds - 1) * round_of(together) + round_of(1))
    clocks_per_us, bytes_per_us = target.rates.clock_ghz * 1e3, target.rates.memory_gb_per_s * 1e3
    memory_us = costs.memory * (1 + costs.short_run_bytes / work.run_bytes) * problem.traffic_bytes / bytes_per_us
    unhidden_us = costs.unhidden * busy(together) / clocks_per_us
    return costs.launch_us + unhidden_us + soft_max(costs.total_sharpness, clocks / clocks_per_us, memory_us)
