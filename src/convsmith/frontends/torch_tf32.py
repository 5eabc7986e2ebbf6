"""PyTorch rounds float32 convolutions to TF32 unasked, and convsmith does not. Its users are told once."""

import warnings
from functools import cache
from typing import Any

import torch


def rounds_to_tf32(tensor: Any) -> bool:
    if not tensor.is_cuda or tensor.dtype != torch.float32:
        return False
    return cudnn_may_use_tf32() and torch.cuda.get_device_capability(tensor.device) >= (8, 0)


def cudnn_may_use_tf32() -> bool:
    """PyTorch 2.9 gave each operator its own setting. Reading the old flag raises once those differ."""
    cudnn: Any = torch.backends.cudnn
    return bool(cudnn.conv.fp32_precision == "tf32" if hasattr(cudnn, "conv") else cudnn.allow_tf32)


@cache
def warn_of_tf32(advice: str) -> None:
    warnings.warn(
        "PyTorch rounds float32 convolutions to TF32 on this GPU, and convsmith computes them in full, which may be "
        f"slower. {advice}",
        stacklevel=3,
    )
