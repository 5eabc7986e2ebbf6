"""The public face of a compiled network."""

import io
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from convsmith.engine.accuracy_check import Drift, first_drift
from convsmith.engine.build import Build
from convsmith.engine.dims import Dim
from convsmith.engine.dispatch import Caller, in_order, on_the_host
from convsmith.engine.network import nested
from convsmith.engine.program_cache import ProgramCache
from convsmith.engine.report import EngineReport, Profile, StepReport
from convsmith.engine.serialize.load import Parcel, bound
from convsmith.engine.serialize.read import read
from convsmith.engine.serialize.write import write
from convsmith.errors import InvalidProblem, printable
from convsmith.graph.model import Port
from convsmith.graph.placement import layout_name
from convsmith.runtime.locks import ProcessLock
from convsmith.runtime.whole_files import refuse_to_replace, whole_file
from convsmith.settings import NO_STREAM, Stream, current_options, current_stream
from convsmith.spec.dtype import DType
from convsmith.spec.sizes import typical
from convsmith.spec.tensor import TensorSpec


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

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, ports)) for ports in (self.inputs, self.outputs))
        return printable(f"<convsmith.Engine on {self.device}: ({inputs}) -> ({outputs})>")

    def __call__(self, /, *inputs: Any, out: Any = None, **named: Any) -> Any:
        """Run on inputs given by position, by name, or as one mapping of names.

        One output comes back as an array, and several as a tuple, or as the original module nests them. They are new
        arrays of the first input's kind, unless `out` gives an array, a sequence or a mapping of names to fill.
        """
        outs: Sequence[Any] = ()
        if isinstance(out, Mapping):
            outs = in_order(self.outputs, (), out, "output")
        elif out is not None:
            outs = in_order(self.outputs, out if isinstance(out, list | tuple) else [out], {}, "output")
        build, results = self._caller.call(self._arrays(inputs, named), outs)
        if build.structure is None:
            return results[0] if len(results) == 1 else tuple(results)
        return nest(results) if (nest := self._programs.network.nest) else nested(build.structure, results)

    def flat_outputs(self, /, *inputs: Any, **named: Any) -> list[Any]:
        """Run, and return one array for each of `outputs`, however the model nests them."""
        return self._caller.call(self._arrays(inputs, named), ())[1]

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

    def _arrays(self, given: Sequence[Any], named: Mapping[str, Any]) -> Sequence[Any]:
        if len(given) == 1 and isinstance(by_name := given[0], dict):
            given, named = (), {**by_name, **named}
        if named or len(given) != len(self.inputs):
            given = in_order(self.inputs, given, named, "input")
        for port, array in zip(self.inputs, given, strict=True):
            if array is None:
                raise InvalidProblem(
                    f"input {port.name!r} is missing; the engine takes {'; '.join(map(str, self.inputs))}"
                )
        return [np.asarray(array) if isinstance(array, np.generic) else array for array in given]

    def prepare(self, /, *inputs: Any, **named: Any) -> None:
        """Build for these inputs, which may be symbols, ahead of the first call with them or of `save`."""
        if self._programs.network.ranges:
            self._programs.cover(self._caller.request(self._arrays(inputs, named)))
        self._build_for(inputs, named)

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

    def _build_for(self, inputs: Sequence[Any], named: Mapping[str, Any]) -> Build:
        if self.inputs and not inputs and not named:
            if self._programs.latest is None and (example := self._programs.typical_request()):
                self._programs.get(example)
            if self._programs.latest is None:
                raise InvalidProblem(
                    f"the engine is not built for any inputs yet ({'; '.join(map(str, self.inputs))}); "
                    "pass arrays or symbols, or give shapes to cs.compile"
                )
            return self._programs.latest
        return self._programs.get(self._caller.request(self._arrays(inputs, named)))[0]

    def explain(self, /, *inputs: Any, **named: Any) -> EngineReport:
        """Every step and launch for these inputs, which may be symbols; by default, for those built for last."""
        build = self._build_for(inputs, named)

        def described(ports: Sequence[Port], specs: Sequence[TensorSpec]) -> list[str]:
            pairs = zip(ports, specs, strict=True)
            return [f"{port.name}: {'x'.join(map(str, s.shape)) or 'scalar'} {layout_name(s)}" for port, s in pairs]

        return EngineReport(
            self._place(),
            described(self.inputs, build.inputs),
            described(self.outputs, build.outputs),
            [StepReport.of(step) for step in build.program.steps],
            build.program.workspace_bytes,
            build.alive_bytes,
            sum(constant.size_bytes for constant in build.program.constants),
            list(build.notes),
        )

    def _place(self) -> str:
        target = self._programs.route.target
        return f"{self.device}, {target.arch} ({target.model})" if target else self.device

    def profile(self, /, *inputs: Any, **named: Any) -> Profile:
        """Time each step on these inputs. The result prints as a table, and its `save` writes a Chrome trace."""
        profiles = []

        def measure(build: Build, ports: Sequence[int], stream: int) -> None:
            profiles.append(Profile.of(self._place(), build, *self._programs.runner.time(build, ports, stream)))

        self._caller.call(self._arrays(inputs, named), (), measure)
        return profiles[0]

    def check(self, /, *inputs: Any, **named: Any) -> Drift:
        """Compare each step with the CPU's in float32. The result names the first node that overflows or drifts."""
        return first_drift(self._programs, self._caller, self.inputs, self._arrays(inputs, named))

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
        if name in ("device", "inputs", "outputs", "_programs", "_caller"):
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
