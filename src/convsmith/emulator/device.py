"""Runs programs in the emulator. Its buffers are the caller's own host arrays."""

import ctypes
import math
import os
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from convsmith.emulator import build
from convsmith.errors import DeviceError, InvalidProblem, Unsupported
from convsmith.program.binding import BoundParameters
from convsmith.program.launch import KernelSpec
from convsmith.program.parameters import MAP_ALIGNMENT_BYTES, MAX_BLOCK_BYTES
from convsmith.program.program import Launcher, Program, Step
from convsmith.program.tensor_map import Im2col, TensorMap
from convsmith.runtime.compile_pool import compile_all
from convsmith.runtime.locks import ProcessLock
from convsmith.spec.target import Feature, Target
from convsmith.spec.tensor import TensorSpec

MAX_MULTIPLY_ADDS = 4 * 10**9  # about a minute for the slowest family
SEED_VARIABLE = "CONVSMITH_EMULATOR_SEED"
_MAX_GRID, _MAX_THREADS, _MAX_CLUSTER = (2**31 - 1, 65535, 65535), 1024, 8

_one_at_a_time = ProcessLock()


# These mirror the structures of native/machine.hpp.
class Buffer(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_uint64) for name in ("lowest", "span_bytes", "mask", "writable", "fixed", "read", "written")
    )


class _Launch(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_uint64) for name in ("kernel", "parameters", "buffers", "parameter_bytes", "buffer_count")),
        *((name, ctypes.c_uint64 * 3) for name in ("grid", "cluster")),
        *((name, ctypes.c_uint64) for name in ("threads", "shared_bytes", "dependent", "seed")),
    )


class Geometry(NamedTuple):
    grid: tuple[int, int, int]
    cluster: tuple[int, int, int]
    threads: int
    shared_bytes: int
    dependent: bool

    @classmethod
    def of(cls, spec: KernelSpec) -> "Geometry":
        return cls(spec.grid, spec.cluster, spec.threads, spec.shared_bytes, spec.dependent)


class _Parameters(BoundParameters):
    def _encode_map(self, recipe: TensorMap, address: int, location: int) -> tuple[TensorMap, int]:
        self._move_map((recipe, location), address)
        return recipe, location

    def _move_map(self, handle: tuple[TensorMap, int], address: int) -> None:
        recipe, location = handle
        encoded = encoded_map(recipe, address)
        ctypes.memmove(location, encoded, len(encoded))


def _check(program: Program, target: Target) -> None:
    """Refuses a step that would take too long, or a launch that the GPU would refuse."""
    for step in program.steps:
        if (work := sum(spec.multiply_adds for spec in step.launches)) > MAX_MULTIPLY_ADDS:
            raise Unsupported(
                f"this problem takes {work:.1e} multiply-adds, which is too large to emulate in reasonable time "
                f"(the limit is {MAX_MULTIPLY_ADDS:.0e}); use a smaller batch or image, or device='cpu'"
            )
    for spec in program.launches:
        if broken := _broken_limit(spec, target):
            raise DeviceError(f"{spec.name} cannot be launched on {target.arch}: {broken}")


def compile_ahead(program: Program, target: Target) -> None:
    """Builds a long program's kernels in parallel, so that `load` finds them in the cache."""
    _check(program, target)
    build.runtime()
    compile_all(lambda spec: build.kernel_address(spec.name, spec.source, target), program.launches)


def load(program: Program, target: Target) -> Launcher:
    _check(program, target)
    entries = {spec.source: build.kernel_address(spec.name, spec.source, target) for spec in program.launches}

    def launch(addresses: Sequence[int], scalars: Sequence[float], stream: int) -> None:
        for step in program.steps:
            masks = [_mask(tensor) for tensor in step.tensors]  # which must outlive the launches
            buffers = _buffers(step, addresses, masks)
            for spec in step.launches:
                parameters = _Parameters(spec.parameters)
                parameters.bind(addresses, scalars)
                image = ctypes.string_at(parameters.location, parameters.size_bytes)
                if finding := run(entries[spec.source], Geometry.of(spec), image, buffers):
                    raise DeviceError(f"the emulator stopped {spec.name} ({target.arch}, seed {_seed()}): {finding}")

    return launch


def _buffers(step: Step, addresses: Sequence[int], masks: Sequence[Any]) -> list[Buffer]:
    """What the step's launches may touch: its own tensors, and its workspace, which is filled with NaN first."""
    buffers = [
        Buffer(
            address.among(addresses) + tensor.reach[0] * tensor.dtype.size_bytes,
            tensor.span_bytes,
            0 if mask is None else mask.ctypes.data,
            index in step.written,
            any(index in spec.early_reads for spec in step.launches),
        )
        for index, (address, tensor, mask) in enumerate(zip(step.addresses, step.tensors, masks, strict=True))
    ]
    if step.workspace_bytes:
        ctypes.memset(workspace := step.workspace.among(addresses), 0xFF, step.workspace_bytes)
        buffers.append(Buffer(workspace, step.workspace_bytes, 0, True))
    return buffers


def _seed() -> int:
    text = os.environ.get(SEED_VARIABLE) or "0"
    if not text.isdecimal():
        raise InvalidProblem(f"{SEED_VARIABLE} is {text!r}; it must be a whole number")
    return int(text)


def _broken_limit(spec: KernelSpec, target: Target) -> str | None:
    if spec.shared_bytes > target.shared_bytes_per_block:
        return (
            f"it asks for {spec.shared_bytes} bytes of shared memory, and the limit is {target.shared_bytes_per_block}"
        )
    if not 0 < spec.threads <= _MAX_THREADS or spec.threads % 32:
        return f"its block of {spec.threads} threads is not whole warps up to {_MAX_THREADS}"
    if not all(0 < size <= most for size, most in zip(spec.grid, _MAX_GRID, strict=True)):
        return f"its grid {spec.grid} is not within {_MAX_GRID}"
    most_blocks = _MAX_CLUSTER if target.has(Feature.CLUSTERS) else 1
    if math.prod(spec.cluster) > most_blocks or any(g % c for g, c in zip(spec.grid, spec.cluster, strict=True)):
        return f"its cluster {spec.cluster} must divide the grid {spec.grid}, and hold at most {most_blocks} blocks"
    if len(spec.parameters.image) > MAX_BLOCK_BYTES:
        return f"its parameters exceed {MAX_BLOCK_BYTES} bytes"
    violations = (recipe.why_unsupported() for _, recipe in spec.parameters.tensor_maps)
    return next(
        (f"a tensor map is invalid: {why_unsupported}" for why_unsupported in violations if why_unsupported), None
    )


def _mask(tensor: TensorSpec) -> Any:
    """Marks the bytes of the span that belong to the view. A dense view needs none."""
    if not tensor.size or tensor.strides == tensor.compacted().strides:
        return None
    size = tensor.dtype.size_bytes
    mask = np.zeros(tensor.span_bytes, np.uint8)
    strides = [stride * size for stride in tensor.strides]
    np.ndarray((*tensor.shape, size), np.uint8, mask, -tensor.reach[0] * size, (*strides, 1)).fill(1)
    return mask


def encoded_map(recipe: TensorMap, address: int) -> bytes:
    """As the Map of native/copies.cpp."""
    if address % 16:
        raise DeviceError(f"a tensor map's address {address:#x} is not a multiple of 16")
    walk = recipe.im2col or Im2col((), (), ())
    lists = ((recipe.sizes, 5), (recipe.strides_bytes, 4), (recipe.box, 5), (walk.lower, 3), (walk.upper, 3))
    shape = [entry for given, room in (*lists, (walk.steps, 3)) for entry in (*given, *[1] * (room - len(given)))]
    manner = (recipe.element_bytes, recipe.im2col is not None, recipe.row_bytes, recipe.rounds_to_tf32)
    return struct.pack("Q9q14h5h", address, *shape, len(recipe.sizes), *manner)


def run(entry: int, geometry: Geometry, parameters: bytes | bytearray, buffers: list[Buffer]) -> str:
    """Runs one launch, and returns its first finding. Each buffer then says whether it was read and written."""
    storage = ctypes.create_string_buffer(len(parameters) + MAP_ALIGNMENT_BYTES)
    aligned = ctypes.addressof(storage) + -ctypes.addressof(storage) % MAP_ALIGNMENT_BYTES
    ctypes.memmove(aligned, bytes(parameters), len(parameters))
    table = (Buffer * len(buffers))(*buffers)
    memory = (entry, aligned, ctypes.addressof(table), len(parameters), len(buffers))
    request = _Launch(*memory, *geometry, _seed())
    with _one_at_a_time():
        finding = str(build.runtime().emulator_run(ctypes.byref(request)).decode())
    buffers[:] = table
    return finding
