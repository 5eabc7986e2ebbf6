"""Runs a model whose sizes depend on data, one segment at a time, and reads each such size between two of them.

A count does not get a build of its own. It becomes an open size with a range around it, so a detector that finds
another number of boxes in each image needs few builds. A segment that cannot take ranges is built for each value.
"""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

from numpy.typing import NDArray

from convsmith.engine.dims import Dim, range_of
from convsmith.engine.dispatch import Caller, info_of, on_the_host
from convsmith.engine.network import Network, Types
from convsmith.engine.program_cache import MAX_BUILDS, ProgramCache
from convsmith.engine.report import Built
from convsmith.errors import Error, InvalidProblem
from convsmith.graph.model import Model, Port
from convsmith.graph.operation import Operation
from convsmith.graph.segments import Segment, segments_of
from convsmith.runtime.arrays import library_of
from convsmith.runtime.arrays.symbol import Symbol
from convsmith.settings import Stream
from convsmith.spec.dtype import DType
from convsmith.spec.tensor import TensorSpec
from convsmith.spec.terms import Range

log = logging.getLogger("convsmith")
_RANGE_ENDS = (1, *(8**power for power in range(2, 9)))  # 0 and 1 change what broadcasts, and get builds of their own


class Part(NamedTuple):
    """What runs a segment, or a whole model, and the arrays to run it on."""

    programs: ProgramCache
    caller: Caller
    arrays: Sequence[Any]
    waits: Mapping[str, str] = {}  # as in Segment

    def built(self) -> Built:
        return Built(self.programs.get(self.caller.request(self.arrays))[0], self.programs.network, self.waits)


@lru_cache(maxsize=1024)
def _range_around(size: int, name: str) -> Range | None:
    for below, end in pairwise(_RANGE_ENDS):
        if below < size <= end:
            return range_of(Dim(name, min=below + 1, max=end))
    return None


def _with_edge_types(model: Model, types: Types) -> Model:
    """`io_dtype` becomes casts in the model, so that it does not apply between the segments."""

    def at_the_edge(port: Port) -> Port:
        return port._replace(dtype=types.at_the_edge(DType[port.dtype]).name)

    inner = {port.name: f"{port.name} inside" for port in (*model.inputs, *model.outputs) if at_the_edge(port) != port}

    def renamed(names: Sequence[str]) -> list[str]:
        return [inner.get(name, name) for name in names]

    given = {port.name for port in model.inputs}
    first = [
        Operation("Cast", p.name, [p.name], [inner[p.name]], {"to": p.dtype}) for p in model.inputs if p.name in inner
    ]
    last = [
        Operation("Cast", p.name, [inner[p.name]], [p.name], {"to": at_the_edge(p).dtype})
        for p in model.outputs
        if p.name in inner.keys() - given
    ]
    operations = [o._replace(inputs=renamed(o.inputs), outputs=renamed(o.outputs)) for o in model.operations]
    return replace(
        model,
        inputs=list(map(at_the_edge, model.inputs)),
        operations=first + operations + last,
        constants={inner.get(name, name): data for name, data in model.constants.items()},
    )


def _with_known_values(model: Model, values: Mapping[str, NDArray[Any]], counts: Mapping[str, str]) -> Model:
    """Those inputs become constants, except that each of the `counts` becomes the length of a new input."""
    inputs, constants, operations = [p for p in model.inputs if p.name not in values], dict(model.constants), []
    for name, data in values.items():
        if name not in counts:
            constants[name] = data
            continue
        holder, shape, typed = (f"{name} {what}" for what in ("as a length", "as a shape", "in its type"))
        inputs.append(Port(holder, (counts[name],), "bool"))
        operations += [
            Operation("Shape", name, [holder], [shape], {}),
            Operation("Cast", name, [shape], [typed], {"to": data.dtype.name}),
            Operation("Reshape", name, [typed], [name], {"shape": list(data.shape)}),
        ]
    return replace(model, inputs=inputs, constants=constants, operations=operations + model.operations)


class Segments:
    """`programs` has the whole model, and builds nothing itself."""

    def __init__(self, programs: ProgramCache, stream: Stream) -> None:
        self._whole, self._stream, self._network = programs, stream, programs.network
        self._model = _with_edge_types(self._network.models[0], programs.types)
        self._segments, self._kept = segments_of(self._model), programs.types.kept(self._network.models[0])
        self._ports = {port.name: port for port in self._model.inputs}
        self._shaping = [each.shaping_inputs(self._model) for each in self._segments]
        self._built: dict[tuple[Any, ...], tuple[ProgramCache, Caller] | None] = {}
        self._latest: list[tuple[ProgramCache, Mapping[str, str]]] = []

    @property
    def latest(self) -> list[Built]:
        return [Built(each.latest, each.network, waits) for each, waits in self._latest if each.latest]

    def walk(self, arrays: Sequence[Any], outs: Sequence[Any], results: dict[str, Any]) -> Iterator[Part]:
        """Yields each segment, and then runs it, which fills `results`. With symbols, it ends after the first."""
        sizes = self._network.checked_sizes([info_of(each, "an input").spec.shape for each in arrays])
        values = dict(zip(self._ports, arrays, strict=True))
        filled = dict(zip((port.name for port in self._model.outputs), outs, strict=False))
        ranged, given = {r.name for r in self._network.ranges}, {sizes[r.name]: r for r in self._network.ranges}
        open_axes = {p.name: [size in ranged for size in p.shape or ()] for p in self._network.inputs}
        for index, segment in enumerate(self._segments):
            part = self._for_ranges(index, values, open_axes, given) or self._exact(index, values)
            self._latest = [*self._latest[:index], (part.programs, part.waits)]
            yield part
            if any(isinstance(each, Symbol) for each in arrays):
                return
            own_outs = [filled.get(name) for name in segment.outputs] if filled else ()
            made = dict(zip(segment.outputs, part.caller.call(part.arrays, own_outs)[1], strict=True))
            values |= made
            results |= made
            open_axes |= zip(segment.outputs, part.programs.open_axes or [[]] * len(made), strict=True)

    def call(self, arrays: Sequence[Any], outs: Sequence[Any]) -> list[Any]:
        if any(isinstance(each, Symbol) for each in arrays):
            raise InvalidProblem("an argument is a symbol, which has no data; symbols are for compile and explain")
        results: dict[str, Any] = {}
        for part in self.walk(arrays, outs, results):
            if part.arrays and (gpu := part.programs.route.gpu) and gpu.is_capturing(_stream_of(part)):
                raise InvalidProblem("the stream is being captured, but this engine reads a size back while it runs")
        return [results[port.name] for port in self._model.outputs]

    def _port(self, name: str, array: Any) -> Port:
        return self._ports.get(name) or Port(name, None, info_of(array, name).spec.dtype.name)

    def _programs(self, model: Model, ranges: tuple[Range, ...] = ()) -> tuple[ProgramCache, Caller]:
        whole, kept = self._whole, tuple(self._kept & {each.name for each in model.operations})
        types = whole.types._replace(io_dtype=None, keep_float32=kept)
        programs = whole.beside(Network(model.inputs, [model], ranges=ranges), types)
        return programs, Caller(programs, model.inputs, model.outputs, self._stream)

    def _remembered(self, key: tuple[Any, ...], make: Callable[[], Any]) -> Any:
        with self._whole.lock():
            self._built[key] = self._built.pop(key) if key in self._built else make()
            if len(self._built) > MAX_BUILDS:
                del self._built[next(iter(self._built))]
            return self._built[key]

    def _exact(self, index: int, values: Mapping[str, Any]) -> Part:
        segment: Segment = self._segments[index]

        def make() -> tuple[ProgramCache, Caller]:
            return self._programs(segment.model(self._model, [self._port(n, values[n]) for n in segment.inputs]))

        programs, caller = self._remembered((index,), make)
        return Part(programs, caller, [values[name] for name in segment.inputs], segment.waits)

    def _for_ranges(
        self, index: int, values: Mapping[str, Any], open_axes: Mapping[str, list[bool]], given: Mapping[int, Range]
    ) -> Part | None:
        """Open sizes that are equal in this call are taken to be one. A call in which they differ has another key.

        `given` has the user's ranges, by their sizes in this call.
        """
        segment, ranges = self._segments[index], dict[int, Range]()

        def opened(size: int) -> int | str:
            if size not in ranges and (found := given.get(size) or _range_around(size, f"size {len(ranges) + 1}")):
                ranges[size] = found
            return ranges[size].name if size in ranges else size

        shaping = [name for name in segment.inputs if name in self._shaping[index]]
        known = {name: on_the_host(values[name], f"input {name!r}", self._stream[0]) for name in shaping}
        counts = {
            name: size
            for name, data in known.items()
            if name not in self._ports and data.size == 1 and data.dtype.kind in "iu"
            if isinstance(size := opened(data.item()), str)
        }
        ports, arrays = [], []
        for name in segment.inputs:
            ports.append(self._port(name, values[name]))
            if name not in known:
                shape, axes = info_of(values[name], name).spec.shape, open_axes[name]
                sizes = (opened(size) if axes and axes[axis] else size for axis, size in enumerate(shape))
                ports[-1] = ports[-1]._replace(shape=tuple(sizes))
                arrays.append(values[name])
        if not ranges:
            return None
        arrays += [self._of_length(known[name].item(), values[name]) for name in counts]

        def make() -> tuple[ProgramCache, Caller] | None:
            model = _with_known_values(segment.model(self._model, ports), known, counts)
            programs, caller = self._programs(model, tuple(ranges.values()))
            try:
                programs.cover(caller.request(arrays))
            except Error as error:
                log.info("convsmith builds segment %d for each of its sizes: %s", index + 1, error)
                return None
            return programs, caller

        fixed = tuple(counts.get(name) or data.tobytes() for name, data in known.items())
        built = self._remembered((index, tuple(ports), fixed, tuple(ranges.values())), make)
        return Part(built[0], built[1], arrays, segment.waits) if built else None

    def _of_length(self, length: int, like: Any) -> Any:
        """An array beside `like` that no step reads."""
        library, spec = library_of(like, "a size"), TensorSpec.dense((length,), DType.bool)
        return library.present(library.allocator(spec, info_of(like, "a size").gpu)(self._stream[0])[0])


def _stream_of(part: Part) -> int:
    chosen, first = part.caller.chosen_stream(), part.arrays[0]
    return library_of(first, "the first input").current_stream(first) if chosen is None else chosen
