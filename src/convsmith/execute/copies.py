"""Runs GPU launches on arrays in host memory."""

from collections.abc import Sequence

import numpy as np

from convsmith.runtime.device import Launcher
from convsmith.runtime.gpu import Gpu
from convsmith.runtime.memory import Scratch, host_empty, view_at
from convsmith.spec.tensor import TensorSpec


def run_through_copies(
    gpu: Gpu,
    on_host: Sequence[TensorSpec],
    on_gpu: Sequence[TensorSpec],
    written: int,
    workspace_bytes: int,
    launch: Launcher,
    addresses: Sequence[int],
    numbers: Sequence[float],
    stream: int,
) -> None:
    views = [view_at(*each) for each in zip(addresses, on_host, strict=True)]
    # A view with gaps goes through a gapless twin on the host.
    twins = [
        view if host.strides == compact.strides else host_empty(compact)
        for view, host, compact in zip(views, on_host, on_gpu, strict=True)
    ]
    with gpu.current(), Scratch(stream) as scratch:
        buffers = [scratch.allocate(tensor.span_bytes) for tensor in on_gpu]
        for index, (view, twin) in enumerate(zip(views, twins, strict=True)):
            if index != written:
                if twin is not view:
                    np.copyto(twin, view)
                scratch.upload(buffers[index], twin.ctypes.data, on_gpu[index].span_bytes)
        launch([*buffers, scratch.allocate(workspace_bytes)], numbers, stream)
        scratch.download(twins[written].ctypes.data, buffers[written], on_gpu[written].span_bytes)
    if twins[written] is not views[written]:
        np.copyto(views[written], twins[written])
