"""Gives the open sizes in a record their values, and writes such records as plain JSON values."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from functools import cache, partial
from operator import itemgetter
from typing import Any, Generic, TypeVar

from convsmith.spec.sizes import Ratio, Size, applied, expression_of, is_open
from convsmith.spec.terms import OPERATIONS, Range, SizeExpression, Term, evaluate

T = TypeVar("T")
_Getter = Callable[[list[Any]], Sequence[Any]]  # a part's members, from among all the slots
_Maker = Callable[[Sequence[Any]], Any]  # a part, from its members
_PLAIN = (int, str, float, bool, bytes, type(None))


@cache
def _field_names(kind: Any) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(kind)) if dataclasses.is_dataclass(kind) else ()


def _dataclass_maker(part: Any, names: Sequence[str]) -> _Maker:
    """A frozen dataclass's own constructor takes several times as long."""
    kind: Any = type(part)
    fields = {name: getattr(part, name) for name in _field_names(kind)}
    finish = getattr(kind, "__post_init__", None)

    def make(members: Sequence[Any]) -> Any:
        made = object.__new__(kind)
        (own := vars(made)).update(fields)
        own.update(zip(names, members, strict=True))
        if finish:
            finish(made)
        return made

    return make


class Template(Generic[T]):
    """A record of tuples and frozen dataclasses, prepared so that a copy for given sizes is quick to make.

    Each expression and each part of the record has a slot in one list, and a copy fills the slots in order. Equal
    expressions and parts share a slot, and the parts that hold no open size are shared with the original.
    """

    def __init__(self, record: T) -> None:
        self.record, self.ranges = record, set[Range]()
        self._slots: dict[object, int] = {}
        self._start: list[Any] = []  # the constants, and None in each other slot
        self._names: list[tuple[int, str]] = []
        self._steps: list[tuple[int, Callable[[int, int], int], int, int]] = []
        self._parts: list[tuple[int, _Getter, _Maker | None]] = []  # a plain tuple needs no maker
        self._whole = self._slot_of(record)

    def at(self, sizes: Mapping[str, int]) -> T:
        if self._whole is None:
            return self.record
        values = self._start.copy()
        for slot, name in self._names:
            values[slot] = sizes[name]
        for slot, apply, left, right in self._steps:
            values[slot] = apply(values[left], values[right])
        for slot, members, make in self._parts:
            values[slot] = make(members(values)) if make else members(values)
        made: T = values[self._whole]
        return made

    def _new_slot(self, key: object, constant: Any = None) -> int:
        self._slots[key] = len(self._start)
        self._start.append(constant)
        return self._slots[key]

    def _expression(self, expression: SizeExpression) -> int:
        if (slot := self._slots.get(expression)) is None:
            operands = [self._expression(each) for each in expression[1:]] if isinstance(expression, Term) else []
            slot = self._new_slot(expression, expression if isinstance(expression, int) else None)
            if isinstance(expression, Term):
                self._steps.append((slot, OPERATIONS[expression.operation].apply, operands[0], operands[1]))
            elif isinstance(expression, str):
                self._names.append((slot, expression))
        return slot

    def _size(self, value: int) -> int:
        self.ranges.update(value.ranges if isinstance(value, Size) else ())
        return self._expression(expression_of(value))

    def _constant(self, value: Any) -> int:
        if type(value) is int:
            return self._expression(value)
        slot = self._slots.get(key := ("constant", id(value)))
        return self._new_slot(key, value) if slot is None else slot

    def _part(self, key: object, members: Sequence[int], make: _Maker | None) -> int:
        if (slot := self._slots.get(key)) is None:
            if len(members) > 1:
                getter: _Getter = itemgetter(*members)
            else:  # for one index, itemgetter gives no sequence
                getter, make = itemgetter(slice(members[0], members[0] + 1)), make or tuple
            self._parts.append((slot := self._new_slot(key), getter, make))
        return slot

    def _slot_of(self, part: Any) -> int | None:
        """None if the part holds no open size."""
        kind: Any = type(part)
        if kind in _PLAIN:
            return None
        if kind is Size:
            return self._size(part)
        if kind is Ratio:
            factor, sizes = float(part.parts[0]), [*map(self._size, part.parts[1:])]
            return self._part((Ratio, factor, *sizes), sizes, lambda each: factor * (each[0] / each[1]))
        if isinstance(part, tuple):
            found = [*map(self._slot_of, part)]
            if found.count(None) == len(found):
                return None
            slots = [self._constant(each) if slot is None else slot for each, slot in zip(part, found, strict=True)]
            return self._part((kind, *slots), slots, None if kind is tuple else partial(tuple.__new__, kind))
        opened = {name: slot for name in _field_names(kind) if (slot := self._slot_of(getattr(part, name))) is not None}
        if not opened:
            return None
        slots = [opened[name] if name in opened else self._constant(getattr(part, name)) for name in _field_names(kind)]
        return self._part((kind, *slots), [*opened.values()], _dataclass_maker(part, [*opened]))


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
