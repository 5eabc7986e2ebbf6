"""Fuses dequantisation into each formula that reads its result, so that the floats are never stored."""

from collections import defaultdict

from convsmith.graph.ir import Compute, Convolve, Graph
from convsmith.graph.passes.merging import merge, operands_of


def fuse_dequantisers(graph: Graph) -> None:
    for node in graph.nodes:
        for value in operands_of(node) if isinstance(node.op, Compute | Convolve) else ():
            feeder = value.producer
            if (
                feeder
                and isinstance(feeder.op, Compute)
                and feeder.op.dequantises
                and isinstance(node.op, Compute | Convolve)
            ):
                merge(node, feeder, node.op, defaultdict(set))
    graph.prune()
