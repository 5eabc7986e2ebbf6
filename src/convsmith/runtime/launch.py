"""Binds a KernelSpec to a loaded function. A warm launch only patches its parameter block."""

import ctypes
import struct
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from convsmith.kernels.parameters import MAP_ALIGNMENT_BYTES, MAP_BYTES
from convsmith.kernels.plan import KernelSpec
from convsmith.kernels.tensor_map import TensorMap
from convsmith.runtime import driver
from convsmith.runtime.device import Launcher
from convsmith.runtime.driver import cu
from convsmith.runtime.driver_calls import Context, Function

# Drivers up to CUDA 13.1 set a descriptor bit that is unsafe for small tensors; CUTLASS clears it likewise.
_LAST_FAULTY_DRIVER, _SMALL_TENSOR_BYTES, _FAULTY_BIT = 13010, 128 * 1024, 1 << 21
# Graphs can hold a programmatic dependent launch (PDL) from CUDA 12.3 on, and any launch may be captured into one.
_FIRST_DRIVER_FOR_PDL = 12030


def _encode(recipe: TensorMap, address: int) -> Any:
    types, walk = driver.api(), recipe.im2col
    element = "TFLOAT32" if recipe.rounds_to_tf32 else f"UINT{8 * recipe.element_bytes}"
    data_type = getattr(types.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{element}")
    sizes, strides = ([*map(types.cuuint64_t, each)] for each in (recipe.sizes, recipe.strides_bytes))
    tensor = (data_type, 4, address, sizes, strides)
    manner = (
        [*map(types.cuuint32_t, (1, *(walk.steps if walk else (1, 1)), 1))],
        types.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(types.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{recipe.row_bytes}B"),
        types.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        types.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    if walk:
        channels, pixels = recipe.box
        return cu.cuTensorMapEncodeIm2col(*tensor, list(walk.lower), list(walk.upper), channels, pixels, *manner)
    return cu.cuTensorMapEncodeTiled(*tensor, [*map(types.cuuint32_t, recipe.box)], *manner)


def _shaped(config: Any, spec: KernelSpec) -> Any:
    """A launch configuration and a kernel node's parameters name these fields alike."""
    config.gridDimX, config.gridDimY, config.gridDimZ = spec.grid
    config.blockDimX, config.blockDimY, config.blockDimZ = spec.threads, 1, 1
    config.sharedMemBytes = spec.shared_bytes
    return config


def _launch_config(spec: KernelSpec, uses_pdl: bool) -> Any:
    types = driver.api()
    config, attributes = _shaped(types.CUlaunchConfig(), spec), []
    if uses_pdl:
        attributes.append(early := types.CUlaunchAttribute())
        early.id = types.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early.value.programmaticStreamSerializationAllowed = 1
    if spec.cluster != (1, 1, 1):
        attributes.append(cluster := types.CUlaunchAttribute())
        cluster.id = types.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        cluster.value.clusterDim.x, cluster.value.clusterDim.y, cluster.value.clusterDim.z = spec.cluster
    if attributes:
        config.attrs, config.numAttrs = attributes, len(attributes)
    return config


@dataclass(slots=True)
class _EncodedMap:
    """A tensor map in a parameter block. It is opaque, so only the driver may change its address."""

    handle: Any
    buffer: int
    past: int
    address: int


class BoundKernel:
    """Owns one parameter block, which the driver copies at each launch. Not for two threads at once."""

    def __init__(self, spec: KernelSpec, function: Function) -> None:
        block = spec.parameters
        self.name, self.cluster = spec.name, spec.cluster
        self.uses_pdl = spec.dependent and driver.version() >= _FIRST_DRIVER_FOR_PDL
        self._function, self._config, self._stream = function, _launch_config(spec, self.uses_pdl), 0
        self._storage = ctypes.create_string_buffer(len(block.image) + MAP_ALIGNMENT_BYTES)
        start = -ctypes.addressof(self._storage) % MAP_ALIGNMENT_BYTES
        self._location = ctypes.addressof(self._storage) + start
        self._bytes = memoryview(self._storage).cast("B")[start : start + len(block.image)]
        self._bytes[:] = block.image
        self._words = self._bytes.cast("Q")
        # Each entry has a place in the block, one of the plan's buffers, and how far past its address to point.
        self._pointers = [(offset // 8, *spec.place_of(buffer, past)) for offset, buffer, past in block.pointers]
        self._new_maps = [((offset, recipe), *spec.place_of(recipe.buffer)) for offset, recipe in block.tensor_maps]
        self._maps: list[_EncodedMap] = []
        self._replace_address = driver.unchecked().cuTensorMapReplaceAddress
        self._numbers = block.numbers
        self._arguments = ctypes.c_void_p(self._location)
        self._arguments_address = ctypes.addressof(self._arguments)
        self._node = _shaped(driver.api().CUDA_KERNEL_NODE_PARAMS(), spec)
        self._node.func, self._node.kernelParams = function, self._arguments_address

    def _encode_maps(self, addresses: Sequence[int]) -> None:
        """Encoding is slow, so later launches only replace the address."""
        while self._new_maps:
            (offset, recipe), buffer, past = self._new_maps[-1]
            location, address = self._location + offset, addresses[buffer] + past
            encoded = _encode(recipe, address)
            ctypes.memmove(location, encoded.getPtr(), MAP_BYTES)
            if driver.version() <= _LAST_FAULTY_DRIVER and recipe.span_bytes < _SMALL_TENSOR_BYTES:
                self._words[offset // 8 + 1] &= ~_FAULTY_BIT
            self._maps.append(_EncodedMap(driver.api().CUtensorMap(_ptr=location), buffer, past, address))
            self._new_maps.pop()

    def aimed(self, addresses: Sequence[int], numbers: Sequence[float], stream: int) -> tuple[Any, Function, int, int]:
        """Fills the block, and returns the arguments of cuLaunchKernelEx."""
        if self._new_maps:
            self._encode_maps(addresses)
        words = self._words
        for word, buffer, past in self._pointers:
            words[word] = addresses[buffer] + past
        for each in self._maps:
            if (address := addresses[each.buffer] + each.past) != each.address:
                if status := self._replace_address(each.handle, address)[0]:
                    raise driver.failure(status, "cuTensorMapReplaceAddress")
                each.address = address
        if self._numbers:
            offset, layout, which = self._numbers
            struct.pack_into(layout, self._bytes, offset, *numbers[which])
        if stream != self._stream:
            self._config.hStream, self._stream = driver.api().CUstream(stream), stream
        return self._config, self._function, self._arguments_address, 0

    def node_parameters(self, addresses: Sequence[int], numbers: Sequence[float]) -> Any:
        """Fills the block, and returns the launch as a graph's kernel node takes it."""
        self.aimed(addresses, numbers, self._stream)
        return self._node

    def launch(self, addresses: Sequence[int], numbers: Sequence[float], stream: int) -> None:
        if status := driver.unchecked().cuLaunchKernelEx(*self.aimed(addresses, numbers, stream))[0]:
            raise driver.failure(status, f"the launch of {self.name}")


def launcher(context: Context, kernels: Sequence[BoundKernel]) -> Launcher:
    """Launches the kernels in order, from any thread, whichever context is current there."""
    lock, get_context, context_handle = threading.Lock(), driver.unchecked().cuCtxGetCurrent, int(context)
    launch_kernel = driver.unchecked().cuLaunchKernelEx

    def launch(addresses: Sequence[int], numbers: Sequence[float], stream: int) -> None:
        status, current = get_context()
        if status:
            raise driver.failure(status, "cuCtxGetCurrent")
        if elsewhere := int(current) != context_handle:
            cu.cuCtxPushCurrent(context)
        try:
            with lock:
                for kernel in kernels:
                    if status := launch_kernel(*kernel.aimed(addresses, numbers, stream))[0]:
                        raise driver.failure(status, f"the launch of {kernel.name}")
        finally:
            if elsewhere:
                cu.cuCtxPopCurrent()

    return launch
