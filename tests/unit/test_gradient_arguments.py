"""Transposed convolution and the two gradients: PyTorch's results, and errors that say what fits."""

import numpy as np
import onnxruntime
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper
from onnx.reference import ReferenceEvaluator
from torch.nn import functional, grad

import convsmith as cs


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64)


@settings(max_examples=200, deadline=None, derandomize=True)
@given(pairs(1, 9), pairs(1, 4), pairs(1, 5), pairs(0, 5), pairs(1, 4), pairs(1, 3), st.integers(1, 3), st.booleans())
def test_the_gradients_are_pytorchs(sides, taps, stride, padding, dilation, channels, groups, last):
    assume(all(n + 2 * p > (t - 1) * d for n, t, p, d in zip(sides, taps, padding, dilation, strict=True)))
    x, w = normal(2, channels[0] * groups, *sides), normal(channels[1] * groups, channels[0], *taps)
    x, steps = x.to(memory_format=torch.channels_last) if last else x, (stride, padding, dilation, groups)
    g = torch.randn_like(torch.conv2d(x.contiguous(), w, None, *steps))
    torch.testing.assert_close(cs.conv2d_input(x.shape, w, g, *steps), grad.conv2d_input(x.shape, w, g, *steps))
    torch.testing.assert_close(
        cs.conv2d_weight(x, w.shape, g, *steps), grad.conv2d_weight(x.contiguous(), w.shape, g, *steps)
    )


@settings(max_examples=200, deadline=None, derandomize=True)
@given(pairs(1, 6), pairs(1, 4), pairs(1, 4), pairs(0, 4), pairs(0, 3), pairs(1, 4), pairs(1, 3), st.integers(1, 3))
def test_transposed_convolution_is_pytorchs(sides, taps, stride, padding, extra, dilation, channels, groups):
    x, w = normal(2, channels[0] * groups, *sides), normal(channels[0] * groups, channels[1], *taps)
    arguments = (x, w, normal(channels[1] * groups), stride, padding, extra, groups, dilation)
    try:
        truth = functional.conv_transpose2d(*arguments)
    except RuntimeError:
        truth = torch.empty(0)
    if not truth.numel():
        with pytest.raises(cs.InvalidProblem):
            cs.conv_transpose2d(*arguments)
        return
    torch.testing.assert_close(cs.conv_transpose2d(*arguments), truth)
    row = (x[0, :, 0], w[:, :, 0], arguments[2], stride[1], padding[1], extra[1], groups, dilation[1])
    torch.testing.assert_close(cs.conv_transpose1d(*row), functional.conv_transpose1d(*row))


def test_layouts_and_kinds():
    x, w = normal(2, 4, 5, 6), normal(4, 3, 3, 2)
    truth = functional.conv_transpose2d(x, w, stride=2)
    got = cs.conv_transpose2d(*(t.permute(0, 2, 3, 1).contiguous().numpy() for t in (x, w)), stride=2, layout="NHWC")
    assert got.flags.c_contiguous
    np.testing.assert_allclose(got.transpose(0, 3, 1, 2), truth)
    dw = cs.conv2d_weight(truth.to(memory_format=torch.channels_last), list(w.shape), x, 2)
    assert dw.is_contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(cs.conv2d_input(truth.shape[1:], w, x[0], 2), truth[0])
    assert cs.conv_transpose2d(x, w, stride=(2, 3), padding="same").shape == (2, 3, 10, 18)


X, W, G = (np.ones(shape, "f4") for shape in ((1, 4, 14, 14), (6, 4, 3, 3), (1, 6, 7, 7)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: cs.conv_transpose2d(G, W, None, 2, 1, 2),
            "output_padding is 2; along the height it must be 0 to 1, for a result of 13 to 14",
        ),
        (lambda: cs.conv_transpose2d(G, W, output_padding=(0, -1)), "along the width it must be 0, for a result of 9"),
        (lambda: cs.conv_transpose2d(G, W, output_padding=(0, 0, 0)), "one integer or 2 of them"),
        (lambda: cs.conv_transpose2d(G, W, None, 2, "same", 1), "must be 0, for a result of 14"),
        (
            lambda: cs.conv_transpose2d(G, W, padding=5),
            "crops all 9 of the result's height; its two sides may add up to 8",
        ),
        (lambda: cs.conv_transpose2d(X, W), "has 4 channels, but weight of shape .* needs 6"),
        (lambda: cs.conv_transpose2d(G, W, groups=4), "groups is 4"),
        (lambda: cs.conv_transpose2d(G, W, np.ones(6, "f4")), r"it must be \(4,\)"),
        (lambda: cs.conv_transpose2d(G, W[0]), "it must be C x K x R x S"),
        (
            lambda: cs.conv2d_input((1, 4, 15, 14), W, G, 2, 1),
            r"must be \(1, 6, 8, 7\); as it is, it fits an input of height 13 to 14 and width 13 to 14",
        ),
        (lambda: cs.conv2d_input((1, 4, 20, 14), W, G, 3, "same"), "fits an input of height 19 to 21"),
        (lambda: cs.conv2d_input((2, 4, 14, 14), W, G, 2, 1), r"it must be \(2, 6, 7, 7\)$"),
        (lambda: cs.conv2d_input((1, 5, 14, 14), W, G, 2, 1), "has 5 channels, .* needs 4"),
        (lambda: cs.conv2d_input((14, 14), W, G), r"input_size is \(14, 14\); it must be N x C x H x W"),
        (lambda: cs.conv2d_input((1, 4, -1, 14.0), W, G), "it must be a shape"),
        (lambda: cs.conv2d_input(X, W, G), "it must be a shape"),
        (
            lambda: cs.conv2d_input(X.shape, W.astype("f2"), G, 2, 1),
            "weight has type float16, but grad_output has float32",
        ),
        (lambda: cs.conv2d_input(X.shape, W, [1.0], 2, 1), "grad_output is a list"),
        (lambda: cs.conv2d_weight(X, (6, 4, 5, 5), G, 2, 1), "it fits a filter of height 3 to 4 and width 3 to 4"),
        (lambda: cs.conv2d_weight(X, W.shape, G, 3), "no weight_size fits it"),
        (lambda: cs.conv2d_weight(X, (6, 4, 0, 3), G), "weight_size is .* it may not be empty"),
        (lambda: cs.conv2d_weight(X, W.shape, G, 2, 1, out=X), r"the result has \(6, 4, 3, 3\)"),
        (
            lambda: cs.conv2d_weight(X, W.shape, G, 2, 1, out=G.ravel()[:216].reshape(W.shape)),
            "shares elements with grad_output",
        ),
    ],
)
def test_an_error_shows_what_would_fit(call, message):
    with pytest.raises(cs.InvalidProblem, match=message) as error:
        call()
    assert len(str(error.value)) < 400


def onnx_model(x, w, **attributes):
    inputs = [
        helper.make_tensor_value_info(name, TensorProto.FLOAT, array.shape) for name, array in (("x", x), ("w", w))
    ]
    node, y = (
        helper.make_node("ConvTranspose", ["x", "w"], ["y"], **attributes),
        helper.make_tensor_value_info("y", TensorProto.FLOAT, None),
    )
    return helper.make_model(
        helper.make_graph([node], "g", inputs, [y]), opset_imports=[helper.make_opsetid("", 17)], ir_version=8
    )


@pytest.mark.parametrize("auto_pad", ["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"])
@pytest.mark.parametrize(
    "attributes",
    [
        {},
        {"output_shape": [8, 9]},
        {"output_padding": [1, 1]},
        {"dilations": [2, 1], "group": 2},
        {"output_shape": [10, 14]},
    ],
    ids=str,
)
def test_onnxs_sizes_are_those_of_onnx_runtime(auto_pad, attributes):
    x, w = normal(1, 4, 4, 4).float().numpy(), normal(4, 3, 3, 4).float().numpy()
    model = onnx_model(x, w, strides=[2, 3], auto_pad=auto_pad, **attributes)
    (truth,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x, "w": w})
    np.testing.assert_allclose(cs.compile(model)(x, w), truth, 1e-5, 1e-5)


def test_same_with_a_filter_shorter_than_the_stride_follows_onnxs_reference():
    x, w = normal(1, 1, 3, 3).float().numpy(), normal(1, 1, 2, 2).float().numpy()
    model = onnx_model(x, w, strides=[3, 3], auto_pad="SAME_LOWER")
    np.testing.assert_allclose(cs.compile(model)(x, w), ReferenceEvaluator(model).run(None, {"x": x, "w": w})[0], 1e-6)


def test_an_impossible_output_padding_in_a_model():
    with pytest.raises(cs.Error, match="it must be 0 to 1, for a size of 15 to 16"):
        cs.compile(onnx_model(G, W, strides=[2, 2], output_padding=[2, 0]))


@pytest.mark.parametrize("dtype", [None, "float16", "int8"])
@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda x, g: cs.conv2d_weight(x, (6, 2, 3, 2), g, 2, 1, 1, 2, flip=True), ((2, 4, 5, 6), (2, 6, 3, 4))),
        (
            lambda x, g: cs.conv1d_weight(x, (6, 3, 4), g, 1, 1, layout="NWC", padding_mode="reflect"),
            ((2, 5, 4), (2, 5, 6)),
        ),
        (lambda x, g: cs.conv3d_weight(x, (3, 2, 2, 1, 2), g), ((2, 3, 3, 3), (3, 2, 3, 2))),
    ],
)
def test_a_weights_gradient_in_a_network(function, shapes, dtype):
    arrays = [np.random.default_rng(0).integers(-3, 4, shape).astype("f4") for shape in shapes]
    engine = cs.compile(function, *arrays, dtype=dtype, calibration=[arrays] if dtype == "int8" else None)
    np.testing.assert_array_equal(engine(*arrays), function(*arrays))


def test_what_a_network_lacks():
    with pytest.raises(cs.Unsupported, match="takes 'zeros'"):
        cs.compile(lambda g: cs.conv_transpose2d(g, W, padding=1, padding_mode="reflect"), G)
    np.testing.assert_array_equal(
        cs.compile(lambda g: cs.conv2d_input(X.shape, W, g, 2, 1), G)(G), cs.conv2d_input(X.shape, W, G, 2, 1)
    )
