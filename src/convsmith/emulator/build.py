"""Builds the emulator's runtime, and kernels for it, with the host's C++ compiler. Both are cached."""

import ctypes
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

from convsmith.errors import CompileError, Unsupported
from convsmith.kernels.codegen.source import PTX_BEGIN, PTX_END
from convsmith.runtime.binaries import cached
from convsmith.runtime.nvrtc import FAILED_SOURCES
from convsmith.runtime.store import key_of
from convsmith.spec.target import Feature, Target

_NATIVE = Path(__file__).with_name("native")
_FLAGS = ("-x", "c++", "-std=c++17", "-shared", "-fPIC", "-w", "-fno-strict-aliasing", "-ffp-contract=off")
_RUNTIME_FLAGS = ("-O3", "-fno-semantic-interposition", "-fcf-protection=none")
# The sanitizers call a hook at each access. No sanitizer library is linked: the runtime defines the hooks.
# Those take most of a run, so optimising further would only lengthen the build.
_KERNEL_FLAGS = (
    *("-Og", "-nostdlib", "-fno-exceptions", "-fno-semantic-interposition", "-fvisibility=hidden"),
    "-fsanitize=kernel-address,alignment,bounds,integer-divide-by-zero,signed-integer-overflow",
    *("--param=asan-instrumentation-with-call-threshold=0", "--param=asan-stack=0", "--param=asan-globals=0"),
)


def host_compiler() -> tuple[tuple[str, ...], str]:
    """The command, and a text that tells its output from any other compiler's."""
    if sys.platform != "linux":
        raise Unsupported(f"the emulator runs on Linux, not on {sys.platform}; use device='cpu'")
    command = tuple(shlex.split(os.environ.get("CXX") or "g++"))
    if shutil.which(command[0]) is None:
        raise CompileError(
            f"the emulator needs a C++ compiler, and {command[0]!r} was not found; install g++, or name a GCC in CXX"
        )
    return command, _identity(command)


@cache
def _identity(compiler: tuple[str, ...]) -> str:
    version = subprocess.run([*compiler, "--version"], capture_output=True, text=True, check=False).stdout
    if "clang" in version:
        raise CompileError(f"the emulator's checks need GCC, and {compiler[0]!r} is Clang; name a GCC in CXX")
    return f"{version} {platform.machine()} {platform.libc_ver()}"


def _compile(source: str, command: tuple[str, ...]) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "built.so")
        arguments = [*command, f"-I{_NATIVE}", "-", "-o", str(output), "-lm", "-ldl"]
        done = subprocess.run(arguments, input=source, capture_output=True, text=True, check=False)
        if done.returncode == 0:
            return output.read_bytes()
    FAILED_SOURCES.offer(key := key_of(source), source.encode())
    diagnostics = "\n".join([line for line in done.stderr.splitlines() if "error" in line][:5]) or done.stderr[:1000]
    raise CompileError(
        f"{command[0]} could not build for the emulator:\n{diagnostics}\n"
        f"The source is saved as {FAILED_SOURCES.path(key)}"
    )


@cache
def _native_text() -> str:
    return "".join(path.read_text(encoding="utf-8") for path in sorted(_NATIVE.glob("*pp")))


@cache
def _library(source: str, command: tuple[str, ...], identity: str, mode: int) -> ctypes.CDLL:
    key = key_of(source, *command, identity, _native_text())
    with tempfile.TemporaryDirectory() as folder:  # the cache may be read-only, or trimmed at any time
        path = Path(folder, f"{key}.so")
        path.write_bytes(cached(key, lambda: _compile(source, command)))
        return ctypes.CDLL(str(path), mode)


def _load(source: str, flags: tuple[str, ...], mode: int) -> ctypes.CDLL:
    compiler, identity = host_compiler()
    return _library(source, (*compiler, *_FLAGS, *flags), identity, mode)


@cache
def runtime() -> ctypes.CDLL:
    """Loaded once, and globally, so that kernels find it."""
    source = "".join(f'#include "{path.name}"\n' for path in sorted(_NATIVE.glob("*.cpp")))
    library = _load(source, _RUNTIME_FLAGS, ctypes.RTLD_GLOBAL)
    library.emulator_run.restype = ctypes.c_char_p
    return library


def kernel_address(name: str, source: str, target: Target) -> int:
    """The kernel's own text, with only its PTX layer replaced. Line numbers stay those of the original."""
    runtime()
    before, _, rest = source.partition(PTX_BEGIN)
    after = rest.partition(PTX_END)[2]
    lacks = f'__attribute__((noinline, error("{target.arch} lacks this instruction")))'
    text = "\n".join(
        [
            *(f"#define HAS_{feature.name} {'' if target.has(feature) else lacks}" for feature in Feature),
            '#include "calls.hpp"\n#include "keywords.hpp"\n#line 1',
            before + '#include "ptx.hpp"',
            f"#line {source[: len(source) - len(after)].count(chr(10)) + 1}",
            after,
            'extern "C" __attribute__((visibility("default"))) void emulator_entry(const void* parameters) {',
            f"  {name}(*static_cast<const Config::Params*>(parameters));\n}}\n",
        ]
    )
    return ctypes.cast(_load(text, _KERNEL_FLAGS, ctypes.RTLD_LOCAL).emulator_entry, ctypes.c_void_p).value or 0
