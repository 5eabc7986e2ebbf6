"""Each epilogue function against PyTorch's, on each device."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import convsmith as cs
from convsmith.ops.trace_epilogue import ACTIVATIONS
from tests.places import CPU, EMULATORS, GPUS, on

SOME_PLACES = [CPU, EMULATORS[0], GPUS[0], GPUS[-1]]
VALUES = np.array([*np.linspace(-9, 9, 73), -200, -30, 1e-6, 30, 200, np.nan])
FUNCTIONS = {
    **{name: (name, getattr(functional, name, None) or getattr(torch, name, None)) for name in ACTIVATIONS},
    "gelu_tanh": (lambda y: cs.gelu(y, approximate="tanh"), lambda y: functional.gelu(y, approximate="tanh")),
    "parameters": (
        lambda y: cs.leaky_relu(y, 0.25) + cs.elu(y, alpha=2) + cs.round(y * 0.37, decimals=1),
        lambda y: functional.leaky_relu(y, 0.25) + functional.elu(y, 2) + torch.round(y * 0.37, decimals=1),
    ),
    "arithmetic": (
        lambda y: (2 - y) / (abs(-y) + 1) + 3 / cs.maximum(y, 1) * cs.minimum(2, y) + cs.clip(y, max=4),
        lambda y: (2 - y) / (y.abs() + 1) + 3 / y.clamp(min=1) * y.clamp(max=2) + y.clamp(max=4),
    ),
}


@on(SOME_PLACES)
@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-6), (np.float64, 1e-14)])
def test_function(place, name, dtype, tolerance):
    ours, theirs = FUNCTIONS[name]
    x = VALUES.astype(dtype).reshape(1, 1, 1, -1)
    y = place.conv2d(x, np.ones((1, 1, 1, 1), dtype), epilogue=ours)
    np.testing.assert_allclose(y, theirs(torch.from_numpy(x)).numpy(), rtol=tolerance, atol=tolerance)


@on(SOME_PLACES)
def test_accumulating_into_out(place):
    x, w, out = (place.put(np.ones(shape, np.float16)) for shape in ((2, 9, 9, 16), (24, 1, 1, 16), (2, 9, 9, 24)))
    with place.options():
        for scale in (1, 2, 0.5):
            cs.conv2d(x, w, layout="NHWC", epilogue=lambda y, scale=scale: scale * y + out, out=out)
    assert (place.get(out) == 1 + 3.5 * 16).all()


@on(SOME_PLACES)
@pytest.mark.parametrize("out_dtype", ["float16", "bfloat16"])
def test_narrowing_rounds_to_nearest_even(place, out_dtype):
    edges = [
        0,
        2.0**-25,
        1.5 * 2.0**-24,
        2.0**-14,
        1 + 2.0**-11,
        1 + 3 * 2.0**-11,
        1 + 2.0**-8,
        65519,
        65520,
        3.4e38,
        np.inf,
    ]
    x = np.array([*edges, *np.negative(edges), np.nan, *np.random.default_rng(0).standard_normal(200)], np.float32)
    y = place.conv2d(x.reshape(1, 1, 1, -1), np.ones((1, 1, 1, 1), np.float32), out_dtype=out_dtype)
    np.testing.assert_array_equal(y.ravel(), torch.from_numpy(x).to(getattr(torch, out_dtype)).double().numpy())
