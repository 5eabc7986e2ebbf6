"""Prologues and statistics in a wgmma kernel, gates, and norms that are split into slices, against PyTorch."""

import copy
import random
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import convsmith as cs
from convsmith.graph import fusion
from convsmith.kernels.registry import FAMILIES_BY_KIND
from convsmith.runtime.gpu import gpu_at
from convsmith.tuning.select import Ranking
from tests.networks import Function
from tests.places import EMULATORS, GPUS, on

hopper = on([EMULATORS[-1], GPUS[-1]])
pytestmark = pytest.mark.usefixtures("small_gpus")


def by_channel(x, low, high):
    return torch.linspace(low, high, x.shape[1], dtype=x.dtype, device=x.device)[:, None, None]


PROLOGUES = {
    "none": lambda x: x,
    "scale, shift and ReLU": lambda x: (x * by_channel(x, -1, 2) + by_channel(x, 1, -0.5)).relu(),
    "gate": lambda x: x * x[:, :, 1:2, 2:3].sigmoid(),
    "no zero at zero": lambda x: 1 / (x.abs() + 0.5) * (0 / x.abs().clamp_max(1e-4).mul(1e4) + 1),
}
REDUCTIONS = {
    "none": lambda y: y,
    "group norm": lambda y: functional.silu(functional.group_norm(y, 4, by_channel(y, 0.5, 2).flatten())),
    "instance norm": functional.instance_norm,
    "global pool": lambda y: y.mean((2, 3)),
    "response norm": lambda y: y * y.norm(2, (2, 3), keepdim=True) / (y.shape[2] * y.shape[3]) ** 0.5,
}


@pytest.fixture
def always_fused(place, monkeypatch):
    if place.device == "cuda" and gpu_at(0).target.arch != "sm_90":
        pytest.skip("wgmma needs a Hopper GPU")
    monkeypatch.delitem(FAMILIES_BY_KIND["fused"], "chain")
    monkeypatch.setattr(fusion, "_LEAST_GAIN_US", -np.inf)


def run(place, module, x, **keywords):
    """The engine's result in float16, and its report."""
    given = x.half().contiguous(memory_format=torch.channels_last).to("cuda" if place.device == "cuda" else "cpu")
    with place.options(tune="estimate"):
        engine = cs.compile(module, given, dtype="float16", io_dtype="float16", **keywords)
    return engine(given).double().cpu(), engine.explain()


def check(place, before, after, shape, filters, taps=1, residual=False):
    torch.manual_seed(0)
    conv, x = nn.Conv2d(shape[1], filters, taps, padding=taps // 2), torch.randn(shape).half().float()
    x[x == 0] = 1

    def forward(x, conv):
        y = conv(PROLOGUES[before](x))
        return REDUCTIONS[after](y + x if residual else y)

    got, report = run(place, Function(forward, conv), x)
    with torch.no_grad():
        torch.testing.assert_close(got, forward(x.double(), conv.double()), atol=1e-2, rtol=5e-3)
    launch = report.launches[0]
    assert launch.name.endswith("_fused"), report
    assert ("RESIDUALS = 1;" in launch.source) or not residual or after == "none"
    assert ("HAS_PROLOGUE = true" in launch.source) == (before != "none")
    assert ("GATHERS_SUM = true" in launch.source or "GATHERS_SQUARES = true" in launch.source) == (after != "none")


@hopper
@pytest.mark.usefixtures("always_fused")
@pytest.mark.parametrize(
    ("before", "after", "shape", "filters", "taps"),
    [
        ("scale, shift and ReLU", "none", (2, 160, 9, 11), 72, 1),
        ("gate", "none", (7, 24, 3, 5), 16, 1),
        ("no zero at zero", "none", (1, 72, 8, 8), 64, 1),
        ("scale, shift and ReLU", "none", (2, 80, 19, 35), 72, 3),
        ("gate", "group norm", (2, 24, 5, 7), 16, 5),
        ("no zero at zero", "none", (1, 8, 9, 9), 8, 3),
        ("none", "group norm", (2, 16, 13, 19), 56, 3),
        ("none", "instance norm", (1, 32, 30, 9), 136, 1),
        ("none", "global pool", (3, 32, 7, 7), 64, 1),
        ("gate", "response norm", (2, 64, 8, 8), 128, 1),
    ],
)
def test_listed_case(place, before, after, shape, filters, taps):
    check(place, before, after, shape, filters, taps)


@hopper
@pytest.mark.usefixtures("always_fused")
def test_a_patchs_prologue_with_a_residual_that_tma_loads(place):
    check(place, "scale, shift and ReLU", "instance norm", (1, 64, 9, 12), 64, 3, residual=True)


@hopper
@pytest.mark.usefixtures("always_fused")
def test_random_case_with_a_random_config(place, seed, monkeypatch):
    pick = random.Random(seed).choice
    monkeypatch.setenv("CONVSMITH_EMULATOR_SEED", str(seed))
    monkeypatch.setattr(Ranking, "untuned", lambda ranking: pick(ranking.choices))
    before, after = (
        pick(list(PROLOGUES)[1:]) if seed % 2 else "none",
        "none" if seed % 4 == 1 else pick(list(REDUCTIONS)[1:]),
    )
    channels, residual = 8 * pick(range(2, 20)), pick([False, True])
    images = 1 if "none" not in (before, after) else pick([1, 2, 3])
    shape, filters = (images, channels, pick(range(3, 22)), pick(range(3, 22))), 8 * pick(range(1, 20))
    check(
        place,
        before,
        after,
        shape,
        channels if residual else filters,
        pick([1, 3]),
        residual,
    )


@hopper
@pytest.mark.usefixtures("always_fused")
def test_a_norm_is_applied_as_the_next_layer_loads(place, seed, monkeypatch):
    """The shift is far from zero, so padding that went through it would show. The first layer gathers the sums."""
    pick, dims = random.Random(seed).choice, (2, 3, 2, 1)[seed % 4]
    monkeypatch.setenv("CONVSMITH_EMULATOR_SEED", str(seed))
    monkeypatch.setattr(Ranking, "untuned", lambda ranking: pick(ranking.choices))
    torch.manual_seed(seed)
    channels, layer = pick([16, 32, 72, 128]), getattr(nn, f"Conv{dims}d")
    norm, dilation = nn.GroupNorm(pick([2, 4, channels]), channels), pick([1, 1, 2])
    nn.init.uniform_(norm.weight, -1, 2), nn.init.uniform_(norm.bias, 1, 3)
    mode = pick(["zeros", "zeros", "replicate", "reflect"])
    second = layer(channels, pick([8, 72]), 3, padding=pick([1, dilation]), dilation=dilation, padding_mode=mode)
    module = nn.Sequential(layer(16, channels, 1), norm, nn.SiLU(), second).half().double().requires_grad_(False).eval()
    sides = {1: [pick([40, 300])], 2: [pick(range(3, 22)), pick(range(3, 22))], 3: [4, 5, 9]}[dims]
    x = torch.randn(pick([1, 2]), *sides, 16).half().movedim(-1, 1)
    with place.options(tune="estimate"):
        given = x.to("cuda" if place.device == "cuda" else "cpu")
        engine = cs.compile(copy.deepcopy(module).half(), given)
    torch.testing.assert_close(engine(given).double().cpu(), module(x.double()), atol=1e-2, rtol=5e-3)
    launches = engine.explain().launches
    assert any("HAS_PROLOGUE = true" in launch.source for launch in launches), engine.explain()
    assert engine.check(given).ok


@hopper
@pytest.mark.usefixtures("always_fused")
def test_a_fused_engine_is_saved_and_checked_like_any_other(place, tmp_path):
    def forward(x, conv):
        return functional.group_norm(conv(PROLOGUES["gate"](x)), 4)

    x = torch.randn(2, 8, 8, 64).half().permute(0, 3, 1, 2).to("cuda" if place.device == "cuda" else "cpu")
    with place.options(tune="estimate"):
        engine = cs.compile(Function(forward, nn.Conv2d(64, 128, 1)).half(), x)
        assert engine.explain().launches[0].name.endswith("_fused")
        engine.save(tmp_path / "fused")
        assert torch.equal(cs.load(tmp_path / "fused", rebuild=False)(x), engine(x))
        assert engine.check(x).ok


@on([*EMULATORS[::2], GPUS[0], GPUS[-1]])
@pytest.mark.parametrize(
    ("channels", "hidden", "dtype"), [(1152, 48, "float16"), (30, 7, "bfloat16"), (96, 4, "float32")]
)
def test_the_two_layers_of_a_gate_are_one_launch(place, channels, hidden, dtype, monkeypatch):
    def gate(x, squeeze, excite):
        return (excite(functional.leaky_relu(squeeze(x.mean((2, 3), keepdim=True)), 0.2)) * 3).tanh()

    monkeypatch.setattr(fusion, "_LEAST_GAIN_US", -np.inf)
    torch.manual_seed(0)
    module = Function(gate, nn.Conv2d(channels, hidden, 1), nn.Conv2d(hidden, channels, 1)).requires_grad_(False)
    x = torch.randn(3, channels, 2, 2)
    with place.options(tune="estimate"):
        engine = cs.compile(module, x.numpy(), dtype=dtype)
        got = engine(x.numpy())
    np.testing.assert_allclose(got, module(x), atol={"float16": 3e-3, "bfloat16": 3e-2, "float32": 1e-5}[dtype])
    assert [launch.family for launch in engine.explain().launches] == ["reduce", "gate"]


@hopper
@pytest.mark.usefixtures("always_fused")
def test_statistics_in_the_epilogue_bear_a_mean_of_a_thousand_deviations(place):
    """The layer only adds its bias, so that the values that it stores are known exactly."""
    conv, x = nn.Conv2d(16, 16, 1).requires_grad_(False), torch.randn(2, 16, 40, 37).round()
    conv.weight.copy_(torch.eye(16)[..., None, None]), conv.bias.fill_(1000)
    module = Function(lambda x, conv: functional.group_norm(conv(x), 4), conv)
    got, report = run(place, module, x)
    assert "GATHERS_MOMENTS = true" in report.launches[0].source
    torch.testing.assert_close(got, functional.group_norm(x.double(), 4), atol=1e-4, rtol=1e-3)
    assert torch.equal(got, run(place, module, x)[0])


@on([EMULATORS[0], GPUS[0], GPUS[-1]])
@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
@pytest.mark.parametrize("split", [2, 16, 512])
def test_a_split_norm_bears_a_mean_of_a_thousand_deviations(place, layout, split, monkeypatch):
    """The most slices are merged by a launch of their own, and the last of 16 is shorter than the rest."""
    monkeypatch.setattr(
        Ranking,
        "untuned",
        lambda ranking: (own := ranking.choices[0]).__class__(own.kernels, own.config._replace(split=split), 1),
    )
    x = 1000 + torch.randn(1, 24, 2 if split == 512 else 23, 1024 if split == 512 else 53)
    given = x.contiguous(memory_format=layout).to("cuda" if place.device == "cuda" else "cpu")
    with place.options(tune="estimate"):
        engine = cs.compile(Function(lambda x: functional.group_norm(x, 2)), given)
    torch.testing.assert_close(engine(given).double().cpu(), functional.group_norm(x.double(), 2), atol=5e-4, rtol=0)
    assert 3 <= len(engine.explain().launches) <= 4


def kernels_of(forward, *layers, shape, **options):
    with cs.options(arch="sm_90", tune="estimate", **options):
        x = cs.symbol(shape, "float16", (np.prod(shape[1:]), 1, shape[3] * shape[1], shape[1]))
        report = cs.compile(Function(forward, *layers).half(), x).explain()
    return [launch.name.split("_")[-1 if "fused" in launch.name else 0] for launch in report.launches]


class Shortcut(nn.Module):
    """Two 1x1 layers whose sum is one product of their joined inputs. The strided input has other readers."""

    def __init__(self, channels, narrow, shortcut_first):
        super().__init__()
        torch.manual_seed(0)
        self.reduce, self.shortcut_first = nn.Conv2d(channels, narrow, 3, 2, 1), shortcut_first
        self.widen, self.shortcut = (
            nn.Conv2d(narrow, channels + narrow, 1),
            nn.Conv2d(channels, channels + narrow, 1, 2),
        )
        self.half().float().requires_grad_(False).eval()

    def forward(self, x):
        first = self.shortcut(x) if self.shortcut_first else None
        return (self.widen(self.reduce(x).relu()) + (first if self.shortcut_first else self.shortcut(x))).relu()


@hopper
@pytest.mark.usefixtures("always_fused")
def test_a_strided_shortcut_is_read_where_it_lies(place, seed, monkeypatch):
    pick = random.Random(seed).choice
    monkeypatch.setattr(Ranking, "untuned", lambda ranking: pick(ranking.choices[:40]))
    channels, narrow = pick([64, 128, 192]), pick([64, 128])
    module, x = Shortcut(channels, narrow, seed % 2), torch.randn(pick([1, 3]), channels, 10, pick([9, 14])).half()
    got, report = run(place, module, x)
    torch.testing.assert_close(got, module.double()(x.double()), atol=4e-3, rtol=4e-3)
    assert [step.kind for step in report.steps] == ["conv", "conv"]
    assert f"SECOND_BEGIN = {narrow if seed % 2 else 0};" in report.launches[-1].source


@hopper
def test_a_strided_shortcut_takes_ranges(place):
    module, sizes = Shortcut(64, 64, shortcut_first=True), (cs.Dim("n", max=3), 64, cs.Dim("h", min=4, max=12), 6)
    x = torch.randn(2, 64, 7, 6).half()
    got, _ = run(place, module, x, shapes={"x": sizes})
    torch.testing.assert_close(got, module.double()(x.double()), atol=4e-3, rtol=4e-3)


def test_the_cost_model_fuses_where_memory_is_the_limit(monkeypatch):
    monkeypatch.undo()
    before = partial(kernels_of, lambda x, conv: conv(PROLOGUES["scale, shift and ReLU"](x)), shape=(32, 256, 56, 56))
    assert before(nn.Conv2d(256, 128, 1)) == ["fused"]
    assert before(nn.Conv2d(256, 128, 3, padding=1)) == ["fused"]
    assert before(nn.Conv2d(256, 128, 3, 2, padding=1)) == ["pointwise", "wgmma"]
    assert before(nn.Conv2d(256, 128, 1), family="wgmma") == ["pointwise", "wgmma"]
    after = partial(kernels_of, lambda x, conv: functional.group_norm(conv(x), 32), shape=(1, 256, 256, 256))
    assert after(nn.Conv2d(256, 256, 3, padding=1)) == ["fused", "reduce", "pointwise"]
