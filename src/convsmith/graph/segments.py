"""Cuts a model where a size depends on values that the device computes, such as the number of boxes that survive.

Such a value is a *wait*: the segment that computes it must end, and the host must read it, before the next is known.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from convsmith.graph.model import Model, Port
from convsmith.graph.operation import ON_SIZES, SIZE_ARITHMETIC, Operation, static_inputs
from convsmith.graph.operators import OPERATORS


class Segment(NamedTuple):
    operations: list[Operation]
    inputs: list[str]  # the model's, and the outputs of earlier segments
    outputs: list[str]
    waits: dict[str, str]  # those outputs that the host reads, each with the node that makes it

    def model(self, whole: Model, inputs: Sequence[Port]) -> Model:
        """The types of the values in between are not known yet, and a build does not need them."""
        read = {*self.outputs, *(name for each in self.operations for name in each.inputs)}
        constants = {name: data for name, data in whole.constants.items() if name in read}
        outputs = [Port(name, None, "float32") for name in self.outputs]
        return Model(list(inputs), outputs, list(self.operations), constants, whole.orders)

    def shaping_inputs(self, whole: Model) -> set[str]:
        return self.model(whole, [Port(name, None, "") for name in self.inputs]).shaping_inputs()


def _values_read(operation: Operation) -> list[str]:
    operator = OPERATORS[operation.operator]
    return [name for at, name in enumerate(operation.inputs) if operator.reads_values and not operator.is_static(at)]


def _computed(model: Model) -> set[str]:
    """The values that only the device can know."""
    given, computed = {port.name for port in model.inputs}, set[str]()
    for operation in model.operations:
        read = _values_read(operation)
        if operation.operator == "RandomKey" or not computed.isdisjoint(read):
            computed.update(operation.outputs)
        elif not given.isdisjoint(read):
            (given if operation.operator in ON_SIZES else computed).update(operation.outputs)
    return computed - {""}


def _waits(model: Model, computed: Collection[str]) -> tuple[dict[str, str], set[str]]:
    """Also gives the sizes that the host derives from them."""
    wanted, waits, derived = set[str](), dict[str, str](), set[str]()
    for operation in reversed(model.operations):
        found = [name for name in operation.outputs if name in wanted and name in computed]
        makes_a_float = operation.operator == "Cast" and "float" in operation.attributes.get("to", "")
        if found and (operation.operator in SIZE_ARITHMETIC or makes_a_float):
            derived.update(found)
            wanted.update(operation.inputs)
        else:
            waits |= dict.fromkeys(found, operation.name)
        wanted.update(static_inputs(operation))
    return waits, derived


def _counted_once(operations: Sequence[Operation]) -> Iterator[Operation]:
    """Exporters write a NonZero for each array that one mask selects from. Each would be a wait of its own."""
    firsts: dict[tuple[str, str], Operation] = {}
    for each in operations:
        is_part = each.operator in ("RunningCount", "Compact")
        if is_part and (first := firsts.setdefault((each.operator, each.inputs[0]), each)) is not each:
            for source, result in zip(first.outputs, each.outputs, strict=True):
                yield Operation("Identity", each.name, [source], [result], {})
        else:
            yield each


def segments_of(model: Model) -> list[Segment]:
    """There are none if the model has no waits. Each operation runs as early as it can.

    What the host can know, as it does shapes and constants, is worked out again in each segment that needs it.
    """
    model = replace(model, operations=list(_counted_once(model.operations)))
    waits, derived = _waits(model, computed := _computed(model))
    if not waits:
        return []
    level: dict[str, int] = {}
    for operation in model.operations:
        own = max((level.get(name, 0) + (name in waits) for name in operation.inputs), default=0)
        level |= dict.fromkeys(filter(None, operation.outputs), own)

    given, carried = {port.name for port in model.inputs}, computed - derived
    wanted, segments = dict.fromkeys(port.name for port in model.outputs), list[Segment]()
    for index in reversed(range(max(level.values()) + 1)):
        outputs = [name for name in wanted if level.get(name, 0) == index]
        needed, operations = dict.fromkeys(outputs), []
        for operation in reversed(model.operations):
            if any(name in needed and (name not in carried or level[name] == index) for name in operation.outputs):
                operations.append(operation)
                needed |= dict.fromkeys(filter(None, operation.inputs))
        inputs = [name for name in needed if name in given or (name in carried and level[name] < index)]
        wanted |= dict.fromkeys(name for name in inputs if name not in given)
        if outputs:
            segments.append(Segment(operations[::-1], inputs, outputs, {n: waits[n] for n in outputs if n in waits}))
    return segments[::-1]
