"""The graph after its passes, as a list of problems on buffers."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from convsmith.execute.on_cpu import Problem
from convsmith.graph.formulas import COPY
from convsmith.graph.ir import Compute, Concat, Convolve, Graph, Node, Resample
from convsmith.graph.passes.concats import parts_of, same_place
from convsmith.graph.placement import Place, layout_name, place_of
from convsmith.graph.problems import conv_problem, program_problem, resample_problem
from convsmith.spec.dtype import working_type
from convsmith.spec.problem import OUTPUT, ConvProblem
from convsmith.spec.strided import RESULT, ProgramProblem


@dataclass(frozen=True, eq=False)
class Step:
    kind: str  # "conv", "pointwise", "reduce", "resample", "concat" or "bridge"
    problem: Problem
    places: tuple[Place, ...]  # of the problem's tensors
    numbers: tuple[float, ...]
    value: str  # the name of what it computes
    nodes: tuple[str, ...]  # of the model
    bridges: tuple[str, ...]  # in words

    @property
    def written(self) -> int:
        return OUTPUT if isinstance(self.problem, ConvProblem) else RESULT


def steps_of(graph: Graph) -> list[Step]:
    return [step for node in graph.nodes if node.result.size for step in _steps(node)]


def _steps(node: Node) -> Iterator[Step]:
    op, result, sources = node.op, place_of(node.result), tuple(map(place_of, node.inputs))
    labels = (node.result.name, node.origins, node.bridges)
    if isinstance(op, Convolve):
        yield Step("conv", conv_problem(node), (*sources[:2], result, *sources[2:]), op.formula.numbers, *labels)
    elif isinstance(op, Resample):
        yield Step("resample", resample_problem(node, op), (result, *sources), (op.start,), *labels)
    elif node.is_bridge:
        change = f"{node.inputs[0].name} from {layout_name(sources[0].spec)} to {layout_name(result.spec)}"
        step = _copy("bridge", sources[0], result, node.inputs[0].name, (), (change,))
        if isinstance(op, Compute) and op.formula != COPY:  # it quantises
            step = replace(step, problem=program_problem(node, op), numbers=op.formula.numbers)
        yield step
    elif isinstance(op, Compute):
        kind = "reduce" if op.axes else "pointwise"
        yield Step(kind, program_problem(node, op), (result, *sources), op.formula.numbers, *labels)
    elif isinstance(op, Concat):
        for index, (value, part) in enumerate(parts_of(node, op)):
            if not same_place(source := place_of(value), into := place_of(node.result, (part,))):
                yield _copy("concat", source, into, f"{node.result.name} part {index}", *labels[1:])


def _copy(
    kind: str, source: Place, result: Place, value: str, nodes: tuple[str, ...], bridges: tuple[str, ...]
) -> Step:
    sum_type = working_type([source.spec.dtype, result.spec.dtype])
    operand = replace(source.spec.canonical(), shape=result.spec.shape)  # a constant may be broadcast
    problem = ProgramProblem(result.spec.canonical(), (operand,), COPY.program, sum_type)
    return Step(kind, problem, (result, source), (), value, nodes, bridges)
