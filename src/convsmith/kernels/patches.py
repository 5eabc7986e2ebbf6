"""The host side of patch_walk.cuh: the limits and the plan that the stem and depthwise families share."""

import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, TypeVar

from convsmith.kernels import conv, rectangle_costs, rectangles
from convsmith.kernels import parameters as fields
from convsmith.kernels.arithmetic import ceil_div, round_up
from convsmith.kernels.family import Family
from convsmith.kernels.plan import Plan
from convsmith.kernels.rectangle_costs import Costs, Transfer, Work
from convsmith.kernels.source import Constants
from convsmith.spec.problem import OUTPUT, WEIGHT, ConvProblem
from convsmith.spec.target import Feature, Target

# A block takes one tile; or many, one after another; or many, loading each during the one before.
SCHEDULES = ("once", "loop", "ahead")
_SLOTS_PER_CONFLICT = 3
ConfigT = TypeVar("ConfigT", bound=Any)


@dataclass(frozen=True)
class Walk:
    """What a family derives from one of its configs. Shared memory holds the weights, then the patches."""

    threads: int
    registers: int  # an estimate, from ptxas's reports, of what a thread needs in order not to spill
    slabs: int
    weight_bytes: int
    # The patch
    rows: int
    columns: int
    runs: int
    run_c: int
    run_pitch: int
    pixel_bytes: int
    row_bytes: int
    vector: int
    # The cost of a tile
    weights: Transfer
    multiply_clocks: float
    others: float
    wavefronts: float
    stores: float
    stored_sectors: float


def copies_asynchronously(problem: ConvProblem, target: Target, vector: int) -> bool:
    return target.has(Feature.CP_ASYNC) and vector * problem.input.dtype.size_bytes >= 4


def _stages(config: Any) -> int:
    return 2 if config.schedule == "ahead" else 1


def _shared_bytes(walk: Walk, config: Any) -> int:
    return round_up(walk.weight_bytes, 128) + _stages(config) * round_up(walk.rows * walk.row_bytes, 128)


def _resident(target: Target, walk: Walk, config: Any) -> int:
    return target.resident_blocks(walk.threads, walk.registers, _shared_bytes(walk, config))


def _rectangles(problem: ConvProblem, config: Any) -> int:
    height, width = rectangles.lattices(problem)
    return problem.input.shape[0] * height.tiles(config.tile_h) * width.tiles(config.tile_w)


def _blocks(problem: ConvProblem, target: Target, walk: Walk, config: Any) -> int:
    count = _rectangles(problem, config)
    if config.schedule == "once":
        return count * walk.slabs
    slots = target.sm_count * _resident(target.carrier or target, walk, config)
    return min(count, max(slots // walk.slabs, 1)) * walk.slabs


class PatchFamily(Family[ConfigT]):
    """Its configs have `tile_h`, `tile_w`, `tile_g`, `schedule` and `prefetch`."""

    costs: Costs

    @abstractmethod
    def walk(self, problem: ConvProblem, target: Target, config: ConfigT) -> Walk: ...

    @abstractmethod
    def specialisation(self, problem: ConvProblem, target: Target, config: ConfigT) -> tuple[ConvProblem, Constants]:
        """The problem as the kernel's output map sees it, and the family's own constants."""

    def rejects(self, problem: ConvProblem, target: Target) -> str | None:
        return "its counts have 32 bits" if conv.needs_wide_counts(problem) else rectangles.obstacle(problem)

    def scheduled(self, problem: ConvProblem, target: Target, config: ConfigT) -> list[ConfigT]:
        """The config under each schedule that makes a difference."""
        walk = self.walk(problem, target, config)
        if _rectangles(problem, config) * walk.slabs <= target.sm_count * _resident(target, walk, config):
            return [config]
        able = SCHEDULES if copies_asynchronously(problem, target, walk.vector) else SCHEDULES[:2]
        return [config._replace(schedule=schedule) for schedule in able]

    def flaw(self, problem: ConvProblem, target: Target, config: ConfigT) -> str | None:
        if config.schedule not in SCHEDULES:
            return f"schedule is {config.schedule!r}; it must be one of {', '.join(SCHEDULES)}"
        walk = self.walk(problem, target, config)
        if walk.threads > 1024:
            return f"a block would have {walk.threads} threads; the limit is 1024"
        if _shared_bytes(walk, config) > target.shared_bytes_per_block:
            return f"the weights and patches do not fit the shared memory of {target.arch}"
        if _rectangles(problem, config) * walk.slabs > rectangles.MAX_TILES:
            return "there are too many tiles to count in 32 bits"
        return None if _resident(target, walk, config) else "the tile does not fit the registers"

    def estimate(self, problem: ConvProblem, target: Target, config: ConfigT) -> float:
        walk, size = self.walk(problem, target, config), problem.input.dtype.size_bytes
        whole = problem.input.is_planar or walk.runs * walk.run_c >= problem.input.shape[1]
        along_row = walk.columns * (1 if problem.input.is_planar else walk.runs * walk.run_c)
        run_bytes = size * (along_row if whole else walk.runs * walk.run_c)
        cells, able = walk.columns * walk.runs * walk.run_pitch // walk.vector, target.has(Feature.CP_ASYNC)
        tiles, blocks = _rectangles(problem, config) * walk.slabs, _blocks(problem, target, walk, config)
        patch = Transfer.of(walk.threads, walk.rows, cells, walk.vector * size, run_bytes, able)
        # From planes, a warp's stores go to one channel of neighbouring pixels, which may share a bank.
        conflicts = (min(math.gcd(walk.pixel_bytes // 4, 32), walk.columns) - 1) * problem.input.is_planar
        passes = 1 + len(conv.pixel_operands(problem))  # an operand is read as the result is written
        work = Work(
            tiles,
            blocks,
            walk.threads,
            _resident(target.carrier or target, walk, config),
            config.schedule,
            ceil_div(tiles, blocks),
            walk.weights,
            patch,
            walk.multiply_clocks,
            walk.others + patch.cells * _SLOTS_PER_CONFLICT * conflicts,
            walk.wavefronts,
            walk.stores * passes,
            walk.stored_sectors * passes,
            run_bytes,
        )
        return rectangle_costs.estimate(problem, target, work, self.costs)

    def variants(self, config: ConfigT) -> list[ConfigT]:
        return [config._replace(prefetch=not config.prefetch)]

    def approach(self, config: ConfigT) -> object:
        return config.schedule

    def design(self, config: ConfigT) -> object:
        return config._replace(tile_h=0, tile_w=0)

    def build(self, problem: ConvProblem, target: Target, config: ConfigT) -> Plan:
        walk, (seen, constants) = self.walk(problem, target, config), self.specialisation(problem, target, config)
        blocks, count = _blocks(problem, target, walk, config), _rectangles(problem, config)
        launch = conv.kernel(
            seen,
            name=f"{self.name}_fprop_{problem.input.dtype.cuda_name}_{config.tile_h}x{config.tile_w}x{config.tile_g}",
            entry=self.name,
            constants={
                **rectangles.constants(problem, target, config.tile_h, config.tile_w, [problem.padding_mode] * 2),
                **constants,
                "TILE_G": config.tile_g,
                "FIXED_WEIGHT": problem.fixed_weight,
                "SLABS": walk.slabs,
                "CHANNELS": problem.input.shape[1],
                "PATCH_H": walk.rows,
                "PATCH_W": walk.columns,
                "RUNS": walk.runs,
                "RUN_C": walk.run_c,
                "RUN_PITCH": walk.run_pitch,
                "PIXEL_BYTES": walk.pixel_bytes,
                "ROW_BYTES": walk.row_bytes,
                "X_VECTOR": walk.vector,
                "STAGES": _stages(config),
                "PATCHES": round_up(walk.weight_bytes, 128),
                "PATCH_BYTES": round_up(walk.rows * walk.row_bytes, 128),
            },
            parameters={
                **rectangles.parameters(problem, target, config.tile_h, config.tile_w, blocks, config.prefetch),
                "tiles": fields.integer(count),
                "backwards": fields.integer(0),
            },
            threads=walk.threads,
            blocks_per_sm=_resident(target, walk, config),
            family=self.name,
            config=config._asdict(),
            grid=(blocks, 1, 1),
            shared_bytes=target.shared_bytes_to_spread(blocks, _shared_bytes(walk, config)),
            multiply_adds=problem.flops // 2,
            dependent=target.has(Feature.DEPENDENT_LAUNCH),
            early_reads=(WEIGHT,) if problem.fixed_weight else (),
        )
        return Plan((launch,), problem.tensors, OUTPUT)
