"""The language in which a program states what depends on open sizes.

Python evaluates its expressions, engine files store them, the C runtime interprets them, and `standalone` prints them.
"""

import math
import operator
import struct
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple


class Range(NamedTuple):
    """The values that an open size may take: `least`, `least + step`, ... `most`."""

    name: str
    least: int
    most: int
    step: int = 1
    typical: int = 0  # the one that kernels are chosen for

    def __str__(self) -> str:
        return f"{self.name} from {self.least} to {self.most}" + (f" in steps of {self.step}" if self.step > 1 else "")

    @property
    def values(self) -> range:
        return range(self.least, self.most + 1, self.step)

    @property
    def middle(self) -> int:
        """The value nearest to the geometric mean of its ends."""
        return self.values[round((math.sqrt(self.least * self.most) - self.least) / self.step)]


def double_bits(value: float) -> int:
    return int(struct.unpack("<q", struct.pack("<d", value))[0])


def _double(bits: int) -> float:
    return float(struct.unpack("<d", struct.pack("<q", bits))[0])


class Operation(NamedTuple):
    apply: Callable[[int, int], int]
    text: str  # for messages, in the operands {0} and {1}
    cpp: str = ""  # likewise, for those that a standalone kernel can need


# Engine files number the operations by their order here, so a new one goes last. Division rounds down.
OPERATIONS = {
    "add": Operation(operator.add, "{0} + {1}", "{0} + {1}"),
    "subtract": Operation(operator.sub, "{0} - {1}", "{0} - {1}"),
    "multiply": Operation(operator.mul, "{0} * {1}", "{0} * {1}"),
    "divide": Operation(operator.floordiv, "{0} // {1}", "floor_div({0}, {1})"),
    "least": Operation(min, "min({0}, {1})", "std::min<i64>({0}, {1})"),
    "most": Operation(max, "max({0}, {1})", "std::max<i64>({0}, {1})"),
    "shift_left": Operation(operator.lshift, "{0} << {1}", "i64({0}) << {1}"),
    "bit_length": Operation(lambda value, _: value.bit_length(), "bit_length({0})", "bit_length({0})"),
    # These give the bits of a float, such as the factor of a mean. The last two also take the bits of doubles.
    "real_divide": Operation(lambda a, b: double_bits(float(a) / float(b)), "{0} / {1}"),
    "real_multiply": Operation(lambda a, b: double_bits(_double(a) * _double(b)), "real_multiply({0}, {1})"),
    "to_float32": Operation(lambda a, _: int.from_bytes(struct.pack("<f", _double(a)), "little"), "float32({0})"),
}


class Term(NamedTuple):
    """An operation on two expressions. An expression is a Term, a constant, or the name of a size."""

    operation: str
    left: Any
    right: Any


SizeExpression = Term | int | str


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


def _on_integers(operation: str, a: int, b: int) -> int:
    return OPERATIONS[operation].apply(a, b)


def evaluate(expression: Any, sizes: Mapping[str, Any], apply: Callable[[str, Any, Any], Any] = _on_integers) -> Any:
    """A Term may also be a list, as JSON holds it."""
    if isinstance(expression, tuple | list):
        operation, left, right = expression
        return apply(operation, evaluate(left, sizes, apply), evaluate(right, sizes, apply))
    return sizes[expression] if isinstance(expression, str) else expression


def text_of(expression: SizeExpression, is_operand: bool = False) -> str:
    if not isinstance(expression, Term):
        return str(expression)
    pattern = OPERATIONS[expression.operation].text
    is_call, is_sum = pattern.endswith(")"), expression.operation in ("add", "subtract")
    text = pattern.format(text_of(expression.left, not is_call and not is_sum), text_of(expression.right, not is_call))
    return f"({text})" if is_operand and not is_call else text
