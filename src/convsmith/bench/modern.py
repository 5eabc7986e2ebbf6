"""Times the networks of modern_networks.py against `torch.compile`, in float16 and in a CUDA graph."""

import copy
import time
import warnings
from functools import partial
from typing import Any

import torch
from torch import nn

from convsmith.bench.modern_networks import ModernNetwork
from convsmith.bench.networks import NetworkResult, best_peer_us
from convsmith.bench.stopwatch import race
from convsmith.errors import DeviceError
from convsmith.frontends.compiler import compile
from convsmith.settings import options

_INPUT_SETS = 2
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_ERROR_OVER_PYTORCHS = 1.5  # that the engine may have, where both are float16 and the truth is float32


class _OneTensor(nn.Module):
    """Takes one tensor and returns one, whatever the library's module does."""

    def __init__(self, network: ModernNetwork) -> None:
        super().__init__()
        self.module, self._call = network.module(), network.call

    def forward(self, x: torch.Tensor) -> Any:
        return self._call(self.module, x)


def made(network: ModernNetwork, device: str = "cuda") -> tuple[nn.Module, torch.Tensor]:
    """The module and an input. Its batch norms are set from real activations, so that no values fade or blow up."""
    torch.manual_seed(0)
    model, x = _OneTensor(network).eval().to(device).requires_grad_(False), torch.randn(network.shape, device=device)
    if norms := [part for part in model.modules() if isinstance(part, nn.BatchNorm2d)]:
        for norm in norms:
            norm.train().momentum = 1.0
            norm.weight.uniform_(0.5, 1)
            norm.bias.uniform_(0.3, 1)
        model(x[:4])
        for norm in norms:
            norm.get_buffer("running_var").add_(0.05)
    return model.eval(), x


def in_float16(x: torch.Tensor) -> torch.Tensor:
    return x.half().contiguous(memory_format=_CHANNELS_LAST.get(x.ndim, torch.contiguous_format))


def relative_error(got: torch.Tensor, wanted: torch.Tensor) -> float:
    return float((got - wanted).norm() / wanted.norm())


def compare_modern(network: ModernNetwork, tune: str) -> NetworkResult:
    model, x = made(network)
    inputs = [in_float16(each) for each in (x, *(torch.randn_like(x) for _ in range(_INPUT_SETS - 1)))]
    engines, seconds = {}, {}
    for label, mode in (("untuned", "estimate"), ("convsmith", tune)):
        with options(tune=mode):
            start = time.perf_counter()
            engines[label] = compile(model, inputs[0], dtype="float16", io_dtype="float16")
            seconds[label] = time.perf_counter() - start

    torch.compiler.reset()
    eager = copy.deepcopy(model).half()
    for parameter in eager.parameters():  # Module.to takes one memory format, and a video network needs both
        parameter.data = in_float16(parameter.data)
    peers: dict[str, Any] = {
        "eager": eager,
        "torch.compile": torch.compile(eager, dynamic=False, options={"freezing": True}),
    }
    flags = torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False)
    with torch.no_grad(), flags, warnings.catch_warnings(action="ignore"):
        wanted = model(inputs[0].float())
        allowed = _ERROR_OVER_PYTORCHS * relative_error(eager(inputs[0]), wanted)
        for label, engine in engines.items():
            if not (error := relative_error(engine(inputs[0]), wanted)) <= allowed:
                raise DeviceError(f"{label} is wrong on {network.name}: its error is {error:.2g}, above {allowed:.2g}")
        times = race({label: [partial(run, each) for each in inputs] for label, run in (peers | engines).items()})
    own_us, batch = (times.pop("convsmith"), times.pop("untuned")), network.shape[0]
    best_us = best_peer_us(network.name, batch, times)
    return NetworkResult(network.name, batch, *own_us, times, seconds["untuned"], seconds["convsmith"], best_us)
