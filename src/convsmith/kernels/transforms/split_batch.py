"""Cuts a batch whose offsets need 64 bits into parts that need only 32, which take fewer registers and instructions."""

from dataclasses import replace

from convsmith.kernels.codegen.conv_config import needs_wide_offsets
from convsmith.spec.conv import WEIGHT, FpropProblem
from convsmith.spec.sizes import ceil_div
from convsmith.spec.transposed import Part

_MAX_PARTS = 64


def _images(problem: FpropProblem, first: int, count: int) -> Part[FpropProblem]:
    x, y, *operands = (
        replace(t, shape=(count, *t.shape[1:])) for t in (problem.input, problem.output, *problem.operands)
    )
    offsets = {i: first * t.strides[0] * t.dtype.size_bytes for i, t in enumerate(problem.tensors) if i != WEIGHT}
    return Part(replace(problem, input=x, output=y, operands=tuple(operands)), offsets)


def parts_of(problem: FpropProblem) -> list[Part[FpropProblem]]:
    """The problem as one part, if it needs no cutting or a single image is too large."""
    images = problem.input.shape[0]
    if needs_wide_offsets(problem):
        for size in (ceil_div(images, parts) for parts in range(2, min(images, _MAX_PARTS) + 1)):
            if not needs_wide_offsets(_images(problem, 0, size).problem):
                return [_images(problem, first, min(size, images - first)) for first in range(0, images, size)]
    return [Part(problem, {})]
