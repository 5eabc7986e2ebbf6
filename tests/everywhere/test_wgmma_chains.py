"""Two pointwise layers in one Hopper kernel, or a dense layer and one or two of those, against PyTorch in float64."""

import random

import pytest
import torch
from torch import nn

import convsmith as cs
from convsmith.kernels.chain.sm90.mainloop import WgmmaChain
from tests.everywhere.test_chains import (
    ACTIVATIONS,
    Bottlenecks,
    Case,
    assert_right,
    channels_last,
    choosing,
    compiled,
    families,
    longest_chains,  # noqa: F401
)
from tests.networks import Function
from tests.places import EMULATORS, GPUS, on

on_hopper = on([EMULATORS[2], GPUS[-1]])
pytestmark = pytest.mark.usefixtures("small_gpus", "longest_chains")


def chains_of(engine):
    return [launch for launch in engine.explain().launches if launch.family == WgmmaChain.name]


def rows_for(place, rows):
    """Enough that a block has several tiles."""
    return rows * (60 if place.device == "cuda" else 1)


@on_hopper
def test_a_random_mlp_with_a_random_config(place, seed, monkeypatch):
    pick = random.Random(seed).choice
    monkeypatch.setenv("CONVSMITH_EMULATOR_SEED", str(seed))
    choosing(monkeypatch, pick, WgmmaChain)
    channels, then = pick([8, 24, 40, 64, 96, 136]), pick(["residual, last", "last"])
    case = Case(
        "ep",
        (pick([1, 3]), channels, rows_for(place, pick([3, 11])), pick([7, 29])),
        pick([24, 64, 136, 200, 320]),
        channels if "residual" in then else pick([8, 16, 40, 72, 200]),
        activations=(pick(list(ACTIVATIONS)[1:]), "none"),
        then=then,
        dtype=pick(["float16", "float16", "bfloat16"]),
    )
    engine = compiled(place, case, x := channels_last(case, place))
    assert_right(case, x, engine(x))
    assert len(chains_of(engine)) == 1


@on_hopper
def test_bottlenecks_with_a_random_config(place, seed, monkeypatch):
    pick = random.Random(seed).choice
    monkeypatch.setenv("CONVSMITH_EMULATOR_SEED", str(seed))
    choosing(monkeypatch, pick, WgmmaChain)
    narrow, wide = pick([16, 40, 64]), pick([64, 88, 256, 328])
    module = Bottlenecks(narrow, wide, 2, returns_sums=False)
    x = channels_last(Case("ep"), place, (2, narrow, rows_for(place, pick([3, 14])), pick([7, 31])))
    with place.options(tune="estimate"):
        engine = cs.compile(module, x)
    assert ["HAS_HIDDEN_RESIDUAL = false" in launch.source for launch in chains_of(engine)] == [True, False]
    for got, wanted in zip(engine(x), module.double()(x.double().cpu()), strict=True):
        torch.testing.assert_close(got.double().cpu(), wanted, atol=4e-3, rtol=4e-3)


def led(x, lead, widen, narrow, shortcut, ending):
    wide = widen(nn.functional.silu(lead(x) + 0.5))
    wide = nn.functional.leaky_relu(wide + shortcut if shortcut is not None else wide, 0.25)
    return {"one layer": lambda: (wide,), "two": lambda: (narrow(wide),), "both": lambda: (wide, narrow(wide).relu())}[
        ending
    ]()


def check_led(place, lead, wide, narrow, shape, ending, has_residual, **keywords):
    torch.manual_seed(0)
    layers = lead, nn.Conv2d(lead.out_channels, wide, 1), nn.Conv2d(wide, narrow, 1)

    def forward(x, *layers):
        shortcut = layers[3](x).tanh() if has_residual else None
        return tuple(each.movedim(1, -1).contiguous() for each in led(x, *layers[:3], shortcut, ending))

    shortcut = nn.Conv2d(lead.in_channels, wide, lead.kernel_size, lead.stride, lead.padding, lead.dilation, 2)
    module = Function(forward, *layers, shortcut).half().requires_grad_(False)
    x = channels_last(Case("ep"), place, shape)
    with place.options(tune="estimate"):
        engine = cs.compile(module, x, **keywords)
    for got, wanted in zip(engine(x), module.double()(x.double().cpu()), strict=True):
        torch.testing.assert_close(got.double().cpu(), wanted, atol=4e-3, rtol=4e-3)
    (launch,) = chains_of(engine)
    assert launch.name.endswith("_led")
    assert ("PROJECTS = true" in launch.source) == (ending != "one layer")


@on_hopper
def test_a_dense_layer_leads_a_random_chain(place, seed, monkeypatch):
    pick = random.Random(seed).choice
    monkeypatch.setenv("CONVSMITH_EMULATOR_SEED", str(seed))
    choosing(monkeypatch, pick, WgmmaChain)
    channels, ending = pick([48, 64, 144]), ("both", "one layer", "two")[seed % 3]
    window = pick([(3, 1, 1), (3, 2, 1), ((1, 5), (2, 1), (0, 4)), (2, 1, 1, 2)])
    lead, has_residual = nn.Conv2d(channels, pick([16, 40, 64, 136]), *window), ending != "two" and pick([1, 1, 0])
    shape = (2, channels, rows_for(place, pick([5, 14])), pick([7, 31]))
    check_led(place, lead, pick([48, 64, 208]), pick([8, 72]), shape, ending, has_residual)


@on_hopper
def test_a_dense_layer_leads_for_a_range_of_sizes(place, monkeypatch):
    choosing(monkeypatch, lambda chains: chains[0], WgmmaChain)
    sizes = (cs.Dim("n", max=4), 64, cs.Dim("h", min=4, max=20), 9)
    check_led(place, nn.Conv2d(64, 32, 3, 1, 1), 128, 32, (3, 64, 7, 9), "both", True, shapes={"x": sizes})


@on_hopper
def test_it_serves_a_range_of_sizes_from_its_file(place, tmp_path, monkeypatch):
    choosing(monkeypatch, lambda chains: chains[0], WgmmaChain)
    case = Case("ep", (2, 48, 5, 11), 104, 48, activations=("gelu", "none"), then="residual, last")
    sizes = (cs.Dim("n", max=4), 48, cs.Dim("h", min=4, max=20), cs.Dim("w", min=4, max=40))
    engine = compiled(place, case, channels_last(case, place), shapes={"x": sizes})
    assert chains_of(engine)
    engine.save(tmp_path / "chain")
    with place.options():
        loaded = cs.load(tmp_path / "chain", rebuild=False)
    for n, h, w in (1, 4, 4), (3, 11, 29):
        x = channels_last(case, place, (n, 48, h, w))
        assert_right(case, x, loaded(x))


def test_the_cost_model_chooses_it_for_a_narrow_mlp_on_many_pixels(monkeypatch):
    monkeypatch.undo()
    case = Case("ep", (16, 128, 64, 64), 512, 128, activations=("gelu", "none"), then="residual, last")
    assert families(case) == [WgmmaChain.name]
