"""The commands that behave differently with a GPU."""

import json
import os
import subprocess
import sys

import pytest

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
    assert outcome["launches"][0]["family"] == "mma"
    assert outcome["time_us"] > 1


def test_doctor():
    assert all(finding["ok"] for name, finding in convsmith("doctor").items() if name != "version")


def test_bench():
    (layer,) = convsmith("bench resnet50-b1 --layers c64k64_3x3 --tune quick --variants")["suites"]["resnet50-b1"][
        "layers"
    ]
    assert min(layer["cudnn_us"], layer["convsmith_us"], *layer["variants_us"].values()) > layer["floor_us"]
