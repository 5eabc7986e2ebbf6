"""The rule for which values of a 16-bit network stay float32.

Activations are stored in the network's type. Any other value stays float32, unless it is only a factor of products:

- A statistic: a reduction, a scan, a power or an exponential; a product that only reductions read; a value made from a
  32- or 64-bit integer, or with a number too small for the type; and whatever is computed from statistics alone.
- A value that may hold a constant too large for the type, such as scores with a mask of -1e9.
- A value that leads only into the boxes of a non-maximum suppression. Detectors add a large offset for each class.

The rule looks at the graph before any fusion, so it does not depend on where the steps later end.
"""

from typing import Any

import numpy as np

from convsmith.cpu.elementwise import unbroadcast
from convsmith.graph.ir import Compute, Concat, Graph, Node, Ordered, Resample, Value
from convsmith.graph.views import View
from convsmith.spec.dtype import DType
from convsmith.spec.expression import LEAVES, OPERAND
from convsmith.spec.sizes import extremes

# The smallest normal number of each 16-bit type, and the largest finite one.
_RANGES = {DType.float16: (2.0**-14, 65504.0), DType.bfloat16: (2.0**-126, 255 * 2.0**120)}
_BOUNDED = ("sigmoid", "hardsigmoid", "tanh", "erf", "sin", "cos", "relu6", "exp")  # exp ends a mask, in a softmax


def kept_in_float32(graph: Graph, dtype: DType) -> set[Value]:
    """For a network of this 16-bit type. Each node's formula is still one function."""
    read_by_reductions, read_by_convolutions = _read_only_by(graph)
    statistics, holding_large = set[Value](), set[Value]()
    for node in graph.nodes:
        if node.factors or node.result.dtype.is_integer or getattr(node.op, "rounds", False):
            continue
        sources = [value for value in node.inputs if value.data is None and not value.dtype.is_integer]
        if _makes_a_statistic(node, dtype, read_by_reductions) or (sources and statistics.issuperset(sources)):
            statistics.add(node.result)
        if _function_of(node) not in _BOUNDED and (_adds_large(node, dtype) or not holding_large.isdisjoint(sources)):
            holding_large.add(node.result)
    return (statistics | holding_large | _only_boxes(graph)) - read_by_convolutions


def _only_boxes(graph: Graph) -> set[Value]:
    users, boxes = graph.users(), set[Value]()

    def leads_into_boxes(user: Node | None, value: Value) -> bool:
        if user is not None and isinstance(user.op, Ordered):
            return user.op.kind == "suppress" and value is user.inputs[0]
        return user is not None and user.result in boxes

    for node in reversed(graph.nodes):
        if not node.factors and all(leads_into_boxes(user, node.result) for user in users[node.result]):
            boxes.add(node.result)
    return boxes


def _read_only_by(graph: Graph) -> tuple[set[Value], set[Value]]:
    """The values that lead nowhere but into reductions, and those that only convolutions multiply."""
    users, by_reductions, by_convolutions = graph.users(), set[Value](), set[Value]()

    def reduces(user: Node | None) -> bool:
        if user is None or not isinstance(user.op, Compute | View):
            return False
        return (isinstance(user.op, Compute) and bool(user.op.axes)) or user.result in by_reductions

    def multiplies(user: Node | None, value: Value) -> bool:
        if user is not None and user.factors:
            return value not in user.inputs[user.factors :]
        return user is not None and user.only_selects and user.result in by_convolutions

    for value in (node.result for node in reversed(graph.nodes)):
        if all(map(reduces, users[value])):
            by_reductions.add(value)
        if all(multiplies(user, value) for user in users[value]):
            by_convolutions.add(value)
    return by_reductions, by_convolutions


def _function_of(node: Node) -> str:
    return node.op.formula.expression.instructions[-1].name if isinstance(node.op, Compute) else ""


def _numbers(op: Compute | Concat | Resample) -> list[float]:
    """One that depends on open sizes counts at both its extremes."""
    scalars = op.formula.scalars if isinstance(op, Compute) else (op.start,) if isinstance(op, Resample) else ()
    return [number for scalar in scalars for number in extremes(scalar)]


def _makes_a_statistic(node: Node, dtype: DType, read_by_reductions: set[Value]) -> bool:
    if not isinstance(op := node.op, Compute):
        return isinstance(op, Ordered) and op.kind == "scan"
    name, arguments = op.formula.expression.instructions[-1]
    whole = [value for value in node.inputs if value.data is None and value.shape == op.space]
    is_product = name in ("multiply", "divide") and len(whole) == 2
    is_square = name == "multiply" and arguments[0] == arguments[1]
    from_integers = name in LEAVES and node.inputs[0].dtype.is_integer and node.inputs[0].dtype.size_bytes >= 4
    smallest, largest = _RANGES[dtype]
    scalars = [1 / n if name == "divide" and abs(n) > largest else n for n in _numbers(op)]
    return bool(
        op.axes
        or name in ("power", "exp")
        or is_square
        or (is_product and node.result in read_by_reductions)
        or from_integers
        or any(0 < abs(number) < smallest for number in scalars)
    )


def _adds_large(node: Node, dtype: DType) -> bool:
    """Whether one of its constants can put a finite value beyond the type's range into its result."""
    op, name = node.op, _function_of(node)
    if not isinstance(op, Compute | Concat | Resample):
        return False
    scalars = _numbers(op)
    arrays: list[Any] = [value.data for value in node.inputs if value.data is not None and not value.dtype.is_integer]
    largest = _RANGES[dtype][1]
    for constant in (np.array(scalars), *map(unbroadcast, arrays)):
        values = constant.astype(constant.dtype if constant.itemsize > 2 else np.float32, copy=False)
        finite = np.isfinite(values)
        # An upper bound cannot raise a value, nor a lower bound lower it.
        too_high = name != "minimum" and values.max(initial=0, where=finite) > largest
        too_low = name != "maximum" and values.min(initial=0, where=finite) < -largest
        if (too_high or too_low) and not (name == "divide" and _divides_by_a_constant(node, op)):
            return True
    return False


def _divides_by_a_constant(node: Node, op: Any) -> bool:
    dividend = op.formula.expression.instructions[op.formula.expression.instructions[-1].inputs[0]]
    return dividend.name == OPERAND and node.inputs[dividend.inputs[0]].data is None
