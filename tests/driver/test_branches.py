"""Steps that run side by side. The stand-in runs the latest ready node first, so a missing edge changes the result."""

import random

import numpy as np
import pytest

import convsmith as cs
from convsmith.engine import branches
from tests.driver.workloads import WITH_A_WORKSPACE, X, layer, on_machines, on_the_cpu
from tests.stand_in import driver
from tests.stand_in.arrays import DeviceArray, captured, values_of
from tests.stand_in.machines import CUDA_12_2, CUDA_12_8, HOPPER

pytestmark = pytest.mark.usefixtures("stand_in")


def shuffled(x, seed):
    """A layer that shifts the image and permutes its channels, and so is exact."""
    weight = np.zeros((64, 3, 3, 64), np.float16)
    weight[np.arange(64), seed % 3, seed // 3 % 3, np.random.default_rng(seed).permutation(64)] = 1
    return layer(x, weight, padding=1)


def towers(x):
    """Three towers of three layers, of which the last ends in a result of its own."""
    root = shuffled(x, 0)
    a, b, c = (shuffled(shuffled(shuffled(root, seed), seed + 1), seed + 2) for seed in (1, 4, 7))
    return shuffled(cs.maximum(a, b), 10), c


def longest_path(graph):
    lengths = {}
    for node in graph.work:
        lengths[node] = 1 + max((lengths[each] for each in graph.after[node]), default=0)
    return max(lengths.values())


def assert_right(function, results):
    np.testing.assert_array_equal(list(map(values_of, results)), on_the_cpu(function, X))


@on_machines(HOPPER, CUDA_12_2)
def test_towers_run_side_by_side(stand_in):
    with cs.options(config={"split_k": 1}):
        engine = cs.compile(towers, X)
    assert_right(towers, engine(DeviceArray(X)))
    graph = stand_in.live(driver.Graph)[0]
    assert len(graph.work) >= 11
    assert longest_path(graph) <= 7


@on_machines(HOPPER, CUDA_12_2, CUDA_12_8)
def test_a_capture_branches_and_joins_again(stand_in, cupy, stream, machine):
    with cs.options(config={"split_k": 1}):
        engine, x = cs.compile(towers, X), cupy.asarray(X)
    with captured(stream) as graph:
        first = engine(x)
        results = engine(first[1])
        (capture,) = stand_in._captures()
    graph.replay()
    assert_right(lambda x: towers(towers(x)[1]), results)
    assert (longest_path(capture.graph) == len(capture.graph.work)) == (machine is CUDA_12_2)


def test_long_steps_keep_their_order(stand_in, monkeypatch):
    monkeypatch.setattr(branches, "_SHORT_US", 0)
    engine = cs.compile(towers, X)
    assert_right(towers, engine(DeviceArray(X)))
    graph = stand_in.live(driver.Graph)[0]
    assert longest_path(graph) == len(graph.work)


def test_a_random_graph_whose_steps_share_memory(seed, monkeypatch):
    """The arena is planned as for one step at a time, so values and workspaces reuse each other's bytes."""
    monkeypatch.setattr("convsmith.engine.compile._firsts_beside", lambda *_: ())
    monkeypatch.setattr(branches, "_FARTHEST", (32, 2)[seed % 2])

    def function(x):
        pick, values = random.Random(seed).choice, [x]
        for index in range(9):
            values.append(shuffled(pick(values[-4:]), index) + (pick(values) if index % 2 else 0))
        return values[-1], values[-3]

    with cs.options(**WITH_A_WORKSPACE):
        engine = cs.compile(function, X)
    assert_right(function, engine(DeviceArray(X)))
