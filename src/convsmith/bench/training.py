"""Times a training step: a converted model against the original, and our backend against `torch.compile`'s own."""

import copy
import time
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from convsmith.bench.modern_networks import MODERN_NETWORKS
from convsmith.bench.networks import SIDE, made
from convsmith.bench.stopwatch import captured, race_wall
from convsmith.errors import DeviceError
from convsmith.frontends.torch_backend import backend
from convsmith.frontends.torch_layers import convert

Step = Callable[[], Any]
_CHECKED_STEPS = 3


@dataclass(frozen=True)
class Result:
    network: str
    what: str
    pytorch_us: float
    convsmith_us: float
    pytorch_peak_bytes: int | None = None
    convsmith_peak_bytes: int | None = None
    first_step_s: float | None = None  # ours, with whatever the cache holds


def compare_training(name: str, batch: int) -> list[Result]:
    """Channels-last, under autocast to float16, with SGD and momentum; cuDNN picks its kernels by timing them."""
    original: Any = made(name).train()
    original.to(memory_format=torch.channels_last)
    models = {"pytorch": original, "convsmith": copy.deepcopy(original)}
    x = torch.randn(batch, 3, 224, 224, device="cuda").to(memory_format=torch.channels_last)
    labels, image = torch.randint(1000, (batch,), device="cuda"), x[:1].half()
    with warnings.catch_warnings(action="ignore"):  # of TF32, which autocast does not use
        convert(models["convsmith"])

    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        halves = {side: copy.deepcopy(model).half().eval() for side, model in models.items()}
        steps = {side: _step(model, x, labels) for side, model in models.items()}
        _check(steps, name)
        with torch.inference_mode():
            inference = race_wall({side: partial(model, image) for side, model in halves.items()})
        eager = race_wall(steps)
        replayed = race_wall({side: captured(step).replay for side, step in steps.items()})
    rows = {
        f"training at batch {batch}, in a CUDA graph": replayed,
        f"training at batch {batch}, eagerly": eager,
        "inference at batch 1, eagerly": inference,
    }
    return [Result(name, what, times["pytorch"], times["convsmith"]) for what, times in rows.items()]


def compare_compiled(name: str, batch: int) -> list[Result]:
    """Channels-last, under autocast to bfloat16. In the CUDA graph, a step is the two passes and the loss."""
    original, x = _with_an_input(name, batch)
    with torch.no_grad():
        shape = original.eval()(x[:1]).shape
    labels = torch.randint(shape[1], (batch, *shape[2:]), device="cuda")
    torch.compiler.reset()
    models: dict[str, Any] = {
        "pytorch": torch.compile(original.train(), dynamic=False),
        "convsmith": torch.compile(copy.deepcopy(original), backend=backend, dynamic=False),
    }
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        passes = {side: _step(model, x, labels, torch.bfloat16, updates=False) for side, model in models.items()}
        started = time.perf_counter()
        passes["convsmith"]().item()
        first_step_s = time.perf_counter() - started
        steps = {side: _step(model, x, labels, torch.bfloat16) for side, model in models.items()}
        _check(steps, name)
        uncaptured, replays, peaks = race_wall(steps), {}, []
        for side, step in passes.items():  # in a capture, our arenas too come from PyTorch's allocator
            models[side].zero_grad()
            torch.cuda.reset_peak_memory_stats()
            before, replays[side] = torch.cuda.memory_allocated(), captured(step).replay
            peaks.append(torch.cuda.max_memory_allocated() - before)
        replayed = race_wall(replays)
    what, (theirs, ours) = f"torch.compile at batch {batch}", peaks
    return [
        Result(
            name, f"{what}, in a CUDA graph", replayed["pytorch"], replayed["convsmith"], theirs, ours, first_step_s
        ),
        Result(name, f"{what}, with SGD and no graph", uncaptured["pytorch"], uncaptured["convsmith"]),
    ]


def _with_an_input(name: str, batch: int) -> tuple[Any, torch.Tensor]:
    volume = next((each for each in MODERN_NETWORKS if each.name == name and len(each.shape) == 5), None)
    model: Any = volume.module() if volume else made(name)
    x = torch.randn(batch, *(volume.shape[1:] if volume else (3, SIDE, SIDE)), device="cuda")
    layout = torch.channels_last_3d if volume else torch.channels_last
    return model.to("cuda", memory_format=layout), x.contiguous(memory_format=layout)


def _step(
    model: nn.Module, x: torch.Tensor, labels: torch.Tensor, dtype: torch.dtype = torch.float16, updates: bool = True
) -> Step:
    optimiser = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)

    def step() -> torch.Tensor:
        optimiser.zero_grad()
        with torch.autocast(x.device.type, dtype):
            loss = nn.functional.cross_entropy(model(x), labels)
        loss.backward()
        if updates:
            optimiser.step()
        return loss.detach()

    return step


def _check(steps: Mapping[str, Step], name: str) -> None:
    """The losses must stay together over a few steps, with the same dropout."""
    losses = []
    for step in steps.values():
        torch.manual_seed(0)
        losses.append(torch.stack([step() for _ in range(_CHECKED_STEPS)]))
    if not torch.allclose(losses[0], losses[1], rtol=0.02):
        theirs, ours = (each.tolist() for each in losses)
        raise DeviceError(f"our {name} has losses {ours}, and PyTorch {theirs}; this is a bug, please report it")
