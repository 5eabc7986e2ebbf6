"""The kernels that are compiled ahead of a benchmark are those that its calls ask for."""

from importlib import import_module
from pathlib import Path

import pytest
import torch

import convsmith as cs
from convsmith.bench.images import FILTER_SUITES
from convsmith.bench.layers import read_suite

pytestmark = pytest.mark.usefixtures("no_gpu")


@pytest.fixture
def precompile(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "tools")
    return import_module("precompile")


def sources(*call, **keywords):
    with cs.options(arch="sm_90"):
        return {(launch.source, "sm_90a") for launch in cs.explain(*call, **keywords).launches}


@pytest.mark.parametrize(
    ("run", "direction", "dtype", "order"),
    [
        ("float16", "fprop", torch.float16, torch.channels_last),
        ("variants", "fprop", torch.bfloat16, torch.channels_last),
        ("float32-nchw", "fprop", torch.float32, torch.contiguous_format),
        ("wgrad", "wgrad", torch.float16, torch.channels_last),
    ],
)
def test_a_layer(precompile, run, direction, dtype, order):
    layer = read_suite("resnet50-b32")[-1]
    operands = [torch.empty(shape, dtype=dtype, memory_format=order) for shape in layer.operand_shapes(direction)]
    found = precompile.layer_sources("resnet50-b32", layer.name, precompile.flags_of(run))
    assert sources(*layer.call(direction, *operands)) < found


def test_an_image_filter(precompile):
    case = FILTER_SUITES["separable"][0]
    (function, weights), (image, out) = case.call(), torch.empty(2, case.height, case.pitch)[..., : case.width]
    found = precompile.layer_sources("separable", case.name, precompile.flags_of("filters"))
    assert sources(function, image, *weights, output=out, mode="nearest") < found


def test_a_networks_fused_steps_with_their_parts_and_slices(precompile, monkeypatch):
    def block(x):
        return cs.conv2d(cs.relu(cs.conv2d(x, torch.ones(64, 32, 1, 1).half())), torch.ones(32, 64, 1, 1).half())

    monkeypatch.setattr("convsmith.engine.planner.EnginePlanner._provide", lambda *_: None)
    x = torch.empty(256, 32, 128, 128, dtype=torch.float16, device="meta", memory_format=torch.channels_last)
    with cs.options(arch="sm_90"), precompile.problems_to_tune() as problems:
        cs.compile(lambda x: block(cs.max_pool2d(block(x), 3, 1, 1)), cs.symbol(x.shape, "float16", x.stride()))
    found = {(problem.kind, problem.tensors[0].shape[0] < 256) for problem in problems}
    assert found >= {("fused", False), ("fprop", False), ("fused", True), ("resample", True)}
