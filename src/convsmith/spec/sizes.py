"""Integers that depend on sizes which are only known when a program runs.

Passes and kernel families compute with ordinary arithmetic. If a shape holds a `Size`, each result of that arithmetic
is a `Size` too, with the expression that gives it. So the same code makes a program for one shape or for a range.

What the code decides must then hold for the whole range, and a `Size` sees to that:

- `<` and its kin answer if the answer is the same throughout, and else raise `Undecided`. So does any use that needs
  one number, such as `range(size)`, an array's shape, or a constant of a kernel.
- `==` is true only if it is true throughout. So `if size == 1` and `if not size % 8` take a special case only where it
  always applies, and the general case must also be right for the special sizes.
- `least`, `most` and `gcd` replace `min`, `max` and `math.gcd`. `largest` is for a limit or an allocation, and
  `typical` for a choice that affects only speed.
"""

import hashlib
import math
import operator
from collections.abc import Callable
from fractions import Fraction
from functools import cached_property, lru_cache
from typing import Any, NoReturn, TypeVar

import numpy as np

from convsmith.errors import Unsupported
from convsmith.spec import polynomials
from convsmith.spec.polynomials import UNBOUNDED, Atom, Interval, Polynomial
from convsmith.spec.terms import OPERATIONS, Range, SizeExpression, Term, double_bits, evaluate, text_of

Number = TypeVar("Number", int, float)
_MAX_POINTS = 1 << 21  # at which a size is evaluated to find its exact bounds
_ON_ARRAYS = {name: OPERATIONS[name].apply for name in ("add", "subtract", "multiply", "divide")}
_ON_ARRAYS |= {"least": np.minimum, "most": np.maximum}
# Our numbers pass where annotations say int or float. At run time they are neither, so C code cannot misread them.
_Number: Any = object


class Undecided(Unsupported):
    """What to do depends on an open size. If there is a `condition`, it is enough to know whether that is negative."""

    def __init__(self, message: str, condition: "Size | None" = None) -> None:
        super().__init__(message)
        self.condition = condition


def _needs_a_number(value: Any) -> NoReturn:
    raise Undecided(f"it needs one number for {value}, which is open")


def _polynomial(value: Any) -> Polynomial:
    return value.polynomial if type(value) is Size else {(): int(value)} if value else {}


def _size(polynomial: Polynomial) -> int:
    return Size(polynomial) if any(polynomial) else polynomial.get((), 0)


def _operators(combine: Callable[[Any, Any], Any], on_reals: Callable[[Any, Any], Any] | None = None) -> Any:
    def method(a: Any, b: Any) -> Any:
        if all(isinstance(each, Size | int | np.integer) for each in (a, b)):
            return combine(a, b)
        if on_reals and all(isinstance(each, Size | float | np.floating) for each in (a, b)):
            return on_reals(Ratio.of(a), Ratio.of(b))
        return NotImplemented

    return method, lambda self, other: method(other, self)


def _quotient(a: int, b: int) -> int:
    if not isinstance(b, Size):
        return _by_constant(_polynomial(a), int(b)) if b > 0 else _by_constant(_polynomial(-a), -int(b))
    exact = polynomials.exact_quotient(_polynomial(a), b.polynomial)
    return _atom("divide", a, b) if exact is None else _size(exact)


def _by_constant(dividend: Polynomial, divisor: int) -> int:
    """Whole multiples come out of the division, and a division of a division is one."""
    whole = _size(polynomials.summed((monomial, c // divisor) for monomial, c in dividend.items()))
    rest = dict(polynomials.summed((monomial, c % divisor) for monomial, c in dividend.items()))
    constant = rest.pop((), 0)
    if not rest:
        return whole
    common = math.gcd(divisor, *rest.values())
    rest, constant, divisor = {m: c // common for m, c in rest.items()}, constant // common, divisor // common
    (first, *others), coefficient = next(iter(rest.items()))
    if len(rest) == coefficient == 1 and not others and first.quotient_of:
        inner, inner_divisor = first.quotient_of
        return whole + (_size(inner) + constant * inner_divisor) // (inner_divisor * divisor)
    return whole + _atom("divide", _size(rest) + constant, divisor)


def _interval(value: int) -> Interval:
    return value.interval if isinstance(value, Size) else (value, value)


def _atom(operation: str, a: int, b: int) -> int:
    """An operation that no polynomial can state."""
    apply, left, right = OPERATIONS[operation].apply, _interval(a), _interval(b)
    if operation == "divide" and right[0] <= 0 and isinstance(b, Size) and not b.follows_example:
        right = bounds(b)
    is_monotonic = {
        "divide": right[0] > 0,
        "least": True,
        "most": True,
        "shift_left": 0 <= right[0] <= right[1] <= 64,
        "bit_length": left[0] >= 0,
    }.get(operation)
    corners = [apply(x, y) for x in left for y in right] if is_monotonic else UNBOUNDED
    if min(corners) == max(corners):
        return corners[0]
    keys = [sorted(_polynomial(each).items()) for each in (a, b)]
    atom = Atom(hashlib.blake2b(repr((operation, keys)).encode(), digest_size=12).hexdigest())
    atom.expression = Term(operation, expression_of(a), expression_of(b))
    atom.typical, atom.interval = apply(typical(a), typical(b)), (min(corners), max(corners))
    atom.ranges = frozenset().union(*(each.ranges for each in (a, b) if isinstance(each, Size)))
    if operation == "divide" and not isinstance(b, Size):
        atom.quotient_of = (_polynomial(a), b)
    return Size({(atom,): 1})


class Size(_Number):  # type: ignore[misc]
    """`Size.within(range)` makes an open size, and arithmetic makes the others."""

    __array_ufunc__ = None

    def __init__(self, polynomial: Polynomial) -> None:
        self.polynomial = polynomial

    @staticmethod
    def within(values: Range) -> int:
        """Its atom counts steps, so that the polynomial shows what the size is a multiple of."""
        if values.least == values.most:
            return values.least
        atom, step, residue = Atom(repr(tuple(values))), values.step, values.least % values.step
        atom.expression = values.name if step == 1 else Term("divide", values.name, step)
        atom.typical, atom.interval = values.typical // step, (values.least // step, values.most // step)
        atom.ranges, atom.is_linear = frozenset([values]), True
        return _size(polynomials.added({(atom,): step}, _polynomial(residue)))

    @staticmethod
    def like(name: str, example: int) -> int:
        """A size of any value, for which every decision is the example's. Whoever runs the program must check those."""
        return Size.within(Range(name, *UNBOUNDED, 1, example))

    @cached_property
    def typical(self) -> int:
        return sum(c * math.prod(atom.typical for atom in monomial) for monomial, c in self.polynomial.items())

    @cached_property
    def ranges(self) -> frozenset[Range]:
        return frozenset().union(*(atom.ranges for monomial in self.polynomial for atom in monomial))

    @cached_property
    def follows_example(self) -> bool:
        return any(each.most == UNBOUNDED[1] for each in self.ranges)

    @cached_property
    def expression(self) -> SizeExpression:
        plain = (each.name for each in self.ranges if _polynomial(Size.within(each)) == self.polynomial)
        return next(plain, None) or polynomials.expression_of(self.polynomial)

    @cached_property
    def interval(self) -> Interval:
        return polynomials.interval_of(self.polynomial)

    @cached_property
    def _terms(self) -> frozenset[Any]:
        return frozenset(self.polynomial.items())

    def __hash__(self) -> int:
        return hash(self._terms)

    def __repr__(self) -> str:
        return text_of(self.expression)

    __add__, __radd__ = _operators(lambda a, b: _size(polynomials.added(_polynomial(a), _polynomial(b))), operator.add)
    __sub__, __rsub__ = _operators(
        lambda a, b: _size(polynomials.added(_polynomial(a), _polynomial(b), -1)), operator.sub
    )
    __mul__, __rmul__ = _operators(
        lambda a, b: _size(polynomials.multiplied(_polynomial(a), _polynomial(b))), operator.mul
    )
    __truediv__, __rtruediv__ = _operators(lambda a, b: Ratio.of(a) / b, operator.truediv)
    __floordiv__, __rfloordiv__ = _operators(_quotient)
    __mod__, __rmod__ = _operators(lambda a, b: a - a // b * b)
    __divmod__, __rdivmod__ = _operators(lambda a, b: (a // b, a % b))
    __lshift__, __rlshift__ = _operators(lambda a, b: _atom("shift_left", a, b) if type(b) is Size else a * (1 << b))

    def __pow__(self, exponent: Any) -> Any:
        return math.prod([self] * exponent) if exponent in range(8) else float(self) ** exponent

    def __neg__(self) -> int:
        return _size(polynomials.added({}, self.polynomial, -1))

    def __abs__(self) -> int:
        return most(self, -self)

    def __floor__(self) -> int:
        return self

    __ceil__ = __trunc__ = __pos__ = __round__ = __floor__

    def bit_length(self) -> int:
        return _atom("bit_length", self, 0)

    def __index__(self) -> int:
        low, high = bounds(self)
        return low if low == high else _needs_a_number(self)

    def __float__(self) -> float:
        return float(self.__index__())

    def __bool__(self) -> bool:
        return self != 0

    def __eq__(self, other: Any) -> bool:
        if not isinstance(other, Size | int | float | np.number) or self.typical != getattr(other, "typical", other):
            return False
        if type(other) is Size:
            return self.polynomial == other.polynomial or bounds(self - other) == (0, 0)
        return bounds(self) == (other, other)

    def __ne__(self, other: Any) -> bool:
        return not self == other

    def __ge__(self, other: Any) -> bool:
        return other < 0 if _is_infinite(other) else _is_not_negative(self - math.ceil(other))

    def __gt__(self, other: Any) -> bool:
        return other < 0 if _is_infinite(other) else _is_not_negative(self - math.floor(other) - 1)

    def __lt__(self, other: Any) -> bool:
        return not self >= other

    def __le__(self, other: Any) -> bool:
        return not self > other


def _is_infinite(value: Any) -> bool:
    return isinstance(value, float) and math.isinf(value)


def _is_not_negative(value: int) -> bool:
    low, high = _interval(value)
    if low < 0 <= high:
        low, high = bounds(value)
    if low < 0 <= high:
        assert isinstance(value, Size)
        raise Undecided(f"what it does depends on whether {value} is negative", value)
    return low >= 0


@lru_cache(4096)
def _exact_bounds(terms: frozenset[Any]) -> Interval:
    """By trying every value. Where a size enters only as a factor, the ends of its range are enough."""
    size = Size(dict(terms))
    atoms = [(atom, monomial.count(atom)) for monomial in size.polynomial for atom in monomial]
    inside = {each for atom, power in atoms if power > 1 or not atom.is_linear for each in atom.ranges}
    tried = {each.name: each.values if each in inside else (each.least, each.most) for each in size.ranges}
    if math.prod(map(len, tried.values())) > _MAX_POINTS or max(map(abs, size.interval)) >= 2**60:
        return size.interval
    axes = dict(zip(tried, np.ix_(*(np.array(each) for each in tried.values())), strict=True))
    try:
        values = evaluate(size.expression, axes, lambda operation, a, b: _ON_ARRAYS[operation](a, b))
    except KeyError:
        return size.interval
    return int(values.min()), int(values.max())


def bounds(value: int) -> Interval:
    """The least and the most that it can be; or, where open sizes have millions of values, a wider interval."""
    if not isinstance(value, Size):
        return value, value
    return (value.typical, value.typical) if value.follows_example else _exact_bounds(value._terms)


def smallest(value: int) -> int:
    return bounds(value)[0]


def largest(value: int) -> int:
    return bounds(value)[1]


def typical(value: Number) -> Number:
    return value.typical if type(value) in (Size, Ratio) else value  # type: ignore[attr-defined]


def is_open(value: Any) -> bool:
    return type(value) in (Size, Ratio)


def as_size(value: Any) -> int:
    """Like `int`, but an open size stays open."""
    return value if isinstance(value, Size) else int(value)


def same_number(a: Any, b: Any) -> bool:
    """Like `==`, for where the general case would be wrong for equal sizes. It raises if they only may be."""
    return bool(a <= b <= a)


def expression_of(value: int) -> SizeExpression:
    return value.expression if isinstance(value, Size) else int(value)


def _ordered(a: int, b: int) -> tuple[int, int] | None:
    difference = b - a
    low, high = _interval(difference)
    if low < 0 < high and isinstance(difference, Size) and not difference.follows_example:
        low, high = bounds(difference)
    return (a, b) if low >= 0 else (b, a) if high <= 0 else None


def least(a: int, b: int) -> int:
    if type(a) is not Size and type(b) is not Size:
        return min(a, b)
    return pair[0] if (pair := _ordered(a, b)) else _atom("least", a, b)


def most(a: int, b: int) -> int:
    if type(a) is not Size and type(b) is not Size:
        return max(a, b)
    return pair[1] if (pair := _ordered(a, b)) else _atom("most", a, b)


def gcd(*values: int) -> int:
    """Of an open size, it counts only the factors that it always has."""
    if Size not in map(type, values):
        return math.gcd(*values)
    factors = ([v] if not isinstance(v, Size) or v.follows_example else v.polynomial.values() for v in values)
    return math.gcd(*(factor for each in factors for factor in each))


def ceil_div(a: int, b: int) -> int:
    return (a + (b - 1)) // b


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def applied(operation: str, a: int, b: int) -> int:
    """Any operation of the language, on numbers that may be open."""
    if type(a) is not Size and type(b) is not Size:
        return OPERATIONS[operation].apply(a, b)
    if operation in ("least", "most"):
        return (least if operation == "least" else most)(a, b)
    return _atom(operation, a, b) if not OPERATIONS[operation].cpp else OPERATIONS[operation].apply(a, b)


class Ratio(_Number):  # type: ignore[misc]
    """A float that depends on open sizes: a constant times the quotient of two integers."""

    __array_ufunc__ = None

    def __init__(self, factor: Fraction, numerator: int = 1, denominator: int = 1) -> None:
        self.parts = (factor, numerator, denominator)

    @staticmethod
    def of(value: Any) -> "Ratio":
        if isinstance(value, Ratio | Size):
            return value if isinstance(value, Ratio) else Ratio(Fraction(1), value)
        return Ratio(Fraction(float(value))) if math.isfinite(value) else _needs_a_number("what it is combined with")

    @staticmethod
    def reduced(factor: Fraction, numerator: int, denominator: int) -> float:
        """A plain float, if no open size is left."""
        above, below = gcd(numerator) or 1, gcd(denominator)
        factor, numerator, denominator = factor * Fraction(above, below), numerator // above, denominator // below
        if not numerator % denominator:
            numerator, denominator = numerator // denominator, 1
        ratio = Ratio(factor, numerator, denominator)
        return ratio if factor and (is_open(numerator) or is_open(denominator)) else ratio.typical

    @property
    def typical(self) -> float:
        factor, numerator, denominator = self.parts
        return float(factor) * (int(typical(numerator)) / int(typical(denominator)))

    def bits(self, size_bytes: int) -> int:
        """Those of the nearest float of four or eight bytes."""
        factor, numerator, denominator = self.parts
        double = applied("real_multiply", double_bits(float(factor)), applied("real_divide", numerator, denominator))
        return double if size_bytes == 8 else applied("to_float32", double, 0)

    def _over_integers(self) -> tuple[int, int]:
        """Refuses a factor such as 0.7, with which float arithmetic may round to another integer than exact does."""
        factor, numerator, denominator = self.parts
        if factor.denominator > 1 << 12:
            _needs_a_number(self)
        return numerator * factor.numerator, denominator * factor.denominator

    def __repr__(self) -> str:
        factor, numerator, denominator = self.parts
        return f"{float(factor)} * ({numerator})" + ("" if denominator == 1 else f" / ({denominator})")

    def __hash__(self) -> int:
        return hash(self.parts)

    def __eq__(self, other: object) -> bool:
        return self.parts == Ratio.of(other).parts if is_open(other) else False

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __mul__(self, other: Any) -> float:
        if not isinstance(other, Ratio | Size | int | float | np.number):
            return NotImplemented
        (a, b, c), (d, e, f) = self.parts, Ratio.of(other).parts
        return Ratio.reduced(a * d, b * e, c * f)

    def __truediv__(self, other: Any) -> float:
        factor, numerator, denominator = Ratio.of(other).parts
        return self * Ratio(1 / factor, denominator, numerator)

    def __rtruediv__(self, other: Any) -> float:
        return Ratio.of(other) / self

    def __add__(self, other: Any) -> float:
        (a, b), (c, d) = self._over_integers(), Ratio.of(other)._over_integers()
        return Ratio.reduced(Fraction(1), a * d + c * b, b * d)

    def __neg__(self) -> float:
        return self * -1

    def __sub__(self, other: Any) -> float:
        return self + -Ratio.of(other)

    def __rsub__(self, other: Any) -> float:
        return Ratio.of(other) - self

    __radd__, __rmul__ = __add__, __mul__

    def __floor__(self) -> int:
        numerator, denominator = self._over_integers()
        return numerator // denominator

    def __ceil__(self) -> int:
        return -math.floor(-self)

    def __round__(self) -> int:
        """For a count in a report, whose factor may be a third."""
        return math.floor(Ratio(self.parts[0].limit_denominator(1 << 11), *self.parts[1:]) + 0.5)

    def __ge__(self, other: Any) -> bool:
        if _is_infinite(other):
            return bool(other < 0)
        difference = self - other
        return bool(math.floor(difference) >= 0)

    def __le__(self, other: Any) -> bool:
        return bool(-self >= -other)

    def __lt__(self, other: Any) -> bool:
        return not self >= other

    def __gt__(self, other: Any) -> bool:
        return not self <= other

    def __float__(self) -> float:
        follows = any(isinstance(each, Size) and each.follows_example for each in self.parts)
        return self.typical if follows else _needs_a_number(self)

    def __pow__(self, exponent: Any) -> Any:
        return float(self) ** exponent


def extremes(value: float) -> list[float]:
    """Numbers between which it always lies."""
    if not isinstance(value, Ratio):
        return list(bounds(value)) if isinstance(value, Size) else [value]
    factor, numerator, denominator = value.parts
    return [float(factor) * a / (b or 1) for a in bounds(numerator) for b in bounds(denominator)]
