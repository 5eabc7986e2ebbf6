"""Whole networks against PyTorch and ONNX Runtime."""

import copy
import logging
from functools import lru_cache
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import helper, numpy_helper

import convsmith as cs
import convsmith.torch
from tests.networks import NETWORKS, error_of, exported, network
from tests.places import CPU, EMULATORS, GPUS, PLACES, on

# The largest error, relative to the spread of the outputs.
TOLERANCES = {"float32": 2e-4, "float16": 0.05, "bfloat16": 0.4}
LIGHT = Path(onnx.__file__).parent / "backend" / "test" / "data" / "light"
LIGHT_MODELS = "bvlc_alexnet zfnet512 vgg19 squeezenet shufflenet resnet50 inception_v1 inception_v2 densenet121"


@lru_cache(maxsize=1)
def subject(name, side, batch=2):
    model, x = network(name, side), torch.randn(batch, 3, side, side)
    with torch.no_grad():
        return model, x, model(x)


def small(name):
    return subject(name, 107 if name == "inception_v3" else 64)


@pytest.mark.parametrize(
    ("name", "front"),
    [(name, "onnx") for name in NETWORKS]
    + [(name, "module") for name in ("mobilenet_v3_large", "convnext_tiny", "unet", "detector")],
)
def test_on_the_cpu(name, front):
    model, x, wanted = small(name)
    with CPU.options():
        engine = cs.compile(exported(model, x)) if front == "onnx" else cs.compile(model, x)
    assert error_of(engine(x), wanted) < TOLERANCES["float32"]
    assert engine.explain().arena_bytes <= 1.3 * engine.explain().alive_bytes


@pytest.mark.parametrize(
    ("name", "place", "dtype"),
    [("unet", EMULATORS[0], "float32"), ("detector", EMULATORS[-1], "float16")],
    ids=str,
)
def test_in_the_emulator(name, place, dtype):
    model, x, wanted = subject(name, 32, 1)
    with place.options():
        assert error_of(cs.compile(exported(model, x), dtype=dtype)(x), wanted) < TOLERANCES[dtype]


@pytest.mark.gpu
@pytest.mark.parametrize("name", NETWORKS)
def test_on_a_gpu(name, caplog):
    model, x, wanted = subject(name, NETWORKS[name][1])
    file, on_gpu, x = exported(model, x), copy.deepcopy(model).cuda(), x.cuda()
    for dtype in ("float32", "float16"):
        for engine in (cs.compile(file, dtype=dtype), cs.compile(on_gpu, x, dtype=dtype)):
            assert error_of(engine(x), wanted) < TOLERANCES[dtype]
    assert engine.check(x).ok
    with torch.no_grad(), caplog.at_level(logging.WARNING, "convsmith"):
        compiled = torch.compile(on_gpu, backend="convsmith", options={"dtype": "float16"})
        assert error_of(compiled(x), wanted) < TOLERANCES["float16"]
    assert "PyTorch" not in caplog.text


@on(GPUS[:2])
@pytest.mark.parametrize(("name", "dtype"), [("resnet50", "float16"), ("unet", "bfloat16"), ("detector", "float16")])
def test_built_for_an_older_gpu(place, name, dtype):
    model, x, wanted = small(name)
    with place.options():
        assert error_of(cs.compile(exported(model, x), dtype=dtype)(x.cuda()), wanted) < TOLERANCES[dtype]


def with_random_weights(name):
    """A light model makes each weight with ConstantOfShape. Its last softmax would hide most errors."""
    model, random = onnx.load(LIGHT / f"light_{name}.onnx"), np.random.default_rng(0)
    graph = model.graph
    shapes = {each.name: numpy_helper.to_array(each) for each in graph.initializer}
    nodes = [node for node in graph.node if node.op_type != "ConstantOfShape"]
    for node in graph.node:
        if node.op_type == "ConstantOfShape":
            shape = shapes[node.input[0]].tolist()
            values = random.random(shape, np.float32)
            values = 0.5 + values / 2 if len(shape) == 1 else (values - 0.5) * np.float32((12 / values[0].size) ** 0.5)
            graph.initializer.append(numpy_helper.from_array(values, node.output[0]))
    if nodes[-1].op_type == "Softmax":
        graph.output.append(helper.make_tensor_value_info(nodes[-1].input[0], onnx.TensorProto.FLOAT, None))
    graph.ClearField("node")
    graph.node.extend(nodes)
    model.ir_version = 7
    return model


@on([CPU, GPUS[-1]])
@pytest.mark.parametrize("name", LIGHT_MODELS.split())
def test_light_models_agree_with_onnx_runtime(place, name):
    model, settings = with_random_weights(name), onnxruntime.SessionOptions()
    with place.options():
        engine = cs.compile(model)
    x = np.random.default_rng(1).standard_normal(engine.inputs[0].shape, np.float32)
    settings.log_severity_level, settings.intra_op_num_threads = 3, 1
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), settings, ["CPUExecutionProvider"])
    assert error_of(engine(x), session.run(None, {engine.inputs[0].name: x})) < 1e-3


@on([place for place in PLACES if place.arch == "sm_75" or place is CPU])
def test_a_traced_stem_on_turing(place):
    """Hidet's users could not run this: a symbolic input and a symbolic weight, in float16, for sm_75."""
    side = 48 if place.device == "emulator" else 224
    shapes, random = ((1, 3, side, side), (64, 3, 7, 7)), np.random.default_rng(0)
    with place.options():
        engine = cs.compile(
            lambda x, w: cs.conv2d(x, w, stride=2, padding=3), *(cs.symbol(s, "float16") for s in shapes)
        )
    assert {launch.family for launch in engine.explain().launches} <= {"stem", "mma"}
    for _ in range(2):
        x, w = (random.integers(-3, 4, shape).astype(np.float16) for shape in shapes)
        wanted = torch.conv2d(torch.tensor(x).double(), torch.tensor(w).double(), None, 2, 3)
        np.testing.assert_array_equal(place.get(engine(place.put(x), w=place.put(w))), wanted)


@on([CPU, EMULATORS[0], EMULATORS[-1], *GPUS])
@pytest.mark.parametrize("stored", [np.float32, np.float16])
def test_one_conv_between_bridges(place, stored):
    """PPLNN's user could not find where the layout changed, nor load float16 weights."""
    shape, random = (1, 32, 832, 1920) if place.device == "cuda" else (1, 32, 8, 24), np.random.default_rng(0)
    x, w = (random.integers(-2, 3, each).astype(stored) for each in (shape, (32, 32, 3, 3)))
    kind = helper.np_dtype_to_tensor_dtype(x.dtype)
    ports = [[helper.make_tensor_value_info(name, kind, shape)] for name in ("image", "features")]
    node = helper.make_node("Conv", ["image", "w"], ["features"], "conv", pads=[1] * 4)
    with place.options():
        model = helper.make_model(helper.make_graph([node], "one", *ports, [numpy_helper.from_array(w, "w")]))
        engine = cs.compile(model, dtype="float16")
    y = engine(x)
    assert (y.dtype, y.flags.c_contiguous) == (stored, True)
    np.testing.assert_array_equal(y, torch.conv2d(torch.tensor(x).float(), torch.tensor(w).float(), padding=1))
    for table in (str(engine.explain()), str(engine.profile(x))):
        assert "bridge: image from" in table or "bridge: reads image" in table
        assert "bridge: features from" in table or "bridge: writes features" in table
