"""The kernels that only 1-D layers take. The harness runs such a layer with a height of one."""

import random

import numpy as np
import pytest

import convsmith as cs
from tests.cases import NCHW, random_case, random_config
from tests.harness import Case, Run
from tests.places import EMULATORS, GPUS, on

hopper = on([EMULATORS[-1], GPUS[-1]])
ROW_TYPES = [("float16", "full"), ("bfloat16", "full"), ("float32", "tf32"), ("float16", "full"), ("float32", "tf32x3")]


@hopper
@pytest.mark.usefixtures("small_gpus")
def test_random_case_with_a_halo_along_the_row(place, seed, monkeypatch):
    monkeypatch.setenv("CONVSMITH_EMULATOR_SEED", str(seed))
    for number in range(100 * seed, 100 * seed + 100):
        run = Run(random_case(number, "wgmma", "sm_90", ("fprop", "dgrad")[seed % 2], dims=1), place, seed)
        if config := random_config(run, "wgmma", seed, load="row"):
            break
    run.check(family="wgmma", config=config or {"load": "row"})


@hopper
@pytest.mark.usefixtures("small_gpus")
def test_random_case_that_reads_ncw_where_it_lies(place, seed, monkeypatch):
    """Rows of each swizzle, each lead before the first window, and each kind of transform."""
    pick, (dtype, precision) = random.Random(seed).choice, ROW_TYPES[seed % len(ROW_TYPES)]
    monkeypatch.setenv("CONVSMITH_EMULATOR_SEED", str(seed))
    taps, dilation, groups, direction = pick((2, 3, 7)), pick((1, 1, 5)), pick((1, 1, 2)), pick(("fprop", "dgrad"))
    mode = pick(("zeros", "reflect")) if direction == "fprop" else "zeros"
    span = (taps - 1) * dilation
    before = pick(range(span // 2 + 1)) if mode == "reflect" else pick(range(span + 1))
    after = pick(range(span // 2 + 1)) if direction == "fprop" else span - before
    case = Case(
        (pick((1, 2)), groups * pick((16, 32, 80)), 1, 8 * pick(range(4, 50))),
        (groups * pick((16, 48, 80)), 1, taps),
        padding=((0, 0), (before, after)),
        dilation=(1, dilation),
        groups=groups,
        padding_mode=mode,
        dtype=dtype,
        precision=precision,
        styles=NCHW,
        direction=direction,
    )
    run = Run(case, place, seed)
    config = random_config(run, "wgmma", seed, load="planar_row", relayout="weight")
    assert config is not None
    run.check(family="wgmma", config=config)


def test_a_long_ncw_layer_needs_no_copy_of_its_input():
    x, w = cs.symbol((4, 64, 100_000), "float16"), cs.symbol((64, 64, 7), "float16")
    with cs.options(arch="sm_90", tune="estimate"):
        report = cs.explain(cs.conv1d, x, w, padding=9, dilation=3)
    assert report.launches[-1].config["load"] == "planar_row"
    assert report.workspace_bytes == 2 * 64 * 64 * 7


@hopper
@pytest.mark.parametrize("mode", ["zeros", "reflect"])
def test_a_halo_that_takes_several_boxes(place, mode):
    case = Case((1, 16, 1, 700), (16, 1, 3), (1, 1), ((0, 0), (200, 200)), (1, 200), padding_mode=mode)
    Run(case, place).check(family="wgmma", config={"load": "row", "tile_m": 256})


@on([EMULATORS[0], GPUS[0], GPUS[-1]])
@pytest.mark.parametrize("stride", [2, 3])
def test_a_transposed_layer_whose_rows_are_not_aligned(place, stride):
    case = Case((2, 3, 1, 60 + stride * 2), (3, 1, 12), (1, stride), groups=3, styles=NCHW, direction="dgrad")
    Run(case, place).check(family="sequence")


@on([EMULATORS[0], GPUS[-1]])
def test_a_nan_at_the_end_of_a_row_stays_out_of_the_next(place):
    x, w = np.ones((1, 3, 21), "float16"), np.ones((3, 1, 4), "float16")
    x[0, 0, -1] = x[0, 2, 0] = np.nan
    with place.options(family="sequence"):
        y = cs.conv1d(x, w, padding=3, groups=3)
    assert np.argwhere(np.isnan(y[0])).tolist() == [[0, q] for q in range(20, 24)] + [[2, q] for q in range(4)]
