"""The graph after its passes, as a list of problems on its values' buffers."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from convsmith.graph.ir import Attend, Compute, Concat, Convolve, Graph, Node, Ordered, Resample, WeightGradient
from convsmith.graph.passes.concats import parts_of, same_place
from convsmith.graph.placement import Place, layout_name, place_of
from convsmith.graph.problems import (
    attention_problem,
    conv_problem,
    elementwise_problem,
    resample_problem,
    wgrad_problem,
)
from convsmith.program.program import Label
from convsmith.spec.dtype import working_type
from convsmith.spec.elementwise import ElementwiseProblem
from convsmith.spec.formulas import COPY
from convsmith.spec.ordered import OrderedProblem
from convsmith.spec.problem import Problem


@dataclass(frozen=True, eq=False)
class Lowered:
    """What becomes a step of the program, once the buffers have addresses."""

    problem: Problem
    places: tuple[Place, ...]  # of the problem's tensors
    scalars: tuple[float, ...]
    label: Label
    parts: tuple["Lowered", ...] = ()  # for a fused step, the steps that it replaces, in their order
    is_trial: bool = False  # the estimates do not favour it over its parts, so it stays only if a timing does


def lowered(graph: Graph) -> list[Lowered]:
    return [each for node in graph.nodes if node.result.size for each in _lowered(node)]


def _lowered(node: Node) -> Iterator[Lowered]:
    op, results, sources = node.op, tuple(map(place_of, node.results)), tuple(map(place_of, node.inputs))

    def label(kind: str) -> Label:
        return Label(kind, tuple(result.name for result in node.results), node.origins, node.bridges)

    if isinstance(op, Convolve):
        places = (*sources[:2], *results, *sources[2:])
        yield Lowered(conv_problem(node), places, op.formula.scalars, label("conv")._replace(precision=op.precision))
    elif isinstance(op, WeightGradient):
        yield Lowered(
            wgrad_problem(node, op), (*sources, *results), (), label("wgrad")._replace(precision=op.precision)
        )
    elif isinstance(op, Attend):
        yield Lowered(attention_problem(node, op), (*results, *sources), (), label("attention"))
    elif isinstance(op, Resample):
        yield Lowered(resample_problem(node, op), (*results, *sources), (op.start,), label("resample"))
    elif isinstance(op, Ordered):
        result, *operands = (place.spec.canonical() for place in (*results, *sources))
        own = OrderedProblem(op.kind, result, tuple(operands), op.compute_type, op.function)
        names = tuple(value.name for value in (node.result, *node.inputs)[: len(own.written)])
        yield Lowered(own, (*results, *sources), (), label(op.kind)._replace(values=names))
    elif node.is_bridge:
        name = node.inputs[0].name
        change = f"{name} from {layout_name(sources[0].spec)} to {layout_name(results[0].spec)}"
        copy = copy_step(sources[0], results[0], Label("bridge", (name,), (), (change,)))
        if isinstance(op, Compute) and op.formula != COPY:  # it quantises
            copy = replace(copy, problem=elementwise_problem(node, op), scalars=op.formula.scalars)
        yield copy
    elif isinstance(op, Compute):
        problem = elementwise_problem(node, op)
        yield Lowered(problem, (*results, *sources), op.formula.scalars, label(problem.kind))
    elif isinstance(op, Concat):
        for index, (value, part) in enumerate(parts_of(node, op)):
            if not same_place(source := place_of(value), into := place_of(node.result, (part,))):
                yield copy_step(source, into, label("concat")._replace(values=(f"{node.result.name} part {index}",)))


def copy_step(source: Place, result: Place, label: Label) -> Lowered:
    compute_type = working_type([source.spec.dtype, result.spec.dtype])
    operand = replace(source.spec.canonical(), shape=result.spec.shape)  # a constant may be broadcast
    problem = ElementwiseProblem((result.spec.canonical(),), (operand,), COPY.expression, compute_type)
    return Lowered(problem, (result, source), (), label)
