"""Restates a transposed convolution as plain ones."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Generic, NamedTuple

from convsmith.spec.conv import WEIGHT, Axis, ConvProblem, FpropProblem
from convsmith.spec.expression import Expression
from convsmith.spec.problem import ProblemT
from convsmith.spec.sizes import ceil_div
from convsmith.spec.tensor import TensorSpec, channels_last


class Part(NamedTuple, Generic[ProblemT]):
    """A problem on views of another's arrays."""

    problem: ProblemT
    offsets_bytes: dict[int, int]  # by buffer, for those that do not begin where the whole does


def _phase(axis: Axis, phase: int, flip: bool) -> tuple[Axis, tuple[int, int, int], tuple[int, int, int]]:
    """Its own axis; and the start, the count and the step of its weights and of its outputs."""
    taps, outputs = axis.taps_of(phase), ceil_div(axis.outputs - phase, axis.input_dilation)
    own = Axis(axis.size, len(taps), 1, axis.sub_conv.dilation, axis.lead_of(phase)).with_outputs(outputs)
    first = axis.taps - 1 - taps[-1] if flip and taps else taps.start
    return own, (first, len(taps), taps.step), (phase, outputs, axis.input_dilation)


def phases_of(problem: FpropProblem) -> Iterator[Part[FpropProblem]]:
    """Each writes its own pixels of the result. One that has no taps multiplies nothing, but still has its epilogue."""
    along = [[_phase(axis, i, problem.flip) for i in range(axis.phases)] for axis in problem.axes]
    for phase in product(*along):
        tensors, offsets = list(problem.tensors), dict.fromkeys(range(WEIGHT, len(problem.tensors)), 0)
        for buffer in offsets:
            for axis, (_, weights, outputs) in enumerate(phase, 2):
                tensors[buffer], past = tensors[buffer].part(axis, *(weights if buffer == WEIGHT else outputs))
                offsets[buffer] += past
        yield Part(replace(problem.with_tensors(tensors), axes=tuple(own for own, _, _ in phase)), offsets)


def margins(problem: FpropProblem) -> list[tuple[int, int]]:
    """For each axis: how far the windows reach into the result's padding, on either side."""
    return [(axis.extent - 1 - axis.before, max(axis.extent - 1 - axis.after, 0)) for axis in problem.axes]


def has_border(problem: ConvProblem) -> bool:
    return problem.transposed and problem.padding_mode != "zeros"


def with_margins(problem: FpropProblem) -> FpropProblem:
    """The problem that gives the raw accumulators over the result and its padding."""
    axes = tuple(
        replace(axis, before=axis.before + before, after=axis.after + after)
        for axis, (before, after) in zip(problem.axes, margins(problem), strict=True)
    )
    shape = (*problem.output.shape[:2], *(axis.outputs for axis in axes))
    order = None if problem.output.is_planar else channels_last(len(shape))
    sums = TensorSpec.dense(shape, problem.accumulator_type, order).canonical()
    return replace(problem, output=sums, axes=axes, padding_mode="zeros", epilogue=Expression(), operands=())
