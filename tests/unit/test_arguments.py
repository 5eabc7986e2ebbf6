"""What `compile` takes beside a module and flat tensors, and what it says when it refuses."""

import gc
import json
import subprocess
import sys
import weakref

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import convsmith as cs
from tests.networks import Function

pytestmark = pytest.mark.filterwarnings("ignore")
X, Y = torch.randn(2, 2, 3, 5, 5, generator=torch.Generator().manual_seed(0))


class Conditioned(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 3, 1)
        self.eval()

    def forward(self, x, scale=1.0, extra=None, *, mode="plain", generator=None):
        y = self.conv(x) * scale
        if extra:
            y = y + extra["skips"][0] - extra["skips"][1] * extra["gain"]
        return {"y": y} if mode == "dict" else y

    def decode(self, z):
        return self(z).relu()


def close(got, wanted):
    torch.testing.assert_close(got, wanted, check_stride=False)


@pytest.fixture
def module():
    with torch.no_grad():
        yield Conditioned()


def test_it_is_called_as_the_module_is(module):
    engine = cs.compile(module, X, 2.0, kwargs={"extra": {"skips": [X, Y], "gain": 3}})
    assert [port.name for port in engine.inputs] == ["x", "extra.skips.0", "extra.skips.1"]
    extra = {"skips": (Y, X), "gain": 3}
    wanted = module(Y, 2.0, extra)
    close(engine(Y, 2.0, extra), wanted)
    close(engine(extra=extra, mode="plain", x=Y, scale=2.0), wanted)
    close(engine({"x": Y, "extra.skips.0": Y, "extra.skips.1": X}), wanted)


def test_another_fixed_value_is_traced_again_once_and_with_the_engines_weights(module, monkeypatch):
    engine, original = cs.compile(module, X), module(X)
    module.conv.bias += 1
    close(engine(X, 3.0, mode="dict"), {"y": 3 * original})
    engine.update_weights(module.state_dict())
    close(engine(X, scale=0.5), module(X, 0.5))
    engine(X, generator=torch.Generator())
    monkeypatch.setattr(torch.export, "export", None)
    close(engine(X, mode="dict", scale=3.0), module(X, 3.0, mode="dict"))
    close(engine(X, generator=torch.Generator()), module(X))


def test_a_loaded_engine_takes_defaults_and_names_the_value_that_differs(module, tmp_path):
    cs.compile(module, X, kwargs={"scale": 2}).save(tmp_path / "saved.engine")
    engine = cs.load(tmp_path / "saved.engine")
    close(engine(Y, 2, None, mode="plain"), module(Y, 2))
    with pytest.raises(cs.InvalidProblem, match=r"scale is 1\.0, and it was 2 in the examples"):
        engine(Y)
    with pytest.raises(cs.InvalidProblem, match="mode is 'dict', and it was 'plain'"):
        engine(Y, 2, mode="dict")


def test_a_method_and_an_engine_in_the_place_of_forward(module):
    wanted, decode = module(X), cs.compile(module.decode, X, shapes={"z": (None, 3, 5, 5)})
    module.forward = cs.compile(module, X)
    close(decode(X[:1]), wanted[:1].relu())
    close(module(X, 2.0), wanted * 2)
    assert isinstance(module.forward, cs.Engine)
    assert any("conv" in step.nodes for step in decode.explain().steps)


def test_an_exported_program_brings_its_examples_and_open_sizes(module):
    dynamic = {"x": {0: torch.export.Dim.DYNAMIC}, "scale": None}
    engine = cs.compile(torch.export.export(module, (X,), {"scale": 2.0}, dynamic_shapes=dynamic))
    assert engine.inputs[0].shape == (None, 3, 5, 5)
    close(engine(both := torch.cat([X, Y]), scale=2.0), module(both, 2.0))


def test_a_function_takes_them_too():
    def function(pair, power=1):
        return (pair[0] + pair[1]) ** power

    close(cs.compile(function, [X, Y], kwargs={"power": 2})([Y, Y], 3), (2 * Y) ** 3)


def test_an_engine_does_not_keep_its_examples(module):
    engine = cs.compile(module, example := X.clone(), kwargs={"extra": {"skips": [X, Y], "gain": 3}})
    reference = weakref.ref(example)
    del example
    gc.collect()
    assert engine.inputs
    assert reference() is None


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"kwargs": {"extra": {"gain": object()}}}, r"extra\.gain is a object"),
        ({"kwargs": {"size": 3}}, "with the keywords size do not fit"),
        ({"kwargs": [X]}, "kwargs is a list"),
        ({"outputs": ["y"]}, "outputs is for an ONNX model"),
    ],
)
def test_bad_arguments(module, keywords, message):
    with pytest.raises(cs.InvalidProblem, match=message):
        cs.compile(module, X, **keywords)


def test_a_refusal_names_the_layer_and_the_argument_once():
    def layers(x, first, second):
        return second(first(x)).round(decimals=2)

    parts = [Function(lambda x: torch.linalg.vector_norm(x, 3, 0)) for _ in range(2)]
    with pytest.raises(cs.Unsupported) as caught:
        cs.compile(Function(layers, *parts), X)
    assert str(caught.value).splitlines()[1:3] == [
        "  aten.linalg_vector_norm.default (with ord=3), at node 'parts.0.linalg_vector_norm' and 1 more",
        "  aten.round.decimals (with decimals=2), at node 'round_1'",
    ]


def test_what_follows_from_a_refusal_is_not_listed():
    with pytest.raises(cs.Unsupported, match=r"lacks:\n  aten\.index\.Tensor \(its size depends on data\).*\ntorch"):
        cs.compile(Function(lambda x: x[x > 0] * 2), X)


MODEL = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["": 17, "theirs": 1]>
    g (float[4] x, float[4] late) => (float[4] y) {
        boxes = Relu (x)
        flags = IsNaN (x)
        [plugin] kept = theirs.Plugin (boxes, flags)
        y = Add (kept, late) }""")


def test_an_onnx_refusal_says_where_to_cut_and_the_cut_works():
    with pytest.raises(cs.Unsupported, match=r"theirs\.Plugin, at node 'plugin'\nWith outputs=\['boxes', 'flags'\]"):
        cs.compile(MODEL)
    engine = cs.compile(MODEL, outputs=["flags", "boxes"])
    assert list(map(str, engine.inputs + engine.outputs)) == ["x: 4 float32", "flags: 4 bool", "boxes: 4 float32"]
    assert engine(np.array([-1, 2, -3, 4], np.float32))[1].tolist() == [0, 2, 0, 4]
    assert len(MODEL.graph.node) == 4


@pytest.mark.parametrize(
    ("outputs", "message"),
    [(["box"], r"nearest are \['boxes'"), (["plugin"], r"makes \['kept'\]"), ("boxes", "a list")],
)
def test_bad_outputs(outputs, message):
    with pytest.raises(cs.InvalidProblem, match=message):
        cs.compile(MODEL, outputs=outputs)


def test_freeze_folds_weights_and_still_sees_other_modules_and_changes(caplog):
    torch._dynamo.reset()
    modules = [Function(lambda x, c, n: n(c(x)), nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4)) for _ in range(2)]
    modules[1].function = modules[0].function
    compiled = [torch.compile(each, backend="convsmith", options={"freeze": True}) for each in modules]
    with torch.no_grad(), caplog.at_level("INFO", "convsmith"):
        for _ in range(2):
            for each, module in zip(compiled, modules, strict=True):
                close(each(X), module(X))
        assert caplog.text.count("built an engine") == caplog.text.count("\ninput") == 2
        modules[0].parts[1].running_mean += 1
        close(compiled[0](X), modules[0](X))
    with pytest.raises(Exception, match="freeze is for inference"):
        compiled[0](X)


def test_the_commands_cut_too(tmp_path):
    onnx.save(MODEL, tmp_path / "model.onnx")
    command = ["convsmith", "run", tmp_path / "model.onnx", "--outputs", "boxes, flags", "--json"]
    result = subprocess.run([sys.executable, "-m", *command], capture_output=True, check=True)
    assert [each["name"] for each in json.loads(result.stdout)["outputs"]] == ["boxes", "flags"]
