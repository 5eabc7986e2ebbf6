"""The host side of mainloop.cuh: the limits and the launches of the stem, depthwise and banded families."""

from abc import abstractmethod
from typing import Any, NamedTuple, TypeVar

from convsmith.kernels.codegen import conv_config
from convsmith.kernels.codegen.source import Constants
from convsmith.kernels.direct import cost, output_tile
from convsmith.kernels.direct.cost import Transfer, Work
from convsmith.kernels.direct.smem_tile import SmemTile
from convsmith.kernels.family import ConvFamily, ConvT
from convsmith.kernels.transforms import wgrad
from convsmith.program import parameters as fields
from convsmith.program.program import Program
from convsmith.spec.conv import WEIGHT, ConvProblem, WgradProblem
from convsmith.spec.sizes import ceil_div, least, most, round_up
from convsmith.spec.target import Feature, Target

# A block computes one tile; or many in turn; or many, with the next one's load in flight.
SCHEDULES = ("once", "loop", "ahead")
_SLOTS_PER_CONFLICT = 3
_MAX_PHASES = 16
_TILE_PLANES = (1, 2, 4, 8)
ConfigT = TypeVar("ConfigT", bound=Any)


class Traits(NamedTuple):
    """What a family derives from one of its configs. Shared memory holds the weights, and then the pipeline stages."""

    threads: int
    registers: int  # an estimate, from ptxas's reports, of what a thread needs in order not to spill
    channel_tiles: int
    smem_tiles: tuple[SmemTile, ...]  # the patch, and for wgrad the gradients
    weights: Transfer  # or for wgrad, the accumulators
    # The cost of one tile, as in cost.Work:
    multiply_clocks: float
    others: float
    wavefronts: float
    stores: float = 0
    stored_sectors: float = 0
    weight_bytes: int = 0
    accumulators_bytes: int = 0  # that wgrad writes over the stages


def reducing_parts(count: int, parts: int, size: int) -> Transfer:
    """What it costs a block of wgrad to add its parts, and to store its split."""
    return Transfer(0, count * parts / 32, 1, count * size / cost.SECTOR_BYTES)


def _tile(config: Any) -> output_tile.Tile:
    return output_tile.Tile(config.tile_h, config.tile_w, getattr(config, "tile_d", 1))


def _stages(config: Any) -> int:
    return 2 if config.schedule == "ahead" else 1


def _stage_bytes(traits: Traits) -> int:
    return sum(smem_tile.size_bytes for smem_tile in traits.smem_tiles)


def _shared_bytes(traits: Traits, config: Any) -> int:
    return max(round_up(traits.weight_bytes, 128) + _stages(config) * _stage_bytes(traits), traits.accumulators_bytes)


def _resident(target: Target, traits: Traits, config: Any) -> int:
    return target.resident_blocks(traits.threads, traits.registers, _shared_bytes(traits, config))


def _output_tiles(problem: ConvProblem, config: Any) -> int:
    height, width = output_tile.lattices(problem)
    count = problem.input.shape[0] * height.tiles(config.tile_h) * width.tiles(config.tile_w)
    return count * output_tile.lattice_of(problem.depth).tiles(config.tile_d) if problem.has_depth else count


def _blocks(problem: ConvProblem, target: Target, traits: Traits, config: Any) -> int:
    count = _output_tiles(problem, config)
    if config.schedule == "once":
        return count * traits.channel_tiles
    slots = target.sm_count * _resident(target.jit_target or target, traits, config)
    return least(count, most(slots // traits.channel_tiles, 1)) * traits.channel_tiles


class DirectFamily(ConvFamily[ConvT, ConfigT]):
    """Its configs have `tile_h`, `tile_w`, `tile_g`, `schedule` and `prefetch`; and `tile_d` if it takes a depth."""

    @abstractmethod
    def plane_traits(self, problem: ConvT, target: Target, config: ConfigT) -> Traits:
        """For a tile of one plane, as if its patch had one plane too."""

    def traits(self, problem: ConvT, target: Target, config: ConfigT) -> Traits:
        if not problem.has_depth:
            return self.plane_traits(problem, target, config)
        one, planes = self.plane_traits(problem, target, config._replace(tile_d=1)), config.tile_d
        (patch, *gradients), depth = one.smem_tiles, output_tile.lattice_of(problem.depth)
        return one._replace(
            smem_tiles=(patch._replace(planes=depth.patch(planes)), *(g._replace(planes=planes) for g in gradients)),
            multiply_clocks=planes * one.multiply_clocks,
            others=planes * one.others,
            wavefronts=planes * one.wavefronts,
            stores=planes * one.stores,
            stored_sectors=planes * one.stored_sectors,
        )

    @abstractmethod
    def specialisation(self, problem: ConvT, target: Target, config: ConfigT) -> tuple[ConvT, Constants]:
        """The problem as the kernel's epilogue sees it, and the family's own constants."""

    def precision(self, problem: ConvT) -> str:
        """The math mode that its kernel uses."""
        return "full"

    def why_unsupported(self, problem: ConvT, target: Target) -> str | None:
        if not problem.pixels:
            return "the batch is empty"
        return (
            "its counts have 32 bits"
            if conv_config.needs_wide_counts(problem)
            else output_tile.why_unsupported(problem)
        )

    def takes_phases(self, problem: ConvT) -> bool:
        return problem.phases <= _MAX_PHASES and all(axis.dilation == 1 for axis in problem.sub_convs)

    def scheduled(self, problem: ConvT, target: Target, config: ConfigT) -> list[ConfigT]:
        """The config at each depth of tile, and under each schedule, that is worth considering."""
        if not problem.has_depth:
            return self._schedules(problem, target, config)
        deep = (config._replace(tile_d=side) for side in output_tile.lattice_of(problem.depth).sides(1, _TILE_PLANES))
        return [each for deepened in deep for each in self._schedules(problem, target, deepened)]

    def _schedules(self, problem: ConvT, target: Target, config: ConfigT) -> list[ConfigT]:
        """The config under its own schedule and each later one, if those would make a difference."""
        traits = self.traits(problem, target, config)
        if _output_tiles(problem, config) * traits.channel_tiles <= target.sm_count * _resident(target, traits, config):
            return [config]
        widest_bytes = max(smem_tile.vector for smem_tile in traits.smem_tiles) * problem.input.dtype.size_bytes
        overlaps = target.has(Feature.CP_ASYNC) and widest_bytes >= 4
        able = SCHEDULES[SCHEDULES.index(config.schedule) : 3 if overlaps else 2]
        return [config._replace(schedule=schedule) for schedule in able]

    def why_config_unsupported(self, problem: ConvT, target: Target, config: ConfigT) -> str | None:
        if config.schedule not in SCHEDULES:
            return f"schedule is {config.schedule!r}; it must be one of {', '.join(SCHEDULES)}"
        if _tile(config).planes > 1 and not problem.has_depth:
            return "tile_d must be 1, as there is no depth"
        traits = self.traits(problem, target, config)
        if traits.threads > 1024:
            return f"a block would have {traits.threads} threads; the limit is 1024"
        if _shared_bytes(traits, config) > target.shared_bytes_per_block:
            return f"the weights and patches do not fit the shared memory of {target.arch}"
        if isinstance(problem, WgradProblem) and config.schedule == "once":
            return "wgrad's schedule must be loop or ahead"
        if _output_tiles(problem, config) * traits.channel_tiles > output_tile.MAX_TILES:
            return "there are too many tiles to count in 32 bits"
        return None if _resident(target, traits, config) else "the tile does not fit the registers"

    def estimate(self, problem: ConvT, target: Target, config: ConfigT) -> float:
        traits, size = self.traits(problem, target, config), problem.input.dtype.size_bytes
        tiles, blocks = _output_tiles(problem, config) * traits.channel_tiles, _blocks(problem, target, traits, config)
        transfers = [smem_tile.transfer(traits.threads, size, target) for smem_tile in traits.smem_tiles]
        conflicts = sum(
            transfer.cells * smem_tile.conflicts
            for transfer, smem_tile in zip(transfers, traits.smem_tiles, strict=True)
        )
        passes = 1 + len(conv_config.pixel_operands(problem))  # reading an operand costs as much as storing the result
        work = Work(
            tiles,
            blocks,
            traits.threads,
            _resident(target.jit_target or target, traits, config),
            config.schedule,
            ceil_div(tiles, blocks),
            traits.weights,
            Transfer(*map(sum, zip(*transfers, strict=True))),
            traits.multiply_clocks,
            traits.others + _SLOTS_PER_CONFLICT * conflicts,
            traits.wavefronts,
            traits.stores * passes,
            traits.stored_sectors * passes,
            traits.smem_tiles[0].run_bytes(size),
        )
        is_wgrad = isinstance(problem, WgradProblem)
        reduction_us = wgrad.reduction_us(problem, target, problem.c, blocks // traits.channel_tiles) if is_wgrad else 0
        return cost.estimate(problem, target, work, f"{self.name}_wgrad" if is_wgrad else self.name) + reduction_us

    def variants(self, config: ConfigT) -> list[ConfigT]:
        return [config._replace(prefetch=not config.prefetch)]

    def approach(self, config: ConfigT) -> object:
        return config.schedule

    def design(self, config: ConfigT) -> object:
        return config._replace(**{side: 0 for side in ("tile_d", "tile_h", "tile_w") if side in config._fields})

    def kernel(self, problem: ConvT, target: Target, config: ConfigT) -> tuple[ConvT, dict[str, Any]]:
        """The arguments of `conv_config.kernel`."""
        traits, (seen, constants) = self.traits(problem, target, config), self.specialisation(problem, target, config)
        blocks, count = _blocks(problem, target, traits, config), _output_tiles(problem, config)
        is_wgrad, tile = isinstance(problem, WgradProblem), f"{config.tile_h}x{config.tile_w}x{config.tile_g}"
        tile = f"{config.tile_d}x{tile}" if problem.has_depth else tile
        return seen, {
            "name": conv_config.kernel_name(self.name, problem, self.precision(problem), tile),
            "precision": self.precision(problem),
            "header": f"direct/{self.name}/{'wgrad' if is_wgrad else 'fprop'}.cuh",
            "types": {
                name: smem_tile.cuda_type
                for name, smem_tile in zip(("Patch", "Gradients"), traits.smem_tiles, strict=False)
            },
            "constants": {
                **output_tile.constants(problem, target, _tile(config), [problem.padding_mode] * 2),
                **constants,
                "TILE_G": config.tile_g,
                "FIXED_WEIGHT": problem.fixed_weight,
                "CHANNEL_TILES": traits.channel_tiles,
                "STAGES": _stages(config),
                "STAGES_OFFSET": round_up(traits.weight_bytes, 128),
                "GRADIENTS_OFFSET": traits.smem_tiles[0].size_bytes,
                "STAGE_BYTES": _stage_bytes(traits),
            },
            "parameters": {
                **output_tile.parameters(problem, target, _tile(config), blocks, config.prefetch),
                "tiles": fields.integer(count),
                "reverse_tiles": fields.integer(0),
            },
            "threads": traits.threads,
            "blocks_per_sm": _resident(target, traits, config),
            "family": self.name,
            "config": config._asdict(),
            "grid": (blocks, 1, 1),
            "shared_bytes": target.shared_bytes_to_spread(blocks, _shared_bytes(traits, config)),
            "multiply_adds": problem.flops // 2,
            "dependent": target.has(Feature.PDL),
            "early_reads": (WEIGHT,) if problem.fixed_weight else (),
        }

    def build(self, problem: ConvT, target: Target, config: ConfigT) -> Program:
        seen, kernel = self.kernel(problem, target, config)
        if isinstance(problem, WgradProblem):
            splits = kernel["grid"][0] // kernel["constants"]["CHANNEL_TILES"]
            return wgrad.plan(seen, target, pitch=problem.c, count=splits, direct=False, **kernel)
        return Program.of(problem, (conv_config.kernel(seen, **kernel),))
