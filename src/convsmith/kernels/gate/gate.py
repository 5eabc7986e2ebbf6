"""The host side of gate.cuh."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from convsmith.kernels.codegen.source import assemble
from convsmith.kernels.core import pdl
from convsmith.kernels.costs import costs_of
from convsmith.kernels.epilogue import epilogue
from convsmith.kernels.family import Family, Pins
from convsmith.program import parameters as fields
from convsmith.program.launch import KernelSpec
from convsmith.program.parameters import ParameterBlock
from convsmith.program.program import Program
from convsmith.spec.conv import INPUT, WEIGHT, FpropProblem
from convsmith.spec.dtype import DType
from convsmith.spec.fused import FusedProblem
from convsmith.spec.sizes import ceil_div
from convsmith.spec.target import Target
from convsmith.spec.tensor import WIDEST_ACCESS_BYTES, TensorSpec

_TYPES = (DType.float16, DType.bfloat16, DType.float32)
_OTHER_REGISTERS, _MAX_GRID_Y = 24, 2**16 - 1


class GateConfig(NamedTuple):
    threads: int


class Costs(NamedTuple):
    launch_us: float
    wave_latency: float  # in clocks, of each further wave of blocks
    bytes_per_clock: float  # of weights, for one SM to load and multiply


def _vector(*tensors: TensorSpec) -> int:
    longest = math.gcd(tensors[0].shape[1], WIDEST_ACCESS_BYTES // tensors[0].dtype.size_bytes)
    return min(tensor.vector_width(1, longest) for tensor in tensors)


def _registers(problem: FusedProblem, threads: int) -> int:
    """A load of less than a word still takes a register."""
    (first, second), size = problem.layers, problem.conv.input.dtype.size_bytes
    wide, narrow = _vector(first.input, first.weight), _vector(second.weight)
    runs = (ceil_div(first.k, threads // 32) + 1) * ceil_div(first.c, 32 * wide)
    return runs * ceil_div(wide * size, 4) + second.c // narrow * ceil_div(narrow * size, 4) + _OTHER_REGISTERS


def _why_layer_unsupported(layer: FpropProblem) -> str | None:
    if layer.groups > 1 or layer.padded or not layer.input.shape[2:] == layer.weight.shape[2:] == (1, 1):
        return "it runs linear layers on one vector for each image"
    if layer.input.dtype not in _TYPES or layer.output.dtype not in _TYPES:
        return "it takes floats of up to 32 bits"
    if layer.c > 1 and (layer.input.strides[1], layer.weight.strides[1]) != (1, 1):
        return "the channels of the input and of the weights must be contiguous"
    return "an epilogue operand varies by image" if any(map(epilogue.varies_by_pixel, layer.operands)) else None


class Gate(Family[FusedProblem, GateConfig]):
    name = "gate"
    config_type = GateConfig

    def why_unsupported(self, problem: FusedProblem, target: Target) -> str | None:
        if len(problem.layers) != 2 or problem.reduction or problem.pool or problem.stores_hidden:
            return "it runs two layers, and nothing else"
        return next(filter(None, map(_why_layer_unsupported, problem.layers)), None)

    def proposals(self, problem: FusedProblem, target: Target, pins: Pins) -> Iterator[GateConfig]:
        return map(GateConfig, pins.among("threads", (256, 512, 128)))

    def why_config_unsupported(self, problem: FusedProblem, target: Target, config: GateConfig) -> str | None:
        if config.threads % 32 or not problem.conv.c <= config.threads <= 1024:
            return "threads must be whole warps up to 1024, and at least one for each hidden value"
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
        (first, second), first_weight = problem.layers, problem.weight_index(0)
        is_fixed, dependent = first.fixed_weight and second.fixed_weight, pdl.constants(target)["PDL"]
        block = ParameterBlock.of(
            {
                **epilogue.parameters(second.epilogue_spec, even=False),
                "scalars": fields.scalars(problem.conv_scalar_count, DType.float32),
                "input": fields.view(INPUT, first.input.strides),
                "first_weight": fields.view(first_weight, first.weight.strides),
                "second_weight": fields.view(WEIGHT, second.weight.strides),
                "hidden_operands": fields.views(first_weight + 1, [operand.strides for operand in first.operands]),
            }
        )
        name = f"gate_{first.input.dtype.cuda_name}"
        source = assemble(
            name=name,
            header="gate/gate.cuh",
            types={"Element": first.input.dtype.cuda_name, **epilogue.types(second.epilogue_spec)},
            constants={
                "PDL": dependent,
                "INPUTS": first.c,
                "HIDDEN": first.k,
                "K": second.k,
                "INPUT_VECTOR": _vector(first.input, first.weight),
                "HIDDEN_VECTOR": _vector(second.weight),
                "FIXED_WEIGHT": is_fixed,
                "FIRST_HIDDEN_SCALAR": problem.first_scalar(0),
            },
            parameters=block,
            threads=config.threads,
            epilogue=epilogue.functor(second.epilogue_spec, second.k)
            + epilogue.functor(first.epilogue_spec, first.k, "HiddenEpilogue"),
        )
        launch = KernelSpec(
            name,
            self.name,
            config._asdict(),
            source,
            block,
            (first.pixels, ceil_div(second.k, config.threads), 1),
            config.threads,
            shared_bytes=4 * first.k,
            dependent=dependent,
            early_reads=(WEIGHT, first_weight) if is_fixed else (),
        )
        return Program.of(problem, [launch])
