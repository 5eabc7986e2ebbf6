"""A reduction whose first pass a convolution's epilogue takes over: what that must gather, and what remains to do."""

import math
from functools import lru_cache
from typing import Literal, NamedTuple

from convsmith.kernels.elementwise.reduce import Reduce
from convsmith.kernels.elementwise.split_reduction import Partial, Split, needed_partials
from convsmith.kernels.elementwise.summands import Summands, summands_of
from convsmith.program import parameters as fields
from convsmith.program.address import Address
from convsmith.program.launch import KernelSpec
from convsmith.program.parameters import Field
from convsmith.program.program import Program
from convsmith.spec.dtype import DType
from convsmith.spec.elementwise import ElementwiseProblem
from convsmith.spec.expression import OPERAND
from convsmith.spec.fused import FusedProblem
from convsmith.spec.sizes import is_open
from convsmith.spec.target import Target
from convsmith.spec.tensor import TensorSpec

HALVES = (DType.float16, DType.bfloat16)
_SUMS = ("slice_sums", "slice_squares")


class Gathering(NamedTuple):
    axes: tuple[int, ...]  # those of the reduction that the epilogue reduces
    span: Literal["row", "image", "batch"]  # of a sum: the filters of one pixel, or the pixels of one image or of all
    arrays: dict[Partial, str]  # the kernel parameter that receives each partial result
    summands: Summands | None = None  # what is summed, if that is not the results and their squares


def _extent(reduction: ElementwiseProblem, result: TensorSpec) -> Gathering | str:
    """What each sum runs over. The reduction reads a view of the whole result, which is channels-last."""
    operand, pixel, image = reduction.tensors[reduction.main], result.shape[1], result.size // result.shape[0]
    reduced = [axis for axis in reduction.axes if operand.shape[axis] != 1]
    if [(operand.shape[axis], operand.strides[axis]) for axis in reduced] == [(pixel, 1)]:
        is_read_again = reduction.results[0].shape == reduction.space
        return "the rows would be read again anyway" if is_read_again else Gathering(tuple(reduced), "row", {})
    pixel_axes = []
    for axis, (size, stride) in enumerate(zip(operand.shape, operand.strides, strict=True)):
        if size == 1 or 0 < stride * size <= pixel or (stride >= image and axis not in reduction.axes):
            continue
        if stride < pixel or axis not in reduction.axes:
            return "the reduction must run over all the pixels of each image"
        pixel_axes.append(axis)
    size = math.prod(operand.shape[axis] for axis in pixel_axes) * pixel
    if not pixel_axes or size not in (image, result.size):
        return "the reduction must run over the pixels of one image or of all"
    return Gathering(tuple(pixel_axes), "image" if size == image else "batch", {})


@lru_cache(maxsize=256)
def gathering_of(problem: FusedProblem) -> Gathering | str | None:
    """What the epilogue must gather, or why it cannot. None if there is no reduction."""
    if (reduction := problem.reduction) is None:
        return None
    result = problem.conv.output
    if result.dtype not in HALVES or reduction.compute_type is not DType.float32 or problem.conv.phased:
        return "statistics need a result of 16 bits, and no phases"
    if isinstance(gathering := _extent(reduction, result), str):
        return gathering

    steps, x = reduction.expression.instructions, (OPERAND, (reduction.main - len(reduction.results),))
    arrays, partials = {}, needed_partials(reduction)
    for kind, index in partials or ():
        name, inputs = steps[index]
        if kind != "total" and steps[index] == x:
            arrays[kind, index] = {"terms": "slice_terms", "sum": "slice_sums", "deviations": "slice_squares"}[kind]
        elif kind == "total" and name == "total_sum":
            name, factors = term = steps[inputs[0]]
            if term == x or (name == "multiply" and all(steps[each] == x for each in factors)):
                arrays[kind, index] = "slice_sums" if term == x else "slice_squares"
    if not partials:
        return "the epilogue gathers only sums that one pass over the pixels gives"
    gathering = gathering._replace(arrays=arrays)
    if len(set(arrays.values())) == len(partials):
        return gathering
    terms = [steps[index].inputs[0] for kind, index in partials if (kind, steps[index].name) == ("total", "total_sum")]
    is_plain = not (problem.further_tensors or problem.prologue or gathering.span == "row")
    if len(terms) < len(partials) or len(terms) > len(_SUMS) or not is_plain:
        return "the epilogue gathers the moments of the results, or two other sums in a layer with a plain input"
    if is_open(result.size) or not (summands := summands_of(problem, terms)):
        return "each operand of a sum must lie as the result does or vary only by channel, and no size may be open"
    return gathering._replace(arrays=dict(zip(partials, _SUMS, strict=False)), summands=summands)


def partial_arrays(problem: FusedProblem, rest: Split | None) -> dict[str, Field]:
    """The parameters that receive the partial results. Those lie in the workspace."""
    if not (rest and isinstance(gathering := gathering_of(problem), Gathering)):
        return {}
    return {
        name: fields.view(len(problem.tensors), offset_bytes=rest.gathered[partial].offset_bytes)
        for partial, name in gathering.arrays.items()
    }


def followed_by(problem: FusedProblem, target: Target, launch: KernelSpec, rest: Split | None) -> Program:
    """The convolution's launch, and then those of the rest of the reduction."""
    if not (rest and problem.reduction):
        return Program.of(problem, [launch])
    moves = dict(enumerate(map(Address, (*problem.reduction_indices, len(problem.tensors)))))
    scalars = range(problem.conv_scalar_count, problem.conv_scalar_count + problem.reduction.expression.scalar_count)
    later = (each.relocated(moves, scalars) for each in Reduce().launches_of(rest, target))
    return Program.of(problem, [launch, *later], rest.workspace_bytes)
