"""dgrad, wgrad and transposed convolution: what they promise, and what other tools get wrong."""

import random
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch
from onnx import helper
from torch.nn import functional

import convsmith as cs
from convsmith.spec.conv import DIRECTIONS
from convsmith.tuning.select import Ranking
from tests.cases import ONE
from tests.harness import Case, Run
from tests.places import CPU, EMULATORS, GPUS, PLACES, marks_of, on

HOPPERS = [EMULATORS[-1], GPUS[-1]]


def call(place, operator, *arguments, options=None, **keywords):
    with place.options(**options or {}):
        return place.get(operator(*(place.put(a) if isinstance(a, np.ndarray) else a for a in arguments), **keywords))


def last(array):
    return np.ascontiguousarray(array.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)


@on(PLACES)
@pytest.mark.parametrize("direction", DIRECTIONS[1:])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.in_turns
def test_same_bits_each_run(place, direction, dtype, monkeypatch):
    x = (2, 64, 12, 12) if place.device == "emulator" else (32, 64, 32, 32)
    case = Case(
        x, (64, 3, 3), padding=((2, 2), (2, 2)), dilation=(2, 2), dtype=dtype, integers=False, direction=direction
    )
    run, results = Run(replace(case, out_dtype="float32"), place), set()
    for number in range(2 if place is CPU else 3):
        monkeypatch.setenv("CONVSMITH_EMULATOR_SEED", str(number))
        results.add(run().tobytes())
    assert len(results) == 1


@on(PLACES)
def test_an_empty_batch(place):
    x, w, g = np.ones((0, 3, 3, 3), "f2"), np.ones((3, 3, 3, 3), "f2"), np.ones((0, 3, 1, 1), "f2")
    assert call(place, cs.conv2d_input, x.shape, w, g).shape == x.shape
    assert call(place, cs.conv_transpose2d, g, w).shape == x.shape
    np.testing.assert_array_equal(call(place, cs.conv2d_weight, x, w.shape, g, options={"tune": "quick"}), 0 * w)
    with place.options():
        np.testing.assert_array_equal(cs.conv2d_weight(x, w.shape, g, epilogue=lambda dw: dw + 2 * w), 2 * w)
        assert not cs.explain(cs.conv2d_input, x.shape, w, g).launches


@on(PLACES)
def test_conv_transpose_heeds_auto_pad(place):
    x, w = np.arange(2, 6, dtype="f4").reshape(1, 1, 2, 2), np.arange(2, 11, dtype="f4").reshape(1, 1, 3, 3)
    node = helper.make_node("ConvTranspose", ["x", "w"], ["y"], auto_pad="SAME_UPPER")
    with place.options():
        (y,) = cs.onnx.Backend.run_node(node, [x, w], "CPU" if place is CPU else "CUDA")
    assert (
        y[0, 0].tolist()
        == call(place, cs.conv_transpose2d, x, w, padding="same")[0, 0].tolist()
        == [[49, 63], [91, 105]]
    )


@on(PLACES)
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_output_padding(place, dtype):
    y = call(place, cs.conv_transpose2d, np.ones((1, 16, 7, 7), dtype), np.ones((16, 3, 3, 3), dtype), None, 2, 1, 1)
    line = np.array([1, 2] * 6 + [1, 1])
    np.testing.assert_array_equal(y, np.broadcast_to(16 * np.outer(line, line), (1, 3, 14, 14)))


def _families(places):
    return [
        pytest.param(place, family, channels, groups, id=f"{place}-{family}-{channels}", marks=marks_of(place))
        for place in places
        for family, channels, groups in (
            *((family, 16, 1) for family in ("wgmma", "mma", "simt", "stem")),
            ("stem", 3, 1),
            ("depthwise", 4, 4),
        )
    ]


@pytest.mark.parametrize(("place", "family", "channels", "groups"), _families(HOPPERS))
def test_strided_dgrad_multiplies_no_inserted_zeros(place, family, channels, groups):
    """A zero would pass on a NaN: from a weight to the other phases, or from a gradient to beyond its window."""
    w, g = np.ones((channels, channels // groups, 3, 3), "f2"), np.ones((1, channels, 5, 5), "f2")
    w[:, :, 1, 1], g[0, :, 2, 3] = np.nan, np.nan
    dx = call(
        place, cs.conv2d_input, (1, channels, 9, 9), last(w), last(g), 2, 1, 1, groups, options={"family": family}
    )
    spoiled = np.zeros((9, 9), bool)
    spoiled[::2, ::2] = spoiled[3:6, 5:8] = True
    np.testing.assert_array_equal(np.isnan(dx[0]), np.broadcast_to(spoiled, dx.shape[1:]))


@pytest.mark.parametrize(("place", "family", "channels", "groups"), _families(HOPPERS))
def test_a_nan_reaches_only_the_weights_that_met_it(place, family, channels, groups):
    """Tiles overhang this result, and the windows of outputs that do not exist would hold the NaN at other taps."""
    x, g = np.ones((1, channels, 11, 13), "f2"), np.ones((1, channels, 9, 11), "f2")
    x[0, 0, -1, -1], shape = np.nan, (channels, channels // groups, 3, 3)
    expected = np.full(shape, 99.0)
    expected[: channels // groups, 0, 2, 2] = np.nan
    dw = call(place, cs.conv2d_weight, last(x), shape, last(g), groups=groups, options={"family": family})
    np.testing.assert_array_equal(dw, expected)


@on(PLACES)
def test_wgrad_sums_in_float32(place):
    """In float16 a sum of ones stops at 2048."""
    x = np.ones((3, 8, 40, 41), "f2")
    assert (call(place, cs.conv2d_weight, last(x), (8, 8, 1, 1), last(x), out_dtype="float32") == 4920).all()


@on([CPU, *HOPPERS])
@pytest.mark.parametrize(("direction", "stride"), [("fprop", 1), ("dgrad", 1), ("dgrad", 2), ("wgrad", 1)])
def test_a_bias_an_activation_a_residual_and_a_relu(place, direction, stride):
    """The emulator takes each choice once, and the others every combination."""
    run = Run(Case((1, 16, 6, 6), (16, 3, 3), (stride, stride), ONE, integers=False, direction=direction), place)
    shape, generator = run.case.shapes[2], np.random.default_rng(0)
    bias, residual = (generator.standard_normal(each).astype("f2") for each in ((1, shape[1], 1, 1), shape))
    sums = run.sums() + torch.from_numpy(bias).double()
    combinations = list(product(("relu", "sigmoid", "silu", "hardswish"), ("__add__", "__mul__"), (False, True)))
    for name, join, rectifies in combinations[:: 5 if place.device == "emulator" else 1]:

        def epilogue(y, module, other, name=name, join=join, rectifies=rectifies):
            joined = getattr(getattr(module, name)(y), join)(other)
            return module.relu(joined) if rectifies else joined

        b, other = place.put(bias), place.put(residual)
        run.keywords["epilogue"] = lambda y, b=b, other=other, epilogue=epilogue: epilogue(y + b, cs, other)
        np.testing.assert_allclose(run(), epilogue(sums, functional, torch.from_numpy(residual).double()), 2e-3, 1e-4)


@on(HOPPERS)
@pytest.mark.parametrize("family", ["wgmma", "mma", "simt"])
@pytest.mark.parametrize(("direction", "stride"), [("dgrad", 1), ("dgrad", 2), ("wgrad", 1)])
def test_split_k(place, family, direction, stride):
    run = Run(
        Case((2, 64, 16, 16), (128, 3, 3), (stride, stride), ONE, epilogue="residual", direction=direction), place
    )
    launches = run.explain(family=family, config={"split_k": 4}).launches
    assert max(launch.grid[1] for launch in launches) == 4
    run.check(family=family, config={"split_k": 4})


@on(HOPPERS)
@pytest.mark.usefixtures("small_gpus")
@pytest.mark.parametrize("schedule", ["single", "halve_m", "halve_n", "pingpong"])
@pytest.mark.parametrize("taps", [1, 3])
def test_a_persistent_block_takes_phases_in_turn(place, schedule, taps):
    case = Case((2, 128, 15, 16), (80, taps, taps), (2, 2), ((taps // 2,) * 2,) * 2, direction="dgrad")
    Run(case, place).check(family="wgmma", config={"schedule": schedule, "store": "threads", "tile_m": 32})


@on(HOPPERS)
@pytest.mark.parametrize(("tile_n", "warpgroups"), [(64, 1), (128, 1), (128, 2), (192, 3), (256, 2)])
@pytest.mark.parametrize(("split_k", "cluster"), [(1, 1), (3, 3), (6, 2)])
def test_each_way_to_divide_wgrad(place, tile_n, warpgroups, split_k, cluster):
    config = {"tile_n": tile_n, "warpgroups": warpgroups, "split_k": split_k, "cluster": cluster}
    run = Run(Case((3, 64, 13, 12), (72, 3, 3), padding=ONE, direction="wgrad"), place)
    assert len(run.explain(family="wgmma", config=config).launches) == 1 + (split_k > cluster)
    run.check(family="wgmma", config=config)


@on(HOPPERS)
@pytest.mark.parametrize(("filters", "groups", "swizzle"), [(256, 1, 4), (376, 1, 3), (512, 2, 4), (64, 1, 1)])
def test_wgrad_swizzles_its_tiles(place, filters, groups, swizzle):
    options = {"family": "wgmma", "config": {"tile_m": 64, "tile_n": 64, "split_k": 2, "cluster": 1}}
    run = Run(Case((1, 64 * groups, 12, 11), (filters, 3, 3), padding=ONE, groups=groups, direction="wgrad"), place)
    assert f"TILE_SWIZZLE = {swizzle};" in run.explain(**options).launches[0].source
    run.check(**options)


@pytest.mark.parametrize(("split_k", "cluster", "uses_pdl"), [(4, 1, False), (4, 2, True), (1, 1, True)])
def test_wgrad_goes_without_pdl_where_the_tiles_of_a_split_can_share_a_gpc(split_k, cluster, uses_pdl):
    run = Run(Case((3, 64, 13, 12), (72, 3, 3), padding=ONE, direction="wgrad"), EMULATORS[-1])
    first, *rest = run.explain(family="wgmma", config={"split_k": split_k, "cluster": cluster}).launches
    assert [first.dependent, *(each.dependent for each in rest)] == [uses_pdl] + [True] * (split_k > cluster)


def test_dgrad_reads_a_channels_last_weight_as_it_lies():
    for stride in (1, 2):
        run = Run(Case((32, 256, 14, 14), (256, 3, 3), (stride, stride), ONE, direction="dgrad"), EMULATORS[-1])
        assert [launch.name[:11] for launch in run.explain().launches] == ["wgmma_dgrad"]


@on([CPU, EMULATORS[0], *HOPPERS])
def test_a_decoder_as_one_engine(place):
    """A batch norm folds into a transposed weight, and the skip joins its epilogue."""
    generator = np.random.default_rng(0)
    x, skip, w, up, scale = (
        generator.standard_normal(s).astype("f4")
        for s in ((1, 16, 5, 6), (1, 16, 10, 11), (16, 8, 3, 3), (16, 3, 4, 4), 16)
    )

    def network(module, x, skip, w=w, up=up, scale=scale):
        y = module.conv_transpose2d(x, w, scale, 2, 1, (1, 0), 2)
        y = module.relu(module.batch_norm(y, scale, scale * scale + 1) + skip)
        return module.conv_transpose2d(y, up, stride=2, padding=1)

    with place.options():
        engine = cs.compile(lambda x, skip: network(cs, x, skip), x, skip)
        y = engine(x, skip)
    np.testing.assert_allclose(y, network(functional, *map(torch.from_numpy, (x, skip, w, up, scale))), 1e-4, 1e-3)
    assert [step.kind for step in engine.explain().steps if step.kind != "bridge"] == ["conv", "conv"]


@on([EMULATORS[0], *HOPPERS])
def test_a_narrow_dgrad_computes_its_phases_together(place, seed, monkeypatch):
    """Where two phases share an instruction, an infinite gradient must still reach only the inputs of its window."""
    pick = random.Random(seed).choice
    monkeypatch.setattr(Ranking, "untuned", lambda ranking: pick([c for c in ranking.choices if c.config.warp_h < 5]))
    channels, filters, stride = (3, 1, 4, 7)[seed % 4], pick([16, 32]), pick([(2, 2), (2, 2), (1, 2), (2, 1)])
    taps = (pick([3, 4, 7]), pick([2, 3, 4, 5, 6, 7]))
    shape, padding = (2, channels, pick(range(9, 20)), pick(range(9, 45))), [pick(range(each)) for each in taps]
    torch.manual_seed(seed)
    weight = torch.randint(1, 4, (filters, channels, *taps)).double()
    gradient = torch.randint_like(functional.conv2d(torch.zeros(shape).double(), weight, None, stride, padding), -2, 3)
    wanted = torch.nn.grad.conv2d_input(shape, weight, gradient, stride, padding)
    spoiled = torch.zeros_like(gradient)
    spoiled[1, 3, 1, 1], gradient[1, 3, 1, 1] = 1, np.inf
    wanted[torch.nn.grad.conv2d_input(shape, weight, spoiled, stride, padding) > 0] = np.inf
    arguments = (shape, last(weight.half().numpy()), last(gradient.half().numpy()), stride, padding)
    np.testing.assert_array_equal(call(place, cs.conv2d_input, *arguments, options={"family": "stem"}), wanted)
