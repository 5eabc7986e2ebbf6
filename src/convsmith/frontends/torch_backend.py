"""The backend for `torch.compile`: each run of operators that we have becomes an engine, and the rest stays PyTorch's.

Weights are inputs of those engines, read where they lie at each call. So a change to one is always seen, even through
`.data`, and one compiled graph can serve many modules. With the option `freeze`, they are constants instead.
"""

import logging
import operator
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from convsmith import settings
from convsmith.engine.dispatch import on_the_host
from convsmith.engine.engine import Engine
from convsmith.engine.network import Network, Types
from convsmith.engine.program_cache import ProgramCache
from convsmith.errors import Error, InvalidProblem, Unsupported
from convsmith.execute.route import Residence, route
from convsmith.frontends.torch_backward import convolution_backward
from convsmith.frontends.torch_frozen import Frozen
from convsmith.frontends.torch_graphs import (
    attempt,
    is_check,
    is_translated,
    name_of,
    record_output,
    stand_in,
    translate,
)
from convsmith.frontends.torch_interpolation import keep_interpolations
from convsmith.frontends.torch_operators import Scope
from convsmith.frontends.torch_sizes import SYMBOLIC, converted, ranges_around
from convsmith.frontends.torch_tf32 import rounds_to_tf32, warn_of_tf32
from convsmith.runtime.torch_private import aot_backend, core_decompositions, traced_on_fakes
from convsmith.spec.dtype import EIGHT_BIT
from convsmith.spec.sizes import Size
from convsmith.spec.terms import Range

log = logging.getLogger("convsmith")
_OPTIONS, _TYPES = ("device", "arch", "tune", "family", "config"), ("dtype", "precision", "keep_float32")


def backend(
    module: GraphModule, examples: Sequence[Any], *, options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Any:
    """`options` takes those of `cs.options`, `dtype`, `precision`, `keep_float32` and `freeze`.

    Mode "max-autotune" tunes.
    """
    given = {**({"tune": "full"} if mode and mode.startswith("max-autotune") else {}), **(options or {})}
    if unknown := sorted(given.keys() - {*_OPTIONS, *_TYPES, "freeze"}):
        raise InvalidProblem(
            f"the convsmith backend has no option {unknown[0]!r}; it has {', '.join(_OPTIONS + _TYPES)} and freeze"
        )
    types = Types.checked(given.get("dtype"), None, given.get("precision", "full"), given.get("keep_float32", ()))
    if types.dtype in EIGHT_BIT:
        raise Unsupported(f"dtype is {types.dtype}, which needs scales; use cs.compile(model, calibration=batches)")
    with settings.options(**{name: given[name] for name in _OPTIONS if name in given}):
        chosen = settings.current_options()[0]
    keep_interpolations(module)
    # PyTorch's own backward kernels are faster than their decompositions would be.
    decompositions = {
        op: rule for op, rule in core_decompositions().items() if not is_translated(op) and "backward" not in str(op)
    }
    decompositions[torch.ops.aten.convolution_backward.default] = partial(convolution_backward, chosen, types.precision)
    split = partial(_split, types=types, options=chosen)
    if given.get("freeze") and torch.is_grad_enabled() and any(getattr(e, "requires_grad", False) for e in examples):
        raise InvalidProblem("freeze is for inference; call the model under torch.no_grad()")

    def forward(graph: GraphModule) -> Callable[..., Any]:
        if not given.get("freeze"):
            return _Specialised(graph, split)
        return Frozen(lambda weights: _Specialised(graph, partial(split, frozen=weights)))

    return aot_backend(forward, decompositions)(module, examples)


class _Specialised:
    """A graph with symbolic sizes is built for a range of them around the first that it meets.

    If it cannot be, as when PyTorch keeps a part of it, it is traced again for each value.
    """

    def __init__(self, graph: GraphModule, split: Callable[..., GraphModule]) -> None:
        examples = [node.meta.get("val") for node in graph.graph.find_nodes(op="placeholder")]
        self._graph, self._split = graph, split
        self._open = [
            index
            for index, each in enumerate(examples)
            if not isinstance(each, torch.Tensor) or not all(type(n) is int for n in (*each.shape, *each.stride()))
        ]
        self._places = {  # an argument and an axis that have each symbol as their size
            size.node.expr: (index, axis)
            for index in self._open
            for axis, size in enumerate(getattr(examples[index], "shape", ()))
            if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol
        }
        self._ranged: list[tuple[tuple[Range, ...], Callable[..., Any]]] = []
        self._ready: dict[tuple[Any, ...], Callable[..., Any]] = {}

    def __call__(self, *arguments: Any) -> Any:
        key = tuple((a.shape, a.stride()) if isinstance(a := arguments[i], torch.Tensor) else a for i in self._open)
        if key not in self._ready:
            ranged = self._for_ranges(arguments)
            self._ready[key] = ranged or self._split(self._traced(arguments) if self._open else self._graph).forward
        return self._ready[key](*arguments)

    def _for_ranges(self, arguments: Sequence[Any]) -> Callable[..., Any] | None:
        sizes = {str(symbol): arguments[index].shape[axis] for symbol, (index, axis) in self._places.items()}
        for ranges, forward in self._ranged:
            if all(sizes[each.name] in each.values for each in ranges):
                return forward
        reason = None
        for ranges in dict.fromkeys(ranges_around(sizes)) if sizes and min(sizes.values()) > 1 else ():
            try:
                forward = self._split(self._graph, dict(zip(self._places, ranges, strict=True)), arguments).forward
            except Error as error:
                reason = error
            else:
                self._ranged.append((ranges, forward))
                return forward
        if reason:
            log.info("convsmith builds this graph for each of its sizes: %s", reason)
        return None

    def _traced(self, arguments: Sequence[Any]) -> GraphModule:
        def with_constant_sizes(*given: Any) -> Any:
            return self._graph(
                *(new if isinstance(old, torch.Tensor) else old for new, old in zip(given, arguments, strict=True))
            )

        return traced_on_fakes(with_constant_sizes, *arguments)


def _device_of(node: Node) -> Any:
    example = node.meta.get("val")
    return getattr(example[0] if isinstance(example, list | tuple) and example else example, "device", None)


def _is_size(node: Node) -> bool:
    return isinstance(node.meta.get("val"), SYMBOLIC)


def _costs_nothing(node: Node) -> bool:
    """A view, a size, one of several results, or a constant: whichever side needs it makes it for itself."""
    aliases = getattr(node.target, "is_view", False) or name_of(node.target) == "_unsafe_view"
    return bool(
        aliases
        or _is_size(node)
        or not node.all_input_nodes
        or (node.target is operator.getitem and _costs_nothing(node.all_input_nodes[0]))
    )


def _scope(ranges: Mapping[Any, Range]) -> Scope:
    scope = Scope()
    scope.symbols = {symbol: Size.within(each) for symbol, each in ranges.items()}
    return scope


def _ours(graph: Graph, ranges: Mapping[Any, Range]) -> set[Node]:
    """With ranges for its symbols, it raises unless every node is ours."""
    scope, values, ours, lacking = _scope(ranges), dict[Node, Any](), set[Node](), Counter[str]()
    for node in graph.nodes:
        devices = {_device_of(each) for each in (node, *node.all_input_nodes) if not _is_size(each)}
        if _is_size(node):
            values[node] = converted(node.meta["val"], scope.symbols)
            ours |= {node} if node.op == "call_function" else set()
        elif node.op != "call_function" or is_check(node):
            values[node] = stand_in(scope, node)
        elif node.target is operator.getitem:
            values[node] = (
                translate(scope, node, values.__getitem__) if values[node.all_input_nodes[0]] is not None else None
            )
            ours |= {node} if node.all_input_nodes[0] in ours else set()
        elif len(devices) > 1 or getattr(_device_of(node), "type", None) not in ("cpu", "cuda"):
            values[node] = stand_in(scope, node)
            lacking[f"{node.target} (it is not on one CPU or GPU)"] += 1
        elif what := attempt(scope, node, values):
            lacking[what] += 1
        else:
            ours.add(node)
    if lacking and ranges:
        raise Unsupported(f"with open sizes, it lacks {next(iter(lacking))}")
    if lacking:
        log.warning(
            "convsmith leaves to PyTorch: %s", "; ".join(f"{count} x {what}" for what, count in lacking.items())
        )
    return ours


def _uses_tf32(node: Node) -> bool:
    return name_of(node.target) == "convolution" and rounds_to_tf32(node.meta["val"])


class _Splitter:
    """Copies a graph, with a call of an engine in the place of each run of our nodes."""

    def __init__(
        self,
        graph: Graph,
        types: Types,
        options: settings.Options,
        ranges: Mapping[Any, Range],
        arguments: Sequence[Any],
        frozen: Mapping[int, Callable[[], Any]],
    ) -> None:
        """With `ranges`, engines are built at once, for tensors that lie as these `arguments` of the graph do.

        `frozen` gives the tensors of the arguments, by position, that become constants.
        """
        self._frozen = {node: frozen[n] for n, node in enumerate(graph.find_nodes(op="placeholder")) if n in frozen}
        self._types, self._options, self._ranges, self._ours = types, options, ranges, _ours(graph, ranges)
        self._arguments = dict(zip(graph.find_nodes(op="placeholder"), arguments, strict=False))
        self._free = {node for node in self._ours if _costs_nothing(node)}
        self.graph, self._copies = Graph(), dict[Node, Node]()
        run: list[Node] = []
        for node in graph.nodes:
            if node in self._free or is_check(node):
                continue
            if run and (node not in self._ours or _device_of(node) != _device_of(run[0])):
                self._add_engine(run)
                run = []
            if node in self._ours:
                run.append(node)
            else:
                self._copy(node)

    def _copy(self, node: Node) -> Node:
        if node not in self._copies:
            self._copies[node] = self.graph.node_copy(node, self._copy)
        return self._copies[node]

    def _leaves(self, node: Node, run: set[Node]) -> bool:
        return any(
            self._leaves(user, run) if user in self._free else user not in run and not is_check(user)
            for user in node.users
        )

    def _add_engine(self, run: list[Node]) -> None:
        scope, values, inputs = _scope(self._ranges), dict[Node, Any](), list[Node]()

        def value_of(node: Node) -> Any:
            if _is_size(node):
                values[node] = converted(node.meta["val"], scope.symbols)
            elif node not in values and node in self._free:
                known = {each: value_of(each) for each in node.all_input_nodes}
                values[node] = translate(scope, node, known.__getitem__)
            elif node not in values and node in self._frozen:
                values[node] = scope.constant(on_the_host(self._frozen[node]().detach(), f"the weight {node.name!r}"))
            elif node not in values:
                values[node] = stand_in(scope, node)
                inputs.append(node)
            return values[node]

        for node in run:
            values[node] = translate(scope, node, {each: value_of(each) for each in node.all_input_nodes}.__getitem__)
        members = set(run)
        outputs = [node for node in run if self._leaves(node, members)]
        if not inputs or not outputs:  # nothing but constants
            self._copies |= {node: self._copy(node) for node in run}
            return
        for node in outputs:
            record_output(scope, values[node], f"{node.name} out", node.meta["val"])
        model, device = scope.recorder.model, _device_of(run[0])
        model.structure = ["tuple", list(range(len(outputs)))]
        if self._types.dtype is None and self._types.precision == "full" and any(map(_uses_tf32, run)):
            warn_of_tf32("Use autocast, or options={'precision': 'tf32'}")
        names = {operation.name for operation in model.operations}
        here = tuple(k for k in self._types.keep_float32 if any(f"{name}.".startswith(f"{k}.") for name in names))
        way = route(self._options, Residence(device.index if device.type == "cuda" else None))
        network = Network(model.inputs, [model], ranges=tuple(self._ranges.values()))
        engine = Engine(ProgramCache(network, self._types._replace(keep_float32=here), way, self._options))
        if self._ranges:
            sizes = {size for port in model.inputs for size in port.shape or ()}
            if None in sizes or not self._arguments.keys() >= set(inputs) or not sizes >= set(map(str, self._ranges)):
                raise Unsupported("the sizes of its inputs are not all fixed or plain symbols")
            engine.prepare(*(self._arguments[node].detach() for node in inputs))

        explained = not log.isEnabledFor(logging.INFO)

        def convsmith_engine(*tensors: torch.Tensor) -> Any:
            nonlocal explained
            results = engine(*tensors)
            if not explained:
                explained = True
                log.info("convsmith built an engine:\n%s", engine.explain())
            return results

        call = self.graph.call_function(convsmith_engine, tuple(map(self._copy, inputs)))
        self._copies |= {node: self.graph.call_function(operator.getitem, (call, i)) for i, node in enumerate(outputs)}


def _split(
    module: GraphModule,
    ranges: Mapping[Any, Range] | None = None,
    arguments: Sequence[Any] = (),
    *,
    types: Types,
    options: settings.Options,
    frozen: Mapping[int, Callable[[], Any]] | None = None,
) -> GraphModule:
    return GraphModule(module, _Splitter(module.graph, types, options, ranges or {}, arguments, frozen or {}).graph)
