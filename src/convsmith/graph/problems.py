"""States a node as a problem, from where its values lie."""

from dataclasses import replace
from typing import Protocol

from convsmith.graph.ir import Compute, Convolve, Node, Resample, Value
from convsmith.graph.placement import place_of
from convsmith.graph.views import Shape
from convsmith.spec.problem import ConvProblem
from convsmith.spec.strided import ProgramProblem, ResampleProblem, Table
from convsmith.spec.tensor import TensorSpec


class Advisor(Protocol):
    """What the passes ask about a GPU."""

    def time_us(self, problem: ConvProblem) -> float: ...

    def copies_input(self, problem: ConvProblem) -> bool:
        """Whether the best plan begins by copying the input to channels-last, and nothing else."""

    def copy_us(self, moved_bytes: int) -> float: ...


def _spec(value: Value, shape: Shape | None = None) -> TensorSpec:
    """Broadcast to the shape, if one is given."""
    return replace(place_of(value).spec.canonical(), shape=shape or value.shape)


def conv_problem(node: Node) -> ConvProblem:
    op, (x, weight, *operands) = node.op, node.inputs
    assert isinstance(op, Convolve)
    return ConvProblem(
        _spec(x),
        _spec(weight),
        _spec(node.result),
        op.height,
        op.width,
        op.groups,
        op.padding_mode,
        flip=op.transposed,
        transposed=op.transposed,
        epilogue=op.formula.program,
        operands=tuple(_spec(operand, node.result.shape) for operand in operands),
        fixed_weight=weight.data is not None,
        precision=op.precision,
        padding_value=op.padding_value,
    )


def program_problem(node: Node, op: Compute) -> ProgramProblem:
    operands = tuple(_spec(value, op.space) for value in node.inputs)
    return ProgramProblem(_spec(node.result), operands, op.formula.program, op.sum_type, op.axes)


def resample_problem(node: Node, op: Resample) -> ResampleProblem:
    x, *rest = node.inputs
    specs = map(_spec, rest)
    tables = tuple(
        Table(axis, next(specs), next(specs) if op.combine == "sum" else None, window)
        for axis, window in zip(op.axes, op.windows, strict=False)
    )
    fixed = all(value.data is not None for value in rest)
    return ResampleProblem(_spec(node.result), _spec(x), tables, op.combine, op.sum_type, fixed)
