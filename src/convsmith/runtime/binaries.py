"""The binary cache. A key covers the source, the flags, the architecture and NVRTC's version."""

import itertools
from collections.abc import Callable

from convsmith.errors import CompileError
from convsmith.runtime import nvrtc
from convsmith.runtime.store import Store, key_of
from convsmith.spec.target import Feature, Target

BINARIES = Store("binaries", ".bin", sealed=True)
LIMIT_BYTES = 1 << 30
_WRITES_PER_TRIM = 256  # trimming lists the whole folder
_writes = itertools.count()


def cubin_architecture(target: Target) -> str:
    if target.capability not in nvrtc.capabilities():
        known = ", ".join(f"sm_{capability}" for capability in nvrtc.capabilities())
        raise CompileError(f"this NVRTC does not know {target.arch}, only {known}; check the name, or upgrade NVRTC")
    return target.arch + ("a" if target.has(Feature.WGMMA) else "")


def cached(key: str, build: Callable[[], bytes]) -> bytes:
    if (found := BINARIES.read(key)) is not None:
        BINARIES.touch(key)
        return found
    BINARIES.offer(key, built := build())
    if next(_writes) % _WRITES_PER_TRIM == 0:
        BINARIES.trim(LIMIT_BYTES)
    return built


def binary(source: str, architecture: str) -> bytes:
    """The cubin for "sm_XX" or the PTX for "compute_XX", compiled only if the cache lacks it."""
    key = key_of(source, architecture, *nvrtc.FLAGS, str(nvrtc.version()))
    return cached(key, lambda: nvrtc.compile_source(source, architecture).binary)
