"""The pool that compiles kernels."""

import gc
import os
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest

import convsmith as cs
from convsmith.engine.planner import EnginePlanner, KernelBundle
from convsmith.runtime import compile_pool
from convsmith.settings import Options
from convsmith.spec.target import TARGETS


@pytest.mark.parametrize(
    ("limit", "cores"), [("max 100000", 6), ("250000 100000", 3), ("6400000 100000", 6), (None, 6)]
)
def test_it_takes_the_cores_that_affinity_and_the_container_allow(limit, cores, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(6)), raising=False)
    monkeypatch.setattr(compile_pool, "_CGROUP_LIMIT", tmp_path / "cpu.max")
    if limit:
        (tmp_path / "cpu.max").write_text(f"{limit}\n")
    assert compile_pool.usable_cores() == cores


def test_each_source_is_built_once():
    built = []
    compile_pool.compile_all(lambda launch: built.append(launch.source), [SimpleNamespace(source=s) for s in "abab"])
    assert sorted(built) == ["a", "b"]


def test_a_slow_build_of_a_training_step_shows_its_progress(monkeypatch, capsys):
    monkeypatch.setattr("convsmith.engine.planner._PATIENCE_S", 0.01)
    monkeypatch.setattr("convsmith.runtime.binaries.binary", lambda *_: time.sleep(0.1) or b"cubin")
    target, launches = TARGETS["sm_80"], [SimpleNamespace(source=text, name="kernel") for text in "aba"]
    for shows, said in ((False, ""), (True, "convsmith: compiling 2 kernels\n")):
        planner = EnginePlanner(target, Options(), KernelBundle.empty(target))
        planner.shows_progress = shows
        planner.compile(launches, None)
        assert (capsys.readouterr().err, len(planner.bundle.cubins)) == (said, 2)


def test_a_layer_is_compiled_while_the_fusions_of_later_ones_are_weighed(monkeypatch):
    began, usual, waited = threading.Event(), EnginePlanner.time_us, []

    def time_us(planner, problem):
        if problem.kind == "fused" and problem.pool:
            waited.append(began.wait(30))
        return usual(planner, problem)

    monkeypatch.setattr("convsmith.runtime.binaries.binary", lambda *_: began.set() or b"cubin")
    monkeypatch.setattr(EnginePlanner, "time_us", time_us)
    weight = np.ones((8, 8, 3, 3), np.float16)
    with cs.options(arch="sm_80"):
        cs.compile(
            lambda x: cs.max_pool2d(cs.conv2d(cs.relu(cs.conv2d(x, weight)), weight), 2),
            cs.symbol((1, 8, 16, 16), "float16"),
        )
    assert set(waited) == {True}


def test_kernels_are_compiled_once_and_while_later_steps_are_planned(monkeypatch):
    compiled, began, usual = [], threading.Event(), EnginePlanner.ranking

    def ranking(planner, problem):
        assert problem.kind != "resample" or began.wait(30)
        return usual(planner, problem)

    monkeypatch.setattr("convsmith.runtime.binaries.binary", lambda s, _: began.set() or compiled.append(s) or b"cubin")
    monkeypatch.setattr(EnginePlanner, "ranking", ranking)
    weight = np.ones((8, 8, 3, 3), np.float32)
    with cs.options(arch="sm_80"):
        engine = cs.compile(lambda x: cs.max_pool2d(cs.conv2d(x, weight), 2), cs.symbol((1, 8, 8, 8), "float32"))
    assert sorted(compiled) == sorted(launch.source for launch in engine.explain().launches)


def test_a_build_puts_the_collectors_thresholds_back_even_if_it_fails():
    def failing(x):
        during.append(gc.get_threshold())
        cs.compile(cs.relu, np.ones(2, np.float32))
        during.append(gc.get_threshold())
        raise KeyError

    before, during = gc.get_threshold(), []
    with pytest.raises(KeyError):
        cs.compile(failing, np.ones(2, np.float32))
    assert gc.get_threshold() == before != during[0] == during[1]
