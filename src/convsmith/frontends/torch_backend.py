"""The backend for `torch.compile`. It gets each pass's graph from AOTAutograd, and has it split for the sizes it meets.

Weights are inputs of those engines, read where they lie at each call. So a change to one is always seen, even through
`.data`, and one compiled graph can serve many modules. With the option `freeze`, they are constants instead.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.nn import functional

from convsmith import settings
from convsmith.engine.network import Types
from convsmith.errors import Error, InvalidProblem, Unsupported
from convsmith.frontends.torch_backward import decompositions
from convsmith.frontends.torch_frozen import Frozen
from convsmith.frontends.torch_gradients import adaptive_average, adaptive_volume_average
from convsmith.frontends.torch_graphs import name_of
from convsmith.frontends.torch_interpolation import interpolate
from convsmith.frontends.torch_norms import instance_norm
from convsmith.frontends.torch_recomputation import mark_recomputed
from convsmith.frontends.torch_sizes import ranges_around
from convsmith.frontends.torch_splitter import SAVED, Setup, split_graph
from convsmith.runtime.garbage import few_full_collections
from convsmith.runtime.torch_private import aot_backend, donated_positions, traced_on_fakes
from convsmith.spec.dtype import EIGHT_BIT
from convsmith.spec.terms import Range

log = logging.getLogger("convsmith")
_OPTIONS, _TYPES = ("device", "arch", "tune", "family", "config"), ("dtype", "precision", "keep_float32")
# PyTorch's own forms of these would come apart in ways that cost copies.
_FOR_GRADIENTS = {
    functional.instance_norm: instance_norm,
    functional.adaptive_avg_pool2d: adaptive_average,
    functional.adaptive_avg_pool3d: adaptive_volume_average,
}
_NORMS = (functional.batch_norm, functional.group_norm, functional.instance_norm)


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
    trains = torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in examples)
    if given.get("freeze") and trains:
        raise InvalidProblem("freeze is for inference; call the model under torch.no_grad()")
    if trains:
        _mask_by_inputs(module)
    _replace_functions(module, {functional.interpolate: interpolate} | (_FOR_GRADIENTS if trains else {}))

    setup = Setup(types, chosen, trains)

    def forward(graph: GraphModule) -> Callable[..., Any]:
        if given.get("freeze"):
            return Frozen(lambda weights: _Specialised(graph, setup._replace(frozen=weights)))
        return _Specialised(graph, setup)

    def backward(graph: GraphModule) -> Callable[..., Any]:
        """A lower `dtype` would let small gradients underflow."""
        return _Specialised(graph, setup._replace(types=types._replace(dtype=None), donated=donated_positions(graph)))

    table = decompositions(chosen, types.precision, trains)
    with few_full_collections():
        return aot_backend(forward, backward, table, lambda joint: mark_recomputed(joint, chosen), _mark_saved)(
            module, examples
        )


def _replace_functions(module: GraphModule, replacements: Mapping[Any, Any]) -> None:
    for old, new in replacements.items():
        for node in list(module.graph.find_nodes(op="call_function", target=old)):
            with module.graph.inserting_after(node):
                node.replace_all_uses_with(module.graph.call_function(new, node.args, node.kwargs), propagate_meta=True)
            module.graph.erase_node(node)
    module.recompile()


def _mask_by_inputs(module: GraphModule) -> None:
    """Has a ReLU that follows a norm take its gradient's mask from its input, where PyTorch's takes it from its result.

    The backward pass recomputes that input from the norm's, which it reads anyway, and so reads one tensor fewer.
    """
    for node in module.graph.nodes:
        x = node.args[0] if node.args else None
        if not (isinstance(x, Node) and x.target in _NORMS and len(x.users) == 1):
            continue
        if node.target in (functional.relu, torch.relu):
            node.target, node.args, node.kwargs = torch.threshold, (x, 0, 0), {}
        elif node.target is functional.leaky_relu:  # which does so unless it works in place
            node.args, node.kwargs = node.args[:2], {k: v for k, v in node.kwargs.items() if k != "inplace"}


def _open_arguments(graph: GraphModule) -> list[int]:
    examples = (node.meta.get("val") for node in graph.graph.find_nodes(op="placeholder"))
    return [
        index
        for index, each in enumerate(examples)
        if not isinstance(each, torch.Tensor) or not all(type(n) is int for n in (*each.shape, *each.stride()))
    ]


def _results_of(graph: GraphModule) -> Any:
    return graph.graph.output_node().args[0]


def _mark_saved(forward: GraphModule, backward: GraphModule, results: int) -> None:
    """Lets an engine choose how the saved tensors lie. They follow so many `results`, and have one name in both graphs.

    A backward pass with open sizes is traced again with the strides that it gets, so it must not count on any.
    """
    outputs, is_open = _results_of(forward), bool(_open_arguments(backward))
    readers = {node.name: node for node in backward.graph.find_nodes(op="placeholder")}
    if is_open and any(name_of(node.target).startswith("as_strided") for node in backward.graph.nodes):
        return
    for node in set(outputs[results:]) - set(outputs[:results]):
        if node.op == "call_function" and node.name in readers and getattr(node.meta.get("val"), "ndim", 0) > 1:
            node.meta[SAVED] = readers[node.name].meta[SAVED] = node.meta["val"].stride()
    if is_open:
        aten = torch.ops.aten
        _replace_functions(backward, {aten.view.default: aten.reshape.default})


class _Specialised:
    """A graph with symbolic sizes is built for a range of them around the first that it meets.

    If it cannot be, as when PyTorch keeps a part of it, it is traced again for each value. So is a training
    step, whose last short batch must not cost the full ones their best kernels.
    """

    def __init__(self, graph: GraphModule, setup: Setup) -> None:
        examples = [node.meta.get("val") for node in graph.graph.find_nodes(op="placeholder")]
        self._graph, self._setup = graph, setup
        self._open = _open_arguments(graph)
        self._places = {  # an argument and an axis that have each symbol as their size
            size.node.expr: (index, axis)
            for index in (() if setup.trains else self._open)
            for axis, size in enumerate(getattr(examples[index], "shape", ()))
            if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol
        }
        self._ranged: list[tuple[tuple[Range, ...], Callable[..., Any]]] = []
        self._ready: dict[tuple[Any, ...], Callable[..., Any]] = {}

    def __call__(self, *arguments: Any) -> Any:
        key = tuple((a.shape, a.stride()) if isinstance(a := arguments[i], torch.Tensor) else a for i in self._open)
        if key not in self._ready:
            with few_full_collections():  # the first call builds the engines
                self._ready[key] = self._for_ranges(arguments) or self._for_sizes(arguments)
                return self._ready[key](*arguments)
        return self._ready[key](*arguments)

    def _for_sizes(self, arguments: Sequence[Any]) -> Callable[..., Any]:
        return split_graph(self._traced(arguments) if self._open else self._graph, self._setup).forward

    def _for_ranges(self, arguments: Sequence[Any]) -> Callable[..., Any] | None:
        sizes = {str(symbol): arguments[index].shape[axis] for symbol, (index, axis) in self._places.items()}
        for ranges, forward in self._ranged:
            if all(sizes[each.name] in each.values for each in ranges):
                return forward
        reason = None
        for ranges in dict.fromkeys(ranges_around(sizes)) if sizes and min(sizes.values()) > 1 else ():
            try:
                forward = split_graph(
                    self._graph, self._setup, dict(zip(self._places, ranges, strict=True)), arguments
                ).forward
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

        traced = traced_on_fakes(with_constant_sizes, *arguments)
        for old, new in zip(_results_of(self._graph), _results_of(traced), strict=True):
            if isinstance(old, Node) and isinstance(new, Node) and SAVED in old.meta and new.op != "placeholder":
                new.meta[SAVED] = old.meta[SAVED]
        return traced
