"""fprop and dgrad on Hopper: the host side of fprop.cuh."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import lru_cache, partial
from itertools import product

from convsmith.kernels.codegen import conv_config
from convsmith.kernels.codegen.source import Code, Constants
from convsmith.kernels.core import pdl, warp_mma
from convsmith.kernels.epilogue import epilogue
from convsmith.kernels.family import ConvFamily, Pins
from convsmith.kernels.gemm.sm90 import config as sm90
from convsmith.kernels.gemm.sm90 import cost
from convsmith.kernels.gemm.sm90.config import (
    HALO_LOADS,
    MAX_CLUSTER,
    NO_FUSION,
    PREFETCHES,
    ROW_LOADS,
    SCHEDULES,
    FpropTraits,
    Fusion,
    WgmmaConfig,
)
from convsmith.kernels.gemm.sm90.wgmma_ptx import wgmma_wrapper
from convsmith.kernels.gemm.tma import conv_maps
from convsmith.program import parameters as fields
from convsmith.program.launch import KernelSpec
from convsmith.program.parameters import Field
from convsmith.program.program import Program
from convsmith.program.tensor_map import TensorMap
from convsmith.spec.conv import FIRST_OPERAND, INPUT, WEIGHT, FpropProblem
from convsmith.spec.sizes import ceil_div, most, typical
from convsmith.spec.target import Target

# (schedule, tile_n)
_SHAPES = (
    *(("single", 64), ("single", 128), ("pingpong", 64), ("pingpong", 128)),
    *(("halve_n", 128), ("halve_n", 256), ("halve_m", 64), ("halve_m", 128)),
)

_RESIDUAL_MAPS = ("residual_map", "second_residual_map", "third_residual_map")

traits_of = lru_cache(maxsize=8192)(FpropTraits)


@lru_cache(maxsize=16)
def _unsupported_loads(problem: FpropProblem) -> dict[str, str | None]:
    return {
        "im2col": conv_maps.why_im2col_unsupported(problem),
        **{load: conv_maps.why_patch_unsupported(problem, load) for load in HALO_LOADS},
        "planar": conv_maps.why_planar_unsupported(problem),
    }


@lru_cache(maxsize=64)
def _unsupported_stores(problem: FpropProblem, load: str) -> dict[str, str | None]:
    """For each store, fastest first: why it cannot be used, if that is so."""
    result, varying = problem.output, [problem.operands[index] for index in sm90.residual_operands(problem)]
    subtiles = by_tma = None
    if result.dtype.size_bytes == 8:
        subtiles = "the result has 64 bits"
    elif result.strides[1] != 1 and not result.is_planar:
        subtiles = "the result is neither channels-last nor planar"
    if len(varying) > len(_RESIDUAL_MAPS) or any(
        operand.dtype.size_bytes != result.dtype.size_bytes for operand in varying
    ):
        by_tma = "only three epilogue operands may vary by pixel, and they must be as wide as the result"
    elif problem.groups > 1 and problem.k % 64:
        by_tma = "a box of 64 filters would reach into the next group"
    for name, tensor in (("the result", result), *(("an epilogue operand", each) for each in varying)):
        if reason := conv_maps.why_unsupported(tensor, problem.k):
            by_tma = by_tma or f"{name} {reason}"
        elif load == "planar" or problem.phased or (load == "im2col" and tensor.pixel_stride is None):
            by_tma = by_tma or f"a tile's pixels are not one box of {name}"
    by_threads = "an epilogue operand varies by pixel" if conv_config.pixel_operands(problem) else None
    return {"tma": subtiles or by_tma, "threads": subtiles or by_threads, "staged": None}


def _input_map(problem: FpropProblem, config: WgmmaConfig, traits: FpropTraits) -> TensorMap:
    if config.load == "patch":
        return conv_maps.patch_map(problem, traits.patch_width, traits.patch_height)
    if config.load == "row":
        return conv_maps.row_map(problem, config.tile_m)
    if config.load == "im2col":
        return conv_maps.im2col_map(problem, config.tile_m)
    return conv_maps.plane_map(problem, traits.loads.tile_k)


@lru_cache(maxsize=16)
def _usual_prefetch(problem: FpropProblem, target: Target) -> str:
    """A kernel's first loads queue behind its prefetches. So those pay if they are small, or needed first anyway."""
    few_bytes = target.l2_bytes // 12
    if problem.weight.span_bytes > few_bytes // 2 and typical(problem.traffic_bytes) > 2 * few_bytes:
        return "none"
    return "both" if sm90.is_memory_bound(problem) or typical(problem.input.span_bytes) < few_bytes else "filters"


def _shared_bytes(target: Target, config: WgmmaConfig, traits: FpropTraits) -> int:
    """Resident pipelines may be small. A block then asks for more, so that the grid spreads evenly over the SMs."""
    spread = target.shared_bytes_to_spread(traits.blocks * config.split_k, traits.shared_bytes)
    most_bytes = max(target.shared_bytes_for(config.blocks_per_sm), traits.shared_bytes)
    return min(spread, most_bytes) if traits.is_resident else traits.shared_bytes


def _spare_registers(target: Target, loads: sm90.LoadTraits, schedule: str, tile: int, blocks_per_sm: int) -> int:
    """What a consumer has left beside the accumulators of a tile of so many outputs. It is negative if none fit."""
    consumers, parts_m, parts_n = SCHEDULES[schedule]
    registers = target.registers_for(blocks_per_sm, 128 * consumers * parts_m * parts_n + loads.threads)
    return sm90.most_accumulators(registers, loads.promotes) - tile // (128 * parts_m * parts_n)


def _ways_to_run(
    problem: FpropProblem, target: Target, pins: Pins, tile: tuple[int, int, str, str], occupancies: Iterable[int]
) -> Iterator[WgmmaConfig]:
    """Completes a config, given its tile. Only the choices that can matter with this many tiles are listed."""
    tile_m, tile_n, schedule, load = tile
    tiles = ceil_div(typical(problem.pixels), tile_m) * ceil_div(problem.k, tile_n) * problem.groups * problem.phases
    (prefetched,) = pins.among("prefetch", [_usual_prefetch(problem, target)])
    fastest = next(store for store, reason in _unsupported_stores(problem, load).items() if not reason)
    splits = [split for split in (1, 2, 3, 4, 6, 8) if split == 1 or tiles * split <= 2 * target.sm_count]
    for split_k, blocks_per_sm in product(pins.among("split_k", splits), occupancies):
        (store,) = pins.among("store", ["staged" if split_k > 1 else fastest])
        slots = target.sm_count * blocks_per_sm
        reused = store != "staged" and tiles > slots and not problem.phased
        one_tile = [store != "staged" and schedule != "pingpong" and tiles <= slots]
        if one_tile[0] and load != "im2col" and 2 * tiles > slots:  # tiles that overhang an image may need more waves
            one_tile.append(False)
        keeps = pins.among("keep_filters", (False, True) if reused else (False,))
        for keep, alone in product(keeps, pins.among("one_tile", one_tile)):
            yield WgmmaConfig(tile_m, tile_n, schedule, load, store, split_k, blocks_per_sm, keep, prefetched, alone)


class Wgmma(ConvFamily[FpropProblem, WgmmaConfig]):
    name = "wgmma"
    config_type = WgmmaConfig
    forms_addresses = False
    proposes_for_open_sizes = True

    def why_unsupported(self, problem: FpropProblem, target: Target) -> str | None:
        if reason := sm90.why_unsupported(problem, target):
            return reason
        if reason := conv_maps.why_weight_unsupported(problem):
            return f"the weight {reason}"
        if problem.groups > 1 and problem.c % warp_mma.k_block(problem):
            return f"with {problem.c} channels to a group, a k-block would read the next group's"
        reasons = _unsupported_loads(problem)
        return f"TMA cannot load the windows: {reasons['im2col']}" if all(reasons.values()) else None

    def proposals(self, problem: FpropProblem, target: Target, pins: Pins) -> Iterator[WgmmaConfig]:
        able = [load for load, reason in _unsupported_loads(problem).items() if not reason]
        loads = pins.among(
            "load", [load for load in able if load not in HALO_LOADS or problem.taps > problem.depth.taps] or able
        )
        for (schedule, tile_n), load in product(pins.applied(("schedule", "tile_n"), _SHAPES), loads):
            _, parts_m, parts_n = SCHEDULES.get(schedule, (1, 1, 1))
            widest = 2 * sm90.MAX_ACCUMULATORS * 64 * parts_n // tile_n * parts_m
            if not pins and tile_n > 64 and tile_n >= 2 * problem.k:
                continue
            across = conv_maps.PATCH_STRIP * parts_m if load == "patch" else problem.width.outputs
            covering = (
                typical(problem.pixels) if load == "im2col" else typical(problem.height.outputs) * typical(across)
            )
            widths = range(16 * parts_m, min(widest + 1, covering + 16 * parts_m), 16 * parts_m)
            spare = partial(_spare_registers, target, sm90.LoadTraits.of(problem, load, False), schedule)
            for tile_m in pins.among("tile_m", widths):
                # One block is always proposed, so that a pinned tile which cannot run is refused with its reason.
                usual = (n for n in (1, 2, 3) if n == 1 or (schedule in SCHEDULES and spare(tile_m * tile_n, n) >= 0))
                tile = (tile_m, tile_n, schedule, load)
                yield from _ways_to_run(problem, target, pins, tile, pins.among("blocks_per_sm", usual))

    def variants(self, config: WgmmaConfig) -> list[WgmmaConfig]:
        return [config._replace(prefetch=other) for other in PREFETCHES if other != config.prefetch]

    def padded_channels(self, c: int, vector: int) -> int:
        return sm90.padded_channels(c, vector)

    def approach(self, config: WgmmaConfig) -> object:
        return config.load

    def why_config_unsupported(
        self, problem: FpropProblem, target: Target, config: WgmmaConfig, fusion: Fusion = NO_FUSION
    ) -> str | None:
        named: dict[str, Collection[str]] = {
            "schedule": SCHEDULES,
            "load": _unsupported_loads(problem),
            "store": _unsupported_stores(problem, config.load),
            "prefetch": PREFETCHES,
        }
        for field, names in named.items():
            if getattr(config, field) not in names:
                return f"{field} is {getattr(config, field)!r}; it must be one of {', '.join(names)}"
        consumers, parts_m, parts_n = SCHEDULES[config.schedule]
        if config.tile_m % (16 * parts_m) or config.tile_n not in (64 * parts_n, 128 * parts_n):
            return "a warpgroup takes 64 or 128 filters, and a multiple of 16 pixels"
        if reason := _unsupported_loads(problem)[config.load]:
            return reason
        if reason := _unsupported_stores(problem, config.load)[config.store]:
            return f"the {config.store} store cannot be used: {reason}"
        if config.store != "staged" and config.split_k > 1:
            return "split-K needs the staged store"
        if config.store == "staged" and (consumers > 1 or config.keep_filters):
            return "the staged store takes one tile to a block, which rules out pingpong and keep_filters"
        if config.one_tile and consumers > 1:
            return "pingpong needs two tiles to a block, which rules out one_tile"
        if config.keep_filters and problem.phased:
            return "a block's filters change with its phase, which rules out keep_filters"

        loads = sm90.LoadTraits.of(problem, config.load, fusion.has_prologue)  # the other traits take longer
        spare = _spare_registers(target, loads, config.schedule, config.tile_m * config.tile_n, config.blocks_per_sm)
        if spare < fusion.registers(config.load):
            return "the tile does not fit the registers"
        traits = traits_of(problem, target, config, fusion.has_prologue)
        # Thread stores need registers for addresses, and other operands for their values. Promotion's are free by then.
        needs_more = (config.store == "threads" or bool(traits.residuals or traits.row_operands)) and not loads.promotes
        if needs_more and spare < fusion.registers(config.load) + 8:
            return "the tile does not fit the registers"
        if config.split_k > min(traits.pixel_loads, MAX_CLUSTER):
            return f"split_k is {config.split_k}; here it can be at most {min(traits.pixel_loads, MAX_CLUSTER)}"
        if traits.tiles > conv_config.MAX_GRID_X // 2:
            return "there are too many tiles to count in 32 bits"
        if not traits.fits:
            return "the stages do not fit shared memory"
        return _input_map(problem, config, traits).why_unsupported() if traits.patch else None

    def estimate(self, problem: FpropProblem, target: Target, config: WgmmaConfig) -> float:
        return cost.estimate_fprop(problem, target, config, traits_of(problem, target, config, False))

    def build(self, problem: FpropProblem, target: Target, config: WgmmaConfig) -> Program:
        return Program.of(problem, [self.launch(problem, target, config, "fprop", {}, {})])

    def launch(
        self,
        problem: FpropProblem,
        target: Target,
        config: WgmmaConfig,
        kernel: str,
        more_constants: Constants,
        more_parameters: Mapping[str, Field],
        functors: str = "",
    ) -> KernelSpec:
        """`kernel` names the header, which is that of plain fprop or one that extends it."""
        traits = traits_of(problem, target, config, bool(more_constants.get("HAS_PROLOGUE")))
        transposed = conv_maps.has_transposed_filters(problem)
        prefetched = {"none": (), "filters": (WEIGHT,), "both": (INPUT, WEIGHT)}[config.prefetch]
        parameters = {
            "x_map": fields.mapped(_input_map(problem, config, traits)),
            "f_map": fields.mapped(conv_maps.filter_map(problem, config.tile_n, traits.loads.tile_k)),
            **pdl.spans(problem, target, prefetched, traits.blocks * config.split_k),
            "tiles": fields.integer(traits.tiles),
            "reverse_tiles": fields.integer(0),
        }
        if config.store == "tma":
            parameters["y_map"] = fields.mapped(conv_maps.result_map(problem, traits.store_rows, config.load))
        for name, operand in zip(_RESIDUAL_MAPS, traits.residuals, strict=False):
            recipe = conv_maps.result_map(problem, traits.store_rows, config.load, FIRST_OPERAND + operand)
            parameters[name] = fields.mapped(recipe)
        if problem.phased:
            parameters["tiles_per_wave"] = fields.divisor(most(traits.blocks // problem.phases, 1))
        if config.load != "im2col":
            parameters["patches_across"] = fields.divisor(traits.patches_across)
        if traits.patch:
            parameters["patches_down"] = fields.divisor(traits.patches_down)
        precision, tile = warp_mma.precision(problem, by_warpgroups=True), config.tile_m * config.tile_n
        suffix = "" if kernel == "fprop" else f"_{kernel}"
        return conv_config.kernel(
            problem,
            name=conv_config.kernel_name(
                self.name, problem, precision, f"{config.tile_m}x{config.tile_n}_{config.load}{suffix}"
            ),
            precision=precision,
            header=f"gemm/sm90/{kernel}.cuh",
            functors=functors,
            constants={
                "TILE_M": config.tile_m,
                "TILE_N": config.tile_n,
                **traits.loads.constants(problem),
                "WARPGROUP_M": traits.warpgroup_m,
                "WARPGROUP_N": traits.warpgroup_n,
                "CONSUMERS": traits.consumers,
                "SPLIT_K": config.split_k,
                "LOAD": Code(f"Load::{config.load}"),
                **({"Y_PIXEL_VECTOR": epilogue.pixel_vector(problem.output)} if traits.patch else {}),
                **({"ROW_LEAD": conv_maps.row_lead(problem, config.load)} if config.load in ROW_LOADS else {}),
                "HAS_HISTORY": "history_map" in more_parameters,
                "HAS_POOL": False,
                "SECOND_END": 0,
                "FILTERS_TRANSPOSED": transposed,
                "PERSISTENT": traits.persistent,
                "ONE_TILE": traits.has_one_tile,
                "RESIDENT": traits.is_resident,
                "KEEP_FILTERS": config.keep_filters,
                "TMA_STORE": config.store == "tma",
                "FIXED_WEIGHT": problem.fixed_weight,
                "PIXEL_STAGES": traits.pixel_stages,
                "PIXEL_STAGE_BYTES": traits.pixel_stage_bytes,
                "FILTER_OFFSET": traits.filter_offset,
                "FILTER_STAGES": traits.filter_stages,
                "STORE_OFFSET": traits.store_offset,
                "STORE_BUFFERS": traits.store_buffers,
                "SUBTILE_BYTES": traits.subtile_bytes,
                "STORE_ROWS": traits.store_rows,
                "LOADS_IN_FLIGHT": 48 if target.registers_for(config.blocks_per_sm, traits.threads) > 128 else 16,
                "STAGING_PITCH": sm90.staging_pitch(config.tile_n),
                "PIXEL_BARRIERS": traits.pixel_barriers,
                "FILTER_BARRIERS": traits.filter_barriers,
                "ROW_OPERANDS": sum(1 << index for index in traits.row_operands),
                "ROW_TABLES": traits.row_tables,
                "RESIDUALS": len(traits.residuals),
                "RESIDUAL_BARRIERS": traits.residual_barriers,
                **more_constants,
            },
            parameters={**parameters, **more_parameters},
            threads=traits.threads,
            blocks_per_sm=config.blocks_per_sm,
            wrappers=wgmma_wrapper(
                problem.weight.dtype, problem.input.dtype, traits.warpgroup_m, transposed, config.load == "planar"
            ),
            family=self.name,
            config=config._asdict(),
            grid=(traits.blocks, config.split_k, 1),
            cluster=(1, config.split_k, 1),
            shared_bytes=_shared_bytes(target, config, traits),
            multiply_adds=round(traits.tiles * traits.k_tiles * problem.tap_fraction * tile * traits.loads.tile_k),
            dependent=True,
            early_reads=(WEIGHT,) if problem.fixed_weight else (),
        )
