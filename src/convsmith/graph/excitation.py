"""States the three steps of a squeeze-and-excitation block as one: the pool, the gate, and the product."""

from dataclasses import replace

from convsmith.graph.fused_steps import is_all_of
from convsmith.graph.lowering import Lowered
from convsmith.graph.placement import Place
from convsmith.graph.views import order_of
from convsmith.spec.conv import FIRST_OPERAND, INPUT, OUTPUT, WEIGHT, FpropProblem
from convsmith.spec.dtype import DType
from convsmith.spec.elementwise import ElementwiseProblem
from convsmith.spec.excitation import ExcitationProblem
from convsmith.spec.expression import ACCUMULATOR, OPERAND
from convsmith.spec.formulas import Formula, Writer
from convsmith.spec.fused import FusedProblem
from convsmith.spec.sizes import is_open
from convsmith.spec.tensor import TensorSpec


def _is_plain(step: Lowered, operands: int) -> bool:
    problem = step.problem
    if not isinstance(problem, ElementwiseProblem) or problem.compute_type is not DType.float32:
        return False
    is_fixed = not any(is_open(size) for size in problem.space[1:])
    return is_fixed and (len(problem.results), len(problem.operands)) == (1, operands)


def _walk(spec: TensorSpec, order: tuple[int, ...]) -> list[tuple[int, int]]:
    """The sizes and strides in this order of the axes, with those that continue each other joined."""
    walk: list[tuple[int, int]] = []
    for size, stride in ((spec.shape[axis], spec.strides[axis]) for axis in order if spec.shape[axis] != 1):
        outer = walk.pop()[0] if walk and walk[-1][1] == size * stride else 1
        walk.append((outer * size, stride))
    return walk


def _walks(problem: ElementwiseProblem) -> list[list[tuple[int, int]]]:
    """The `_walk` of each tensor over the problem's whole space, in the main operand's order of axes."""
    order = order_of(problem.tensors[problem.main].strides)
    return [_walk(TensorSpec(problem.space, each.canonical().strides, each.dtype), order) for each in problem.tensors]


def _mean(pool: Lowered) -> Formula | None:
    """What the step does with the sum of its operand, if it reads that in no other way."""
    assert isinstance(pool.problem, ElementwiseProblem)
    writer, expression = Writer[Place](), pool.problem.expression
    steps = expression.instructions
    sums = [
        i for i in expression.reductions if (steps[i].name, steps[steps[i].inputs[0]].name) == ("total_sum", OPERAND)
    ]
    known = dict.fromkeys(sums, writer.step(ACCUMULATOR))
    value = writer.inline(Formula(expression, pool.scalars), [writer.operand(pool.places[1])], known)
    formula, operands = writer.finish(value)
    return None if operands or formula.expression.reductions else formula


def as_one_block(pool: Lowered, gate: Lowered, product: Lowered) -> Lowered | None:
    """The pool's result must be the gate's input, and the gate's result an operand of the product."""
    layers, squeeze, gating = gate.problem, pool.problem, product.problem
    if not (isinstance(layers, FusedProblem) and _is_plain(pool, 1) and _is_plain(product, 2)):
        return None
    assert isinstance(squeeze, ElementwiseProblem)
    assert isinstance(gating, ElementwiseProblem)
    image, result, vectors = pool.places[1], product.places[0], (gate.places[INPUT], gate.places[OUTPUT])
    (images, channels), main = layers.conv.output.shape[:2], gating.main
    if gating.axes or product.places[main][:2] != image[:2] or layers.layers[0].c != channels:
        return None
    if len({each.spec.dtype for each in (image, result, vectors[0])}) > 1 or not (mean := _mean(pool)):
        return None

    # Every step must see the same dense images, and a dense vector for each of those.
    shape = (images, channels, squeeze.operands[0].size // (images * channels))
    whole, order = TensorSpec.dense(shape, image.spec.dtype, (0, 2, 1)), (0, 2, 1)
    dense, spread = _walk(whole, order), _walk(TensorSpec(shape, (channels, 1, 0), whole.dtype), order)
    expected = [dense, *(dense if index == main else spread for index in (1, 2))]
    if _walks(squeeze) != [spread, dense] or _walks(gating) != expected:
        return None
    if any(each.offset_bytes or each.spec.size != each.buffer.size for each in (*vectors, pool.places[0])):
        return None
    if product.places[3 - main].offset_bytes or any(each.spec.strides[1] != 1 for each in vectors):
        return None

    writer = Writer[int]()
    read = [writer.step(ACCUMULATOR) if index == main else writer.operand(index) for index in (1, 2)]
    formula, _ = writer.finish(writer.inline(Formula(gating.expression, product.scalars), read))
    image, result = (
        each._replace(spec=TensorSpec(shape, whole.strides, whole.dtype, each.spec.alignment_bytes))
        for each in (image, result)
    )
    return Lowered(
        ExcitationProblem(image.spec, result.spec, layers, mean.expression, formula.expression),
        (image, gate.places[WEIGHT], result, *gate.places[FIRST_OPERAND:]),
        gate.scalars + mean.scalars + formula.scalars,
        gate.label._replace(values=product.label.values),
    )


def with_depthwise(layer: Lowered, block: Lowered) -> Lowered | None:
    """Joins the two steps, if the first is a depthwise layer whose result is the block's image."""
    conv, problem = layer.problem, block.problem
    assert isinstance(problem, ExcitationProblem)
    if not isinstance(conv, FpropProblem) or not is_all_of(block.places[INPUT], layer.places[OUTPUT]):
        return None
    if not conv.c == conv.k == 1 or conv.output.shape[:2] != problem.image.shape[:2]:
        return None
    places = (layer.places[INPUT], *block.places[WEIGHT:], layer.places[WEIGHT], *layer.places[FIRST_OPERAND:])
    return Lowered(replace(problem, depthwise=conv), places, block.scalars + layer.scalars, block.label)
