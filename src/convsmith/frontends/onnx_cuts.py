"""Cuts an ONNX graph at the values that `outputs=` names."""

from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from typing import Any

from convsmith.errors import InvalidProblem


def every_node(graph: Any) -> Iterator[Any]:
    """With those of the bodies of If and Loop."""
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from every_node(attribute.g)


def read_by(node: Any) -> Iterator[str]:
    """Its inputs, and whatever its bodies read."""
    yield from node.input
    for attribute in node.attribute:
        yield from (output.name for output in attribute.g.output)
        for inner in attribute.g.node:
            yield from read_by(inner)


def cut(proto: Any, outputs: Sequence[str]) -> Any:
    """A copy that has these outputs, and only the nodes, weights and inputs that they need."""
    from onnx import shape_inference

    if isinstance(outputs, str) or not outputs or not all(isinstance(name, str) for name in outputs):
        raise InvalidProblem(f"outputs is {outputs!r}; it must be a list of the names of values")
    makers = {name: index for index, node in enumerate(proto.graph.node) for name in filter(None, node.output)}
    for name in outputs:
        if name not in makers:
            made = next((list(node.output) for node in proto.graph.node if node.name == name), None)
            hint = f"that node makes {made}" if made else f"the nearest are {get_close_matches(name, makers, 3, 0)}"
            raise InvalidProblem(f"outputs names {name!r}, which is no value that a node makes; {hint}")
    graph = (proto := shape_inference.infer_shapes(proto)).graph
    needed, waiting, kept = set[str](), list(outputs), set[int]()
    while waiting:
        needed.add(name := waiting.pop())
        if name in makers and makers[name] not in kept:
            kept.add(makers[name])
            waiting += read_by(graph.node[makers[name]])

    described = {each.name: each.SerializeToString() for each in (*graph.value_info, *graph.output)}
    del graph.output[:]
    for name in dict.fromkeys(outputs):
        graph.output.add(name=name).MergeFromString(described.get(name, b""))
    for index in sorted(set(range(len(graph.node))) - kept, reverse=True):
        del graph.node[index]
    for field in (graph.initializer, graph.input):
        for index in reversed([index for index, each in enumerate(field) if each.name not in needed]):
            del field[index]
    return proto
