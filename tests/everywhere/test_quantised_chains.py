"""Chains and pooled stems in 8 bits, against the separate steps that the CPU runs."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import convsmith as cs
from convsmith.kernels.chain.chain import Chain
from convsmith.kernels.chain.sm90.mainloop import WgmmaChain
from convsmith.kernels.direct.stem.pooled import PooledStem
from convsmith.kernels.gemm.sm90.fused import WgmmaFused
from tests.everywhere.test_chains import choosing, longest_chains  # noqa: F401
from tests.everywhere.test_wgmma_chains import on_hopper, rows_for
from tests.models import noise, onnx_model
from tests.networks import Function
from tests.places import CPU, EMULATORS, GPUS, on
from tests.quantised import quantised_by_onnx_runtime

pytestmark = pytest.mark.usefixtures("small_gpus", "longest_chains")

# After the first two, values are unsigned.
ACTIVATIONS = [torch.relu, functional.relu6, functional.hardswish, lambda x: x]


def layer(*arguments, **keywords):
    made = nn.Conv2d(*arguments, **keywords)
    nn.init.normal_(made.weight, std=2 * made.weight[0].numel() ** -0.5)
    return made


def unchained(channels):
    """A last layer that no chain takes, so that the one before it writes 8 bits."""
    return layer(channels, 8, 1, groups=2)


def launches_if_right(place, model, x, family, **keywords):
    """A float32 that rounds otherwise moves a rare value by one step. Quantising itself costs a hundred times that."""
    with CPU.options():
        wanted = cs.compile(model, x, **keywords)(x)
    with place.options(tune="estimate"):
        engine = cs.compile(model, x, **keywords)
    for got, each in zip(*(r if isinstance(r, tuple) else [r] for r in (engine(x), wanted)), strict=True):
        assert np.mean(np.abs(got - each) > 1e-4 * np.abs(each).max()) < 0.02
    return [launch for launch in engine.explain().launches if launch.family == family.name]


def calibrated_launches(place, forward, layers, shape, family, dtype="int8"):
    x = noise(*shape)
    module = Function(forward, *layers).requires_grad_(False)
    return launches_if_right(place, module, x, family, dtype=dtype, calibration=[x])


@pytest.fixture
def pick(seed, monkeypatch):
    torch.manual_seed(seed)
    monkeypatch.setenv("CONVSMITH_EMULATOR_SEED", str(seed))
    return random.Random(seed).choice


@on([*EMULATORS, *GPUS])
@pytest.mark.in_turns
def test_an_inverted_residual_or_a_part_of_one(place, seed, pick, monkeypatch):
    choosing(monkeypatch, pick)
    kind, channels = ("edp", "ed", "dp", "ep")[seed % 4], pick([8, 16, 24, 40, 10])
    hidden, filters = pick([24, 48, 88]) if "e" in kind else channels, pick([channels, 24, 6])
    taps, stride, (first, second) = pick([3, 3, 5]), pick([1, 1, 2]), (pick(ACTIVATIONS), pick(ACTIVATIONS))

    def forward(x, expand, depthwise, project, last):
        y = first(expand(x)) if "e" in kind else x
        y = second(depthwise(y)) if "d" in kind else y
        y = project(y) if "p" in kind else y
        return last(y + x if y.shape == x.shape else y)

    layers = layer(channels, hidden, 1), layer(hidden, hidden, taps, stride, taps // 2, groups=hidden)
    layers += layer(hidden, filters, 1), unchained(filters if "p" in kind else hidden)
    dtype = "float8_e4m3fn" if place.arch in ("sm_90", None) and seed % 3 != 1 else "int8"
    (launch,) = calibrated_launches(place, forward, layers, (2, channels, pick([5, 12]), pick([7, 30])), Chain, dtype)
    for letter, role in zip("edp", ("EXPANSION", "DEPTHWISE", "PROJECTION"), strict=True):
        assert (f"HAS_{role} = true" in launch.source) == (letter in kind)


def bottlenecks(pick, narrow, wide, window):
    """Layers read the shortcut and the sum too, so both have 8 bits. Each may be signed or not."""
    activations = [pick(ACTIVATIONS) for _ in range(4)]

    def forward(x, first, lead, widen, project, after_sum, after_projection):
        shortcut = activations[0](first(x))
        total = activations[1](widen(activations[2](lead(x)) if window else x) + shortcut)
        projected = activations[3](project(total))
        return after_sum(total), after_sum(shortcut), after_projection(projected)

    channels = pick([48, 64, 128, 144]) if window else narrow
    lead = layer(channels, narrow, *window) if window else nn.Identity()
    first = layer(channels, wide, *(window or [1]), groups=2)
    return forward, (first, lead, layer(narrow, wide, 1), layer(wide, narrow, 1), unchained(wide), unchained(narrow))


@on([*EMULATORS[:2], *GPUS])
@pytest.mark.in_turns
def test_hidden_values_that_are_stored_too(place, pick, monkeypatch):
    choosing(monkeypatch, pick)
    forward, layers = bottlenecks(pick, narrow := pick([8, 24, 32]), pick([40, 64]), None)
    (launch,) = calibrated_launches(place, forward, layers, (2, narrow, 5, pick([7, 13])), Chain)
    assert "STORES_HIDDEN = true" in launch.source


@on_hopper
def test_a_bottleneck_on_hopper(place, seed, pick, monkeypatch):
    choosing(monkeypatch, pick, WgmmaChain)
    window = [(3, 1, 1), None, (3, 2, 1), ((1, 5), 1, (0, 2))][seed % 4]
    forward, layers = bottlenecks(pick, pick([16, 48, 64, 128]), pick([48, 128, 208]), window)
    shape = (2, layers[0].in_channels, rows_for(place, pick([5, 14])), pick([7, 31]))
    (launch,) = calibrated_launches(place, forward, layers, shape, WgmmaChain)
    assert launch.name.endswith("_led") == bool(window)


@pytest.mark.parametrize("family", [Chain, WgmmaChain])
@on_hopper
def test_a_model_with_zero_points(place, family, tmp_path, monkeypatch):
    choosing(monkeypatch, lambda chains: chains[0], family)
    model = onnx_model(
        """(float[2, 32, 9, 11] x) => (float[2, 8, 9, 11] y) {
            a = Conv<group = 2>(x, w0)
            b = Conv(a, w1, b1)
            c = HardSwish(b)
            d = Conv(c, w2)
            y = Conv<group = 2>(d, w3)
        }""",
        **{"w0": (32, 16, 1, 1), "w1": (80, 32, 1, 1), "b1": (80,), "w2": (48, 80, 1, 1), "w3": (8, 24, 1, 1)},
    )
    x = noise(2, 32, 9, 11) + 1
    assert launches_if_right(place, quantised_by_onnx_runtime(model, [x], tmp_path, per_channel=True), x, family)


@on_hopper
@pytest.mark.parametrize("channels", [3, 272])  # the wider filters are too long for the stem family
@pytest.mark.parametrize("factor", [1, -1])
def test_a_pool_comes_before_the_scales_only_if_none_is_negative(place, channels, factor):
    def forward(x, first, last):
        return last(functional.max_pool2d(first(x).relu() * factor, 2))

    torch.manual_seed(0)
    family, layers = PooledStem if channels == 3 else WgmmaFused, (layer(channels, 32, 3, 1, 1), unchained(32))
    launch = calibrated_launches(place, forward, layers, (2, channels, 12, 16), family)[0]
    assert f"POOLS_FIRST = {str(factor > 0).lower()}" in launch.source


@on([*EMULATORS, *GPUS])
@pytest.mark.in_turns
def test_a_stem_widens_pixels_of_three_bytes(place, seed, pick):
    taps, stride, dtype = pick([3, 5, 7, 8]), pick([1, 2, 2, 3]), pick([np.int8, np.uint8])
    generator, padding = np.random.default_rng(seed), pick(range(taps))
    x = generator.integers(256, size=(2, pick([9, 21]), 4 * pick([3, 17]), 3), dtype=np.uint8).astype(dtype)
    weight = generator.integers(-128, 128, (24, taps, taps, 3), dtype=np.int8)
    keywords = {"stride": stride, "padding": padding, "layout": "NHWC"}
    with place.options(family="stem"):
        (launch,) = cs.explain(cs.conv2d, x, weight, **keywords).launches
        got = place.conv2d(x, weight, **keywords)
    assert "Patch = WidenedSmemTile" in launch.source
    np.testing.assert_array_equal(got, CPU.conv2d(x, weight, **keywords))
