"""Both passes of a training step as engines, under `torch.compile`, against eager PyTorch."""

import copy
import logging
import os
import random
import re
import socket
import subprocess
import sys
from collections import Counter
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import convsmith.torch
from convsmith.runtime.gpu import gpu_at
from convsmith.tuning.select import Ranking
from tests.networks import Function, UNet, block, import_torchvision
from tests.places import CPU, EMULATORS, GPUS, on

pytestmark = pytest.mark.filterwarnings("ignore")
anywhere = on([CPU, GPUS[-1]])


@pytest.fixture(autouse=True)
def _afresh(caplog):
    torch._dynamo.reset()
    torch.manual_seed(0)
    with caplog.at_level(logging.INFO, "convsmith"):
        yield


def where(place):
    return "cuda" if place.device == "cuda" else "cpu"


def compiled(model, place=CPU, **keywords):
    options = {"device": place.device} | ({"arch": place.arch} if place.arch else {})
    return torch.compile(model, backend="convsmith", options=options, fullgraph=True, **keywords)


def after_a_step(model, x, run=None, autocast=None):
    """The result, every gradient and every buffer."""
    x = x.detach().requires_grad_()
    torch.manual_seed(1)
    with torch.autocast(x.device.type, autocast, enabled=autocast is not None):
        y = (model if run is None else run)(x)
    y.backward(torch.randn(y.shape, generator=torch.Generator().manual_seed(2)).to(y))
    return {
        "y": y.detach(),
        "x": x.grad,
        **{n: p.grad for n, p in model.named_parameters()},
        **dict(model.named_buffers()),
    }


def assert_agrees(model, x, place, eager_device=None, **keywords):
    model, x = model.to(where(place), torch.float64).train(), x.to(where(place), torch.float64)
    ours = after_a_step(own := copy.deepcopy(model), x, compiled(own, place, **keywords))
    theirs = after_a_step(model.to(eager_device), x.to(eager_device))
    torch.testing.assert_close(ours, theirs, rtol=1e-7, atol=1e-8, check_device=eager_device is None)


def assert_as_close_as_pytorch(model, shape, place):
    """In float16, and channels-last."""
    model = model.to(where(place), memory_format=torch.channels_last)
    x = torch.randn(shape).to(where(place), torch.float16, memory_format=torch.channels_last)
    exact = after_a_step(copy.deepcopy(model), x.float())
    theirs = after_a_step(copy.deepcopy(model), x, None, torch.float16)
    ours = after_a_step(model, x, compiled(model, place), torch.float16)
    for name, wanted in exact.items():
        errors = [float((each[name] - wanted).double().norm()) for each in (ours, theirs)]
        assert errors[0] <= 2 * errors[1] + 0.01 * float(wanted.double().norm()), name


def left_to_pytorch(caplog):
    return set(re.findall(r"\d+ x \w+\.(\w+)", caplog.text))


def reports(caplog):
    return [record.args[0] for record in caplog.records if "built an engine" in record.msg]


def convnext():
    models = import_torchvision().models
    stages = [models.convnext.CNBlockConfig(*each) for each in ((8, 16, 2), (16, None, 2))]
    return models.ConvNeXt(stages, stochastic_depth_prob=0.3, layer_scale=0.5, num_classes=5)


NETWORKS = {
    "resnet": lambda: (m := import_torchvision().models).ResNet(m.resnet.Bottleneck, [1] * 4, 5, width_per_group=8),
    "mobilenet_v3": lambda: import_torchvision().models.mobilenet_v3_small(num_classes=5, dropout=0),
    "convnext": convnext,
    "unet": partial(UNet, (8, 16)),
}


@anywhere
@pytest.mark.parametrize("name", NETWORKS)
def test_networks_in_float64(place, name, caplog):
    eager_device = "cpu" if name == "mobilenet_v3" else None  # on a GPU, PyTorch's hardswish rounds 1/6 to float32
    assert_agrees(NETWORKS[name](), torch.randn(3, 3, 40, 36), place, eager_device)
    assert left_to_pytorch(caplog) <= {"bernoulli"}
    assert len(reports(caplog)) == 2


def affine(norm):
    for parameter in norm.parameters():
        nn.init.normal_(parameter)
    return norm


def resized(**keywords):
    return lambda: Function(partial(functional.interpolate, **keywords))


LAYERS = {
    "batch norm without statistics": lambda: nn.BatchNorm2d(4, affine=False, track_running_stats=False),
    "group norm": lambda: affine(nn.GroupNorm(2, 4)),
    "group norm without weights": lambda: nn.GroupNorm(4, 4, affine=False),
    "instance norm": lambda: affine(nn.InstanceNorm2d(4, affine=True)),
    "instance norm with statistics": lambda: nn.InstanceNorm2d(4, track_running_stats=True),
    "layer norm": lambda: affine(nn.LayerNorm((7, 9))),
    "activations": lambda: nn.Sequential(nn.GELU(), nn.SiLU(), nn.Mish(), nn.PReLU(4), nn.ELU(), nn.Softmax(1)),
    "gelu by tanh": lambda: nn.GELU("tanh"),
    "max pool": lambda: nn.Sequential(nn.ReLU(), nn.MaxPool2d(3, 2, 1), nn.MaxPool2d((2, 1), 1, dilation=2)),
    "max pool with overhang": lambda: nn.MaxPool2d(2, 3, ceil_mode=True),
    "max pool in 3-D": lambda: Function(lambda x: functional.max_pool3d(x[:, None].round(), (2, 3, 2), (1, 2, 2), 1)),
    "average pool": lambda: nn.Sequential(nn.AvgPool2d(3, 2, 1, count_include_pad=False), nn.AvgPool2d((4, 2))),
    "adaptive pool": lambda: nn.Sequential(nn.AdaptiveAvgPool2d((3, 4)), nn.AdaptiveAvgPool2d((1, 2))),
    "nearest": resized(scale_factor=2.0),
    "bilinear": resized(size=(12, 5), mode="bilinear"),
    "bicubic": resized(scale_factor=1.5, mode="bicubic", align_corners=True),
    "pads": lambda: nn.Sequential(nn.ReflectionPad2d((1, 2, 3, 0)), nn.ReplicationPad2d(2), nn.ZeroPad2d(1)),
    "linear": lambda: nn.Sequential(nn.Linear(9, 6), nn.Flatten(), nn.Linear(168, 2)),
    "3-D": lambda: nn.Sequential(
        nn.Unflatten(1, (2, 2)), nn.Conv3d(2, 4, 2, padding=1), nn.ConvTranspose3d(4, 2, 2, 2)
    ),
    "converted": lambda: convsmith.torch.convert(nn.Conv2d(4, 6, 3, 2, 1, groups=2, padding_mode="reflect")),
}


@on([CPU, EMULATORS[-1], GPUS[-1]])
@pytest.mark.parametrize("name", LAYERS)
def test_layers_in_float64(place, name, caplog):
    assert_agrees(LAYERS[name](), torch.randn(3, 4, 7, 9), place)
    assert left_to_pytorch(caplog) == ({"conv2d_input"} if name == "converted" else set())


@on([CPU, EMULATORS[-1], GPUS[-1]])
def test_the_slope_of_gelu_in_float32(place):
    x = torch.cat([torch.linspace(-20, 20, 4001), torch.tensor([-1e30, 1e30, torch.nan])]).to(where(place))
    slope, wanted = (
        torch.autograd.grad(function(given).sum(), given)[0]
        for function, given in (
            (compiled(lambda x: functional.gelu(x), place), x.clone().requires_grad_()),
            (functional.gelu, x.double().requires_grad_()),
        )
    )
    torch.testing.assert_close(slope.double(), wanted, rtol=0, atol=6e-7, equal_nan=True)


@pytest.mark.parametrize(
    ("activation", "code"), [(nn.SiLU, "= sigmoid(v"), (nn.ReLU, " != 0 ? "), (nn.LeakyReLU, " != 0 ? ")]
)
def test_a_norms_passes_take_the_gradient_of_its_activation_from_dgrad(activation, code, caplog):
    torch.manual_seed(0)
    layers = (nn.Conv2d(3, 4, 1), affine(nn.BatchNorm2d(4)), activation(inplace=True), nn.Conv2d(4, 4, 3, groups=4))
    model = nn.Sequential(*layers)
    model, x = model.to(memory_format=torch.channels_last), torch.randn(2, 3, 6, 6)
    exact = after_a_step(copy.deepcopy(model), x)
    ours = after_a_step(model, x, compiled(model, EMULATORS[1]), torch.bfloat16)
    assert (ours["x"] - exact["x"]).norm() < 0.03 * exact["x"].norm()
    steps = reports(caplog)[1].steps
    assert [step.kind for step in steps if any(code in each.source for each in step.launches)] == [
        "reduce",
        "pointwise",
    ]


class Residual(nn.Module):
    def __init__(self, channels=64):
        super().__init__()
        self.enter = nn.Sequential(block(8, channels, 3, activation=nn.ReLU), nn.MaxPool2d(3, 2, 1))
        self.branch = nn.Sequential(block(channels, channels), block(channels, channels, 3, activation=nn.Identity))
        self.head = nn.Linear(channels, 8)

    def forward(self, x):
        x = self.enter(x)
        return self.head((x + self.branch(x)).relu().mean((2, 3)))


@on([*EMULATORS[1:], *GPUS[1:]])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.in_turns
def test_autocast_is_as_accurate_as_pytorchs(place, memory_format, caplog, monkeypatch):
    monkeypatch.setattr("convsmith.graph.fusion._LEAST_GAIN_US", -1000)  # these layers are too small to gain
    model, x = Residual().to(where(place), memory_format=memory_format), torch.randn(3, 8, 14, 18).to(where(place))
    exact, theirs = after_a_step(copy.deepcopy(model), x), after_a_step(copy.deepcopy(model), x, None, torch.bfloat16)
    ours = after_a_step(model, x, compiled(model, place), torch.bfloat16)
    for name, wanted in exact.items():
        errors = [float((each[name] - wanted).double().norm()) for each in (ours, theirs)]
        assert errors[0] <= 1.5 * errors[1] + 0.01 * float(wanted.double().norm()), name
    assert all(p.grad.stride() == p.stride() or p.shape[2:] == (1, 1) for p in model.parameters())

    forward, backward = (Counter(step.kind for step in report.steps) for report in reports(caplog))
    assert (forward["casts"], forward["bridge"], backward["wgrad"]) == (1, 0, 4)
    # There is one for each norm, and one for the bias. On Hopper, dgrad gathers the sums of the norm inside the branch.
    is_hopper = (place.arch or gpu_at(0).target.arch) == "sm_90"
    assert backward["reduce"] == (3 if is_hopper else 4)
    if is_hopper:
        assert forward["reduce"] == 2  # the stem's norm and the pool, as the other statistics come from epilogues


class Bottleneck(nn.Module):
    def __init__(self, channels, narrow, activation):
        super().__init__()
        self.enter = nn.Sequential(block(channels, narrow, activation=activation), block(narrow, narrow, 3))
        self.leave = block(narrow, channels, activation=nn.Identity)

    def forward(self, x):
        return (x + self.leave(self.enter(x))).relu()


@on([EMULATORS[-1], GPUS[-1]])
@pytest.mark.usefixtures("small_gpus")
@pytest.mark.parametrize("number", range(2))
def test_dgrad_gathers_the_sums_of_a_norms_gradient(place, number, caplog, monkeypatch):
    """Between two blocks it also adds the shortcut's gradient and masks the sum, so it loads three tensors."""
    pick = random.Random(number).choice
    monkeypatch.setattr("convsmith.graph.fusion._LEAST_GAIN_US", -1000)
    monkeypatch.setattr(Ranking, "untuned", lambda ranking: pick(ranking.choices[:60]))
    channels, narrow, activation = ((72, 16, nn.ReLU), (136, 64, nn.SiLU))[number]
    model = nn.Sequential(*(Bottleneck(channels, narrow, activation) for _ in range(2)))
    assert_as_close_as_pytorch(model, (3, channels, 7, 9), place)
    sources = [each.source for each in reports(caplog)[1].launches if "HAS_SUMMANDS = true" in each.source]
    assert len(sources) == 5  # of the six norms, only the last one's gradient comes from no dgrad
    assert sum("RESIDUALS = 3;" in source for source in sources) == 1


def gated(x, first, gate, last):
    return last((y := first(x)) * gate(y.mean((2, 3), keepdim=True)).sigmoid())


@on([EMULATORS[-1], GPUS[-1]])
@pytest.mark.usefixtures("small_gpus")
def test_an_activation_is_recomputed_in_the_loads_of_both_passes(place, seed, caplog, monkeypatch):
    """No k-tile ends with the batch or with an image, and a norm's shift makes the function of zero nonzero."""
    pick = random.Random(seed).choice
    monkeypatch.setattr("convsmith.graph.fusion._LEAST_GAIN_US", -1000)
    monkeypatch.setattr("convsmith.frontends.torch_recomputation._LEAST_SHARE_OF_L2", 0)
    monkeypatch.setattr(Ranking, "untuned", lambda ranking: pick(ranking.choices[:60]))
    channels, filters = pick([24, 64, 136]), pick([16, 72])
    first, last = block(16, channels, activation=nn.SiLU if seed % 2 else nn.ReLU), nn.Conv2d(channels, filters, 1)
    model = Function(gated, first, nn.Conv2d(channels, channels, 1), last) if seed % 2 else nn.Sequential(first, last)
    assert_as_close_as_pytorch(model.train(), (3, 16, 7, 11), place)
    forward, backward = ([launch.source for launch in report.launches] for report in reports(caplog))
    assert sum("struct Prologue {" in source for source in forward) == 1
    assert sum("struct FragmentPrologue" in source for source in backward) == 1


def small():
    return nn.Sequential(block(3, 4, 3), nn.Dropout(0.25), block(4, 4, 3, 2, activation=nn.ReLU), nn.Conv2d(4, 2, 1))


def trained(model, run, batches, device):
    """With a scaler, two batches to a step, and a validation after each."""
    torch.manual_seed(1)
    optimiser, scaler, seen = torch.optim.SGD(model.parameters(), 0.1, 0.9), torch.amp.GradScaler(device), []
    for number, size in enumerate(batches, 1):
        x = torch.randn(size, 3, 8, 8).to(device, torch.float64)
        model.train()
        scaler.scale(run(x).square().mean()).backward()
        if number % 2 == 0:
            scaler.step(optimiser)
            scaler.update()
            optimiser.zero_grad()
            model.eval()
            with torch.no_grad():
                seen.append(run(x))
    return seen, model.state_dict()


@anywhere
def test_an_epoch_with_frozen_layers_and_short_batches(place, caplog):
    model = small().to(where(place), torch.float64)
    model[1].p = 0.25 if place is CPU else 0  # eager's fused kernel on a GPU draws other numbers
    model[0][0].requires_grad_(False)
    model[2][1].train = lambda _: None
    model[2][1].training = False
    own, batches = copy.deepcopy(model), (4, 4, 4, 3, 2, 5)
    wanted = trained(model, model, batches, where(place))
    torch.testing.assert_close(trained(own, compiled(own, place), batches, where(place)), wanted)
    assert left_to_pytorch(caplog) <= {"bernoulli"}


@anywhere
def test_dropout_draws_from_pytorchs_generator_and_the_same_seed_gives_the_same_bits(place):
    model, x = small().to(where(place)), torch.randn(4, 3, 8, 8).to(where(place))
    models = [copy.deepcopy(model) for _ in range(2)]
    runs = [compiled(each, place) for each in models]
    first, second = (after_a_step(each, x, run) for each, run in zip(models, runs, strict=True))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert not torch.equal(runs[0](x), runs[0](x))


@anywhere
def test_checkpointing(place):
    inner = nn.Sequential(nn.Conv2d(3, 4, 3), nn.GroupNorm(2, 4), nn.SiLU(), nn.Conv2d(4, 4, 3))
    assert_agrees(
        Function(lambda x, own: checkpoint(own, x, use_reentrant=False), inner), torch.randn(2, 3, 8, 8), place
    )


@pytest.mark.parametrize("dynamic", [False, True])
def test_what_we_lack_stays_pytorchs_in_both_passes_and_gets_its_own_strides(caplog, dynamic):
    def layers(x, first, second):
        y = first(x)
        return second(y.flatten(1).logcumsumexp(1).view(2, 8, 4, 4)) + second(y).flatten(1).erf().view(2, 4, 4, 4)

    assert_agrees(Function(layers, nn.Conv2d(3, 8, 3), block(8, 4)), torch.randn(2, 3, 6, 6), CPU, dynamic=dynamic)
    assert "logcumsumexp" in left_to_pytorch(caplog)


@on([CPU, EMULATORS[-1], GPUS[-1]])
def test_an_input_is_not_updated_while_its_old_value_is_needed(place):
    def function(x, a, b):
        old = a.clone()
        a.copy_(a.flip(0) + b)
        b.mul_(2)
        return (x @ old) + a.sum()

    given = [each.to(where(place)) for each in (torch.randn(3, 300), torch.randn(300, 2), torch.randn(300, 2))]
    own = copy.deepcopy(given)
    torch.testing.assert_close((compiled(function, place)(*own), own), (function(*given), given), rtol=1e-4, atol=1e-4)


RANKS = """
import logging, torch, convsmith.torch
from torch import distributed, nn

class Own(nn.Sequential):  # Dynamo does not start in PyTorch's own modules
    def forward(self, x):
        return super().forward(x)

def weights(wrap, rows):
    torch.manual_seed(0)
    layers = (nn.Conv2d(3, 128, 3), nn.GroupNorm(2, 128), nn.ReLU(), nn.Conv2d(128, 128, 3), nn.Conv2d(128, 2, 3))
    model = Own(*layers)
    run, optimiser = wrap(model.double()), torch.optim.SGD(model.parameters(), 0.01, 0.9)
    for x in torch.randn(3, 4, 3, 9, 9).double():
        optimiser.zero_grad()
        run(x[rows]).square().mean().backward()
        optimiser.step()
    return model.state_dict()

def in_buckets(model):
    return torch.compile(nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1), backend="convsmith")

log, engines = logging.getLogger("convsmith"), []
log.setLevel("INFO")
log.addFilter(engines.append)
distributed.init_process_group("gloo")
torch.testing.assert_close(weights(in_buckets, slice(distributed.get_rank(), None, 2)), weights(lambda m: m, ...))
print(f"agrees, with {len(engines)} engines")  # in one piece, or the ranks' words could interleave
distributed.destroy_process_group()
"""


def test_two_ranks_end_with_the_weights_of_one_process(tmp_path):
    (script := tmp_path / "ranks.py").write_text(RANKS)
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-addr", "127.0.0.1"]
    with socket.create_server(("127.0.0.1", 0)) as free:
        torchrun += ["--master-port", str(free.getsockname()[1])]
    settings = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        [sys.executable, *torchrun, script], env=os.environ | settings, capture_output=True, text=True, timeout=300
    )
    # With an engine for each bucket in each pass, the all-reduce of one overlaps the next.
    assert done.stdout.count("agrees, with 4 engines") == 2, done.stdout + done.stderr
    assert "strides" not in done.stderr  # DistributedDataParallel warns of gradients that lie unlike their weights


@pytest.mark.gpu
def test_a_step_replays_in_a_cuda_graph():
    models = [model := Residual().cuda().to(memory_format=torch.channels_last), copy.deepcopy(model)]
    runs, x = [compiled(each, GPUS[-1]) for each in models], torch.randn(8, 8, 32, 32, device="cuda")

    def step(index):
        models[index].zero_grad()
        with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
            y = runs[index](x)
        y.float().square().sum().backward()

    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        step(0), step(1)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        step(0)
    x.normal_()
    graph.replay()
    step(1)
    states = ([*(p.grad for p in each.parameters()), *each.buffers()] for each in models)
    torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.gpu
def test_300_steps_in_bfloat16_follow_eagers_loss_curve():
    """On the UCI handwritten digits of E. Alpaydin and C. Kaynak. Run with -s to see the curves."""
    from sklearn.datasets import load_digits

    digits, models = load_digits(), import_torchvision().models
    images = functional.interpolate(torch.tensor(digits.images[:, None] / 16).float(), scale_factor=8.0)
    images, labels = images.repeat(1, 3, 1, 1).cuda(), torch.tensor(digits.target).cuda()
    model = models.ResNet(models.resnet.Bottleneck, [1] * 4, 10).to("cuda", memory_format=torch.channels_last)

    def curve(run):
        """The mean loss of each 30 steps."""
        optimiser, losses = torch.optim.SGD(run.parameters(), 0.002, 0.9), []
        for batch in torch.randint(len(images), (300, 64), generator=torch.Generator().manual_seed(0)):
            optimiser.zero_grad()
            with torch.autocast("cuda", torch.bfloat16):
                loss = functional.cross_entropy(run(images[batch]), labels[batch])
            loss.backward()
            optimiser.step()
            losses.append(loss.detach())
        return torch.stack(losses).view(10, 30).mean(1)

    ours, theirs = curve(compiled(copy.deepcopy(model), GPUS[-1])), curve(model)
    print(f"ours: {ours.tolist()}\neager's: {theirs.tolist()}")
    assert theirs[-1] < theirs[0] / 10
    torch.testing.assert_close(ours, theirs, rtol=0.1, atol=0.005)


class Drawn(nn.Module):
    """Layers that each read one or two earlier values, so that values have many readers."""

    def __init__(self, chance):
        super().__init__()
        kinds = [
            lambda: nn.Conv2d(4, 4, size := chance.choice((1, 3)), padding=size // 2, groups=chance.choice((1, 2, 4))),
            lambda: affine(nn.BatchNorm2d(4)),
            lambda: affine(chance.choice((nn.GroupNorm(2, 4), nn.LayerNorm(6), nn.InstanceNorm2d(4, affine=True)))),
            lambda: chance.choice((nn.ReLU(), nn.SiLU(), nn.Hardswish(), nn.GELU(), nn.Softmax(chance.randrange(4)))),
            lambda: chance.choice((nn.MaxPool2d(3, 1, 1), nn.AvgPool2d(3, 1, 1), nn.Linear(6, 6))),
            lambda: Function(lambda x: x * x.mean((2, 3), keepdim=True).sigmoid()),
            lambda: Function(lambda x: torch.cat([x[:, 2:], x[:, :2].mT], 1)),
        ]
        self.layers = nn.ModuleList(chance.choice(kinds)() for _ in range(9))
        self.plan = [(chance.randint(max(n - 2, 0), n), chance.randint(0, n), chance.randrange(4)) for n in range(9)]

    def forward(self, x):
        values = [x]
        for layer, (first, second, way) in zip(self.layers, self.plan, strict=True):
            y = layer(values[first])
            values.append(y + values[second] if way == 0 else y * values[second].tanh() if way == 1 else y)
        return values[-1] + values[-2] + values[4]


def test_random_networks(seed):
    torch.manual_seed(seed)
    x = torch.randn(1 + seed % 3, 4, 6, 6)
    assert_agrees(Drawn(random.Random(seed)), x.to(memory_format=torch.channels_last) if seed % 2 else x, CPU)


def test_saved_tensors_are_reused_unless_the_graph_is_retained(caplog):
    model, x = nn.Sequential(*(block(4, 4, 3) for _ in range(6))).double(), torch.randn(2, 4, 16, 16).double()
    wanted = torch.autograd.grad(model(x).square().sum(), list(model.parameters()))
    for retains in (False, True):
        torch._dynamo.reset()
        loss = compiled(model)(x).square().sum()
        for _ in range(1 + retains):
            torch.testing.assert_close(
                torch.autograd.grad(loss, list(model.parameters()), retain_graph=retains), wanted
            )
    reusing, retaining = (report.arena_bytes for report in reports(caplog)[1::2])
    assert reusing < retaining
