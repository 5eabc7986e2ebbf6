"""Open sizes: their arithmetic, and what they let code decide."""

import math
import operator
import random
import struct
from itertools import permutations, product

import numpy as np
import pytest

from convsmith.graph.attention import _refinement
from convsmith.kernels.codegen.source import assemble
from convsmith.program.parameters import ParameterBlock, integer
from convsmith.spec.sizes import Size, Undecided, bounds, ceil_div, expression_of, gcd, least, most, typical
from convsmith.spec.substitution import Restorer, Template, stored
from convsmith.spec.terms import Range, evaluate

ANY = (operator.add, operator.sub, operator.mul, least, most, lambda a, b: abs(a) - b, lambda a, b: -a * b)
BY_A_POSITIVE = (operator.floordiv, operator.mod, ceil_div, lambda a, b: sum(divmod(a, b)))
RANGES = (Range("a", 1, 9, 1, 7), Range("b", 20, 68, 8, 36))
A, B = map(Size.within, RANGES)


def computed(seed, *sizes):
    chance, values = random.Random(seed), [*sizes, *sizes, 0, 1, -3, 2, 16]
    for _ in range(20):
        a, b, function = chance.choice(values), chance.choice(values), chance.choice(ANY + 2 * BY_A_POSITIVE)
        values.append(function(a, most(b, 1) if function in BY_A_POSITIVE else b))
    return values


def everywhere(seed):
    """For each value, what plain integers give at each point of the ranges."""
    return list(zip(*(computed(seed, *point) for point in product(*(each.values for each in RANGES))), strict=True))


def test_an_expression_gives_what_the_same_arithmetic_does_at_any_sizes(seed):
    for sizes in (A, B), (Size.like("a", 7), Size.like("b", 36)):
        symbolic = (*computed(seed, *sizes), 1 << (sizes[0] * 3).bit_length())
        assert list(map(typical, symbolic)) == [*computed(seed, 7, 36), 32]
        for a, b in product(*(each.values for each in RANGES)):
            wanted, point = (*computed(seed, a, b), 1 << (a * 3).bit_length()), {"a": a, "b": b}
            assert tuple(evaluate(expression_of(each), point) for each in symbolic) == wanted
            assert Template(symbolic).at(point) == tuple(Restorer(point)(stored(symbolic))) == wanted


def test_what_is_decided_holds_throughout_the_ranges(seed):
    pairs = list(zip(computed(seed, A, B), everywhere(seed), strict=True))
    for size, values in pairs:
        assert bounds(size) == (min(values), max(values))
        assert not any(value % gcd(size, 64) for value in values)
    for (a, left), (b, right) in product(pairs, pairs):
        assert (a == b) is (left == right)
        answers = set(map(operator.lt, left, right))
        if len(answers) == 1:
            assert {a < b} == answers
        else:
            with pytest.raises(Undecided):
                bool(a < b)


def test_sizes_that_are_computed_in_different_ways_are_one_key():
    assert len({ceil_div(ceil_div(A, 2), 2), ((A + 2 - 3) // 2 + 1 - 1) // 2 + 1, (A + 3) // 4}) == 1
    assert {(A * B * 6 + B * 3) // (2 * A + 1), 3 * B} == {3 * B}
    assert type(B % 8) is int


@pytest.mark.parametrize("use", [range, int, float, np.zeros, math.sqrt, lambda n: [0] * n, lambda n: math.gcd(n, 8)])
def test_nothing_can_read_an_open_size_as_one_number(use):
    with pytest.raises((Undecided, TypeError)):
        use(A)


def test_a_float_of_sizes_has_the_bits_of_the_plain_one():
    ratio = 1 / (A * B)
    for a, b in product(*(each.values for each in RANGES)):
        bits = evaluate(expression_of(ratio.bits(4)), {"a": a, "b": b})
        assert struct.pack("I", bits) == struct.pack("f", 1 / (a * b))
    assert math.floor(B * 1.5 + 0.5) == B * 3 // 2
    with pytest.raises(Undecided):  # 0.7 * 10 is 7 in floats, and below 7 exactly
        math.floor(A * 0.7)


def test_an_open_size_cannot_become_a_kernels_constant():
    block = ParameterBlock.of({"count": integer(1)})
    with pytest.raises(Undecided, match=r"ROWS would be a \+ 1, which is open"):
        assemble(
            name="k",
            header="support/sample_outputs.cuh",
            types={},
            constants={"ROWS": A + 1},
            parameters=block,
            threads=32,
        )


def test_attentions_axes_are_split_whichever_way_round_their_open_sizes_come():
    batch = Size.within(Range("batch", 1, 4, 1, 2))
    for shapes in permutations([(batch, 2), (batch * 2,), (1, batch, 2)]):
        assert _refinement(shapes) == (batch, 2)
