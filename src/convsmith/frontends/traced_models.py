"""A module or a function as a network, for each form of call that it meets."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from convsmith.engine.arguments import Arguments, Example, mapped
from convsmith.engine.dims import unfit_for_ranges
from convsmith.engine.dispatch import in_order, info_of
from convsmith.engine.network import Network, opened_shapes
from convsmith.errors import InvalidProblem
from convsmith.frontends.functions import FunctionTracer
from convsmith.graph.model import Port
from convsmith.runtime.arrays.symbol import Symbol
from convsmith.spec.dtype import DType
from convsmith.spec.sizes import Undecided
from convsmith.spec.terms import Range

Sizes = tuple[int | str | None, ...]


def detached(array: Any) -> Any:
    return array.detach() if hasattr(array, "detach") else array


def opened_ports(ports: list[Port], shapes: Mapping[str, Sizes]) -> list[Port]:
    pairs = zip(ports, in_order(ports, (), shapes, "input"), strict=True)
    return [port if shape is None else port._replace(shape=shape) for port, shape in pairs]


def _ports(arrays: Mapping[str, Any]) -> list[Port]:
    specs = {name: info_of(detached(each), f"the example for {name!r}").spec for name, each in arrays.items()}
    return [Port(name, spec.shape, spec.dtype.name) for name, spec in specs.items()]


class _Tracing:
    """It holds no example, since an engine keeps it."""

    def __init__(self, model: Any, gpu: int | None, io_dtype: DType | None, ranges: tuple[Range, ...]) -> None:
        self._io_dtype, self._ranges, torch = io_dtype, ranges, sys.modules.get("torch")
        self.is_module = bool(torch and isinstance(getattr(model, "__self__", model), torch.nn.Module))
        self.source: Any = FunctionTracer(model)
        if self.is_module:
            from convsmith.frontends.torch_modules import Source

            self.source = Source(model, gpu)

    def network(self, shapes: Mapping[str, Sizes], given: Sequence[Any], named: Mapping[str, Any]) -> Network:
        """An example may have the engine's `io_dtype` in place of the module's own type."""
        arguments, arrays = Arguments.of(self.source.function, given, named).for_call(given, named)
        own, exact = self.source.dtype if self.is_module else None, _ports(arrays)
        ports = [p._replace(dtype=own.name) if own and DType[p.dtype] is self._io_dtype else p for p in exact]
        ports = opened_ports(ports, {name: shape for name, shape in shapes.items() if name in arrays})
        ranges = tuple(each for each in self._ranges if any(each.name in (port.shape or ()) for port in ports))
        network = Network(ports, [], ranges=ranges, arguments=arguments, for_call=partial(self.network, shapes))
        trace, nest = self._tracer(Example(arguments, given, named), ports)
        sizes: Any = [port.shape for port in exact]
        if ranges:
            network.checked_sizes(sizes)
        try:
            return replace(
                network,
                models=[trace(opened_shapes(ports, sizes, ranges) if ranges else sizes)],
                trace=trace,
                nest=nest,
            )
        except Undecided as error:
            raise unfit_for_ranges(error) from error

    def _tracer(self, example: Example, ports: Sequence[Port]) -> tuple[Callable[..., Any], Any]:
        if not self.is_module:
            return partial(self.source.trace, example, ports), None
        from convsmith.frontends.torch_modules import ModuleTracer

        return (tracer := ModuleTracer(self.source, example, ports)), tracer.nest


def traced(
    model: Any,
    given: Sequence[Any],
    named: Mapping[str, Any],
    shapes: Mapping[str, Sizes],
    dynamic: Mapping[int, Sizes],
    ranges: tuple[Range, ...],
    io_dtype: DType | None,
) -> tuple[Network, list[Any], int | None]:
    """Also gives an example for each input, and the GPU of a module that has only symbols for examples.

    `dynamic` has further shapes, by the ids of the examples.
    """
    found: dict[str, Any] = {}
    for name, value in (*((f"example {number}", each) for number, each in enumerate(given, 1)), *named.items()):
        mapped(value, name, {}, found.__setitem__)
    places = (info_of(detached(each), name).gpu for name, each in found.items())
    tracing = _Tracing(model, next((place for place in places if place is not None), None), io_dtype, ranges)
    if tracing.is_module and not found:
        raise InvalidProblem("a module needs an example for each input, as in cs.compile(module, x)")
    arrays = Arguments.of(tracing.source.function, given, named).for_call(given, named)[1]
    opened_ports(_ports(arrays), shapes)  # which checks their names
    shapes = {name: dynamic[id(each)] for name, each in arrays.items() if id(each) in dynamic} | dict(shapes)
    network, has_no_data = tracing.network(shapes, given, named), all(isinstance(a, Symbol) for a in found.values())
    return (
        network,
        list(map(detached, arrays.values())),
        tracing.source.gpu if tracing.is_module and has_no_data else None,
    )
