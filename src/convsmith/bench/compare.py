"""One layer against cuDNN, through PyTorch, in the same type, layout and precision of sums."""

import csv
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from convsmith.bench.layers import Layer
from convsmith.bench.stopwatch import Calls, race
from convsmith.errors import DeviceError
from convsmith.ops.conv import conv2d
from convsmith.ops.reports import explain
from convsmith.runtime.gpu import current_ordinal, gpu_at
from convsmith.settings import options
from convsmith.spec.dtype import DType
from convsmith.spec.target import Target
from convsmith.tuning.measure import operand_sets

_EMPTY_KERNEL_US = 1.2
# Of the peak at the boost clock: an H100 sustains 776 TFLOP/s in a float16 matrix product, and 51 in float32.
_SUSTAINED_TENSOR, _SUSTAINED_FMA = 0.725, 0.76
_RECORDED_MODEL, _BAD_PICK = "NVIDIA H100 80GB HBM3", 1.15


@dataclass(frozen=True)
class Mode:
    dtype: DType
    layout: str  # in memory
    tune: str
    variants: bool = False  # also time bfloat16, and bias + ReLU


@dataclass(frozen=True)
class Result:
    layer: str
    cudnn_us: float
    convsmith_us: float
    untuned_us: float
    floor_us: float
    kernel: str
    config: dict[str, Any]
    cudnn_measured_us: float
    variants_us: dict[str, float] = field(default_factory=dict)


def compare(suite: str, layer: Layer, mode: Mode) -> Result:
    target = gpu_at(current_ordinal()).target
    dtype = getattr(torch, mode.dtype.name)
    size_bytes = layer.elements * mode.dtype.size_bytes
    count = operand_sets(target.l2_bytes, size_bytes)
    sets = [random_operands(layer, dtype, mode.layout) for _ in range(count)]
    contenders = {
        "convsmith": _our_calls(layer, sets, mode.tune),
        "untuned": _our_calls(layer, sets, "estimate"),
    }
    if mode.variants:
        bias = torch.randn(layer.k, device="cuda", dtype=dtype)
        contenders["bias_relu"] = _our_calls(layer, sets, mode.tune, bias, "relu")
        contenders["bfloat16"] = _our_calls(layer, [(x.bfloat16(), w.bfloat16()) for x, w in sets], mode.tune)
    with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False):
        times = race({"cudnn": [partial(torch.conv2d, x, w, None, *layer.arguments) for x, w in sets], **contenders})
    with options(tune=mode.tune):
        launches = explain(conv2d, *sets[0], None, *layer.arguments).launches

    # cuDNN's autotuner sometimes picks badly, which must not count in our favour.
    measured = times.pop("cudnn")
    recorded = _recorded_us().get((suite, layer.name, f"{mode.dtype}_{mode.layout}"), measured)
    fair = recorded if target.model == _RECORDED_MODEL and measured > _BAD_PICK * recorded else measured
    ours, floor = (times.pop("convsmith"), times.pop("untuned")), floor_us(layer.flops, size_bytes, mode.dtype, target)
    kernels = " + ".join(launch.name for launch in launches)
    return Result(layer.name, fair, *ours, floor, kernels, dict(launches[0].config), measured, times)


def random_operands(layer: Layer, dtype: torch.dtype, layout: str) -> tuple[torch.Tensor, ...]:
    order = torch.channels_last if layout == "NHWC" else torch.contiguous_format
    return tuple(torch.randn(shape, device="cuda", dtype=dtype).to(memory_format=order) for shape in layer.shapes)


def floor_us(flops: int, size_bytes: int, dtype: DType, target: Target) -> float:
    rates = target.rates
    fma_macs = rates.float64_macs if dtype is DType.float64 else rates.float32_macs
    macs = _SUSTAINED_TENSOR * rates.tensor_macs if dtype.size_bytes == 2 else _SUSTAINED_FMA * fma_macs
    arithmetic_us = flops / (2 * macs * target.sm_count * rates.clock_ghz * 1e3)
    return max(arithmetic_us, size_bytes / (rates.memory_gb_per_s * 1e3), _EMPTY_KERNEL_US)


def _our_calls(layer: Layer, sets: list[Any], tune: str, bias: Any = None, epilogue: str | None = None) -> Calls:
    """The public call, checked element by element before it is timed."""

    def call(x: torch.Tensor, w: torch.Tensor) -> Any:
        with options(tune=tune):
            return conv2d(x, w, bias, *layer.arguments, epilogue=epilogue)

    x, w = sets[0]
    wide = torch.float32 if x.dtype.itemsize == 2 else torch.float64
    with torch.backends.cudnn.flags(enabled=True, benchmark=False, allow_tf32=False):
        truth = torch.conv2d(x.to(wide), w.to(wide), None if bias is None else bias.to(wide), *layer.arguments)
    allowed = truth.abs() * torch.finfo(x.dtype).eps + truth.abs().mean() * (1e-3 if wide is torch.float32 else 1e-4)
    activation: Callable[[Any], Any] = getattr(torch, epilogue) if epilogue else torch.clone
    if wrong := int((~((call(x, w) - activation(truth)).abs() <= allowed)).sum()):
        raise DeviceError(f"{wrong} outputs of {layer.name} differ from PyTorch's; this is a bug, please report it")
    return [partial(call, *operands) for operands in sets]


@cache
def _recorded_us() -> dict[tuple[str, str, str], float]:
    """cuDNN 9.19 on that model, by this method; the better of two runs."""
    with Path(__file__).with_name("cudnn-h100.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    return {(row["suite"], row["name"], mode): float(row[mode]) for row in rows for mode in list(row)[2:]}
