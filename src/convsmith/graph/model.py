"""A model as its front end read it: named operators, with sizes that may be open. Engine files store this."""

import graphlib
import heapq
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import NDArray

from convsmith.errors import MissingOperators, ModelError, Unsupported
from convsmith.graph.ir import Graph
from convsmith.graph.operation import MAX_OPERATIONS, Operation, lower, static_inputs
from convsmith.graph.operators import OPERATORS
from convsmith.graph.tensor import Builder
from convsmith.graph.views import Shape
from convsmith.spec.dtype import DType
from convsmith.spec.substitution import Restorer

_MAX_NAMES = 8


class Port(NamedTuple):
    """An input or an output. An open size is None, or a name that all its uses share."""

    name: str
    shape: tuple[int | str | None, ...] | None  # None if even the rank is open
    dtype: str

    def __str__(self) -> str:
        sizes = ["..."] if self.shape is None else ["?" if size is None else str(size) for size in self.shape]
        return f"{self.name}: {'x'.join(sizes) or 'scalar'} {self.dtype}"


class Weight(NamedTuple):
    """An array that the user knows by a name, and may replace."""

    shape: Shape
    constant: str = ""  # its name among the model's constants, unless no operation reads it
    why_fixed: str = ""  # if tracing made use of its values


@dataclass
class Model:
    inputs: list[Port] = field(default_factory=list)
    outputs: list[Port] = field(default_factory=list)
    operations: list[Operation] = field(default_factory=list)
    constants: dict[str, NDArray[Any]] = field(default_factory=dict)
    orders: dict[str, Shape] = field(default_factory=dict)  # in memory, of the outputs that are not row-major
    structure: Any = None  # how the outputs are nested, if not as a flat tuple
    weights: dict[str, Weight] | None = None  # None where each constant has the user's own name for it, as in ONNX
    files: set[Path] = field(default_factory=set)  # that it was read from; an engine file does not keep these
    # The rest are for one pass of a training step, which is never saved.
    trains: bool = False
    updates: dict[str, str] = field(default_factory=dict)  # the outputs that are written over inputs, and those inputs
    any_layout: set[str] = field(default_factory=set)  # the outputs that may lie in whichever way costs least
    donated: set[str] = field(default_factory=set)  # the inputs that may be overwritten after their last use

    def check(self) -> None:
        """Also puts the operations in an order in which they can run."""
        if len(self.operations) > MAX_OPERATIONS:
            raise ModelError(f"the model has {len(self.operations)} nodes; the limit is {MAX_OPERATIONS}")
        if not self.outputs:
            raise ModelError("the model has no outputs")
        self.operations = _sorted(self)
        refuse_missing([(each.operator, each.name) for each in self.operations if each.operator not in OPERATORS])

    def named_weights(self) -> dict[str, Weight]:
        if self.weights is not None:
            return self.weights
        return {name: Weight(data.shape, name) for name, data in self.constants.items()}

    def sources(self, names: Iterable[str]) -> set[str]:
        """These values, and all that they are computed from."""
        found = set(names)
        for operation in reversed(self.operations):
            if not found.isdisjoint(operation.outputs):
                found.update(filter(None, operation.inputs))
        return found

    def shaping_inputs(self) -> set[str]:
        """The inputs whose values decide a shape or a table, such as a Reshape's sizes."""
        wanted: set[str] = set()
        for operation in reversed(self.operations):
            operator = OPERATORS[operation.operator]
            if operator.reads_values and not wanted.isdisjoint(operation.outputs):
                wanted.update(operation.inputs)
            wanted |= static_inputs(operation)
            wanted.discard("")
        return wanted & {port.name for port in self.inputs}

    def graph(self, shapes: Sequence[Shape], values: Mapping[str, NDArray[Any]]) -> Graph:
        """For inputs of these shapes, and these `values` of the shaping ones."""
        builder = Builder()
        tensors = {name: builder.constant(data) for name, data in self.constants.items()}
        for port, shape in zip(self.inputs, shapes, strict=True):
            tensors[port.name] = builder.input(port.name, shape, DType[port.dtype])
        tensors |= {name: builder.constant(data) for name, data in values.items()}
        restore = Restorer(named_sizes(self.inputs, shapes))
        for operation in self.operations:
            try:
                lower(operation._replace(attributes=restore(operation.attributes)), builder, tensors)
            except Unsupported as error:
                is_onnx = self.weights is None and type(error) is Unsupported
                if is_onnx and (advice := where_to_cut(self, [operation.name])):
                    raise Unsupported(f"{error}. {advice}") from None
                raise
        builder.graph.outputs = [builder.on_the_device(tensors[port.name].value) for port in self.outputs]
        builder.graph.prune()
        return builder.graph


def named_sizes(ports: Sequence[Port], shapes: Sequence[Shape]) -> dict[str, int]:
    """What these shapes have where the ports have names."""
    pairs = (zip(port.shape or (), shape, strict=False) for port, shape in zip(ports, shapes, strict=True))
    return {label: size for pair in pairs for label, size in pair if isinstance(label, str)}


def refuse_missing(uses: Sequence[tuple[str, str]], advice: str = "") -> None:
    """Each use is what is missing, and the node that needs it."""
    nodes = defaultdict(list)
    for operator, name in uses:
        nodes[operator].append(name)
    if nodes:
        lines = "".join(
            f"\n  {operator}, at node {names[0]!r}" + (f" and {len(names) - 1} more" if names[1:] else "")
            for operator, names in nodes.items()
        )
        raise MissingOperators(f"the model needs what convsmith lacks:{lines}\n{advice}".rstrip())


def where_to_cut(model: Model, failing: Collection[str]) -> str:
    """Advice, if anything is computed before the nodes of these names. The operations need be in no order."""
    readers = defaultdict(list)
    for operation in model.operations:
        for name in operation.inputs:
            readers[name].append(operation)

    def downstream(names: Iterable[str], goes_through: Callable[[Operation], bool]) -> set[str]:
        found, waiting = set[str](), list(names)
        while waiting:
            if (name := waiting.pop()) and name not in found:
                found.add(name)
                waiting += (result for each in readers[name] if goes_through(each) for result in each.outputs)
        return found

    given = {port.name for port in model.inputs}
    lost = downstream((name for each in model.operations if each.name in failing for name in each.outputs), bool)
    sound = downstream(given, lambda each: each.operator not in ("Shape", "Size")) - given - lost
    read = (name for each in model.operations if not lost.isdisjoint(each.outputs) for name in each.inputs)
    edge = [name for name in dict.fromkeys((*read, *(port.name for port in model.outputs))) if name in sound]
    if not edge:
        return ""
    more = f", and {len(edge) - _MAX_NAMES} more values," if edge[_MAX_NAMES:] else ""
    return f"With outputs={edge[:_MAX_NAMES]}{more} it is cut before that; the command line has --outputs."


def _sorted(model: Model) -> list[Operation]:
    """As near to the given order as can be."""
    operations, given = model.operations, {"", *model.constants, *(port.name for port in model.inputs)}
    if len(given) != 1 + len(model.constants) + len(model.inputs):
        raise ModelError("two of the model's inputs and constants have one name")
    makers: dict[str, int] = {}
    for index, operation in enumerate(operations):
        for name in filter(None, operation.outputs):
            if name in given or name in makers:
                raise ModelError(f"node {operation.name!r} makes {name!r}, which already exists")
            makers[name] = index
    for port in model.outputs:
        if not port.name or (port.name not in given and port.name not in makers):
            raise ModelError(f"the output {port.name!r} is made by no node")

    sorter = graphlib.TopologicalSorter[int]()
    for index, operation in enumerate(operations):
        if unknown := [name for name in operation.inputs if name not in given and name not in makers]:
            raise ModelError(f"node {operation.name!r} reads {unknown[0]!r}, which is no input, constant or result")
        sorter.add(index, *(makers[name] for name in operation.inputs if name in makers))
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        name = operations[min(error.args[1])].name
        raise ModelError(f"the graph has a cycle: node {name!r} depends on its own result") from None
    ready, order = list[int](), []
    while sorter.is_active():  # the heap keeps the model's own order wherever that is valid
        for index in sorter.get_ready():
            heapq.heappush(ready, index)
        order.append(heapq.heappop(ready))
        sorter.done(order[-1])
    return [operations[index] for index in order]
