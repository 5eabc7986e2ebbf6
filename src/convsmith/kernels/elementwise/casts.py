"""The host side of casts.cuh."""

from collections.abc import Iterator
from itertools import accumulate

from convsmith.kernels.codegen.source import assemble
from convsmith.kernels.core import pdl
from convsmith.kernels.elementwise.indexing import streaming_us
from convsmith.kernels.family import Family, NoConfig, Pins
from convsmith.program import parameters as fields
from convsmith.program.launch import KernelSpec
from convsmith.program.parameters import ParameterBlock
from convsmith.program.program import Program
from convsmith.spec.fused import CastsProblem
from convsmith.spec.sizes import ceil_div
from convsmith.spec.target import Target

_THREADS, _ITEMS = 256, 8
_MAX_WEIGHTS = 64  # whose descriptions fit the 4 KB of a kernel's parameters


class Casts(Family[CastsProblem, NoConfig]):
    name = "casts"
    config_type = NoConfig

    def proposals(self, problem: CastsProblem, target: Target, pins: Pins) -> Iterator[NoConfig]:
        yield NoConfig()

    def why_config_unsupported(self, problem: CastsProblem, target: Target, config: NoConfig) -> str | None:
        return "a weight has 2^30 elements or more" if any(each.size >= 2**30 for each in problem.results) else None

    def estimate(self, problem: CastsProblem, target: Target, config: NoConfig) -> float:
        return streaming_us(problem.traffic_bytes, target)

    def build(self, problem: CastsProblem, target: Target, config: NoConfig) -> Program:
        every = range(len(problem.results))
        launches = (self._launch(problem, target, every[first:][:_MAX_WEIGHTS]) for first in every[::_MAX_WEIGHTS])
        return Program.of(problem, launches)

    def _launch(self, problem: CastsProblem, target: Target, weights: range) -> KernelSpec:
        results = [problem.results[index] for index in weights]
        *first_blocks, blocks = accumulate((ceil_div(each.size, _THREADS * _ITEMS) for each in results), initial=0)
        block = ParameterBlock.of(
            {
                "sources": fields.array([fields.pointer(len(problem.results) + index) for index in weights]),
                "results": fields.array(list(map(fields.pointer, weights))),
                "taps": fields.array([fields.divisor(each.shape[1]) for each in results]),
                "channels": fields.array([fields.divisor(each.shape[2]) for each in results]),
                "sizes": fields.array([fields.integer(each.size) for each in results]),
                "first_blocks": fields.array(list(map(fields.integer, first_blocks))),
            }
        )
        name, dependent = f"casts_{results[0].dtype.cuda_name}", pdl.constants(target)["PDL"]
        source = assemble(
            name=name,
            header="elementwise/casts.cuh",
            types={"Source": problem.sources[0].dtype.cuda_name, "Result": results[0].dtype.cuda_name},
            constants={"PDL": dependent, "WEIGHTS": len(results), "ITEMS": _ITEMS},
            parameters=block,
            threads=_THREADS,
        )
        return KernelSpec(name, self.name, {}, source, block, (blocks, 1, 1), _THREADS, dependent=dependent)
