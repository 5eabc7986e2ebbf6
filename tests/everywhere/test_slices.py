"""Stretches of steps that run on one slice of the batch after another. tests/driver has the timing that picks them."""

from importlib import import_module
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import convsmith as cs
from convsmith.engine.planner import EnginePlanner
from convsmith.graph import slices
from tests.everywhere.test_chains import longest_chains  # noqa: F401
from tests.everywhere.test_quantised_networks import SAMPLES, residual_network
from tests.everywhere.test_random_graphs import Builder
from tests.models import noise
from tests.places import CPU, EMULATORS, GPUS, on

compiling = import_module("convsmith.engine.compile")
somewhere = on([EMULATORS[-1], GPUS[1], GPUS[-1]])
# By its estimates every step gains from slices, and launches are free.
EAGER = SimpleNamespace(memory_floor_us=lambda p: p.tensors[p.written[0]].size ** 2, copy_us=lambda moved_bytes: 0)


@pytest.fixture
def two_slices(monkeypatch):
    def stretches(steps, outputs, advisor):
        return [each._replace(counts=[2]) for each in slices.stretches(steps, outputs, EAGER)]

    monkeypatch.setattr(compiling, "stretches", stretches)
    monkeypatch.setattr(EnginePlanner, "slice_count", lambda *_: 2)


@pytest.fixture
def on_the_cpu_too(monkeypatch):
    def lowered(graph, real=compiling.lowered):
        steps = real(graph)
        for stretch in slices.stretches(steps, graph.outputs, EAGER):
            steps = slices.in_slices(steps, graph.outputs, stretch, stretch.counts[0])
        return steps

    monkeypatch.setattr(compiling, "lowered", lowered)


def in_second_slice(engine):
    return [step for step in engine.explain().steps if "(slice 2 of" in step.result]


@pytest.mark.usefixtures("on_the_cpu_too")
def test_random_networks(seed):
    """Their views move the batch to other axes, and their concats and reductions mix its images."""
    sliced = 0
    for each in range(10 * seed, 10 * seed + 10):
        x = np.random.default_rng(each).standard_normal((2 + each % 3, 8, 6, 4), np.float32)
        with CPU.options():
            engine = cs.compile(lambda x, each=each: Builder(each, x).outputs(16), x)
        for got, wanted in zip(engine(x), Builder(each, torch.tensor(x).double()).outputs(16), strict=True):
            np.testing.assert_allclose(got, wanted, 1e-4, 1e-4 * max(wanted.abs().max(), 1), err_msg=f"seed {each}")
        sliced += bool(in_second_slice(engine))
    assert sliced


@pytest.mark.usefixtures("on_the_cpu_too")
@pytest.mark.parametrize(
    "mixed",
    [
        lambda y: y + y.mean(0, True),
        lambda y: y + y[:1],
        lambda y: y[1:3] + y[:2],
        lambda y: cs.concat([y[2:], y[:2]]) + y,
        lambda y: y * y.permute(1, 0, 2, 3),
    ],
    ids=["a mean", "the first image", "neighbours", "a rotation", "a transpose"],
)
def test_a_step_that_mixes_images_waits_for_all_the_slices(mixed):
    def network(x):
        return cs.conv2d(cs.relu(mixed(cs.conv2d(cs.tanh(cs.conv2d(x, weight)), weight))), weight)

    x, weight = noise(4, 4, 4, 4), noise(4, 4, 1, 1)
    with CPU.options():
        engine = cs.compile(network, x)
    with pytest.MonkeyPatch.context() as patch, CPU.options():
        patch.setattr(slices, "stretches", lambda *_: [])
        whole = cs.compile(network, x)
    assert in_second_slice(engine)
    assert not in_second_slice(whole)
    np.testing.assert_allclose(engine(x), whole(x), 1e-5, 1e-5)


@somewhere
@pytest.mark.usefixtures("two_slices", "longest_chains")
def test_fused_steps(place):
    shapes = (16, 4, 3, 3), (32, 16, 1, 1), (32, 1, 3, 3), (16, 32, 1, 1)
    weights = [(noise(*shape) / np.prod(shape[1:]) ** 0.5).astype(np.float16) for shape in shapes]

    def network(x):
        stem, expand, depthwise, project = weights
        y = cs.max_pool2d(cs.conv2d(x, stem), 2)
        y = cs.conv2d(cs.relu(cs.conv2d(y, expand)), depthwise, padding=1, groups=32)
        return cs.conv2d(y * cs.sigmoid(y.mean((2, 3), True)), project)

    x = noise(4, 4, 12, 12).astype(np.float16)
    with place.options(tune="estimate"):
        engine = cs.compile(network, given := place.put(x))
    with CPU.options():
        wanted = cs.compile(network, x, dtype="float32")(x)
    np.testing.assert_allclose(place.get(engine(given)), wanted, 0.01, 0.01)
    assert [step.launches[0].family for step in in_second_slice(engine)][:2] == ["stem", "chain"]


@somewhere
@pytest.mark.usefixtures("two_slices")
def test_an_int8_network_gives_the_same_bits_in_less_memory(place, monkeypatch):
    def compiled():
        with place.options(tune="estimate"):
            return cs.compile(residual_network(), x, dtype="int8", calibration=[*map(place.put, SAMPLES)])

    x = place.put(noise(2, 3, 20, 20))
    engine = compiled()
    monkeypatch.setattr(EnginePlanner, "slice_count", lambda *_: 1)
    whole = compiled()
    np.testing.assert_array_equal(place.get(engine(x)), place.get(whole(x)))
    assert engine.explain().arena_bytes < whole.explain().arena_bytes
    assert engine.explain().notes == whole.explain().notes


@somewhere
@pytest.mark.usefixtures("two_slices")
def test_check_finds_an_overflow_in_a_later_slice(place):
    def network(x):
        return cs.conv2d(cs.relu(cs.conv2d(x, 100 * weight, padding=1)), weight / 1000, padding=1)

    x, weight = np.ones((2, 8, 4, 4), np.float32), np.ones((8, 8, 3, 3), np.float32)
    with place.options(tune="estimate"):
        engine = cs.compile(network, place.put(x), dtype="float16")
    assert in_second_slice(engine)
    assert engine.check(place.put(x)).ok
    x[1] = 50
    drift = engine.check(place.put(x))
    assert "overflows" in drift.finding
    assert drift.node == "conv2d_1 + relu_1"


@pytest.mark.usefixtures("two_slices", "longest_chains")
@pytest.mark.parametrize("batch", [2, 4])
def test_a_chains_residual_is_never_cut_to_one_pixel(batch):
    def network(x):
        y = cs.tanh(cs.conv2d(x, first, stride=32))
        hidden = cs.relu(cs.conv2d(y[:, :16], second) + y)
        return cs.conv2d(hidden, third), hidden

    x = noise(batch, 8, 32, 32).astype(np.float16)
    first, second, third = ((noise(k, c, 1, 1) / 4).astype(np.float16) for k, c in ((32, 8), (32, 16), (16, 32)))
    with EMULATORS[-1].options(tune="estimate"):
        engine = cs.compile(network, x)
    with CPU.options():
        wanted = cs.compile(network, x, dtype="float32")(x)
    for pair in zip(engine(x), wanted, strict=True):
        np.testing.assert_allclose(*pair, 0.01, 0.01)
    assert any(step.launches[0].family.endswith("chain") for step in in_second_slice(engine)) == (batch > 2)
