"""The commands that behave differently with a GPU."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from scipy import ndimage

pytestmark = pytest.mark.gpu


def convsmith(line):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    return json.loads(
        subprocess.check_output([sys.executable, "-m", "convsmith", *line.split(), "--json"], env=environment)
    )


def test_demo_runs_tuned_kernels(cache):
    assert all(layer["device"] == "cuda:0" and "fprop" in layer["kernel"] for layer in convsmith("demo")["layers"])
    assert len(convsmith("cache list")["tuning"]) == 3


def test_conv():
    outcome = convsmith("conv 1x3x224x224 64x3x7x7 --stride 2 --padding 3 --dtype float16 --tune quick")
    assert outcome["launches"][0]["family"] == "stem"
    assert outcome["time_us"] > 1


def test_doctor():
    assert all(finding["ok"] for name, finding in convsmith("doctor").items() if name != "version")


def test_bench_times_the_filters_beside_npp_and_cupy():
    (row,) = convsmith("bench separable --layers 1024 --tune quick")["suites"]["separable"]["layers"]
    assert min(row["cupy_us"], row["npp_us"] or row["cupy_us"], row["convsmith_us"]) > row["floor_us"]


def test_filter(tmp_path, cache):
    np.save(tmp_path / "in.npy", pixels := np.random.default_rng(0).integers(256, size=(300, 401, 3), dtype=np.uint8))
    convsmith(f"filter {tmp_path}/in.npy {tmp_path}/out.npy --gaussian 2 --tune quick")
    expected = ndimage.gaussian_filter(pixels.astype(float), (2, 2, 0))
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), expected, rtol=0, atol=0.501)
    assert len(convsmith("cache list")["tuning"]) == 1


def test_bench():
    (layer,) = convsmith("bench resnet50-b1 --layers c64k64_3x3 --tune quick --variants")["suites"]["resnet50-b1"][
        "layers"
    ]
    assert min(layer["cudnn_us"], layer["convsmith_us"], *layer["variants_us"].values()) > layer["floor_us"]
    assert layer["apart"]["convsmith_us"] > 0.9 * layer["convsmith_us"]


@pytest.mark.parametrize("direction", ["dgrad", "wgrad"])
def test_a_gradient_is_run_and_benchmarked(direction):
    outcome = convsmith(
        f"conv 4x64x28x28 128x64x3x3 --stride 2 --dtype float16 --channels-last --direction {direction}"
    )
    assert direction in outcome["launches"][0]["name"]
    suite = convsmith(f"bench resnet50-b1 --layers c256k256_3x3s2 --tune off --direction {direction}")["suites"]
    assert direction in suite["resnet50-b1"]["layers"][0]["kernel"]
