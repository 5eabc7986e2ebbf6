"""The CUDA driver: finding it, and turning its status codes into errors that say what to do."""

import ctypes
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, cast

from convsmith.errors import DeviceError
from convsmith.runtime.driver_calls import DriverCalls, StatusCalls
from convsmith.runtime.nvrtc import INSTALL_HINT

_NOT_INITIALIZED, _STUB_LIBRARY, _NO_DEVICE = 3, 34, 100
_USE_THE_CPU = "or run on the CPU with CONVSMITH_DEVICE=cpu"
_RESTART = "A kernel of this process has faulted, so CUDA cannot be used again until the process restarts."
OLD_DRIVER = "Upgrade the driver, or install convsmith's 'cu12' extra in place of 'cu13'."
# CUDA 13 dropped the suffix from the functions whose last version became the only one.
_NAMES_IN_CUDA_12 = {
    "cuGraphAddDependencies": "cuGraphAddDependencies_v2",
    "cuStreamGetCaptureInfo": "cuStreamGetCaptureInfo_v3",
    "cuStreamUpdateCaptureDependencies": "cuStreamUpdateCaptureDependencies_v2",
}
_ADVICE = {
    "OUT_OF_MEMORY": "Free some GPU memory, or use a smaller batch.",
    "ILLEGAL_ADDRESS": _RESTART,
    "MISALIGNED_ADDRESS": _RESTART,
    "ILLEGAL_INSTRUCTION": _RESTART,
    "LAUNCH_FAILED": _RESTART,
    "UNSUPPORTED_PTX_VERSION": "Building for an older GPU needs a driver as new as NVRTC: upgrade it, or unset arch.",
    "INVALID_IMAGE": f"The kernel was built by a CUDA newer than the driver. {OLD_DRIVER}",
    "CALL_REQUIRES_NEWER_DRIVER": OLD_DRIVER,
    "INVALID_HANDLE": "Check that the stream still exists and belongs to the arrays' GPU.",
    "STREAM_CAPTURE_IMPLICIT": "Another stream is being captured: pass it as cs.options(stream=...).",
    "NOT_INITIALIZED": "CUDA does not survive a fork: start worker processes with the 'spawn' method.",
}


def _load_driver() -> Any:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


@cache
def absence() -> str | None:
    """Why there is no GPU, if there is none. One that is present but unusable raises."""
    try:
        status = _load_driver().cuInit(0)
    except OSError as error:
        if Path("/dev/nvidia0").exists():
            raise DeviceError(f"there is a GPU, but no driver library ({error}); install it, {_USE_THE_CPU}") from None
        return "no NVIDIA driver is installed"
    if status in (_NO_DEVICE, _STUB_LIBRARY):
        return "the NVIDIA driver sees no GPU (is CUDA_VISIBLE_DEVICES set?)"
    if status:
        hint = f". {_ADVICE['NOT_INITIALIZED']}" if status == _NOT_INITIALIZED else ""
        raise DeviceError(f"the NVIDIA driver did not start (error {status}); check nvidia-smi, {_USE_THE_CPU}{hint}")
    return None


def _load_bindings() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise DeviceError(f"there is a GPU, but cuda-bindings is missing; {INSTALL_HINT}, {_USE_THE_CPU}") from error
    return driver


@cache
def api() -> Any:
    """cuda-bindings' driver module, once it is known that there is a GPU. Take its types here, and calls from `cu`."""
    if reason := absence():
        raise DeviceError(
            f"no GPU can be used: {reason}. Install the driver from nvidia.com if there is one, {_USE_THE_CPU}"
        )
    bindings = _load_bindings()
    _load_driver().cuDriverGetVersion(ctypes.pointer(supported := ctypes.c_int()))
    if supported.value // 1000 < (needed := bindings.CUDA_VERSION // 1000):
        raise DeviceError(
            f"the driver supports CUDA {version_name(supported.value)}, and cuda-bindings needs {needed}. {OLD_DRIVER}"
        )
    return bindings


def unchecked() -> StatusCalls:
    return cast(StatusCalls, api())


def failure(status: Any, action: str) -> DeviceError:
    advice = _ADVICE.get(status.name.removeprefix("CUDA_ERROR_"), "`convsmith doctor` checks the installation.")
    return DeviceError(f"{action} failed with {status.name}. {advice}")


class _Checked:
    """Each attribute calls the driver function of its name, raises if that fails, and returns its results."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        older = _NAMES_IN_CUDA_12.get(name)

        def call(*arguments: Any) -> Any:
            bindings = api()
            status, *results = getattr(bindings, older if older and bindings.CUDA_VERSION < 13000 else name)(*arguments)
            if status:
                raise failure(status, name)
            return results[0] if len(results) == 1 else tuple(results) or None

        setattr(self, name, call)
        return call


cu = cast(DriverCalls, _Checked())


@cache
def version() -> int:
    """The newest CUDA that the driver supports, as 13010 for 13.1."""
    return cu.cuDriverGetVersion()


def version_name(number: int) -> str:
    return f"{number // 1000}.{number % 1000 // 10}"
