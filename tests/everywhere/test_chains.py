"""Pointwise and depthwise layers in one kernel, against PyTorch in float64."""

import random
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import convsmith as cs
from convsmith.graph import fusion
from convsmith.kernels.chain.chain import Chain
from convsmith.tuning.select import Ranking
from tests.everywhere.test_fusion import PROLOGUES
from tests.places import EMULATORS, GPUS, on

everywhere = on([*EMULATORS, *GPUS])
pytestmark = pytest.mark.usefixtures("small_gpus")

ACTIVATIONS = {
    "none": lambda x: x,
    "relu6": functional.relu6,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "leaky": lambda x: functional.leaky_relu(x, 0.3) * 1.5 - 0.25,
    "NaN at zero": lambda x: (x.abs() + 0 / x.abs().clamp_max(1e-30).mul(1e30)).clamp_max(2),
}
POOLS = {"pool": (2, 3), "pool of the batch": (0, 2, 3)}


@dataclass(frozen=True)
class Case:
    layers: str  # of expand, depthwise and project, by their first letters
    shape: tuple = (2, 24, 9, 17)
    hidden: int = 48
    filters: int = 24
    taps: tuple = (3, 3)
    stride: tuple = (1, 1)
    padding: tuple = (1, 1, 1, 1)  # left, right, top, bottom
    activations: tuple = ("relu6", "leaky")
    then: str = "none"  # or a key of POOLS; or "residual", "last" for a result that is channels-last, or both
    dtype: str = "float16"
    prologue: str = "none"


class Block(nn.Module):
    def __init__(self, case):
        super().__init__()
        torch.manual_seed(0)
        self.case, hidden = case, case.hidden if "e" in case.layers else case.shape[1]
        self.expand = nn.Conv2d(case.shape[1], hidden, 1)
        self.depthwise = nn.Conv2d(hidden, hidden, case.taps, case.stride, groups=hidden)
        self.project = nn.Conv2d(hidden, case.filters, 1)
        for layer in self.children():
            nn.init.normal_(layer.weight, std=layer.weight[0].numel() ** -0.5)
            nn.init.normal_(layer.bias, std=0.5)
        self.to(getattr(torch, case.dtype)).float().requires_grad_(False).eval()

    def forward(self, x):
        case, y = self.case, x
        first, second = (ACTIVATIONS[name] for name in case.activations)
        y = PROLOGUES[case.prologue](y)
        y = first(self.expand(y)) if "e" in case.layers else y
        y = second(self.depthwise(functional.pad(y, case.padding))) if "d" in case.layers else y
        y = self.project(y) if "p" in case.layers else y
        y = y + x if "residual" in case.then else y
        y = y.permute(0, 2, 3, 1).contiguous() if "last" in case.then else y
        return (y, y.mean(POOLS[case.then])) if case.then in POOLS else (y,)


@pytest.fixture
def longest_chains(monkeypatch):
    """Whatever can be fused is, and a longer chain comes before a shorter one."""

    def gain(joint, advisor, apart):
        advisor.time_us(joint.problem)
        return 10 * len(apart)

    monkeypatch.setattr(fusion, "_gain_us", gain)


def channels_last(case, place, shape=None):
    x = torch.randn(shape or case.shape).to(getattr(torch, case.dtype)).contiguous(memory_format=torch.channels_last)
    x[x.abs() < 1e-3] = 1
    return x.cuda() if place.device == "cuda" else x


def compiled(place, case, x, **keywords):
    with place.options(tune="estimate"):
        return cs.compile(Block(case), x, dtype=case.dtype, io_dtype=case.dtype, **keywords)


def assert_right(case, x, results):
    tolerance = 4e-3 if case.dtype == "float16" else 3e-2
    for got, wanted in zip(results, Block(case).double()(x.double().cpu()), strict=True):
        torch.testing.assert_close(got.double().cpu(), wanted, atol=tolerance, rtol=tolerance, equal_nan=True)


def check(place, case):
    if case.dtype == "bfloat16" and place.arch == "sm_75":
        case = replace(case, dtype="float16")
    engine = compiled(place, case, x := channels_last(case, place))
    assert_right(case, x, engine(x))
    (step,) = (step for step in engine.explain().steps if step.kind == "conv")
    assert step.launches[0].family == "chain"
    assert ("GATHERS_SUM = true" in step.launches[0].source) == (case.then in POOLS)
    return step.launches[0]


def choosing(monkeypatch, choose, family=Chain):
    usual = Ranking.untuned

    def untuned(ranking):
        chains = [each for each in ranking.choices if isinstance(each.kernels, family)]
        return choose(chains) if chains else usual(ranking)

    monkeypatch.setattr(Ranking, "untuned", untuned)


CASES = {
    "an inverted residual": Case("edp", then="residual"),
    "stride 2, padded on one side": Case("edp", (1, 16, 12, 36), 96, 40, stride=(2, 2), padding=(0, 1, 0, 1)),
    "before a gate": Case(
        "ed", (2, 40, 7, 14), 72, taps=(5, 5), padding=(2,) * 4, activations=("silu",) * 2, then="pool"
    ),
    "separable": Case("dp", (1, 32, 10, 20), filters=16, dtype="bfloat16"),
    "a pool after one layer": Case("d", (3, 40, 11, 6), then="pool of the batch"),
    "an MLP": Case("ep", (2, 48, 5, 11), 104, 48, activations=("gelu", "none"), then="residual"),
    "an MLP on pixels that lie evenly": Case("ep", (3, 40, 1, 37), 72, 16, activations=("leaky", "none"), then="last"),
    "a gate's product": Case("p", (3, 72, 7, 7), prologue="gate"),
    "a norm before": Case("p", (2, 40, 9, 11), filters=40, then="last", prologue="scale, shift and ReLU"),
    "a prologue that makes NaN of zero": Case(
        "p", (2, 10, 5, 5), filters=10, then="residual", prologue="no zero at zero"
    ),
    "channels past the last stay out": Case("edp", hidden=40, activations=("leaky", "NaN at zero")),
}


@everywhere
@pytest.mark.usefixtures("longest_chains")
@pytest.mark.parametrize("name", CASES)
@pytest.mark.in_turns
def test_listed_case(place, name, monkeypatch):
    choosing(monkeypatch, lambda chains: chains[0])
    check(place, CASES[name])


def random_case(seed):
    pick = random.Random(seed).choice
    layers, channels = ("edp", "ed", "ep", "dp", "p", "d", "edp")[seed % 7], pick([8, 16, 24, 40, 12, 10, 7])
    taps, stride = (pick([1, 2, 3, 3, 5]), pick([2, 3, 3, 4, 5])), pick([(1, 1), (1, 1), (2, 2), (1, 2), (2, 1)])
    padding = tuple(pick([side // 2, side // 2, 0, side - 1]) for side in (taps[1], taps[1], taps[0], taps[0]))
    return Case(
        layers,
        (pick([1, 2, 3]), channels, pick(range(5, 13)), pick(range(5, 36))),
        8 * pick(range(2, 12)) if layers != "edp" else pick([16, 48, 72, 88, 36, 50]),
        pick([8, 16, 24, 32, 48, 12, 5]),
        taps,
        stride,
        padding,
        (pick(list(ACTIVATIONS)[1:5]), pick(list(ACTIVATIONS)[:5])),
        "pool" if layers == "d" or (layers == "ed" and seed % 2) else pick(["none", "last"]),
        pick(["float16", "float16", "bfloat16"]),
        pick(["gate", "scale, shift and ReLU"]) if layers == "p" else "none",
    )


@everywhere
@pytest.mark.usefixtures("longest_chains")
@pytest.mark.in_turns
def test_random_case_with_a_random_config(place, seed, monkeypatch):
    monkeypatch.setenv("CONVSMITH_EMULATOR_SEED", str(seed))
    choosing(monkeypatch, random.Random(seed).choice)
    check(place, random_case(seed))


@on([EMULATORS[1], GPUS[-1]])
@pytest.mark.usefixtures("longest_chains")
@pytest.mark.parametrize(("width", "taps", "stride"), [(15, 3, 1), (14, 5, 1), (13, 7, 1), (29, 5, 2)])
def test_one_tile_spans_a_row_whose_two_paddings_coincide(place, width, taps, stride, monkeypatch):
    case = Case("ed", (1, 16, 4, width), 32, taps=(1, taps), stride=(1, stride), padding=(taps // 2,) * 2 + (0, 0))
    choosing(
        monkeypatch, lambda chains: max((c for c in chains if c.config.tile_w <= 16), key=lambda c: c.config.tile_w)
    )
    assert check(place, case).config["tile_w"] == -(-width // stride)


@on([EMULATORS[1], GPUS[-1]])
@pytest.mark.usefixtures("longest_chains")
def test_a_nan_reaches_only_its_own_windows(place):
    case = Case("edp", (1, 24, 9, 30))
    x = channels_last(case, place)
    x[0, 3, 4, 13] = x[0, 0, 8, 29] = np.nan
    (got,) = results = compiled(place, case, x)(x)
    assert got[0, 0].isnan().sum() == 9 + 4
    assert_right(case, x, results)


@on([EMULATORS[1], GPUS[-1]])
@pytest.mark.usefixtures("longest_chains")
@pytest.mark.parametrize("name", ["an inverted residual", "an MLP"])
def test_a_chain_serves_a_range_of_sizes_from_its_file(place, name, tmp_path):
    case = CASES[name]
    sizes = (cs.Dim("n", max=4), case.shape[1], cs.Dim("h", min=4, max=20), cs.Dim("w", min=4, max=40))
    engine = compiled(place, case, channels_last(case, place), shapes={"x": sizes})
    assert "chain" in {launch.family for launch in engine.explain().launches}
    engine.save(tmp_path / "chain")
    with place.options():
        loaded = cs.load(tmp_path / "chain", rebuild=False)
    for n, h, w in (1, 4, 4), (3, 11, 29):
        x = channels_last(case, place, (n, case.shape[1], h, w))
        assert_right(case, x, loaded(x))


def families(case, arch="sm_90", module=None):
    _, c, h, w = case.shape
    with cs.options(arch=arch, tune="estimate"):
        x = cs.symbol(case.shape, "float16", (h * w * c, 1, w * c, c))
        return [launch.family for launch in cs.compile((module or Block(case)).half(), x).explain().launches]


@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_86", "sm_90"])
def test_the_cost_model_chains_a_block_that_memory_limits(arch, monkeypatch):
    monkeypatch.undo()
    assert families(Case("edp", (16, 24, 80, 80), 96), arch) == ["chain"]


@everywhere
@pytest.mark.usefixtures("longest_chains")
@pytest.mark.parametrize(
    ("layers", "filters", "padded"), [("ep", 20, 32), ("ep", 56, 64), ("ep", 40, 40), ("dp", 24, 24)]
)
def test_a_projection_is_padded_where_that_gives_it_whole_vectors(place, layers, filters, padded):
    assert f"TILE_N = {padded};" in check(place, Case(layers, filters=filters)).source


def test_the_cost_model_leaves_wide_layers_apart(monkeypatch):
    monkeypatch.undo()
    assert "chain" not in families(Case("ep", (16, 512, 14, 14), 2048, 512))


@pytest.mark.usefixtures("longest_chains")
def test_layers_stay_apart_if_a_step_between_them_reads_the_hidden_values():
    class Reused(Block):
        def forward(self, x):
            hidden = self.expand(x).relu()
            greatest = hidden.amax(1, keepdim=True)
            return self.project(hidden) * greatest

    case = Case("ep")
    assert "chain" not in families(case, module=Reused(case))


class Bottlenecks(nn.Module):
    """Each sum is the input of a narrow layer, and the residual of the next sum."""

    def __init__(self, narrow, wide, count, returns_sums):
        super().__init__()
        torch.manual_seed(0)
        self.widen = nn.ModuleList(nn.Conv2d(narrow, wide, 1) for _ in range(count))
        self.narrow = nn.ModuleList(nn.Conv2d(wide, narrow, 1) for _ in range(count))
        self.mix, self.returns_sums = nn.Conv2d(narrow, narrow, 3, padding=1), returns_sums
        self.half().requires_grad_(False).eval()

    def forward(self, x):
        sums = []
        for widen, narrow in zip(self.widen, self.narrow, strict=True):
            sums.append(functional.leaky_relu(widen(x) + sums[-1] if sums else widen(x), 0.5))
            x = self.mix(narrow(sums[-1]).relu())
        return (x, *sums) if self.returns_sums else (x, sums[-1].amax(1))


@on([*EMULATORS[::2], *GPUS])
@pytest.mark.usefixtures("longest_chains")
@pytest.mark.in_turns
def test_a_hidden_value_that_is_read_again_is_stored_too(place, seed, monkeypatch):
    pick = random.Random(seed).choice
    monkeypatch.setenv("CONVSMITH_EMULATOR_SEED", str(seed))
    choosing(monkeypatch, pick)
    narrow, wide, returns_sums = pick([8, 16, 24]), pick([32, 40, 64, 88]), seed % 3 == 2
    module, x = (
        Bottlenecks(narrow, wide, 2, returns_sums),
        channels_last(Case("ep"), place, (2, narrow, 5, pick([7, 13]))),
    )
    with place.options(tune="estimate"):
        engine = cs.compile(module, x)
    assert sum("STORES_HIDDEN = true" in launch.source for launch in engine.explain().launches) == 2
    for got, wanted in zip(engine(x), module.double()(x.double().cpu()), strict=True):
        torch.testing.assert_close(got.double().cpu(), wanted, atol=4e-3, rtol=4e-3)


@pytest.mark.usefixtures("longest_chains")
def test_stored_hidden_values_replace_their_residual():
    with cs.options(arch="sm_86", tune="estimate"):
        x = cs.symbol((16, 32, 64, 64), "float16", (32 * 64 * 64, 1, 32 * 64, 32))
        report = cs.compile(Bottlenecks(32, 256, 3, False), x).explain()
    assert [launch.family for launch in report.launches].count("chain") == 3
    assert report.arena_bytes < 1.5 * (2 * 16 * 256 * 64 * 64)
