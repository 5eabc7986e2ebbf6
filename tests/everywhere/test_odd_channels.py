"""Networks whose inner layers have channels that are no whole vectors."""

import pytest
import torch
from torch import nn

import convsmith as cs
from convsmith.bench.networks import enliven
from convsmith.engine.runners.host import HostRunner
from tests.networks import Function, block, error_of
from tests.places import EMULATORS, GPUS, on


def channels_of(engine):
    return [int(step.result.split("x")[1]) for step in engine.explain().steps if step.kind == "conv"]


def layers(x, enter, depthwise, expand, reduce, up, pooled, leave):
    y = depthwise(enter(x))
    return leave(pooled(up(y + reduce(expand(y)))).softmax(1))


@on([*EMULATORS[1:], GPUS[-1]])
@pytest.mark.parametrize(("dtype", "tolerance", "wanted"), [("float16", 0.03, (16, 24)), ("float32", 1e-4, (16, 20))])
def test_values_between_convolutions_are_padded(place, dtype, tolerance, wanted, monkeypatch):
    monkeypatch.setattr("convsmith.graph.passes.odd_channels._LEAST_GAIN", 10)  # these layers are too small to gain
    torch.manual_seed(0)
    parts = (block(8, 13, activation=nn.Sigmoid), block(13, 13, 3, groups=13), block(13, 19, 3), block(19, 13))
    module = Function(layers, *parts, nn.ConvTranspose2d(13, 19, 2, 2), nn.Conv2d(19, 7, 1), nn.Conv2d(7, 5, 1))
    module = enliven(module, x := torch.randn(2, 8, 5, 6))
    with place.options(), torch.no_grad():
        engine = cs.compile(module, x, dtype=dtype)
        assert error_of(engine(x), module(x)) < tolerance
    narrow, wide = wanted
    assert channels_of(engine) == [
        narrow,
        narrow,
        wide,
        narrow,
        wide,
        7,
        5,
    ]  # a softmax and the caller see the last two


@on([EMULATORS[-1], GPUS[-1]])
def test_an_infinite_input_does_not_spread_through_the_added_channels(place, monkeypatch):
    monkeypatch.setattr("convsmith.graph.passes.odd_channels._LEAST_GAIN", 10)
    module, x = nn.Sequential(nn.Conv2d(8, 5, 1), nn.ReLU6(), nn.Conv2d(5, 8, 1)).eval(), torch.randn(1, 8, 3, 3)
    x[0, 0, 1, 1] = torch.inf
    with place.options(), torch.no_grad():
        engine = cs.compile(module, x)
        torch.testing.assert_close(engine(x), module(x))
    assert channels_of(engine) == [8, 8]


def test_a_large_layer_then_copies_nothing(monkeypatch):
    monkeypatch.setattr(HostRunner, "load", lambda *_: None)  # as nothing is run
    module = nn.Sequential(block(64, 255), block(255, 255, 3), block(255, 64)).eval().half()
    with EMULATORS[-1].options():
        engine = cs.compile(module, torch.empty(32, 64, 20, 20).half().to(memory_format=torch.channels_last))
    assert [launch.family for launch in engine.explain().launches] == ["wgmma"] * 3


@on([*EMULATORS, *GPUS])
@pytest.mark.parametrize("channels", [13, 45])
@pytest.mark.in_turns
def test_a_layer_that_pads_its_input_does_not_copy_its_weight(place, channels):
    module, x = nn.Conv2d(channels, 32, 3).half().eval(), torch.randn(2, channels, 9, 8).half()
    family = "wgmma" if place.arch in ("sm_90", None) else "mma"
    with place.options(family=family, config={"relayout": "both"}), torch.no_grad():
        engine = cs.compile(module, x)
        assert error_of(engine(x).float(), module.float()(x.float())) < 2e-3
    copy, layer, *_ = engine.explain().launches
    assert "weight" not in copy.name
    assert layer.family == family


@on([EMULATORS[0], EMULATORS[-1], GPUS[-1]])
def test_long_rows_begin_on_sectors(place):
    torch.manual_seed(0)
    parts = block(8, 136), block(136, 136, 3, groups=17), block(136, 136), nn.Conv2d(136, 8, 1)
    module = Function(lambda x, a, b, c, d: d((y := a(x)) + c(b(y))), *parts)
    module = enliven(module, x := torch.randn(2, 8, 5, 6))
    with place.options(family="mma"), torch.no_grad():
        engine = cs.compile(module, x, dtype="float16")
        assert error_of(engine(x), module(x)) < 5e-3
    layers = [step.problem for step in engine._programs.latest.program.steps if step.label.kind == "conv"]
    assert [layer.output.strides[-1] for layer in layers[:3]] == [144] * 3
    assert [layer.weight.strides[0] for layer in layers[2:]] == [144] * 2
