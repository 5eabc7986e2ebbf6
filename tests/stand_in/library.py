"""The stand-in as a libcuda.so.1, for C programs. Each function's arguments are read as cuda.h declares them."""

import ctypes
import re
import subprocess
import traceback
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace

from cuda.bindings import driver as real

from tests.standalone import INCLUDE

_MOST_ARGUMENTS = 15
_Hook = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_uint64))
_INTEGERS = {
    "int": ctypes.c_int,
    "unsigned int": ctypes.c_uint,
    "CUdevice": ctypes.c_int,
    "CUstreamCaptureStatus": ctypes.c_int,
    "cuuint32_t": ctypes.c_uint32,
}
_ERROR_NAMES = {each.value: ctypes.create_string_buffer(each.name.encode()) for each in real.CUresult}


@cache
def prototypes():
    """The type and name of each parameter, for each function under the name that the driver exports."""
    text = subprocess.check_output(["g++", "-E", "-P", "-x", "c", INCLUDE / "cuda.h"], text=True)
    found = {
        name: re.findall(r"(?:const )?([\w ]+?) ?(\**) ?(\w+)(?:, |$)", " ".join(parameters.split()))
        for name, parameters in re.findall(r"CUresult\s+(cu\w+)\((.*?)\);", text, re.DOTALL)
    }
    assert len(found["cuTensorMapEncodeIm2col"]) == _MOST_ARGUMENTS
    return found


def build(folder):
    """Every function hands its name and its argument registers to one hook."""
    arguments = [f"a{i}" for i in range(_MOST_ARGUMENTS)]
    lines = [
        "int (*hook)(const char*, const long*);",
        f"#define FORWARD(name) int name({', '.join(f'long {each}' for each in arguments)}) "
        f"{{ return hook(#name, (const long[]){{{', '.join(arguments)}}}); }}",
        *(f"FORWARD({name})" for name in prototypes()),
    ]
    flags = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", folder / "libcuda.so.1"]
    subprocess.run(["g++", "-x", "c", "-", *flags], input="\n".join(lines), text=True, check=True)


def _array(kind, address, count):
    return list((_INTEGERS.get(kind, ctypes.c_uint64) * count).from_address(address)) if count else []


def _launch_config(address):
    """The bindings give a struct's attributes one at a time only."""
    config, size = real.CUlaunchConfig(_ptr=address), 72
    first = ctypes.c_uint64.from_address(address + 40).value
    fields = {name: getattr(config, name) for name in dir(config) if re.match("grid|block|shared|hStream|num", name)}
    attributes = [real.CUlaunchAttribute(_ptr=first + size * i) for i in range(config.numAttrs)]
    return SimpleNamespace(attrs=attributes, **fields)


def _input(kind, stars, name, word, earlier):
    """An argument as cuda-bindings takes it."""
    if not stars:
        value = _INTEGERS[kind](word).value if kind in _INTEGERS else word
        is_enum = re.match(r"CUtensorMap\w|CU\w+_attribute|CUkernelNodeAttrID", kind)
        return getattr(real, kind)(ctypes.c_int(word).value) if is_enum else value
    if name in ("image", "name"):
        return ctypes.string_at(word)
    if kind == "void":
        return word
    if kind == "CUlaunchConfig":
        return _launch_config(word)
    if kind.startswith(("CUDA_KERNEL_NODE_PARAMS", "CUkernelNodeAttrValue")):
        return getattr(real, kind)(_ptr=word)
    if kind == "CUgraphEdgeData":
        return [real.CUgraphEdgeData(_ptr=word)]
    if kind == "CUgraphNode":
        return _array(kind, word, 1)
    fewer = {"globalStrides": 1, "pixelBoxLowerCorner": 2, "pixelBoxUpperCorner": 2}.get(name, 0)
    return _array(kind, word, earlier[1] - fewer)  # the second argument of an encoder is the map's rank


def _forwarded(stand_in, exported, words):
    if exported == "cuGetErrorName":
        ctypes.c_void_p.from_address(words[1]).value = ctypes.addressof(_ERROR_NAMES[ctypes.c_int(words[0]).value])
        return 0
    name, parameters = re.sub(r"_v2$|WithFlags$", "", exported), prototypes()[exported]
    place = len(parameters) - 1 if name == "cuStreamIsCapturing" else 0
    has_result = parameters[place][1] and name not in ("cuLaunchKernelEx", "cuModuleUnload", "cuMemcpyDtoHAsync")
    inputs = []
    for index, parameter in enumerate(parameters):
        if not (has_result and index == place):
            inputs.append(_input(*parameter, words[index], inputs))
    status, *results = stand_in.call(name, getattr(stand_in, name), inputs)
    for result in results:
        if isinstance(result, real.CUtensorMap):
            assert words[place] % 64 == 0
            ctypes.memmove(words[place], result.getPtr(), 128)
        else:
            _INTEGERS.get(parameters[place][0], ctypes.c_uint64).from_address(words[place]).value = int(result)
    return status.value


@contextmanager
def serving(stand_in):
    """The libcuda.so.1 that the loader finds must be the one that `build` made."""

    def hook(name, words):
        try:
            return _forwarded(stand_in, name.decode(), words)
        except Exception:  # it cannot pass through C
            stand_in.findings.append(traceback.format_exc())
            return real.CUresult.CUDA_ERROR_UNKNOWN.value

    slot, callback = ctypes.c_void_p.in_dll(ctypes.CDLL("libcuda.so.1"), "hook"), _Hook(hook)
    slot.value = ctypes.cast(callback, ctypes.c_void_p).value
    try:
        yield
    finally:
        slot.value = None
