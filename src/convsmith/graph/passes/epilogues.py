"""Moves biases, activations, residuals, gates and quantising into the convolution that they follow."""

from convsmith.graph.ir import Compute, Convolve, Graph
from convsmith.graph.passes.merging import merge
from convsmith.spec.dtype import CONV_TYPES


def fuse_epilogues(graph: Graph) -> None:
    """The convolution then runs where its last step stood, by when every operand is ready."""
    users, places = graph.users(), {node: index for index, node in enumerate(graph.nodes)}
    for node in graph.nodes:
        op = node.op
        if not isinstance(op, Compute) or op.axes or op.rounds:
            continue
        if node.result.dtype.is_integer and not (node.quantises and node.result.dtype in CONV_TYPES):
            continue
        feeders = [v.producer for v in node.inputs if v.producer and v.shape == op.space and users[v] == {node}]
        for feeder in sorted(feeders, key=places.__getitem__, reverse=True):
            if isinstance(feeder.op, Convolve) and merge(node, feeder, feeder.op, users):
                break
    graph.prune()
