"""Cubins of every family for every architecture that it claims, with no GPU."""

import re
from dataclasses import replace
from functools import cache as memoised

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import convsmith as cs
from convsmith.engine.runners.host import HostRunner
from convsmith.frontends.torch_backend import backend
from convsmith.kernels.chain.sm90.mainloop import WgmmaChain
from convsmith.kernels.registry import FAMILIES, FAMILIES_BY_KIND
from convsmith.runtime import binaries, nvrtc
from convsmith.settings import Options
from convsmith.spec.conv import DIRECTIONS
from convsmith.spec.target import TARGETS
from convsmith.tuning.select import rank
from tests.cases import CASES, VOLUME_CASES, accepts, problem_of, turn_of
from tests.harness import Run
from tests.networks import block
from tests.places import ARCHS, Place

LAYERS = {
    "large": replace(CASES["3x3"], x=(4, 128, 56, 56), w=(256, 3, 3), bias=True, epilogue="relu"),
    "deep": replace(CASES["3x3"], x=(1, 512, 7, 7), w=(128, 3, 3), dtype="bfloat16", epilogue="gated"),
    "large float32": replace(CASES["3x3"], x=(4, 128, 56, 56), w=(256, 3, 3), dtype="float32", epilogue="residual"),
    "depthwise": replace(CASES["depthwise"], x=(8, 96, 56, 56), w=(96, 7, 7), groups=96),
    "planes": replace(CASES["pointwise on planes"], x=(8, 64, 56, 56)),
    "audio": replace(CASES["causal, in 1-D"], x=(4, 64, 1, 2048), w=(64, 1, 31), groups=64),
    **{name: CASES[name] for name in ("three channels first", "float64")},
}


_compiled = memoised(nvrtc.compile_source)  # many plans share the kernels that prepare operands and add split-K slices


def assert_sound(launch, target):
    compiled = _compiled(launch.source, binaries.architecture_for(target))
    assert compiled.binary.startswith(b"\x7fELF")
    assert launch.shared_bytes <= target.shared_bytes_per_block
    assert set(re.findall(r"(\d+) bytes (?:spill|stack frame)", compiled.log)) == {"0"}, launch.config
    assert "warning" not in compiled.log
    assert "Performance Loss" not in compiled.log  # ptxas has serialised the wgmma instructions
    if re.search("CONSUMER_REGISTERS = [1-9]", launch.source):  # with fewer, setmaxnreg would wait for ever
        assert f"Used {target.registers_for(1, launch.threads)} registers" in compiled.log


@pytest.mark.parametrize(
    ("arch", "family", "name"),
    [(a, f, name) for a in TARGETS for f in FAMILIES for name in LAYERS if accepts(f, LAYERS[name], a)],
)
@pytest.mark.in_turns
def test_builds_within_the_limits(arch, family, name):
    for launch in Run(LAYERS[name], Place("emulator", arch)).explain(family=family).launches:
        assert_sound(launch, TARGETS[arch])


@pytest.mark.parametrize(
    ("arch", "name"),
    [
        *((arch, "large") for arch in ("sm_75", "sm_80")),
        *(("sm_90", name) for name in ("large", "large float32", "depthwise", "planes")),
    ],
)
def test_tuning_candidates_build_within_the_limits(arch, name):
    problem, target, _ = problem_of(Run(LAYERS[name], Place("emulator", arch)))
    plans = [choice.build(problem, target) for choice in rank(problem, target, Options()).candidates("full")[::6]]
    for launch in {launch.source: launch for plan in plans for launch in plan.launches}.values():
        assert_sound(launch, target)


MODES = {
    "int8": {"dtype": "uint8", "weight_dtype": "int8", "out_dtype": "uint8", "epilogue": "quantised"},
    "float8": {"dtype": "float8_e4m3fn", "out_dtype": "float8_e4m3fn"},
    "half": {"precision": "half"},
    **{name: {"dtype": "float32", "precision": name} for name in ("tf32", "tf32x3")},
}


@pytest.mark.parametrize(("arch", "mode"), [(a, m) for a in TARGETS for m in MODES if a != "sm_75" or "tf32" not in m])
@pytest.mark.in_turns
def test_each_precision_builds_on_tensor_cores(arch, mode):
    family = "mma" if mode == "tf32x3" and arch in ("sm_86", "sm_89", "sm_120") else None  # where simt is as fast
    (launch, *_) = Run(replace(LAYERS["large"], **MODES[mode]), Place("emulator", arch)).explain(family=family).launches
    assert launch.family in ("wgmma", "mma", "stem")
    assert_sound(launch, TARGETS[arch])


GRADIENTS = {
    "wgmma": replace(LAYERS["large"], stride=(2, 2)),
    "mma": replace(LAYERS["large"], stride=(2, 2)),
    "simt": replace(LAYERS["large float32"], stride=(2, 2), padding_mode="reflect"),
    "stem": replace(CASES["three channels last"], x=(8, 3, 224, 224), stride=(2, 2)),
    "depthwise": replace(CASES["depthwise"], x=(8, 96, 56, 56), w=(96, 5, 5), groups=96, stride=(2, 2)),
}


@pytest.mark.parametrize("direction", ["dgrad", "wgrad"])
@pytest.mark.parametrize(
    ("arch", "family"), [(a, f) for a in TARGETS for f in GRADIENTS if accepts(f, GRADIENTS[f], a)]
)
@pytest.mark.in_turns
def test_gradients_build_within_the_limits(arch, family, direction):
    for launch in (
        Run(replace(GRADIENTS[family], direction=direction), Place("emulator", arch)).explain(family=family).launches
    ):
        assert_sound(launch, TARGETS[arch])


VOLUMES = {
    "wgmma": replace(VOLUME_CASES["causal and replicated"], x=(1, 128, 8, 56, 56), w=(128, 3, 3, 3)),
    "mma": replace(VOLUME_CASES["strided"], x=(2, 64, 16, 32, 32), w=(128, 3, 3, 3)),
    "simt": replace(VOLUME_CASES["strided"], x=(2, 64, 16, 32, 32), w=(128, 3, 3, 3), dtype="float32"),
    "stem": replace(VOLUME_CASES["one channel"], x=(1, 1, 64, 64, 64), w=(32, 3, 3, 3)),
    "depthwise": replace(VOLUME_CASES["depthwise"], x=(2, 48, 16, 56, 56), w=(48, 3, 3, 3), groups=48),
}


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("family", VOLUMES)
def test_volumes_build_within_the_limits(family, direction):
    arch = "sm_90" if family == "wgmma" else list(TARGETS)[turn_of(family + direction) % len(TARGETS)]
    case = replace(VOLUMES[family], direction=direction, **{"padding_mode": "zeros"} if direction == "wgrad" else {})
    for launch in Run(case, Place("emulator", arch)).explain(family=family).launches:
        assert_sound(launch, TARGETS[arch])


@pytest.mark.parametrize("arch", TARGETS)
@pytest.mark.parametrize(
    ("name", "shape", "dtype", "argument"),
    [
        ("gaussian_filter", (1080, 1920), "uint8", 2),
        ("gaussian_filter", (50, 60, 70), "float64", 8),
        ("correlate", (1080, 1920, 3), "float32", np.eye(21)[..., None]),
        ("correlate", (500, 500), "int16", np.ones((40, 70))),
    ],
    ids=["separable", "volume", "colour", "chunks"],
)
@pytest.mark.in_turns
def test_filters_build_within_the_limits(arch, name, shape, dtype, argument):
    with cs.options(arch=arch):
        launches = cs.explain(getattr(cs.ndimage, name), cs.symbol(shape, dtype), argument).launches
    for launch in {launch.source: launch for launch in launches}.values():
        assert_sound(launch, TARGETS[arch])


@pytest.mark.parametrize("arch", ["sm_75", "sm_90", "sm_120"])
def test_a_networks_kernels_build_within_the_limits(arch):
    w, scale = np.ones((96, 96, 1, 1), np.float32), np.ones(96, np.float32)

    def layers(x):
        y = cs.max_pool2d(cs.conv2d(x, w), 3, 2, 1)
        y = cs.layer_norm(cs.gelu(cs.conv2d(y, w, scale) + y).permute(0, 2, 3, 1), 96, scale, scale).permute(0, 3, 1, 2)
        return cs.interpolate(y, (9, 9), mode="bicubic"), y.mean([2, 3]), y.argmax(1), y

    with cs.options(arch=arch):
        launches = cs.compile(layers, cs.symbol((8, 96, 56, 56), "float32"), dtype="float16").explain().launches
    assert {launch.family for launch in launches} >= {"pointwise", "reduce", "resample"}
    for launch in launches:
        assert_sound(launch, TARGETS[arch])


@pytest.mark.parametrize(
    ("arch", "dtype", "width", "masked"),
    [
        *((arch, "float16", 64, False) for arch in TARGETS),
        *((arch, "bfloat16", 512, True) for arch in ARCHS),
        ("sm_75", "float32", 512, False),
        ("sm_90", "float16", 128, True),
    ],
)
def test_attention_builds_within_the_limits(arch, dtype, width, masked):
    x, mask = cs.symbol((8, 8, 1500, width), dtype), cs.symbol((1500, 1500), "bool") if masked else None
    with cs.options(arch=arch):
        (launch,) = cs.explain(cs.scaled_dot_product_attention, x, x, x, mask, is_causal=masked).launches
    assert_sound(launch, TARGETS[arch])


def test_fused_kernels_build_within_the_limits():
    dense, wide, squeeze, excite = (
        np.ones(shape, np.float32) for shape in ((128, 128, 3, 3), (128, 128, 1, 1), (8, 128, 1, 1), (128, 8, 1, 1))
    )

    def layers(x):
        y = cs.silu(cs.group_norm(cs.conv2d(x, dense, padding=1), 32))
        y = cs.conv2d(y, dense, padding=1)
        return cs.conv2d(y * cs.sigmoid(cs.conv2d(cs.relu(cs.conv2d(y.mean([2, 3], True), squeeze)), excite)), wide)

    with cs.options(arch="sm_90"):
        launches = cs.compile(layers, cs.symbol((8, 128, 128, 128), "float32"), dtype="float16").explain().launches
    assert sum(launch.name.endswith("_fused") for launch in launches) == 3
    assert "gate" in {launch.family for launch in launches}
    for launch in launches:
        assert_sound(launch, TARGETS["sm_90"])


@pytest.mark.parametrize("channels", [64, 160])
def test_wgmma_chains_build_within_the_limits(channels, monkeypatch):
    """With the most warpgroups, each has the fewest registers."""
    monkeypatch.setattr("convsmith.graph.fusion._LEAST_GAIN_US", -np.inf)
    monkeypatch.delitem(FAMILIES_BY_KIND["fused"], "chain")
    monkeypatch.setattr(WgmmaChain, "estimate", lambda *given: 1 / given[-1].warpgroups)

    def layer(x, filters):
        return cs.conv2d(x, np.ones((filters, x.shape[1], 1, 1), np.float16), np.arange(filters, dtype=np.float16))

    def blocks(x):
        x = x + layer(cs.gelu(layer(x, 4 * channels)), channels)
        return layer(x, 8) + x.mean([1], True)

    with cs.options(arch="sm_90"):
        x = cs.symbol((16, channels, 64, 64), "float16", (channels * 64 * 64, 1, channels * 64, channels))
        (chain,) = (each for each in cs.compile(blocks, x).explain().launches if each.family == WgmmaChain.name)
    assert_sound(chain, TARGETS["sm_90"])


@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_86", "sm_90"])
def test_chains_build_within_the_limits(arch, monkeypatch):
    monkeypatch.setattr("convsmith.graph.fusion._LEAST_GAIN_US", -np.inf)

    def layer(x, filters, taps=1, stride=1):
        groups = filters if taps > 1 else 1
        weight = np.ones((filters, x.shape[1] // groups, taps, taps), np.float16)
        bias = np.arange(filters, dtype=np.float16)
        return cs.conv2d(x, weight, bias, stride=stride, padding=taps // 2, groups=groups)

    def blocks(x):
        x = layer(cs.relu6(layer(cs.relu6(layer(x, 96)), 96, 3, 2)), 24)
        x = x + layer(cs.gelu(layer(x, 96)), 24)
        x = cs.silu(layer(cs.silu(layer(x + 1, 144)), 144, 3))
        return x * x.mean([2, 3], True)

    with cs.options(arch=arch):
        x = cs.symbol((16, 16, 160, 160), "float16", (16 * 160 * 160, 1, 16 * 160, 16))
        launches = cs.compile(blocks, x, dtype="float16").explain().launches
    chains = [launch for launch in launches if launch.family in ("chain", "wgmma_chain")]
    assert len(chains) == 3
    for launch in chains:
        assert_sound(launch, TARGETS[arch])


@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_86", "sm_90"])
def test_a_stem_takes_its_pool_within_the_limits(arch, monkeypatch):
    monkeypatch.setattr("convsmith.graph.fusion._LEAST_GAIN_US", -np.inf)
    stem = nn.Sequential(block(3, 64, 7, 2, activation=nn.ReLU), nn.MaxPool2d(3, 2, 1), nn.Conv2d(64, 64, 1))
    with cs.options(arch=arch):
        x = cs.symbol((16, 3, 256, 256), "float16", (3 * 256 * 256, 1, 3 * 256, 3))
        launch = cs.compile(stem.eval().half(), x).explain().launches[0]
    assert launch.name.endswith("_pooled")
    assert_sound(launch, TARGETS[arch])


@pytest.mark.parametrize("length", [2**31 + 5, 2**33])
def test_64_bit_counts_build(length):
    with cs.options(arch="sm_80"):
        report = cs.explain(cs.conv1d, cs.symbol((1, 2, length), "float16"), cs.symbol((2, 2, 3), "float16"), padding=1)
    assert "using Count = i64" in report.launches[0].source
    assert_sound(report.launches[0], TARGETS["sm_80"])


def test_a_compile_error_points_to_the_source(cache):
    with pytest.raises(cs.CompileError, match="undefined") as error:
        nvrtc.compile_source("__global__ void broken() { nothing(); }", "sm_75")
    (saved,) = (cache / "failed").iterdir()
    assert str(saved) in str(error.value)


def test_an_empty_log_leaves_python_intact():
    """NVRTC writes into the buffer that it is given, and Python shares its one-byte bytes objects."""
    assert nvrtc.compile_source("__global__ void nothing() {}", "compute_75").log == ""
    assert bytes([32]).hex() == "20"


ORDERED = """<ir_version: 9, opset_import: ["": 17]>
    g (float[1, 20000, 4] boxes, float[1, 2, 20000] scores, int64[300, 1] rows, float[300, 2, 20000] updates)
    => (int64[k, 3] kept, float[1, 2, 300] best, float[1, 2, 20000] sums, float[1, 2, 20000] added, float[8] noise)
    <int64[1] count = {300}, int64 last = {2}> {
        kept = NonMaxSuppression (boxes, scores, count)
        best, places = TopK (scores, count)
        sums = CumSum (scores, last)
        added = ScatterND <reduction = "add"> (scores, rows, updates)
        noise = RandomNormal <shape = [8]> () }"""


@pytest.mark.parametrize("dtype", ["float16", "float64"])
@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.in_turns
def test_the_ordered_kernels_build_within_the_limits(arch, dtype, monkeypatch):
    monkeypatch.setattr(HostRunner, "load", lambda *_: None)  # as nothing is run
    with Place("emulator", arch).options():
        report = cs.compile(onnx.parser.parse_model(ORDERED), dtype=dtype, io_dtype=dtype).explain()
    assert {step.kind for step in report.steps} >= {"scan", "sort", "scatter", "suppress", "advance"}
    for step in report.steps:
        for launch in step.launches if step.kind in ("scan", "sort", "scatter", "suppress", "advance") else ():
            assert_sound(launch, TARGETS[arch])


@pytest.mark.parametrize("arch", ["sm_75", "sm_90"])
def test_a_training_steps_kernels_build_within_the_limits(arch, monkeypatch):
    launches = {}

    def only_build(engine, *tensors):
        build = engine._programs.get(engine._caller.request(tensors))[0]
        launches.update({launch.source: launch for launch in build.program.launches})
        return [torch.empty_strided(o.shape, o.strides, dtype=getattr(torch, o.dtype.name)) for o in build.outputs]

    monkeypatch.setattr(HostRunner, "load", lambda *_: None)
    monkeypatch.setattr(cs.Engine, "__call__", only_build)
    torch._dynamo.reset()
    model = nn.Sequential(block(64, 128, 3, activation=nn.ReLU), nn.MaxPool2d(3, 2, 1), block(128, 256), block(256, 64))
    with torch.autocast("cpu", torch.float16):
        y = torch.compile(model, backend=backend, options={"device": "emulator", "arch": arch})(
            torch.empty(64, 64, 28, 28)
        )
    y.backward(torch.empty_like(y))
    assert {"casts", "resample", "reduce"} <= {launch.family for launch in launches.values()}
    assert any("WHOLE_BATCH = true" in source for source in launches) is (arch == "sm_90")
    for launch in launches.values():
        assert_sound(launch, TARGETS[arch])
