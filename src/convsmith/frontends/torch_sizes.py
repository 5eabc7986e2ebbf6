"""Between our open sizes and PyTorch's symbolic ones, which are SymPy expressions."""

import math
import operator
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial, reduce
from typing import Any

import torch

from convsmith.errors import Unsupported
from convsmith.graph.views import Shape
from convsmith.runtime.torch_private import guards_of, own_expression
from convsmith.spec.sizes import Size, Undecided, least, most, smallest
from convsmith.spec.terms import Range

SYMBOLIC = (torch.SymInt, torch.SymFloat)


def _over_all(pick: Callable[[int, int], int], *values: int) -> int:
    return reduce(pick, values)


_FUNCTIONS: dict[str, Callable[..., Any]] = {  # by the name of the expression's class
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: math.prod(factors),
    **dict.fromkeys(("Pow", "PowByNatural"), operator.pow),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), operator.truediv),
    **dict.fromkeys(("FloorToInt", "floor"), math.floor),
    **dict.fromkeys(("CeilToInt", "ceiling"), math.ceil),
    "TruncToInt": lambda value: math.floor(value) if value >= 0 else math.ceil(value),
    "ToFloat": lambda value: value * 1.0,
    "Min": partial(_over_all, least),
    "Max": partial(_over_all, most),
}
_RELATIONS = {
    "Equality": operator.eq,
    "LessThan": operator.le,
    "GreaterThan": operator.ge,
    "StrictLessThan": operator.lt,
    "StrictGreaterThan": operator.gt,
}


def example_of(size: int) -> int:
    """A value to trace with. PyTorch takes special paths for a size of one, and for a slice that reaches the end."""
    if not isinstance(size, Size):
        return size
    (own,) = size.ranges
    return own.typical if 1 < own.typical < own.most else own.values[len(own.values) // 2]


def symbols_of(examples: Sequence[Any], shapes: Sequence[Shape]) -> dict[Any, int]:
    """What each of PyTorch's symbols stands for. Raises unless the trace of these inputs holds for all their sizes."""
    pairs = [pair for each, shape in zip(examples, shapes, strict=True) for pair in zip(each.shape, shape, strict=True)]
    symbolic = [(theirs, ours) for theirs, ours in pairs if isinstance(theirs, torch.SymInt)]
    symbols = {own_expression(theirs): ours for theirs, ours in symbolic if own_expression(theirs).is_Symbol}
    for condition, place, is_pytorchs in guards_of(symbolic[0][0]) if symbolic else ():
        if not _holds(condition, symbols, is_pytorchs):
            text = re.sub(
                r"\bs\d+\b",
                lambda name: next((f"{v}" for s, v in symbols.items() if s.name == name[0]), name[0]),
                str(condition),
            )
            raise Undecided(f"what the code at {place} does depends on whether {text}")
    for theirs, ours in pairs:
        if converted(theirs, symbols) != ours:
            raise Undecided(f"the module's code takes {ours} to be {converted(theirs, symbols)}")
    return symbols


def _holds(condition: Any, symbols: Mapping[Any, int], is_pytorchs: bool) -> bool:
    """PyTorch's own guards only rule out a shortcut where two sizes are equal. Its general path is right there too."""
    kind = type(condition).__name__
    if kind in ("And", "Or"):
        return (all if kind == "And" else any)(_holds(each, symbols, is_pytorchs) for each in condition.args)
    try:
        a, b = (_converted(each, symbols) for each in condition.args)
        if is_pytorchs and (kind, b if "Greater" in kind else a) in (("GreaterThan", 2), ("LessThan", 2)):
            return True  # it asks only whether a size is one
        if kind == "Unequality":
            return is_pytorchs or smallest(abs(a - b)) > 0
        return bool(_RELATIONS[kind.removeprefix("Strict") if is_pytorchs else kind](a, b))
    except (Unsupported, KeyError, ValueError):
        return False


def _converted(expression: Any, symbols: Mapping[Any, int]) -> Any:
    if expression.is_number:
        return int(expression) if expression.is_Integer else float(expression)
    if expression in symbols:
        return symbols[expression]
    if expression.is_Symbol and expression.name[0] == "u":  # as PyTorch names an unbacked size
        raise Unsupported("its size depends on data")
    if (function := _FUNCTIONS.get(type(expression).__name__)) is None:
        raise Unsupported(f"it has a size, {expression}, that does not follow from the inputs' shapes")
    return function(*(_converted(each, symbols) for each in expression.args))


def converted(value: Any, symbols: Mapping[Any, int]) -> Any:
    """A number of PyTorch's, which may be symbolic."""
    return _converted(value.node.expr, symbols) if isinstance(value, SYMBOLIC) else value


def ranges_around(sizes: Mapping[str, int]) -> Iterator[tuple[Range, ...]]:
    """Ranges that hold these sizes, from the widest to the narrowest.

    A graph may not bear smaller sizes, or need them to be multiples of something.
    """
    spread = 4 if len(sizes) == 1 else 2

    def around(name: str, size: int, starts_there: bool, step: int) -> Range:
        low = spread ** ((size.bit_length() - 1) // (spread.bit_length() - 1))
        first, last = size if starts_there else max(low, 2), (low * spread - 1) // step * step
        whole = Range(name, first, last, step)
        return whole._replace(typical=whole.middle)

    for starts_there, multiple in ((False, 1), (True, 1), (True, 8), (True, 32)):
        yield tuple(around(name, size, starts_there, math.gcd(size, multiple)) for name, size in sizes.items())
