"""One node of a model, and how it is written into a graph."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from convsmith.errors import Error, ModelError, Unsupported
from convsmith.graph.operator_table import OPERATORS
from convsmith.graph.tensor import Builder, Tensor
from convsmith.spec.sizes import Undecided

MAX_OPERATIONS = 100_000
# No operand of these is larger than the result, so the host can repeat them once it has read a size from the device.
SIZE_ARITHMETIC = {"Identity", "Unsqueeze", "Squeeze", "Reshape", "Concat", "Add", "Sub", "Mul", "Div", "Max", "Min"}
# With these too, the host takes apart an input that holds sizes.
ON_SIZES = SIZE_ARITHMETIC | {"Cast", "Gather", "Slice", "Split", "Expand", "ReduceProd", "Floor", "Ceil", "Neg"}
ON_SIZES |= {"Equal", "Where", "Not"}


class Operation(NamedTuple):
    operator: str  # a key of OPERATORS
    name: str
    inputs: Sequence[str]  # "" for one that is left out; likewise the outputs
    outputs: Sequence[str]
    attributes: Mapping[str, Any]  # numbers, strings, lists of them, and open sizes as `substitution.stored` gives them


def static_inputs(operation: Operation) -> set[str]:
    """Those whose values must be known when the graph is made, also for the sake of the operations of a body."""
    operator, inner = OPERATORS[operation.operator], set[str]()
    for key in ("then_branch", "else_branch", "body"):
        for each in reversed([Operation(*row) for row in operation.attributes.get(key, {}).get("operations", ())]):
            if each.operator in ON_SIZES and not inner.isdisjoint(each.outputs):
                inner.update(each.inputs)
            inner |= static_inputs(each)
    captured = list(zip(operation.attributes.get("captured", ())[::-1], operation.inputs[::-1], strict=False))
    own = {name for index, name in enumerate(operation.inputs) if operator.is_static(index)}
    return (own | {outside for inside, outside in captured if inside in inner}) - {""}


def lower(operation: Operation, builder: Builder, tensors: dict[str, Tensor], names_values: bool = True) -> None:
    """Add the operation's nodes to the graph, and its results to `tensors`."""
    builder.origin, where = operation.name, f"node {operation.name!r} ({operation.operator})"
    inputs = [tensors[name] if name else None for name in operation.inputs]
    try:
        results = OPERATORS[operation.operator].lower(builder, inputs, operation.attributes, len(operation.outputs))
        if any(operation.outputs[len(results) :]):
            raise Unsupported(f"convsmith computes only its first {len(results)} outputs")
    except Undecided as error:
        raise Undecided(f"{where}: {error}", error.condition) from error
    except Error as error:
        raise type(error)(f"{where}: {error}") from None
    except (ArithmeticError, AttributeError, LookupError, MemoryError, TypeError, ValueError) as error:
        raise ModelError(f"{where} is malformed: {error}") from error
    for name, result in zip(operation.outputs, results, strict=False):
        tensors[name] = result
        if names_values and result.value.producer and result.value.producer.origins == (operation.name,):
            result.value.name = name
