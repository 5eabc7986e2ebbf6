"""Recognises an attention that a model spells out as two matrix products and a softmax.

It does so as the second product is written, by walking back from the weights. The nodes that stored the scores are then
read by nothing, and are pruned.
"""

import math
from collections.abc import Sequence

from convsmith.graph.attention import (
    HIDING_FILL,
    MAX_STEPS,
    Step,
    attend_after,
    before_views,
    fits,
    source_of,
    transpose,
    unmerged,
)
from convsmith.graph.ir import Attend, Compute
from convsmith.graph.tensor import Tensor
from convsmith.spec.dtype import FLOATS, DType
from convsmith.spec.expression import OPERAND, SCALAR
from convsmith.spec.formulas import COPY
from convsmith.spec.sizes import is_open

Argument = Tensor | float


def recognised(left: Tensor, right: Tensor) -> Tensor | None:
    """The product of these two, if it ends an attention. They have the same leading axes.

    A convolutional network may keep its tokens along the last axis, and then multiplies the values by the transposed
    weights.
    """
    weights, is_transposed = source_of(right, lambda _: None)
    if is_transposed and _softmax_behind(weights) and (result := _weighted(weights, transpose(left))):
        return transpose(result).reshape(*left.shape[:-1], right.shape[-1])
    return _weighted(left, right)


def _weighted(weights: Tensor, value: Tensor) -> Tensor | None:
    if (softmax := _softmax_behind(weights)) is None or (scores := _scores_behind(softmax[0], MAX_STEPS)) is None:
        return None
    query, transposed_key, steps = scores
    (query, query_scale), (key, key_scale) = _unscaled(query), _unscaled(transpose(transposed_key))
    scale = query_scale * key_scale * math.prod(step.number for step in steps if step.kind == "scale")
    is_quantised = any(each.value in weights.builder.quant_params for each in (weights, query, transposed_key, value))
    if is_quantised or not fits(query, key, value) or not 1e-30 < abs(scale) < 1e30:
        return None
    result = attend_after(query, key, value, steps, Attend(scale, zeroes_masked_rows=softmax[1]))
    return result.cast(value.dtype).reshape(*weights.shape[:-1], value.shape[-1])


def _last_function(tensor: Tensor) -> tuple[str, list[Argument]]:
    """The function that made it, and its arguments. Before any fusion, each node's formula is one function."""
    node = tensor.value.producer
    if node is None or not isinstance(op := node.op, Compute) or op.axes or op.dequantises:
        return "", []
    if any(map(is_open, op.formula.scalars)):
        return "", []
    operands = [Tensor(tensor.builder, value) for value in node.inputs]
    arguments: dict[str, Sequence[Argument]] = {OPERAND: operands, SCALAR: op.formula.scalars}
    if op.formula == COPY:
        is_of_floats = tensor.dtype in FLOATS and node.inputs[0].dtype in FLOATS
        return "cast" if is_of_floats else "", list(arguments[OPERAND])
    *leaves, (name, inputs) = op.formula.expression.instructions
    if name in arguments or any(leaf.name not in arguments for leaf in leaves):
        return "", []
    return name, [arguments[leaves[index].name][leaves[index].inputs[0]] for index in inputs]


def _before_reshape(tensor: Tensor) -> Tensor | None:
    """The source of a view that changes only leading axes."""
    found = before_views(tensor)
    return found[0] if found and not found[1] else None


def _before_scaling(tensor: Tensor) -> tuple[Tensor, float] | None:
    """A front end scales a 16-bit tensor in float32, and then casts it back."""
    name, arguments = _last_function(tensor)
    if name == "cast" and isinstance(wider := arguments[0], Tensor):
        name, arguments = _last_function(wider)
        if not any(isinstance(each, Tensor) and each.dtype is tensor.dtype for each in arguments):
            return None
    if name not in ("multiply", "divide") or tensor.dtype not in FLOATS:
        return None
    source, number = arguments[::-1] if name == "multiply" and isinstance(arguments[0], float) else arguments
    if isinstance(source, float) or isinstance(number, Tensor) or source.shape != tensor.shape or not number:
        return None
    return (source, number if name == "multiply" else 1 / number) if source.dtype in FLOATS else None


def _unscaled(tensor: Tensor) -> tuple[Tensor, float]:
    """Queries or keys from before they were scaled or widened, and that scale."""
    factors = []

    def peel(tensor: Tensor) -> Tensor | None:
        if scaled := _before_scaling(tensor):
            factors.append(scaled[1])
            return scaled[0]
        name, arguments = _last_function(tensor)
        source = arguments[0] if name == "cast" else None
        return source if isinstance(source, Tensor) and source.dtype.size_bytes < tensor.dtype.size_bytes else None

    return unmerged(tensor, peel), math.prod(factors)


def _softmax_behind(weights: Tensor) -> tuple[Tensor, bool] | None:
    """Its input, and whether a wholly masked row becomes zeros. Exporters do that by replacing NaN."""
    zeroes = False
    for _ in range(MAX_STEPS):
        if (softmax := weights.builder.softmaxes.get(weights.value)) is not None:
            return Tensor(weights.builder, softmax[0]), zeroes or softmax[1]
        name, arguments = _last_function(weights)
        source: Argument | None = arguments[0] if name == "cast" else _before_reshape(weights)
        if name == "where" and arguments[1] == 0.0 and _tests_for_nan(arguments[0], arguments[2]):
            source, zeroes = arguments[2], True
        if not isinstance(source, Tensor):
            return None
        weights = source
    return None


def _tests_for_nan(test: Argument, subject: Argument) -> bool:
    name, negated = _last_function(test) if isinstance(test, Tensor) else ("", [])
    if name != "equal" or negated[1] != 0.0 or not isinstance(negated[0], Tensor) or not isinstance(subject, Tensor):
        return False
    name, compared = _last_function(negated[0])
    return name == "equal" and all(isinstance(each, Tensor) and each.value is subject.value for each in compared)


def _scores_behind(scores: Tensor, depth: int) -> tuple[Tensor, Tensor, list[Step]] | None:
    """The two factors of the product that these scores come from, and the steps since then, in order."""
    if (factors := scores.builder.products.get(scores.value)) is not None:
        return Tensor(scores.builder, factors[0]), Tensor(scores.builder, factors[1]), []
    for source, step in _ways_back(scores) if depth else ():
        is_whole = isinstance(source, Tensor) and source.value.size == scores.value.size and source.dtype in FLOATS
        if isinstance(source, Tensor) and is_whole and (found := _scores_behind(source, depth - 1)):
            # A finite fill is swallowed whole only as the last step.
            follows_a_fill = any(each.kind.startswith("fill") and each.number > -math.inf for each in found[2])
            return None if step and follows_a_fill else (found[0], found[1], [*found[2], *([step] if step else [])])
    return None


def _truth(test: Tensor) -> Tensor | None:
    """A front end may have converted a test to the type of what it selects."""
    node = test.value.producer
    if node and isinstance(node.op, Compute) and node.op.formula == COPY and node.inputs[0].dtype is DType.bool:
        return Tensor(test.builder, node.inputs[0])
    return test.cast(DType.bool) if test.dtype is DType.bool or test.value.data is not None else None


def _ways_back(scores: Tensor) -> list[tuple[Argument, Step | None]]:
    """Each earlier value that may be the scores, with the step that would then lead from it to these."""
    (name, arguments), leading = _last_function(scores), scores.shape[:-2]

    def as_tensor(argument: Argument) -> Tensor:
        return (
            argument if isinstance(argument, Tensor) else scores.builder.constant(argument, scores.dtype.compute_type)
        )

    if source := _before_reshape(scores):
        return [(source, None)]
    if name == "cast":
        return [(arguments[0], None)]
    if scaled := _before_scaling(scores):
        return [(scaled[0], Step("scale", number=scaled[1]))]
    if name == "add":
        pairs = ((a, as_tensor(b)) for a, b in (arguments, arguments[::-1]))
        return [(a, Step("mask", b, leading)) for a, b in pairs if b.dtype in FLOATS]
    if name == "where" and (test := _truth(as_tensor(arguments[0]))):
        kinds = (("fill unless", arguments[1], arguments[2]), ("fill where", arguments[2], arguments[1]))
        return [
            (kept, Step(kind, test, leading, fill))
            for kind, kept, fill in kinds
            if isinstance(fill, float) and fill <= HIDING_FILL
        ]
    return []
