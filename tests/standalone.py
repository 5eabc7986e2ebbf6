"""Standalone files, written by the command and built by nvcc."""

import ctypes
import shutil
import subprocess
import sysconfig
from pathlib import Path

from convsmith.cli.app import app

_WHEELS = Path(sysconfig.get_path("purelib"), "nvidia", "cu13")  # which the test extra installs
NVCC = ["nvcc"] if shutil.which("nvcc") else [_WHEELS / "bin" / "nvcc", f"-L{_WHEELS / 'lib'}"]
INCLUDE = _WHEELS / "include"


def layer(input, weight, **flags):
    return {"input": input, "weight": weight, **flags}


LAST = {"channels_last": True, "dtype": "float16"}
LAYERS = {
    "row_filter": layer("1x1x1024x1111", "1x1x1x21", padding="same", flip=True),
    "column_filter": layer("1x1x1024x1112", "1x1x21x1", padding="same", flip=True, padding_mode="reflect"),
    "deep": layer("4x64x28x28", "64x64x3x3", padding="1", bias=True, epilogue="leaky_relu", **LAST),
    "wide": layer("1x256x7x7", "256x256x3x3", padding="1", stride="2", channels_last=True, dtype="bfloat16"),
    "planar": layer("2x24x16x16", "40x24x1x1", dtype="float16", bias=True, epilogue="relu"),
    "first": layer("64x3x96x96", "32x3x7x7", stride="2", padding="3", **LAST),
    "speech": layer("8x1x81x200", "32x1x5x20", stride="2", **LAST),
    "depthwise": layer("16x48x56x56", "48x1x3x3", groups=48, padding="2", dilation="2", bias=True, **LAST),
    "banded": layer("8x64x30x30", "64x1x13x13", groups=64, padding="6", **LAST),
    "grouped": layer("2x40x9x12", "30x20x2x3", groups=2, padding="1,0,2,1", padding_mode="circular", dtype="float64"),
    "bytes": layer("2x32x20x20", "32x32x3x3", padding="1", channels_last=True, dtype="int8", bias=True),
    "patches": layer("8x3x64x64", "128x3x16x16", stride="16", **LAST),
    "line": layer("3x16x200", "8x16x5", stride="3", padding="4", padding_mode="replicate"),
}


def write(folder, name, flags, arch):
    line = ["source", "--arch", arch, "--standalone", "-o", str(folder / f"{name}.cu")]
    for flag, value in flags.items():
        named = [] if flag in ("input", "weight") else [f"--{flag.replace('_', '-')}"]
        line += named if value is True else [*named, str(value)]
    app(line, standalone_mode=False)


def nvcc(folder, arch, *arguments):
    code = arch.removeprefix("sm_") + "a" * (arch == "sm_90")
    targets = f"arch=compute_{code},code=[sm_{code},compute_{code}]"
    command = [*NVCC, "-gencode", targets, "--Werror", "all-warnings", "-I.", *map(str, arguments)]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def library(folder, name, arch):
    """Its launcher, and the function that gives a result's size."""
    write(folder, name, LAYERS[name], arch)
    nvcc(folder, arch, "--shared", "-Xcompiler", "-fPIC", f"{name}.cu", "-o", f"{name}.so")
    loaded = ctypes.CDLL(str(folder / f"{name}.so"))
    run, result_size = getattr(loaded, name), getattr(loaded, f"{name}_result_size")
    pointers = 7 if "bias" in LAYERS[name] else 6
    run.argtypes, run.restype = [*[ctypes.c_void_p] * pointers, *[ctypes.c_int64] * 3, ctypes.c_void_p], ctypes.c_char_p

    def size_for(height, width):
        sizes = ctypes.c_int64(), ctypes.c_int64()
        result_size(ctypes.c_int64(height), ctypes.c_int64(width), *map(ctypes.byref, sizes))
        return tuple(each.value for each in sizes)

    return run, size_for


def strides(*values):
    return (ctypes.c_int64 * 4)(*values)
