"""wgrad on Hopper: the host side of wgrad.cuh."""

from collections.abc import Iterator, Mapping
from itertools import product

from convsmith.kernels.codegen import conv_config
from convsmith.kernels.codegen.source import Constants
from convsmith.kernels.core import pdl, warp_mma
from convsmith.kernels.family import ConvFamily, Pins
from convsmith.kernels.gemm.sm90 import config as sm90
from convsmith.kernels.gemm.sm90 import cost
from convsmith.kernels.gemm.sm90.config import (
    MAX_CLUSTER,
    NO_FUSION,
    Fusion,
    WgmmaWgradConfig,
    WgradTraits,
    wgrad_pitch,
    wgrad_tiles,
)
from convsmith.kernels.gemm.sm90.wgmma_ptx import wgmma_from_registers_wrapper, wgmma_wrapper
from convsmith.kernels.gemm.tma import conv_maps
from convsmith.kernels.transforms import wgrad
from convsmith.program import parameters as fields
from convsmith.program.parameters import Field
from convsmith.program.program import Program
from convsmith.spec.conv import GRADIENT, INPUT, WgradProblem
from convsmith.spec.sizes import ceil_div
from convsmith.spec.target import Target

_SHAPES = ((64, 1), (128, 1), (128, 2), (192, 3), (256, 2))  # (tile_n, warpgroups)
_TILES_M = (16, 32, 64, 128, 192, 256)


def _splits(k_tiles: int, tiles: int, slots: int, cluster: int) -> set[int]:
    """The split-K factors that fill the GPU or half of it, and one cluster alone, which needs no second launch."""
    most = min(slots // tiles, k_tiles // 2, wgrad.MAX_SPLITS) // cluster
    return {count * cluster for count in (most, most // 2, 1 if 0 < most < 4 or cluster == 1 else 0) if count}


def _needs_idle_gpu(config: WgmmaWgradConfig, traits: WgradTraits) -> bool:
    """Whether the launch goes without PDL, so that the tiles of one split, which read the same pixels, share a GPC.

    Only an idle GPU places consecutive blocks in one GPC. Under PDL each block takes whichever SM comes free next, and
    the extra traffic from L2 costs more than the early start saves. Clusters are scattered over the GPCs either way.
    """
    return config.cluster == 1 and config.split_k > 1 and traits.tiles > 1


class WgmmaWgrad(ConvFamily[WgradProblem, WgmmaWgradConfig]):
    name = "wgmma"
    config_type = WgmmaWgradConfig
    forms_addresses = False

    def why_unsupported(self, problem: WgradProblem, target: Target) -> str | None:
        if reason := sm90.why_unsupported(problem, target):
            return reason
        if not problem.pixels:
            return "the batch is empty"
        if reason := conv_maps.why_unsupported(problem.gradient, problem.k):
            return f"the gradient {reason}"
        return (reason := conv_maps.why_im2col_unsupported(problem)) and f"TMA cannot load the windows: {reason}"

    def proposals(self, problem: WgradProblem, target: Target, pins: Pins) -> Iterator[WgmmaWgradConfig]:
        filters, columns = wgrad.filters_of(problem), problem.taps * wgrad_pitch(problem)
        tiles_m = [side for side in _TILES_M if min(filters, 64) <= side < max(1.5 * filters, 2 * min(filters, 64), 17)]
        shapes = [row for row in _SHAPES if pins or row[0] <= max(columns, 64)]
        (prefetched,) = pins.among(
            "prefetch", [sm90.is_memory_bound(problem) or problem.traffic_bytes < target.l2_bytes // 12]
        )
        for tile_m, (tile_n, count), blocks_per_sm, cluster in product(
            pins.among("tile_m", tiles_m),
            pins.applied(("tile_n", "warpgroups"), shapes),
            pins.among("blocks_per_sm", (1, 2)),
            pins.among("cluster", (1, 2, 3, 4, 6, 8)),
        ):
            slots, tiles = cost.usable_sms(target, cluster) * blocks_per_sm, wgrad_tiles(problem, tile_m, tile_n)
            for split_k in pins.among(
                "split_k",
                sorted(_splits(ceil_div(problem.pixels, conv_maps.tile_k(problem)), tiles, slots, cluster)),
            ):
                yield WgmmaWgradConfig(tile_m, tile_n, count, split_k, cluster, blocks_per_sm, prefetched)

    def variants(self, config: WgmmaWgradConfig) -> list[WgmmaWgradConfig]:
        return [config._replace(prefetch=not config.prefetch)]

    def padded_channels(self, c: int, vector: int) -> int:
        return sm90.padded_channels(c, vector)

    def approach(self, config: WgmmaWgradConfig) -> object:
        return config.cluster > 1, config.cluster == config.split_k

    def why_config_unsupported(
        self, problem: WgradProblem, target: Target, config: WgmmaWgradConfig, fusion: Fusion = NO_FUSION
    ) -> str | None:
        if config.tile_m % 16 or config.tile_m > 256 or (config.tile_n, config.warpgroups) not in _SHAPES:
            return f"tile_m must be a multiple of 16 up to 256, and (tile_n, warpgroups) one of {_SHAPES}"
        if config.cluster > MAX_CLUSTER or config.split_k % config.cluster:
            return f"cluster must divide split_k, and be at most {MAX_CLUSTER}"
        traits = WgradTraits(problem, target, config)
        if config.split_k > (most := min(traits.k_tiles, wgrad.MAX_SPLITS)):
            return f"split_k is {config.split_k}; here it can be at most {most}"
        atoms = config.tile_n // config.warpgroups // 64
        fragments = atoms * (16 + 2 * fusion.prologue_operands) if fusion.has_prologue else 0
        most = sm90.most_accumulators(traits.registers - fragments, traits.loads.promotes)
        if atoms * config.tile_m // 2 > most:
            return "the tile does not fit the registers"
        if traits.tiles > conv_config.MAX_GRID_X // 2:
            return "there are too many tiles to count in 32 bits"
        return None if traits.fits else "the stages do not fit shared memory"

    def estimate(self, problem: WgradProblem, target: Target, config: WgmmaWgradConfig) -> float:
        return cost.estimate_wgrad(problem, target, config, WgradTraits(problem, target, config))

    def build(self, problem: WgradProblem, target: Target, config: WgmmaWgradConfig) -> Program:
        return self.plan(problem, target, config, {}, {})

    def plan(
        self,
        problem: WgradProblem,
        target: Target,
        config: WgmmaWgradConfig,
        more_constants: Constants,
        more_parameters: Mapping[str, Field],
        prologue: str = "",
    ) -> Program:
        """`prologue` is that functor's source, if there is one."""
        traits, dtype = WgradTraits(problem, target, config), problem.input.dtype
        tile = f"{config.tile_m}x{config.tile_n}{'_fused' if prologue else ''}"
        loads, precision = traits.loads, warp_mma.precision(problem, by_warpgroups=True)
        spans = pdl.spans(problem, target, (INPUT, GRADIENT) if config.prefetch else (), traits.tiles * config.split_k)
        k_tiles, longer_splits = divmod(traits.k_tiles, config.split_k)
        counts = {"tiles": traits.tiles, "k_tiles": k_tiles, "longer_splits": longer_splits, "split_k": config.split_k}
        return wgrad.plan(
            problem,
            target,
            pitch=wgrad_pitch(problem),
            count=traits.splits,
            direct=traits.direct,
            name=conv_config.kernel_name(self.name, problem, precision, tile),
            precision=precision,
            header=f"gemm/sm90/{'fused_' if prologue else ''}wgrad.cuh",
            functors=prologue,
            constants={
                "TILE_M": config.tile_m,
                "TILE_N": config.tile_n,
                **loads.constants(problem),
                "WARPGROUP_M": config.tile_m,
                "WARPGROUP_N": config.tile_n // config.warpgroups,
                "CONSUMERS": 1,
                "INTERLEAVED": True,
                "TILE_SWIZZLE": cost.wgrad_swizzle(problem, target, config)[0],
                "SPLIT_K": config.cluster,
                "FILTERS_TRANSPOSED": True,
                **dict.fromkeys(("PERSISTENT", "HAS_POOL", "KEEP_FILTERS", "TMA_STORE", "FIXED_WEIGHT"), False),
                "ONE_TILE": True,
                "RESIDENT": False,
                "PIXEL_STAGES": traits.stages,
                "PIXEL_STAGE_BYTES": traits.pixel_bytes,
                "FILTER_OFFSET": traits.stages * loads.copies * traits.pixel_bytes,
                "FILTER_STAGES": traits.stages,
                "LOADS_IN_FLIGHT": min(
                    sm90.most_accumulators(traits.registers), 64
                ),  # the accumulators are free by then
                "STAGING_PITCH": sm90.staging_pitch(config.tile_n),
                "PIXEL_BARRIERS": traits.barriers,
                "FILTER_BARRIERS": traits.barriers + loads.barrier_bytes * traits.stages,
                **more_constants,
            },
            parameters={
                "x_map": fields.mapped(conv_maps.gradient_map(problem, loads.tile_k)),
                "f_map": fields.mapped(conv_maps.im2col_map(problem, loads.tile_k)),
                **spans,
                **{name: fields.integer(count) for name, count in counts.items()},
                **more_parameters,
            },
            threads=traits.threads,
            blocks_per_sm=config.blocks_per_sm,
            wrappers=wgmma_from_registers_wrapper(dtype, dtype, config.tile_m, True)
            if prologue
            else wgmma_wrapper(dtype, dtype, config.tile_m, True, True),
            family=self.name,
            config=config._asdict(),
            grid=(traits.tiles, config.split_k, 1),
            cluster=(1, config.cluster, 1),
            shared_bytes=target.shared_bytes_to_spread(
                traits.tiles * config.split_k, traits.barriers + 2 * loads.barrier_bytes * traits.stages
            ),
            multiply_adds=traits.tiles * traits.k_tiles * config.tile_m * config.tile_n * loads.tile_k,
            dependent=not _needs_idle_gpu(config, traits),
        )
