"""The host side of patch_walk.cuh: the limits and the plan that the stem and depthwise families share."""

from abc import abstractmethod
from typing import Any, NamedTuple, TypeVar

from convsmith.kernels.codegen import conv_config
from convsmith.kernels.codegen.source import Constants
from convsmith.kernels.direct import cost, output_tile
from convsmith.kernels.direct.cost import Transfer, Work
from convsmith.kernels.direct.smem_tile import Table
from convsmith.kernels.family import ConvFamily, ConvT
from convsmith.kernels.transforms import wgrad
from convsmith.program import parameters as fields
from convsmith.program.program import Program
from convsmith.program.sizes import ceil_div, least, most, round_up
from convsmith.spec.conv import WEIGHT, ConvProblem, WgradProblem
from convsmith.spec.target import Feature, Target

# A block takes one tile; or many, one after another; or many, loading each during the one before.
SCHEDULES = ("once", "loop", "ahead")
_SLOTS_PER_CONFLICT = 3
_MAX_PHASES = 16
ConfigT = TypeVar("ConfigT", bound=Any)


class Walk(NamedTuple):
    """What a family derives from one of its configs. Shared memory holds the weights, then stages of the tables."""

    threads: int
    registers: int  # an estimate, from ptxas's reports, of what a thread needs in order not to spill
    slabs: int
    tables: tuple[Table, ...]  # the patch, and for wgrad the gradients
    weights: Transfer  # or for wgrad, the sums
    # The cost of a tile
    multiply_clocks: float
    others: float
    wavefronts: float
    stores: float = 0
    stored_sectors: float = 0
    weight_bytes: int = 0
    sums_bytes: int = 0  # that wgrad lays over the stages


def laying_sums(count: int, parts: int, size: int) -> Transfer:
    """What it costs a block of wgrad to add up its parts, and write its share."""
    return Transfer(0, count * parts / 32, 1, count * size / cost.SECTOR_BYTES)


def _stages(config: Any) -> int:
    return 2 if config.schedule == "ahead" else 1


def _stage_bytes(walk: Walk) -> int:
    return sum(table.size_bytes for table in walk.tables)


def _shared_bytes(walk: Walk, config: Any) -> int:
    return max(round_up(walk.weight_bytes, 128) + _stages(config) * _stage_bytes(walk), walk.sums_bytes)


def _resident(target: Target, walk: Walk, config: Any) -> int:
    return target.resident_blocks(walk.threads, walk.registers, _shared_bytes(walk, config))


def _rectangles(problem: ConvProblem, config: Any) -> int:
    height, width = output_tile.lattices(problem)
    return problem.input.shape[0] * height.tiles(config.tile_h) * width.tiles(config.tile_w)


def _blocks(problem: ConvProblem, target: Target, walk: Walk, config: Any) -> int:
    count = _rectangles(problem, config)
    if config.schedule == "once":
        return count * walk.slabs
    slots = target.sm_count * _resident(target.carrier or target, walk, config)
    return least(count, most(slots // walk.slabs, 1)) * walk.slabs


class PatchFamily(ConvFamily[ConvT, ConfigT]):
    """Its configs have `tile_h`, `tile_w`, `tile_g`, `schedule` and `prefetch`."""

    @abstractmethod
    def walk(self, problem: ConvT, target: Target, config: ConfigT) -> Walk: ...

    @abstractmethod
    def specialisation(self, problem: ConvT, target: Target, config: ConfigT) -> tuple[ConvT, Constants]:
        """The problem as the kernel's output map sees it, and the family's own constants."""

    def precision(self, problem: ConvT) -> str:
        """The permission that its kernel makes use of."""
        return "full"

    def rejects(self, problem: ConvT, target: Target) -> str | None:
        if not problem.pixels:
            return "there is nothing to sum"
        return "its counts have 32 bits" if conv_config.needs_wide_counts(problem) else output_tile.obstacle(problem)

    def takes_phases(self, problem: ConvT) -> bool:
        return problem.phases <= _MAX_PHASES and all(axis.dilation == 1 for axis in problem.sweeps)

    def scheduled(self, problem: ConvT, target: Target, config: ConfigT) -> list[ConfigT]:
        """The config under each schedule, from its own on, that makes a difference."""
        walk = self.walk(problem, target, config)
        if _rectangles(problem, config) * walk.slabs <= target.sm_count * _resident(target, walk, config):
            return [config]
        widest_bytes = max(table.vector for table in walk.tables) * problem.input.dtype.size_bytes
        overlaps = target.has(Feature.CP_ASYNC) and widest_bytes >= 4
        able = SCHEDULES[SCHEDULES.index(config.schedule) : 3 if overlaps else 2]
        return [config._replace(schedule=schedule) for schedule in able]

    def flaw(self, problem: ConvT, target: Target, config: ConfigT) -> str | None:
        if config.schedule not in SCHEDULES:
            return f"schedule is {config.schedule!r}; it must be one of {', '.join(SCHEDULES)}"
        walk = self.walk(problem, target, config)
        if walk.threads > 1024:
            return f"a block would have {walk.threads} threads; the limit is 1024"
        if _shared_bytes(walk, config) > target.shared_bytes_per_block:
            return f"the weights and patches do not fit the shared memory of {target.arch}"
        if isinstance(problem, WgradProblem) and config.schedule == "once":
            return "wgrad's schedule must be loop or ahead"
        if _rectangles(problem, config) * walk.slabs > output_tile.MAX_TILES:
            return "there are too many tiles to count in 32 bits"
        return None if _resident(target, walk, config) else "the tile does not fit the registers"

    def estimate(self, problem: ConvT, target: Target, config: ConfigT) -> float:
        walk, size = self.walk(problem, target, config), problem.input.dtype.size_bytes
        tiles, blocks = _rectangles(problem, config) * walk.slabs, _blocks(problem, target, walk, config)
        transfers = [table.transfer(walk.threads, size, target) for table in walk.tables]
        conflicts = sum(
            transfer.cells * table.conflicts for transfer, table in zip(transfers, walk.tables, strict=True)
        )
        passes = 1 + len(conv_config.pixel_operands(problem))  # an operand is read as the result is written
        work = Work(
            tiles,
            blocks,
            walk.threads,
            _resident(target.carrier or target, walk, config),
            config.schedule,
            ceil_div(tiles, blocks),
            walk.weights,
            Transfer(*map(sum, zip(*transfers, strict=True))),
            walk.multiply_clocks,
            walk.others + _SLOTS_PER_CONFLICT * conflicts,
            walk.wavefronts,
            walk.stores * passes,
            walk.stored_sectors * passes,
            walk.tables[0].run_bytes(size),
        )
        is_wgrad = isinstance(problem, WgradProblem)
        summing_us = wgrad.summing_us(problem, target, problem.c, blocks // walk.slabs) if is_wgrad else 0
        return cost.estimate(problem, target, work, f"{self.name}_wgrad" if is_wgrad else self.name) + summing_us

    def variants(self, config: ConfigT) -> list[ConfigT]:
        return [config._replace(prefetch=not config.prefetch)]

    def approach(self, config: ConfigT) -> object:
        return config.schedule

    def design(self, config: ConfigT) -> object:
        return config._replace(tile_h=0, tile_w=0)

    def build(self, problem: ConvT, target: Target, config: ConfigT) -> Program:
        walk, (seen, constants) = self.walk(problem, target, config), self.specialisation(problem, target, config)
        blocks, count = _blocks(problem, target, walk, config), _rectangles(problem, config)
        is_wgrad, tile = isinstance(problem, WgradProblem), f"{config.tile_h}x{config.tile_w}x{config.tile_g}"
        kernel: dict[str, Any] = {
            "name": conv_config.kernel_name(self.name, problem, self.precision(problem), tile),
            "precision": self.precision(problem),
            "header": f"direct/{self.name}/{'wgrad' if is_wgrad else 'fprop'}.cuh",
            "types": {name: table.cuda_type for name, table in zip(("Patch", "Gradients"), walk.tables, strict=False)},
            "constants": {
                **output_tile.constants(problem, target, config.tile_h, config.tile_w, [problem.padding_mode] * 2),
                **constants,
                "TILE_G": config.tile_g,
                "FIXED_WEIGHT": problem.fixed_weight,
                "SLABS": walk.slabs,
                "STAGES": _stages(config),
                "PATCHES": round_up(walk.weight_bytes, 128),
                "GRADIENTS": walk.tables[0].size_bytes,
                "STAGE_BYTES": _stage_bytes(walk),
            },
            "parameters": {
                **output_tile.parameters(problem, target, config.tile_h, config.tile_w, blocks, config.prefetch),
                "tiles": fields.integer(count),
                "backwards": fields.integer(0),
            },
            "threads": walk.threads,
            "blocks_per_sm": _resident(target, walk, config),
            "family": self.name,
            "config": config._asdict(),
            "grid": (blocks, 1, 1),
            "shared_bytes": target.shared_bytes_to_spread(blocks, _shared_bytes(walk, config)),
            "multiply_adds": problem.flops // 2,
            "dependent": target.has(Feature.PDL),
            "early_reads": (WEIGHT,) if problem.fixed_weight else (),
        }
        if is_wgrad:
            return wgrad.plan(seen, target, pitch=problem.c, count=blocks // walk.slabs, direct=False, **kernel)
        return Program.of(problem, (conv_config.kernel(seen, **kernel),))
