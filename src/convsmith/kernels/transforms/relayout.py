"""The host side of relayout.cuh: the launch that copies a convolution's operands into the workspace."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from convsmith.kernels.codegen.source import assemble
from convsmith.kernels.core import pdl
from convsmith.kernels.costs import costs_of
from convsmith.kernels.epilogue.epilogue import pixel_vector
from convsmith.program import parameters as fields
from convsmith.program.launch import KernelSpec
from convsmith.program.parameters import Field, ParameterBlock
from convsmith.spec.conv import INPUT, SECOND, ConvProblem
from convsmith.spec.sizes import ceil_div, largest, least, round_up
from convsmith.spec.target import Feature, Target
from convsmith.spec.tensor import WIDEST_ACCESS_BYTES, TensorSpec, channels_last

_THREADS = 256


class Costs(NamedTuple):
    launch_us: float
    memory: float  # relative to a plain copy; above 1, as the convolution can no longer prefetch its input
    clocks_per_load: float


@dataclass(frozen=True)
class Copy:
    """The source's channels form `groups` groups, each of which is filled up to `pitch` with zeros."""

    source: TensorSpec
    groups: int
    pitch: int

    @property
    def result(self) -> TensorSpec:
        shape = (self.source.shape[0], self.groups * self.pitch, *self.source.shape[2:])
        return TensorSpec.dense(shape, self.source.dtype, channels_last(len(shape))).canonical()

    @property
    def pixels(self) -> int:
        return self.source.size // self.source.shape[1]

    @property
    def access(self) -> tuple[int, int]:
        """The pixels and the channels of one read."""
        if self.source.is_planar:
            return pixel_vector(self.source.flattened()), 1
        return 1, self.source.vector_width(1, self.source.shape[1] // self.groups)

    @property
    def vectors(self) -> int:
        """The vectors in one pixel of the copy."""
        return self.groups * self.pitch // math.gcd(self.pitch, WIDEST_ACCESS_BYTES // self.source.dtype.size_bytes)

    @property
    def order(self) -> tuple[int, int, int]:
        """The LANES, BREADTH and ROUNDS of relayout.cuh. Of 28 orders, 8, 4, 4 was the nearest to a plain copy."""
        if not self.source.is_planar:
            return 1, self.vectors, 1
        return (8, self.vectors, 1) if self.vectors % 4 else (8, 4, 4)

    @property
    def blocks(self) -> int:
        lanes, _, rounds = self.order
        return ceil_div(round_up(self.pixels // self.access[0], lanes * rounds) * self.vectors, _THREADS)

    @property
    def cuda_type(self) -> str:
        arguments = (self.groups, self.source.shape[1] // self.groups, self.pitch, *self.access, *self.order)
        return f"Copy<{', '.join(map(str, arguments))}>"


def estimate(copies: Mapping[int, Copy], target: Target) -> float:
    """Microseconds."""
    costs = costs_of(target, "relayout", Costs)
    moved = sum(min(c.source.span_bytes, 2 * c.source.distinct_bytes) + c.result.span_bytes for c in copies.values())
    loads = sum(copy.source.size / math.prod(copy.access) / 32 for copy in copies.values())
    memory_us = costs.memory * moved / (target.rates.memory_gb_per_s * 1e3)
    return costs.launch_us + max(
        memory_us, costs.clocks_per_load * loads / (target.sm_count * target.rates.clock_ghz * 1e3)
    )


def operand_name(problem: ConvProblem, buffer: int) -> str:
    return "input" if buffer == INPUT else "gradient" if problem.direction == "wgrad" else "weight"


def launch(
    problem: ConvProblem,
    copies: Mapping[int, Copy],
    offsets: Mapping[int, int],
    workspace: int,
    target: Target,
    **labels: Any,
) -> KernelSpec:
    """Copies each of these buffers to its offset in the workspace."""
    blocks = sum(copy.blocks for copy in copies.values())
    wide = max(largest(blocks) * _THREADS, *(largest(copy.pixels) for copy in copies.values())) >= 2**30
    types = {"Element": next(iter(copies.values())).source.dtype.cuda_name, "Count": "i64" if wide else "int"}
    parameters: dict[str, Field] = {"f_blocks": fields.integer(copies[SECOND].blocks if SECOND in copies else 0)}
    for wanted, letter, alias in ((INPUT, "x", "InputCopy"), (SECOND, "f", "WeightCopy")):
        buffer = wanted if wanted in copies else next(iter(copies))  # an absent copy has no blocks, so any will do
        copy, planes = copies[buffer], copies[buffer].source.flattened()
        types[alias] = copy.cuda_type
        parameters |= {
            letter: fields.view(buffer, planes.strides),
            f"{letter}_copy": fields.view(workspace, offset_bytes=offsets[buffer]),
            f"{letter}_sides": fields.array([fields.divisor(side) for side in planes.shape[2:]]),
            f"{letter}_pixels": fields.integer(copy.pixels, wide),
            f"{letter}_prefetch": pdl.span(
                buffer, copy.source, target, least(blocks, target.sm_count), buffer == wanted
            ),
        }
    block, constants = ParameterBlock.of(parameters), pdl.constants(target)
    what = "_and_".join(operand_name(problem, buffer) for buffer in sorted(copies))
    name = f"relayout_{what}_{types['Element']}"
    source = assemble(
        name=name,
        header="transforms/relayout.cuh",
        types=types,
        constants=constants,
        parameters=block,
        threads=_THREADS,
    )
    return KernelSpec(
        name,
        source=source,
        parameters=block,
        grid=(blocks, 1, 1),
        threads=_THREADS,
        dependent=target.has(Feature.PDL),
        **labels,
    )
