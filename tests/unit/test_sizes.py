"""Sizes that carry their expressions."""

import operator
import random

import pytest

from convsmith.kernels.codegen.source import assemble
from convsmith.program.parameters import ParameterBlock, integer
from convsmith.program.sizes import Size, ceil_div, evaluate, expression_of, least, most

ANY = (operator.add, operator.sub, operator.mul, least, most, lambda a, b: abs(a) - b, lambda a, b: -a * b)
BY_A_POSITIVE = (operator.floordiv, operator.mod, ceil_div, lambda a, b: sum(divmod(a, b)))


def computed(seed, *sizes):
    chance, values = random.Random(seed), [*sizes, 0, 1, -3, 16]
    for _ in range(12):
        a, b, function = chance.choice(values), chance.choice(values), chance.choice(ANY + BY_A_POSITIVE)
        values.append(function(a, most(b, 1) if function in BY_A_POSITIVE else b))
    return [*values, 1 << (abs(values[-1]) % 40).bit_length()]


def test_an_expression_gives_what_the_same_arithmetic_does_at_other_sizes(seed):
    symbolic, chance = computed(seed, Size(7, "a"), Size(120, "b")), random.Random(seed)
    assert symbolic == computed(seed, 7, 120)
    for _ in range(5):
        sizes = {"a": chance.randint(-50, 50), "b": chance.randint(0, 1000)}
        assert [evaluate(expression_of(each), sizes) for each in symbolic] == computed(seed, *sizes.values())


def test_a_float_is_a_plain_number():
    assert type(Size(4, "a") * 0.5) is type(0.5 + Size(4, "a")) is float


def test_an_open_size_cannot_become_a_kernels_constant():
    block = ParameterBlock.of({"count": integer(1)})
    with pytest.raises(AssertionError, match="ROWS would compile an open size"):
        assemble(
            name="k",
            header="support/sample_outputs.cuh",
            types={},
            constants={"ROWS": Size(4, "a") + 1},
            parameters=block,
            threads=32,
        )
