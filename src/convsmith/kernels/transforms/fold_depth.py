"""Restates a 3-D convolution in two dimensions, on the same memory, wherever its filter and its strides allow.

A 1x3x3 filter sees each plane as an image, a 3x1x1 filter sees each plane as a row, and a filter as large as its input
is a plain product. Every 2-D family can then run it.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import Any

from convsmith.kernels.family import Pins, Wrapper
from convsmith.program.program import Program
from convsmith.spec.conv import INPUT, NO_AXIS, OUTPUT, SECOND, Axis, ConvProblem, WgradProblem
from convsmith.spec.target import Target
from convsmith.spec.tensor import TensorSpec

_BATCH, _CHANNELS, _DEPTH, _HEIGHT, _WIDTH = range(5)


@lru_cache(maxsize=16)
def in_two_dimensions(problem: ConvProblem) -> ConvProblem:
    """The problem itself, if it needs all three."""
    if not problem.pixels:
        return problem
    forms = (_without_axis(problem, *pair) for pair in ((_DEPTH, _BATCH), (_HEIGHT, _WIDTH), (_DEPTH, _HEIGHT)))
    return _as_product(problem) or next(filter(None, forms), problem)


def _filter_shaped(problem: ConvProblem) -> range:
    """The tensors whose last axes are the filter's taps, and not an image's sides."""
    return range(OUTPUT, len(problem.tensors)) if isinstance(problem, WgradProblem) else range(SECOND, SECOND + 1)


def _dropped(tensor: TensorSpec, axis: int) -> TensorSpec:
    return tensor.permuted([other for other in range(len(tensor.shape)) if other != axis]).canonical()


def _is_pointwise(axis: Axis) -> bool:
    """Whether each output reads the input in its own place. A single one may have any stride."""
    return axis.taps == 1 and not axis.before and not axis.after and axis.outputs == axis.size


def _without_axis(problem: ConvProblem, gone: int, into: int) -> ConvProblem | None:
    """With one axis joined to its neighbour, in every image."""
    axes = dict(zip((_DEPTH, _HEIGHT, _WIDTH), problem.axes, strict=True))
    if not _is_pointwise(own := axes.pop(gone)):
        return None
    if into != _BATCH and own.size > 1:
        if not _is_pointwise(axes[into]):
            return None
        axes[into] = Axis(own.size * axes[into].size, 1)
    tensors = []
    for index, tensor in enumerate(problem.tensors):
        joined = tensor if index in _filter_shaped(problem) else tensor.joined(*sorted((gone, into)))
        if joined is None:
            return None
        if into == _BATCH and index not in _filter_shaped(problem):
            joined = joined.permuted((_DEPTH, _CHANNELS, _BATCH, _HEIGHT, _WIDTH))
        tensors.append(_dropped(joined, gone))
    return replace(problem.with_tensors(tensors), axes=tuple(axes.values()))


def _as_product(problem: ConvProblem) -> ConvProblem | None:
    """Where each image is one window, as in a patch embedding whose patches are already cut."""
    if problem.transposed:  # one pixel spreads over the whole result, whose channels are the weight's first axis
        is_whole = problem.flip and all(a.size == 1 and a.before == a.after == a.taps - 1 for a in problem.axes)
        windows = [SECOND, *range(OUTPUT, len(problem.tensors))]
    else:
        is_whole = not problem.flip and not problem.padded and all(a.size == a.taps for a in problem.axes)
        windows = [INPUT, *_filter_shaped(problem)]
    if not is_whole or problem.groups > 1 or any(axis.extent > axis.taps for axis in problem.axes):
        return None

    tensors = list(problem.tensors)
    if problem.transposed:
        tensors[SECOND] = tensors[SECOND].transposed()
    shape, strides = tensors[windows[0]].shape[1:], tensors[windows[0]].strides[1:]
    order = sorted(range(len(shape)), key=lambda axis: -strides[axis])
    dense = TensorSpec.dense(shape, problem.input.dtype, order).canonical().strides
    if any(tensors[index].strides[1:] != dense for index in windows):
        return None
    for index, tensor in enumerate(tensors):
        length, step = (math.prod(shape), 1) if index in windows else (tensor.shape[1], tensor.strides[1])
        flat = replace(tensor, shape=(tensor.shape[0], length, 1, 1), strides=(tensor.strides[0], step, 0, 0))
        tensors[index] = flat.canonical().transposed() if problem.transposed and index == SECOND else flat.canonical()
    return replace(problem.with_tensors(tensors), axes=(NO_AXIS, NO_AXIS))


class FoldedDepth(Wrapper[ConvProblem]):
    def why_unsupported(self, problem: ConvProblem, target: Target) -> str | None:
        return self.inner.why_unsupported(in_two_dimensions(problem), target)

    def proposals(self, problem: ConvProblem, target: Target, pins: Pins) -> Iterator[Any]:
        return self.inner.proposals_for(in_two_dimensions(problem), target, pins)

    def why_config_unsupported(self, problem: ConvProblem, target: Target, config: Any) -> str | None:
        return self.inner.why_config_unsupported(in_two_dimensions(problem), target, config)

    def estimate(self, problem: ConvProblem, target: Target, config: Any) -> float:
        return self.inner.estimate(in_two_dimensions(problem), target, config)

    def build(self, problem: ConvProblem, target: Target, config: Any) -> Program:
        plan = self.inner.build(in_two_dimensions(problem), target, config)
        return Program.of(problem, plan.launches, plan.workspace_bytes)
