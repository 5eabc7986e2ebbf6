"""Restates a patch embedding as a convolution of many channels, on the same memory.

Where windows lie side by side in a gapless channels-last row, each window's part of the row is one wide pixel: a 16x16
filter on 3 channels is a 16x1 filter on 48.
"""

from dataclasses import replace

from convsmith.spec.conv import GRADIENT, INPUT, OUTPUT, WEIGHT, Axis, ConvProblem, FpropProblem, WgradProblem
from convsmith.spec.tensor import WIDEST_ACCESS_BYTES

_MAX_TMA_STRIDE = 8
_FEW_FILTERS = 64  # a tile holds at least so many


def widens_input(problem: ConvProblem) -> bool:
    """Whether this would turn channels that are not whole vectors into ones that are, if the arrays are dense."""
    width, vector = problem.width, WIDEST_ACCESS_BYTES // problem.input.dtype.size_bytes
    abut = width.stride == width.taps == width.extent and not width.before and not width.after
    gains = problem.c % vector != 0 and problem.c * width.taps % vector == 0
    return abut and gains and problem.groups == 1 and not problem.flip and not problem.phased


def patchified(problem: ConvProblem) -> ConvProblem:
    """The problem itself, if it is no patch embedding. wgrad's result needs no change, as its order is the same."""
    if isinstance(problem, FpropProblem) and problem.width.input_dilation > 1:
        return _with_wide_results(problem)
    factors = (INPUT, WEIGHT) if isinstance(problem, FpropProblem) else (INPUT,)
    if not (widens_input(problem) and all(problem.tensors[index].has_dense_rows for index in factors)):
        return problem
    tensors = [each.widened(problem.width.taps) if i in factors else each for i, each in enumerate(problem.tensors)]
    wide = replace(problem.with_tensors(tensors), axes=(*problem.axes[:-1], Axis(problem.width.outputs, 1)))
    return _rows_as_images(wide) if problem.height.stride > _MAX_TMA_STRIDE and not problem.has_depth else wide


def _with_wide_results(problem: FpropProblem) -> FpropProblem:
    """The same for dgrad, where it turns the phases along a row into filters."""
    width, weight = problem.width, problem.weight.transposed()
    abut = width.input_dilation == width.taps == width.extent and width.before == width.after == width.taps - 1
    suits = abut and problem.flip and problem.groups == 1 and problem.k < _FEW_FILTERS
    if not (suits and all(tensor.has_dense_rows for tensor in (weight, *problem.tensors[OUTPUT:]))):
        return problem
    weight, y, *operands = (tensor.widened(width.taps) for tensor in (weight, *problem.tensors[OUTPUT:]))
    return replace(
        problem,
        weight=weight.transposed(),
        output=y,
        operands=tuple(operands),
        axes=(*problem.axes[:-1], Axis(width.size, 1)),
    )


def _rows_as_images(problem: ConvProblem) -> ConvProblem:
    """Makes each row of windows an image of its own, which takes the vertical stride away."""
    height, images, rows = problem.height, problem.input.shape[0], problem.height.outputs
    tensors = list(problem.tensors)
    by_pixel = [GRADIENT] if isinstance(problem, WgradProblem) else range(OUTPUT, len(tensors))
    steps = {INPUT: (height.stride, height.extent), **dict.fromkeys(by_pixel, (1, 1))}
    even = all(tensors[i].strides[0] == rows * step * tensors[i].strides[2] for i, (step, _) in steps.items())
    if height.before or height.after or not (even or images == 1 or rows == 1):
        return problem
    for index, (step, kept) in steps.items():
        (_, channels, _, columns), strides = tensors[index].shape, tensors[index].strides
        outer = step * strides[2] if rows > 1 else strides[0]
        shape = (images * rows, channels, kept, columns)
        tensors[index] = replace(tensors[index], shape=shape, strides=(outer, *strides[1:])).canonical()
    return replace(problem.with_tensors(tensors), axes=(replace(height, size=height.extent, stride=1), problem.width))
