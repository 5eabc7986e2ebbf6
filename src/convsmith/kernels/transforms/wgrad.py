"""What every wgrad kernel writes: a matrix with a row for each filter, which holds its taps and, fastest, its channels.

That matrix is the result itself if there is no split-K and the result has that layout. Otherwise the workspace holds
one for each split, and a second launch adds them.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from convsmith.kernels.codegen import conv_config
from convsmith.kernels.codegen.source import Constants
from convsmith.kernels.transforms import splitk_reduce
from convsmith.program import parameters as fields
from convsmith.program.parameters import Field
from convsmith.program.program import Program
from convsmith.spec.conv import OUTPUT, ConvProblem
from convsmith.spec.expression import Expression
from convsmith.spec.sizes import round_up
from convsmith.spec.target import Target
from convsmith.spec.tensor import TensorSpec

MAX_SPLITS = 1024


def filters_of(problem: ConvProblem) -> int:
    """The filters of one group. A padded copy of the gradient may have more channels than that."""
    return problem.output.shape[0] // problem.groups


def _in_matrix(problem: ConvProblem, pitch: int) -> TensorSpec:
    """Where the result's elements lie if each tap has `pitch` columns. A patchified tap holds a row of the filter."""
    shape, across = problem.output.shape, problem.width.taps
    planes = [problem.height.taps * across * pitch] * problem.has_depth
    strides = (problem.taps * pitch, 1, *planes, across * pitch, pitch if across == shape[-1] else shape[1])
    return TensorSpec(shape, strides, problem.accumulator_type).canonical()


def is_direct(problem: ConvProblem, pitch: int, count: int) -> bool:
    """Whether the GEMM's own epilogue can store the result."""
    result, matrix = problem.output, _in_matrix(problem, pitch)
    gapless = problem.taps * pitch * result.shape[0] == result.size
    return count == 1 and gapless and not problem.operands and result.strides[1:] == matrix.strides[1:]


def reduction_us(problem: ConvProblem, target: Target, pitch: int, count: int) -> float:
    partial_bytes = count * problem.output.shape[0] * problem.taps * pitch * problem.accumulator_type.size_bytes
    scattered = 4 if problem.output.strides[1] > 1 else 1
    return splitk_reduce.estimate(partial_bytes + scattered * problem.output.distinct_bytes, target)


def zeros(problem: ConvProblem, target: Target, **labels: Any) -> Program:
    """The gradient for an empty batch."""
    launch = splitk_reduce.after_split_k(problem.epilogue_spec, target, _in_matrix(problem, problem.c), 0, 0, **labels)
    return Program.of(problem, (launch,))


def plan(
    problem: ConvProblem,
    target: Target,
    *,
    pitch: int,
    count: int,
    direct: bool,
    constants: Constants,
    parameters: Mapping[str, Field],
    **kernel: Any,
) -> Program:
    """The launches for `count` splits. The kernel's epilogue takes the columns of a row for its K channels."""
    rows, columns = problem.output.shape[0], problem.taps * pitch
    if direct:
        matrix = replace(problem.output, shape=(1, columns, 1, rows), strides=(0, 1, 0, problem.output.strides[0]))
        main = replace(problem, output=matrix)
    else:
        matrix = TensorSpec((count, columns, 1, rows), (rows * columns, 1, 0, columns), problem.accumulator_type)
        main = replace(problem, output=matrix, epilogue=Expression(), operands=())
    launch = conv_config.kernel(
        main,
        constants={
            "K": columns,
            "FILTERS": filters_of(problem),
            "GROUP_K": problem.k,
            "Y_VECTOR": matrix.vector_width(1, columns),
            "Y_BY_PIXEL": False,
            "Y_PIXEL_VECTOR": 1,
            **constants,
        },
        parameters={"y": fields.view(OUTPUT if direct else len(problem.tensors), matrix.strides), **parameters},
        **kernel,
    )
    if direct:
        return Program.of(problem, (launch,))
    labels = {"family": launch.family, "config": launch.config}
    reduction = splitk_reduce.after_split_k(
        problem.epilogue_spec, target, _in_matrix(problem, pitch), count, rows * columns, **labels
    )
    return Program.of(problem, (launch, reduction), round_up(matrix.span_bytes, 16))
