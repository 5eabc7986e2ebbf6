"""The emulator as users reach it."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import as_strided

import convsmith as cs

X = np.ones((1, 8, 4, 4), np.float16)


def test_it_stands_in_for_every_ptx_function():
    package = Path(cs.__file__).parent
    real = set(re.findall(r"^DEVICE \S+ (\w+)\(", (package / "kernels/core/ptx.cuh").read_text(), re.MULTILINE))
    assert len(real) > 40
    assert real <= set(re.findall(r"\w+", (package / "emulator/native/ptx.hpp").read_text()))


def test_all_assembly_is_in_the_ptx_layer():
    headers = list(Path(cs.__file__).parent.glob("kernels/**/*.cuh"))
    assert [path.name for path in headers if re.search(r"\basm\b", path.read_text())] == ["ptx.cuh"]


def test_pytorch_tensors_on_the_cpu():
    x = torch.ones(1, 8, 4, 4, dtype=torch.bfloat16)
    with cs.options(device="emulator"):
        assert cs.conv2d(x, x).item() == 128
        assert cs.explain(cs.conv2d, x, x).target.arch == "sm_90"


@pytest.mark.parametrize("family", ["simt", "mma", "wgmma"])
def test_offsets_past_2_to_the_31(family):
    """The images lie 4 GiB apart, in memory that is otherwise never touched."""
    step = 2**31 + 1024
    x = as_strided(np.empty(step + 1024, np.float16), (2, 3, 3, 8), (2 * step, 48, 16, 2))
    x[0], x[1] = 1, 2
    with cs.options(device="emulator", family=family):
        y = cs.conv2d(x, np.ones((8, 3, 3, 8), np.float16), layout="NHWC")
    assert y.reshape(2, 8).tolist() == [[72] * 8, [144] * 8]


def test_without_a_compiler(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with cs.options(device="emulator"), pytest.raises(cs.CompileError, match=r"needs a C\+\+ compiler.*install g\+\+"):
        cs.conv2d(X, X, stride=5)


def test_a_problem_too_large():
    x, w = np.empty((32, 256, 56, 56), np.float16), np.empty((256, 256, 3, 3), np.float16)
    with cs.options(device="emulator"), pytest.raises(cs.Unsupported, match="too large to emulate"):
        cs.conv2d(x, w)
