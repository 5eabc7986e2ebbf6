"""Times whole networks against the best ways in PyTorch, in float16, channels-last and a CUDA graph."""

import copy
import time
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.fx.experimental.optimization import fuse

from convsmith.bench.records import NETWORKS, recorded_us
from convsmith.bench.stopwatch import race
from convsmith.errors import DeviceError, Unsupported
from convsmith.frontends.compiler import compile
from convsmith.settings import options

SIDE, _INPUT_SETS = 224, 2
MAX_AUTOTUNE = "max-autotune"
_SAMPLES = 8  # for calibration
_TOLERANCES = {"float16": 0.05, "int8": 0.5}  # of the outputs' spread


@dataclass(frozen=True)
class NetworkResult:
    """`best_peer_us` is the time that counts, which may be one on record."""

    network: str
    batch: int
    convsmith_us: float
    untuned_us: float
    peers_us: dict[str, float]
    build_s: float
    tune_s: float
    best_peer_us: float | None = None


def enliven(model: nn.Module, *images: torch.Tensor) -> nn.Module:
    """Random weights that keep every layer's values near one.

    A freshly made network would hide errors, and run faster than a trained one: its batch norms do nothing, its
    branches are scaled away, or its values fade to zero.
    """
    norms = [part for part in model.eval().modules() if isinstance(part, nn.BatchNorm2d)]
    with torch.no_grad():
        for part in model.modules():
            if isinstance(part, nn.Conv2d | nn.Linear):
                part.weight.normal_(0, part.weight[0].numel() ** -0.5)
                if part.bias is not None:
                    part.bias.normal_(0, 0.1)
            elif isinstance(part, nn.BatchNorm2d | nn.LayerNorm | nn.GroupNorm):
                for values, least in ((part.weight, 0.5), (part.bias, 0.3)):
                    if values is not None:
                        values.uniform_(least, 1)
            if isinstance(scale := getattr(part, "layer_scale", None), torch.Tensor):
                scale.uniform_(0.1, 0.5)
        for norm in norms:
            norm.train().momentum = 1.0
        model(*images)
        for norm in norms:
            norm.get_buffer("running_var").add_(0.05)  # a few images leave some channels almost constant
    return model.eval()


def _with_fused_calls(resnet: Any) -> Callable[[torch.Tensor], torch.Tensor]:
    """A ResNet of bottlenecks, its batch norms folded, with cuDNN's fused bias, residual and ReLU."""

    def conv(layer: Any, x: torch.Tensor, residual: torch.Tensor | None = None) -> torch.Tensor:
        rest = (layer.bias, layer.stride, layer.padding, layer.dilation, layer.groups)
        if residual is None:
            return torch.cudnn_convolution_relu(x, layer.weight, *rest)
        return torch.cudnn_convolution_add_relu(x, layer.weight, residual, 1, *rest)

    blocks = [
        block for name, stage in resnet.named_children() if name.startswith("layer") for block in stage.children()
    ]

    def forward(x: torch.Tensor) -> Any:
        x = resnet.maxpool(conv(resnet.conv1, x))
        for block in blocks:
            shortcut = next(block.downsample.children())(x) if hasattr(block, "downsample") else x
            x = conv(block.conv3, conv(block.conv2, conv(block.conv1, x)), shortcut)
        return resnet.fc(resnet.avgpool(x).flatten(1))

    return forward


def peers_of(model: nn.Module, max_autotune: bool = False) -> dict[str, Callable[[torch.Tensor], Any]]:
    def prepared(module: Any) -> Any:
        return copy.deepcopy(module).half().to(memory_format=torch.channels_last)

    torch.compiler.reset()
    folded = prepared(fuse(model))
    peers = {
        "eager": folded,
        "torch.compile": torch.compile(prepared(model), dynamic=False, options={"freezing": True}),
    }
    if max_autotune:  # without Inductor's own CUDA graphs, as every contender is replayed in one
        settings = {"freezing": True, "max_autotune": True, "coordinate_descent_tuning": True}
        peers[MAX_AUTOTUNE] = torch.compile(prepared(model), dynamic=False, options={**settings})
    if hasattr(getattr(model, "layer1", [None])[0], "conv3"):
        peers["cuDNN fused"] = _with_fused_calls(folded)
    return peers


def made(name: str) -> nn.Module:
    try:
        from torchvision import models
    except (ImportError, RuntimeError) as error:
        raise Unsupported(f"the networks come from torchvision, which cannot be imported ({error})") from None
    torch.manual_seed(0)
    return enliven(models.get_model(name).cuda(), torch.randn(4, 3, SIDE, SIDE, device="cuda"))


def images(batch: int) -> torch.Tensor:
    return torch.randn(batch, 3, SIDE, SIDE, device="cuda").half().contiguous(memory_format=torch.channels_last)


def compare_network(
    name: str, batch: int, tune: str, dtype: str = "float16", max_autotune: bool = False
) -> NetworkResult:
    """The peer of an int8 engine is our own in float16."""
    model, inputs, seconds = made(name), [images(batch) for _ in range(_INPUT_SETS)], {}
    engine = partial(compile, model, inputs[0], io_dtype="float16")
    with options(tune=tune):
        contenders = (
            peers_of(model, max_autotune) if dtype == "float16" else {"convsmith float16": engine(dtype="float16")}
        )
    samples = None if dtype == "float16" else [images(batch) for _ in range(max(_SAMPLES // batch, 1))]
    for label, mode in (("untuned", "estimate"), ("convsmith", tune)):
        with options(tune=mode):
            start = time.perf_counter()
            contenders[label] = engine(dtype=dtype, calibration=samples)
            seconds[label] = time.perf_counter() - start

    flags = torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False)
    with torch.no_grad(), flags, warnings.catch_warnings(action="ignore"):
        wanted = model(inputs[0].float())
        for label, run in contenders.items():
            tolerance = _TOLERANCES[dtype if label in seconds else "float16"]
            if not (error := float((run(inputs[0]) - wanted).abs().max() / wanted.std())) < tolerance:
                raise DeviceError(f"{label} is wrong on {name}: its error is {error:.2g} of the outputs' spread")
        times = race({label: [partial(run, x) for x in inputs] for label, run in contenders.items()})
    own_us = times.pop("convsmith"), times.pop("untuned")
    best_us = best_peer_us(name, batch, times) if dtype == "float16" else min(times.values())
    return NetworkResult(name, batch, *own_us, times, seconds["untuned"], seconds["convsmith"], best_us)


def best_peer_us(name: str, batch: int, peers_us: Mapping[str, float]) -> float:
    """The least of these times and of those on record. The peers vary by a fifth between runs, and ours do not."""
    records = (recorded_us(NETWORKS, name, str(batch), peer) for peer in ("best", MAX_AUTOTUNE))
    return min((*peers_us.values(), *filter(None, records)))
