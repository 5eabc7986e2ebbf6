"""The kernels that only 1-D layers take. The harness runs such a layer with a height of one."""

import numpy as np
import pytest

import convsmith as cs
from tests.cases import NCHW, random_case, random_config
from tests.harness import Case, Run
from tests.places import EMULATORS, GPUS, on

hopper = on([EMULATORS[-1], GPUS[-1]])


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
