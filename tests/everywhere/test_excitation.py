"""A whole squeeze-and-excitation block in one launch, against PyTorch."""

import copy
import random

import numpy as np
import pytest
import torch
from torch import nn

import convsmith as cs
from convsmith.graph import fusion
from convsmith.tuning.select import Ranking
from tests.networks import Function
from tests.places import EMULATORS, GPUS, on

places = on([EMULATORS[0], EMULATORS[-1], GPUS[0], GPUS[-1]])


@pytest.fixture(autouse=True)
def always_fused(monkeypatch):
    monkeypatch.setattr(fusion, "_LEAST_GAIN_US", -np.inf)


def gate(pooled, squeeze, excite):
    return excite(nn.functional.silu(squeeze(pooled)) * 3)


BLOCKS = {
    "sigmoid": lambda x, *layers: x * gate(x.mean((2, 3), keepdim=True), *layers).sigmoid(),
    "more after it": lambda x, *layers: (gate(x.sum((2, 3), keepdim=True) / 50, *layers) * x - 0.25).relu(),
    "a maximum": lambda x, *layers: x * gate(x.amax((2, 3), keepdim=True), *layers).sigmoid(),
    "squares": lambda x, *layers: x * gate(x.square().mean((2, 3), keepdim=True), *layers).sigmoid(),
    "another image": lambda x, *layers: x.flip(0) * gate(x.mean((2, 3), keepdim=True), *layers).sigmoid(),
    "a crop": lambda x, *layers: x * gate(x[:, :, 1:].mean((2, 3), keepdim=True), *layers).sigmoid(),
}


def families(place, block, shape, hidden, dtype=torch.float16, layout=torch.channels_last, before=(), **keywords):
    """Of the launches, once their result is checked."""
    layers = nn.Sequential(*before), nn.Conv2d(shape[1], hidden, 1), nn.Conv2d(hidden, shape[1], 1)
    module = Function(lambda x, first, *rest: BLOCKS[block](first(x), *rest).movedim(1, -1).contiguous(), *layers)
    module = module.to(dtype).requires_grad_(False)
    x = (torch.randn(shape) + torch.randn(*shape[:2], 1, 1)).to(dtype, memory_format=layout)
    given = x.to("cuda" if place.device == "cuda" else "cpu")
    with place.options(tune="estimate"):
        engine = cs.compile(module, given, **keywords)
    tolerance = 16 * torch.finfo(dtype).eps
    wanted = copy.deepcopy(module).double()(x.double())
    scale = float(wanted.std())
    torch.testing.assert_close(engine(given).double().cpu(), wanted, atol=tolerance * scale, rtol=tolerance)
    return [launch.family for launch in engine.explain().launches]


@places
def test_random_case_with_a_random_config(place, seed, monkeypatch):
    pick = random.Random(seed).choice
    monkeypatch.setenv("CONVSMITH_EMULATOR_SEED", str(seed))
    monkeypatch.setattr(Ranking, "untuned", lambda ranking: pick(ranking.choices))
    torch.manual_seed(seed)
    shape = (pick([1, 2, 3]), 8 * pick(range(1, 40)), pick(range(2, 12)), pick(range(1, 12)))
    block, dtype = list(BLOCKS)[seed % 2], pick([torch.float16, torch.bfloat16])
    assert families(place, block, shape, pick([3, 10, 20, 48]), dtype) == ["excitation"]


@places
@pytest.mark.in_turns
def test_it_takes_in_a_depthwise_layer(place, seed, monkeypatch):
    pick = random.Random(seed).choice
    monkeypatch.setenv("CONVSMITH_EMULATOR_SEED", str(seed))
    monkeypatch.setattr(Ranking, "untuned", lambda ranking: pick(ranking.choices))
    monkeypatch.setattr(fusion, "_gain_us", lambda joint, advisor, apart: advisor.time_us(joint.problem) + 1e3)
    torch.manual_seed(seed)
    shape = (pick([1, 3]), channels := 8 * pick(range(1, 12)), pick(range(6, 12)), pick(range(6, 16)))
    window = pick([(3, 1, 1), (5, 1, 2), (5, 2, 2), (3, 2, 0), ((2, 3), (1, 2), (0, 2), 2)])
    before = [nn.Conv2d(channels, channels, *window, groups=channels), pick([nn.SiLU(), nn.LeakyReLU(0.3)])]
    before = [nn.Conv2d(channels, channels, 1), *before] if seed % 2 else before  # it would form a chain with that
    *others, last = families(place, list(BLOCKS)[seed % 2], shape, pick([3, 20]), before=before)
    assert (len(others), last) == (seed % 2, "excitation")
    assert "chain" not in others


@on([EMULATORS[-1], GPUS[-1]])
@pytest.mark.parametrize("block", list(BLOCKS)[2:])
def test_what_only_looks_like_one_keeps_its_steps(place, block):
    assert "excitation" not in families(place, block, (2, 32, 4, 4), 8)


@on([EMULATORS[-1], GPUS[-1]])
def test_layouts_and_ranges(place):
    shape = (2, 32, 4, 8)
    families(place, "sigmoid", shape, 8, layout=torch.contiguous_format)
    assert families(place, "sigmoid", shape, 8, shapes={"x": (cs.Dim("n", max=5), 32, 4, 8)}) == ["excitation"]
    assert "excitation" not in families(place, "sigmoid", shape, 8, shapes={"x": (2, 32, cs.Dim("h", max=9), 8)})
