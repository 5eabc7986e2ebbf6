"""NPP's one-channel float32 filters with a replicated border, on PyTorch tensors."""

import ctypes
from functools import cache
from typing import Any

import torch

from convsmith.errors import DeviceError

_REPLICATE = 2


class _Pair(ctypes.Structure):
    _fields_ = (("x", ctypes.c_int), ("y", ctypes.c_int))


class _StreamContext(ctypes.Structure):
    _fields_ = (
        ("stream", ctypes.c_void_p),
        *((name, ctypes.c_int) for name in ("device", "sm_count", "threads_per_sm", "threads_per_block")),
        ("shared_bytes_per_block", ctypes.c_size_t),
        *((name, ctypes.c_int) for name in ("major", "minor", "stream_flags", "reserved")),
    )


@cache
def library() -> Any:
    """From the CUDA toolkit or the nvidia-npp wheel; None if neither is installed."""
    from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

    try:
        return ctypes.CDLL(load_nvidia_dynamic_lib("nppif").abs_path)
    except DynamicLibNotFoundError:
        return None


def convolve(image: torch.Tensor, weights: torch.Tensor, out: torch.Tensor) -> None:
    """A single row or column of weights goes to the function that NPP has for it."""
    gpu, stream = torch.cuda.get_device_properties(image.device), torch.cuda.current_stream().cuda_stream
    limits = (gpu.multi_processor_count, gpu.max_threads_per_multi_processor, 1024, 48 << 10)
    context = _StreamContext(stream, image.get_device(), *limits, gpu.major, gpu.minor, 1)
    (rows, columns), size = weights.shape, _Pair(*image.shape[::-1])
    kind = "Row" if rows == 1 else "Column" if columns == 1 else ""
    window = (rows * columns, rows * columns // 2) if kind else (_Pair(columns, rows), _Pair(columns // 2, rows // 2))
    source, target = ((ctypes.c_void_p(each.data_ptr()), each.stride(0) * each.itemsize) for each in (image, out))
    function = getattr(library(), f"nppiFilter{kind}Border_32f_C1R_Ctx")
    arguments = (*source, size, _Pair(0, 0), *target, size, ctypes.c_void_p(weights.data_ptr()), *window)
    if status := function(*arguments, _REPLICATE, context):
        raise DeviceError(f"NPP's filter failed with status {status}")
