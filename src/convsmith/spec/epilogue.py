"""An epilogue as a straight-line program. Its arrays and numbers arrive with each call; only their slots are here.

The same programs, with no convolution's sum and perhaps with totals along axes, describe a network's other arithmetic.
"""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from convsmith.spec.functions import EXACT_ON_INTEGERS, FUNCTIONS

SUM, OPERAND, NUMBER = LEAVES = "sum", "operand", "number"


class Step(NamedTuple):
    """A function of earlier steps, or a leaf: the convolution's sum, or the operand or number in slot `inputs[0]`."""

    name: str
    inputs: tuple[int, ...] = ()


class Epilogue(NamedTuple):
    """The last step is the result."""

    steps: tuple[Step, ...] = (Step(SUM),)

    @property
    def number_count(self) -> int:
        return sum(step.name == NUMBER for step in self.steps)

    def after_bias(self) -> "Epilogue":
        """The same program on the sum plus a new operand 0. The other operands move up by one."""
        steps = [Step(SUM), Step(OPERAND, (0,))]
        for name, inputs in self.steps:
            if name == SUM:
                steps.append(Step("add", (0, 1)))
            else:
                shift = {OPERAND: 1, NUMBER: 0}.get(name, 2)
                steps.append(Step(name, tuple(index + shift for index in inputs)))
        return Epilogue(tuple(steps))

    def whole_steps(self, whole_operands: Collection[int]) -> frozenset[int]:
        """The steps that stay integers, if the sum and these operands are."""
        whole: set[int] = set()
        for index, (name, inputs) in enumerate(self.steps):
            is_leaf = name == SUM or (name == OPERAND and inputs[0] in whole_operands)
            if is_leaf or (name in EXACT_ON_INTEGERS and whole.issuperset(inputs)):
                whole.add(index)
        return frozenset(whole)

    def values(self, sums: Any, operands: Sequence[Any], numbers: Sequence[float]) -> list[Any]:
        """The value of every step, in NumPy and in the type of `sums`."""
        values: list[Any] = []
        for name, inputs in self.steps:
            if name == SUM:
                values.append(sums)
            elif name == OPERAND:
                values.append(operands[inputs[0]].astype(sums.dtype))
            elif name == NUMBER:
                values.append(sums.dtype.type(numbers[inputs[0]]))
            else:
                values.append(FUNCTIONS[name].numpy(*(values[index] for index in inputs)))
        return values
