"""Launches kernels on a GPU. A warm launch only patches its parameter block."""

import ctypes
import threading
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any

from convsmith.program.binding import BoundParameters
from convsmith.program.launch import FIRST_DRIVER_FOR_PDL, KernelSpec
from convsmith.program.parameters import MAP_BYTES
from convsmith.program.program import Launcher
from convsmith.program.tensor_map import FAULTY_BIT, LAST_FAULTY_DRIVER, TensorMap
from convsmith.runtime import driver
from convsmith.runtime.driver import cu
from convsmith.runtime.driver_calls import Context, Function


@lru_cache(maxsize=256)
def _manner(types: Any, element_type: str, element_strides: tuple[int, ...], row_bytes: int) -> tuple[Any, ...]:
    """A map's type, and the last arguments of its encoding. The first call with new sizes encodes hundreds."""
    return (
        getattr(types.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{element_type}"),
        _wrapped(types.cuuint32_t, element_strides),
        types.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(types.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{row_bytes}B"),
        types.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        types.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )


@lru_cache(maxsize=256)
def _wrapped(kind: Any, numbers: tuple[int, ...]) -> list[Any]:
    """The bindings take each number as an object of its own, and many layers have the same sizes."""
    return [*map(kind, numbers)]


def _encode(recipe: TensorMap, address: int) -> Any:
    types, walk = driver.api(), recipe.im2col
    data_type, *manner = _manner(types, recipe.element_type, recipe.element_strides, recipe.row_bytes)
    sizes, strides = _wrapped(types.cuuint64_t, recipe.sizes), _wrapped(types.cuuint64_t, recipe.strides_bytes)
    tensor = (data_type, len(sizes), address, sizes, strides)
    if walk:
        channels, pixels = recipe.box
        return cu.cuTensorMapEncodeIm2col(*tensor, list(walk.lower), list(walk.upper), channels, pixels, *manner)
    return cu.cuTensorMapEncodeTiled(*tensor, _wrapped(types.cuuint32_t, recipe.box), *manner)


def _shaped(config: Any, grid: tuple[int, ...], threads: int, shared_bytes: int) -> Any:
    """A launch configuration and a kernel node's parameters name these fields alike."""
    config.gridDimX, config.gridDimY, config.gridDimZ = grid
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes = shared_bytes
    return config


@lru_cache(maxsize=64)
def _launch_attributes(types: Any, uses_pdl: bool, cluster_shape: tuple[int, ...]) -> list[Any]:
    """Launches can share this list, because a launch configuration copies its attributes."""
    attributes = []
    if uses_pdl:
        attributes.append(early := types.CUlaunchAttribute())
        early.id = types.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early.value.programmaticStreamSerializationAllowed = 1
    if cluster_shape != (1, 1, 1):
        attributes.append(cluster := types.CUlaunchAttribute())
        cluster.id = types.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        cluster.value.clusterDim.x, cluster.value.clusterDim.y, cluster.value.clusterDim.z = cluster_shape
    return attributes


def _launch_config(spec: KernelSpec, uses_pdl: bool) -> Any:
    config = _shaped(driver.api().CUlaunchConfig(), spec.grid, spec.threads, spec.shared_bytes)
    if attributes := _launch_attributes(driver.api(), uses_pdl, spec.cluster):
        config.attrs, config.numAttrs = attributes, len(attributes)
    return config


class BoundKernel(BoundParameters):
    """A launch with its loaded function. The driver copies the parameter block at each launch."""

    def __init__(self, spec: KernelSpec, function: Function) -> None:
        super().__init__(spec.parameters)
        self.name, self.cluster = spec.name, spec.cluster
        self.uses_pdl = spec.dependent and driver.version() >= FIRST_DRIVER_FOR_PDL
        self._function, self._config, self._stream = function, _launch_config(spec, self.uses_pdl), 0
        self._replace_address = driver.unchecked().cuTensorMapReplaceAddress
        self._arguments = ctypes.c_void_p(self.location)
        self._arguments_address = ctypes.addressof(self._arguments)
        self._geometry = (spec.grid, spec.threads, spec.shared_bytes)

    def reshape(self, grid: tuple[int, int, int], shared_bytes: int) -> None:
        """For a kernel that is only ever launched, and is no graph's node."""
        if (geometry := (grid, self._geometry[1], shared_bytes)) != self._geometry:
            self._geometry = geometry
            _shaped(self._config, *geometry)

    @cached_property
    def _node(self) -> Any:
        node = _shaped(driver.api().CUDA_KERNEL_NODE_PARAMS(), *self._geometry)
        node.func, node.kernelParams = self._function, self._arguments_address
        return node

    def _encode_map(self, recipe: TensorMap, address: int, location: int) -> Any:
        encoded = _encode(recipe, address)
        ctypes.memmove(location, encoded.getPtr(), MAP_BYTES)
        if driver.version() <= LAST_FAULTY_DRIVER and recipe.is_small:
            ctypes.c_uint64.from_address(location + 8).value &= ~FAULTY_BIT
        return driver.api().CUtensorMap(_ptr=location)

    def _move_map(self, handle: Any, address: int) -> None:
        """A map is opaque, so only the driver may change its address."""
        if status := self._replace_address(handle, address)[0]:
            raise driver.failure(status, "cuTensorMapReplaceAddress")

    def arguments(
        self, buffers: Sequence[int], scalars: Sequence[float], stream: int
    ) -> tuple[Any, Function, int, int]:
        """Fills the block, and returns the arguments of cuLaunchKernelEx."""
        self.bind(buffers, scalars)
        if stream != self._stream:
            self._config.hStream, self._stream = driver.api().CUstream(stream), stream
        return self._config, self._function, self._arguments_address, 0

    def node_parameters(self, buffers: Sequence[int], scalars: Sequence[float]) -> Any:
        """Fills the block, and returns the launch as a graph's kernel node takes it."""
        self.bind(buffers, scalars)
        return self._node

    def launch(self, buffers: Sequence[int], scalars: Sequence[float], stream: int) -> None:
        if status := driver.unchecked().cuLaunchKernelEx(*self.arguments(buffers, scalars, stream))[0]:
            raise driver.failure(status, f"the launch of {self.name}")


def launcher(context: Context, kernels: Sequence[BoundKernel]) -> Launcher:
    """Launches the kernels in order, from any thread, whichever context is current there."""
    lock, get_context, context_handle = threading.Lock(), driver.unchecked().cuCtxGetCurrent, int(context)
    launch_kernel = driver.unchecked().cuLaunchKernelEx

    def launch(addresses: Sequence[int], scalars: Sequence[float], stream: int) -> None:
        status, current = get_context()
        if status:
            raise driver.failure(status, "cuCtxGetCurrent")
        if elsewhere := int(current) != context_handle:
            cu.cuCtxPushCurrent(context)
        try:
            with lock:
                for kernel in kernels:
                    if status := launch_kernel(*kernel.arguments(addresses, scalars, stream))[0]:
                        raise driver.failure(status, f"the launch of {kernel.name}")
        finally:
            if elsewhere:
                cu.cuCtxPopCurrent()

    return launch
