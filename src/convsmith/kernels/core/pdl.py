"""The host side of pdl.cuh: what a kernel prefetches into L2 while the previous grid still runs."""

from collections.abc import Collection

from convsmith.program import parameters as fields
from convsmith.program.parameters import Field
from convsmith.spec.conv import INPUT, SECOND, ConvProblem
from convsmith.spec.sizes import Size, typical
from convsmith.spec.target import Feature, Target
from convsmith.spec.tensor import TensorSpec


def constants(target: Target) -> dict[str, bool]:
    return {"PDL": target.has(Feature.PDL), "L2_PREFETCH": target.has(Feature.L2_PREFETCH)}


def span(buffer: int, tensor: TensorSpec, target: Target, blocks: int, wanted: bool = True) -> Field:
    """The start of an array, little enough to stay in L2. It is empty if the array has large gaps."""
    if isinstance(tensor.span_bytes, Size):  # at some sizes it may have gaps, or begin below its address
        return fields.span(buffer, 0, 1)
    suits = tensor.alignment_bytes == 16 and not tensor.reach[0] and 4 * tensor.span_bytes <= 5 * tensor.distinct_bytes
    return fields.span(buffer, min(tensor.span_bytes, target.l2_bytes // 8) if wanted and suits else 0, blocks)


def spans(problem: ConvProblem, target: Target, wanted: Collection[int], blocks: int) -> dict[str, Field]:
    """The spans of the wanted buffers.

    In a network, the input is in L2 already. A large input is also left alone if the windows skip much of it.
    """
    skips = any(axis.stride > axis.extent for axis in problem.axes)
    worthwhile = (not skips or typical(problem.input.span_bytes) < target.l2_bytes // 24) and not problem.fixed_weight
    return {
        "x_prefetch": span(INPUT, problem.input, target, blocks, INPUT in wanted and worthwhile),
        "f_prefetch": span(SECOND, problem.second, target, blocks, SECOND in wanted),
    }
