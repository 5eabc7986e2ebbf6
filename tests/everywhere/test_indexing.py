"""Modules that index, scatter, sort, sample, recur or draw, both as they are and exported to ONNX."""

import importlib

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional

import convsmith as cs
from convsmith.frontends.torch_indexing import INDEXING
from convsmith.frontends.torch_operators import Scope
from tests.networks import Function, error_of, exported, import_torchvision, leaves
from tests.places import CPU, EMULATORS, GPUS, on

pytestmark = pytest.mark.filterwarnings("ignore")
PLACES = [CPU, EMULATORS[-1], GPUS[0], GPUS[-1]]


def assigned(x, key, values, accumulate=False):
    y = x.clone()
    if accumulate:
        return y.index_put_(key, values, accumulate=True)
    y[key] = values
    return y


def best_rows(x):
    """The head of an end-to-end detector."""
    scores, places = x.flatten(2).amax(1).topk(7)
    return scores, x.flatten(2).transpose(1, 2).gather(1, places[..., None].expand(-1, -1, x.shape[1]))


def unpooled(x):
    maxima, places = functional.max_pool2d(x, 2, return_indices=True)
    return functional.max_unpool2d(maxima, places, 2), places.float()


def warped(x, **keywords):
    return functional.grid_sample(x, x[:, :2].permute(0, 2, 3, 1) * 0.8, align_corners=False, **keywords)


EXPORTABLE = {
    "slice assignment": lambda x: assigned(x, (..., slice(2)), x[..., :2] * 2),
    "strided assignment": lambda x: assigned(x, (..., slice(1, None, 2)), x[..., ::2]),
    "masked assignment": lambda x: assigned(x, x > 0.5, 0),
    "two indices": lambda x: x[torch.arange(2), :, x[:, 0, :, 0].argmax(1)],
    "best rows": best_rows,
    "sort": lambda x: x.sort(2, descending=True)[0],
    "positions": lambda x: (x > 0).cumsum(3) / (x.cumsum(1).abs() + 1) // 0.37,
    "warp": warped,
    "warp with a border": lambda x: warped(x, mode="bicubic", padding_mode="border"),
    "einsum": lambda x: torch.einsum("nchw,nkhw->nck", x, x[:, :3]),
    "windows": lambda x: x.unfold(2, 3, 2),
    "trigonometry": lambda x: x.atan() + (x / 9).asin() + (x / 4).tan(),
}
OTHERS = {
    "histogram": lambda x: assigned(x[0, 0] * 0, (x[1, 1].argmax(1) % 3,), x[1, 0], accumulate=True),
    "rows by a mask": lambda x: x.masked_scatter(x > 0, x.flip(1)),
    "unpooling": unpooled,
    "folding": lambda x: functional.fold(functional.unfold(x, 3, 1, 1, 2), x.shape[2:], 3, 1, 1, 2),
    "diagonal": lambda x: x.diagonal(1, 2, 3) + x.diagonal(-1, 3, 2),
    "moments": lambda x: (*torch.var_mean(x, (0, 2)), x - sum(torch.var_mean(x, False))),
    "long scan": lambda x: x.flatten().repeat(40).cumsum(0),
    "cudnn's warp": lambda x: functional.grid_sample(x, x[:, :2].permute(0, 2, 3, 1), align_corners=True),
}


def example():
    return torch.randn(2, 5, 6, 8, generator=torch.Generator().manual_seed(0))


def agrees(place, model, module, x):
    with place.options(), torch.no_grad():
        engine = cs.compile(model, x) if model is module else cs.compile(model)
        return error_of(engine(x), module(x)) < 1e-4


@on(PLACES)
@pytest.mark.parametrize("name", EXPORTABLE | OTHERS)
def test_modules(place, name):
    module = Function((EXPORTABLE | OTHERS)[name])
    assert agrees(place, module, module, example())


@on([CPU, GPUS[-1]])
@pytest.mark.parametrize("name", [n for n in EXPORTABLE if n != "positions"])
def test_exported_modules(place, name):
    module = Function(EXPORTABLE[name])
    assert agrees(place, exported(module, example()), module, example())


@on([CPU, GPUS[-1]])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize("keywords", [{"bias": False}, {"num_layers": 2, "bidirectional": True, "batch_first": True}])
def test_recurrent_layers(place, kind, keywords):
    torch.manual_seed(0)
    module, x = Function(lambda x, layer: leaves(layer(x)), kind(8, 7, **keywords)), example()[0]
    assert agrees(place, module, module, x)
    assert agrees(place, exported(module, x), module, x)


@on([CPU, GPUS[-1]])
def test_an_lstm_with_a_projection(place):
    module = Function(lambda x, layer: leaves(layer(x)), nn.LSTM(8, 7, proj_size=3))
    assert agrees(place, module, module, example()[0])


@on([CPU, GPUS[-1]])
def test_a_branch_on_shapes_folds_away(place):
    module, x = Function(lambda x: x.squeeze(1) + 1), example()
    model = exported(module, x[:, :1], input_names=["x"], dynamic_axes={"x": {0: "n", 1: "c"}})
    assert "If" in [node.op_type for node in onnx.load_from_string(model).graph.node]
    with place.options():
        engine = cs.compile(model)
        assert torch.equal(engine(x[:, :1]), x[:, 0] + 1)
        assert torch.equal(engine(x), x + 1)


@on(PLACES)
def test_random_numbers_follow_the_seed_and_their_distributions(place):
    x = torch.zeros(100, 200)
    module = Function(lambda x: (torch.randn_like(x) * 2 + 1, torch.rand_like(x), torch.randn_like(x)))
    with place.options():
        first, again, other = (cs.compile(module, x, seed=seed) for seed in (1, 1, 2))
    calls = [first(x), first(x)]
    assert all(torch.equal(a, b) for call in calls for a, b in zip(call, again(x), strict=True))
    normal, uniform, second = calls[0]
    assert abs(normal.mean() - 1) < 0.06
    assert abs(normal.std() - 2) < 0.06
    assert uniform.min() >= 0
    assert uniform.max() < 1
    assert abs(uniform.std() - 12**-0.5) < 0.01
    draws = np.stack([each.flatten() for each in (normal, second, uniform, calls[1][0], other(x)[0], normal.roll(1))])
    assert np.abs(np.corrcoef(draws) - np.eye(len(draws))).max() < 0.04


def test_torchvisions_roi_align():
    """Its own kernel is absent beside a CPU build of PyTorch, so the reference is its version in Python."""
    import_torchvision()
    reference = importlib.import_module("torchvision.ops.roi_align")._roi_align.__wrapped__
    x, regions = example(), torch.tensor([[1, 0.5, 1, 13, 9], [0, 4, 2, 5.5, 12.5]])
    for arguments in ((0.5, 3, 2, 2, True), (0.5, 2, 3, -1, False)):
        (scope := Scope()).node = "regions"
        result = INDEXING["torchvision.roi_align"](scope, scope.value(x), scope.value(regions), *arguments)
        assert error_of(scope.recorder.tensors[result.name].value.data, reference(x, regions, *arguments)) < 1e-5


def test_onnx_random_operators():
    text = """<ir_version: 9, opset_import: ["": 17]>
    g (float[9000] p) => (float[9000] a, float[9000] b, float[9000] c) {
        a = RandomNormal <shape = [9000], mean = 3.0, scale = 0.5> ()
        b = RandomUniformLike <low = -2.0, high = 4.0> (p)
        c = Bernoulli (p) }"""
    a, b, c = cs.compile(onnx.parser.parse_model(text), seed=0)(np.full(9000, 0.25, np.float32))
    assert [a.mean(), a.std(), b.min(), b.max(), c.mean()] == pytest.approx([3, 0.5, -2, 4, 0.25], abs=0.02)
    assert set(c) == {0, 1}
