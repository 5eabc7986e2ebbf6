"""The host side of fprop.cuh: the sequence family's configs and their costs."""

import math
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from convsmith.kernels.codegen import conv_config
from convsmith.kernels.core import pdl
from convsmith.kernels.costs import costs_of, soft_max
from convsmith.kernels.direct.output_tile import MAX_TILES, lattice_of, usually_prefetches
from convsmith.kernels.family import ConvFamily, Pins
from convsmith.program import parameters as fields
from convsmith.program.program import Program
from convsmith.spec.conv import INPUT, NO_AXIS, WEIGHT, FpropProblem
from convsmith.spec.sizes import ceil_div
from convsmith.spec.target import SCHEDULERS_PER_SM, Feature, Target
from convsmith.spec.tensor import WIDEST_ACCESS_BYTES

_THREADS, _RUNS = 128, (4, 8, 16)
_MAX_FILTERS = 4  # of a group with several channels, since each filter loads them all again
_MAX_RUN, _MAX_SPAN, _MAX_UNROLLED = 32, 96, 2048  # outputs and inputs in registers, and multiply-adds in the code


class SequenceConfig(NamedTuple):
    run: int  # the outputs of a thread
    thread_k: int  # the filters that it takes in turn
    prefetch: bool  # whether the input is prefetched into L2 before the PDL wait


class Costs(NamedTuple):
    """In clocks, unless named otherwise."""

    launch_us: float
    issue: float  # of one instruction
    load_latency: float
    memory: float  # relative to a plain copy
    part_sector: float  # added to that, if a store fills only a part of each sector
    sharpness: float


class _Traits:
    """Everything that follows from a config."""

    def __init__(self, problem: FpropProblem, config: SequenceConfig) -> None:
        whole, axis, result = problem.width, problem.width.sub_conv, problem.output
        self.span = (config.run // whole.input_dilation - 1) * axis.stride + axis.extent + lattice_of(whole).lag
        vector = WIDEST_ACCESS_BYTES // problem.input.dtype.size_bytes
        self.vectors = ceil_div(self.span + vector - 1, vector)

        # A run may begin early, to be aligned, only by whole rounds of the phases.
        widest = math.gcd(WIDEST_ACCESS_BYTES // result.dtype.size_bytes, config.run)
        aligned = result.vector_width(3, widest)
        self.store_width = aligned if aligned % whole.input_dilation else widest
        self.runs = ceil_div(whole.outputs + self.store_width - aligned, config.run)
        self.filter_step = min(self.store_width // math.gcd(self.store_width, result.strides[1]), problem.k)
        self.filter_tiles = self.filter_step * ceil_div(problem.k, self.filter_step * config.thread_k)
        self.threads = result.shape[0] * problem.groups * self.filter_tiles * self.runs

        self.channel_batch = max(n for n in (1, 2, 3, 4) if n == 1 or (problem.c % n == 0 and n * self.vectors <= 12))
        held = 4 * self.vectors * self.channel_batch + self.span + config.run * (1 + len(problem.operands))
        self.registers = held + 32


class Sequence(ConvFamily[FpropProblem, SequenceConfig]):
    name = "sequence"
    config_type = SequenceConfig

    def why_unsupported(self, problem: FpropProblem, target: Target) -> str | None:
        if problem.axes[:-1] != (NO_AXIS,) or (problem.input.strides[3], problem.output.strides[3]) != (1, 1):
            return "it takes 1-D layers whose input and result are contiguous along their length"
        if problem.input.dtype.size_bytes not in (2, 4):
            return "it takes float16, bfloat16 and float32"
        if problem.c > 1 and problem.k > _MAX_FILTERS:
            return f"a group must have one channel, or up to {_MAX_FILTERS} filters"
        if not problem.pixels or conv_config.needs_wide_counts(problem):
            return "the batch is empty" if not problem.pixels else "its counts have 32 bits"
        return None

    def takes_phases(self, problem: FpropProblem) -> bool:
        """Each phase alone would write a result that is not contiguous."""
        return True

    def proposals(self, problem: FpropProblem, target: Target, pins: Pins) -> Iterator[SequenceConfig]:
        runs = sorted({math.lcm(run, problem.width.input_dilation) for run in _RUNS})
        filters = sorted({min(count, problem.k) for count in ((1, 4, 16, 64) if problem.c == 1 else (1,))})
        prefetches = pins.among("prefetch", [usually_prefetches(problem, target)])
        return map(SequenceConfig._make, product(pins.among("run", runs), pins.among("thread_k", filters), prefetches))

    def why_config_unsupported(self, problem: FpropProblem, target: Target, config: SequenceConfig) -> str | None:
        if config.run % problem.width.input_dilation or config.run > _MAX_RUN:
            return f"run must be at most {_MAX_RUN}, and a multiple of a transposed layer's stride"
        traits = _Traits(problem, config)
        if traits.span > _MAX_SPAN or config.run * problem.taps > _MAX_UNROLLED:
            return "the inputs of a run do not fit the registers"
        return "there are too many runs to count in 32 bits" if traits.threads > MAX_TILES else None

    def variants(self, config: SequenceConfig) -> list[SequenceConfig]:
        return [config._replace(prefetch=not config.prefetch)]

    def estimate(self, problem: FpropProblem, target: Target, config: SequenceConfig) -> float:
        costs, traits = costs_of(target, "sequence", Costs), _Traits(problem, config)
        filters, is_packed = problem.k / traits.filter_tiles, problem.input.dtype.size_bytes == 2
        loads = problem.c * (1 if problem.c == 1 else filters)

        # The instructions of one thread: a vector takes a test, a load and its share of the shifts.
        loading = traits.vectors * (16 if is_packed else 12) + (traits.span if is_packed else 0)
        multiplying = problem.width.taps * (config.run / problem.width.input_dilation + (2 if is_packed else 1))
        storing = 20 + config.run * (len(problem.epilogue.instructions) + 6 * len(conv_config.pixel_operands(problem)))
        instructions = 40 + loads * loading + filters * (problem.c * multiplying + storing)
        at_an_edge = min(64 / traits.runs, 1)  # the share of warps that also take the slow paths
        instructions += at_an_edge * (loads * 80 + filters * 6 * traits.store_width)

        blocks_on_sm = ceil_div(ceil_div(traits.threads, _THREADS), target.sm_count)
        waves = ceil_div(blocks_on_sm, target.resident_blocks(_THREADS, traits.registers, 0))
        issuing = costs.issue * instructions * blocks_on_sm * _THREADS / 32 / SCHEDULERS_PER_SM
        waiting = waves * (costs.load_latency * (loads / traits.channel_batch + filters / 4) + instructions)
        splits_sectors = config.run > traits.store_width and traits.store_width * problem.output.dtype.size_bytes < 32
        memory = costs.memory + (costs.part_sector if splits_sectors else 0)
        memory_us = memory * problem.traffic_bytes / (target.rates.memory_gb_per_s * 1e3)
        clocks_per_us = target.rates.clock_ghz * 1e3
        return costs.launch_us + soft_max(costs.sharpness, issuing / clocks_per_us, waiting / clocks_per_us, memory_us)

    def build(self, problem: FpropProblem, target: Target, config: SequenceConfig) -> Program:
        traits = _Traits(problem, config)
        blocks, prefetched = ceil_div(traits.threads, _THREADS), (INPUT, WEIGHT) if config.prefetch else (WEIGHT,)
        launch = conv_config.kernel(
            problem,
            name=conv_config.kernel_name(self.name, problem, "full", f"{config.run}x{config.thread_k}"),
            header="direct/sequence/fprop.cuh",
            constants={
                "RUN": config.run,
                "STORE_WIDTH": traits.store_width,
                "SPAN": traits.span,
                "THREAD_K": config.thread_k,
                "FILTER_STEP": traits.filter_step,
                "FILTER_TILES": traits.filter_tiles,
                "CHANNEL_BATCH": traits.channel_batch,
                "TAP_STRIDE": problem.weight.strides[3],
                "TILE_N": 1,
                **pdl.constants(target),
            },
            parameters={
                "runs": fields.divisor(traits.runs),
                "outputs": fields.integer(problem.width.outputs),
                "threads": fields.integer(traits.threads),
                **pdl.spans(problem, target, prefetched, min(blocks, target.sm_count)),
            },
            threads=_THREADS,
            family=self.name,
            config=config._asdict(),
            grid=(blocks, 1, 1),
            multiply_adds=problem.flops // 2,
            dependent=target.has(Feature.PDL),
        )
        return Program.of(problem, [launch])
