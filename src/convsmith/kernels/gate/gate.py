"""The host side of gate.cuh."""

from collections.abc import Iterator
from typing import NamedTuple

from convsmith.kernels.costs import costs_of
from convsmith.kernels.family import Family, Pins
from convsmith.kernels.gate import layers
from convsmith.program.program import Program
from convsmith.spec.fused import FusedProblem
from convsmith.spec.sizes import ceil_div
from convsmith.spec.target import Target

_MAX_GRID_Y = 2**16 - 1


class GateConfig(NamedTuple):
    threads: int


class Costs(NamedTuple):
    launch_us: float
    wave_latency: float  # in clocks, of each further wave of blocks
    bytes_per_clock: float  # of weights, for one SM to load and multiply


def _registers(problem: FusedProblem, threads: int) -> int:
    return layers.registers(problem, threads, problem.layers[0].c)


class Gate(Family[FusedProblem, GateConfig]):
    name = "gate"
    config_type = GateConfig

    def why_unsupported(self, problem: FusedProblem, target: Target) -> str | None:
        return layers.why_unsupported(problem)

    def proposals(self, problem: FusedProblem, target: Target, pins: Pins) -> Iterator[GateConfig]:
        return map(GateConfig, pins.among("threads", (256, 512, 128)))

    def why_config_unsupported(self, problem: FusedProblem, target: Target, config: GateConfig) -> str | None:
        if reason := layers.why_threads_unsupported(problem, config.threads):
            return reason
        if ceil_div(problem.conv.k, config.threads) > _MAX_GRID_Y:
            return "there are too many outputs for one launch"
        fits = _registers(problem, config.threads) <= target.registers_for(1, config.threads)
        return None if fits else "the weights do not fit the registers"

    def estimate(self, problem: FusedProblem, target: Target, config: GateConfig) -> float:
        costs, (first, second) = costs_of(target, "gate", Costs), problem.layers
        blocks_on_sm = ceil_div(first.pixels * ceil_div(second.k, config.threads), target.sm_count)
        waves = ceil_div(blocks_on_sm, target.resident_blocks(config.threads, _registers(problem, config.threads), 0))
        block_bytes = (first.c + config.threads) * first.k * first.input.dtype.size_bytes
        clocks = (waves - 1) * costs.wave_latency + blocks_on_sm * block_bytes / costs.bytes_per_clock
        return costs.launch_us + clocks / (target.rates.clock_ghz * 1e3)

    def build(self, problem: FusedProblem, target: Target, config: GateConfig) -> Program:
        first, second = problem.layers
        launch = layers.kernel(
            problem,
            target,
            family=self.name,
            config=config._asdict(),
            constants={"BLOCK_INPUTS": first.c},
            scalar_count=problem.conv_scalar_count,
            grid=(first.pixels, ceil_div(second.k, config.threads), 1),
            shared_bytes=4 * first.k,
        )
        return Program.of(problem, [launch])
