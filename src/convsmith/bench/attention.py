"""Attention against the fastest of PyTorch's kernels, on operands that lie as a projection leaves them."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from convsmith.bench.compare import floor_us
from convsmith.bench.layers import AttentionLayer
from convsmith.bench.records import ATTENTION, guarded_us, recorded_us
from convsmith.bench.stopwatch import race, race_apart
from convsmith.errors import DeviceError
from convsmith.ops.attention import scaled_dot_product_attention
from convsmith.ops.reports import explain
from convsmith.runtime.gpu import current_ordinal, gpu_at
from convsmith.settings import options
from convsmith.spec.dtype import DType
from convsmith.tuning.measure import operand_sets

_BACKENDS = (SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION)


@dataclass(frozen=True)
class AttentionResult:
    """The times are of calls back to back. `apart` has the first three again, for calls that do not overlap."""

    layer: str
    pytorch_us: float
    convsmith_us: float
    untuned_us: float
    floor_us: float
    kernel: str
    config: dict[str, Any]
    backends_us: dict[str, float]
    apart: dict[str, float]


def _operands(layer: AttentionLayer, dtype: torch.dtype) -> list[torch.Tensor]:
    shapes = ((layer.batch, tokens, layer.heads, layer.width) for tokens in (layer.queries, layer.keys, layer.keys))
    return [torch.randn(shape, device="cuda", dtype=dtype).transpose(1, 2) for shape in shapes]


def _ours(tune: str, *operands: Any) -> Any:
    with options(tune=tune):
        return scaled_dot_product_attention(*operands)


def _theirs(backend: SDPBackend, *operands: Any) -> Any:
    with sdpa_kernel(backend):
        return functional.scaled_dot_product_attention(*operands)


def _takes(peer: Callable[..., Any], operands: list[torch.Tensor]) -> bool:
    try:
        with warnings.catch_warnings(action="ignore"):
            peer(*operands)
    except RuntimeError:
        return False
    return True


def _check(layer: AttentionLayer, got: torch.Tensor, operands: list[torch.Tensor]) -> None:
    query, key, value = (each.float() if each.dtype.itemsize == 2 else each.double() for each in operands)
    truth, magnitudes = (_theirs(SDPBackend.MATH, query, key, each) for each in (value, value.abs()))
    allowed = (torch.finfo(got.dtype).eps + 2e-5) * magnitudes
    if wrong := int((~((got - truth).abs() <= allowed)).sum()):
        raise DeviceError(f"{wrong} outputs of {layer.name} differ from PyTorch's; this is a bug, please report it")


def compare_attention(layer: AttentionLayer, dtype: DType, tune: str) -> AttentionResult:
    target, size_bytes = gpu_at(current_ordinal()).target, layer.elements * dtype.size_bytes
    sets = [_operands(layer, getattr(torch, dtype.name)) for _ in range(operand_sets(target.l2_bytes, size_bytes))]
    ours = {"convsmith": partial(_ours, tune), "untuned": partial(_ours, "estimate")}
    for call in ours.values():
        _check(layer, call(*sets[0]), sets[0])
    peers = {backend.name.lower(): partial(_theirs, backend) for backend in _BACKENDS}
    peers = {name: peer for name, peer in peers.items() if _takes(peer, sets[0])} or {
        "math": partial(_theirs, SDPBackend.MATH)
    }
    contenders = {name: [partial(call, *each) for each in sets] for name, call in (peers | ours).items()}
    times, apart = race(contenders), race_apart(contenders)

    record_us = recorded_us(ATTENTION, layer.name, dtype.name, "best")
    best_us, best_apart_us = (guarded_us(min(each[name] for name in peers), record_us) for each in (times, apart))
    with options(tune=tune):
        (launch,) = explain(scaled_dot_product_attention, *sets[0]).launches
    return AttentionResult(
        layer.name,
        best_us,
        times["convsmith"],
        times["untuned"],
        floor_us(layer.flops, size_bytes, dtype, target),
        launch.name,
        dict(launch.config),
        {name: times[name] for name in peers},
        {"pytorch_us": best_apart_us, **{f"{name}_us": apart[name] for name in ours}},
    )
