"""Every config of the pointwise, reduce and resample families, on problems with one result and with several."""

import random

import numpy as np
import pytest
import torch
from torch.nn import functional

import convsmith as cs
from convsmith.tuning.select import Ranking
from tests.networks import Function
from tests.places import CPU, EMULATORS, GPUS, on

FUNCTIONS = {
    "sum": lambda x, axes: x.sum(axes),
    "mean and maximum": lambda x, axes: (x.mean(axes), x.amax(axes) * 2),
    "variance": lambda x, axes: x.var(axes, correction=0) + 1,
    "norm": lambda x, axes: (x - x.mean(axes, True)) * (x.var(axes, keepdim=True, correction=0) + 1e-3).rsqrt(),
    "group norm": lambda x, _: functional.group_norm(x, max(x.shape[1] // 2, 1)),
    "softmax": lambda x, axes: x.softmax(axes[-1]),
    "two activations": lambda x, _: (x.sigmoid(), x.tanh() + 3),
    "pool": lambda x, _: functional.avg_pool2d(x, 3, 2, 1),
}
SHAPES = ((1, 1, 3, 1009), (2, 8, 24, 40), (1, 6, 131, 7), (3, 520, 2, 4))


def as_list(results):
    return list(results) if isinstance(results, tuple) else [results]


@on([CPU, EMULATORS[-1], GPUS[-1]])
def test_any_config_is_right(place, seed, monkeypatch):
    chance = random.Random(seed)
    monkeypatch.setattr(Ranking, "untuned", lambda ranking: chance.choice(ranking.choices))
    for name in chance.sample(list(FUNCTIONS), 3):
        axes = chance.choice(((3,), (2, 3), (1, 2, 3), (1,), (0, 2)))
        x = torch.randn(chance.choice(SHAPES), generator=torch.Generator().manual_seed(seed))
        x = x.contiguous(memory_format=chance.choice((torch.contiguous_format, torch.channels_last)))
        module = Function(lambda x, name=name, axes=axes: FUNCTIONS[name](x, axes))
        given = x.cuda() if place.device == "cuda" else x
        with place.options():
            results = cs.compile(module, given)(given)
        for got, wanted in zip(as_list(results), as_list(module(x.double())), strict=True):
            np.testing.assert_allclose(got.cpu(), wanted, 2e-5, 1e-4, err_msg=f"{name} of {x.shape} along {axes}")


def steps_of(function, shape):
    with cs.options(arch="sm_90"):
        return cs.compile(Function(function), cs.symbol(shape, "float32")).explain().steps


@pytest.mark.parametrize("length", [1_000_000, 1_000_003])
def test_a_long_sum_fills_the_gpu_whatever_its_length(length):
    (step,) = steps_of(lambda x: x.sum(), (length,))
    assert step.launches[0].grid[0] >= 64
    assert len(step.launches) == (2 if length == 1_000_000 else 3)


@on([EMULATORS[-1], GPUS[-1]])
def test_a_long_sum_of_a_prime_length_is_exact(place):
    x = np.random.default_rng(0).integers(-3, 5, 100_003).astype(np.float32)
    with place.options():
        engine = cs.compile(lambda x: x.sum(), x)
    assert (engine(x), len(engine.explain().launches)) == (x.sum(), 3)


@on([EMULATORS[-1], GPUS[-1]])
def test_a_large_channels_last_group_norm_is_split_and_reads_whole_pixels(place):
    x = torch.randn(1, 16, 128, 128).contiguous(memory_format=torch.channels_last)
    module, given = Function(lambda x: functional.group_norm(x, 4)), x.cuda() if place.device == "cuda" else x
    with place.options():
        engine = cs.compile(module, given)
    np.testing.assert_allclose(engine(given).cpu(), module(x), atol=1e-5)
    assert len(engine.explain().launches) == 3
    assert "ACROSS = true" in engine.explain().launches[0].source


def test_many_short_rows_take_one_launch():
    (step,) = steps_of(lambda x: functional.layer_norm(x, [768]), (4096, 768))
    assert len(step.launches) == 1


@pytest.mark.parametrize("name", ["mean and maximum", "two activations"])
def test_two_results_of_one_tensor_take_one_launch(name):
    (step,) = steps_of(lambda x: FUNCTIONS[name](x, (1,)), (32, 64, 56, 56))
    assert (len(step.launches), step.result.count("float32")) == (1, 2)


def test_check_compares_each_result_of_a_step():
    x = torch.full((2, 8, 4), 30.0)
    engine = cs.compile(Function(lambda x: (x.tanh(), x.exp())), x, dtype="float16", io_dtype="float16")
    assert len(engine.explain().steps) == 1
    assert "overflows float16" in engine.check(x.half()).finding


@on([EMULATORS[0], *GPUS])
@pytest.mark.parametrize("silu", [torch.nn.functional.silu, lambda x: x.sigmoid() * x], ids=["named", "spelled out"])
def test_a_silu_of_16_bits_is_within_its_bound_at_every_float16(place, silu):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.float16)
    x = x[~x.isinf()]
    with place.options():
        engine = cs.compile(Function(silu), x)
    got, wanted = engine(x).double(), torch.nn.functional.silu(x.double())
    assert "= rough_silu(" in engine.explain().launches[0].source
    assert torch.equal(got.isnan(), x.isnan())
    assert not ((got - wanted).abs() > x.double().abs() / 4096 + wanted.abs() / 2048 + 2.0**-25).any()
