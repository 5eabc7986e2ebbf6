"""`cs.compile` on modules, and the backend for `torch.compile`, on the CPU."""

import logging
from collections import namedtuple
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional

import convsmith as cs
import convsmith.torch
from convsmith.frontends.torch_tf32 import rounds_to_tf32
from tests.networks import Detector, Function, block, error_of, network

pytestmark = pytest.mark.usefixtures("no_gpu")
X = torch.randn(2, 8, 9, 10, generator=torch.Generator().manual_seed(0))
Pair = namedtuple("Pair", "first second")


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.compiler.reset()


def written_in_place(x):
    y = x * 2
    y[:, 1:3] = y[:, 4:6].sigmoid()
    y[..., 0] += 1
    return y.clamp_(max=1.5)


FUNCTIONS = {
    "activations": lambda x: [
        *(
            getattr(functional, name)(x)
            for name in [
                "relu6",
                "elu",
                "selu",
                "celu",
                "silu",
                "mish",
                "gelu",
                "hardswish",
                "hardsigmoid",
                "leaky_relu",
            ]
        ),
        *(functional.softplus(x, 2, 1), functional.gelu(x, approximate="tanh"), functional.prelu(x, x[0, :, 0, 0])),
        *(functional.celu(x, 2), functional.glu(x, 1), x.log_softmax(1), functional.dropout(x, training=False)),
    ],
    "arithmetic": lambda x: [
        *(
            2 - x,
            x**2 / 3,
            2**x,
            x.abs() ** 0.3,
            torch.add(x, x, alpha=3),
            x.where(x > 0.1, -1),
            (x > 0) * 2.5,
            x % 0.7,
        ),
        *((x * 9).long() // 4, (x * 9).int() / 2, ((x > 0) & ~(x > 1)).float(), x.half() + x, x.masked_fill(x < 0, 7)),
        *(x + torch.arange(10), torch.ones_like(x) - x.sign(), x.round().erf(), (x * 9).long() > 2.5),
    ],
    "pools": lambda x: [
        *(
            functional.max_pool2d(x, 3, 2, 1, ceil_mode=True),
            functional.max_pool1d(x[0], 2),
            functional.max_pool2d(x[0], 2, dilation=2),
        ),
        *(
            functional.avg_pool2d(x, 3, 2, 1, True, False),
            functional.avg_pool2d(x, 2, divisor_override=3),
            functional.avg_pool1d(x[0], 3),
        ),
        *(
            functional.adaptive_avg_pool2d(x, (4, None)),
            functional.adaptive_max_pool2d(x, 3),
            functional.local_response_norm(x, 3),
        ),
    ],
    "norms and reductions": lambda x: [
        *(
            functional.layer_norm(x, (9, 10)),
            functional.group_norm(x, 2, x[0, :, 0, 0]),
            functional.normalize(x),
            functional.instance_norm(x[:1]),
        ),
        *(
            x.sum(),
            x.mean((0, -1), True),
            x.amax(1),
            *x.max(2),
            x.argmin(),
            x.var(1),
            x.norm(dim=(2, 3)),
            (x > 0).sum(1),
        ),
    ],
    "shapes": lambda x: [
        *(
            x.flip(1, -1),
            x[1, ::3, None, -4:],
            x.repeat(2, 1, 1, 2),
            x[:, [5, 1, 1]],
            x.mT.flatten(1),
            torch.stack(x.unbind(1), -1),
        ),
        *(
            functional.pixel_shuffle(x, 2),
            functional.pixel_unshuffle(x[:, :, 1:], 2),
            x[:1].expand(3, -1, -1, -1) + 1,
            written_in_place(x),
        ),
        *(functional.pad(x, (1, 2, 3, 0), mode) for mode in ("constant", "reflect", "replicate", "circular")),
    ],
    "resizing": lambda x: [
        *(
            functional.interpolate(x, scale_factor=1.7, mode=mode)
            for mode in ("nearest", "nearest-exact", "bilinear", "bicubic", "area")
        ),
        *(
            functional.interpolate(x, (4, 21), mode="bilinear", align_corners=True),
            functional.interpolate(x[0], 5, mode="linear"),
        ),
    ],
    "products": lambda x: [
        *(x @ x.mT, x @ x[0, 0, 0], torch.einsum("nchw,ndhw->ncd", x, x), functional.linear(x, x[0, 0], x[0, 0, :, 0])),
        functional.conv1d(x[0], x[1, :3, :3, :2], groups=3),
        *(
            functional.conv2d(x, x[:, :, :3, :3], padding="same", dilation=2),
            functional.scaled_dot_product_attention(x, x, x),
        ),
    ],
}


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("front", ["module", "backend"])
def test_operators(name, front, caplog, tmp_path):
    module = Function(FUNCTIONS[name])
    with torch.no_grad():
        compiled = (
            cs.compile(module, X) if front == "module" else torch.compile(module, backend="convsmith", fullgraph=True)
        )
        torch.testing.assert_close(compiled(X), module(X), rtol=1e-4, atol=2e-5)
        if front == "module":
            compiled.save(tmp_path / "e")
            torch.testing.assert_close(cs.load(tmp_path / "e")(X), compiled(X), rtol=0, atol=0)
    left = [record.message for record in caplog.records if record.name == "convsmith"]
    # PyTorch 2.7 does not say where a literal tensor lies, so its copy stays with PyTorch.
    assert left == [] or (torch.__version__ < "2.8" and "PyTorch: 1 x aten.lift_fresh_copy" in left[0])


def test_the_structure_of_the_outputs_is_kept(tmp_path):
    module = Function(
        lambda x: {"pair": Pair(x + 1, None), "same": [x, x.contiguous(memory_format=torch.channels_last)]}
    )
    engine = cs.compile(module, X)
    got = engine(x=X)
    torch.testing.assert_close(got, module(X), check_stride=True)
    assert isinstance(got["pair"], Pair)
    engine.save(tmp_path / "e")
    torch.testing.assert_close(cs.load(tmp_path / "e")(X), module(X))


def test_open_sizes_keep_the_weights_of_the_first_trace():
    module = block(8, 4, 3).eval()
    engine, x = cs.compile(module, X, shapes={"input": (None, 8, None, None)}, keep_float32=["0"]), X[:1, :, :5]
    wanted = module(x)
    module[0].weight.data.zero_()
    torch.testing.assert_close(engine(x), wanted)


def test_the_newer_exporter(tmp_path):
    model, x = network("detector", 32), torch.randn(1, 3, 32, 32)
    torch.onnx.export(model, (x,), tmp_path / "model.onnx", dynamo=True, external_data=True, verbose=False)
    with torch.no_grad():
        assert error_of(cs.compile(tmp_path / "model.onnx")(x), model(x)) < 2e-4


def part_in_training():
    module = Detector().eval()
    module.neck.enter[1].train()
    return module


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: block(8, 4), cs.InvalidProblem, r"training mode.*model\.eval"),
        (part_in_training, cs.InvalidProblem, "'neck.enter.1' is in training mode"),
        (lambda: block(3, 4).eval(), cs.ModelError, r"cannot export the module for \(2, 8, 9, 10\)"),
        (lambda: Function(lambda x: x if x.sum() > 0 else -x), cs.ModelError, "torch.compile"),
        (lambda: Function(lambda x: x.add_(1)), cs.Unsupported, "changes 'x' in place"),
        (
            lambda: Function(lambda x, pool: pool(x.logcumsumexp(1)).median(), nn.FractionalMaxPool2d(2, 3)),
            cs.ModelError,
            "(?s)aten.logcumsumexp.*aten.fractional_max_pool2d.*'parts.0'.*aten.median",
        ),
    ],
)
def test_modules_that_cannot_be_compiled(make, error, message):
    with pytest.raises(error, match=message):
        cs.compile(make(), X)


def test_the_backend_leaves_the_rest_to_pytorch_and_says_what(caplog):
    def layers(x, first, second):
        y = first(x)
        return second(y[:, :4].logcumsumexp(1)) + y, y[0].mT

    module = Function(layers, block(8, 8, 3), block(4, 8))
    with torch.no_grad(), caplog.at_level(logging.INFO, "convsmith"):
        torch.testing.assert_close(torch.compile(module, backend="convsmith")(X), module(X), check_stride=True)
    assert "leaves to PyTorch: 1 x aten.logcumsumexp.default" in caplog.text
    assert caplog.text.count("built an engine") == 2


def test_the_backend_sees_changed_weights_other_modules_and_new_sizes():
    modules = [block(8, 4, 3).eval() for _ in range(2)]
    compiled = [torch.compile(module, backend="convsmith", options={"tune": "estimate"}) for module in modules]
    changes = [
        lambda module: None,
        lambda module: module[0].weight.data.mul_(2),
        lambda module: module[1].running_mean.add_(1),
        lambda module: setattr(module[0], "weight", nn.Parameter(torch.randn(4, 8, 3, 3))),
    ]
    with torch.no_grad():
        for size, change in enumerate(changes, 5):
            for module, run in zip(modules, compiled, strict=True):
                change(module)
                for x in (X, X[:, :, :size].contiguous()):
                    torch.testing.assert_close(run(x), module(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("training", [False, True])
def test_gradients_pass_through_the_backend(training):
    module = nn.Sequential(block(8, 4, 3), nn.Upsample(scale_factor=2), nn.MaxPool2d(2)).train(training)
    got, wanted = (
        torch.autograd.grad(run(X).square().sum(), list(module.parameters()))
        for run in (torch.compile(module, backend="convsmith"), module)
    )
    torch.testing.assert_close(got, wanted, rtol=1e-3, atol=1e-3)


def test_the_backend_under_autocast():
    module = nn.Sequential(block(8, 8, 3), nn.Upsample(scale_factor=2, mode="bilinear"), nn.Linear(20, 3)).eval()
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(torch.compile(module, backend="convsmith")(X), module(X), rtol=0.03, atol=0.03)


@pytest.mark.skipif(not hasattr(torch.backends.cudnn, "conv"), reason="this PyTorch has one setting for all of cuDNN")
def test_tf32_is_read_from_the_convolutions_own_setting(monkeypatch):
    tensor = SimpleNamespace(is_cuda=True, dtype=torch.float32, device=0)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    assert rounds_to_tf32(tensor)
    torch.backends.cudnn.conv.fp32_precision = "ieee"
    try:
        assert not rounds_to_tf32(tensor)
    finally:
        torch.backends.cudnn.conv.fp32_precision = "tf32"
