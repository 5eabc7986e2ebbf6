"""Convolution in three dimensions: every family that takes a depth, in each direction, against float64."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import convsmith as cs
from convsmith.spec.conv import DIRECTIONS
from convsmith.spec.tensor import channels_last, dense_strides
from tests.cases import ALL, VOLUME_CASES, accepts, random_case, random_config, turn_of
from tests.harness import Case, Run
from tests.places import CPU, EMULATORS, GPUS, marks_of, on

FAMILIES = ("wgmma", "mma", "simt", "stem", "depthwise", "filter")
hopper = on([EMULATORS[-1], GPUS[-1]])


def _runs():
    """A GPU runs everything. In the emulator each family takes one direction of a case, and they take turns."""
    for name, case in VOLUME_CASES.items():
        for index, family in enumerate(FAMILIES):
            turn = turn_of(name) + index
            emulated = EMULATORS[-1 if family == "wgmma" else turn % 2], DIRECTIONS[turn % 3]
            for place, direction in (emulated, *((gpu, each) for gpu in GPUS for each in DIRECTIONS)):
                if accepts(family, own := replace(case, direction=direction), place.arch):
                    yield pytest.param(
                        place, family, own, id=f"{place}-{family}-{direction}-{name}", marks=marks_of(place)
                    )


@pytest.mark.parametrize(("place", "family", "case"), _runs())
def test_listed_case(place, family, case):
    run = Run(case, place)
    assert run.explain(family=family).launches[0].family == family
    run.check(family=family)


@pytest.mark.usefixtures("small_gpus")
@pytest.mark.parametrize(
    ("place", "family"),
    [
        pytest.param(place, family, id=f"{place}-{family}", marks=marks_of(place))
        for place in (*EMULATORS, *GPUS)
        for family in FAMILIES
        if accepts(family, VOLUME_CASES["depthwise" if family in ("depthwise", "filter") else "causal"], place.arch)
    ],
)
@pytest.mark.in_turns
def test_random_case_with_a_random_config(place, family, seed, monkeypatch):
    monkeypatch.setenv("CONVSMITH_EMULATOR_SEED", str(seed))
    direction = DIRECTIONS[seed % (2 if family == "filter" else 3)]
    run = Run(random_case(seed, family, place.arch, direction, dims=3), place, seed)
    run.check(family=family, config=random_config(run, family, seed))


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("name", VOLUME_CASES)
def test_listed_case_on_the_cpu(name, direction):
    Run(replace(VOLUME_CASES[name], direction=direction), CPU).check()


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_random_case_on_the_cpu(direction, seed):
    for number in range(4 * seed, 4 * seed + 4):
        Run(random_case(number, direction=direction, dims=3), CPU, number).check()


@hopper
@pytest.mark.usefixtures("small_gpus")
def test_a_border_that_copies_the_image_runs_on_wgmma(place, seed, monkeypatch):
    """Images both smaller and larger than a tile, rows of each swizzle, and tf32x3, whose stages hold two copies."""
    random = np.random.default_rng(seed)
    mode, dims = ("replicate", "reflect")[seed % 2], 2 + seed // 2 % 2
    taps, dilation = random.integers(1, (4, 4, 6))[-dims:], random.integers(1, 3, dims)
    widest = (taps - 1) * dilation // (2 if mode == "reflect" else 1)
    sides = (taps - 1) * dilation + random.integers(1, (3, 22, 22))[-dims:]
    dtype, precision = ("float32", "tf32x3") if seed % 3 == 2 else ("float16", "full")
    case = Case(
        (2, (16, 32, 80)[seed % 3], *sides.tolist()),
        (24, *taps.tolist()),
        padding=tuple((int(most), int(random.integers(most + 1)))[:: random.choice((1, -1))] for most in widest),
        dilation=tuple(dilation.tolist()),
        padding_mode=mode,
        dtype=dtype,
        precision=precision,
    )
    monkeypatch.setenv("CONVSMITH_EMULATOR_SEED", str(seed))
    run = Run(case, place, seed)
    run.check(family="wgmma", config=random_config(run, "wgmma", seed, load="patch"))


@hopper
@pytest.mark.usefixtures("small_gpus")
@pytest.mark.parametrize("direction", ["fprop", "wgrad"])
def test_a_border_runs_on_wgmma_at_any_stride(place, direction, seed, monkeypatch):
    random = np.random.default_rng(seed)
    mode, dims, groups = ("replicate", "reflect", "circular")[seed % 3], 3 - seed // 2 % 2, 1 + seed % 2
    taps, dilation = random.integers(1, (4, 4, 5))[-dims:], random.integers(1, 3, dims)
    sides = (taps - 1) * dilation + random.integers(2, (4, 12, 14))[-dims:]
    case = Case(
        (2, groups * int(random.choice((16, 32, 80))), *sides.tolist()),
        (groups * 24, *taps.tolist()),
        tuple(random.integers(1, 4, dims).tolist()),
        tuple((int(random.integers(1, min(side, 4))), int(random.integers(min(side, 4)))) for side in sides),
        tuple(dilation.tolist()),
        groups,
        mode,
        direction=direction,
    )
    monkeypatch.setenv("CONVSMITH_EMULATOR_SEED", str(seed))
    run = Run(case, place, seed)
    config = random_config(run, "wgmma", seed, **({"load": "im2col"} if direction == "fprop" else {}))
    assert config is not None
    run.check(family="wgmma", config=config)


@on([CPU, EMULATORS[-1], GPUS[-1]])
@pytest.mark.parametrize(("channels", "groups"), [(1, 1), (16, 1), (16, 16)])
def test_a_nan_reaches_just_the_outputs_whose_window_holds_it(place, channels, groups):
    x, w = np.ones((1, 7, 6, 9, channels), "float16"), np.ones((16, 3, 3, 3, channels // groups), "float16")
    x[0, 4, 0, 5] = np.nan
    with place.options():
        y = cs.conv3d(x, w, padding=1, groups=groups, layout="NDHWC")
    wanted = np.zeros(y.shape, bool)
    wanted[0, 3:6, :2, 4:7] = True
    np.testing.assert_array_equal(np.isnan(y), wanted)


def report_of(x_shape, w_shape, last=True, **keywords):
    def symbol(shape):
        return cs.symbol(shape, "float16", dense_strides(shape, channels_last(5) if last else None))

    with cs.options(arch="sm_90", tune="estimate"):
        return cs.explain(cs.conv3d, symbol(x_shape), symbol(w_shape), **keywords)


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "last", "keywords", "kernel"),
    [
        ((8, 64, 16, 56, 56), (144, 64, 1, 3, 3), True, {"padding": (0, 1, 1)}, ["RANK = 2", "R = 3"]),
        ((8, 256, 8, 14, 14), (256, 256, 3, 1, 1), True, {"padding": (1, 0, 0)}, ["RANK = 2", "R = 3", "S = 1"]),
        ((4096, 3, 2, 14, 14), (1280, 3, 2, 14, 14), False, {"stride": (2, 14, 14)}, ["RANK = 2", "C = 1176"]),
        ((1, 128, 9, 64, 64), (128, 128, 3, 3, 3), True, {"padding": ALL, "padding_mode": "replicate"}, ["RANK = 3"]),
        ((1, 128, 129, 720, 1280), (128, 128, 3, 3, 3), True, {"padding": ((2, 0), (1, 1), (1, 1))}, ["Offset = i64"]),
    ],
)
def test_video_layers_are_one_wgmma_launch_with_no_workspace(x_shape, w_shape, last, keywords, kernel):
    report = report_of(x_shape, w_shape, last, **keywords)
    assert ([launch.family for launch in report.launches], report.workspace_bytes) == (["wgmma"], 0)
    assert [entry for entry in kernel if f" {entry};" not in report.launches[0].source] == []


def test_volumes_first_take_one_copy_of_the_operands_at_most():
    x_shape, w_shape = (2, 128, 32, 32, 32), (128, 128, 3, 3, 3)
    assert (
        0 < report_of(x_shape, w_shape, False, padding=1).workspace_bytes <= 2 * (np.prod(x_shape) + np.prod(w_shape))
    )


@pytest.mark.parametrize("dims", [1, 3])
def test_the_gradients_match_pytorchs(dims):
    x, w = torch.randn(2, 4, *(7, 6, 8)[:dims]).double(), torch.randn(6, 2, *(3, 2, 3)[:dims]).double()
    steps = (2, 1, 1, 2)
    dy = torch.randn_like(getattr(torch, f"conv{dims}d")(x, w, None, *steps))
    for name, arguments in ((f"conv{dims}d_input", (x.shape, w, dy)), (f"conv{dims}d_weight", (x, w.shape, dy))):
        ours, theirs = (getattr(module, name)(*arguments, *steps) for module in (cs, torch.nn.grad))
        torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize(
    ("x_shape", "keywords", "message"),
    [
        ((2, 4, 5), {}, "it must be N x C x D x H x W, or C x D x H x W for one image"),
        ((1, 2, 2, 5, 5), {}, "spans 3 along the depth"),
        ((1, 2, 5, 5, 5), {"stride": (1, 2)}, "or 3 of them"),
        ((1, 2, 5, 5, 5), {"padding": (1, 2)}, r"\(\(front, back\), \(top, bottom\), \(left, right\)\)"),
        ((1, 2, 5, 5, 5), {"layout": "NHWC"}, "one of 'NCDHW', 'NDHWC'"),
    ],
)
def test_bad_arguments_are_named(x_shape, keywords, message):
    with pytest.raises(cs.InvalidProblem, match=message):
        cs.conv3d(np.zeros(x_shape), np.zeros((4, 2, 3, 3, 3)), **keywords)
