"""Makes a float network's convolutions 8-bit, from the ranges that calibration found.

It runs once the network is fused, so the values that it quantises are just those that are stored. Each has one scale
and no zero point; one that is never negative is unsigned. Weights have a scale for each filter.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from convsmith.cpu.elementwise import nearest
from convsmith.graph.ir import Compute, Concat, Convolve, Graph, Node, Resample, Value
from convsmith.graph.quantised import dequantiser, on_quantised, quantiser
from convsmith.graph.views import View
from convsmith.spec.dtype import FLOATS, DType
from convsmith.spec.expression import ACCUMULATOR
from convsmith.spec.formulas import Writer

Ranges = Mapping[str, tuple[float, float]]  # by the value's name
_MAX_TERMS = 2**31 // (255 * 127)  # the longest reduction that is sure to fit int32


def _parts(value: Value) -> list[Value]:
    """What the value is only a selection or a conversion of; nothing if it is computed."""
    node = value.producer
    if node is None or not (node.only_selects or node.is_bridge):
        return []
    if isinstance(node.op, Resample) and node.op.combine == "copy" and node.op.start:
        return []
    return node.inputs if isinstance(node.op, Concat) else node.inputs[:1]


def _suits(node: Node, kept: Collection[str]) -> bool:
    if not isinstance(node.op, Convolve) or node.multiplies_bytes or not set(node.origins).isdisjoint(kept):
        return False
    weight = node.inputs[1].data
    return weight is not None and weight[0].size < _MAX_TERMS and bool(np.isfinite(weight).all())


def _renumbered(ranges: Ranges, graph: Graph) -> Ranges:
    """The ranges under this graph's names.

    A value inside one of the model's nodes is named "node #count", and the count depends on the shapes and on the
    release. Where it has moved since calibration, the node's last such value is still its last.
    """

    def counts(names: Iterable[str]) -> dict[str, set[int]]:
        found = defaultdict(set)
        for origin, _, count in (name.rpartition(" #") for name in names):
            if origin and re.fullmatch("[1-9][0-9]{0,9}", count):
                found[origin].add(int(count))
        return found

    now = counts(node.result.name for node in graph.nodes if not isinstance(node.op, View | Concat))
    moved: dict[str, tuple[float, float]] = {}
    for origin, then in counts(ranges).items():
        if origin in now and not then <= now[origin]:
            shift = max(now[origin]) - max(then)
            moved |= {f"{origin} #{count + shift}": ranges[f"{origin} #{count}"] for count in then}
    return {**ranges, **moved}


def quantise_layers(graph: Graph, dtype: DType, ranges: Ranges, kept: Collection[str]) -> None:
    ranges = _renumbered(ranges, graph)
    known: set[Value] = {value for value in graph.inputs if value.name in ranges}
    for node in graph.nodes:
        parts = _parts(node.result)
        if known.issuperset(parts) if parts else node.result.name in ranges and node.result.dtype in FLOATS:
            known.add(node.result)
    layers, users = {node for node in graph.nodes if _suits(node, kept) and node.inputs[0] in known}, graph.users()

    wanted = {node.inputs[0] for node in layers}
    # A mean hides the noise of its terms, so a result that is pooled may as well be small.
    wanted |= {node.result for node in layers if node.result in known and any(map(_pools, users[node.result]))}
    for node in reversed(graph.nodes):
        if node.result in wanted:
            wanted.update(_parts(node.result))
    # The channels that a concat joins for a convolution alone keep their own scales, which go into the weight.
    loose = {value for value in wanted if _joins_channels(value) and _only_convolved(value, users[value], layers)}
    _Coder(graph, dtype, _scales(graph, dtype, ranges, wanted, loose), layers, kept).run()


def _pools(node: Node | None) -> bool:
    op = node and node.op
    return bool(node and isinstance(op, Compute) and op.axes and op.space != node.result.shape)


def _joins_channels(value: Value) -> bool:
    return bool(value.producer and value.producer.op == Concat(1))


def _only_convolved(value: Value, users: Collection[Node | None], layers: set[Node]) -> bool:
    return all(user in layers and value not in user.inputs[1:] for user in users)


def _scales(
    graph: Graph, dtype: DType, ranges: Ranges, wanted: set[Value], loose: set[Value]
) -> dict[Value, tuple[Any, DType]]:
    """A selection and its parts have the same quantised type; and unless it is `loose`, the same scale."""
    ordered = [value for value in (*graph.inputs, *(node.result for node in graph.nodes)) if value in wanted]
    spans = {value: (0.0, 0.0) if _parts(value) else ranges[value.name] for value in ordered}
    signed = {value: low < 0 for value, (low, _) in spans.items()}
    sizes = {value: max(-low, high) for value, (low, high) in spans.items()}
    before = None
    while before != (before := (dict(signed), dict(sizes))):
        for value in (*ordered, *reversed(ordered)):
            group = [value, *_parts(value)]
            signed |= dict.fromkeys(group, any(signed[each] for each in group))
            sizes |= {} if value in loose else dict.fromkeys(group, max(sizes[each] for each in group))

    scales: dict[Value, tuple[Any, DType]] = {}
    for value in ordered:
        own = DType.uint8 if dtype is DType.int8 and not signed[value] else dtype
        if value in loose:
            scale: Any = np.concatenate([np.full(part.shape[1], scales[part][0]) for part in _parts(value)])
        else:
            scale = (sizes[value] or 1) / own.limits[1]
        scales[value] = (scale, own)
    return scales


class _Coder:
    """Gives each value in `scales` a quantised copy, which its readers take instead if they can."""

    def __init__(
        self,
        graph: Graph,
        dtype: DType,
        scales: dict[Value, tuple[Any, DType]],
        layers: set[Node],
        kept: Collection[str],
    ) -> None:
        self._graph, self._dtype, self._scales, self._layers, self._kept = graph, dtype, scales, layers, kept
        self._q_values: dict[Value, Value] = {}
        self._nodes: list[Node] = []

    def run(self) -> None:
        for value in self._graph.inputs:
            self._encode(value)
        for node in self._graph.nodes:
            is_exact = node.is_bridge or not set(node.origins).isdisjoint(self._kept)
            if isinstance(node.op, Compute | Convolve) and not is_exact:
                first = 2 if isinstance(node.op, Convolve) else 0
                node.inputs[first:] = map(self._decoded, node.inputs[first:])
            if isinstance(node.op, Resample) and node.op.combine == "sum" and not is_exact:
                self._weigh_quantised(node)
            if node in self._layers and isinstance(node.op, Convolve):
                self._quantise(node, node.op)
            self._nodes.append(node)
            self._encode(node.result)
        self._graph.nodes = self._nodes
        self._graph.prune()

    def _encode(self, value: Value) -> None:
        if value not in self._scales:
            return
        (scale, dtype), parts, node = self._scales[value], _parts(value), value.producer
        q_values = self._q_values[value] = Value(value.name, value.shape, dtype)
        if node and parts and node.is_bridge:
            self._q_values[value] = self._q_values[parts[0]]
        elif node and parts:
            inputs = [*map(self._q_values.__getitem__, parts), *node.inputs[len(parts) :]]
            self._nodes.append(Node(on_quantised(node.op, scale, 0, dtype), inputs, q_values, node.origins))
        else:
            self._nodes.append(
                Node(
                    *quantiser(value, scale, 0, dtype), q_values, node.origins[-1:] if node else (), is_bridge=not node
                )
            )

    def _decoded(self, value: Value) -> Value:
        """An input is at hand as it is."""
        if value not in self._q_values or value.producer is None:
            return value
        self._nodes.append(Node(*dequantiser(self._q_values[value], self._scales[value][0], 0), replace(value), ()))
        return self._nodes[-1].result

    def _weigh_quantised(self, node: Node) -> None:
        """A weighted sum of dequantised values is one of the quantised values, with the scale in its weights."""
        x, _, weights, *_ = node.inputs
        if x in self._q_values and x.producer and weights.data is not None:
            node.inputs[0], node.inputs[2] = self._q_values[x], replace(weights, data=weights.data * self._scales[x][0])

    def _quantise(self, node: Node, op: Convolve) -> None:
        x, weight, *operands = node.inputs
        data: Any = weight.data
        grouped = data.reshape(op.groups, -1, *weight.shape[1:])
        by_channel = np.broadcast_to(self._scales[x][0], x.shape[1]).reshape(op.groups, *op.along(1))
        scaled = (grouped * by_channel).reshape(weight.shape)
        steps = np.abs(scaled).max(axis=tuple(range(1, scaled.ndim)), keepdims=True) / self._dtype.limits[1]
        q_values = nearest(scaled / np.where(steps > 0, steps, 1), self._dtype)

        writer, scale = Writer[Value](), steps.astype(np.float32).reshape(op.along(1))
        real = writer.step(
            "multiply",
            writer.step(ACCUMULATOR),
            writer.operand(Value("scales", scale.shape, DType.float32, data=scale)),
        )
        known = {
            index: real for index, step in enumerate(op.formula.expression.instructions) if step.name == ACCUMULATOR
        }
        formula, operands = writer.finish(writer.inline(op.formula, list(map(writer.operand, operands)), known))
        node.op = replace(op, formula=formula, compute_type=DType.float32, precision="full")
        node.inputs = [self._q_values[x], replace(weight, dtype=self._dtype, data=q_values), *operands]
