"""Cubins of every family for every architecture that it claims, with no GPU."""

import re
from dataclasses import replace

import pytest

import convsmith as cs
from convsmith.kernels.families import FAMILIES
from convsmith.runtime import binaries, nvrtc
from convsmith.settings import Options
from convsmith.spec.target import TARGETS
from convsmith.tuning.select import rank
from tests.cases import CASES, accepts, problem_of
from tests.harness import Run
from tests.places import Place

LAYERS = {
    "large": replace(CASES["3x3"], x=(4, 128, 56, 56), w=(256, 3, 3), bias=True, epilogue="relu"),
    "deep": replace(CASES["3x3"], x=(1, 512, 7, 7), w=(128, 3, 3), dtype="bfloat16", epilogue="gated"),
    "large float32": replace(CASES["3x3"], x=(4, 128, 56, 56), w=(256, 3, 3), dtype="float32", epilogue="residual"),
    **{name: CASES[name] for name in ("three channels first", "float64")},
}


def assert_sound(launch, target):
    compiled = nvrtc.compile_source(launch.source, binaries.cubin_architecture(target))
    assert compiled.binary.startswith(b"\x7fELF")
    assert launch.shared_bytes <= target.shared_bytes_per_block
    assert set(re.findall(r"(\d+) bytes (?:spill|stack frame)", compiled.log)) == {"0"}, launch.config
    assert "warning" not in compiled.log
    assert "Performance Loss" not in compiled.log  # ptxas has serialised the wgmma instructions


@pytest.mark.parametrize(
    ("arch", "family", "name"),
    [(a, f, name) for a in TARGETS for f in FAMILIES for name, layer in LAYERS.items() if accepts(f, layer, a)],
)
def test_builds_within_the_limits(arch, family, name):
    for launch in Run(LAYERS[name], Place("emulator", arch)).explain(family=family).launches:
        assert_sound(launch, TARGETS[arch])


@pytest.mark.parametrize(
    ("arch", "name"), [("sm_75", "large"), ("sm_80", "large"), ("sm_90", "large"), ("sm_90", "large float32")]
)
def test_tuning_candidates_build_within_the_limits(arch, name):
    problem, target, _ = problem_of(Run(LAYERS[name], Place("emulator", arch)))
    for choice in rank(problem, target, Options()).candidates("full")[::4]:
        assert_sound(choice.build(problem, target).launches[0], target)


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
