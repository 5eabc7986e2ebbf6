"""If and Loop. A condition or a count is known when the graph is made, so a branch is chosen and a loop unrolled then.

A body is an attribute: the names of its `inputs` and `outputs`, and its `operations`. What it reads from outside
arrives as the last inputs of the node, under the names in `captured`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from convsmith.errors import Unsupported
from convsmith.graph.operation import MAX_OPERATIONS, Operation, lower
from convsmith.graph.operator_table import listed, operator
from convsmith.graph.tensor import Builder, Tensor, concat
from convsmith.spec.dtype import DType


def _run(body: Mapping[str, Any], builder: Builder, outside: Mapping[str, Tensor], *inputs: Tensor) -> list[Tensor]:
    tensors, origin = {**outside, **dict(zip(body["inputs"], inputs, strict=True))}, builder.origin
    for each in body["operations"]:
        lower(Operation(*each), builder, tensors, names_values=False)
    builder.origin = origin
    return [tensors[name] for name in body["outputs"]]


@operator("If", static=("condition",))
def branch(
    condition: Any, *values: Tensor, captured: Sequence[str], then_branch: Any, else_branch: Any, builder: Builder
) -> list[Tensor]:
    while isinstance(condition, list):
        (condition,) = condition
    return _run(then_branch if condition else else_branch, builder, dict(zip(captured, values, strict=True)))


@operator("Loop", static=("trips", "condition"))
def loop(
    trips: Any = None, condition: Any = None, *values: Tensor, captured: Sequence[str], body: Any, builder: Builder
) -> list[Tensor]:
    count = len(values) - len(captured)
    carried, outside, rows = (
        list(values[:count]),
        dict(zip(captured, values[count:], strict=True)),
        list[list[Tensor]](),
    )
    goes_on = condition is None or listed(condition)[0]
    while goes_on and (trips is None or len(rows) < int(listed(trips)[0])):
        if len(rows) * max(len(body["operations"]), 1) > MAX_OPERATIONS:
            raise Unsupported(f"it unrolls to more than {MAX_OPERATIONS} nodes")
        start = (builder.constant(len(rows), DType.int64), builder.constant(True))
        test, *results = _run(body, builder, outside, *start, *carried)
        carried = results[:count]
        rows.append(results[count:])
        if condition is not None:
            if test.value.data is None:
                raise Unsupported(
                    "whether it goes on depends on the values of tensors; an engine unrolls loops of known length"
                )
            goes_on = test.value.data.item()
    if not rows and len(body["outputs"]) > 1 + count:
        raise Unsupported("it runs no times, which leaves the shapes of its stacked outputs unknown")
    return [
        *carried,
        *(concat([each.reshape(1, *each.shape) for each in column], 0) for column in zip(*rows, strict=True)),
    ]
