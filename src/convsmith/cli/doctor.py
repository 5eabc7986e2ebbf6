"""The doctor: what this machine has, and what to install where something is missing."""

import os
from collections.abc import Callable

import numpy as np
import typer

import convsmith as cs
from convsmith.cli.output import Json, print_json
from convsmith.emulator.build import host_compiler
from convsmith.runtime import driver, nvrtc
from convsmith.runtime.driver import cu
from convsmith.runtime.gpu import gpu_at
from convsmith.settings import cache_folder


def _driver() -> str:
    return f"supports CUDA {driver.version_name(driver.version())}"


def _gpus() -> str:
    targets = (gpu_at(ordinal).target for ordinal in range(cu.cuDeviceGetCount()))
    return "; ".join(f"cuda:{i} is {t.model} ({t.arch}, {t.sm_count} SMs)" for i, t in enumerate(targets))


def _nvrtc() -> str:
    return f"{nvrtc.version_name(nvrtc.version())}, builds up to sm_{max(nvrtc.capabilities())}"


def _cache() -> str:
    folder = cache_folder().absolute()
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise cs.Error(f"{folder} cannot be written, so every process will compile again; set CONVSMITH_CACHE")
    return str(folder)


def _convolution() -> str:
    x = np.ones((1, 8, 4, 4), np.float16)
    if not (cs.conv2d(x, x) == x.size).all():
        raise cs.DeviceError("a test convolution gave a wrong result; this is a bug, please report it")
    return f"a test ran on {cs.explain(cs.conv2d, x, x).device}"


_CHECKS: dict[str, Callable[[], str]] = {
    "driver": _driver,
    "gpu": _gpus,
    "nvrtc": _nvrtc,
    "emulator": lambda: host_compiler()[1].splitlines()[0],
    "cache": _cache,
    "convolution": _convolution,
}


def doctor(json: Json = False) -> None:
    """Check the GPU, the driver and NVRTC, and say what to install. It fails only if no convolution can run."""
    findings = {}
    for name, check in _CHECKS.items():
        try:
            findings[name] = {"ok": True, "detail": check()}
        except cs.Error as error:
            findings[name] = {"ok": False, "detail": str(error)}
    if json:
        print_json({"version": cs.__version__, **findings})
    else:
        print(f"convsmith {cs.__version__}")
        for name, finding in findings.items():
            print(f"{name:12} {'ok' if finding['ok'] else 'no':3} {finding['detail']}")
    if not findings["convolution"]["ok"]:
        raise typer.Exit(1)
