"""Einsum, as matrix products of two operands at a time, from left to right."""

import math
import re
from collections import Counter
from typing import NamedTuple

from convsmith.errors import InvalidProblem
from convsmith.graph.operator_table import operator
from convsmith.graph.operators.gathering import indexed
from convsmith.graph.operators.products import matmul
from convsmith.graph.tensor import Tensor
from convsmith.spec.dtype import DType

_TERM = r"[A-Za-z]*(?:\.\.\.)?[A-Za-z]*"


class _Factor(NamedTuple):
    tensor: Tensor
    labels: list[str]  # a letter for each axis, or for one of an ellipsis its distance from that one's end

    def arranged(self, *groups: list[str]) -> Tensor:
        """With each group of labels as one axis."""
        sizes = dict(zip(self.labels, self.tensor.shape, strict=True))
        ordered = self.tensor.permute(*(self.labels.index(label) for group in groups for label in group))
        return ordered.reshape(*(math.prod(sizes[label] for label in group) for group in groups))

    def only(self, wanted: set[str]) -> "_Factor":
        """Takes the diagonal of a label that comes twice, and sums over those that are not wanted."""
        x, labels = self
        for label, count in Counter(labels).items():
            if count > 1:
                same, rest = ([a for a, own in enumerate(labels) if (own == label) is is_it] for is_it in (True, False))
                steps = x.builder.counting(x.shape[same[0]], DType.int64)
                x, labels = indexed(x.permute(*same, *rest), *[steps] * count), [label, *(labels[a] for a in rest)]
        kept = [axis for axis, label in enumerate(labels) if label in wanted]
        if len(kept) < x.rank:
            x = x.reduce("sum", set(range(x.rank)) - set(kept)).cast(x.dtype).reshape(*(x.shape[axis] for axis in kept))
        return _Factor(x, [labels[axis] for axis in kept])


def _labels(term: str, rank: int) -> list[str]:
    before, dots, after = term.partition("...")
    if (extra := rank - len(before) - len(after)) < 0 or (extra and not dots):
        raise InvalidProblem(f"the term {term!r} does not suit an operand with {rank} axes")
    return [*before, *map(str, range(extra, 0, -1)), *after]


def _product(a: _Factor, b: _Factor, wanted: set[str], sizes: dict[str, int]) -> _Factor:
    a, b = a.only(wanted | set(b.labels)), b.only(wanted | set(a.labels))
    shared = [label for label in a.labels if label in b.labels]
    a, b = (each._replace(tensor=each.tensor.expand(*(sizes[label] for label in each.labels))) for each in (a, b))
    batch, summed = ([label for label in shared if (label in wanted) is is_kept] for is_kept in (True, False))
    rows, columns = ([label for label in each.labels if label not in shared] for each in (a, b))
    left, right = a.arranged(batch, rows, summed), b.arranged(batch, summed, columns)
    if left.dtype.is_integer or not summed:
        terms = left.reshape(*left.shape, 1) * right.reshape(right.shape[0], 1, *right.shape[1:])
        y = terms.reduce("sum", [2]).cast(left.dtype)
    else:
        y = matmul(left, right)
    labels = [*batch, *rows, *columns]
    return _Factor(y.reshape(*(sizes[label] for label in labels)), labels)


@operator("Einsum")
def einsum(*operands: Tensor, equation: str) -> Tensor:
    given, arrow, result = (text := equation.replace(" ", "")).partition("->")
    if not re.fullmatch(rf"{_TERM}(,{_TERM})*(->{_TERM})?", text) or len(terms := given.split(",")) != len(operands):
        raise InvalidProblem(
            f"equation is {equation!r}; it must have a term of letters for each of {len(operands)} operands"
        )
    factors, sizes = (
        [_Factor(x, _labels(term, x.rank)) for x, term in zip(operands, terms, strict=True)],
        dict[str, int](),
    )
    for x, labels in factors:
        for label, size in zip(labels, x.shape, strict=True):
            if size != 1 and sizes.get(label, 1) not in (1, size):
                raise InvalidProblem(
                    f"in {equation!r}, {label if label.isalpha() else '...'} is both {sizes[label]} and {size}"
                )
            sizes[label] = sizes.get(label, 1) if size == 1 else size
    if not arrow:
        result = "..." + "".join(sorted(label for label in sizes if label.isalpha() and given.count(label) == 1))
    dotted = sum(map(str.isdigit, sizes)) if "..." in result else 0
    final = _labels(result, len(result.replace("...", "")) + dotted)
    if len(set(final)) < len(final) or not sizes.keys() >= set(final):
        raise InvalidProblem(f"in {equation!r}, the result repeats a letter, or has one that no operand has")
    total = factors[0]
    for number, factor in enumerate(factors[1:], 2):
        total = _product(
            total, factor, {*final, *(label for later in factors[number:] for label in later.labels)}, sizes
        )
    return total.only(set(final)).arranged(*([label] for label in final))
