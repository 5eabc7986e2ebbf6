"""States a node as a problem, from where its values lie."""

from collections.abc import Callable
from dataclasses import replace
from typing import Protocol

from convsmith.graph.ir import Attend, Compute, Convolve, Node, Resample, Value, WeightGradient
from convsmith.graph.placement import place_of
from convsmith.graph.views import Shape
from convsmith.spec.attention import AttentionProblem
from convsmith.spec.conv import FpropProblem, WgradProblem
from convsmith.spec.elementwise import ElementwiseProblem, ResampleProblem, Table
from convsmith.spec.problem import Problem
from convsmith.spec.tensor import TensorSpec, channels_last


class Advisor(Protocol):
    """What the passes ask about a GPU."""

    def time_us(self, problem: Problem) -> float:
        """Raises Unsupported if no kernel family can run the problem."""

    def copies_input(self, problem: FpropProblem) -> bool:
        """Whether the best plan begins by copying the input to channels-last, and nothing else."""

    def copy_us(self, moved_bytes: int) -> float: ...

    def memory_floor_us(self, problem: Problem) -> float:
        """The time that device memory takes for the bytes that L2 cannot hold."""

    def expect(self, problem: Problem) -> None:
        """Says that a step will most likely stay as it is, so that its kernels can be compiled meanwhile."""


def _spec(value: Value, shape: Shape | None = None) -> TensorSpec:
    """Broadcast to the shape, if one is given."""
    return replace(place_of(value).spec.canonical(), shape=shape or value.shape)


def _as_channels_last(value: Value, shape: Shape | None = None) -> TensorSpec:
    dense = TensorSpec.dense(value.shape, value.dtype, channels_last(len(value.shape)))
    return replace(dense.canonical(), shape=shape or value.shape)


def channels_last_problem(node: Node) -> FpropProblem:
    """What a convolution will most likely be, for a pass that runs before the layouts are chosen."""
    return conv_problem(node, _as_channels_last)


def conv_problem(node: Node, spec_of: Callable[..., TensorSpec] = _spec) -> FpropProblem:
    op, (x, weight, *operands) = node.op, node.inputs
    assert isinstance(op, Convolve)
    return FpropProblem(
        spec_of(x),
        spec_of(node.result),
        op.axes,
        op.groups,
        op.padding_mode,
        weight=spec_of(weight),
        flip=op.transposed,
        transposed=op.transposed,
        epilogue=op.formula.expression,
        operands=tuple(spec_of(operand, node.result.shape) for operand in operands),
        fixed_weight=weight.data is not None,
        weight_pitch=weight.home.owner.shape[1] if weight.home and weight.data is not None else 0,
        precision=op.precision,
        padding_value=op.padding_value,
    )


def wgrad_problem(node: Node, op: WeightGradient) -> WgradProblem:
    x, gradient = map(_spec, node.inputs)
    return WgradProblem(x, _spec(node.result), op.axes, op.groups, precision=op.precision, gradient=gradient)


def attention_problem(node: Node, op: Attend) -> AttentionProblem:
    query, key, value, *masks = node.inputs
    mask = _spec(masks[0], (*query.shape[:-1], key.shape[-2])) if masks else None
    return AttentionProblem(_spec(node.result), _spec(query), _spec(key), _spec(value), mask, *op, in_network=True)


def elementwise_problem(node: Node, op: Compute) -> ElementwiseProblem:
    operands = tuple(_spec(value, op.space) for value in node.inputs)
    return ElementwiseProblem(
        tuple(map(_spec, node.results)), operands, op.formula.expression, op.compute_type, op.axes
    )


def resample_problem(node: Node, op: Resample) -> ResampleProblem:
    x, *rest = node.inputs
    choices = _spec(rest.pop()) if op.combine == "route" else None
    specs = map(_spec, rest)
    tables = tuple(
        Table(axis, next(specs), next(specs) if op.is_weighted else None, window)
        for axis, window in zip(op.axes, op.windows, strict=False)
    )
    fixed = all(value.data is not None for value in rest)
    return ResampleProblem(_spec(node.result), _spec(x), tables, op.combine, op.compute_type, fixed, choices)
