"""Tuning, the cache across processes, and launch failures."""

import subprocess
import sys
from dataclasses import replace

import pytest
import torch

import convsmith as cs
from convsmith.execute.planner import Planner
from convsmith.kernels.registry import FAMILIES
from convsmith.ops import call_cache
from convsmith.program.program import Program
from convsmith.spec.conv import DIRECTIONS
from convsmith.tuning import saved
from tests.cases import CASES, random_case
from tests.filter_cases import random_call
from tests.harness import Run
from tests.places import GPUS

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("cache")]
GPU = GPUS[-1]


def test_tune_times_candidates_and_later_calls_use_the_winner(capsys):
    run = Run(CASES["real numbers"], GPU)
    report = cs.tune(cs.conv2d, *run.arguments, **run.keywords)
    assert "tuning" in capsys.readouterr().err
    assert torch.isnan(run.keywords["out"]).all()  # tuning works on scratch arrays
    assert len(report.candidates) > 10
    assert 0.5 < report.time_us == report.candidates[0].time_us
    assert report.launches[0].config == report.candidates[0].config == run.explain().launches[0].config
    assert (report.basis, run.explain().basis, run.explain(tune="estimate").basis) == ("timed", "saved", "estimate")
    run.check()


def test_effort_is_spent_once(monkeypatch):
    efforts, real = [], Planner._time
    monkeypatch.setattr(Planner, "_time", lambda *arguments: efforts.append(arguments[-1]) or real(*arguments))
    for tune in ("quick", "quick", "full", "quick", "off"):
        monkeypatch.setattr(call_cache, "prepared", {})  # as in a new process
        monkeypatch.setattr(call_cache, "shortcuts", {})
        Run(CASES["float32"], GPU).check(tune=tune)
    assert efforts == ["quick", "full"]
    assert [record.effort for record in saved.records()] == ["full"]


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("number", range(6))
def test_tuning_random_problems(number, direction):
    Run(random_case(number, direction=direction), GPU).check(tune="quick")
    assert [record.subject["operation"] for record in saved.records()] == [direction]


def sabotage(monkeypatch, change):
    real = FAMILIES["simt"].build

    def build(*arguments):
        program = real(*arguments)
        return Program.of(arguments[0], map(change, program.launches), program.workspace_bytes)

    monkeypatch.setattr(FAMILIES["simt"], "build", build)


def test_a_wrong_candidate_raises(monkeypatch):
    sabotage(monkeypatch, lambda spec: replace(spec, source=spec.source.replace("FLIP = false", "FLIP = true")))
    with pytest.raises(cs.DeviceError, match=r"simt kernel .* is wrong"):
        Run(CASES["float32"], GPU)(tune="quick")
    assert saved.records() == []


def test_a_failed_launch_raises(monkeypatch):
    sabotage(monkeypatch, lambda spec: replace(spec, threads=2048))
    with pytest.raises(cs.DeviceError, match=r"the launch of simt_\w+ failed with CUDA_ERROR"):
        Run(CASES["float32"], GPU)()


@pytest.mark.parametrize("arch", [None, "sm_75"])
def test_a_new_process_with_a_warm_cache_compiles_nothing(arch):
    script = f"""
import sys; sys.path[:0] = {sys.path}
import numpy, convsmith as cs
from convsmith.runtime import gpu, nvrtc
if sys.argv[1] == "warm":
    nvrtc.compile_source = gpu.Gpu._finish_ptx = lambda *_: sys.exit("compiled")
x = numpy.ones((1, 8, 8, 64), "float16")
with cs.options(tune="quick", arch={arch!r}):
    print(cs.conv2d(x, x, layout="NHWC").item())
"""
    for state in ("cold", "warm"):
        assert subprocess.check_output([sys.executable, "-c", script, state], text=True).strip() == "4096.0"


@pytest.mark.parametrize("number", range(11))
def test_tuned_filters(cache, number):
    random_call(number).check(GPUS[-1], tune="quick")
    assert {record.subject["operation"] for record in saved.records()} == {"filter"}


def test_a_network_that_outgrows_l2_is_timed_in_slices():
    torch.manual_seed(0)
    layers = [torch.nn.Conv2d(64, 64, 1), torch.nn.MaxPool2d(3, 1, 1)] * 3
    module = torch.nn.Sequential(*layers).cuda().half().eval().requires_grad_(False)
    x = torch.randn(32, 64, 160, 160, device="cuda").half().contiguous(memory_format=torch.channels_last)
    with cs.options(tune="quick"):
        engine = cs.compile(module, x)
    torch.testing.assert_close(engine(x), module(x), atol=0.01, rtol=0.01)
    (record,) = (record for record in saved.records() if record.family == "slices")
    assert sum(step.kind == "conv" for step in engine.explain().steps) == 3 * record.config["count"]
