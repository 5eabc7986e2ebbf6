"""Restates a patch embedding as a convolution of many channels, on the same memory.

Where windows lie side by side in a gapless channels-last row, each window's part of the row is one wide pixel: a 16x16
filter on 3 channels is a 16x1 filter on 48.
"""

from dataclasses import replace

from convsmith.spec.problem import OUTPUT, Axis, ConvProblem
from convsmith.spec.tensor import WIDEST_ACCESS_BYTES, TensorSpec

_MAX_TMA_STRIDE = 8


def could_fold(problem: ConvProblem) -> bool:
    """Whether folding would make whole vectors of channels that are not, given gapless arrays."""
    width, vector = problem.width, WIDEST_ACCESS_BYTES // problem.input.dtype.size_bytes
    abut = width.stride == width.taps == width.extent and not width.before and not width.after
    gains = problem.c % vector != 0 and problem.c * width.taps % vector == 0
    return abut and gains and problem.groups == 1 and not problem.flip


def folded(problem: ConvProblem) -> ConvProblem:
    """The problem itself if it cannot be folded."""
    x, weight, c = problem.input, problem.weight, problem.c
    if not could_fold(problem) or any(t.strides[3] != c or (c > 1 and t.strides[1] != 1) for t in (x, weight)):
        return problem
    channels, columns = c * problem.width.taps, problem.width.outputs

    def widened(tensor: TensorSpec, width: int) -> TensorSpec:
        (n, _, h, _), strides = tensor.shape, tensor.strides
        return replace(tensor, shape=(n, channels, h, width), strides=(strides[0], 1, strides[2], channels)).canonical()

    wide = replace(problem, input=widened(x, columns), weight=widened(weight, 1), width=Axis(columns, 1))
    return _rows_as_images(wide) if problem.height.stride > _MAX_TMA_STRIDE else wide


def _rows_as_images(problem: ConvProblem) -> ConvProblem:
    """Makes each row of windows an image of its own, which takes the vertical stride away."""
    height, images, rows = problem.height, problem.input.shape[0], problem.height.outputs
    steps = [(problem.input, height.stride, height.extent), *((t, 1, 1) for t in problem.tensors[OUTPUT:])]
    uneven = images > 1 and rows > 1 and any(t.strides[0] != rows * step * t.strides[2] for t, step, _ in steps)
    if height.before or height.after or uneven:
        return problem
    x, y, *operands = (
        replace(
            t,
            shape=(images * rows, t.shape[1], kept, t.shape[3]),
            strides=(step * t.strides[2] if rows > 1 else t.strides[0], *t.strides[1:]),
        ).canonical()
        for t, step, kept in steps
    )
    return replace(
        problem, input=x, output=y, operands=tuple(operands), height=replace(height, size=height.extent, stride=1)
    )
