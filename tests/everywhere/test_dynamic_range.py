"""Values that a 16-bit network must keep in float32: statistics, large constants and small filters."""

import io

import numpy as np
import onnx
import pytest
import torch
from torch.nn import functional

import convsmith as cs
import convsmith.torch
from tests.networks import Function, exported
from tests.places import CPU, EMULATORS, GPUS, on

everywhere = on([CPU, EMULATORS[-1], GPUS[-1]])


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def standardised(x):
    z = x - x.mean(-1, True)
    return z / (z.pow(2).mean(-1, True) + 1e-5).sqrt()


MASK = torch.arange(8)[:, None] + torch.arange(8) >= 7  # which covers the last row wholly


def masked_softmax(x):
    return (x @ x.transpose(0, 1)).masked_fill(MASK, -1e9).softmax(-1)


def added_mask(x):
    return (x @ x.transpose(0, 1) + MASK * -1e9).softmax(-1)


FILTERS = 0.02 * randn(8, 8, 3, 3)
# Each has a function, its input, and the largest error as a share of the result's largest value.
CASES = {
    "a norm of zero": (lambda x: functional.normalize(x, dim=1), torch.zeros(1, 4, 2, 2), 0),
    "a variance over long rows": (standardised, 300 * randn(8, 32768), 2e-3),
    "a sum of squares through views": (
        lambda x: x * (x * x).flatten(2).sum(2).rsqrt()[..., None, None].expand_as(x),
        300 * randn(2, 3, 40, 40),
        2e-3,
    ),
    "a row that is wholly masked": (masked_softmax, randn(8, 8), 5e-3),
    "a mask that is added": (added_mask, randn(8, 8), 5e-3),
    "a divisor folded into small filters": (
        lambda x: functional.conv2d(x, FILTERS) / 65535,
        20000 * randn(1, 8, 8, 8).abs().clamp(max=1),
        2e-3,
    ),
}


def assert_close(got, name):
    function, x, share = CASES[name]
    wanted = function(x.half().float())
    assert (torch.as_tensor(got).cpu().float() - wanted).abs().max() <= share * wanted.abs().max()


@everywhere
@pytest.mark.parametrize("name", CASES)
def test_from_a_module(place, name):
    function, x, _ = CASES[name]
    with place.options():
        assert_close(cs.compile(Function(function), x, dtype="float16")(x.half().float()), name)


@pytest.mark.parametrize("name", CASES)
def test_from_onnx(name):
    function, x, _ = CASES[name]
    model = onnx.load(io.BytesIO(exported(Function(function), x)))
    assert_close(cs.compile(model, dtype="float16")(x.half().float().numpy()), name)


@pytest.mark.parametrize("name", CASES)
def test_under_torch_compile(name):
    function, x, _ = CASES[name]
    torch.compiler.reset()
    with torch.no_grad():
        compiled = torch.compile(function, backend=cs.torch.backend, options={"dtype": "float16"})
        assert_close(compiled(x.half().float()), name)


def test_the_check_names_the_step_that_underflows_and_a_cure():
    """The product is too small for float16, though no rule can tell that from the graph."""
    small = np.full((4, 4, 1, 1), 1e-3, np.float32) * np.eye(4, dtype=np.float32)[..., None, None]

    def layers(x):
        y = cs.conv2d(x, small)
        return cs.conv2d(x, small * 1e3) / cs.max_pool2d(y, 1, 2).mean([2, 3])[..., None, None] * 1e-1

    x = np.ones((1, 4, 2, 2), np.float32)
    x[:, 0] = 1e-5
    drift = cs.compile(layers, x, dtype="float16").check(x)
    assert "underflows float16" in drift.finding
    assert cs.compile(layers, x, dtype="float16", keep_float32=drift.keep_float32).check(x).ok
