"""The tuner's loop, against a clock that the test sets."""

import os
from dataclasses import replace
from importlib import import_module
from itertools import groupby

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import convsmith as cs
from convsmith.cpu.device import IMPLEMENTATIONS
from convsmith.engine.planner import EnginePlanner
from convsmith.execute import planner
from convsmith.graph import fusion
from convsmith.kernels.registry import FAMILIES, FAMILIES_BY_KIND
from convsmith.program.address import Address
from convsmith.program.program import Program
from convsmith.spec.conv import DIRECTIONS, OUTPUT
from convsmith.tuning import saved, select
from convsmith.tuning.reference import references_for
from tests.cases import problem_of
from tests.driver.workloads import on_machines
from tests.harness import Case, Run
from tests.models import onnx_model
from tests.places import Place
from tests.stand_in import order
from tests.stand_in.machines import HOPPER, WITHOUT_POOLS

compiling = import_module("convsmith.engine.compile")
pytestmark = pytest.mark.usefixtures("stand_in", "no_saved_results")
X, W = np.ones((1, 4, 4, 4), np.float32), np.ones((4, 4, 1, 1), np.float32)
FEW = {"family": "simt", "config": {"tile_m": 32, "tile_k": 8, "split_k": 1}, "tune": "quick"}


@pytest.fixture
def no_saved_results(tmp_path, monkeypatch):
    """The kernels still come from the shared cache."""
    monkeypatch.setattr(saved, "RESULTS", replace(saved.RESULTS, name=f"tuning-{tmp_path.name}-{os.getpid()}"))


@on_machines(HOPPER, WITHOUT_POOLS)
def test_the_fastest_candidate_wins_is_saved_and_leaves_nothing_behind(stand_in):
    with cs.options(**FEW | {"tune": "off"}):
        favourite = cs.explain(cs.conv2d, X, W).launches[-1]
    stand_in.duration_us = lambda launch: (
        (9 if launch.function.image.source == favourite.source else 4) * launch.function.name.startswith("simt")
    )
    with cs.options(**FEW):
        assert (cs.conv2d(X, W) == 4).all()
    (record,) = saved.records()
    assert record.config != favourite.config
    assert record.time_us == pytest.approx(4)
    assert (stand_in.used_bytes, stand_in.live(order.Event), stand_in.live(dict)) == (0, [], [])


def test_an_operator_is_timed_back_to_back_and_then_apart(stand_in):
    overlaps = []

    def duration_us(launch):
        if is_candidate := launch.function.name.startswith("simt"):
            overlaps.append(launch.geometry.dependent)
        return is_candidate * (4 if launch.geometry.dependent else 6)

    stand_in.duration_us = duration_us
    with cs.options(**FEW | {"config": FEW["config"] | {"relayout": "none"}}):
        assert 5 < cs.tune(cs.conv2d, X, W).time_us < 5.25  # a replay's first launch overlaps nothing
    *_, overlapping, apart = (len(list(run)) for _, run in groupby(overlaps))
    assert min(overlapping, apart) > 4


def test_a_wrong_candidate_raises_and_nothing_is_saved(stand_in, monkeypatch):
    def build(*arguments, real=FAMILIES["simt"].build):
        return Program.of(arguments[0], [each.relocated({0: Address(1)}) for each in real(*arguments).launches])

    monkeypatch.setattr(FAMILIES["simt"], "build", build)
    with cs.options(**FEW), pytest.raises(cs.DeviceError, match=r"simt kernel .* is wrong"):
        cs.conv2d(X[..., :1, :1].copy(), W)
    assert (saved.records(), stand_in.used_bytes) == ([], 0)


def pooled(x):
    y = cs.max_pool2d(cs.conv2d(x, W), 2)
    return y.sum((2, 3)), cs.tanh(y)


def test_an_engine_tunes_and_saves_every_kind_of_step(stand_in):
    """The clock favours the blocks of 256 threads that the cost model does not."""
    stand_in.duration_us = lambda launch: 4 if launch.geometry.threads == 256 else 9
    with cs.options(**FEW):
        engine = cs.compile(pooled, X)
    assert (engine(X)[0] == 16).all()
    assert {(r.subject["operation"], r.effort) for r in saved.records()} == {
        (kind, "quick") for kind in ("fprop", "resample", "reduce", "pointwise")
    }
    tuned = {each.family: each.config for each in engine.explain().launches}
    assert tuned["resample"]["threads"] == tuned["pointwise"]["threads"] == 256
    with cs.options(**FEW | {"tune": "off"}):
        assert {each.family: each.config for each in cs.compile(pooled, X).explain().launches} == tuned


@pytest.mark.parametrize("is_expected", [True, False])
@pytest.mark.parametrize(("gate_us", "is_fused"), [(7, True), (9, False)])
def test_timings_overrule_the_estimates_on_a_fusion_for_good(stand_in, gate_us, is_fused, is_expected, monkeypatch):
    def gate(x):
        return cs.conv2d(cs.relu(cs.conv2d(x, W[:2])), W[:, :2])

    def has_gate(engine):
        return "gate" in {launch.family for launch in engine.explain().launches}

    monkeypatch.setattr(fusion, "_LEAST_GAIN_US", -np.inf if is_expected else np.inf)
    monkeypatch.setitem(select._BREADTH, "quick", (1, 1, 1))
    stand_in.duration_us = lambda launch: gate_us if launch.function.name.startswith("gate") else 4
    x = X[..., :1, :1].copy()
    with cs.options(tune="quick"):
        engine = cs.compile(gate, x)
    assert (engine(x) == 8).all()
    assert has_gate(engine) == is_fused
    with cs.options(tune="off"):
        assert has_gate(cs.compile(gate, x)) == is_fused
    with cs.options(tune="estimate"):
        assert has_gate(cs.compile(gate, x)) == is_expected


def test_a_pointwise_candidate_that_disagrees_with_the_usual_one_is_left_out(stand_in, monkeypatch):
    family = FAMILIES_BY_KIND["pointwise"]["pointwise"]

    def build(problem, target, config, real=family.build):
        wrong = {2: Address(1)} if config.threads == 256 else {}
        return Program.of(problem, [each.relocated(wrong) for each in real(problem, target, config).launches])

    monkeypatch.setattr(family, "build", build)
    stand_in.duration_us = lambda launch: 4 if launch.geometry.threads == 256 else 9
    with cs.options(tune="quick"):
        assert (cs.compile(lambda a, b: a - b, X, X)(X, 3 * X) == -2).all()


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_the_reference_judges_volumes(direction):
    """It accepts the right samples, and notices weights or results in the wrong planes."""
    case = Case((2, 4, 5, 4, 3), (6, 3, 2, 2), (2, 1, 1), ((2, 1), (0, 1), (1, 1)), groups=2, padding_mode="replicate")
    problem, _, scalars = problem_of(
        Run(replace(case, direction=direction, flip=True, dtype="float32"), Place("emulator", "sm_90"))
    )
    (reference,) = references_for(problem, scalars).values()
    arrays = [
        as_strided(np.resize(pattern, tensor.size), tensor.shape, [4 * stride for stride in tensor.strides])
        for pattern, tensor in zip(reference.patterns, problem.tensors, strict=True)
    ]
    IMPLEMENTATIONS[problem.kind](problem, arrays, scalars)
    for result, is_right in ((arrays[OUTPUT], True), (arrays[OUTPUT][:, :, ::-1], False)):
        assert (reference.mismatch(np.moveaxis(result, 1, -1).ravel()[reference.offsets]) is None) == is_right


def test_a_volume_filter_is_tuned():
    x = np.random.default_rng(0).random((4, 5, 6), np.float32)
    with cs.options(tune="quick", config={"tile_h": 2, "tile_w": 4}):
        assert cs.tune(cs.ndimage.correlate, x, np.ones((3, 2, 2)), mode="constant", cval=3).candidates


def test_chains_and_pooled_stems_are_tuned(stand_in, monkeypatch):
    """No candidate is left out for disagreeing with the first, though each tiles the work in its own way."""
    shapes = (16, 4, 3, 3), (32, 16, 1, 1), (32, 1, 3, 3), (16, 32, 1, 1)
    stem, expand, depthwise, project = (np.ones(shape, np.float16) / 16 for shape in shapes)

    def block(x):
        y = cs.conv2d(cs.max_pool2d(cs.conv2d(x, stem), 2), expand)
        return cs.conv2d(cs.conv2d(cs.relu(y), depthwise, groups=32), project)

    def timed(gpu, target, problem, sample, choices, variants, real=planner.time_choices):
        if problem.kind != "fused":
            return [(choices[0], 100)]
        timings = real(gpu, target, problem, sample, choices, variants)
        counts[choices[0].family] = len({choice for choice, _ in timings} & set(choices))
        return timings

    counts = {}
    monkeypatch.setattr(fusion, "_LEAST_GAIN_US", -np.inf)
    monkeypatch.setitem(select._BREADTH, "quick", (3, 1, 1))
    monkeypatch.setattr(planner, "time_choices", timed)
    with cs.options(tune="quick"):
        engine = cs.compile(block, x := np.ones((1, 4, 12, 12), np.float16))
    assert (engine(x) == 36 / 16 * 9 / 16 * 2).all()
    assert counts == {"stem": 3, "chain": 3}


@pytest.mark.parametrize(
    ("slice_us", "count"), [({2: 9, 4: 9}, 1), ({2: 4, 4: 3}, 2), ({2: 4, 4: 1}, 4), ({2: 4, 4: None}, 2)]
)
def test_a_stretch_runs_in_slices_only_if_that_was_timed_to_be_faster(stand_in, slice_us, count, monkeypatch, tmp_path):
    """The whole batch takes 10 us in each layer, and the estimates favour two slices. None stands for no kernel."""
    x, weights = np.ones((4, 4, 16, 16), np.float32), {"a": W, "b": W}
    model = onnx_model(
        "(float[4, 4, 16, 16] x) => (float[4, 4, 16, 16] y) { c = Conv(x, a)  y = Conv(c, b) }", **weights
    )

    def timed(gpu, target, problem, sample, choices, variants):
        return [(choices[0], 100 if problem.kind == "fused" else 1)]

    def raced(gpu, target, programs, contents, real=compiling.time_networks):
        """The stand-in's clock sees only launches, so it is told each one's share of the batch."""
        for program in programs:
            slices = program.steps[0].label.slice[1]
            stand_in.duration_us = lambda launch, slices=slices: slice_us.get(slices, 10)
            yield from real(gpu, target, [program], contents)

    def rank(problem, *rest, real=planner.rank):
        if slice_us.get(len(x) // problem.tensors[0].shape[0], 10) is None:
            raise cs.Unsupported("no kernel")
        return real(problem, *rest)

    def slices_of(engine):
        return len(engine.explain().steps) // 2

    monkeypatch.setattr(EnginePlanner, "memory_floor_us", lambda _, problem: 1e3 * (problem.traffic_bytes > 2**15))
    monkeypatch.setattr(planner, "time_choices", timed)
    monkeypatch.setattr(planner, "rank", rank)
    monkeypatch.setattr(compiling, "time_networks", raced)
    assert slices_of(cs.compile(model, x)) == 1
    with cs.options(tune="quick"):
        engine = cs.compile(model, x)
    assert slices_of(engine) == count
    assert (engine(x) == 16).all()

    monkeypatch.setattr(compiling, "time_networks", None)
    for tune, wanted in (("quick", count), ("off", count), ("estimate", 1)):
        with cs.options(tune=tune):
            assert slices_of(cs.compile(model, x)) == wanted

    engine.save(tmp_path / "sliced.engine")
    for path in saved.RESULTS.files():
        path.unlink()
    loaded = cs.load(tmp_path / "sliced.engine", rebuild=False)
    loaded.update_weights({"a": 2 * W})
    assert loaded.explain().steps[-1].result == engine.explain().steps[-1].result
    assert (loaded(x) == 32).all()
