"""A layer and a network, small enough to emulate many times, whose results are exact in float16."""

import numpy as np
import pytest

import convsmith as cs

_RANDOM = np.random.default_rng(0)
X, W = (_RANDOM.integers(-2, 3, shape).astype(np.float16) for shape in ((1, 6, 6, 64), (64, 3, 3, 64)))
POINTWISE = _RANDOM.integers(-1, 2, (64, 1, 1, 64)).astype(np.float16) / 64
WITH_A_WORKSPACE = {"family": "mma", "config": {"split_k": 2}}
WITH_CLUSTERS = {"family": "wgmma", "config": {"split_k": 2}}


def layer(x, w=W, **keywords):
    return cs.conv2d(x, w, layout="NHWC", **keywords)


def network(x):
    """It has constants, an arena, and launches that read neither an input nor an output."""
    y = layer(layer(layer(x, epilogue="relu6"), POINTWISE * 64, epilogue="relu6"), POINTWISE)
    return y.max((1, 2))


def on_the_cpu(function, x):
    with cs.options(device="cpu", family=None, config=None, arch=None):
        return cs.compile(function, x)(x)


def on_machines(*machines):
    return pytest.mark.parametrize("machine", machines, ids=lambda m: f"{m.name}-{m.driver}-nvrtc{m.nvrtc[0]}")
