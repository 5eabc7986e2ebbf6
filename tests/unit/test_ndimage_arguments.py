"""What convsmith.ndimage accepts, refuses and reports."""

import inspect
import weakref

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from scipy import ndimage as scipy_ndimage

import convsmith as cs
from convsmith import ndimage

X = np.random.default_rng(0).random((6, 7, 3), np.float32)
W = np.arange(6.0).reshape(2, 3)


@pytest.fixture(autouse=True)
def _on_the_cpu(monkeypatch):
    monkeypatch.setenv("CONVSMITH_DEVICE", "cpu")


@pytest.mark.parametrize("name", [name for name in ndimage.__all__ if "separable" not in name])
def test_signatures_are_scipy_s(name):
    def shape(function):
        return [(each.name, each.kind, each.default) for each in inspect.signature(function).parameters.values()]

    assert shape(getattr(ndimage, name)) == shape(getattr(scipy_ndimage, name))


@pytest.mark.parametrize(
    ("name", "arguments", "keywords"),
    [
        ("correlate1d", ([2, 8, 0, 4, 1, 9, 9, 0], [1, 3]), {}),
        ("correlate", (X, W), {"axes": (2, 0), "origin": (1, 0), "mode": "grid-wrap"}),
        ("convolve", (X[..., 0], W), {"axes": (1, 0), "origin": (-1, 1), "output": float}),
        ("correlate", (X, [[[2]]]), {"output": "f8"}),
        ("gaussian_filter", (X, (2, 0, 1)), {"order": (1, 0, 2), "radius": (3, None, None), "truncate": 2}),
        ("gaussian_filter", (X, 0), {}),
        ("gaussian_filter", (np.array(3, np.float32), 1), {}),
        ("gaussian_filter", (X[:0], 1), {}),
        ("uniform_filter", (X, 4), {"axes": -2, "origin": 1}),
        ("laplace", (X,), {"axes": (0, 1)}),
        ("laplace", (100 * X,), {"output": np.int16}),
    ],
)
def test_forms_of_argument(name, arguments, keywords):
    ours, theirs = (getattr(module, name)(*arguments, **keywords) for module in (ndimage, scipy_ndimage))
    np.testing.assert_allclose(ours, theirs, atol=1e-5, strict=True)


@pytest.mark.parametrize("convert", [torch.from_numpy, jnp.asarray])
def test_the_result_is_of_the_input_s_kind(convert):
    x = convert((255 * X).astype(np.uint8))
    result = ndimage.correlate(x, convert(W.astype(np.int32)), convert(X).dtype, axes=(0, 1))
    assert type(result) is type(x)
    np.testing.assert_array_equal(result, scipy_ndimage.correlate(np.asarray(x), W, np.float32, axes=(0, 1)))


def test_a_repeated_call_sees_changed_weights_and_keeps_no_array():
    x, weights = X.copy(), np.array([1.0, 2.0])
    for change in (0, 1):
        weights += change
        np.testing.assert_allclose(ndimage.correlate1d(x, weights), scipy_ndimage.correlate1d(x, weights), rtol=1e-6)
    ndimage.correlate1d(x, weights, 1)
    with pytest.raises(cs.InvalidProblem, match=r"axis is 1\.0"):
        ndimage.correlate1d(x, weights, 1.0)
    watch = weakref.ref(x)
    del x
    assert watch() is None


def test_an_output_that_partly_overlaps_the_input():
    buffer = X[..., 0].copy()
    expected = scipy_ndimage.correlate(buffer[:-1], W)
    np.testing.assert_allclose(ndimage.correlate(buffer[:-1], W, buffer[1:]), expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "arguments", "keywords", "message"),
    [
        ("correlate", (W,), {}, r"weights has shape \(2, 3\); it must have 3 axes"),
        ("correlate", (np.ones((102, 102, 102)),), {}, "number up to 1048576"),
        ("correlate", ([[[1], [1, 2]]],), {}, "not a table of numbers"),
        ("correlate1d", ([],), {}, "not be empty"),
        ("correlate1d", ([1j],), {}, "real numbers"),
        ("correlate1d", ([1, 2],), {"origin": 1}, "origin is 1; for 2 taps it must be from -1 to 0"),
        ("correlate1d", ([1],), {"axis": 3}, "axis is 3, but input has 3 axes"),
        ("correlate1d", ([1],), {"mode": "edge"}, "mode is 'edge'"),
        ("correlate1d", ([1],), {"cval": "0"}, "cval is '0'"),
        ("correlate1d", ([1],), {"output": np.empty((6, 7))}, r"output has shape \(6, 7\)"),
        ("correlate1d", ([1],), {"output": np.broadcast_to(X, X.shape)}, "output .* is read-only"),
        ("correlate1d", ([1],), {"output": complex}, "output has type complex128"),
        ("gaussian_filter", ((1, 2),), {}, "one for each filtered axis"),
        ("gaussian_filter", (-1,), {}, "sigma is -1"),
        ("gaussian_filter", (1e9,), {}, "smaller radius"),
        ("gaussian_filter", (0,), {"mode": "x"}, "mode is 'x'"),
        ("gaussian_filter", (1,), {"order": -1}, "order is -1"),
        ("gaussian_filter", (1,), {"axes": (0, -3)}, "no axis twice"),
        ("uniform_filter", (-3,), {}, "size is -3"),
    ],
)
def test_bad_input(name, arguments, keywords, message):
    with pytest.raises(cs.Error, match=message):
        getattr(ndimage, name)(X, *arguments, **keywords)


def explain(function, shape, *arguments, dtype="float32", **keywords):
    with cs.options(device="auto", arch="sm_75"):
        return cs.explain(function, cs.symbol(shape, dtype), *arguments, **keywords)


def test_two_axes_to_a_pass():
    for shape, sigma, passes in (
        ((500, 500), 3, 1),
        ((500, 500, 3), (3, 3, 0), 1),
        ((50, 50, 50), 1, 2),
        ((9,) * 4, 1, 2),
    ):
        report = explain(ndimage.gaussian_filter, shape, sigma, dtype="uint8")
        assert [launch.family for launch in report.launches] == ["filter"] * passes
        assert (report.workspace_bytes > 0) == (passes > 1)


def test_sizes_and_weights_are_arguments():
    first = explain(ndimage.correlate, (8, 300, 400), np.ones((1, 3, 3))).launches[0]
    with cs.options(config=first.config):
        assert explain(ndimage.correlate, (5, 77, 120), np.full((1, 3, 3), 0.5)).launches[0].source == first.source


def test_a_one_channel_convolution_reaches_the_same_kernels():
    report = explain(cs.conv2d, (1, 1, 1024, 1111), cs.symbol((1, 1, 1, 21), "float32"), padding="same")
    assert [launch.family for launch in report.launches] == ["filter"]


def test_weights_over_four_axes_are_refused():
    with pytest.raises(cs.Unsupported, match="three axes at most"):
        ndimage.correlate(np.ones((3, 3, 3, 3)), np.ones((2, 2, 2, 2)))
