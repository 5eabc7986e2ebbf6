"""The host side of mainloop.cuh, with its two families: mma.cuh and simt.cuh."""

from abc import abstractmethod
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from convsmith.kernels.attention import cost, tile
from convsmith.kernels.attention.tile import FRAGMENT_ROWS, PADDING_BYTES, Tile
from convsmith.kernels.core.warp_mma import K_BLOCK_BYTES, instruction_bytes
from convsmith.kernels.family import Family, Pins
from convsmith.program.program import Program
from convsmith.spec.attention import AttentionProblem
from convsmith.spec.dtype import DType
from convsmith.spec.sizes import round_up
from convsmith.spec.target import MAX_REGISTERS_PER_THREAD, Feature, Target

# Beside the accumulators: addresses, and for each fragment the softmax's state and the operands of a product.
_OTHER_REGISTERS, _FRAGMENT_REGISTERS = 52, 16


class MultistageConfig(NamedTuple):
    warps: int
    warp_queries: int  # 16 or 32
    tile_keys: int
    tile_values: int


class _Traits:
    def __init__(self, problem: AttentionProblem, target: Target, config: MultistageConfig) -> None:
        element = problem.query.dtype
        self.tile = Tile(config.warps * config.warp_queries, config.tile_keys, config.tile_values)
        self.threads, self.fragments = 32 * config.warps, config.warp_queries // FRAGMENT_ROWS
        self.key_pitch = round_up(max(problem.width, 1) * element.size_bytes, K_BLOCK_BYTES) + PADDING_BYTES
        self.value_pitch = config.tile_values * element.size_bytes + PADDING_BYTES
        operand_bytes = (self.tile.queries + config.tile_keys) * self.key_pitch + config.tile_keys * self.value_pitch
        self.shared_bytes = max(operand_bytes, config.warps * FRAGMENT_ROWS * self.tile.staging_pitch(problem))
        accumulators = self.fragments * (config.tile_keys + config.tile_values) // 2
        words = (accumulators + self.fragments * _FRAGMENT_REGISTERS) * element.compute_type.size_bytes // 4
        self.registers = words + _OTHER_REGISTERS + tile.mask_registers(problem)
        self.resident = target.resident_blocks(self.threads, self.registers, self.shared_bytes)


class _Multistage(Family[AttentionProblem, MultistageConfig]):
    config_type = MultistageConfig
    key_unit: int  # a tile's keys are a multiple of this
    key_limits: tuple[int, ...]
    value_limits: tuple[int, ...]

    @abstractmethod
    def rates(self, problem: AttentionProblem, target: Target, config: MultistageConfig) -> tuple[int, float]:
        """An SM's multiply-adds in a clock, and the bytes of shared memory that a warp reads in each tile of keys."""

    def proposals(self, problem: AttentionProblem, target: Target, pins: Pins) -> Iterator[MultistageConfig]:
        choices = (
            pins.among("warps", (4, 8, 2, 1)),
            pins.among("warp_queries", (16, 32)),
            pins.among("tile_keys", tile.even_sizes(problem.keys, self.key_limits, self.key_unit)),
            pins.among("tile_values", tile.even_sizes(problem.value_width, self.value_limits, 16)),
        )
        return (MultistageConfig(*each) for each in product(*choices))

    def why_config_unsupported(self, problem: AttentionProblem, target: Target, config: MultistageConfig) -> str | None:
        if config.warps > 8 or config.warp_queries not in (16, 32):
            return "a block has up to 8 warps, and a warp takes 16 or 32 queries"
        if config.tile_keys % self.key_unit or config.tile_values % 16:
            return f"tile_keys must be a multiple of {self.key_unit}, and tile_values of 16"
        traits = _Traits(problem, target, config)
        if traits.registers > MAX_REGISTERS_PER_THREAD:
            return "the tile does not fit the registers"
        return traits.tile.why_unsupported(problem) if traits.resident else "the tile does not fit shared memory"

    def estimate(self, problem: AttentionProblem, target: Target, config: MultistageConfig) -> float:
        traits, (macs, read_bytes) = _Traits(problem, target, config), self.rates(problem, target, config)
        block = cost.Block(traits.tile, config.warps, traits.resident, macs, config.warps * read_bytes)
        return cost.estimate(problem, target, f"{self.name}_attention", block)

    def build(self, problem: AttentionProblem, target: Target, config: MultistageConfig) -> Program:
        traits = _Traits(problem, target, config)
        return tile.program(
            self.name,
            config,
            problem,
            target,
            traits.tile,
            header=f"attention/multistage/{self.name}.cuh",
            constants={
                "FRAGMENTS": traits.fragments,
                "KEY_PITCH": traits.key_pitch,
                "VALUE_PITCH": traits.value_pitch,
                "QUERY_VECTOR": tile.vector(problem.query),
                "KEY_VECTOR": tile.vector(problem.key),
                "VALUE_VECTOR": tile.vector(problem.value),
                "CP_ASYNC": target.has(Feature.CP_ASYNC),
                "MMA_BYTES": instruction_bytes(target),
            },
            parameters={},
            blocks=traits.tile.count(problem),
            threads=traits.threads,
            blocks_per_sm=traits.resident,
            shared_bytes=traits.shared_bytes,
        )


class MmaAttention(_Multistage):
    name = "mma"
    key_unit, key_limits, value_limits = 16, (128, 64, 32, 16), (256, 128, 64)

    def why_unsupported(self, problem: AttentionProblem, target: Target) -> str | None:
        if (dtype := problem.query.dtype).size_bytes > 2:
            return f"its tensor cores would round {dtype}"
        if dtype is DType.bfloat16 and not target.has(Feature.MMA_K16):
            return f"the tensor cores of {target.arch} do not take {dtype}"
        return tile.why_unsupported(problem)

    def rates(self, problem: AttentionProblem, target: Target, config: MultistageConfig) -> tuple[int, float]:
        width = round_up(problem.width, 16)
        elements = config.warp_queries * width + config.tile_keys * (width + config.tile_values)
        return target.rates.tensor_macs, 2 * elements


class SimtAttention(_Multistage):
    name = "simt"
    key_unit, key_limits, value_limits = 8, (64, 32, 16, 8), (128, 64, 32)

    def why_unsupported(self, problem: AttentionProblem, target: Target) -> str | None:
        return tile.why_unsupported(problem)

    def rates(self, problem: AttentionProblem, target: Target, config: MultistageConfig) -> tuple[int, float]:
        """Lanes that read the same element still each take their part of the way from shared memory."""
        scores = (config.warp_queries // 8 + config.tile_keys // 4) * problem.width
        results = (config.warp_queries // 8 + config.tile_values // 4) * config.tile_keys
        element = problem.query.dtype
        return target.rates.macs_in(element.compute_type), 32 * (scores + results) * element.size_bytes
