"""A CUDA GPU: what it offers, its memory, and the kernels that are loaded on it."""

import ctypes
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cache, partial

from convsmith.errors import DeviceError
from convsmith.program.launch import KernelSpec
from convsmith.program.program import Launcher, Program
from convsmith.runtime import binaries, driver, nvrtc
from convsmith.runtime.driver import cu
from convsmith.runtime.driver_calls import Function
from convsmith.runtime.garbage import no_collections
from convsmith.runtime.launch import BoundKernel, launcher
from convsmith.runtime.store import key_of
from convsmith.spec.target import OLDEST_CAPABILITY, Target, target_for, target_named

_ATTAINABLE_BANDWIDTH = 0.87  # of the bus's peak; an H100 copies at 2.9 of 3.35 TB/s


class Gpu:
    """Works in the GPU's primary context, which it shares with PyTorch, CuPy and JAX."""

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self._handle = cu.cuDeviceGet(ordinal)
        self.target = self._describe()
        self._has_pools = bool(self._attribute("MEMORY_POOLS_SUPPORTED"))  # vGPU slices and Windows TCC have none
        self.context = cu.cuDevicePrimaryCtxRetain(self._handle)
        self._functions: dict[str, Function] = {}  # never unloaded: a captured graph may hold one

    def _attribute(self, name: str) -> int:
        which = getattr(driver.api().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return cu.cuDeviceGetAttribute(which, self._handle)

    def _describe(self) -> Target:
        attribute = self._attribute
        model = cu.cuDeviceGetName(256, self._handle).split(b"\0")[0].decode().strip()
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
        cu.cuCtxPushCurrent(self.context)
        try:
            yield
        finally:
            cu.cuCtxPopCurrent()

    @contextmanager
    def beside_any_capture(self) -> Iterator[None]:
        """As `current`, and this thread may allocate, wait and free while other streams are being captured."""
        with self.current():
            before = cu.cuThreadExchangeStreamCaptureMode(
                driver.api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
            )
            try:
                yield
            finally:
                cu.cuThreadExchangeStreamCaptureMode(before)

    def when_collected(self, owner: object, release: Callable[[], None]) -> None:
        """`release` may make driver calls, though the collector runs on any thread and during captures."""

        def clean_up() -> None:
            with suppress(DeviceError), self.beside_any_capture():
                release()

        weakref.finalize(owner, clean_up).atexit = False

    def is_capturing(self, stream: int) -> bool:
        with self.current():
            return bool(cu.cuStreamIsCapturing(stream))

    @contextmanager
    def planning_for(self, stream: int) -> Iterator[None]:
        """If this stream is being captured, the relaxed capture mode holds and the garbage collector waits.

        Planning would set the collector off, on a compiler's thread too, and a finaliser's driver call would then
        invalidate the capture.
        """
        with ExitStack() as stack:
            if self.is_capturing(stream):
                stack.enter_context(self.beside_any_capture())
                stack.enter_context(no_collections())
            yield

    def allocate(self, size_bytes: int, stream: int) -> int:
        """Memory for the work that the stream gets from now on. This and `free` need the context to be current."""
        size_bytes = max(size_bytes, 1)
        return int(cu.cuMemAllocAsync(size_bytes, stream) if self._has_pools else cu.cuMemAlloc(size_bytes))

    def free(self, address: int, stream: int) -> None:
        """Frees memory after the work that the stream holds now. Without a memory pool, the host waits for that."""
        if self._has_pools:
            cu.cuMemFreeAsync(address, stream)
        else:
            cu.cuStreamSynchronize(stream)
            cu.cuMemFree(address)

    def load(self, program: Program, target: Target) -> Launcher:
        return launcher(self.context, self.bind(program.launches, target))

    def bind(self, launches: Iterable[KernelSpec], target: Target) -> list[BoundKernel]:
        return [BoundKernel(spec, self.function(spec, target)) for spec in launches]

    def function(self, spec: KernelSpec, target: Target, cubin: bytes | None = None) -> Function:
        """Given its `cubin`, a kernel needs no NVRTC."""
        key = key_of(spec.source, target.arch)
        if key not in self._functions:
            image = cubin if cubin and target.jit_target is None else self._compiled(spec.source, target)
            attribute = driver.api().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            with self.beside_any_capture():
                function = cu.cuModuleGetFunction(cu.cuModuleLoadData(image), spec.name.encode())
                cu.cuFuncSetAttribute(function, attribute, self.target.shared_bytes_per_block)
            self._functions[key] = function
        return self._functions[key]

    def _compiled(self, source: str, target: Target) -> bytes:
        if not runs_code_of(nvrtc.version()):
            raise DeviceError(
                f"the driver supports CUDA {driver.version_name(driver.version())}, and cannot run what NVRTC "
                f"{nvrtc.version_name(nvrtc.version())} builds. {driver.OLD_DRIVER}"
            )
        architecture = binaries.architecture_for(target, portable=target.jit_target is not None)
        image = binaries.binary(source, architecture)
        if architecture.startswith("sm_"):
            return image
        finished = key_of(image.decode(), self.target.arch, str(driver.version()))
        return binaries.cached(finished, partial(self._finish_ptx, image))

    def _finish_ptx(self, ptx: bytes) -> bytes:
        """Has the driver compile PTX for this GPU."""
        with self.current():
            linker = cu.cuLinkCreate(0, [], [])
            try:
                kind = driver.api().CUjitInputType.CU_JIT_INPUT_PTX
                cu.cuLinkAddData(linker, kind, ptx, len(ptx), b"kernel.ptx", 0, [], [])
                return ctypes.string_at(*cu.cuLinkComplete(linker))
            finally:
                cu.cuLinkDestroy(linker)


def runs_code_of(compiler: tuple[int, int]) -> bool:
    """Whether the driver loads the cubins of this version of NVRTC. It takes any of its own major version."""
    return compiler[0] <= driver.version() // 1000


@cache
def gpu_at(ordinal: int) -> Gpu:
    if ordinal >= (count := cu.cuDeviceGetCount()):
        raise DeviceError(f"device is 'cuda:{ordinal}', but the GPUs here are numbered 0 to {count - 1}")
    return Gpu(ordinal)


def current_ordinal() -> int:
    """The GPU that this thread's array library last selected, or the first."""
    return int(cu.cuCtxGetDevice()) if int(cu.cuCtxGetCurrent()) else 0


def ordinal_holding(address: int) -> int:
    attribute = driver.api().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    with gpu_at(current_ordinal()).current():
        return int(cu.cuPointerGetAttribute(attribute, address))
