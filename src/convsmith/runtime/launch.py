"""Binds a KernelSpec to a loaded function. A warm launch finds its parameter block ready, or patches it."""

import ctypes
import struct
import threading
from array import array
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
# A caching allocator hands a loop the same few addresses again and again, so their parameter blocks are kept.
_MAX_KNOWN_BLOCKS, _MAX_KNOWN_STREAMS = 128, 64
# A launch that nothing will change: the driver's arguments, what they point to, and the kernel's name.
_Frozen = tuple[tuple[Any, ...], object, str]


def _encode(recipe: TensorMap, address: int) -> Any:
    cu = driver.api()
    data_type = getattr(cu.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * recipe.element_bytes}")
    tensor = (data_type, 4, address, [*map(cu.cuuint64_t, recipe.sizes)], [*map(cu.cuuint64_t, recipe.strides_bytes)])
    walk = recipe.im2col
    manner = (
        [*map(cu.cuuint32_t, (1, *(walk.steps if walk else (1, 1)), 1))],
        cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        cu.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    if walk:
        return call("cuTensorMapEncodeIm2col", *tensor, list(walk.lower), list(walk.upper), *recipe.box, *manner)
    return call("cuTensorMapEncodeTiled", *tensor, [*map(cu.cuuint32_t, recipe.box)], *manner)


class _MapSlot:
    """A tensor map inside a parameter block. Encoding is slow, so later calls only replace the address."""

    def __init__(self, location: int, recipe: TensorMap) -> None:
        self.location, self.recipe, self.buffer = location, recipe, recipe.buffer
        self._encoded = False
        self._map = driver.api().CUtensorMap(_ptr=location)
        self._replace = driver.api().cuTensorMapReplaceAddress

    def point_at(self, address: int) -> None:
        if not self._encoded:
            encoded = _encode(self.recipe, address)
            ctypes.memmove(self.location, encoded.getPtr(), MAP_BYTES)
            if driver.version() <= _LAST_FAULTY_DRIVER and self.recipe.span_bytes < _SMALL_TENSOR_BYTES:
                ctypes.c_uint64.from_address(self.location + 8).value &= ~_FAULTY_BIT
            self._encoded = True
        elif status := self._replace(self._map, address)[0]:
            raise driver.failure(status, "cuTensorMapReplaceAddress")


def _launch_config(spec: KernelSpec, stream: int) -> Any:
    cu = driver.api()
    config, attributes = cu.CUlaunchConfig(), []
    config.gridDimX, config.gridDimY, config.gridDimZ = spec.grid
    config.blockDimX, config.blockDimY, config.blockDimZ = spec.threads, 1, 1
    config.sharedMemBytes, config.hStream = spec.shared_bytes, cu.CUstream(stream)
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
        self._spec, self._function, self._configs = spec, function, {0: _launch_config(spec, 0)}
        self._storage = ctypes.create_string_buffer(len(block.image) + MAP_ALIGNMENT_BYTES)
        start = -ctypes.addressof(self._storage) % MAP_ALIGNMENT_BYTES
        location = ctypes.addressof(self._storage) + start
        self._bytes = memoryview(self._storage).cast("B")[start : start + len(block.image)]
        self._bytes[:] = block.image
        self._words = self._bytes.cast("Q")
        self._pointers = [(offset // 8, buffer, past) for offset, buffer, past in block.pointers]
        self._redirected = spec.addresses
        self._maps = [_MapSlot(location + offset, recipe) for offset, recipe in block.tensor_maps]
        self._numbers = block.numbers
        self._arguments = ctypes.c_void_p(location)
        self._arguments_address = ctypes.addressof(self._arguments)

    def _config_for(self, stream: int) -> Any:
        if stream not in self._configs:
            if len(self._configs) == _MAX_KNOWN_STREAMS:
                self._configs.clear()
            self._configs[stream] = _launch_config(self._spec, stream)
        return self._configs[stream]

    def _fill(self, addresses: Sequence[int], numbers: Sequence[float]) -> None:
        own = self._redirected(addresses)
        for word, buffer, past in self._pointers:
            self._words[word] = own[buffer] + past
        for slot in self._maps:
            slot.point_at(own[slot.buffer])
        if self._numbers:
            offset, layout, which = self._numbers
            struct.pack_into(layout, self._bytes, offset, *numbers[which])

    def redirect(self, replay: Any, node: Any, addresses: Sequence[int], numbers: Sequence[float]) -> None:
        """Give this kernel's node of a graph other arguments, for the launches from now on."""
        self._fill(addresses, numbers)
        parameters = driver.api().CUDA_KERNEL_NODE_PARAMS()
        for name in ("gridDimX", "gridDimY", "gridDimZ", "blockDimX", "blockDimY", "blockDimZ", "sharedMemBytes"):
            setattr(parameters, name, getattr(self._config_for(0), name))
        parameters.func, parameters.kernelParams = self._function, self._arguments_address
        call("cuGraphExecKernelNodeSetParams", replay, node, parameters)

    def launch(self, addresses: Sequence[int], numbers: Sequence[float], stream: int) -> None:
        self._fill(addresses, numbers)
        if status := driver.api().cuLaunchKernelEx(
            self._config_for(stream), self._function, self._arguments_address, 0
        )[0]:
            raise driver.failure(status, f"the launch of {self._spec.name}")

    def frozen(self, addresses: Sequence[int], numbers: Sequence[float], stream: int) -> _Frozen:
        self._fill(addresses, numbers)
        block = ctypes.c_char_p(bytes(self._bytes))  # a pointer to a copy, which it keeps alive
        return (self._config_for(stream), self._function, ctypes.addressof(block), 0), block, self._spec.name


def launcher(context: Any, kernels: Sequence[BoundKernel]) -> Launcher:
    """Launches the kernels in order, from any thread, whichever context is current there."""
    get_context, launch_kernel, context_handle = (
        driver.api().cuCtxGetCurrent,
        driver.api().cuLaunchKernelEx,
        int(context),
    )
    lock, known = threading.Lock(), dict[tuple[Any, ...], list[_Frozen]]()

    def launch(addresses: Sequence[int], numbers: Sequence[float], stream: int) -> None:
        status, current = get_context()
        if status:
            raise driver.failure(status, "cuCtxGetCurrent")
        if elsewhere := int(current) != context_handle:
            call("cuCtxPushCurrent", context)
        try:
            key = (stream, array("d", numbers).tobytes() if numbers else None, *addresses)  # -0.0 would equal 0.0
            if (launches := known.get(key)) is None:
                with lock:
                    if len(known) >= _MAX_KNOWN_BLOCKS:
                        known.clear()
                    launches = known[key] = [kernel.frozen(addresses, numbers, stream) for kernel in kernels]
            for arguments, _, name in launches:
                if status := launch_kernel(*arguments)[0]:
                    raise driver.failure(status, f"the launch of {name}")
        finally:
            if elsewhere:
                call("cuCtxPopCurrent")

    return launch
