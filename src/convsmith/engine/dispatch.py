"""Carries a call of an engine from its arrays to a build, and makes its results."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from convsmith.engine.build import Build, Request
from convsmith.engine.program_cache import ProgramCache
from convsmith.engine.runners.cuda_graph import GpuRunner
from convsmith.errors import DeviceError, InvalidProblem
from convsmith.execute.copies import fetched, run_through_copies
from convsmith.graph.model import Port
from convsmith.runtime import driver
from convsmith.runtime.arrays import LIBRARIES, library_of
from convsmith.runtime.arrays.library import Allocator, ArrayInfo, Library, Signature
from convsmith.runtime.arrays.lifetimes import hold_until_done
from convsmith.runtime.arrays.symbol import Symbols
from convsmith.runtime.gpu import gpu_at
from convsmith.runtime.overlap import overlaps_itself, share_elements
from convsmith.settings import NO_STREAM, Stream, current_options
from convsmith.spec.dtype import ALL_TYPES, DType
from convsmith.spec.tensor import TensorSpec

# What to do with a build, the addresses of its inputs and outputs on its device, and a stream.
Action = Callable[[Build, Sequence[int], int], None]
_MAX_READY, _MAX_INTERPRETED = 256, 1024


def on_the_host(array: Any, name: str, chosen_stream: int | None = None) -> Any:
    """A NumPy copy of any library's array, as it is after the work on the stream that a call would use.

    What is broadcast in the array stays so.
    """
    library, held = library_of(array, name), list[Any]()
    if isinstance(library, Symbols):
        raise InvalidProblem(f"{name} is a symbol, but its values are needed")
    chosen_stream = current_options()[1] if chosen_stream is None else chosen_stream
    stream = library.current_stream(array) if chosen_stream is None else chosen_stream
    signature, address = library.describe(array, stream, held)
    info = _interpreted(library, signature, name)
    stored = tuple(
        size if stride else min(size, 1) for size, stride in zip(info.spec.shape, info.spec.strides, strict=True)
    )
    copy = fetched(address, replace(info.spec, shape=stored), None if info.gpu is None else gpu_at(info.gpu), stream)
    return copy if stored == info.spec.shape else np.broadcast_to(copy, info.spec.shape)


def info_of(array: Any, name: str) -> ArrayInfo:
    library = library_of(array, name)
    return _interpreted(library, library.describe(array, 0, [])[0], name)


@lru_cache(maxsize=_MAX_INTERPRETED)
def _interpreted(library: Library, signature: Signature, name: str) -> ArrayInfo:
    """An engine that runs in segments asks about each array between them, at every call."""
    return library.interpret(signature, name, ALL_TYPES)


def in_order(ports: Sequence[Port], given: Sequence[Any], named: Mapping[str, Any], what: str) -> list[Any]:
    """One entry for each port, with None where nothing is given."""
    names = [port.name for port in ports]
    listing = f"the engine's {what}s are {'; '.join(map(str, ports)) or 'none'}"
    if len(given) > len(names):
        raise InvalidProblem(f"{len(given)} {what}s are given, but {listing}")
    for name in named:
        if name not in names[len(given) :]:
            raise InvalidProblem(f"{what} {name!r} is {'given twice' if name in names else 'unknown'}; {listing}")
    return [*given, *(named.get(name) for name in names[len(given) :])]


@dataclass(frozen=True)
class _Ready:
    build: Build
    given: tuple[TensorSpec, ...]  # the inputs and the outputs, as they lie with the caller
    allocators: tuple[Allocator, ...]
    copies: bool  # between the host and the GPU


class Caller:
    def __init__(
        self, programs: ProgramCache, inputs: Sequence[Port], outputs: Sequence[Port], stream: Stream = NO_STREAM
    ) -> None:
        self._stream = stream
        self._programs, self.inputs, self._outputs = programs, inputs, outputs
        shaping = programs.network.models[0].shaping_inputs()
        self._shaping = [(index, port.name) for index, port in enumerate(inputs) if port.name in shaping]
        updates, positions = programs.network.models[0].updates, {port.name: n for n, port in enumerate(inputs)}
        self._updates = {n: positions[updates[port.name]] for n, port in enumerate(outputs) if port.name in updates}
        self._ready: dict[tuple[Any, ...], _Ready] = {}
        self._captured: list[Any] = []  # arenas that a caller's graph may still use

    def forget_builds(self) -> None:
        self._ready = {}

    def request(self, arrays: Sequence[Any], outs: Sequence[Any] = ()) -> Request:
        """Checks the arrays, which may be symbols."""
        infos = [info_of(array, f"input {port.name!r}") for port, array in zip(self.inputs, arrays, strict=True)]
        for port, info in zip(self.inputs, infos, strict=True):
            if info.spec.dtype.name != port.dtype:
                advice = "convert it" if info.spec.dtype.is_integer else "convert it, or compile with io_dtype"
                raise InvalidProblem(
                    f"input {port.name!r} has type {info.spec.dtype}, but the engine takes {port}; {advice}"
                )
        filled = [
            None if out is None else self._checked_out(out, port)
            for port, out in zip(self._outputs, outs, strict=False)
        ]
        real = [
            info
            for array, info in zip([*arrays, *outs], [*infos, *filled], strict=True)
            if info and not isinstance(LIBRARIES[type(array)], Symbols)
        ]
        gpu = self._programs.route.gpu
        places = {info.gpu for info in real}
        if len(places) > 1 or not places <= {None, gpu and gpu.ordinal}:
            raise InvalidProblem(
                f"the arrays are on {' and '.join(sorted({info.place for info in real}))}, and the engine is on "
                f"{self._programs.route.device}; they must all be on its device, or all on the host"
            )
        copies = places == {None} and self._programs.route.device.startswith("cuda")

        def on_device(spec: TensorSpec) -> TensorSpec:
            return (TensorSpec.dense(spec.shape, spec.dtype) if copies else spec).canonical()

        outputs = tuple(on_device(info.spec) if info else None for info in filled)
        return Request(
            tuple(on_device(info.spec) for info in infos), outputs if any(outputs) else (), self._values(arrays)
        )

    def _values(self, arrays: Sequence[Any]) -> tuple[tuple[str, bytes], ...]:
        stream = self.chosen_stream()
        return tuple((name, on_the_host(arrays[i], f"input {name!r}", stream).tobytes()) for i, name in self._shaping)

    def chosen_stream(self) -> int | None:
        """That of the options in force, or else of those that the engine was made under."""
        stream = current_options()[1]
        return self._stream[0] if stream is None else stream

    @staticmethod
    def _checked_out(out: Any, port: Port) -> ArrayInfo:
        info = info_of(out, f"out for {port.name!r}")
        if not info.writable or overlaps_itself(info.spec):
            raise InvalidProblem(f"out for {port.name!r} ({info.spec}) is read-only or overlaps itself")
        return info

    def call(self, arrays: Sequence[Any], outs: Sequence[Any], action: Action | None = None) -> tuple[Build, list[Any]]:
        """`outs` is empty, or has an array or None for each output."""
        chosen_stream, first = self.chosen_stream(), arrays[0] if arrays else np.empty(0)
        library = LIBRARIES.get(type(first)) or library_of(first, "the first input")
        stream = library.current_stream(first) if chosen_stream is None else chosen_stream
        signatures: list[Signature | None] = []
        addresses: list[int] = []
        held: list[Any] = []
        for array in (*arrays, *outs):
            adapter = None if array is None else LIBRARIES.get(type(array)) or library_of(array, "an argument")
            signature, address = adapter.describe(array, stream, held) if adapter else (None, 0)
            signatures.append(signature)
            addresses.append(address)
        key = (*signatures, self._values(arrays)) if self._shaping else tuple(signatures)
        ready = self._ready.get(key) or self._prepare(key, library, arrays, outs, stream)

        results, count = [], len(arrays)
        for index, allocate in enumerate(ready.allocators):
            if outs and outs[index] is not None:
                results.append(outs[index])
            else:
                over = self._updates.get(index)
                result, address = allocate(chosen_stream) if over is None else (arrays[over], addresses[over])
                addresses[count + index : count + index + 1] = [address]
                results.append(result)
        if outs:
            self._check_aliasing(ready.given, addresses, count)
        self._run(ready, library, addresses, stream, chosen_stream, action)
        if held and (gpu := self._programs.route.gpu) and not ready.copies:
            hold_until_done(gpu, stream, held)
        for index, result in enumerate(results):
            if outs and outs[index] is not None:
                LIBRARIES[type(result)].note_write(result, held)
            else:
                results[index] = library.present(result)
        return ready.build, results

    def _prepare(
        self, key: tuple[Any, ...], library: Library, arrays: Sequence[Any], outs: Sequence[Any], stream: int
    ) -> _Ready:
        route, known = self._programs.route, self._ready  # if new weights arrive meanwhile, that table is dropped
        if any(isinstance(LIBRARIES.get(type(array)), Symbols) for array in (*arrays, *outs)):
            raise InvalidProblem("an argument is a symbol, which has no data; symbols are for compile and explain")
        if route.device == "cuda" and route.target:
            reason = driver.absence() or "the GPU here is older"
            raise DeviceError(
                f"this engine is built for {route.target.arch}, but {reason}; save it, or use device='emulator'"
            )
        request = self.request(arrays, outs)
        place = info_of(arrays[0], "the first input").gpu if arrays else None
        with route.gpu.planning_for(stream) if route.gpu else nullcontext():
            build, final = self._programs.get(request, may_tune=not (route.gpu and route.gpu.is_capturing(stream)))
        outputs = [
            spec if out is None else info_of(out, "out").spec
            for spec, out in zip(build.outputs, outs or [None] * len(build.outputs), strict=True)
        ]
        inputs = [info_of(array, "an input").spec for array in arrays]
        given = (*inputs, *(inputs[self._updates[n]] if n in self._updates else s for n, s in enumerate(outputs)))
        allocators = tuple(library.allocator(spec, place) for spec in build.outputs)
        ready = _Ready(build, given, allocators, route.gpu is not None and place is None)
        if final:
            if len(known) >= _MAX_READY:
                known.clear()
            known[key] = ready
        return ready

    def _check_aliasing(self, specs: Sequence[TensorSpec], addresses: Sequence[int], first_output: int) -> None:
        names = [port.name for port in (*self.inputs, *self._outputs)]
        for index in range(first_output, len(specs)):
            for other in range(index):
                if share_elements(addresses[index], specs[index], addresses[other], specs[other]):
                    raise InvalidProblem(
                        f"out for {names[index]!r} shares elements with {names[other]!r}; write to another array"
                    )

    def _run(
        self,
        ready: _Ready,
        library: Library,
        addresses: list[int],
        stream: int,
        chosen_stream: int | None,
        action: Action | None,
    ) -> None:
        build, runner, gpu = ready.build, self._programs.runner, self._programs.route.gpu
        act = action or runner.run
        if gpu and ready.copies:
            given = [spec.canonical() for spec in ready.given]
            on_gpu, written = build.program.tensors, build.program.written
            launch = lambda buffers, _, stream: act(build, buffers[:-1], stream)  # noqa: E731
            run_through_copies(gpu, given, [s.canonical() for s in on_gpu], written, 0, launch, addresses, (), stream)
        elif gpu and isinstance(runner, GpuRunner) and gpu.is_capturing(stream):
            if action:
                raise InvalidProblem("the stream is being captured, so nothing on it can be timed or read")
            arena, address = library.allocator(
                TensorSpec.dense([build.program.workspace_bytes], DType.uint8), gpu.ordinal
            )(chosen_stream)
            if not library.reserves_for_graphs:
                self._captured.append(arena)
            runner.capture(build, addresses, stream, address)
        else:
            act(build, addresses, stream)
