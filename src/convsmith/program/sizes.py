"""Integers that remember how they depend on sizes that are only known when a program runs.

A family computes grids and parameters with ordinary arithmetic. If a problem holds a `Size`, each result of that
arithmetic is a `Size` too, and carries the expression that gives it for any other sizes. Python evaluates those
expressions, an engine file stores them, and `standalone` prints them as C++.

A comparison sees only the present value, so the builtin `min` and `max` would pick one side for good. Arithmetic that
may meet a `Size` uses `least` and `most` instead.
"""

import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple


class Operation(NamedTuple):
    apply: Callable[[int, int], int]
    cpp: str  # in the operands {0} and {1}


# Engine files number the operations by their order here, so a new one goes last. Division rounds down.
OPERATIONS = {
    "add": Operation(operator.add, "{0} + {1}"),
    "subtract": Operation(operator.sub, "{0} - {1}"),
    "multiply": Operation(operator.mul, "{0} * {1}"),
    "divide": Operation(operator.floordiv, "floor_div({0}, {1})"),
    "least": Operation(min, "std::min<i64>({0}, {1})"),
    "most": Operation(max, "std::max<i64>({0}, {1})"),
    "shift_left": Operation(operator.lshift, "i64({0}) << {1}"),
    "bit_length": Operation(lambda value, _: value.bit_length(), "bit_length({0})"),
}
# (operation, right operand) for which the result is the left operand
_IDENTITIES = {("add", 0), ("subtract", 0), ("multiply", 1), ("divide", 1)}


class Term(NamedTuple):
    """An operation on two expressions. An expression is a Term, a constant, or the name of a size."""

    operation: str
    left: Any
    right: Any


SizeExpression = Term | int | str


def expression_of(value: int) -> SizeExpression:
    return value.expression if isinstance(value, Size) else value


def _applied(name: str, a: int, b: int) -> int:
    if name in ("add", "multiply") and not isinstance(a, Size):
        a, b = b, a
    value, left, right = OPERATIONS[name].apply(int(a), int(b)), expression_of(a), expression_of(b)
    if (isinstance(left, int) and isinstance(right, int)) or (name, right) == ("multiply", 0):
        return value
    return a if (name, right) in _IDENTITIES else Size(value, Term(name, left, right))


def _remainder(a: int, b: int) -> int:
    return a - a // b * b


def _operators(name: str) -> tuple[Any, Any]:
    """With a float, Python falls back on float's own operator. Floats are estimates, which no launch holds."""

    def method(a: Any, b: Any) -> Any:
        return _applied(name, a, b) if isinstance(a, int) and isinstance(b, int) else NotImplemented

    return method, lambda self, other: method(other, self)


class Size(int):
    """An int with the expression that gave it. `Size(8, "batch")` is a size named batch that is 8 for now."""

    expression: SizeExpression

    def __new__(cls, value: int, expression: SizeExpression) -> "Size":
        size = super().__new__(cls, value)
        size.expression = expression
        return size

    __add__, __radd__ = _operators("add")
    __sub__, __rsub__ = _operators("subtract")
    __mul__, __rmul__ = _operators("multiply")
    __floordiv__, __rfloordiv__ = _operators("divide")
    __lshift__, __rlshift__ = _operators("shift_left")

    def __neg__(self) -> int:
        return _applied("subtract", 0, self)

    def __abs__(self) -> int:
        return most(self, -self)

    def __mod__(self, other: int) -> int:
        return _remainder(self, other)

    def __rmod__(self, other: int) -> int:
        return _remainder(other, self)

    def __divmod__(self, other: int) -> tuple[int, int]:
        return self // other, self % other

    def bit_length(self) -> int:
        return Size(int(self).bit_length(), Term("bit_length", self.expression, 0))


def least(a: int, b: int) -> int:
    return _applied("least", a, b) if type(a) is Size or type(b) is Size else min(a, b)


def most(a: int, b: int) -> int:
    return _applied("most", a, b) if type(a) is Size or type(b) is Size else max(a, b)


def ceil_div(a: int, b: int) -> int:
    return (a + (b - 1)) // b


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def in_order(expressions: Iterable[SizeExpression]) -> list[SizeExpression]:
    """Every distinct part of these expressions, each after its operands."""
    found: dict[SizeExpression, None] = {}

    def visit(expression: SizeExpression) -> None:
        if expression not in found:
            if isinstance(expression, Term):
                visit(expression.left)
                visit(expression.right)
            found[expression] = None

    for each in expressions:
        visit(each)
    return list(found)


def evaluate(expression: SizeExpression, sizes: Mapping[str, int]) -> int:
    if isinstance(expression, Term):
        operands = (evaluate(each, sizes) for each in (expression.left, expression.right))
        return OPERATIONS[expression.operation].apply(*operands)
    return sizes[expression] if isinstance(expression, str) else expression
