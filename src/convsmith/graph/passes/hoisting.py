"""Moves arithmetic above the reshapes and transposes that part it from a convolution or other arithmetic."""

from dataclasses import replace

from convsmith.graph.ir import Compute, Convolve, Graph, Node, Value, behind_views, undoing, viewed
from convsmith.graph.passes.merging import Users
from convsmith.graph.views import Invertible, Permute, Reshape
from convsmith.spec.tensor import TensorSpec

_MAX_CHAIN = 16


def hoist_arithmetic(graph: Graph) -> None:
    users, nodes = graph.users(), []
    for node in graph.nodes:
        hoisted = None
        if isinstance(op := node.op, Compute) and not op.axes and not node.is_bridge:
            chains = (chain for chain in map(behind_views, node.inputs) if _is_worthwhile(op, chain, users))
            hoisted = next(filter(None, (_hoisted(node, op, chain, users) for chain in chains)), None)
        nodes += hoisted or [node]
    graph.nodes = nodes
    graph.prune()


def _is_worthwhile(op: Compute, chain: list[Value], users: Users) -> bool:
    source = chain[-1].producer
    return (
        1 < len(chain) <= _MAX_CHAIN
        and chain[0].shape == op.space
        and all(len(users[value]) == 1 for value in chain)
        and source is not None
        and isinstance(source.op, Convolve | Compute)
    )


def _for_operand(view: Invertible, operand: Value, space: tuple[int, ...]) -> Invertible | None:
    """What the view of a whole space does to an operand that broadcasts to it, if that is a view too."""
    if isinstance(view, Permute):
        return view
    moved = view.move(space, TensorSpec.dense(operand.shape, operand.dtype).canonical().strides)
    return moved and Reshape(tuple(size if stride else 1 for size, stride in zip(view.shape, moved[1], strict=True)))


def _hoisted(node: Node, op: Compute, chain: list[Value], users: Users) -> list[Node] | None:
    """The node on the chain's source, with the views undone on its other operands before it and redone after."""
    nodes, operands = [], []
    for operand in node.inputs:
        if operand is not chain[0]:
            for view, value in zip(undoing(chain), chain, strict=False):
                if (own := _for_operand(view, operand, value.shape)) is None:
                    return None
                if operand.data is None:
                    nodes.append(viewed(operand, own))
                    operand = nodes[-1].result
                else:
                    operand = replace(operand, shape=own.shape_from(operand.shape), data=own.of(operand.data))
        operands.append(chain[-1] if operand is chain[0] else operand)
    result = replace(node.result, shape=chain[-1].shape)
    nodes.append(Node(replace(op, space=result.shape), operands, result, node.origins))
    for value in reversed(chain[:-1]):
        if value.producer and isinstance(value.producer.op, Invertible):
            nodes.append(viewed(nodes[-1].result, value.producer.op))
    nodes[-1] = Node(nodes[-1].op, nodes[-1].inputs, node.result, ())
    for each in nodes:
        for value in each.inputs:
            users[value].add(each)
    for value in node.inputs:
        users[value].discard(node)
    return nodes
