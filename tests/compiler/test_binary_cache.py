"""The binary cache."""

import os

import pytest

import convsmith as cs
from convsmith.runtime import binaries, nvrtc

SOURCE = 'extern "C" __global__ void nothing() {}'


@pytest.fixture
def compiled(monkeypatch):
    """The architectures that NVRTC was asked for."""
    asked, real = [], nvrtc.compile_source
    monkeypatch.setattr(nvrtc, "compile_source", lambda source, arch: asked.append(arch) or real(source, arch))
    return asked


def test_each_source_architecture_and_version_compiles_once(cache, compiled, monkeypatch):
    first = binaries.binary(SOURCE, "sm_75")
    assert binaries.binary(SOURCE, "sm_75") == first
    assert binaries.binary(SOURCE, "sm_80") != first
    binaries.binary(SOURCE + " ", "sm_75")
    monkeypatch.setattr(nvrtc, "version", lambda: (99, 0))
    binaries.binary(SOURCE, "sm_75")
    assert compiled == ["sm_75", "sm_80", "sm_75", "sm_75"]


def test_a_damaged_binary_is_rebuilt(cache, compiled):
    whole = binaries.binary(SOURCE, "sm_75")
    (path,) = binaries.BINARIES.files()
    path.write_bytes(path.read_bytes()[:500])
    assert binaries.binary(SOURCE, "sm_75") == whole
    assert len(compiled) == 2


def test_an_unwritable_cache_only_warns(cache):
    cache.write_text("a file in the folder's place")
    with pytest.warns(RuntimeWarning, match="CONVSMITH_CACHE"):
        assert binaries.binary(SOURCE, "sm_75").startswith(b"\x7fELF")


def test_trimming_drops_what_was_used_longest_ago(cache):
    keys = [digit * 40 for digit in "abc"]
    for age, key in enumerate(keys):
        binaries.cached(key, lambda: bytes(1000))
        os.utime(binaries.BINARIES.path(key), (age, age))
    binaries.cached(keys[0], pytest.fail)
    binaries.BINARIES.trim(2500)
    assert [path.stem for path in binaries.BINARIES.files()] == [keys[0], keys[2]]


def test_a_report_compiles_each_launch():
    with cs.options(arch="sm_86", config={"split_k": 2}):
        report = cs.explain(cs.conv2d, cs.symbol((1, 64, 8, 8), "float16"), cs.symbol((8, 64, 3, 3), "float16"))
    assert [cubin[:4] for cubin in report.compile()] == [b"\x7fELF"] * 3  # a relayout, the product and its sum
