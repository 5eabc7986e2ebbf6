"""Fuses a bridge (a copy to another layout or type) into the node before it, if that costs less than both apart."""

from convsmith.graph.ir import Attend, Convolve, Graph, Node, Value, behind_views
from convsmith.graph.placement import has_contiguous_rows, layout_name, place_of, rehouse
from convsmith.graph.problems import Advisor, conv_problem
from convsmith.spec.conv import ConvProblem
from convsmith.spec.tensor import TensorSpec


def fuse_bridges(graph: Graph, advisor: Advisor | None) -> None:
    users, kept = graph.users(), []
    for node in graph.nodes:
        if not (node.is_bridge and _fused(node, users, advisor)):
            kept.append(node)
    graph.nodes = kept


def _fused(bridge: Node, users: dict[Value, set[Node | None]], advisor: Advisor | None) -> bool:
    chain = behind_views(bridge.inputs[0])
    source, writer = chain[-1], chain[-1].producer
    if writer is None:
        return False
    before = place_of(source).spec
    apart = conv_problem(writer) if isinstance(writer.op, Convolve) else None
    if rehouse(chain[0], bridge.result, (), users) is None:
        return False
    after = place_of(source).spec
    if after.canonical() != before.canonical():
        alone = all(len(users[value]) == 1 for value in chain)
        rounds = getattr(writer.op, "rounds", False) and after.dtype is not before.dtype
        if (
            not alone
            or rounds
            or (isinstance(writer.op, Attend) and not has_contiguous_rows(after))
            or (apart and advisor and advisor.time_us(conv_problem(writer)) > _apart_us(apart, after, advisor))
        ):
            source.home = None
            return False
        writer.bridges += (f"writes {bridge.result.name} as {layout_name(place_of(bridge.result).spec)}",)
    bridge.result.producer = None
    return True


def _apart_us(problem: ConvProblem, copied: TensorSpec, advisor: Advisor) -> float:
    return advisor.time_us(problem) + advisor.copy_us(problem.output.distinct_bytes + copied.distinct_bytes)
