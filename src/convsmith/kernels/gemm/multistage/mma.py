"""The host side of mma.cuh: tensor cores through mma.sync, for any channel count, strides and alignment."""

from collections.abc import Iterator
from typing import NamedTuple

from convsmith.kernels.core import warp_mma
from convsmith.kernels.family import ConvFamily, Pins
from convsmith.kernels.gemm.multistage import cost, mainloop
from convsmith.program.program import Program
from convsmith.spec.conv import ConvProblem
from convsmith.spec.target import MAX_REGISTERS_PER_THREAD, Feature, Target


class MmaConfig(NamedTuple):
    tile_m: int
    tile_n: int
    tile_k: int
    warp_m: int
    warp_n: int
    stages: int
    split_k: int
    relayout: str = "none"


# (tile_m, tile_n, warp_m, warp_n)
_SHAPES = (
    *((256, 128, 64, 64), (128, 256, 64, 64), (128, 128, 64, 64), (256, 64, 64, 64)),
    *((192, 128, 48, 64), (96, 128, 48, 64), (128, 128, 64, 32), (96, 128, 48, 32), (48, 128, 48, 32)),
    *((128, 64, 64, 32), (64, 128, 32, 64), (64, 64, 32, 32), (128, 32, 32, 32), (32, 64, 16, 32), (64, 32, 16, 32)),
)
_SHAPE_FIELDS = ("tile_m", "tile_n", "warp_m", "warp_n")


def _loads(problem: ConvProblem, target: Target, tile_m: int) -> list[mainloop.Load]:
    """The loads of both operands. cp.async moves at least 4 bytes.

    A planar input is loaded as it lies if ldmatrix can transpose its type, and if the swizzle fits the tile's rows.
    """
    traits, size, is_wgrad = mainloop.traits_of(problem), problem.input.dtype.size_bytes, problem.direction == "wgrad"
    is_planar = traits.a.row_vector > 1 and size == 2 and tile_m.bit_count() == 1
    loads = traits.a.load(is_wgrad or is_planar, 16 // size), traits.b.load(is_wgrad, 16 // size)
    return [each._replace(asynchronous=target.has(Feature.CP_ASYNC) and each.vector * size >= 4) for each in loads]


def _tiling(problem: ConvProblem, target: Target, config: MmaConfig) -> mainloop.Tiling:
    (a, b), size = _loads(problem, target, config.tile_m), problem.input.dtype.size_bytes
    accumulators = config.warp_m * config.warp_n // (64 if warp_mma.precision(problem) == "half" else 32)
    # Converted fragments, and tf32x3's partial accumulators, which ptxas keeps for most of a k-tile.
    prepared = 16 + (config.warp_m + config.warp_n) // 2 if warp_mma.passes(problem, target) > 1 else 0
    if problem.direction == "wgrad" and size == 4:
        prepared += 24  # the addresses of single words
    if problem.precision == "tf32x3":
        prepared += 3 * accumulators * config.tile_k // 32
    return mainloop.Tiling(
        config.tile_m,
        config.tile_n,
        config.tile_k,
        config.split_k,
        threads=32 * (config.tile_m // config.warp_m) * (config.tile_n // config.warp_n),
        stages=config.stages,
        a_bytes=size * config.tile_m * config.tile_k,
        b_bytes=size * config.tile_n * config.tile_k,
        chunk=16 // size,
        atom_registers=accumulators + (config.warp_m + config.warp_n) // 2 + prepared,
        a=a,
        b=b,
    )


def _k_tile_sizes(problem: ConvProblem) -> tuple[int, int]:
    """A k-tile has four k-blocks, or two."""
    return 4 * warp_mma.k_block(problem), 2 * warp_mma.k_block(problem)


def _would_spill(problem: ConvProblem, tiling: mainloop.Tiling) -> bool:
    return mainloop.registers(problem, tiling) + mainloop.further_registers(problem, tiling) > MAX_REGISTERS_PER_THREAD


class Mma(ConvFamily[ConvProblem, MmaConfig]):
    name = "mma"
    config_type = MmaConfig

    def why_unsupported(self, problem: ConvProblem, target: Target) -> str | None:
        return warp_mma.why_unsupported(problem, target)

    def proposals(self, problem: ConvProblem, target: Target, pins: Pins) -> Iterator[MmaConfig]:
        for tile_m, tile_n, warp_m, warp_n in pins.applied(_SHAPE_FIELDS, _SHAPES):
            # A load that waits in registers is stored within its k-tile, so more stages would not hide it better.
            stage_counts = (3, 4) if all(load.asynchronous for load in _loads(problem, target, tile_m)) else (2,)
            for tile_k in pins.among("tile_k", _k_tile_sizes(problem)):
                for stages in pins.among("stages", stage_counts):
                    for split_k in pins.among(
                        "split_k", mainloop.usual_splits(problem, target, tile_m, tile_n, tile_k)
                    ):
                        config = MmaConfig(tile_m, tile_n, tile_k, warp_m, warp_n, stages, split_k)
                        if pins or not _would_spill(problem, _tiling(problem, target, config)):
                            yield config

    def why_config_unsupported(self, problem: ConvProblem, target: Target, config: MmaConfig) -> str | None:
        if config.tile_k not in (sizes := _k_tile_sizes(problem)):
            return f"tile_k is {config.tile_k}; it must be {sizes[1]} or {sizes[0]}"
        if config.warp_m % 16 or config.warp_n % 32 or config.tile_m % config.warp_m or config.tile_n % config.warp_n:
            return "warp_m and warp_n must be multiples of 16 and 32 that divide tile_m and tile_n"
        if config.stages < 2:
            return "the pipeline needs at least 2 stages"
        return mainloop.why_config_unsupported(problem, target, _tiling(problem, target, config))

    def estimate(self, problem: ConvProblem, target: Target, config: MmaConfig) -> float:
        tiling = _tiling(problem, target, config)
        k_blocks = config.tile_k // warp_mma.k_block(problem)
        products = config.tile_m * config.tile_n * 16 * k_blocks * warp_mma.passes(problem, target)
        reads = tiling.threads // 32 * (config.warp_m + config.warp_n) // 16 * k_blocks
        # Each read brings a lane four words, and each of an SM's four schedulers issues an instruction a clock.
        multiply = products / target.rates.tensor_macs + reads * warp_mma.preparation(problem, target)
        return cost.estimate(
            problem, target, tiling, f"mma_{warp_mma.instruction_bytes(target)}_bytes", multiply, reads
        )

    def build(self, problem: ConvProblem, target: Target, config: MmaConfig) -> Program:
        constants = {"WARP_M": config.warp_m, "WARP_N": config.warp_n, **warp_mma.constants(problem, target)}
        return mainloop.build(
            problem,
            target,
            _tiling(problem, target, config),
            family=self.name,
            config=config._asdict(),
            constants=constants,
            precision=warp_mma.precision(problem),
        )
