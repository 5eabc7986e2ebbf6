"""The binary cache. A key covers the source, the flags, the architecture and NVRTC's version."""

import itertools
from collections.abc import Callable

from convsmith.runtime import nvrtc
from convsmith.runtime.store import Store, key_of
from convsmith.spec.target import TARGETS, Feature, Target

BINARIES = Store("binaries", ".bin", sealed=True)
LIMIT_BYTES = 1 << 30
_WRITES_PER_TRIM = 256  # trimming lists the whole folder
_writes = itertools.count()


def architecture_for(target: Target, portable: bool = False) -> str:
    """What to ask NVRTC for: "sm_XX" for a cubin, or "compute_XX" for PTX, which is `portable` to any later GPU.

    A GPU that is newer than NVRTC gets the nearest older architecture of the table. That one's cubin runs on later
    minor versions, and on a later major version the driver compiles its PTX.
    """
    rows = (target.capability, *(row.capability for row in TARGETS.values()))
    nearest = max(each for each in rows if each <= target.capability and each in nvrtc.capabilities())
    if portable or nearest // 10 != target.capability // 10:
        return f"compute_{nearest}"
    return f"sm_{nearest}" + ("a" if target.has(Feature.WGMMA) else "")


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
