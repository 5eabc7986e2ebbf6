"""The host side of simt.cuh: fused multiply-adds on register tiles. It accepts every valid problem on every GPU."""

from collections.abc import Iterator
from typing import NamedTuple

from convsmith.kernels.family import ConvFamily, Pins
from convsmith.kernels.gemm.multistage import cost, mainloop
from convsmith.program.program import Program
from convsmith.spec.conv import ConvProblem
from convsmith.spec.target import Feature, Target


class SimtConfig(NamedTuple):
    tile_m: int
    tile_n: int
    tile_k: int
    thread_m: int
    thread_n: int
    split_k: int
    relayout: str = "none"


# (tile_m, tile_n, thread_m, thread_n)
_SHAPES = (
    *((128, 128, 8, 16), (256, 64, 16, 8), (96, 128, 12, 8), (192, 64, 12, 8)),
    *((128, 128, 8, 8), (128, 64, 8, 8), (64, 128, 8, 8), (64, 64, 8, 8)),
    *((64, 64, 8, 4), (128, 32, 8, 4), (64, 64, 4, 4), (32, 32, 4, 4), (128, 8, 4, 4)),
)
_SHAPE_FIELDS = ("tile_m", "tile_n", "thread_m", "thread_n")
_CHUNK = 4


def _skew_bytes(config: SimtConfig) -> int:
    """The chunks of a k-tile divide the 128 bytes of the banks evenly."""
    return 128 * _CHUNK // config.tile_k


def _load(problem: ConvProblem, target: Target, operand: mainloop.Operand) -> mainloop.Load:
    """Shared memory is MN-major, so cp.async can move an operand that is MN-major too, and needs no conversion."""
    load = operand.load(problem.direction == "wgrad" or operand.row_vector > 1, _CHUNK)
    is_copied = operand.row_vector > 1 and problem.input.dtype is problem.accumulator_type
    return load._replace(asynchronous=is_copied and target.has(Feature.CP_ASYNC))


def _tiling(problem: ConvProblem, target: Target, config: SimtConfig) -> mainloop.Tiling:
    traits, accumulator_bytes = mainloop.traits_of(problem), problem.input.dtype.compute_type.size_bytes
    held = config.thread_m * config.thread_n + 2 * (config.thread_m + config.thread_n)
    return mainloop.Tiling(
        config.tile_m,
        config.tile_n,
        config.tile_k,
        config.split_k,
        threads=config.tile_m // config.thread_m * (config.tile_n // config.thread_n),
        stages=2,
        a_bytes=config.tile_m * config.tile_k * accumulator_bytes + 128,
        b_bytes=config.tile_n * config.tile_k * accumulator_bytes + 128,
        chunk=_CHUNK,
        atom_registers=held * accumulator_bytes // 4,
        a=_load(problem, target, traits.a),
        b=_load(problem, target, traits.b),
    )


class Simt(ConvFamily[ConvProblem, SimtConfig]):
    name = "simt"
    config_type = SimtConfig

    def proposals(self, problem: ConvProblem, target: Target, pins: Pins) -> Iterator[SimtConfig]:
        for tile_m, tile_n, thread_m, thread_n in pins.applied(_SHAPE_FIELDS, _SHAPES):
            for tile_k in pins.among("tile_k", (16, 8)):
                for split_k in pins.among("split_k", mainloop.usual_splits(problem, target, tile_m, tile_n, tile_k)):
                    yield SimtConfig(tile_m, tile_n, tile_k, thread_m, thread_n, split_k)

    def why_config_unsupported(self, problem: ConvProblem, target: Target, config: SimtConfig) -> str | None:
        if config.tile_k not in (8, 16, 32):
            return f"tile_k is {config.tile_k}; it must be 8, 16 or 32"
        if (
            config.thread_m % 4
            or config.thread_n % 4
            or config.tile_m % config.thread_m
            or config.tile_n % config.thread_n
        ):
            return "thread_m and thread_n must be multiples of 4 that divide tile_m and tile_n"
        if (threads_n := config.tile_n // config.thread_n) > 8 and threads_n % 8:
            return "tile_n / thread_n must be at most 8, or a multiple of 8"
        return mainloop.why_config_unsupported(problem, target, _tiling(problem, target, config))

    def estimate(self, problem: ConvProblem, target: Target, config: SimtConfig) -> float:
        tiling = _tiling(problem, target, config)
        rate = target.rates.macs_in(problem.accumulator_type)
        read_bytes = (config.thread_m + config.thread_n) * problem.input.dtype.compute_type.size_bytes
        reads = tiling.threads // 32 * config.tile_k * read_bytes / 16
        multiply = config.tile_m * config.tile_n * config.tile_k / rate
        return cost.estimate(problem, target, tiling, self.name, multiply, reads)

    def build(self, problem: ConvProblem, target: Target, config: SimtConfig) -> Program:
        constants = {"THREAD_M": config.thread_m, "THREAD_N": config.thread_n, "SKEW_BYTES": _skew_bytes(config)}
        tiling = _tiling(problem, target, config)
        return mainloop.build(problem, target, tiling, family=self.name, config=config._asdict(), constants=constants)
