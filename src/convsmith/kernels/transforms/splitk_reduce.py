"""The host side of splitk_reduce.cuh and fold_padding.cuh, which finish a result from partial accumulators."""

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
from convsmith.spec.conv import FIRST_OPERAND, FpropProblem
from convsmith.spec.epilogue import EpilogueSpec
from convsmith.spec.sizes import ceil_div
from convsmith.spec.target import Feature, Target
from convsmith.spec.tensor import TensorSpec
from convsmith.spec.transposed import margins

_THREADS, _BATCH, _MAX_THREADS_PER_RUN = 256, 8, 32


class Costs(NamedTuple):
    launch_us: float
    memory: float  # relative to a plain copy; below 1, as the partial accumulators stay in L2


def estimate(moved_bytes: float, target: Target) -> float:
    """Microseconds."""
    costs = costs_of(target, "splitk_reduce", Costs)
    return costs.launch_us + costs.memory * moved_bytes / (target.rates.memory_gb_per_s * 1e3)


def after_split_k(
    spec: EpilogueSpec, target: Target, partial: TensorSpec, splits: int, split_stride: int, **labels: Any
) -> KernelSpec:
    """The first split is `partial`, at the start of the workspace. With no splits, the epilogue is applied to zeros."""
    runs, threads_per_run = spec.result.size // _run(partial), 1
    while (
        threads_per_run < _MAX_THREADS_PER_RUN
        and threads_per_run * _BATCH < splits
        and runs * threads_per_run < target.sm_count * target.threads_per_sm
    ):
        threads_per_run *= 2
    parameters = {"splits": fields.integer(splits), "split_stride": fields.integer(split_stride, wide=True)}
    if not splits:
        parameters["x"] = fields.view(0)  # there may be no workspace
    even = spec.has_even_pixels and partial.pixel_stride is not None
    return _finishing(spec, target, partial, "splitk_reduce", threads_per_run, even, {}, parameters, labels)


def fold_padding(problem: FpropProblem, target: Target, partial: TensorSpec, **labels: Any) -> KernelSpec:
    """`partial` covers the result and its margins."""
    spec, counts = problem.epilogue_spec, dict[str, int]()
    names = (("d", "front", "back"), ("h", "top", "bottom"), ("w", "left", "right"))[-len(problem.axes) :]
    for own, size, sides in zip(names, spec.result.shape[2:], margins(problem), strict=True):
        counts |= zip(own, (size, *sides), strict=True)
    parameters = {name: fields.integer(count, _needs_wide_counts(spec)) for name, count in counts.items()}
    constants: Constants = {"BORDER": Code(f"Padding::{problem.padding_mode}")}
    return _finishing(spec, target, partial, "fold_padding", 1, False, constants, parameters, labels)


def _run(partial: TensorSpec) -> int:
    return partial.vector_width(1, partial.shape[1])


def _pixels(spec: EpilogueSpec) -> int:
    return spec.result.shape[0] * math.prod(spec.result.shape[2:])


def _needs_wide_counts(spec: EpilogueSpec) -> bool:
    return _pixels(spec) >= NARROW_COUNT_LIMIT


def _finishing(
    spec: EpilogueSpec,
    target: Target,
    partial: TensorSpec,
    entry: str,
    threads_per_run: int,
    even: bool,
    constants: Constants,
    parameters: Mapping[str, Field],
    labels: Mapping[str, Any],
) -> KernelSpec:
    run, (_, filters, *sides), wide = _run(partial), spec.result.shape, _needs_wide_counts(spec)
    wide_offsets = any(tensor.needs_wide_offsets for tensor in (partial, spec.result, *spec.operands))
    block = ParameterBlock.of(
        {
            "x": fields.view(FIRST_OPERAND + len(spec.operands), epilogue.strides_of(partial, even)),  # the workspace
            **epilogue.parameters(spec, even),
            **{name: fields.divisor(side) for name, side in zip("zpq"[-len(sides) :], sides, strict=True)},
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
            "RANK": len(sides),
            "TILE_N": run,
            "THREADS_PER_RUN": threads_per_run,
            "X_BY_PIXEL": partial.is_planar,
            "PDL": dependent,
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
        grid=(ceil_div(spec.result.size // run, _THREADS // threads_per_run), 1, 1),
        threads=_THREADS,
        shared_bytes=_THREADS * run * partial.dtype.size_bytes if threads_per_run > 1 else 0,
        dependent=dependent,
        **labels,
    )
