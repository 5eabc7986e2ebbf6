"""NVRTC: source in, cubin or PTX out. It needs no GPU, and several threads may compile at once."""

from dataclasses import dataclass
from functools import cache
from typing import Any

from convsmith.errors import CompileError
from convsmith.runtime.store import Store, key_of

INSTALL_HINT = "install convsmith's 'cu13' extra (driver 580 or later) or its 'cu12' extra (driver 525 or later)"
FLAGS = ("--std=c++17", "--minimal", "--device-as-default-execution-space", "--ptxas-options=-v")
OLDEST_VERSION = (12, 8)
FAILED_SOURCES = Store("failed", ".cu")


@dataclass(frozen=True)
class Compiled:
    binary: bytes
    log: str  # with ptxas's count of registers and spills


def _load_bindings() -> Any:
    from cuda.bindings import nvrtc

    return nvrtc


@cache
def _library() -> Any:
    try:
        nvrtc = _load_bindings()
        _, major, minor = nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError, OSError) as error:
        reason = str(error).splitlines()[0]
        raise CompileError(f"NVRTC, which builds the kernels, cannot be loaded ({reason}); {INSTALL_HINT}") from error
    if (major, minor) < OLDEST_VERSION:
        raise CompileError(
            f"NVRTC is version {major}.{minor}, and convsmith needs {version_name(OLDEST_VERSION)} or later. "
            f"Another package, such as PyTorch, may have pinned it; upgrade that, or {INSTALL_HINT}"
        )
    return nvrtc


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise CompileError(f"NVRTC failed with {result[0].name}")
    return result[-1]


@cache
def version() -> tuple[int, int]:
    _, major, minor = _library().nvrtcVersion()
    return major, minor


def version_name(numbers: tuple[int, int]) -> str:
    return "{}.{}".format(*numbers)


@cache
def capabilities() -> tuple[int, ...]:
    return tuple(_checked(_library().nvrtcGetSupportedArchs()))


def compile_source(source: str, architecture: str) -> Compiled:
    """A cubin for "sm_XX", or PTX for "compute_XX"."""
    nvrtc = _library()
    program = _checked(nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], []))

    def fetch(what: str) -> bytes:
        content = bytearray(_checked(getattr(nvrtc, f"nvrtcGet{what}Size")(program)))
        _checked(getattr(nvrtc, f"nvrtcGet{what}")(program, content))
        return bytes(content)

    try:
        flags = [flag.encode() for flag in (f"--gpu-architecture={architecture}", *FLAGS)]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        log = fetch("ProgramLog").rstrip(b"\0 ").decode(errors="replace")
        if status:
            raise _refusal(source, architecture, log)
        return Compiled(fetch("PTX" if architecture.startswith("compute") else "CUBIN"), log)
    finally:
        _checked(nvrtc.nvrtcDestroyProgram(program))


def _refusal(source: str, architecture: str, log: str) -> CompileError:
    key = key_of(source)
    FAILED_SOURCES.offer(key, source.encode())
    diagnostics = "\n".join([line for line in log.splitlines() if "error" in line][:5]) or log[:1000]
    return CompileError(
        f"NVRTC {version_name(version())} could not build a kernel for {architecture}:\n{diagnostics}\n"
        f"The source is saved as {FAILED_SOURCES.path(key)}"
    )
