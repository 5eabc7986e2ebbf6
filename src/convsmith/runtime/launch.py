"""Binds a KernelSpec to a loaded function. A warm launch only patches its parameter block."""

import ctypes
import struct
import threading
from collections.abc import Sequence
from typing import Any

from convsmith.kernels.parameters import MAP_ALIGNMENT_BYTES, MAP_BYTES
from convsmith.kernels.plan import KernelSpec
from convsmith.kernels.tensor_map import TensorMap
from convsmith.runtime import driver
from convsmith.runtime.device import Launcher
from convsmith.runtime.driver import call

# Drivers up to CUDA 13.1 set a descriptor bit that is unsafe for small tensors; CUTLASS clears it likewise.
_LAST_FAULTY_DRIVER, _SMALL_TENSOR_BYTES, _FAULTY_BIT = 13010, 128 * 1024, 1 << 21
_PROBE_BITS = 0x5555_5555_5550  # flips some of an address, and leaves it aligned


def _encode(recipe: TensorMap, address: int) -> Any:
    cu = driver.api()
    element = "TFLOAT32" if recipe.rounds_to_tf32 else f"UINT{8 * recipe.element_bytes}"
    data_type = getattr(cu.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{element}")
    tensor = (data_type, 4, address, [*map(cu.cuuint64_t, recipe.sizes)], [*map(cu.cuuint64_t, recipe.strides_bytes)])
    walk = recipe.im2col
    manner = (
        [*map(cu.cuuint32_t, (1, *(walk.steps if walk else (1, 1)), 1))],
        cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(cu.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{recipe.row_bytes}B"),
        cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    if walk:
        return call("cuTensorMapEncodeIm2col", *tensor, list(walk.lower), list(walk.upper), *recipe.box, *manner)
    return call("cuTensorMapEncodeTiled", *tensor, [*map(cu.cuuint32_t, recipe.box)], *manner)


def _is_plain(tensor_map: Any, address: int) -> bool:
    """Whether the driver moves this map to another address by writing its first word, and nothing else.

    A map is opaque, so this asks the driver. Doing that write ourselves saves a microsecond for each map and launch.
    """
    before = ctypes.string_at(tensor_map.getPtr(), MAP_BYTES)
    refused = driver.api().cuTensorMapReplaceAddress(tensor_map, address ^ _PROBE_BITS)[0]
    after = ctypes.string_at(tensor_map.getPtr(), MAP_BYTES)
    ctypes.memmove(tensor_map.getPtr(), before, MAP_BYTES)
    return not refused and [before, after] == [
        struct.pack("Q", a) + before[8:] for a in (address, address ^ _PROBE_BITS)
    ]


def _launch_config(spec: KernelSpec) -> Any:
    cu = driver.api()
    config, attributes = cu.CUlaunchConfig(), []
    config.gridDimX, config.gridDimY, config.gridDimZ = spec.grid
    config.blockDimX, config.blockDimY, config.blockDimZ = spec.threads, 1, 1
    config.sharedMemBytes = spec.shared_bytes
    if spec.dependent:
        attributes.append(early := cu.CUlaunchAttribute())
        early.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early.value.programmaticStreamSerializationAllowed = 1
    if spec.cluster != (1, 1, 1):
        attributes.append(cluster := cu.CUlaunchAttribute())
        cluster.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        cluster.value.clusterDim.x, cluster.value.clusterDim.y, cluster.value.clusterDim.z = spec.cluster
    if attributes:
        config.attrs, config.numAttrs = attributes, len(attributes)
    return config


class BoundKernel:
    """Owns one parameter block, which the driver copies at each launch. Not for two threads at once."""

    def __init__(self, spec: KernelSpec, function: Any) -> None:
        block = spec.parameters
        self.name, self._function, self._config, self._stream = spec.name, function, _launch_config(spec), 0
        self._storage = ctypes.create_string_buffer(len(block.image) + MAP_ALIGNMENT_BYTES)
        start = -ctypes.addressof(self._storage) % MAP_ALIGNMENT_BYTES
        self._location = ctypes.addressof(self._storage) + start
        self._bytes = memoryview(self._storage).cast("B")[start : start + len(block.image)]
        self._bytes[:] = block.image
        self._words = self._bytes.cast("Q")
        # Each entry has a place in the block, one of the plan's buffers, and how far past its address to point.
        self._pointers = [(offset // 8, *spec.place_of(buffer, past)) for offset, buffer, past in block.pointers]
        self._new_maps = [((offset, recipe), *spec.place_of(recipe.buffer)) for offset, recipe in block.tensor_maps]
        self._opaque_maps: list[tuple[Any, int, int]] = []
        self._numbers = block.numbers
        self._arguments = ctypes.c_void_p(self._location)
        self._arguments_address = ctypes.addressof(self._arguments)

    def _encode_maps(self, addresses: Sequence[int]) -> None:
        """Encoding is slow, so later launches only replace the address."""
        while self._new_maps:
            (offset, recipe), buffer, past = self._new_maps[-1]
            location, address = self._location + offset, addresses[buffer] + past
            encoded = _encode(recipe, address)
            ctypes.memmove(location, encoded.getPtr(), MAP_BYTES)
            if driver.version() <= _LAST_FAULTY_DRIVER and recipe.span_bytes < _SMALL_TENSOR_BYTES:
                self._words[offset // 8 + 1] &= ~_FAULTY_BIT
            if _is_plain(tensor_map := driver.api().CUtensorMap(_ptr=location), address):
                self._pointers.append((offset // 8, buffer, past))
            else:
                self._opaque_maps.append((tensor_map, buffer, past))
            self._new_maps.pop()

    def aimed(self, addresses: Sequence[int], numbers: Sequence[float], stream: int) -> tuple[Any, ...]:
        """Fills the block, and returns the arguments of cuLaunchKernelEx."""
        if self._new_maps:
            self._encode_maps(addresses)
        words = self._words
        for word, buffer, past in self._pointers:
            words[word] = addresses[buffer] + past
        for tensor_map, buffer, past in self._opaque_maps:
            call("cuTensorMapReplaceAddress", tensor_map, addresses[buffer] + past)
        if self._numbers:
            offset, layout, which = self._numbers
            struct.pack_into(layout, self._bytes, offset, *numbers[which])
        if stream != self._stream:
            self._config.hStream, self._stream = driver.api().CUstream(stream), stream
        return self._config, self._function, self._arguments_address, 0

    def redirect(self, replay: Any, node: Any, addresses: Sequence[int], numbers: Sequence[float]) -> None:
        """Give this kernel's node of a graph other arguments, for the launches from now on."""
        self.aimed(addresses, numbers, self._stream)
        parameters = driver.api().CUDA_KERNEL_NODE_PARAMS()
        for name in ("gridDimX", "gridDimY", "gridDimZ", "blockDimX", "blockDimY", "blockDimZ", "sharedMemBytes"):
            setattr(parameters, name, getattr(self._config, name))
        parameters.func, parameters.kernelParams = self._function, self._arguments_address
        call("cuGraphExecKernelNodeSetParams", replay, node, parameters)

    def launch(self, addresses: Sequence[int], numbers: Sequence[float], stream: int) -> None:
        if status := driver.api().cuLaunchKernelEx(*self.aimed(addresses, numbers, stream))[0]:
            raise driver.failure(status, f"the launch of {self.name}")


def launcher(context: Any, kernels: Sequence[BoundKernel]) -> Launcher:
    """Launches the kernels in order, from any thread, whichever context is current there."""
    lock, get_context, context_handle = threading.Lock(), driver.api().cuCtxGetCurrent, int(context)
    launch_kernel = driver.api().cuLaunchKernelEx

    def launch(addresses: Sequence[int], numbers: Sequence[float], stream: int) -> None:
        status, current = get_context()
        if status:
            raise driver.failure(status, "cuCtxGetCurrent")
        if elsewhere := int(current) != context_handle:
            call("cuCtxPushCurrent", context)
        try:
            with lock:
                for kernel in kernels:
                    if status := launch_kernel(*kernel.aimed(addresses, numbers, stream))[0]:
                        raise driver.failure(status, f"the launch of {kernel.name}")
        finally:
            if elsewhere:
                call("cuCtxPopCurrent")

    return launch
