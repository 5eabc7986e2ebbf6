"""The host side of sum_shares.cuh and sum_borders.cuh: the launches that finish a result from sums in the workspace."""

from collections.abc import Mapping
from typing import Any

from convsmith.kernels import conv
from convsmith.kernels import parameters as fields
from convsmith.kernels.arithmetic import ceil_div
from convsmith.kernels.parameters import Field
from convsmith.kernels.plan import KernelSpec
from convsmith.kernels.source import Code, Constants
from convsmith.spec.problem import Axis, ConvProblem
from convsmith.spec.target import Feature, Target
from convsmith.spec.tensor import TensorSpec
from convsmith.spec.transposed import margins

_THREADS, _BATCH, _MAX_TEAM = 256, 8, 32
# Fitted to an H100. Shares are written to L2 and read from it.
_LAUNCH_US, _MEMORY_SHARE = 1.5, 0.8


def estimate(moved_bytes: float, target: Target) -> float:
    """Microseconds."""
    return _LAUNCH_US + _MEMORY_SHARE * moved_bytes / (target.rates.memory_gb_per_s * 1e3)


def sum_shares(
    problem: ConvProblem, target: Target, partial: TensorSpec, shares: int, share_stride: int, **labels: Any
) -> KernelSpec:
    """The first share is `partial`, at the start of the workspace. With no shares, the epilogue meets zeros."""
    runs, team = problem.output.size // _run(partial), 1
    while team < _MAX_TEAM and team * _BATCH < shares and runs * team < target.sm_count * target.threads_per_sm:
        team *= 2
    parameters = {"shares": fields.integer(shares), "share_stride": fields.integer(share_stride, wide=True)}
    if not shares:
        parameters["x"] = fields.view(0)  # there may be no workspace
    return _finishing(problem, target, partial, "sum_shares", team, {}, parameters, labels)


def sum_borders(problem: ConvProblem, target: Target, partial: TensorSpec, **labels: Any) -> KernelSpec:
    """`partial` covers the result and its margins."""
    sides, wide = (
        (side for axis in margins(problem) for side in axis),
        conv.needs_wide_counts(_result_of(problem, partial)),
    )
    parameters = {
        name: fields.integer(n, wide) for name, n in zip(("top", "bottom", "left", "right"), sides, strict=True)
    }
    constants: Constants = {"BORDER": Code(f"Padding::{problem.padding_mode}")}
    return _finishing(problem, target, partial, "sum_borders", 1, constants, parameters, labels)


def _run(partial: TensorSpec) -> int:
    return partial.vector_width(1, partial.shape[1])


def _result_of(problem: ConvProblem, partial: TensorSpec) -> ConvProblem:
    """A problem whose pixels and filters are simply the result's."""
    height, width = (Axis(size, 1) for size in problem.output.shape[2:])
    return ConvProblem(
        partial, partial, problem.output, height, width, epilogue=problem.epilogue, operands=problem.operands
    )


def _finishing(
    problem: ConvProblem,
    target: Target,
    partial: TensorSpec,
    entry: str,
    team: int,
    constants: Constants,
    parameters: Mapping[str, Field],
    labels: Mapping[str, Any],
) -> KernelSpec:
    run, dependent, result = _run(partial), target.has(Feature.DEPENDENT_LAUNCH), _result_of(problem, partial)
    even = conv.has_even_result(result) and partial.pixel_stride is not None and entry == "sum_shares"
    strides = conv.result_strides(result, partial) if even else partial.strides
    return conv.kernel(
        result,
        name=f"{entry}_{problem.output.dtype.cuda_name}",
        entry=entry,
        constants={
            "TILE_N": run,
            "TEAM": team,
            "X_BY_PIXEL": partial.is_planar,
            "EVEN_RESULT": even,
            "DEPENDENT": dependent,
            **constants,
        },
        parameters={"x": fields.view(len(problem.tensors), strides), **parameters},
        threads=_THREADS,
        grid=(ceil_div(problem.output.size // run, _THREADS // team), 1, 1),
        shared_bytes=(team > 1) * _THREADS * run * partial.dtype.size_bytes,
        dependent=dependent,
        **labels,
    )
