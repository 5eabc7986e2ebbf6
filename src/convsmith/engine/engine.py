"""The public face of a compiled network."""

import io
from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from convsmith.engine.accuracy_check import Drift, first_drift
from convsmith.engine.arguments import Arguments
from convsmith.engine.build import Build
from convsmith.engine.dims import Dim
from convsmith.engine.dispatch import Caller, in_order, on_the_host
from convsmith.engine.network import nested
from convsmith.engine.program_cache import ProgramCache
from convsmith.engine.report import Built, EngineReport, Profile
from convsmith.engine.segments import Part, Segments
from convsmith.engine.serialize.load import Parcel, bound
from convsmith.engine.serialize.read import read
from convsmith.engine.serialize.write import write
from convsmith.errors import InvalidProblem, printable
from convsmith.graph.model import Port
from convsmith.graph.segments import segments_of
from convsmith.runtime.locks import ProcessLock
from convsmith.runtime.whole_files import refuse_to_replace, whole_file
from convsmith.settings import NO_STREAM, Stream, current_options, current_stream
from convsmith.spec.dtype import DType
from convsmith.spec.sizes import typical

_MAX_FORMS = 16  # of calls other than the examples', each of which holds the weights again


class Engine:
    """A network that is ready to run; `compile` and `load` make one. Any number of threads may call it.

    It pickles as its file would hold it, and binds to the GPU of the process that then uses it.

    Attributes:
        inputs: each with a `name`, a `shape` and a `dtype`. An open size is None or a name.
        outputs: likewise.
        device: "cpu", "emulator" or "cuda:N"; "cuda" if it is built for a GPU that is not at hand.
    """

    def __init__(self, programs: ProgramCache, stream: Stream = NO_STREAM) -> None:
        def at_the_edge(port: Port) -> Port:
            return port._replace(dtype=programs.types.at_the_edge(DType[port.dtype]).name)

        self.device = programs.route.device
        self.inputs = [at_the_edge(port) for port in programs.network.inputs]
        self.outputs = [at_the_edge(port) for port in programs.network.outputs]
        self._programs, self._caller = programs, Caller(programs, self.inputs, self.outputs, stream)
        self._stream, self._names = stream, {port.name for port in self.inputs}
        self._is_flat = not programs.network.arguments or programs.network.arguments.is_flat
        self._others: dict[Any, Engine] = {}  # for calls of other forms, the most recent last
        # An engine from an earlier release may hold builds that read a whole input on the host instead.
        has_waits = not programs.requests and segments_of(programs.network.models[0])
        self._segments = Segments(programs, stream) if has_waits else None

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, ports)) for ports in (self.inputs, self.outputs))
        return printable(f"<convsmith.Engine on {self.device}: ({inputs}) -> ({outputs})>")

    def __call__(self, /, *inputs: Any, out: Any = None, **named: Any) -> Any:
        """Run on the arguments that the module takes, or on inputs by position, by name, or as one mapping of names.

        One output comes back as an array, and several as a tuple, or as the original module nests them. They are new
        arrays of the first input's kind, unless `out` gives an array, a sequence or a mapping of names to fill.
        """
        engine, arrays = self._resolved(inputs, named)
        outs: Sequence[Any] = ()
        if isinstance(out, Mapping):
            outs = in_order(engine.outputs, (), out, "output")
        elif out is not None:
            outs = in_order(engine.outputs, out if isinstance(out, list | tuple) else [out], {}, "output")
        structure, results = engine._run(arrays, outs)
        if structure is None:
            return results[0] if len(results) == 1 else tuple(results)
        return nest(results) if (nest := engine._programs.network.nest) else nested(structure, results)

    def flat_outputs(self, /, *inputs: Any, **named: Any) -> list[Any]:
        """Run, and return one array for each of `outputs`, however the model nests them."""
        engine, arrays = self._resolved(inputs, named)
        return engine._run(arrays, ())[1]

    def _run(self, arrays: Sequence[Any], outs: Sequence[Any]) -> tuple[Any, list[Any]]:
        if self._segments:
            return None, self._segments.call(arrays, outs)
        build, results = self._caller.call(arrays, outs)
        return build.structure, results

    @property
    def shapes(self) -> list[list[tuple[int, ...]]]:
        """Those of the inputs, for each build so far. A class of sizes gives those that its kernels were chosen for."""
        requests = list(self._programs.requests)
        return [[tuple(map(typical, spec.shape)) for spec in request.inputs] for request in requests]

    @property
    def dims(self) -> dict[str, Dim]:
        """The ranges of the open sizes that have one, by their names in `inputs`."""
        ranges = self._programs.network.ranges
        return {r.name: Dim(r.name, min=r.least, max=r.most, opt=r.typical, step=r.step) for r in ranges}

    def _resolved(self, given: Sequence[Any], named: Mapping[str, Any]) -> tuple["Engine", Sequence[Any]]:
        """The engine for a call of this form, and an array for each of its inputs."""
        arguments = self._programs.network.arguments
        is_mapping = len(given) == 1 and isinstance(given[0], dict)
        if is_mapping and (self._is_flat or given[0].keys() | named.keys() == self._names):
            return self, self._arrays((), {**given[0], **named})
        if not arguments or (self._is_flat and len(given) <= len(self.inputs) and named.keys() <= self._names):
            return self, self._arrays(given, named)
        call, arrays = arguments.for_call(given, named)
        engine = self if call.form == arguments.form else self._for_call(call, given, named)
        return engine, [arrays[port.name] for port in engine.inputs]

    def _arrays(self, given: Sequence[Any], named: Mapping[str, Any]) -> Sequence[Any]:
        if named or len(given) != len(self.inputs):
            given = in_order(self.inputs, given, named, "input")
        for port, array in zip(self.inputs, given, strict=True):
            if array is None:
                raise InvalidProblem(
                    f"input {port.name!r} is missing; the engine takes {'; '.join(map(str, self.inputs))}"
                )
        return [np.asarray(array) if isinstance(array, np.generic) else array for array in given]

    def _for_call(self, call: Arguments, given: Sequence[Any], named: Mapping[str, Any]) -> "Engine":
        programs, key = self._programs, frozenset(call.form.items())
        with programs.lock():
            if (engine := self._others.pop(key, None)) is None:
                network = programs.network
                assert network.arguments is not None
                if network.for_call is None or programs.types.ranges:
                    why = "was calibrated" if network.for_call else "was loaded"
                    raise InvalidProblem(
                        f"{network.arguments.difference(call)}. An engine that {why} cannot be traced again; "
                        "compile the model with these arguments"
                    )
                other = network.for_call(given, named).with_weights(network.new_weights)
                engine = Engine(ProgramCache(other, programs.types, programs.route, programs.options), self._stream)
            self._others[key] = engine
            if len(self._others) > _MAX_FORMS:
                del self._others[next(iter(self._others))]
            return engine

    def _parts(self, inputs: Sequence[Any], named: Mapping[str, Any]) -> Iterable[Part]:
        """The whole model, or each segment in turn."""
        engine, arrays = self._resolved(inputs, named)
        if engine._segments:
            return engine._segments.walk(arrays, (), {})
        return [Part(engine._programs, engine._caller, arrays)]

    def prepare(self, /, *inputs: Any, **named: Any) -> None:
        """Build for these inputs, which may be symbols, ahead of the first call with them or of `save`."""
        if self.inputs and not inputs and not named:
            self._latest()
            return
        for part in self._parts(inputs, named):
            request = part.caller.request(part.arrays)
            if part.programs.network.ranges:
                part.programs.cover(request)
            part.programs.get(request)

    def update_weights(self, weights: Mapping[str, Any]) -> None:
        """Replace some or all weights, by the names of the module's `state_dict` or of the ONNX model's initialisers.

        They are copied, folded and packed again. An error changes nothing, and a call on another thread sees either
        all the old weights or all the new. An 8-bit engine keeps the ranges that it was calibrated with.
        """
        if not isinstance(weights, Mapping) or not all(isinstance(name, str) for name in weights):
            raise InvalidProblem("weights must map names to arrays, as model.state_dict() does")
        copies = {}
        for name, array in weights.items():
            array = np.asarray(array) if isinstance(array, np.generic) else array
            array = array.detach() if hasattr(array, "detach") else array
            copies[name] = on_the_host(array, f"the weight {name!r}", self._caller.chosen_stream())
        self._programs.update(copies)
        self._caller.forget_builds()
        with self._programs.lock():
            self._segments = self._segments and Segments(self._programs, self._stream)
            for other in self._others.values():
                other.update_weights(copies)

    def _latest(self) -> list[Built]:
        """The builds for the inputs that were built for last, each with the waits that follow it."""
        if self._programs.latest is None and (example := self._programs.typical_request()):
            self._programs.get(example)
        if self._segments and self._segments.latest:
            return self._segments.latest
        if self._programs.latest is None:
            raise InvalidProblem(
                f"the engine is not built for any inputs yet ({'; '.join(map(str, self.inputs))}); "
                "pass arrays or symbols, or give shapes to cs.compile"
            )
        return [Built(self._programs.latest, self._programs.network, {})]

    def explain(self, /, *inputs: Any, **named: Any) -> EngineReport:
        """Every step and launch for these inputs, which may be symbols; by default, for those built for last."""
        if self.inputs and not inputs and not named:
            return EngineReport.of(self._place(), self.inputs, self.outputs, self._latest())
        engine = self._resolved(inputs, named)[0]
        builds = [part.built() for part in self._parts(inputs, named)]
        return EngineReport.of(self._place(), engine.inputs, engine.outputs, builds)

    def _place(self) -> str:
        target = self._programs.route.target
        return f"{self.device}, {target.arch} ({target.model})" if target else self.device

    def profile(self, /, *inputs: Any, **named: Any) -> Profile:
        """Time each step on these inputs. The result prints as a table, and its `save` writes a Chrome trace."""
        profiles: list[Profile] = []
        for part in self._parts(inputs, named):

            def measure(build: Build, ports: Sequence[int], stream: int, part: Part = part) -> None:
                profiles.append(Profile.of(self._place(), build, *part.programs.runner.time(build, ports, stream)))

            part.caller.call(part.arrays, (), measure)
        return Profile(self._place(), [s for each in profiles for s in each.steps], sum(p.time_us for p in profiles))

    def check(self, /, *inputs: Any, **named: Any) -> Drift:
        """Compare each step with the CPU's in float32. The result names the first node that overflows or drifts."""
        drifts = [first_drift(p.programs, p.caller, p.caller.inputs, p.arrays) for p in self._parts(inputs, named)]
        return next((drift for drift in drifts if not drift.ok), None) or max(drifts, key=lambda drift: drift.error)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the model, and the compiled programs for the inputs that it has met, whole or not at all."""
        refuse_to_replace(Path(path), self._programs.network.models[0].files)
        with whole_file(Path(path)) as file:
            self._write(file)

    def _write(self, file: BinaryIO) -> None:
        with self._programs.lock():
            write(file, self._programs)

    def __reduce__(self) -> tuple[Any, ...]:
        self._write(file := io.BytesIO())
        return _Arrived, (Parcel.of(self._programs, file.getvalue()),)


class _Arrived(Engine):
    """An unpickled engine. It binds at its first use, since a worker may choose its GPU after it gets its arguments."""

    def __init__(self, parcel: Parcel) -> None:
        self._parcel: Parcel | None = parcel
        self._binding = ProcessLock()

    def __getattr__(self, name: str) -> Any:
        if name not in ("_parcel", "_binding") and not name.startswith("__"):
            with self._binding():
                if self._parcel:
                    super().__init__(self._parcel.opened(current_options()[0]))
                    self._parcel = None
        return object.__getattribute__(self, name)

    def __reduce__(self) -> tuple[Any, ...]:
        parcel = self._parcel
        return (_Arrived, (parcel,)) if parcel else super().__reduce__()


def load(path: str | PathLike[str], rebuild: bool = True) -> Engine:
    """Open an engine that `Engine.save` or `convsmith build` wrote, under the options in force.

    The file holds GPU code: trust it as you would an executable. On the architecture that it was built for, its saved
    shapes need no compiler. For anything else it compiles what it lacks, or with `rebuild=False` raises a ModelError.
    """
    return Engine(bound(Path(path), read(Path(path)), current_options()[0], rebuild), current_stream())
