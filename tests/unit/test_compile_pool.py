"""The pool that compiles kernels."""

import os
from types import SimpleNamespace

import pytest

from convsmith.runtime import compile_pool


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
