"""The host side of excitation.cuh."""

import math
from collections.abc import Iterator
from itertools import accumulate, product
from typing import NamedTuple

from convsmith.kernels.costs import costs_of
from convsmith.kernels.direct.output_tile import HELD_WORDS
from convsmith.kernels.elementwise.gathering import HALVES
from convsmith.kernels.epilogue import epilogue
from convsmith.kernels.family import Family, Pins
from convsmith.kernels.gate import depthwise, layers
from convsmith.kernels.gemm.sm90.config import MAX_CLUSTER
from convsmith.kernels.gemm.sm90.cost import usable_sms
from convsmith.program.program import Program
from convsmith.spec.dtype import DType
from convsmith.spec.epilogue import EpilogueSpec
from convsmith.spec.excitation import ExcitationProblem
from convsmith.spec.sizes import ceil_div, is_open, round_up, typical
from convsmith.spec.target import SCHEDULERS_PER_SM, Feature, Target

_VECTOR, _SECTOR = 8, 16  # in elements
_MAX_PASSES = 24


class ExcitationConfig(NamedTuple):
    threads: int
    cluster: int


class Costs(NamedTuple):
    """In clocks, unless named otherwise."""

    launch_us: float
    wave_latency: float
    cluster_latency: float
    row_latency: float  # of each partial sum that a thread adds
    unit_latency: float  # of each hidden value that a warp computes
    image_bytes_per_clock: float  # for one SM to load and store
    l2_bytes_per_clock: float  # the same for each SM, when all do so at once
    weight_bytes_per_clock: float
    depthwise_latency: float  # of its barriers
    depthwise_issue: float  # for each instruction of a scheduler's warps
    depthwise_alone: float  # for each instruction of a warp that has a scheduler to itself


class _Traits(NamedTuple):
    channels: int  # of one block
    rows: int
    passes: int
    registers: int
    offsets: dict[str, int]  # of the arrays in shared memory
    shared_bytes: int

    @classmethod
    def of(cls, problem: ExcitationProblem, config: ExcitationConfig) -> "_Traits":
        total, hidden = problem.gate.conv.k, problem.gate.conv.c
        channels = min(round_up(ceil_div(total, config.cluster), _SECTOR), total)
        rows = max(min(config.threads // (channels // _VECTOR), problem.pixels), 1)
        passes = ceil_div(problem.pixels, rows)
        rows = ceil_div(problem.pixels, passes)
        layer = problem.depthwise
        held = max(4 * passes + 2 * _VECTOR, depthwise.registers(layer) if layer else 0)
        registers = layers.registers(problem.gate, config.threads, channels) + held
        words = depthwise.words(layer, channels) if layer else {}
        words |= {"SUMS": rows * channels, "MEANS": channels // 2, "PARTS": 4 * hidden, "GATES": channels}
        words["HIDDEN_VALUES"] = hidden
        *starts, end = accumulate((4 * count for count in words.values()), initial=0)
        return cls(channels, rows, passes, registers, dict(zip(words, starts, strict=True)), end)

    def resident(self, target: Target, config: ExcitationConfig) -> int:
        return target.resident_blocks(config.threads, self.registers, self.shared_bytes)


class Excitation(Family[ExcitationProblem, ExcitationConfig]):
    name = "excitation"
    config_type = ExcitationConfig

    def why_unsupported(self, problem: ExcitationProblem, target: Target) -> str | None:
        if reason := layers.why_unsupported(problem.gate):
            return reason
        if is_open(problem.pixels):
            return "it holds an image in registers, so its size must be fixed"
        if problem.depthwise and (reason := depthwise.why_unsupported(problem.depthwise)):
            return reason
        is_aligned = min(problem.image.alignment_bytes, problem.result.alignment_bytes) >= 2 * _VECTOR
        is_suited = problem.image.dtype in HALVES and is_aligned and layers.input_vector(problem.gate) == _VECTOR
        return None if is_suited else f"it takes 16-bit floats, in aligned vectors of {_VECTOR} channels"

    def proposals(self, problem: ExcitationProblem, target: Target, pins: Pins) -> Iterator[ExcitationConfig]:
        clusters = (1, 2, 3, 4, 6, 8) if target.has(Feature.CLUSTERS) else (1,)
        choices = product(pins.among("threads", (256, 512, 1024)), pins.among("cluster", clusters))
        return map(ExcitationConfig._make, choices)

    def why_config_unsupported(
        self, problem: ExcitationProblem, target: Target, config: ExcitationConfig
    ) -> str | None:
        if reason := layers.why_threads_unsupported(problem.gate, config.threads):
            return reason
        if config.cluster > (most := MAX_CLUSTER if target.has(Feature.CLUSTERS) else 1):
            return f"cluster is {config.cluster}; here it can be at most {most}"
        traits = _Traits.of(problem, config)
        if traits.channels > config.threads or (config.cluster - 1) * traits.channels >= problem.gate.conv.k:
            return "each block needs some of the channels, and a thread for each of those"
        fits = traits.passes <= _MAX_PASSES and traits.registers <= target.registers_for(1, config.threads)
        fits = fits and traits.shared_bytes <= target.shared_bytes_per_block
        return None if fits and traits.resident(target, config) else "the image does not fit a block"

    def estimate(self, problem: ExcitationProblem, target: Target, config: ExcitationConfig) -> float:
        costs, traits, hidden = costs_of(target, self.name, Costs), _Traits.of(problem, config), problem.gate.conv.c
        blocks_on_sm = ceil_div(problem.image.shape[0] * config.cluster, usable_sms(target, config.cluster))
        latency = costs.wave_latency + (costs.cluster_latency if config.cluster > 1 else 0)
        latency += costs.row_latency * traits.rows + costs.unit_latency * ceil_div(hidden, config.threads // 32)
        loading = 2 * traits.channels * problem.pixels / costs.image_bytes_per_clock
        loading += 2 * (traits.channels + config.threads) * hidden / costs.weight_bytes_per_clock
        if layer := problem.depthwise:
            count, items = depthwise.instructions_for_each_row(layer), layer.height.outputs * traits.channels // 2
            latency += costs.depthwise_latency + costs.depthwise_alone * count * ceil_div(items, config.threads)
            loading += costs.depthwise_issue * count * ceil_div(items, 32 * SCHEDULERS_PER_SM)
            loading += (
                traits.channels * (math.prod(layer.input.shape[2:]) - problem.pixels) / costs.image_bytes_per_clock
            )
        clocks = ceil_div(blocks_on_sm, traits.resident(target, config)) * latency + blocks_on_sm * loading
        clocks += typical(problem.image.span_bytes) / (costs.l2_bytes_per_clock * target.sm_count)
        return costs.launch_us + clocks / (target.rates.clock_ghz * 1e3)

    def build(self, problem: ExcitationProblem, target: Target, config: ExcitationConfig) -> Program:
        traits, gate = _Traits.of(problem, config), problem.gate
        first_gating_scalar = gate.conv_scalar_count + problem.mean.scalar_count
        mean = EpilogueSpec(gate.layers[0].input, (), problem.mean, DType.float32)
        gating = EpilogueSpec(gate.layers[0].input, (gate.conv.output,), problem.gating, DType.float32)
        functors = epilogue.functor(mean, gate.conv.k, "Mean") + epilogue.functor(gating, gate.conv.k, "Gating")
        layer, first_depthwise_scalar = problem.depthwise, first_gating_scalar + problem.gating.scalar_count
        launch = layers.kernel(
            gate,
            target,
            family=self.name,
            config=config._asdict(),
            constants={
                "BLOCK_INPUTS": traits.channels,
                "CLUSTER": config.cluster,
                "PIXELS": problem.pixels,
                "ROWS": traits.rows,
                "FIRST_MEAN_SCALAR": gate.conv_scalar_count,
                "FIRST_GATING_SCALAR": first_gating_scalar,
                "HAS_DEPTHWISE": layer is not None,
                "FIRST_DEPTHWISE_SCALAR": first_depthwise_scalar,
                **{"CP_ASYNC": target.has(Feature.CP_ASYNC), "HELD_WORDS": HELD_WORDS},
                **dict.fromkeys(("THROUGH_L1", "HAS_FILL"), False),
                **traits.offsets,
            },
            scalar_count=first_depthwise_scalar + (layer.epilogue.scalar_count if layer else 0),
            functors=functors + (epilogue.functor(layer.epilogue_spec, 1, "DepthwiseFunction") if layer else ""),
            types={"Offset": "int", "Depthwise": depthwise.cuda_type(layer)} if layer else None,
            parameters=depthwise.parameters(layer, len(gate.tensors)) if layer else None,
            early_reads=(len(gate.tensors),) if layer else (),
            blocks_per_sm=min(traits.resident(target, config), 2),
            grid=(problem.image.shape[0], config.cluster, 1),
            cluster=(1, config.cluster, 1),
            shared_bytes=traits.shared_bytes,
        )
        return Program.of(problem, [launch])
