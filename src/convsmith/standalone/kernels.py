"""The three kernels of a file: one for the shape that was asked for, one for aligned arrays, and one for any.

A kernel's constants record what its problem's sizes and strides allow. So the last two are built for examples that
allow no more than the launcher tests for: rows and images with gaps between them, and an odd width of result. The
examples' sizes and strides are left open, so their launches hold the expressions that the launcher evaluates.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from convsmith.errors import Unsupported
from convsmith.execute.planner import Planner
from convsmith.kernels.codegen import conv_config
from convsmith.program.launch import KernelSpec
from convsmith.settings import Options
from convsmith.spec.conv import Axis, FpropProblem
from convsmith.spec.sizes import Size
from convsmith.spec.target import Target
from convsmith.spec.tensor import WIDEST_ACCESS_BYTES, TensorSpec
from convsmith.tuning.select import Choice, rank

_FIXED_SIZES = ("wgmma",)  # its launcher would have to test every limit of a tensor map
ARRAYS = ("x", "weight", "y", "bias")
_LEAST_COLUMNS, _MANY_PIXELS = 16, 2**16


@dataclass(frozen=True)
class Demand:
    """What a kernel needs of an array. Each stride is this one if it is fixed, or else a multiple of it."""

    strides: tuple[int, ...]
    fixed: tuple[bool, ...]
    alignment_bytes: int

    @classmethod
    def exactly(cls, spec: TensorSpec) -> "Demand":
        return cls(spec.strides, (True,) * 4, spec.alignment_bytes)

    @classmethod
    def nothing(cls, spec: TensorSpec) -> "Demand":
        return cls((1,) * 4, (False,) * 4, spec.dtype.size_bytes)

    @classmethod
    def rows_like(cls, spec: TensorSpec) -> "Demand":
        """A row lies as in this array, and starts on a whole vector."""
        channels, vector = spec.shape[1], WIDEST_ACCESS_BYTES // spec.dtype.size_bytes
        if channels == 1 or spec.strides[1] != 1:
            return cls((vector, vector, vector, 1), (False, False, False, True), WIDEST_ACCESS_BYTES)
        vector = math.gcd(vector, channels)
        return cls((vector, 1, vector, channels), (False, True, False, True), vector * spec.dtype.size_bytes)

    def example(self, shape: tuple[int, ...], like: TensorSpec) -> TensorSpec:
        """Its free strides are odd multiples of what they must be, and leave gaps."""
        strides, below = list(self.strides), 1
        for axis in (3, 2, 1, 0) if like.is_planar else (1, 3, 2, 0):
            if not self.fixed[axis]:
                strides[axis] *= (below // strides[axis] + 2) | 1
            below = strides[axis] * shape[axis]
        return TensorSpec(shape, tuple(strides), like.dtype, self.alignment_bytes).canonical()


@dataclass(frozen=True)
class Kernel:
    name: str
    problem: FpropProblem  # that it was built for
    choice: Choice
    launch: KernelSpec
    demands: tuple[Demand, ...]  # of the input, the weight, the result and any bias
    any_size: bool


def _single_launch(problem: FpropProblem, target: Target, choices: Iterable[Choice]) -> tuple[Choice, KernelSpec]:
    for choice in choices:
        plan = choice.build(problem, target)
        if len(plan.launches) == 1 and not plan.workspace_bytes:
            return choice, plan.launches[0]
    raise Unsupported(
        f"with these options {problem} takes several launches, and a standalone kernel is one; pin fewer choices"
    )


def _exact(problem: FpropProblem, target: Target, options: Options) -> Kernel:
    choices = [Planner(target, options).decision(problem).choice, *rank(problem, target, options).choices]
    demands = tuple(map(Demand.exactly, problem.tensors))
    return Kernel("exact", problem, *_single_launch(problem, target, choices), demands, any_size=False)


def _with_outputs(axis: Axis, count: int) -> Axis:
    """Also larger than its padding, and odd if the stride leaves a choice: no row then ends on a whole vector."""
    while (size := (count - 1) * axis.stride + axis.extent - axis.before - axis.after) <= max(
        axis.before, axis.after, 1
    ):
        count += 2
    return replace(axis, size=size | (axis.stride > 1))


def _example(
    problem: FpropProblem, demands: tuple[Demand, ...], batch: int, columns: int, far_apart: bool
) -> FpropProblem:
    height, width = _with_outputs(problem.height, max(problem.height.outputs, 2)), _with_outputs(problem.width, columns)
    x = demands[0].example((batch, problem.input.shape[1], height.size, width.size), problem.input)
    y = demands[2].example((batch, problem.output.shape[1], height.outputs, width.outputs), problem.output)
    if far_apart:
        x = replace(x, strides=tuple(stride + far for stride, far in zip(x.strides, (2**48, 0, 2**31, 0), strict=True)))
    weight = demands[1].example(problem.weight.shape, problem.weight)
    operands = tuple(
        replace(operand, shape=y.shape, alignment_bytes=demand.alignment_bytes)
        for operand, demand in zip(problem.operands, demands[3:], strict=True)
    )
    return replace(problem, input=x, weight=weight, output=y, operands=operands, axes=(height, width))


def opened(problem: FpropProblem, demands: Sequence[Demand]) -> FpropProblem:
    """The same problem, with its batch, its image's sides and its free strides as the sizes of the launcher."""
    (images, channels, rows, columns), filters = problem.input.shape, problem.output.shape[1]
    batch = Size.like("batch", images)
    height, width = (
        replace(problem.height, size=Size.like("height", rows)),
        replace(problem.width, size=Size.like("width", columns)),
    )
    shapes = (
        (batch, channels, height.size, width.size),
        problem.weight.shape,
        (batch, filters, height.outputs, width.outputs),
    )
    tensors = []
    for name, tensor, shape, demand in zip(ARRAYS, problem.tensors, shapes, demands, strict=False):
        strides = (
            stride if demand.fixed[axis] or shape[axis] == 1 else Size.like(f"{name}_stride_{axis}", stride)
            for axis, stride in enumerate(tensor.strides)
        )
        tensors.append(replace(tensor, shape=shape, strides=tuple(strides)))
    tensors += (replace(operand, shape=shapes[-1]) for operand in problem.operands)
    return replace(problem.with_tensors(tensors), axes=(height, width))


def _flexible(name: str, problem: FpropProblem, target: Target, demands: tuple[Demand, ...], far_apart: bool) -> Kernel:
    batch, columns = max(problem.input.shape[0], 2), max(problem.width.outputs, _LEAST_COLUMNS)
    likely = _example(problem, demands, batch, columns, far_apart)
    # Built as for a grid of many waves, whose blocks ask for no more shared memory than they use.
    example = _example(problem, demands, batch * (64 if likely.pixels < _MANY_PIXELS else 1), columns | 1, far_apart)
    if conv_config.needs_wide_counts(example):
        raise Unsupported(f"{problem} has about 2^30 pixels or more; a standalone kernel takes fewer at a time")
    choices = (
        choice
        for choice in rank(likely, target, Options()).choices
        if choice.family not in _FIXED_SIZES
        and not choice.kernels.why_config_unsupported(example, target, choice.config)
    )
    any_gpu = replace(target, sm_count=Size.like("sm_count", 1))
    return Kernel(name, example, *_single_launch(opened(example, demands), any_gpu, choices), demands, any_size=True)


def kernels_for(problem: FpropProblem, target: Target, options: Options) -> list[Kernel]:
    """The fastest first. The options apply to that one."""
    x, weight, y, *operands = problem.tensors
    aligned = (Demand.rows_like(x), Demand.exactly(weight), Demand.rows_like(y), *map(Demand.exactly, operands))
    unaligned = (replace(Demand.exactly(each), alignment_bytes=each.dtype.size_bytes) for each in operands)
    return [
        _exact(problem, target, options),
        _flexible("aligned", problem, target, aligned, far_apart=False),
        _flexible("general", problem, target, (*map(Demand.nothing, (x, weight, y)), *unaligned), far_apart=True),
    ]
