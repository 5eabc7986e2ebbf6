"""The normal form of an open size: a polynomial with integer coefficients.

Its variables are atoms: the open sizes themselves, and the results of operations that no polynomial can state, such as
a division that rounds down. Two sizes that were computed in different ways mostly have the same polynomial.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import reduce

from convsmith.spec.terms import Range, SizeExpression, Term

Interval = tuple[int, int]
UNBOUNDED = (-(2**200), 2**200)


class Atom(str):
    """The string identifies it, so that monomials hash and sort quickly."""

    expression: SizeExpression
    typical: int
    interval: Interval
    ranges: frozenset[Range]  # of the open sizes that it depends on
    quotient_of: "tuple[Polynomial, int] | None" = None  # if it is a polynomial over a constant, rounded down
    is_linear = False  # in its one open size


Monomial = tuple[Atom, ...]  # sorted
Polynomial = Mapping[Monomial, int]  # no coefficient is zero


def summed(terms: Iterable[tuple[Monomial, int]]) -> Polynomial:
    total: dict[Monomial, int] = {}
    for monomial, coefficient in terms:
        total[monomial] = total.get(monomial, 0) + coefficient
    return {monomial: coefficient for monomial, coefficient in total.items() if coefficient}


def added(a: Polynomial, b: Polynomial, sign: int = 1) -> Polynomial:
    return summed([*a.items(), *((monomial, sign * coefficient) for monomial, coefficient in b.items())])


def multiplied(a: Polynomial, b: Polynomial) -> Polynomial:
    return summed((tuple(sorted(m + n)), c * d) for m, c in a.items() for n, d in b.items())


def _leading(polynomial: Polynomial) -> Monomial:
    """The first in the graded lexicographic order."""
    return min(polynomial, key=lambda monomial: (-len(monomial), monomial))


def exact_quotient(dividend: Polynomial, divisor: Polynomial) -> Polynomial | None:
    """By long division. None if that leaves a remainder."""
    quotient, lead = dict[Monomial, int](), _leading(divisor)
    while dividend:
        first = _leading(dividend)
        rest = tuple((Counter(first) - Counter(lead)).elements())
        if len(rest) + len(lead) != len(first) or dividend[first] % divisor[lead]:
            return None
        quotient[rest] = dividend[first] // divisor[lead]
        dividend = added(dividend, multiplied({rest: quotient[rest]}, divisor), -1)
    return quotient


def interval_of(polynomial: Polynomial) -> Interval:
    """Bounds that may be loose. Each atom is counted from its least value, which makes h * w - w at least 0."""

    def from_least(monomial: Monomial, coefficient: int) -> Polynomial:
        start: Polynomial = {(): coefficient}
        return reduce(multiplied, ({(atom,): 1, (): atom.interval[0]} for atom in monomial), start)

    shifted = dict(summed(term for each in polynomial.items() for term in from_least(*each).items()))
    constant = shifted.pop((), 0)
    ends = [c * math.prod(atom.interval[1] - atom.interval[0] for atom in monomial) for monomial, c in shifted.items()]
    return constant + sum(end for end in ends if end < 0), constant + sum(end for end in ends if end > 0)


def expression_of(polynomial: Polynomial) -> SizeExpression:
    """What is added comes before what is subtracted, and a constant comes last."""
    total: SizeExpression = 0
    for monomial, coefficient in sorted(polynomial.items(), key=lambda t: (t[1] < 0, -len(t[0]), t[0])):
        factors = [atom.expression for atom in monomial] + [abs(coefficient)] * (abs(coefficient) != 1 or not monomial)
        product = reduce(lambda a, b: Term("multiply", a, b), factors)
        operation = "add" if coefficient > 0 else "subtract"
        total = product if (operation, total) == ("add", 0) else Term(operation, total, product)
    return total
