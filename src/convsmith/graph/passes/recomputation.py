"""Repeats arithmetic in each of its readers, where storing its result would move more bytes than its operands do.

A training step needs this. PyTorch states it in float32 values that several nodes read, such as a normalised input,
which only a fusing compiler keeps out of memory.
"""

from dataclasses import replace

from convsmith.graph.ir import Compute, Convolve, Graph, Node, Value
from convsmith.graph.passes.merging import merge
from convsmith.graph.views import View
from convsmith.spec.dtype import FLOATS, DType
from convsmith.spec.formulas import COPY
from convsmith.spec.sizes import typical


def skip_casts(graph: Graph) -> None:
    """A formula reads any type, so it takes the source of an upcast, or of a bias's downcast, also through views."""
    sources: dict[Value, Value] = {}
    nodes: list[Node] = []
    for node in graph.nodes:
        op, source = node.op, sources.get(node.inputs[0]) if node.inputs else None
        if isinstance(op, View) and source:
            sources[node.result] = view = replace(node.result, dtype=source.dtype, wide=source.wide)
            nodes.append(Node(op, [source], view, node.origins))
        elif isinstance(op, Convolve):
            node.inputs[2:] = [sources.get(value, value) for value in node.inputs[2:]]
        elif isinstance(op, Compute):
            node.inputs = [sources.get(value, value) for value in node.inputs]
            if op.formula == COPY and not (node.is_bridge or op.rounds) and _is_needless(node.result, node.inputs[0]):
                sources[node.result] = node.inputs[0]
        nodes.append(node)
    graph.nodes = nodes
    graph.prune()


def _is_needless(result: Value, source: Value) -> bool:
    is_exact = result.dtype is source.dtype or result.dtype.size_bytes > source.dtype.size_bytes
    is_bias = source.producer is None and len(source.shape) == 1 and source.dtype is DType.float32
    return (is_exact or is_bias) and result.shape == source.shape and {result.dtype, source.dtype} <= set(FLOATS)


def recompute(graph: Graph) -> None:
    users = graph.users()
    for node in graph.nodes:
        if not isinstance(op := node.op, Compute) or op.axes or node.is_bridge:
            continue
        readers = [user for user in users[node.result] if user and _can_repeat(user, op)]
        read_bytes = sum(
            value.dtype.size_bytes for value in node.inputs if typical(value.size) == typical(node.result.size)
        )
        is_cheap = read_bytes <= node.result.dtype.size_bytes or (
            len(readers) == 1 and node.result.dtype.size_bytes != 2
        )
        if is_cheap and len(readers) == len(users[node.result]):
            for reader in readers:
                assert isinstance(reader.op, Compute)
                merge(reader, node, reader.op, users)
    graph.prune()


def _can_repeat(reader: Node, op: Compute) -> bool:
    return isinstance(reader.op, Compute) and not reader.is_bridge and reader.op.space == op.space
