"""One layer against cuDNN, through PyTorch, in the same type, layout and accumulator type.

PyTorch has no 8-bit convolution and no tf32x3: those meet its float16 and its float32.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from convsmith.bench.layers import ConvLayer, keywords
from convsmith.bench.records import LAYERS, guarded_us, recorded_us
from convsmith.bench.stopwatch import Calls, race, race_apart
from convsmith.errors import DeviceError
from convsmith.ops.reports import explain
from convsmith.runtime.gpu import current_ordinal, gpu_at
from convsmith.settings import options
from convsmith.spec.dtype import EIGHT_BIT, DType
from convsmith.spec.target import Target
from convsmith.spec.tensor import channels_last, dense_strides
from convsmith.tuning.measure import operand_sets

_EMPTY_KERNEL_US = 1.2
# Of the peak at the boost clock: an H100 sustains 776 TFLOP/s in a float16 matrix product, and 51 in float32.
_SUSTAINED_TENSOR, _SUSTAINED_FMA = 0.725, 0.76


@dataclass(frozen=True)
class Mode:
    dtype: DType
    layout: str  # in memory
    tune: str
    variants: bool = False  # also time bfloat16, and bias + ReLU
    direction: str = "fprop"
    precision: str = "full"

    @property
    def peer(self) -> "Mode":
        dtype = DType.float16 if self.dtype in EIGHT_BIT else self.dtype
        return replace(self, dtype=dtype, precision=self.precision if self.precision == "tf32" else "full")


@dataclass(frozen=True)
class Result:
    """The times are of calls back to back. `apart` has the first three again, for calls that do not overlap."""

    layer: str
    cudnn_us: float
    convsmith_us: float
    untuned_us: float
    floor_us: float
    kernel: str
    config: dict[str, Any]
    cudnn_measured_us: float
    variants_us: dict[str, float] = field(default_factory=dict)
    apart: dict[str, float] = field(default_factory=dict)


def compare(suite: str, layer: ConvLayer, mode: Mode) -> Result:
    target, peer = gpu_at(current_ordinal()).target, mode.peer
    column = f"{'tf32' if peer.precision == 'tf32' else peer.dtype}_{mode.layout}_{mode.direction}"
    mode, peer = (replace(each, direction=layer.direction_of(mode.direction)) for each in (mode, peer))
    size_bytes = layer.elements(mode.direction) * mode.dtype.size_bytes
    sets = _operand_sets(layer, mode, target)
    scale = _scale(layer, mode, sets[0]) if mode.dtype in EIGHT_BIT else None
    contenders = {
        "convsmith": _our_calls(layer, mode, sets, scale=scale),
        "untuned": _our_calls(layer, replace(mode, tune="estimate"), sets, scale=scale),
    }
    if mode.variants:
        bias = torch.randn(layer.k, device="cuda", dtype=sets[0][0].dtype)
        contenders["bias_relu"] = _our_calls(layer, mode, sets, bias)
        contenders["bfloat16"] = _our_calls(layer, mode, [(a.bfloat16(), b.bfloat16()) for a, b in sets])
    peer_sets = sets if peer.dtype is mode.dtype else _operand_sets(layer, peer, target)
    contenders = {"cudnn": [_peer(layer, mode, *operands) for operands in peer_sets], **contenders}
    with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=peer.precision == "tf32"):
        times = race(contenders)
        apart = race_apart({name: contenders[name] for name in ("cudnn", "convsmith", "untuned")})
    with options(tune=mode.tune):
        launches = explain(
            *layer.call(mode.direction, *sets[0]), **keywords(mode.precision, scale, mode.dtype)
        ).launches

    measured, record = times.pop("cudnn"), recorded_us(LAYERS, suite, layer.name, column.removesuffix("_fprop"))
    fair, apart["cudnn"] = guarded_us(measured, record), guarded_us(apart["cudnn"], record)
    apart = {f"{name}_us": time for name, time in apart.items()}
    own_us = (times.pop("convsmith"), times.pop("untuned"))
    floor = floor_us(layer.flops, size_bytes, mode.dtype, target, mode.precision)
    kernels = " + ".join(launch.name for launch in launches)
    return Result(layer.name, fair, *own_us, floor, kernels, dict(launches[0].config), measured, times, apart)


def _operand_sets(layer: ConvLayer, mode: Mode, target: Target) -> list[tuple[torch.Tensor, ...]]:
    count = operand_sets(target.l2_bytes, layer.elements(mode.direction) * mode.dtype.size_bytes)
    return [random_operands(layer, getattr(torch, mode.dtype.name), mode.layout, mode.direction) for _ in range(count)]


def _scale(layer: ConvLayer, mode: Mode, operands: Sequence[torch.Tensor]) -> Any:
    """A scale for each filter, which brings its accumulators to about 30."""
    typical = math.prod(float(each.float().square().mean().sqrt()) for each in operands)
    outputs = layer.n * layer.k * math.prod(layer.outputs if mode.direction == "fprop" else layer.shapes[0][2:])
    spread = 25 + 10 * torch.rand(_by_filter(layer), device="cuda")
    return spread / (typical * (layer.flops / 2 / outputs) ** 0.5)


def _by_filter(layer: ConvLayer) -> tuple[int, ...]:
    return layer.k, *[1] * len(layer.axes)


def _in_layout(tensor: torch.Tensor, layout: str) -> torch.Tensor:
    """Of a contiguous tensor. PyTorch has no memory format for channels-last in one dimension."""
    if layout != "NHWC":
        return tensor
    strides = dense_strides(tensor.shape, channels_last(tensor.ndim))
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def random_operands(
    layer: ConvLayer, dtype: torch.dtype, layout: str, direction: str = "fprop"
) -> tuple[torch.Tensor, ...]:
    def draw(shape: tuple[int, ...]) -> torch.Tensor:
        if not dtype.is_floating_point:
            return torch.randint(256, shape, device="cuda", dtype=torch.uint8).view(dtype)
        return torch.randn(shape, device="cuda", dtype=torch.float16 if dtype.itemsize == 1 else dtype).to(dtype)

    return tuple(_in_layout(draw(shape), layout) for shape in layer.operand_shapes(direction))


def _peer(layer: ConvLayer, mode: Mode, first: torch.Tensor, second: torch.Tensor) -> Callable[[], Any]:
    if mode.direction == "fprop":
        return partial(getattr(torch, f"conv{len(layer.axes)}d"), first, second, None, *layer.arguments)
    is_wgrad, (*steps, groups) = mode.direction == "wgrad", layer.arguments
    # PyTorch takes the layout from the array whose gradient it computes, and reads nothing else of it.
    unknown = 1 if is_wgrad else 0  # of the input and the weight
    unread = _in_layout(first.new_empty(layer.shapes[unknown]), mode.layout)
    arrays, wanted = (second, first, unread) if is_wgrad else (first, unread, second), [not is_wgrad, is_wgrad, False]
    rest = (None, *steps, False, [0] * len(layer.axes), groups, wanted)
    return lambda: torch.ops.aten.convolution_backward(*arrays, *rest)[unknown]


def floor_us(flops: int, size_bytes: int, dtype: DType, target: Target, precision: str = "full") -> float:
    rates = target.rates
    macs = _SUSTAINED_TENSOR * rates.tensor_macs * 2 / dtype.size_bytes / (3 if precision == "tf32x3" else 1)
    if dtype.size_bytes > 2 and precision == "full":
        macs = _SUSTAINED_FMA * rates.macs_in(dtype)
    arithmetic_us = flops / (2 * macs * target.sm_count * rates.clock_ghz * 1e3)
    return max(arithmetic_us, size_bytes / (rates.memory_gb_per_s * 1e3), _EMPTY_KERNEL_US)


def _our_calls(layer: ConvLayer, mode: Mode, sets: list[Any], bias: Any = None, scale: Any = None) -> Calls:
    """The public call, checked element by element before it is timed. A bias comes with a ReLU."""
    named = keywords(mode.precision, scale, mode.dtype)

    def call(first: torch.Tensor, second: torch.Tensor) -> Any:
        operator, *arguments = layer.call(mode.direction, first, second)
        with options(tune=mode.tune):
            if bias is None:
                return operator(*arguments, **named)
            return operator(first, second, bias, *layer.arguments, epilogue="relu", **named)

    first, second = sets[0]
    wide = torch.float32 if first.dtype.itemsize <= 2 else torch.float64
    with torch.backends.cudnn.flags(enabled=True, benchmark=False, allow_tf32=False):
        truth = _peer(layer, mode, first.to(wide), second.to(wide))()
    truth = truth if bias is None else truth + bias.to(wide).view(_by_filter(layer))
    truth = truth if scale is None else (truth * scale).clip(*mode.dtype.limits)
    of_sums = {"tf32": 4e-3, "half": 5e-2}.get(mode.precision, 1e-3 if wide is torch.float32 else 1e-4)
    allowed = truth.abs().mean() * (4e-3 if mode.dtype is DType.float8_e4m3fn else of_sums)
    allowed = allowed + (0.5 if mode.dtype.is_integer else truth.abs() * torch.finfo(first.dtype).eps)
    errors = call(first, second).to(wide) - (truth if bias is None else truth.relu())
    if wrong := int((~(errors.abs() <= allowed)).sum()):
        raise DeviceError(f"{wrong} outputs of {layer.name} differ from PyTorch's; this is a bug, please report it")
    return [partial(call, *operands) for operands in sets]
