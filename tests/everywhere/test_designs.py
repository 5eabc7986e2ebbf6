"""Particular ways of running a problem, forced by a config: fillers, relayouts, parts, split-K and wgmma's."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import convsmith as cs
from convsmith.kernels.transforms import split_batch
from convsmith.settings import Options
from convsmith.spec.target import TARGETS
from convsmith.tuning.select import rank
from tests.cases import NCHW, ONE
from tests.harness import Case, Run
from tests.places import EMULATORS, GPUS, on


@on(EMULATORS + GPUS)
@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize(
    ("family", "channels", "groups", "taps", "stride"),
    [
        *[("stem", 3, 1, 7, 2), ("stem", 3, 1, 3, 1), ("stem", 1, 1, 5, 2), ("stem", 4, 4, 3, 1), ("stem", 5, 2, 3, 1)],
        *[("depthwise", 2, 6, 3, 1), ("filter", 1, 3, 5, 1), ("mma", 37, 2, 3, 1)],
    ],
)
@pytest.mark.in_turns
def test_what_fills_up_a_vector_or_a_step_spreads_nothing(place, family, channels, groups, taps, stride, value):
    """A zero weight would turn a neighbour's NaN, or the window's own infinity, into a NaN."""
    x = np.ones((1, channels * groups, 17, 21), np.float16)
    x[0, 0, 8, 8] = x[0, -1, 3, 13] = value
    w = np.ones((3 * groups, channels, taps, taps), np.float16)
    expected = torch.conv2d(torch.tensor(x).double(), torch.tensor(w).double(), None, stride, groups=groups)
    with cs.options(family=family, config={"relayout": "both"} if family == "mma" else {}):
        np.testing.assert_array_equal(place.conv2d(x, w, stride=stride, groups=groups), expected)


ROWS = {
    "a word begins ahead of each window": Case((2, 3, 9, 72), (9, 7, 7), (2, 2), ((3, 3), (3, 3))),
    "a word ends behind it": Case((2, 3, 9, 68), (9, 5, 5), (2, 2), ((2, 2), (2, 1)), flip=True),
    "whole words": Case((2, 1, 9, 70), (9, 2, 6), (1, 2), ((0, 0), (4, 0)), (3, 1)),
    "bytes": Case((2, 3, 9, 144), (9, 3, 7), (2, 4), ((1, 1), (1, 3)), dtype="int8"),
    "pairs of bytes": Case((2, 2, 9, 72), (9, 3, 3), (2, 2), ((1, 1), (1, 1)), dtype="float8_e4m3fn"),
    "wgrad": Case((2, 3, 9, 72), (9, 7, 7), (2, 2), ((3, 3), (3, 3)), direction="wgrad"),
}


@pytest.mark.usefixtures("small_gpus")
@on([EMULATORS[0], EMULATORS[-1], *GPUS])
@pytest.mark.parametrize("name", ROWS)
def test_dense_rows_come_in_vectors(place, name):
    run, options = Run(ROWS[name], place), {"family": "stem", "config": {"tile_w": 16, "schedule": "ahead"}}
    assert "Patch = RowSmemTile<" in run.explain(**options).launches[0].source
    run.check(**options)


@on(EMULATORS + GPUS)
@pytest.mark.parametrize(("taps", "padding"), [(7, 3), (5, 2), (4, 1)])
def test_the_neighbours_in_a_row_spread_nothing(place, taps, padding):
    x = np.ones((1, 17, 40, 3), np.float16).transpose(0, 3, 1, 2)
    x[0, 2, 2, 10], x[0, 2, 8, 21], x[0, 0, 14, 14], x[0, 0, 14, 31], x[0, 2, 5, 39] = [np.nan] * 5
    w = np.ones((4, 3, taps, taps), np.float16)
    expected = torch.conv2d(torch.tensor(x).double(), torch.tensor(w).double(), None, 2, padding)
    with cs.options(family="stem"):
        np.testing.assert_array_equal(place.conv2d(x, w, stride=2, padding=padding), expected)


@on(EMULATORS + GPUS)
@pytest.mark.parametrize("taps", [(7, 7), (2, 12)])
def test_the_zeros_off_a_band_spread_nothing(place, taps):
    random = np.random.default_rng(0)
    x, w = (random.integers(-2, 3, shape).astype(np.float16) for shape in ((1, 9, 17, 30), (9, 1, *taps)))
    x[0, 0, 8, 8], x[0, 3, 3, 13], x[0, 8, 9, 29], w[5, 0, 1, 2] = np.nan, np.inf, -np.inf, np.inf
    expected = torch.conv2d(torch.tensor(x).double(), torch.tensor(w).double(), groups=9)
    with cs.options(family="banded"):
        np.testing.assert_array_equal(place.conv2d(x, w, groups=9), expected)


PLANES = Case((3, 40, 10, 12), (44, 1, 1), bias=True, epilogue="residual", dtype="float32", styles=NCHW)
FILTERS = Case((2, 72, 7, 9), (20, 3, 3), (2, 1), ONE, groups=2, dtype="float32", direction="dgrad")
# A case and its family, and then the elements that one load takes along the rows of A and of B. Zero stands for an
# operand whose loads run along the reduction.
MN_MAJOR = {
    "float32 planes": (PLANES, "simt", 4, 0),
    "pairs of pixels": (replace(PLANES, x=(3, 40, 7, 6), groups=2), "simt", 2, 0),
    "an odd plane": (replace(PLANES, x=(3, 40, 7, 7)), "simt", 0, 0),
    "strided planes": (replace(PLANES, stride=(1, 2)), "simt", 0, 0),
    "padded planes": (replace(PLANES, padding=((1, 1), (0, 0))), "simt", 0, 0),
    "float64 volumes": (Case((2, 9, 3, 5, 4), (10, 1, 1, 1), dtype="float64", styles=NCHW), "simt", 2, 0),
    "converted planes": (replace(PLANES, dtype="float16"), "simt", 4, 0),
    "filters": (FILTERS, "simt", 0, 4),
    "planes and filters": (replace(PLANES, bias=False, direction="dgrad"), "simt", 4, 4),
    "float16 planes": (replace(PLANES, dtype="float16"), "mma", 8, 0),
    "half vectors of float16": (replace(PLANES, x=(3, 37, 14, 14), dtype="float16"), "mma", 4, 0),
}


@on(EMULATORS + GPUS)
@pytest.mark.parametrize("name", MN_MAJOR)
@pytest.mark.in_turns
def test_mn_major_operands_come_in_vectors(place, name):
    """No tile divides the pixels. The threads of simt's first two tiles do not cover a whole number of lines."""
    case, family, *vectors = MN_MAJOR[name]
    run = Run(case, place)
    for tile_m, tile_n in ((192, 64), (96, 128), (64, 64)) if family == "simt" else ((128, 32), (32, 64)):
        options = {"family": family, "config": {"tile_m": tile_m, "tile_n": tile_n, "relayout": "none"}}
        if case.dtype == "float64" and tile_m != 64:
            continue  # its accumulators would not fit the registers
        source = run.explain(**options).launches[0].source
        for operand, vector in zip("AB", vectors, strict=True):
            assert (f"{operand}_TRANSPOSED = true" in source) == bool(vector)
            assert not vector or f"{operand}_VECTOR = {vector}" in source
        run.check(**options)


HALF_PLANES = replace(PLANES, dtype="float16")
# A case, and the pixels that its result can take in one store.
PLANAR_RESULTS = {
    "float16": (HALF_PLANES, 8),
    "half vectors": (replace(HALF_PLANES, x=(3, 40, 14, 14)), 4),
    "pairs under a 3x3 filter": (replace(HALF_PLANES, x=(3, 16, 9, 8), w=(20, 3, 3), groups=2), 2),
    "float16 accumulators": (replace(HALF_PLANES, precision="half"), 8),
    "tf32": (replace(PLANES, precision="tf32"), 4),
    "int8": (replace(PLANES, dtype="int8", bias=False, epilogue="none"), 4),
}


@on([EMULATORS[1], GPUS[1]])
@pytest.mark.parametrize("name", PLANAR_RESULTS)
@pytest.mark.in_turns
def test_mma_stores_planes_in_vectors(place, name):
    """A lane holds two, four, six or eight rows, which bounds the matrix that the lanes transpose."""
    case, vector = PLANAR_RESULTS[name]
    run = Run(case, place)
    for tile_m, warp_m in ((32, 16), (64, 32), (96, 48), (128, 64)):
        options = {"family": "mma", "config": {"tile_m": tile_m, "warp_m": warp_m, "split_k": 1}}
        assert f"Y_PIXEL_VECTOR = {vector}" in run.explain(**options).launches[-1].source
        run.check(**options)


@on([EMULATORS[-1], GPUS[-1]])
def test_winograd_keeps_infinities_and_large_values(place):
    """Its transforms would give NaN for the first, and overflow on the second."""
    random = np.random.default_rng(0)
    x, w = (random.integers(1, 3, shape).astype(np.float32) for shape in ((2, 5, 9, 12), (7, 5, 3, 3)))
    x[0, 0, 4, 4], x[0, 3, 0, 11], x[1, 2, 8, 1], x[1, 4, 2:4, 8] = np.nan, np.inf, -np.inf, (2.0**127, -(2.0**127))
    w[:, 4] = 1 / 2**100
    expected = torch.conv2d(torch.tensor(x).double(), torch.tensor(w).double(), padding=1)
    with cs.options(family="winograd"):
        got = place.conv2d(x, w, padding=1)
    np.testing.assert_allclose(got, expected, atol=2.0**27 * 1e-6)
    np.testing.assert_array_equal(got[0], expected[0].float())


@on([EMULATORS[-1], GPUS[-1]])
def test_winograd_runs_a_batch_in_slices(place):
    case = Case((6, 5, 7, 9), (10, 3, 3), padding=ONE, bias=True, epilogue="residual", dtype="float32")
    run = Run(replace(case, styles=("nchw", "nchw", "nchw")), place)
    assert len(run.explain(family="winograd", config={"slices": 3, "split_k": 1}).launches) == 9
    run.check(family="winograd", config={"slices": 3})


def test_only_tuning_chooses_winograd():
    x, w = cs.symbol((32, 256, 14, 14), "float32"), cs.symbol((256, 256, 3, 3), "float32")
    with cs.options(arch="sm_90", tune="estimate"):
        report = cs.explain(cs.conv2d, x, w, padding=1)
    ranking = rank(report.subject[0], TARGETS["sm_90"], Options())
    assert (ranking.choices[0].family, ranking.untuned().family) == ("winograd", "simt")
    assert "winograd" in {each.family for each in ranking.candidates("quick")}


@on(EMULATORS + GPUS)
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize(("size", "style"), [((4, 6), "nchw"), ((7, 7), "nchw"), ((3, 6), "odd"), ((5, 4), "reversed")])
@pytest.mark.in_turns
def test_relayout(place, dtype, size, style):
    run = Run(
        Case((2, 42, *size), (10, 3, 2), padding=((1, 1), (0, 1)), groups=2, dtype=dtype, styles=(style,) * 3), place
    )
    for relayout, what in (("input", "input"), ("weight", "weight"), ("both", "input_and_weight")):
        options = {"family": "simt", "config": {"relayout": relayout, "split_k": 2}}
        assert run.explain(**options).launches[0].name.startswith(f"relayout_{what}_f")
        run.check(**options)


@pytest.mark.usefixtures("small_gpus")
@on([EMULATORS[1], GPUS[1]])
@pytest.mark.parametrize("config", [{"relayout": "none", "split_k": 1}, {"relayout": "both", "split_k": 2}], ids=str)
def test_a_batch_in_parts(place, config, monkeypatch):
    monkeypatch.setattr(split_batch, "needs_wide_offsets", lambda problem: problem.input.shape[0] > 2)
    run = Run(Case((5, 11, 5, 7), (9, 3, 3), bias=True, epilogue="broadcast", styles=("nchw",) * 3), place)
    assert sum("fprop" in launch.name for launch in run.explain(family="mma", config=config).launches) == 3
    run.check(family="mma", config=config)


@pytest.mark.usefixtures("small_gpus")
@on([EMULATORS[-1], GPUS[-1]])
@pytest.mark.parametrize("style", ["nchw", "nhwc"])
@pytest.mark.parametrize(
    "config",
    [
        {"schedule": "pingpong", "tile_m": 48, "tile_n": 64},
        {"schedule": "halve_m", "tile_m": 224},
        {"schedule": "single", "tile_m": 208, "tile_n": 64},
        {"schedule": "halve_n", "tile_m": 64, "split_k": 2},
    ],
    ids=lambda config: "-".join(map(str, config.values())),
)
def test_wgmma_reads_planes(place, style, config):
    case = Case(
        (40 if place.device == "cuda" else 2, 136, 12, 22), (131, 1, 1), bias=True, styles=("nchw", "nchw", style)
    )
    run, options = Run(case, place), {"family": "wgmma", "config": config | {"load": "planar"}}
    assert len(run.explain(**options).launches) == 1
    run.check(**options)


@on(EMULATORS + GPUS)
@pytest.mark.parametrize(("family", "split_k"), [("simt", 3), ("mma", 4), ("mma", 1000)])
def test_split_k_through_a_workspace(place, family, split_k):
    run = Run(Case((2, 48, 5, 6), (36, 3, 3), groups=2, bias=True, epilogue="residual"), place)
    report = run.explain(family=family, config={"split_k": split_k})
    assert report.launches[-1].name.startswith("splitk_reduce")
    assert report.workspace_bytes > 0
    run.check(family=family, config={"split_k": split_k})


@pytest.mark.usefixtures("small_gpus")
@on([EMULATORS[-1], GPUS[-1]])
@pytest.mark.parametrize(("load", "channels"), [("im2col", 136), ("patch", 136), ("im2col", 144), ("patch", 160)])
@pytest.mark.parametrize(
    "config",
    [
        {"schedule": "pingpong", "tile_m": 16, "keep_filters": True},
        {"schedule": "pingpong", "tile_m": 48, "tile_n": 128, "keep_filters": False},
        {"schedule": "halve_m", "tile_m": 96, "blocks_per_sm": 2},
        {"schedule": "halve_n", "tile_m": 112, "tile_n": 256},
        {"schedule": "single", "tile_m": 256, "store": "staged", "split_k": 1},
        {"schedule": "single", "tile_m": 48, "split_k": 3},
        {"schedule": "halve_m", "tile_m": 96, "split_k": 2},
        {"schedule": "single", "tile_m": 32, "store": "tma", "split_k": 1, "one_tile": True},
    ],
    ids=lambda config: "-".join(map(str, config.values())),
)
def test_each_wgmma_design(place, load, channels, config):
    images = 40 if place.device == "cuda" else 2  # several tiles to a block
    run = Run(
        Case((images, channels, 13, 18), (136, 2, 2), padding=((1, 0), (0, 1)), bias=True, epilogue="relu"), place
    )
    run.check(family="wgmma", config=config | {"load": load})
    if "split_k" not in config:
        run.check(family="wgmma", config=config | {"load": load, "store": "threads"})


@pytest.mark.usefixtures("small_gpus")
@on([EMULATORS[-1], GPUS[-1]])
@pytest.mark.parametrize(
    "config",
    [
        {"schedule": "pingpong", "tile_m": 48, "tile_n": 128, "load": "im2col"},
        {"schedule": "halve_m", "tile_m": 160, "tile_n": 64, "load": "patch"},
        {"schedule": "single", "tile_m": 208, "tile_n": 64, "load": "im2col"},
        {"schedule": "halve_n", "tile_m": 80, "tile_n": 256, "load": "im2col"},
    ],
    ids=lambda config: "-".join(map(str, config.values())),
)
@pytest.mark.parametrize("epilogue", ["residual", "two residuals"])
def test_wgmma_loads_residuals_by_tma(place, config, epilogue):
    shape = (90 if place.device == "cuda" else 2, 16, 13, 21)
    case = Case(shape, (264, 2, 1), bias=True, epilogue=epilogue)
    Run(case, place).check(family="wgmma", config={**config, "store": "tma"})


@pytest.mark.usefixtures("small_gpus")
@on([EMULATORS[-1], GPUS[-1]])
@pytest.mark.parametrize("precision", ["tf32", "tf32x3"])
def test_wgmma_loads_two_residuals_of_32_bits(place, precision):
    """tf32x3 adds transform warps, which must not be taken for a warpgroup that has residuals."""
    shape = (40 if place.device == "cuda" else 2, 16, 13, 21)
    case = Case(shape, (72, 1, 1), dtype="float32", precision=precision, epilogue="two residuals")
    Run(case, place).check(family="wgmma", config={"tile_m": 48, "tile_n": 64, "store": "tma"})
