"""A CUDA GPU as a Device."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import Any

from convsmith.errors import DeviceError
from convsmith.kernels.plan import KernelSpec, Plan
from convsmith.runtime import binaries, driver
from convsmith.runtime.device import Launcher
from convsmith.runtime.driver import call
from convsmith.runtime.launch import BoundKernel, launcher
from convsmith.runtime.store import key_of
from convsmith.spec.target import OLDEST_CAPABILITY, Target, target_for, target_named

_ATTAINABLE_BANDWIDTH = 0.87  # of the bus's peak; an H100 copies at 2.9 of 3.35 TB/s


class Gpu:
    """Works in the GPU's primary context, which it shares with PyTorch, CuPy and JAX."""

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self._handle = call("cuDeviceGet", ordinal)
        self.target = self._describe()
        self.context = call("cuDevicePrimaryCtxRetain", self._handle)
        self._functions: dict[str, Any] = {}  # never unloaded: a captured graph may hold one

    def _describe(self) -> Target:
        def attribute(name: str) -> int:
            which = getattr(driver.api().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return int(call("cuDeviceGetAttribute", which, self._handle))

        model = call("cuDeviceGetName", 256, self._handle).split(b"\0")[0].decode().strip()
        capability = 10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR")
        if capability < OLDEST_CAPABILITY:
            raise DeviceError(
                f"GPU {self.ordinal} ({model}) is sm_{capability}, and convsmith needs sm_{OLDEST_CAPABILITY} (Turing) "
                "or later; choose another GPU, or run on the CPU with CONVSMITH_DEVICE=cpu"
            )
        table = target_for(capability)
        peak_gb_per_s = attribute("MEMORY_CLOCK_RATE") * attribute("GLOBAL_MEMORY_BUS_WIDTH") / 4e6
        rates = replace(
            table.rates,
            clock_ghz=attribute("CLOCK_RATE") / 1e6 or table.rates.clock_ghz,
            memory_gb_per_s=_ATTAINABLE_BANDWIDTH * peak_gb_per_s or table.rates.memory_gb_per_s,
        )
        return replace(
            table,
            shared_bytes_per_sm=attribute("MAX_SHARED_MEMORY_PER_MULTIPROCESSOR"),
            shared_bytes_per_block=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
            threads_per_sm=attribute("MAX_THREADS_PER_MULTIPROCESSOR"),
            blocks_per_sm=attribute("MAX_BLOCKS_PER_MULTIPROCESSOR"),
            model=model,
            sm_count=attribute("MULTIPROCESSOR_COUNT"),
            l2_bytes=attribute("L2_CACHE_SIZE"),
            rates=rates,
        )

    def can_run(self, arch: str | None) -> bool:
        return arch is None or target_named(arch).capability <= self.target.capability

    def target_as(self, arch: str | None) -> Target:
        """This GPU, held to an older architecture's instructions and limits."""
        own = self.target
        if arch is None or arch == own.arch:
            return own
        if not self.can_run(arch):
            raise DeviceError(f"arch is {arch!r}, which {own.model} ({own.arch}) cannot run; try device='emulator'")
        return target_named(arch).carried_by(own)

    @contextmanager
    def current(self) -> Iterator[None]:
        call("cuCtxPushCurrent", self.context)
        try:
            yield
        finally:
            call("cuCtxPopCurrent")

    def is_capturing(self, stream: int) -> bool:
        with self.current():
            return bool(call("cuStreamIsCapturing", stream))

    def load(self, plan: Plan, target: Target) -> Launcher:
        return launcher(self.context, [BoundKernel(spec, self.function(spec, target)) for spec in plan.launches])

    def function(self, spec: KernelSpec, target: Target, cubin: bytes | None = None) -> Any:
        """Given its `cubin`, a kernel needs no NVRTC."""
        key = key_of(spec.source, target.arch)
        if key not in self._functions:
            if target.carrier is None:
                image = cubin or binaries.binary(spec.source, binaries.cubin_architecture(target))
            else:
                ptx = binaries.binary(spec.source, f"compute_{target.capability}")
                finished = key_of(ptx.decode(), self.target.arch, str(driver.version()))
                image = binaries.cached(finished, partial(self._finish_ptx, ptx))
            attribute = driver.api().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            with self.current():
                function = call("cuModuleGetFunction", call("cuModuleLoadData", image), spec.name.encode())
                call("cuFuncSetAttribute", function, attribute, self.target.shared_bytes_per_block)
            self._functions[key] = function
        return self._functions[key]

    def _finish_ptx(self, ptx: bytes) -> bytes:
        """Has the driver compile PTX for this GPU."""
        with self.current():
            linker = call("cuLinkCreate", 0, [], [])
            try:
                kind = driver.api().CUjitInputType.CU_JIT_INPUT_PTX
                call("cuLinkAddData", linker, kind, ptx, len(ptx), b"kernel.ptx", 0, [], [])
                return ctypes.string_at(*call("cuLinkComplete", linker))
            finally:
                call("cuLinkDestroy", linker)


@cache
def gpu_at(ordinal: int) -> Gpu:
    if ordinal >= (count := call("cuDeviceGetCount")):
        raise DeviceError(f"device is 'cuda:{ordinal}', but the GPUs here are numbered 0 to {count - 1}")
    return Gpu(ordinal)


def current_ordinal() -> int:
    """The GPU that this thread's array library last selected, or the first."""
    return int(call("cuCtxGetDevice")) if int(call("cuCtxGetCurrent")) else 0
