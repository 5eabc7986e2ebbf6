"""Gathers the scales, zero points and biases of a quantised convolution into one multiply-add for each term.

What is left of dequantising, a batch norm, a residual, a ReLU and quantising again is then two such, and the store.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from convsmith.graph.ir import Convolve, Graph, Node, Value
from convsmith.graph.passes.batch_norms import by_filter
from convsmith.spec.dtype import EIGHT_BIT, DType
from convsmith.spec.expression import OPERAND, SCALAR, Expression
from convsmith.spec.formulas import Formula, Writer

_SCALABLE, _MAX_SCALED_DEPTH = ("relu", "minimum", "maximum"), 3  # a positive factor may move inside these


class _Line(NamedTuple):
    """A constant, plus some steps each times a factor. Those are scalars, or have a value for each filter."""

    factors: dict[int, Any]
    constant: Any = 0.0

    def times(self, factor: Any) -> "_Line":
        return _Line({step: own * factor for step, own in self.factors.items()}, self.constant * factor)

    def plus(self, other: "_Line") -> "_Line":
        steps = self.factors | other.factors
        return _Line(
            {i: self.factors.get(i, 0) + other.factors.get(i, 0) for i in steps}, self.constant + other.constant
        )


def fold_scales(graph: Graph) -> None:
    for node in graph.nodes:
        if isinstance(node.op, Convolve) and (node.multiplies_bytes or node.result.dtype in EIGHT_BIT):
            formula, node.inputs[2:] = _Folder(node, node.op).folded()
            node.op = replace(node.op, formula=formula)


class _Folder:
    def __init__(self, node: Node, op: Convolve) -> None:
        self._node, self._op, self._steps, self._writer = node, op, op.formula.expression.instructions, Writer[Value]()
        self._arrays: dict[bytes, Value] = {}
        self._written: dict[int, int] = {}
        self._lines: list[_Line] = []
        for index in range(len(self._steps)):
            self._lines.append(self._line(index))

    def _line(self, index: int) -> _Line:
        (name, inputs), alone = self._steps[index], _Line({index: 1.0})
        if name in (SCALAR, OPERAND):
            value = by_filter(self._node, self._op, index)
            return alone if value is None or not np.isfinite(value).all() else _Line({}, value)
        if name not in ("add", "subtract", "multiply", "divide"):
            return alone
        a, b = (self._lines[each] for each in inputs)
        if name in ("add", "subtract"):
            return a.plus(b.times(1 if name == "add" else -1))
        if name == "multiply" and not (a.factors and b.factors):
            return a.times(b.constant) if a.factors else b.times(a.constant)
        return a.times(1 / b.constant) if name == "divide" and not b.factors and np.all(b.constant) else alone

    def folded(self) -> tuple[Formula, list[Value]]:
        """The store rounds and saturates by itself. An odd zero point would change how it rounds ties."""
        last, dtype, zero = len(self._steps) - 1, self._node.result.dtype, _Line({})
        if self._node.quantises:
            argument, added = self._steps[last].inputs
            if not self._lines[added].factors and not np.any(self._lines[added].constant % 2):
                last, zero = argument, self._lines[added]
        if dtype is DType.int32 and not np.any(zero.constant):  # its integer instructions must stay exact
            read = [self._writer.operand(value) for value in self._node.inputs[2:]]
            formula = self._op.formula._replace(expression=Expression(self._steps[: last + 1]))
            return self._writer.finish(self._writer.inline(formula, read))
        return self._writer.finish(self._write(self._unclamped(self._lines[last].plus(zero), dtype)))

    def _unclamped(self, line: _Line, dtype: DType) -> _Line:
        """Leaves a last ReLU or clamp to the store, if the result's type saturates no later than that does."""
        if dtype not in (DType.int8, DType.uint8) or len(line.factors) != 1 or np.any(line.constant):
            return line
        ((step, factor),), (lowest, highest) = line.factors.items(), dtype.limits
        name, inputs = self._steps[step]
        if name not in _SCALABLE or not np.all(factor > 0):
            return line
        value, bound, *_ = (*(self._lines[each].times(factor) for each in inputs), _Line({}))
        is_needless = np.rint(bound.constant) >= highest if name == "minimum" else np.rint(bound.constant) <= lowest
        return self._unclamped(value, dtype) if not bound.factors and np.all(is_needless) else line

    def _write(self, line: _Line, depth: int = 0) -> int:
        total = self._constant(line.constant) if np.any(line.constant) or not line.factors else None
        for step, factor in line.factors.items():
            name, inputs = self._steps[step]
            if name in _SCALABLE and depth < _MAX_SCALED_DEPTH and np.all(factor > 0) and np.any(factor != 1):
                term = self._writer.step(name, *(self._write(self._lines[i].times(factor), depth + 1) for i in inputs))
            elif np.any(factor != 1):
                term = self._writer.step("multiply", self._plain(step), self._constant(factor))
            else:
                term = self._plain(step)
            total = term if total is None else self._writer.step("add", term, total)
        assert total is not None
        return total

    def _plain(self, index: int) -> int:
        if index not in self._written:
            name, inputs = self._steps[index]
            if name == OPERAND:
                self._written[index] = self._writer.operand(self._node.inputs[2 + inputs[0]])
            elif name == SCALAR:
                self._written[index] = self._writer.scalar(self._op.formula.scalars[inputs[0]])
            else:
                self._written[index] = self._writer.step(name, *(self._write(self._lines[each]) for each in inputs))
        return self._written[index]

    def _constant(self, value: Any) -> int:
        if np.size(value) == 1:
            return self._writer.scalar(np.ravel(value)[0])
        data = np.asarray(value, self._op.compute_type.numpy).reshape(self._op.along(1))
        return self._writer.operand(
            self._arrays.setdefault(data.tobytes(), Value("scales", data.shape, self._op.compute_type, data=data))
        )
