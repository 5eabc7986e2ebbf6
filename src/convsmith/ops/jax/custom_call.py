"""One convolution as a custom call of XLA's, which launches its program on XLA's stream and in XLA's memory."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import numpy as np

from convsmith.errors import DeviceError
from convsmith.execute.executable import Executable, prepare, program_for
from convsmith.execute.route import Residence, route
from convsmith.ops.arguments import Statement, state
from convsmith.ops.directions import Settings
from convsmith.ops.jax.ffi import handler
from convsmith.ops.launch import array_names
from convsmith.runtime.arrays.library import ArrayInfo
from convsmith.runtime.gpu import ordinal_holding
from convsmith.runtime.store import key_of
from convsmith.settings import Options
from convsmith.spec.conv import OUTPUT, ConvProblem
from convsmith.spec.dtype import CONV_TYPES, as_dtype
from convsmith.spec.expression import Expression
from convsmith.spec.tensor import WIDEST_ACCESS_BYTES, TensorSpec, dense_strides

_TARGET = "convsmith_convolution"


@dataclass
class _Registered:
    """XLA chooses the device only when the call runs."""

    problem: ConvProblem
    scalars: tuple[float, ...]
    options: Options
    workspace_bytes: int = 0  # that XLA provides on a GPU
    executables: dict[int | None, Executable] = field(default_factory=dict)

    def on(self, gpu: int | None, stream: int = 0) -> Executable:
        if gpu not in self.executables:
            way, problem = route(self.options, Residence(gpu)), self.problem
            program = program_for(problem, way)
            self.executables[gpu] = prepare(program, problem.tensors, way, self.options, self.scalars, stream)
        return self.executables[gpu]


# By a digest of the call. Nothing tells us when XLA has dropped the last computation that holds one.
_registered: dict[int, _Registered] = {}


def _run(key: int, buffers: list[int], stream: int, is_on_gpu: bool) -> None:
    if (call := _registered.get(key)) is None:
        raise DeviceError("this computation was traced in another process; trace it again here")
    *addresses, result, workspace = buffers
    addresses.insert(OUTPUT, result)
    if any(address % WIDEST_ACCESS_BYTES for address in addresses):
        raise DeviceError(f"XLA passed a buffer that is not aligned to {WIDEST_ACCESS_BYTES} bytes")
    executable = call.on(ordinal_holding(result) if is_on_gpu else None, stream)
    if not is_on_gpu:
        workspace = (scratch := np.empty(executable.workspace_bytes, np.uint8)).ctypes.data  # noqa: F841
    elif executable.workspace_bytes > call.workspace_bytes:
        raise DeviceError("this GPU needs more workspace than JAX's first one, for which the call was traced")
    executable.run([*addresses, workspace], call.scalars, stream)


HANDLERS = {name: handler(partial(_run, is_on_gpu=name != "cpu"), name != "cpu") for name in ("cpu", "CUDA")}
for _platform, _handler in HANDLERS.items():
    jax.ffi.register_ffi_target(_TARGET, jax.ffi.pycapsule(_handler), platform=_platform)


def statement_of(settings: Settings, arrays: Sequence[Any], has_bias: bool, expression: Expression) -> Statement:
    """Checks the arguments. XLA's arrays are row-major, and so is the result."""
    names = array_names(settings, len(arrays), has_bias, False)
    infos = {
        name: ArrayInfo(TensorSpec.dense(array.shape, as_dtype(array.dtype, name, CONV_TYPES)), None)
        for name, array in zip(names, arrays, strict=True)
    }
    result = state(settings, infos, expression).result
    return state(
        settings, {**infos, "out": ArrayInfo(replace(result, strides=dense_strides(result.shape)), None)}, expression
    )


def _first_gpu() -> int | None:
    device = jax.local_devices()[0]
    return int(device.local_hardware_id) if device.platform == "gpu" else None


def custom_call(statement: Statement, scalars: tuple[float, ...], options: Options, arrays: Sequence[Any]) -> Any:
    """Its kernels are chosen, tuned and compiled now, for JAX's first device. The workspace is a second result."""
    result, key = statement.result, int(key_of(repr((statement.problem, scalars, options)))[:15], 16)
    if not result.size:
        return jax.numpy.zeros(result.shape, result.dtype.numpy)
    call = _registered.setdefault(key, _Registered(statement.problem, scalars, options))
    if (gpu := _first_gpu()) is None:
        call.on(None)
    elif options.device not in ("cpu", "emulator"):
        call.workspace_bytes = call.on(gpu).workspace_bytes
    shapes = [(result.shape, result.dtype.numpy), ((call.workspace_bytes,), np.uint8)]
    return jax.ffi.ffi_call(_TARGET, [jax.ShapeDtypeStruct(*each) for each in shapes])(*arrays, call=np.int64(key))[0]
