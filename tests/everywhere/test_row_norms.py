"""Layer and RMS norms whose sums the layer before gathers, and which the linear layer after applies."""

import copy
import random

import numpy as np
import pytest
import torch
from torch import nn

import convsmith as cs
from convsmith.graph import fusion
from convsmith.kernels.registry import FAMILIES_BY_KIND
from convsmith.runtime.gpu import gpu_at
from convsmith.tuning.select import Ranking
from tests.networks import Function
from tests.places import EMULATORS, GPUS, on

hopper = on([EMULATORS[-1], GPUS[-1]])
pytestmark = pytest.mark.usefixtures("small_gpus", "always_fused")


@pytest.fixture
def always_fused(place, monkeypatch):
    if place.device == "cuda" and place.arch is None and gpu_at(0).target.arch != "sm_90":
        pytest.skip("wgmma needs a Hopper GPU")
    for family in ("chain", "wgmma_chain"):
        monkeypatch.delitem(FAMILIES_BY_KIND["fused"], family)
    monkeypatch.setattr(fusion, "_LEAST_GAIN_US", -np.inf)


def block(x, first, norm, second):
    return nn.functional.gelu(second(norm(x := x + first(x)))), x


def made(norm, filters, bias=True):
    (channels,) = norm.normalized_shape
    for parameter in norm.parameters():
        nn.init.uniform_(parameter, -1, 2)
    return Function(block, nn.Linear(channels, channels), norm, nn.Linear(channels, filters, bias)).half()


def run(place, module, x, **keywords):
    """The engine, its first result, and what that should be, given the sum that the engine stored."""
    given = x.to("cuda" if place.device == "cuda" else "cpu")
    with place.options(tune="estimate"):
        engine = cs.compile(module.requires_grad_(False), given, **keywords)
    got, stored = (each.double().cpu() for each in engine(given))
    _, norm, second = copy.deepcopy(module).double().parts
    return engine, got, nn.functional.gelu(second(norm(stored)))


def sources(engine, text):
    return sum(text in launch.source for launch in engine.explain().launches)


@hopper
def test_random_case_with_a_random_config(place, seed, monkeypatch):
    pick = random.Random(seed).choice
    monkeypatch.setenv("CONVSMITH_EMULATOR_SEED", str(seed))

    def any_with_the_tma_store(ranking):
        return pick([each for each in ranking.choices if getattr(each.config, "store", "") == "tma"] or ranking.choices)

    monkeypatch.setattr(Ranking, "untuned", any_with_the_tma_store)
    torch.manual_seed(seed)
    channels, kind = 8 * pick(range(2, 30)), (nn.LayerNorm, nn.RMSNorm)[seed % 2]
    module = made(kind(channels, 1e-5, pick([True, True, False])), 8 * pick(range(1, 24)), pick([True, False]))
    x = (torch.randn(pick([1, 3]), pick(range(2, 200)), channels) + 0.5).half()
    engine, got, wanted = run(place, module, x)
    torch.testing.assert_close(got, wanted, atol=3e-3, rtol=2e-3)
    assert sources(engine, "GATHERS_ROWS = true") == 1, engine.explain()
    assert sources(engine, "ROW_OPERANDS = 0;") == 1  # the second layer has them
    assert engine.check(x.to("cuda" if place.device == "cuda" else "cpu")).ok


@on([EMULATORS[1], EMULATORS[-1], GPUS[1], GPUS[-1]])
def test_a_mean_of_a_thousand_deviations(place):
    """Without wgmma, a launch of its own finds the sums."""
    torch.manual_seed(0)
    module, x = made(nn.LayerNorm(384), 72), (1000 + torch.randn(2, 37, 384)).half()
    module.parts[0].weight.data.zero_()
    engine, got, wanted = run(place, module, x)
    torch.testing.assert_close(got, wanted, atol=5e-3, rtol=2e-3)
    assert all(" 2x37x384 float16" not in f" {step.result}" for step in engine.explain().steps if step.kind == "reduce")
    assert torch.equal(got, run(place, module, x)[1])


@hopper
@pytest.mark.parametrize("gain", [1e-5, 6e4])
def test_a_gain_that_the_weight_cannot_take_stays_in_the_norm(place, gain):
    torch.manual_seed(0)
    module, x = made(nn.LayerNorm(64), 16), torch.randn(1, 20, 64).half()
    module.parts[1].weight.data[: 64 if gain < 1 else 1] = gain
    module.parts[2].weight.data[:, 0] = 4
    assert not sources(run(place, module, x)[0], "GATHERS_ROWS = true")


@hopper
def test_ranges_of_sizes(place):
    torch.manual_seed(0)
    module, x = made(nn.LayerNorm(72), 64), torch.randn(2, 21, 72).half()
    _, got, wanted = run(place, module, x, shapes={"x": (cs.Dim("n", max=3), cs.Dim("tokens", min=2, max=90), 72)})
    torch.testing.assert_close(got, wanted, atol=3e-3, rtol=2e-3)
