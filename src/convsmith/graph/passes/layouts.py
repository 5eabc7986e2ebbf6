"""Gives each result its strides, and adds a bridge wherever a reshape or a convolution needs other ones.

A convolution writes channels-last, attention has contiguous rows, and everything else follows its main input.
"""

import math
from collections.abc import Sequence

from convsmith.graph.ir import Attend, Convolve, Graph, Node, Ordered, Resample, Value, WeightGradient, bridge
from convsmith.graph.placement import has_contiguous_rows, layout_name, place_of, try_place
from convsmith.graph.problems import Advisor, conv_problem
from convsmith.graph.views import Reshape, Shape, View, order_of, row_order
from convsmith.spec.sizes import typical
from convsmith.spec.tensor import channels_last, dense_strides

_FEW_CHANNELS = 8  # below this, a convolution reads planes about as fast


def choose_layouts(graph: Graph, advisor: Advisor | None, trains: bool = False) -> None:
    """The inputs, the constants and most outputs have their strides already."""
    nodes: list[Node] = []
    turned: dict[Value, Value] = {}
    outputs = set(graph.outputs)
    weights = {value for node in graph.nodes if trains and (value := _weight_of(node))}
    for node in graph.nodes:
        result = node.result
        for index in range(node.factors) if isinstance(node.op, Attend) else ():
            if not has_contiguous_rows(spec := place_of(node.inputs[index]).spec):
                nodes.append(_bridged(node, index, dense_strides(spec.shape, row_order(spec.strides))))
        tables_end = len(node.inputs) - (node.op.combine == "route") if isinstance(node.op, Resample) else 0
        for index in range(1, tables_end):
            if not has_contiguous_rows(spec := place_of(node.inputs[index]).spec):  # a table's taps
                nodes.append(_bridged(node, index, dense_strides(spec.shape)))
        if not isinstance(node.op, View):
            if result.strides is None:
                order = channels_last(len(result.shape)) if result in weights else _order(node, result in outputs)
                result.strides = dense_strides(result.shape, order)
        elif try_place(result) is None:
            nodes.append(_bridged(node, 0, _strides_to_reshape(node.inputs[0], result.shape)))

        if isinstance(node.op, Convolve):
            x = node.inputs[0]
            if x not in turned and _wants_channels_last(node, advisor):
                nodes.append(_bridged(node, 0, dense_strides(x.shape, channels_last(len(x.shape)))))
                turned[x] = node.inputs[0]
            node.inputs[0] = turned.get(x, x)
            if _reads_planes(node):
                node.bridges += (f"reads {x.name} as {layout_name(place_of(x).spec)}",)
        nodes.append(node)
    graph.nodes = nodes


def _weight_of(node: Node) -> Value | None:
    """A training step converts its weights anyway, and can pack them in the same launch."""
    return node.inputs[1] if isinstance(node.op, Convolve) else None


def _bridged(node: Node, index: int, strides: Shape) -> Node:
    copy = bridge(node.inputs[index], node.inputs[index].dtype, node.origins[-1] if node.origins else "a reshape")
    copy.result.strides, node.inputs[index] = strides, copy.result
    return copy


def _order(node: Node, is_output: bool) -> Shape | None:
    shape = node.result.shape
    if isinstance(node.op, Ordered):
        return None
    if isinstance(node.op, Attend):
        return row_order(place_of(node.inputs[0]).spec.strides)
    feeds_a_convolution = node.is_bridge and not is_output
    if isinstance(node.op, Convolve | WeightGradient) or (feeds_a_convolution and shape[1] >= _FEW_CHANNELS):
        return channels_last(len(shape))
    sources = node.inputs[:1] if isinstance(node.op, Resample) else node.inputs
    specs = [(value.data is None, place_of(value).spec, value.producer is not None) for value in sources]
    _, main, _ = max(
        specs, key=lambda each: (each[0], typical(each[1].distinct_bytes) // each[1].dtype.size_bytes, each[2])
    )
    return order_of(main.strides)


def _reads_planes(node: Node) -> bool:
    x = place_of(node.inputs[0]).spec
    return x.shape[1] != 1 and x.size != x.shape[0] * x.shape[1] and x.strides[1] != 1


def _wants_channels_last(node: Node, advisor: Advisor | None) -> bool:
    """Whether the best plan would copy the input anyway. As a bridge the copy may be shared, or fused."""
    return bool(advisor and _reads_planes(node) and advisor.copies_input(conv_problem(node)))


def _strides_to_reshape(source: Value, shape: Shape) -> Shape:
    """Strides from which the reshape is a view, and that keep the source's innermost axis innermost if they can."""

    def spans(sizes: Sequence[int]) -> list[tuple[int, int]]:
        sizes = list(map(typical, sizes))
        return [(step, step * size) for size, step in zip(sizes, dense_strides(sizes), strict=True)]

    old = list(zip(spans(source.shape), map(typical, place_of(source).spec.strides), strict=True))
    nearest = [
        min(
            (abs(stride) or math.inf for (low, high), stride in old if max(low, first) < min(high, end)),
            default=math.inf,
        )
        for first, end in spans(shape)
    ]
    moved = Reshape(source.shape).move(shape, dense_strides(shape, order_of(nearest)))
    return moved[1] if moved else dense_strides(source.shape)
