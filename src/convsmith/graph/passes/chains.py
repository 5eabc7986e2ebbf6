"""Fuses chains of arithmetic and reductions into one kernel, so that a whole norm or softmax becomes one."""

from dataclasses import replace

from convsmith.graph.ir import Compute, Convolve, Graph, Node, Value
from convsmith.graph.passes.merging import merge, operands_of
from convsmith.graph.views import View


def fuse_chains(graph: Graph, with_reductions: bool = True) -> None:
    count = -1
    while count != (count := len(graph.nodes)):
        users = graph.users()
        for node in reversed(graph.nodes):
            while users[node.result] and any(
                value.producer
                and users[value] == {node}
                and (op := _joint(node, value.producer, with_reductions))
                and merge(node, value.producer, op, users)
                for value in operands_of(node)
            ):
                pass
        graph.prune()


def _is_given(value: Value) -> bool:
    while value.producer and isinstance(value.producer.op, View):
        value = value.producer.inputs[0]
    return value.producer is None


def _joint(node: Node, feeder: Node, with_reductions: bool) -> Compute | Convolve | None:
    """What the two would be together, if that saves work."""
    own, other = node.op, feeder.op
    if not isinstance(other, Compute):
        return None
    # Arithmetic on run-time parameters, such as a batch norm's, is cheaper to repeat than to launch.
    of_parameters = not other.axes and all(map(_is_given, feeder.inputs))
    if isinstance(own, Convolve):
        by_filter = feeder.result.size == feeder.result.shape[1]
        return own if of_parameters and by_filter and feeder.result not in node.inputs[:2] else None
    if not isinstance(own, Compute) or ((own.axes or other.axes) and not with_reductions):
        return None
    if not other.axes:
        return own if other.space == own.space or of_parameters else None
    if own.axes:
        return own if (own.space, own.axes) == (other.space, other.axes) else None
    return replace(own, space=other.space, axes=other.axes) if own.space in (other.space, feeder.result.shape) else None
