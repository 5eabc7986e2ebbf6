"""Repeats arithmetic in each of its readers, where storing its result would move more bytes than its operands do.

A training step needs this. PyTorch states it in float32 values that several nodes read, such as a normalised input,
which only a fusing compiler keeps out of memory.
"""

from collections.abc import Mapping
from dataclasses import replace

from convsmith.graph.ir import Compute, Convolve, Graph, Node, Value
from convsmith.graph.passes.merging import is_short, merge, operands_of
from convsmith.graph.views import View
from convsmith.spec.dtype import FLOATS, DType
from convsmith.spec.expression import ACCUMULATOR
from convsmith.spec.formulas import COPY, Formula, Writer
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


def defer_to_readers(graph: Graph) -> None:
    """Moves an epilogue or a pointwise node into its readers, if they load all but one of its large tensors anyway.

    So the gradient of an activation that follows a norm is computed in the norm's two passes, which need the norm's
    input too. That spares dgrad a pass over that tensor, or spares a whole launch.
    """
    users = graph.users()
    for node in graph.nodes:
        op, size = node.op, typical(node.result.size)
        if not isinstance(op, Convolve | Compute) or not _may_defer(node):
            continue
        readers = {user: user.op for user in users[node.result] if user and isinstance(user.op, Compute)}
        if len(readers) < len(users[node.result]) or any(
            reader.is_bridge or (own.space, own.compute_type) != (node.result.shape, op.compute_type)
            for reader, own in readers.items()
        ):
            continue
        large = {value for value in operands_of(node) if typical(value.size) == size}
        allowed_bytes = node.result.dtype.size_bytes if isinstance(op, Compute) else 0
        if len(large) <= (1 if allowed_bytes else 0) or any(
            sum(value.dtype.size_bytes for value in large - _loaded_with(reader, readers)) > allowed_bytes
            for reader in readers
        ):
            continue
        joint = {reader: _after(node, op, reader, own) for reader, own in readers.items()}
        if all(is_short(*each, trains=True) for each in joint.values()):
            staying = 1 if isinstance(op, Convolve) else 0  # of its origins
            for reader, (formula, operands) in joint.items():
                reader.op, reader.inputs = replace(readers[reader], formula=formula), operands
                reader.origins = tuple(dict.fromkeys(node.origins[staying:] + reader.origins))
                for value in operands:
                    users[value].add(reader)
            if isinstance(op, Convolve):
                node.op, node.inputs, node.origins = replace(op, formula=Formula()), node.inputs[:2], node.origins[:1]
    graph.prune()


def _may_defer(node: Node) -> bool:
    """A convolution would then store its accumulators, in the type that the model gives them."""
    if node.result.dtype not in FLOATS or node.is_bridge:
        return False
    if isinstance(node.op, Compute):
        return not (node.op.axes or node.op.rounds)
    return node.result.dtype is node.inputs[0].dtype


def _loaded_with(reader: Node, readers: Mapping[Node, Compute]) -> set[Value]:
    """Reductions along the same axes will be one launch."""
    axes = readers[reader].axes
    return {
        value for each in readers if each is reader or (axes and readers[each].axes == axes) for value in each.inputs
    }


def _after(node: Node, op: Convolve | Compute, reader: Node, own: Compute) -> tuple[Formula, list[Value]]:
    """The reader's formula and operands, once it does the node's arithmetic too."""
    writer, steps = Writer[Value](), op.formula.expression.instructions
    stored = {index: writer.operand(node.result) for index, step in enumerate(steps) if step.name == ACCUMULATOR}
    fed = writer.inline(op.formula, list(map(writer.operand, operands_of(node))), stored)
    read = [fed if value is node.result else writer.operand(value) for value in reader.inputs]
    return writer.finish(writer.inline(own.formula, read))
