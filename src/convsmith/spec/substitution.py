"""Gives the open sizes in a record their values, and writes such records as plain JSON values."""

import dataclasses
from collections.abc import Callable, Mapping
from fractions import Fraction
from functools import cache
from typing import Any, Generic, TypeVar

from convsmith.spec.sizes import Ratio, Size, applied, expression_of, is_open
from convsmith.spec.terms import OPERATIONS, Range, SizeExpression, Term, evaluate

T = TypeVar("T")
_Maker = Callable[[list[int]], Any]  # from the value of every expression
_PLAIN = (int, str, float, bool, bytes, type(None))


@cache
def _field_names(kind: Any) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(kind)) if dataclasses.is_dataclass(kind) else ()


class Template(Generic[T]):
    """A record of tuples and frozen dataclasses, prepared so that a copy for given sizes is quick to make.

    Each expression is evaluated once, and the parts that hold no open size are shared with the original.
    """

    def __init__(self, record: T) -> None:
        self.record, self.ranges = record, set[Range]()
        self._indices: dict[SizeExpression, int] = {}
        self._start: list[int] = []  # the constants, and a zero in the place of each other expression
        self._names: list[tuple[int, str]] = []
        self._steps: list[tuple[int, Callable[[int, int], int], int, int]] = []
        self._make = self._maker(record)

    def at(self, sizes: Mapping[str, int]) -> T:
        if self._make is None:
            return self.record
        values = self._start.copy()
        for index, name in self._names:
            values[index] = sizes[name]
        for index, apply, left, right in self._steps:
            values[index] = apply(values[left], values[right])
        made: T = self._make(values)
        return made

    def _index(self, expression: SizeExpression) -> int:
        if (index := self._indices.get(expression)) is None:
            operands = [self._index(each) for each in expression[1:]] if isinstance(expression, Term) else []
            index = self._indices[expression] = len(self._start)
            self._start.append(expression if isinstance(expression, int) else 0)
            if isinstance(expression, Term):
                self._steps.append((index, OPERATIONS[expression.operation].apply, operands[0], operands[1]))
            elif isinstance(expression, str):
                self._names.append((index, expression))
        return index

    def _index_of(self, value: int) -> int:
        self.ranges.update(value.ranges if isinstance(value, Size) else ())
        return self._index(expression_of(value))

    def _maker(self, part: Any) -> _Maker | None:
        kind: Any = type(part)
        if kind in _PLAIN:
            return None
        if kind is Size:
            index = self._index_of(part)
            return lambda values: values[index]
        if kind is Ratio:
            factor, (above, below) = float(part.parts[0]), map(self._index_of, part.parts[1:])
            return lambda values: factor * (values[above] / values[below])
        fields: dict[Any, Any] = {name: getattr(part, name) for name in _field_names(kind)}
        members = enumerate(part) if isinstance(part, tuple) else fields.items()
        makers = [(key, maker) for key, member in members if (maker := self._maker(member))]
        if not makers:
            return None
        finish = getattr(kind, "__post_init__", None)

        def make_tuple(values: list[int]) -> Any:
            items = list(part)
            for position, maker in makers:
                items[position] = maker(values)
            return tuple.__new__(kind, items)

        def make_dataclass(values: list[int]) -> Any:
            """A frozen dataclass's own constructor takes several times as long."""
            made = object.__new__(kind)
            (own := vars(made)).update(fields)
            for name, maker in makers:
                own[name] = maker(values)
            if finish:
                finish(made)
            return made

        return make_dataclass if fields else make_tuple


def at_typical_sizes(record: T) -> T:
    """The record itself, if it holds no open size."""
    template = Template(record)
    return template.at({each.name: each.typical for each in template.ranges})


def _as_lists(expression: SizeExpression) -> Any:
    return list(map(_as_lists, expression)) if isinstance(expression, Term) else expression


def stored(value: Any) -> Any:
    """With each open number in these lists and dicts as a dict that holds its expression."""
    if isinstance(value, Ratio):
        factor, *sizes = value.parts
        return {"open_ratio": [str(factor), *(_as_lists(expression_of(size)) for size in sizes)]}
    if is_open(value):
        return {"open_size": _as_lists(value.expression)}
    if isinstance(value, dict):
        return {key: stored(each) for key, each in value.items()}
    return list(map(stored, value)) if isinstance(value, list | tuple) else value


class Restorer:
    """The inverse of `stored`, with these values for the sizes. They may be open themselves."""

    def __init__(self, sizes: Mapping[str, int]) -> None:
        self._sizes, self._applied = sizes, cache(applied)

    def __call__(self, value: Any) -> Any:
        if isinstance(value, list):
            return list(map(self, value))
        if not isinstance(value, dict):
            return value
        if "open_size" in value:
            return evaluate(value["open_size"], self._sizes, self._applied)
        if "open_ratio" in value:
            factor, *sizes = value["open_ratio"]
            return Ratio.reduced(Fraction(factor), *(evaluate(each, self._sizes, self._applied) for each in sizes))
        return {key: self(each) for key, each in value.items()}
