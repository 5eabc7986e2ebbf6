"""Splits an ATen graph: each run of operators that we have becomes an engine, and the rest stays PyTorch's."""

import logging
import operator
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node

from convsmith import settings
from convsmith.engine.dispatch import on_the_host
from convsmith.engine.engine import Engine
from convsmith.engine.network import Network, Types
from convsmith.engine.program_cache import ProgramCache
from convsmith.errors import Unsupported
from convsmith.execute.route import Residence, route
from convsmith.frontends.torch_graphs import (
    attempt,
    is_check,
    name_of,
    record_output,
    stand_in,
    translate,
)
from convsmith.frontends.torch_operators import Scope
from convsmith.frontends.torch_sizes import SYMBOLIC, converted
from convsmith.frontends.torch_tf32 import rounds_to_tf32, warn_of_tf32
from convsmith.runtime.torch_private import is_functional
from convsmith.spec.sizes import Size
from convsmith.spec.terms import Range

log = logging.getLogger("convsmith")
# In both passes, the metadata of a saved tensor holds the strides that it was traced with.
SAVED = "convsmith_saved"


class Setup(NamedTuple):
    """What a graph's engines are built with. The last two go by the positions of the graph's arguments."""

    types: Types
    options: settings.Options
    trains: bool
    frozen: Mapping[int, Callable[[], Any]] = {}  # each gives a tensor that becomes a constant
    donated: Collection[int] = ()  # the tensors that nothing reads afterwards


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


def _only_reads(node: Node) -> bool:
    return node.op in ("placeholder", "get_attr") or node.target is operator.getitem or is_functional(node.target)


def _is_update(node: Node) -> bool:
    """AOTAutograd ends a graph with these, for the inputs that it changes."""
    return name_of(node.target) == "copy_" and node.all_input_nodes[0].op == "placeholder"


def _is_reshaped_for_the_caller(node: Node) -> bool:
    """Such as a gradient that is computed in the shape in which it broadcasts. PyTorch's view would cost host time."""
    is_reshape = name_of(node.target) in ("view", "squeeze") and not _costs_nothing(node.all_input_nodes[0])
    return is_reshape and any(user.op == "output" for user in node.users) and node.meta["val"].ndim == 1


def _as_traced(x: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    """What an engine saved for the backward pass may lie in another way than PyTorch's operators count on."""
    if all(size == 1 or own == wanted for size, own, wanted in zip(x.shape, x.stride(), strides, strict=True)):
        return x
    return x.new_empty_strided(x.shape, strides).copy_(x)


def _scope(ranges: Mapping[Any, Range], trains: bool) -> Scope:
    scope = Scope()
    scope.trains = scope.recorder.model.trains = trains
    scope.symbols = {symbol: Size.within(each) for symbol, each in ranges.items()}
    return scope


def _ours(graph: Graph, ranges: Mapping[Any, Range], trains: bool) -> set[Node]:
    """With ranges for its symbols, it raises unless every node is ours."""
    scope, values, ours, lacking = _scope(ranges, trains), dict[Node, Any](), set[Node](), Counter[str]()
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
        elif name_of(node.target) == "copy_" and not _is_update(node):
            values[node] = stand_in(scope, node)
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

    def __init__(self, graph: Graph, setup: Setup, ranges: Mapping[Any, Range], arguments: Sequence[Any]) -> None:
        """With `ranges`, engines are built at once, for tensors that lie as these `arguments` of the graph do."""
        placeholders, trains = graph.find_nodes(op="placeholder"), setup.trains
        self._types, self._options, self._trains, self._ranges = setup.types, setup.options, trains, ranges
        self._frozen = {placeholders[position]: tensor for position, tensor in setup.frozen.items()}
        self._donated = {placeholders[position] for position in setup.donated}
        self._arguments, self._ours = dict(zip(placeholders, arguments, strict=False)), _ours(graph, ranges, trains)
        self._free = {n for n in self._ours if _costs_nothing(n) and not (trains and _is_reshaped_for_the_caller(n))}
        self.graph, self._copies = Graph(), dict[Node, Node]()
        run: dict[Node, None] = {}
        for node in graph.nodes:
            if node in self._free or is_check(node):
                continue
            # PyTorch's nodes keep their order, but need not wait for a run that they do not read. So random numbers
            # do not cut a pass into pieces.
            if node in self._ours:
                ends_the_run = bool(run) and _device_of(node) != _device_of(next(iter(run)))
            else:
                ends_the_run = not _only_reads(node) or self._reads(node, run)
            if run and ends_the_run:
                self._add_engine(list(run))
                run = {}
            if node in self._ours:
                run[node] = None
            else:
                self._copy(node)

    def _reads(self, node: Node, run: Collection[Node]) -> bool:
        return any(self._reads(each, run) if each in self._free else each in run for each in node.all_input_nodes)

    def _copy(self, node: Node) -> Node:
        if node not in self._copies:
            self._copies[node] = self.graph.node_copy(node, self._copy if node.op == "output" else self._for_pytorch)
        return self._copies[node]

    def _for_pytorch(self, node: Node) -> Node:
        if not (node.op == "placeholder" and node.meta.get(SAVED)):
            return self._copy(node)
        return self.graph.call_function(_as_traced, (self._copy(node), node.meta[SAVED]))

    def _leaves(self, node: Node, run: set[Node]) -> bool:
        return any(
            self._leaves(user, run) if user in self._free else user not in run and not is_check(user)
            for user in node.users
        )

    def _add_engine(self, run: list[Node]) -> None:
        scope, values, inputs = _scope(self._ranges, self._trains), dict[Node, Any](), list[Node]()

        def value_of(node: Node) -> Any:
            if _is_size(node):
                values[node] = converted(node.meta["val"], scope.symbols)
            elif node not in values and node in self._free:
                known = {each: value_of(each) for each in node.all_input_nodes}
                values[node] = translate(scope, node, known.__getitem__)
            elif node not in values and node in self._frozen and not any(map(_is_update, node.users)):
                values[node] = scope.constant(on_the_host(self._frozen[node]().detach(), f"the weight {node.name!r}"))
            elif node not in values:
                values[node] = stand_in(scope, node)
                inputs.append(node)
            return values[node]

        for node in run:
            known = {each: value_of(each) for each in node.all_input_nodes}
            values[node] = translate(scope, node, known.__getitem__)
        members = set(run)
        outputs = [node for node in run if _is_update(node) or self._leaves(node, members)]
        if not inputs or not outputs:  # nothing but constants
            self._copies |= {node: self._copy(node) for node in run}
            return
        model, device = scope.recorder.model, _device_of(run[0])
        for node in outputs:
            record_output(scope, values[node], f"{node.name} out", node.meta["val"])
            if _is_update(node):
                model.updates[model.outputs[-1].name] = values[node.all_input_nodes[0]].name
            elif node.meta.get(SAVED) and not self._leaves(node, members | {n for n in node.users if n.op == "output"}):
                model.any_layout.add(model.outputs[-1].name)
        model.donated = {values[n].name for n in inputs if n in self._donated and not self._leaves(n, members)}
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


def split_graph(
    module: GraphModule, setup: Setup, ranges: Mapping[Any, Range] | None = None, arguments: Sequence[Any] = ()
) -> GraphModule:
    return GraphModule(module, _Splitter(module.graph, setup, ranges or {}, arguments).graph)
