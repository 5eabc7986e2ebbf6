"""A max pool in the epilogue of a stem or of a wgmma kernel, against PyTorch in float64."""

import random
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import convsmith as cs
from convsmith.graph import fusion
from convsmith.tuning.select import Ranking
from tests.networks import Function
from tests.places import EMULATORS, GPUS, on

everywhere, once = on([*EMULATORS, *GPUS]), on([EMULATORS[1], GPUS[-1]])
pytestmark = pytest.mark.usefixtures("small_gpus", "always_fused")

# Only the first two never decrease. With the second, padding that counted as zero would win every window.
ACTIVATIONS = {"relu": torch.relu, "negative": lambda y: y - 20, "silu": functional.silu, "falling": lambda y: -2 - y}


@dataclass(frozen=True)
class Case:
    shape: tuple = (2, 3, 38, 64)
    filters: int = 32
    taps: int = 7
    stride: int = 2
    window: tuple = (3, 3)
    padding: tuple = (1, 1)
    ceil_mode: bool = False
    activation: str = "relu"
    layout: torch.memory_format = torch.channels_last
    pool_stride: int = 2

    def module(self):
        def forward(x, conv):
            y = ACTIVATIONS[self.activation](conv(x))
            return functional.max_pool2d(y, self.window, self.pool_stride, self.padding, ceil_mode=self.ceil_mode)

        torch.manual_seed(0)
        conv = nn.Conv2d(self.shape[1], self.filters, self.taps, self.stride, self.taps // 2)
        return Function(forward, conv).half().requires_grad_(False)

    def input(self, place, shape=None):
        x = torch.randn(shape or self.shape).half().contiguous(memory_format=self.layout)
        return x.cuda() if place.device == "cuda" else x


@pytest.fixture
def always_fused(monkeypatch):
    monkeypatch.setattr(fusion, "_LEAST_GAIN_US", -np.inf)


def is_pooled(engine):
    return any(
        launch.name.endswith("_pooled") or "HAS_POOL = true" in launch.source for launch in engine.explain().launches
    )


def compiled(place, case, x, **keywords):
    with place.options(tune="estimate"):
        return cs.compile(case.module(), x, **keywords)


def assert_right(case, x, engine):
    wanted = case.module().double()(x.double().cpu())
    torch.testing.assert_close(engine(x).double().cpu(), wanted, atol=1e-3, rtol=1e-3, equal_nan=True)


def check(place, case):
    engine = compiled(place, case, x := case.input(place))
    assert is_pooled(engine)
    assert_right(case, x, engine)


@everywhere
@pytest.mark.parametrize(
    "case",
    [
        Case(activation="negative"),
        Case(
            (1, 3, 22, 61), 24, 3, padding=(0, 0), ceil_mode=True, activation="falling", layout=torch.contiguous_format
        ),
        Case((2, 8, 11, 35), 72, 3, 1, (2, 2), (0, 0)),
    ],
    ids=["as in ResNet", "with an overhang", "without overlap"],
)
@pytest.mark.in_turns
def test_listed_case(place, case):
    check(place, case)


@everywhere
@pytest.mark.in_turns
def test_random_case_with_a_random_config(place, seed, monkeypatch):
    pick = random.Random(seed).choice
    monkeypatch.setenv("CONVSMITH_EMULATOR_SEED", str(seed))
    monkeypatch.setattr(Ranking, "untuned", lambda ranking: pick(ranking.choices))
    shape = (pick([1, 2]), pick([1, 3, 3, 4, 16]), pick(range(12, 30)), pick([*range(12, 70), *range(16, 136, 8)]))
    window, padding = (pick([2, 3]), pick([2, 3])), (pick([0, 1]), pick([0, 1]))
    layer = (pick([5, 16, 40, 64]), pick([1, 3, 5]), pick([1, 2]))
    layout = pick([torch.channels_last, torch.channels_last, torch.contiguous_format])
    check(place, Case(shape, *layer, window, padding, pick([False, True]), pick(list(ACTIVATIONS)), layout))


@on([EMULATORS[-1], GPUS[-1]])
def test_a_wide_layer_takes_a_pool_on_hopper(place, seed, monkeypatch):
    """Its filters are too long for the stem family."""
    pick = random.Random(seed).choice
    monkeypatch.setenv("CONVSMITH_EMULATOR_SEED", str(seed))
    monkeypatch.setattr(Ranking, "untuned", lambda ranking: pick(ranking.choices))
    shape = (pick([1, 2]), pick([136, 192]), pick(range(4, 24)), pick(range(4, 24)))
    case = Case(shape, pick([16, 70, 128]), 3, 1, (2, 2), (0, 0), activation=list(ACTIVATIONS)[seed % 4])
    x = case.input(place)
    x[0, 1, 2, 3] = np.nan
    engine = compiled(place, case, x)
    assert is_pooled(engine)
    assert_right(case, x, engine)


@once
def test_a_nan_reaches_only_its_own_windows(place):
    x = (case := Case((1, 3, 24, 64), taps=3)).input(place)
    x[0, 1, 10, 26] = np.nan
    engine = compiled(place, case, x)
    assert engine(x)[0, 0].isnan().sum() == 4
    assert_right(case, x, engine)


@once
def test_a_pool_of_another_stride_runs_apart(place):
    x = (case := Case(pool_stride=3)).input(place)
    engine = compiled(place, case, x)
    assert not is_pooled(engine)
    assert_right(case, x, engine)


@once
def test_it_serves_a_range_of_sizes(place):
    case, sides = Case((1, 3, 32, 32), 16, 3), (cs.Dim("h", min=16, max=40), cs.Dim("w", min=16, max=80, step=8))
    engine = compiled(place, case, case.input(place), shapes={"x": (1, 3, *sides)})
    assert is_pooled(engine)
    for shape in (1, 3, 17, 16), (1, 3, 38, 72):
        assert_right(case, case.input(place, shape), engine)


@everywhere
def test_in_8_bits_it_gives_the_bits_of_the_separate_steps(place, monkeypatch):
    stem, x = (
        Case((2, 3, 20, 64)).module().float(),
        np.random.default_rng(0).standard_normal((2, 3, 20, 64), np.float32),
    )
    module = nn.Sequential(stem, nn.Conv2d(32, 16, 1)).eval()

    def engine():
        with place.options(tune="estimate"):
            return cs.compile(module, x, dtype="int8", calibration=[x])

    fused = engine()
    monkeypatch.setattr(fusion, "_LEAST_GAIN_US", np.inf)
    apart = engine()
    assert (is_pooled(fused), is_pooled(apart)) == (True, False)
    assert np.array_equal(fused(x), apart(x))
