"""Gives each float value the network's type, and adds a cast (a bridge) wherever another type is needed."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from convsmith.graph.ir import Compute, Convolve, Graph, Node, Resample, Value, WeightGradient, bridge
from convsmith.graph.passes.dynamic_range import kept_in_float32
from convsmith.graph.views import View
from convsmith.spec.dtype import FLOATS, PRECISIONS, DType
from convsmith.spec.tensor import TensorSpec


def choose_types(
    graph: Graph, dtype: DType | None, precision: str, kept: Collection[str], outputs: Sequence[tuple[str, TensorSpec]]
) -> None:
    """The nodes that are `kept` work in float32 at least. Every output gets a bridge; most vanish later.

    An output whose spec has no strides may lie in any way.
    """
    nodes: list[Node] = []
    converted: dict[tuple[Value, DType], Value] = {}
    for value in kept_in_float32(graph, dtype) if dtype and dtype.size_bytes == 2 else ():
        value.wide = True
    for node in graph.nodes:
        wanted = dtype
        if node.origins[-1] in kept and (dtype or node.result.dtype) is not DType.float64:
            wanted = DType.float32
        _retype(node, wanted)
        if isinstance(node.op, Convolve | WeightGradient) and not node.multiplies_bytes:
            fitting = (each for each in (node.op.precision, precision) if PRECISIONS[each] is node.result.dtype)
            node.op = replace(node.op, precision=next(fitting, "full"))
        if not node.multiplies_bytes:
            for index, value in enumerate(node.inputs[: node.factors]):
                key = (value, node.result.dtype)
                if value.data is not None:  # packing rounds it, after all else is folded into it
                    node.inputs[index] = replace(value, dtype=node.result.dtype)
                elif value.dtype is not node.result.dtype:
                    if key not in converted:
                        nodes.append(bridge(*key, node.origins[-1]))
                        converted[key] = nodes[-1].result
                    node.inputs[index] = converted[key]
        nodes.append(node)
    for index, (name, spec) in enumerate(outputs):
        nodes.append(bridge(graph.outputs[index], spec.dtype, "the caller"))
        result = graph.outputs[index] = nodes[-1].result
        result.name, result.alignment_bytes = name, spec.alignment_bytes
        result.strides = spec.strides if len(spec.strides) == len(spec.shape) else None
    graph.nodes = nodes


def _retype(node: Node, dtype: DType | None) -> None:
    op, result = node.op, node.result
    if isinstance(op, View):
        result.dtype = node.inputs[0].dtype
    elif dtype is not None and not result.keeps_type:
        if result.dtype in FLOATS:
            result.dtype = dtype.compute_type if result.wide else dtype
        if (
            isinstance(op, Convolve | Compute | Resample)
            and not op.compute_type.is_integer
            and not node.multiplies_bytes
        ):
            exact = result.dtype.is_integer and op.compute_type is DType.float64
            node.op = replace(op, compute_type=op.compute_type if exact else dtype.compute_type)
