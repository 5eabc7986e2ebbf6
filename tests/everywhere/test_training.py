"""Converted models, and the backend, against plain PyTorch."""

import copy
import os
import pickle
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.utils.flop_counter import FlopCounterMode

import convsmith as cs
import convsmith.torch

on_both = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
pytestmark = pytest.mark.filterwarnings("ignore:PyTorch rounds float32")


class Custom(nn.Conv2d):
    pass


def network(device="cpu", dtype=torch.float64, padding_mode="reflect"):
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(3, 16, 3, 2, 1, bias=False),
        nn.BatchNorm2d(16),
        nn.ReLU(inplace=True),
        nn.Conv2d(16, 16, 3, padding="same", groups=16, padding_mode=padding_mode),
        nn.ReLU(inplace=True),
        nn.ConvTranspose2d(16, 8, 3, 2, 1, 1, groups=2),
        nn.ConvTranspose2d(8, 8, 2, output_padding=1, dilation=2),
    ).to(device, dtype)


def images(device="cpu", dtype=torch.float64):
    return torch.randn(2, 3, 10, 12, device=device, dtype=dtype)


def trained(model, x, steps=4):
    optimiser = torch.optim.SGD(model.parameters(), 0.1, 0.9)
    for _ in range(steps):
        optimiser.zero_grad()
        model(x).square().mean().backward()
        optimiser.step()
    return list(model.state_dict().values())


def convolutions_run_by(function):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function()
    return {event.name for event in profile.events() if "conv" in event.name.lower() and "::" in event.name}


@on_both
@pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last])
def test_a_converted_model_trains_as_the_original(device, order):
    original, x = network(device).to(memory_format=order), images(device)
    converted = cs.torch.convert(copy.deepcopy(original))
    torch.testing.assert_close(trained(converted, x), trained(original, x))
    assert not any(name.startswith("aten::conv") for name in convolutions_run_by(lambda: trained(converted, x)))
    assert "aten::convolution_backward" in convolutions_run_by(lambda: trained(original, x))


def test_convert_changes_only_the_class_of_exact_types():
    model, seen = nn.Sequential(network(), Custom(8, 8, 1).double()), []
    model[0][0].register_forward_hook(lambda layer, *_: seen.append(type(layer)))
    model[0][5].weight.register_hook(lambda _: seen.append("gradient"))
    parameters, keys = list(model.parameters()), list(model.state_dict())
    with pytest.warns(UserWarning, match=r"leaves 1 x .*\.Custom to PyTorch"):
        assert cs.torch.convert(model) is model
    model(images()).sum().backward()
    assert seen == [cs.torch.Conv2d, "gradient"]
    assert (type(model[0][5]), type(model[1])) == (cs.torch.ConvTranspose2d, Custom)
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert list(model.state_dict()) == keys
    assert type(cs.torch.convert(nn.Conv2d(1, 1, 1))) is cs.torch.Conv2d


def test_the_layers_take_pytorchs_arguments():
    ours, theirs = (kind(4, 6, 3, 2, 1, dtype=torch.float64) for kind in (cs.torch.ConvTranspose2d, nn.ConvTranspose2d))
    theirs.load_state_dict(ours.state_dict())
    x = torch.randn(4, 5, 5, dtype=torch.float64)
    torch.testing.assert_close(pickle.loads(pickle.dumps(ours))(x, (10, 9)), theirs(x, (10, 9)))
    assert cs.torch.Conv2d(3, 4, 3, device="meta")(torch.empty(1, 3, 5, 5, device="meta")).shape == (1, 4, 3, 3)


def test_pytorchs_flop_counter_counts_the_same():
    reductions = []
    for converts in (False, True):
        model = nn.Sequential(nn.Conv2d(3, 8, 3, 2), nn.ConvTranspose2d(8, 4, 2, 2)).double()
        with FlopCounterMode(display=False) as counter:
            (cs.torch.convert(model) if converts else model)(images()).sum().backward()
        reductions.append(counter.get_total_flops())
    assert reductions[0] == reductions[1] > 0


def test_a_weight_that_is_no_parameter():
    with pytest.warns(FutureWarning):
        layer, x = nn.utils.weight_norm(nn.Conv2d(3, 4, 3).double()), images()
    truth = torch.autograd.grad(layer(x).square().sum(), layer.weight_g)
    torch.testing.assert_close(torch.autograd.grad(cs.torch.convert(layer)(x).square().sum(), layer.weight_g), truth)


@on_both
@pytest.mark.parametrize("dims", [1, 3])
@pytest.mark.parametrize("backend", [None, "convsmith", "aot_eager"])
def test_layers_of_one_and_three_dimensions_train(device, dims, backend):
    torch._dynamo.reset()
    torch.manual_seed(0)
    conv, transposed = (getattr(nn, f"{kind}{dims}d") for kind in ("Conv", "ConvTranspose"))
    layers = conv(2, 4, 3, 2, 1), nn.Tanh(), transposed(4, 2, 3, 1, 1, 1, 2, dilation=2)
    original = nn.Sequential(*layers).to(device, torch.float64)
    x = torch.randn(2, 2, *(7, 6, 5)[:dims], dtype=torch.float64, device=device)
    model = copy.deepcopy(original) if backend == "convsmith" else cs.torch.convert(copy.deepcopy(original))
    model = torch.compile(model, backend=backend, fullgraph=True) if backend else model
    torch.testing.assert_close(trained(model, x), trained(original, x))
    assert not any(name.startswith("aten::conv") for name in convolutions_run_by(lambda: trained(model, x, 1)))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("norm", [parametrizations.weight_norm, parametrizations.spectral_norm])
def test_a_parametrized_layer_converts_and_its_copy_does_not(norm):
    original = nn.Sequential(norm(nn.Conv1d(3, 4, 3)), norm(nn.ConvTranspose1d(4, 3, 4, 2))).double()
    model, x = cs.torch.convert(cs.torch.convert(copy.deepcopy(original))), torch.randn(2, 3, 9).double()
    torch.testing.assert_close(model.state_dict(), original.state_dict())  # no step of the power iteration was taken
    torch.testing.assert_close(trained(model, x), trained(original, x))
    assert not any(name.startswith("aten::conv") for name in convolutions_run_by(lambda: trained(model, x)))
    assert not isinstance(original[0], cs.torch.Conv1d)
    assert type(parametrize.remove_parametrizations(model[0], "weight")) is cs.torch.Conv1d


def test_a_precision_applies_only_to_its_type():
    layer = cs.torch.Conv2d(3, 4, 3, precision="tf32")
    with torch.autocast("cpu", torch.bfloat16):
        assert layer(images(dtype=torch.float32)).dtype == torch.bfloat16
    with pytest.raises(cs.InvalidProblem, match="'full', 'tf32'"):
        cs.torch.convert(layer, precision="fast")
    with pytest.raises(cs.InvalidProblem, match="model is a dict"):
        cs.torch.convert({})


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_converted_model_exports_as_a_plain_one():
    model, x = cs.torch.convert(network().eval()), images()
    graphs = torch.export.export(model, (x,)).graph, torch.jit.trace(model, x).inlined_graph
    assert not any(name in str(graph) for graph in graphs for name in ("convsmith::", "ops.convsmith"))
    with torch.no_grad():
        torch.testing.assert_close(cs.compile(model, x)(x), model(x))


@on_both
@pytest.mark.parametrize(("backend", "converts"), [("convsmith", False), ("convsmith", True), ("aot_eager", True)])
def test_torch_compile_trains_on_our_kernels(device, backend, converts):
    torch._dynamo.reset()
    original, x = network(device, padding_mode="zeros"), images(device)
    model = copy.deepcopy(original)
    compiled = torch.compile(cs.torch.convert(model) if converts else model, backend=backend, fullgraph=True)
    torch.testing.assert_close(trained(compiled, x), trained(original, x))
    ran = convolutions_run_by(lambda: trained(compiled, x, 1))
    assert ({"convsmith::conv2d_input", "convsmith::conv2d_weight"} <= ran) is (backend != "convsmith")  # not engines
    assert not any(name.startswith("aten::conv") for name in ran)


@on_both
def test_the_backend_trains_one_dimension_under_autocast(device):
    torch._dynamo.reset()
    original = nn.Sequential(nn.Conv1d(8, 8, 3, 2), nn.GELU(), nn.ConvTranspose1d(8, 4, 4, 2, 1)).to(device)
    model, x = copy.deepcopy(original), torch.randn(4, 8, 21, device=device)
    for each in (original, torch.compile(model, backend="convsmith")):
        with torch.autocast(device, torch.bfloat16):
            y = each(x)
        y.float().square().mean().backward()
    torch.testing.assert_close(
        *([p.grad for p in each.parameters()] for each in (model, original)), rtol=0.05, atol=2e-3
    )


@pytest.mark.gpu
def test_inductor_takes_a_converted_model():
    torch._dynamo.reset()
    original, x = network("cuda").to(memory_format=torch.channels_last), images("cuda")
    compiled = torch.compile(cs.torch.convert(copy.deepcopy(original)), fullgraph=True)
    torch.testing.assert_close(trained(compiled, x), trained(original, x))


@pytest.mark.gpu
def test_a_training_step_replays_in_a_cuda_graph():
    models = [cs.torch.convert(network("cuda", torch.float32).to(memory_format=torch.channels_last)) for _ in range(2)]
    x, graph = images("cuda", torch.float32), torch.cuda.CUDAGraph()

    def step(model):
        model.zero_grad()
        with torch.autocast("cuda", torch.float16, cache_enabled=False):
            model(x).float().square().sum().backward()

    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        step(models[0])
    with torch.cuda.graph(graph, stream=stream):
        step(models[0])
    x.normal_()
    graph.replay()
    step(models[1])
    torch.testing.assert_close(*([p.grad for p in model.parameters()] for model in models), rtol=0, atol=0)


@pytest.mark.gpu
def test_the_stream_option_carries_the_backward_pass():
    x, w = (torch.ones(shape, device="cuda", requires_grad=True) for shape in ((1, 4, 5, 5), (2, 4, 1, 1)))
    cs.conv2d(x, w, epilogue="relu").sum().backward()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        doubled = 2 * x
    with cs.options(stream=stream):
        y = cs.conv2d(doubled, w, epilogue="relu")
    torch.cuda.current_stream().wait_stream(stream)
    assert (y == 8).all()
    assert (torch.autograd.grad(y.sum(), w)[0] == 50).all()


@pytest.mark.gpu
@pytest.mark.filterwarnings("error")
def test_convert_warns_once_of_tf32():
    from convsmith.frontends.torch_tf32 import warn_of_tf32

    warn_of_tf32.cache_clear()
    cs.torch.convert(network("cuda", torch.float16))
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
        with pytest.warns(UserWarning, match="TF32"):
            cs.torch.convert(network("cuda", torch.float32))
        cs.torch.convert(network("cuda", torch.float32))


@pytest.mark.parametrize(("ranks", "device"), [(2, "cpu"), pytest.param(1, "cuda", marks=pytest.mark.gpu)])
def test_the_example_learns_the_digits(ranks, device):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-addr", "127.0.0.1"]
    with socket.create_server(("127.0.0.1", 0)) as free:
        torchrun += ["--master-port", str(free.getsockname()[1])]
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    done = subprocess.run(
        [sys.executable, *torchrun * (ranks > 1), Path(__file__).parents[2] / "examples" / "train_digits.py"],
        env=os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", **hidden},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    assert "strides" not in done.stderr  # DistributedDataParallel warns of gradients that lie unlike their weights
    assert float(re.search(rf"([\d.]+)% of .* on {ranks} x {device}", done.stdout)[1]) > 85
