"""Under autocast each layer converts its weight at every step. This makes one step, ahead of the rest, of all those."""

import math
from collections.abc import Collection, Sequence

from convsmith.graph.ir import Value
from convsmith.graph.lowering import Lowered
from convsmith.program.program import Label
from convsmith.spec.conv import WEIGHT, FpropProblem
from convsmith.spec.dtype import DType
from convsmith.spec.elementwise import ElementwiseProblem
from convsmith.spec.formulas import COPY
from convsmith.spec.fused import CastsProblem
from convsmith.spec.sizes import is_open
from convsmith.spec.tensor import TensorSpec, channels_last


def with_weights_cast_together(steps: Sequence[Lowered], inputs: Collection[Value]) -> list[Lowered]:
    weights = {step.places[WEIGHT].buffer for step in steps if isinstance(step.problem, FpropProblem)}
    casts = {step: views for step in steps if step.places[0].buffer in weights and (views := _as_a_cast(step, inputs))}
    joint = []
    for dtype in (DType.float16, DType.bfloat16):
        own = {step: views for step, views in casts.items() if views[0].dtype is dtype}
        if own:
            results, sources = zip(*own.values(), strict=True)
            places = tuple(step.places[index]._replace(spec=own[step][index]) for index in (0, 1) for step in own)
            nodes = tuple(dict.fromkeys(node for step in own for node in step.label.nodes))
            label = Label("casts", tuple(step.label.values[0] for step in own), nodes)
            joint.append(Lowered(CastsProblem(results, sources), places, (), label))
    return joint + [step for step in steps if step not in casts]


def _as_a_cast(step: Lowered, inputs: Collection[Value]) -> tuple[TensorSpec, TensorSpec] | None:
    """Its result and its source as filters x taps x channels, if it is such a cast of one of the inputs."""
    problem = step.problem
    if not isinstance(problem, ElementwiseProblem) or problem.expression != COPY.expression:
        return None
    result, source = problem.tensors
    is_narrowing = source.dtype is DType.float32 and result.dtype in (DType.float16, DType.bfloat16)
    if not is_narrowing or step.places[1].buffer not in inputs or len(result.shape) < 2 or is_open(result.size):
        return None
    row_major, packed = (
        TensorSpec.dense(result.shape, result.dtype, order).canonical().strides
        for order in (None, channels_last(len(result.shape)))
    )
    if result.strides != packed or source.strides not in (packed, row_major):
        return None
    filters, channels, *taps = result.shape if source.strides != packed else (1, result.size)
    shape = (filters, math.prod(taps), channels)
    return (
        TensorSpec(shape, (shape[1] * channels, channels, 1), result.dtype, result.alignment_bytes),
        TensorSpec(shape, (shape[1] * channels, 1, shape[1]), source.dtype, source.alignment_bytes),
    )
