"""`cs.Dim`: its checks, its messages, and how it meets the rest of an engine. tests/everywhere has whole networks."""

import logging
import pickle

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import convsmith as cs
from convsmith.engine import program_cache
from tests.models import classifier, noise, onnx_model
from tests.networks import Function

pytestmark = pytest.mark.usefixtures("no_gpu")
BATCH, SIDE = cs.Dim("batch", max=4, opt=2), cs.Dim("side", min=6, max=18, step=3)
SHAPES = {"image": (BATCH, 3, SIDE, SIDE)}


@pytest.fixture
def builds(monkeypatch):
    """The request of each build from now on."""
    made, compile_network = [], program_cache.compile_network

    def counted(model, types, request, *rest):
        made.append(request)
        return compile_network(model, types, request, *rest)

    monkeypatch.setattr(program_cache, "compile_network", counted)
    return made


def agree(engine, x, **types):
    for got, wanted in zip(engine(x), cs.compile(classifier(), **types)(x), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"min": 0, "max": 4}, "min of Dim 'n' is 0"),
        ({"max": 4.0}, "max of Dim 'n' is 4.0"),
        ({"min": 5, "max": 4}, "it must be min, 5, plus whole steps of 1"),
        ({"min": 2, "max": 9, "step": 2}, "whole steps of 2"),
        ({"min": 2, "max": 8, "step": 2, "opt": 3}, "a value of n from 2 to 8 in steps of 2"),
    ],
)
def test_a_bad_dim(keywords, message):
    with pytest.raises(cs.InvalidProblem, match=message):
        cs.Dim("n", **keywords)


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((5, 3, 6, 6), "where batch is 5, but the engine takes batch from 1 to 4"),
        ((0, 3, 6, 6), "where batch is 0"),
        ((1, 3, 7, 7), "where side is 7, but the engine takes side from 6 to 18 in steps of 3"),
        ((1, 3, 6, 9), "'side' is already 6"),
    ],
)
def test_a_call_outside_the_ranges_names_them(shape, message):
    with pytest.raises(cs.InvalidProblem, match=message):
        cs.compile(classifier(), shapes=SHAPES)(np.zeros(shape, "float32"))


@pytest.mark.parametrize(
    ("model", "shape", "message"),
    [
        (classifier("1, 3, h, w"), (BATCH, 3, 6, 6), "export it with those axes open"),
        (classifier(), (BATCH, 3, cs.Dim("batch", max=9), 6), "two ranges of one name"),
    ],
)
def test_shapes_that_do_not_suit_the_model(model, shape, message):
    with pytest.raises(cs.InvalidProblem, match=message):
        cs.compile(model, shapes={"image": shape})


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x + 1 if x.shape[1] > 10 else x, r"test_ranges.py:\d+ does depends on whether side <= 10"),
        (lambda x: x + 1 if x.shape[0] == 1 else x, r"test_ranges.py:\d+ does depends on whether .*batch"),
        (lambda x: sum(x.unbind(1)), r"side"),
        (lambda x: x.squeeze(), r"node 'squeeze' .* whether batch"),
        (lambda x: torch.cat(x.split(4, 1), 1), r"side"),
        (lambda x: x.reshape(x.shape[0], -1, 9), r"side"),
    ],
)
def test_a_module_whose_structure_depends_on_a_size_is_refused(function, message):
    with pytest.raises(cs.Error, match=message):
        cs.compile(Function(function), torch.zeros(2, 12), shapes={"x": (BATCH, SIDE)})


def test_such_an_onnx_model_is_refused_at_its_node():
    model = onnx_model("(float[n] x) => (float[?, 2] y) { [pairs] y = Reshape(x, s) }", s=np.array([-1, 2]))
    with pytest.raises(cs.Error, match=r"node 'pairs' \(Reshape\): shape \(side,\) cannot be reshaped"):
        cs.compile(model, shapes={"x": (SIDE,)})
    even = cs.compile(model, shapes={"x": (cs.Dim("n", min=2, max=8, step=2),)})
    np.testing.assert_array_equal(even(x := noise(6)), x.reshape(3, 2))


def test_onnx_sizes_can_be_data():
    nodes = "s = Shape(x)  f = Cast<to = 1>(s)  r = Sqrt(f)  t = ReduceSum(r)  y = Mul(x, t)"
    engine = cs.compile(
        onnx_model(f"(float[n, m] x) => (float[n, m] y, int64[2] s) {{ {nodes} }}"), shapes={"x": (BATCH, SIDE)}
    )
    y, shape = engine(x := noise(4, 9))
    assert shape.tolist() == [4, 9]
    np.testing.assert_allclose(y, x * 5, rtol=1e-6)


def test_a_function_is_traced_once_with_open_sizes(builds):
    weight, traces = noise(4, 3, 3, 3), []

    def function(x):
        traces.append(x.shape)
        y = cs.interpolate(cs.avg_pool2d(cs.conv2d(x, weight, padding=1), 3), size=x.shape[2:], mode="bilinear")
        return cs.pad(y[:, :, 1:, ::-1], (1, 0)).reshape(x.shape[0], -1) / x.shape[2]

    engine = cs.compile(function, noise(1, 3, 6, 6), shapes={"x": SHAPES["image"]})
    results = [(x, engine(x)) for x in (noise(1, 3, 6, 6), noise(4, 3, 15, 15))]
    assert (len(traces), len(builds)) == (1, 1)
    for x, got in results:
        np.testing.assert_allclose(got, cs.compile(function, x)(x), rtol=1e-5, atol=1e-6)
    with pytest.raises(cs.Unsupported, match=r"test_ranges.py:\d+, what it does depends on whether .*side.* - 11 is"):
        cs.compile(lambda x: x if x.shape[0] > 10 else -x, noise(6), shapes={"x": (SIDE,)})


def test_it_reports_its_ranges():
    engine = cs.compile(classifier(), shapes=SHAPES)
    assert str(engine.inputs[0]) == "image: batchx3xsidexside float32"
    assert engine.dims == {"batch": BATCH, "side": cs.Dim("side", min=6, max=18, step=3, opt=9)}
    assert "image: 2x3x9x9" in (report := str(engine.explain()))
    assert "these steps serve batch from 1 to 4, chosen at 2" in report


def test_other_layouts_and_other_open_sizes(builds):
    engine = cs.compile(classifier(), shapes={"image": (BATCH, 3, None, None)})
    for n in (2, 3):
        last = noise(n, 6, 7, 3).transpose(0, 3, 1, 2)
        results = [engine(x)[0] for x in (last.copy(), last, np.repeat(last, 2, 3)[..., ::2])]
        np.testing.assert_allclose(results[1:], [results[0]] * 2, rtol=1e-5)
    assert [bool(request.ranges) for request in builds] == [True, True, False, False]


def test_out_is_filled_whichever_way_it_lies(builds):
    engine, x = cs.compile(classifier(), shapes=SHAPES), noise(3, 3, 6, 6)
    for out, count in ((np.zeros((3, 6), "float32"), 1), (np.zeros((6, 3), "float32").T, 2)):
        engine(x, out={"scores": out})
        np.testing.assert_allclose(out, engine(x)[0], rtol=1e-6)
        assert len(builds) == count


def test_in_eight_bits_after_pickling_and_with_a_check():
    types = {"dtype": "int8", "calibration": [noise(2, 3, 9, 9)]}
    engine = pickle.loads(pickle.dumps(cs.compile(classifier(), shapes=SHAPES, **types)))
    agree(engine, noise(3, 3, 12, 12), **types)
    assert cs.compile(classifier(), shapes=SHAPES, dtype="float16").check(noise(1, 3, 6, 6)).ok


def test_the_command_line_takes_trtexecs_flags(convsmith, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(classifier(), "m.onnx")
    start = "build m.onnx --min-shapes image:1x3x6x6 --opt-shapes 2x3x6x8"
    said = convsmith(f"{start} --max-shapes 4x3x6x12 --shape-steps 1x1x1x2")
    assert "It takes n from 1 to 4; h from 6 to 6; w from 6 to 12 in steps of 2." in said
    agree(cs.load("m.engine"), noise(3, 3, 6, 10))
    assert "2x3x6x8" in convsmith("run m.engine")
    assert "needs both --min-shapes and --max-shapes" in convsmith(start, fails=True)
    assert "--max-shapes has (4, 4, 6, 12)" in convsmith(f"{start} --max-shapes 4x4x6x12", fails=True)


@pytest.mark.parametrize("is_whole", [True, False])
def test_the_backend_builds_dynamic_shapes_for_ranges(builds, caplog, is_whole):
    def function(x, conv):
        y = conv(x).relu().flatten(1)
        return y.mean(1) if is_whole else y.logcumsumexp(1)

    torch._dynamo.reset()
    module, lengths = Function(function, nn.Conv1d(2, 4, 3)).requires_grad_(False), (20, 17, 45, 63)
    compiled = torch.compile(module, backend="convsmith")
    with caplog.at_level(logging.INFO, "convsmith"):
        for x in (torch.randn(1, 2, length) for length in lengths):
            torch._dynamo.mark_dynamic(x, 2)
            torch.testing.assert_close(compiled(x), module(x))
    assert len(builds) == (1 if is_whole else len(lengths))
    assert ("for each of its sizes: with open sizes, it lacks aten.logcumsumexp" in caplog.text) is not is_whole
