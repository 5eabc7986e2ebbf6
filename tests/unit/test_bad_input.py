"""Bad input names the argument and its value, and nothing is written."""

from itertools import product

import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import as_strided

import convsmith as cs
from convsmith.runtime.overlap import overlaps_itself
from convsmith.spec.dtype import DType
from convsmith.spec.tensor import TensorSpec

pytestmark = pytest.mark.usefixtures("no_gpu")


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"input": ones(5, 5)}, r"input has shape \(5, 5\).*N x C x H x W"),
        ({"weight": ones(6, 4, 3)}, r"weight has shape \(6, 4, 3\)"),
        ({"input": [[1.0]]}, "input is a list"),
        ({"weight": None}, "weight is a NoneType"),
        ({"input": ones(1, 3, 5, 5)}, "has 3 channels.*needs 4"),
        ({"input": ones(1, 4, 0, 5)}, "only the batch may be empty"),
        ({"weight": ones(0, 4, 3, 3)}, "may not be empty"),
        ({"weight": ones(6, 4, 3, 3, dtype=np.float16)}, "weight has type float16, but input has float32"),
        ({"input": ones(1, 4, 5, 5, dtype=np.complex64)}, "input has type complex64"),
        (
            {"input": np.zeros(401, np.uint8)[1:].view(np.float32).reshape(1, 4, 5, 5)},
            "input's elements are not aligned",
        ),
        ({"input": np.ma.ones((1, 4, 5, 5), np.float32)}, "input is a masked array"),
        ({"weight": torch.ones(6, 4, 3, 3, device="meta")}, "weight is on meta"),
        ({"weight": torch.ones(6, 4, 3, 3).to_sparse()}, "no plain strided storage"),
        ({"weight": torch.ones(6, 4, 3, 3, dtype=torch.cfloat).conj().imag}, "weight is a lazily negated"),
        ({"weight": cs.symbol((6, 4, 3, 3), "float32")}, "symbol"),
        ({"bias": ones(5)}, r"bias has shape \(5,\); it must be \(6,\)"),
        ({"bias": ones(6, dtype=np.float64)}, "bias has type float64"),
        ({"weight": ones(6, 4, 6, 3)}, "spans 6 along the height.*only 5"),
        ({"dilation": (1, 3)}, "spans 7 along the width"),
        ({"stride": 0}, "stride is 0"),
        ({"stride": (1, -1)}, r"stride is \(1, -1\)"),
        ({"stride": 1.5}, "stride is 1.5"),
        ({"stride": [1, 1, 1]}, r"stride is \(1, 1, 1\)"),
        ({"stride": {}}, "stride is"),
        ({"dilation": 0}, "dilation is 0"),
        ({"padding": -1}, "padding is -1"),
        ({"padding": "full"}, "padding is 'full'"),
        ({"padding": (1, 1, 1, 1)}, r"padding is \(1, 1, 1, 1\).*\(top, bottom\)"),
        ({"padding": 5, "padding_mode": "reflect"}, "at most 4"),
        ({"padding_mode": "mirror"}, "padding_mode is 'mirror'"),
        ({"groups": 0}, "groups is 0"),
        ({"groups": 4}, "groups is 4"),
        ({"layout": "HWCN"}, "layout is 'HWCN'"),
        ({"flip": "yes"}, "flip is 'yes'"),
        ({"precision": "half"}, "precision is 'half'.*'tf32'"),
        ({"out_dtype": "float17"}, "out_dtype has type float17"),
        ({"out_dtype": "float16"}, "out has type float32, but out_dtype is float16"),
        ({"out": ones(1, 6, 3, 4)}, r"out has shape \(1, 6, 3, 4\)"),
        ({"out": np.broadcast_to(np.float32(0), (1, 6, 3, 3))}, "out .* is read-only"),
        ({"out": as_strided(ones(64), (1, 6, 3, 3), (0, 32, 12, 4))}, "out .* overlaps itself"),
        ({"epilogue": "swoosh"}, "epilogue is 'swoosh'.*relu"),
        ({"epilogue": 3}, "epilogue is 3"),
        ({"epilogue": lambda y: 1.0}, "epilogue returned a float"),
        ({"epilogue": lambda y: y + ones(4)}, r"array 1 has shape \(4,\), which does not broadcast"),
        ({"epilogue": lambda y: y + "1"}, "epilogue is a str"),
        ({"epilogue": lambda y: max(y, 0)}, "cannot be traced"),
        ({"epilogue": lambda y: y**2}, "could not be traced"),
        ({"epilogue": torch.relu}, "could not be traced"),
        ({"epilogue": np.tanh}, "could not be traced"),
        ({"epilogue": lambda y: sum([y] * 300)}, "too long"),
    ],
)
def test_invalid_problem(changes, message):
    out = np.full((1, 6, 3, 3), 7, np.float32)
    with pytest.raises(cs.InvalidProblem, match=message):
        cs.conv2d(**{"input": ones(1, 4, 5, 5), "weight": ones(6, 4, 3, 3), "out": out} | changes)
    assert (out == 7).all()


def test_aliasing_is_checked_on_every_call():
    buffer, w = ones(1, 4, 4, 6), ones(2, 1, 1, 2)
    cs.conv2d(buffer[..., :2], w, layout="NHWC", out=buffer[..., 4:])
    before = buffer.copy()
    with pytest.raises(cs.InvalidProblem, match="shares elements with input"):
        cs.conv2d(buffer[..., 4:], w, layout="NHWC", out=buffer[..., 4:])
    with pytest.raises(cs.InvalidProblem, match="shares elements with the epilogue's array 1"):
        cs.conv2d(buffer[..., :2], w, layout="NHWC", epilogue=lambda y: y + buffer[..., 3:5], out=buffer[..., 4:])
    np.testing.assert_array_equal(buffer, before)


def test_self_overlap_is_exact():
    shape = (2, 3, 2)
    for strides in product(range(-3, 8), repeat=3):
        offsets = {np.dot(index, strides) for index in np.ndindex(shape)}
        assert overlaps_itself(TensorSpec(shape, strides, DType.float32)) == (len(offsets) < 12), strides


def test_functions_belong_in_an_epilogue():
    with pytest.raises(cs.InvalidProblem, match="inside an epilogue"):
        cs.relu(ones(3))


def test_error_classes():
    assert issubclass(cs.InvalidProblem, ValueError)
    assert issubclass(cs.Unsupported, NotImplementedError)
    for error in (cs.InvalidProblem, cs.Unsupported, cs.CompileError, cs.DeviceError, cs.ModelError):
        assert issubclass(error, cs.Error)
