"""Runs GPU launches on arrays in host memory."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convsmith.program.program import Launcher
from convsmith.runtime.gpu import Gpu
from convsmith.runtime.memory import Scratch, host_empty, view_at
from convsmith.spec.tensor import TensorSpec, dense_like


def run_through_copies(
    gpu: Gpu,
    on_host: Sequence[TensorSpec],
    on_gpu: Sequence[TensorSpec],
    written: Collection[int],
    workspace_bytes: int,
    launch: Launcher,
    addresses: Sequence[int],
    scalars: Sequence[float],
    stream: int,
) -> None:
    views = [view_at(*each) for each in zip(addresses, on_host, strict=True)]
    # A view with gaps goes through a dense copy on the host.
    twins = [
        view if host.strides == compact.strides else host_empty(compact)
        for view, host, compact in zip(views, on_host, on_gpu, strict=True)
    ]
    with Scratch(gpu, stream) as scratch:
        buffers = [scratch.allocate(tensor.span_bytes) for tensor in on_gpu]
        for index, (view, twin) in enumerate(zip(views, twins, strict=True)):
            if index not in written:
                if twin is not view:
                    np.copyto(twin, view)
                scratch.upload(buffers[index], twin.ctypes.data, on_gpu[index].span_bytes)
        launch([*buffers, scratch.allocate(workspace_bytes)], scalars, stream)
        for index in written:
            scratch.download(twins[index].ctypes.data, buffers[index], on_gpu[index].span_bytes)
    for index in written:
        if twins[index] is not views[index]:
            np.copyto(views[index], twins[index])


def fetched(address: int, spec: TensorSpec, gpu: Gpu | None, stream: int | None) -> NDArray[Any]:
    """A copy of the array in host memory, once the stream, if one is given, has got this far."""
    if gpu is None or not spec.size:
        return np.array(view_at(address, spec)) if spec.size else host_empty(TensorSpec.dense(spec.shape, spec.dtype))
    size = spec.dtype.size_bytes
    below, span = -spec.reach[0] * size, np.empty(spec.span_bytes, np.uint8)
    with Scratch(gpu, stream) as scratch:
        scratch.download(span.ctypes.data, address - below, spec.span_bytes)
    view: NDArray[Any] = np.ndarray(spec.shape, spec.dtype.numpy, span, below, [size * each for each in spec.strides])
    return view if spec.strides == dense_like(spec.shape, spec.strides) else np.array(view)
