"""A stand-in for NVRTC. Its image holds the source, which the stand-in driver then builds for the emulator."""

import json
from types import SimpleNamespace
from typing import NamedTuple

# ruff: noqa: N802

_CAPABILITIES = {12: (75, 80, 86, 87, 89, 90, 100, 101, 120), 13: (75, 80, 86, 87, 88, 89, 90, 100, 103, 110, 120, 121)}


class Image(NamedTuple):
    source: str
    architecture: str  # such as sm_90a or compute_80
    cuda: int  # the version of the compiler, as 12080
    built_for: int  # the capability whose instructions the source may use

    def encoded(self):
        return json.dumps(self).encode() + b"\0"

    @classmethod
    def decoded(cls, content):
        return cls(*json.loads(content.rstrip(b"\0")))

    @property
    def capability(self):
        return capability_of(self.architecture)


def capability_of(architecture):
    return int(architecture.partition("_")[2].removesuffix("a"))


class Compiler:
    """Each function returns a status of 0 first, as those of cuda-bindings do."""

    def __init__(self, version):
        self._version = version

    def nvrtcVersion(self):
        return 0, *self._version

    def nvrtcGetSupportedArchs(self):
        return 0, _CAPABILITIES[self._version[0]]

    def nvrtcCreateProgram(self, source, *_):
        return 0, SimpleNamespace(source=source.decode(), image=b"", log=b"")

    def nvrtcCompileProgram(self, program, _, flags):
        architecture = flags[0].decode().removeprefix("--gpu-architecture=")
        if capability_of(architecture) not in _CAPABILITIES[self._version[0]]:
            program.log = b"nvrtc: error: invalid value for --gpu-architecture"
            return (5,)
        cuda = 1000 * self._version[0] + 10 * self._version[1]
        program.image = Image(program.source, architecture, cuda, capability_of(architecture)).encoded()
        return (0,)

    def nvrtcDestroyProgram(self, program):
        return (0,)

    def nvrtcGetProgramLogSize(self, program):
        return 0, len(program.log)

    def nvrtcGetProgramLog(self, program, content):
        content[:] = program.log
        return (0,)

    def nvrtcGetCUBINSize(self, program):
        return 0, len(program.image)

    def nvrtcGetCUBIN(self, program, content):
        content[:] = program.image
        return (0,)

    nvrtcGetPTXSize, nvrtcGetPTX = nvrtcGetCUBINSize, nvrtcGetCUBIN  # noqa: N815
