"""The host side of sum_shares.cuh and sum_borders.cuh: the launches that finish a result from partial accumulators."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from convsmith.kernels.codegen.conv_config import NARROW_COUNT_LIMIT
from convsmith.kernels.codegen.source import Code, Constants, assemble
from convsmith.kernels.costs import costs_of
from convsmith.kernels.epilogue import epilogue
from convsmith.program import parameters as fields
from convsmith.program.launch import KernelSpec
from convsmith.program.parameters import Field, ParameterBlock
from convsmith.program.sizes import ceil_div
from convsmith.spec.conv import FIRST_OPERAND, FpropProblem
from convsmith.spec.epilogue import EpilogueSpec
from convsmith.spec.target import Feature, Target
from convsmith.spec.tensor import TensorSpec
from convsmith.spec.transposed import margins

_THREADS, _BATCH, _MAX_TEAM = 256, 8, 32


class Costs(NamedTuple):
    launch_us: float
    memory: float  # relative to a plain copy; below 1, as the partial accumulators stay in L2


def estimate(moved_bytes: float, target: Target) -> float:
    """Microseconds."""
    costs = costs_of(target, "splitk_reduce", Costs)
    return costs.launch_us + costs.memory * moved_bytes / (target.rates.memory_gb_per_s * 1e3)


def sum_shares(
    spec: EpilogueSpec, target: Target, partial: TensorSpec, shares: int, share_stride: int, **labels: Any
) -> KernelSpec:
    """The first split-K slice is `partial`, at the start of the workspace. With none, the epilogue meets zeros."""
    runs, team = spec.result.size // _run(partial), 1
    while team < _MAX_TEAM and team * _BATCH < shares and runs * team < target.sm_count * target.threads_per_sm:
        team *= 2
    parameters = {"shares": fields.integer(shares), "share_stride": fields.integer(share_stride, wide=True)}
    if not shares:
        parameters["x"] = fields.view(0)  # there may be no workspace
    even = spec.has_even_pixels and partial.pixel_stride is not None
    return _finishing(spec, target, partial, "splitk_reduce", team, even, {}, parameters, labels)


def sum_borders(problem: FpropProblem, target: Target, partial: TensorSpec, **labels: Any) -> KernelSpec:
    """`partial` covers the result and its margins."""
    spec, ((top, bottom), (left, right)) = problem.epilogue_spec, margins(problem)
    _, _, height, width = spec.result.shape
    counts = {"h": height, "w": width, "top": top, "bottom": bottom, "left": left, "right": right}
    parameters = {name: fields.integer(count, _needs_wide_counts(spec)) for name, count in counts.items()}
    constants: Constants = {"BORDER": Code(f"Padding::{problem.padding_mode}")}
    return _finishing(spec, target, partial, "fold_padding", 1, False, constants, parameters, labels)


def _run(partial: TensorSpec) -> int:
    return partial.vector_width(1, partial.shape[1])


def _pixels(spec: EpilogueSpec) -> int:
    return math.prod(spec.result.shape[axis] for axis in (0, 2, 3))


def _needs_wide_counts(spec: EpilogueSpec) -> bool:
    return _pixels(spec) >= NARROW_COUNT_LIMIT


def _finishing(
    spec: EpilogueSpec,
    target: Target,
    partial: TensorSpec,
    entry: str,
    team: int,
    even: bool,
    constants: Constants,
    parameters: Mapping[str, Field],
    labels: Mapping[str, Any],
) -> KernelSpec:
    run, (_, filters, height, width), wide = _run(partial), spec.result.shape, _needs_wide_counts(spec)
    wide_offsets = any(tensor.needs_wide_offsets for tensor in (partial, spec.result, *spec.operands))
    block = ParameterBlock.of(
        {
            "x": fields.view(FIRST_OPERAND + len(spec.operands), epilogue.strides_of(partial, even)),  # the workspace
            **epilogue.parameters(spec, even),
            "p": fields.divisor(height),
            "q": fields.divisor(width),
            "pixels": fields.integer(_pixels(spec), wide),
            **parameters,
        }
    )
    name, dependent = f"{entry}_{spec.result.dtype.cuda_name}", target.has(Feature.PDL)
    source = assemble(
        name=name,
        header=f"transforms/{entry}.cuh",
        types={**epilogue.types(spec), "Count": "i64" if wide else "int", "Offset": "i64" if wide_offsets else "int"},
        constants={
            **epilogue.constants(spec, filters, even),
            "TILE_N": run,
            "TEAM": team,
            "X_BY_PIXEL": partial.is_planar,
            "DEPENDENT": dependent,
            **constants,
        },
        parameters=block,
        threads=_THREADS,
        epilogue=epilogue.functor(spec, filters),
    )
    return KernelSpec(
        name,
        source=source,
        parameters=block,
        grid=(ceil_div(spec.result.size // run, _THREADS // team), 1, 1),
        threads=_THREADS,
        shared_bytes=_THREADS * run * partial.dtype.size_bytes if team > 1 else 0,
        dependent=dependent,
        **labels,
    )
