"""Resizing and padding, where the exporters, the references and the types have corners."""

import io

import numpy as np
import onnx
import pytest
import torch
from torch.nn import functional

import convsmith as cs
from tests.networks import Function, exported
from tests.places import CPU, EMULATORS, GPUS, on
from tests.quantised import by_onnx_runtime

everywhere = on([CPU, EMULATORS[-1], GPUS[-1]])


@everywhere
@pytest.mark.parametrize(("mode", "scale"), [("bilinear", 0.5), ("bicubic", 1.7)])
def test_aligned_corners_with_a_fractional_length(place, mode, scale):
    x = torch.arange(49.0).reshape(1, 1, 7, 7)
    module = Function(lambda x: functional.interpolate(x, scale_factor=scale, mode=mode, align_corners=True))
    model = onnx.load(io.BytesIO(exported(module, x)))
    with place.options():
        got = cs.compile(model)(x.numpy())
    np.testing.assert_allclose(got, module(x), atol=1e-4)
    np.testing.assert_allclose(got, by_onnx_runtime(model, x.numpy())[0], atol=1e-4)


@everywhere
@pytest.mark.parametrize(("mode", "size"), [("bilinear", (4, 4)), ("bicubic", (1, 11))])
def test_antialiasing_with_aligned_corners(place, mode, size):
    x = torch.arange(64.0).reshape(1, 1, 8, 8)
    module = Function(lambda x: functional.interpolate(x, size, mode=mode, antialias=True, align_corners=True))
    with place.options():
        np.testing.assert_allclose(cs.compile(module, x)(x), module(x), atol=1e-4)


def test_uint8_is_clipped_after_each_axis_as_in_pytorch():
    x = 255 * torch.randint(2, (1, 3, 8, 8), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    module = Function(lambda x: functional.interpolate(x, (19, 21), mode="bicubic"))
    np.testing.assert_allclose(cs.compile(module, x)(x).int(), module(x).int(), atol=1)


@everywhere
@pytest.mark.parametrize(("dtype", "value"), [("uint8", 114), ("int16", -300), ("int64", 2**40), ("bool", 1)])
def test_integers_are_padded_with_a_value(place, dtype, value):
    x = np.zeros((1, 3, 2, 2), dtype)
    with place.options():
        got = cs.compile(lambda x: cs.pad(x, (1, 0, 0, 2), value=value), x)(x)
    np.testing.assert_array_equal(got, np.pad(x, ((0, 0), (0, 0), (0, 2), (1, 0)), constant_values=value), strict=True)
