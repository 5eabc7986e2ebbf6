"""The parts of tuning that need no GPU: the truth that candidates are held to, and the saved results."""

import json
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import convsmith as cs
from convsmith.cpu.conv import convolve
from convsmith.cpu.filter import filter_planes
from convsmith.ops.filters import call as filter_calls
from convsmith.runtime.memory import view_at
from convsmith.settings import Options
from convsmith.spec.conv import OUTPUT, Axis, FpropProblem
from convsmith.spec.dtype import DType
from convsmith.spec.target import TARGETS
from convsmith.spec.tensor import TensorSpec
from convsmith.tuning import saved
from convsmith.tuning.reference.conv import ConvReference
from convsmith.tuning.reference.filter import FilterReference
from convsmith.tuning.select import rank
from tests.cases import CASES, problem_of, random_case
from tests.filter_cases import random_call
from tests.harness import Run
from tests.places import EMULATORS

HOPPER = TARGETS["sm_90"]


def filled(truth, problem):
    buffers = [np.resize(p, t.span_bytes // p.itemsize) for p, t in zip(truth.patterns, problem.tensors, strict=True)]
    arrays = [
        view_at(b.ctypes.data - t.reach[0] * b.itemsize, t) for b, t in zip(buffers, problem.tensors, strict=True)
    ]
    return buffers, arrays


def test_truth_accepts_right_values_and_refuses_wrong_ones(seed):
    problem, _, scalars = problem_of(Run(replace(random_case(seed), integers=False), EMULATORS[-1]))
    truth = ConvReference(problem, scalars)
    buffers, arrays = filled(truth, problem)
    convolve(problem, arrays, scalars)
    samples = buffers[OUTPUT][truth.offsets - problem.output.reach[0]]
    assert truth.mismatch(samples) is None
    for wrong in (np.nan, 1.1 * float(samples[-1]) + np.copysign(0.1, float(samples[-1]))):
        assert "not within" in truth.mismatch(np.append(samples[:-1].astype(np.float64), wrong))


def test_filter_truth_accepts_right_values_and_refuses_wrong_ones(seed):
    call = random_call(seed)
    weights = (
        [cs.symbol(each.shape, "float32") for each in call.arguments] if call.weights_on_device else call.arguments
    )
    with mock.patch.object(filter_calls, "report") as report:
        x = cs.symbol(call.x.shape, call.x.dtype)
        cs.explain(getattr(cs.ndimage, call.name), x, *weights, output=call.result_type, **call.keywords)
    step = report.call_args.args[0].steps[-1]
    problem, scalars = step.problem, step.scalars_among(report.call_args.kwargs["scalars"])
    truth = FilterReference(problem, scalars)
    buffers, arrays = filled(truth, problem)
    filter_planes(problem, arrays, scalars)
    samples = buffers[OUTPUT][truth.offsets]
    assert truth.mismatch(samples) is None
    assert "not within" in truth.mismatch(samples + (128.0 if samples.itemsize == 1 else 1000.0))


@pytest.fixture
def run():
    return Run(CASES["3x3"], EMULATORS[-1])


@pytest.fixture
def record(cache, run):
    """A saved result that the estimate would not choose."""
    problem, _, _ = problem_of(run)
    choice = rank(problem, HOPPER, Options()).choices[-1]
    result = saved.Record(
        saved.subject_of(problem, HOPPER, Options()), choice.family, choice.config._asdict(), 9.0, "full"
    )
    saved.save(result)
    return result


def test_a_saved_result_serves_only_its_own_problem(run, record):
    report = run.explain()
    assert (report.basis, report.time_us, report.launches[0].config) == ("saved", 9.0, record.config)
    assert run.explain(tune="estimate").basis == "estimate"
    assert run.explain(family="mma").basis == "estimate"
    assert Run(CASES["3x3"], EMULATORS[1]).explain().basis == "estimate"
    for change in ({"dtype": "bfloat16"}, {"epilogue": "relu"}, {"flip": True}, {"styles": ("slice", "nhwc", "nhwc")}):
        assert Run(replace(CASES["3x3"], **change), EMULATORS[-1]).explain().basis == "estimate"


@pytest.mark.parametrize("change", [{"config": {"tile_m": 7}}, {"config": {"tile_m": []}}, {"family": "gone"}, None])
def test_a_damaged_or_stale_result_is_ignored(run, record, change):
    saved.RESULTS.write(record.key, replace(record, **change).encoded() if change else record.encoded()[:40])
    assert run.explain().basis == "estimate"


def test_a_quick_result_does_not_replace_a_full_one(record):
    saved.save(replace(record, effort="quick", time_us=1.0))
    assert [each.effort for each in saved.records()] == ["full"]


def test_export_and_import(run, record, tmp_path):
    file = tmp_path / "results.json"
    assert saved.export_to(file) == 1
    assert saved.import_from(file) == (0, 1)
    saved.save(replace(record, time_us=20.0))
    assert saved.import_from(file) == (1, 1)
    assert run.explain().time_us == 9.0


@pytest.mark.parametrize(
    ("change", "message"),
    [({"kind": "other"}, "no tuning results"), ({"format": 2}, "format 2"), ({"results": [{}]}, "result 1 .* damaged")],
)
def test_a_bad_export_imports_nothing(record, tmp_path, change, message):
    file = tmp_path / "results.json"
    saved.export_to(file)
    saved.RESULTS.path(record.key).unlink()
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(cs.InvalidProblem, match=message):
        saved.import_from(file)
    assert saved.records() == []


def test_quick_candidates_are_the_most_promising_of_the_full_set(run):
    ranking = rank(problem_of(run)[0], HOPPER, Options())
    quick, full = ranking.candidates("quick"), ranking.candidates("full")
    assert quick[0] == full[0] == ranking.untuned()
    assert 1 < len(quick) < len(full)


def test_results_saved_before_a_config_gained_a_field_are_still_used(cache):
    file = Path(__file__).with_name("tuning-format-1.json")
    saved.import_from(file)
    for result in json.loads(file.read_text())["results"]:
        subject = result["subject"]
        x, w, y = (TensorSpec(tuple(t["shape"]), tuple(t["strides"]), DType[t["dtype"]]) for t in subject["tensors"])
        axes = zip(x.shape[2:], w.shape[2:], subject["stride"], subject["dilation"], subject["padding"], strict=True)
        problem = FpropProblem(x, y, tuple(Axis(*sizes, *padding) for *sizes, padding in axes), weight=w)
        gpu = replace(HOPPER, model=subject["gpu"])
        target = gpu if subject["arch"] == gpu.arch else TARGETS[subject["arch"]].carried_by(gpu)
        choice, _ = saved.look_up(problem, target, Options())
        assert choice.config._asdict().items() >= (result["config"] | {"relayout": "none"}).items()
