"""The pool that compiles kernels."""

import os
import time
from types import SimpleNamespace

import pytest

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
