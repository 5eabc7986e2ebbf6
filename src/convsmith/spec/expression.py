"""Arithmetic as a straight line of instructions: a convolution's epilogue, or the work of an elementwise kernel.

Tensors and scalars arrive with each call, so an expression holds only the slots that they fill.
"""

from collections.abc import Callable, Collection
from typing import NamedTuple, TypeVar

from convsmith.spec.functions import EXACT_ON_INTEGERS, REDUCTIONS

T = TypeVar("T")
# Saved tuning results hold these names.
ACCUMULATOR, OPERAND, SCALAR = LEAVES = "sum", "operand", "number"
_NEVER_DECREASING = ("add", "maximum", "minimum", "relu", "relu6")  # in every argument


class Instruction(NamedTuple):
    """A function of earlier instructions, or a leaf: the accumulator, or the operand or number in slot `inputs[0]`."""

    name: str
    inputs: tuple[int, ...] = ()


class Expression(NamedTuple):
    """Its result is its last instruction, unless `outputs` lists several."""

    instructions: tuple[Instruction, ...] = (Instruction(ACCUMULATOR),)
    outputs: tuple[int, ...] = ()

    @property
    def results(self) -> tuple[int, ...]:
        return self.outputs or (len(self.instructions) - 1,)

    @property
    def scalar_count(self) -> int:
        return sum(each.name == SCALAR for each in self.instructions)

    @property
    def reductions(self) -> list[int]:
        """The indices of the instructions that reduce along axes."""
        return [index for index, each in enumerate(self.instructions) if each.name in REDUCTIONS]

    def fold(self, leaf: Callable[[int, str, int], T], apply: Callable[[int, str, list[T]], T]) -> list[T]:
        """The value of every instruction.

        Both functions get an instruction's index and name. `leaf` also gets its slot, and `apply` its inputs' values.
        """
        values: list[T] = []
        for index, (name, inputs) in enumerate(self.instructions):
            if name in LEAVES:
                values.append(leaf(index, name, inputs[0] if inputs else 0))
            else:
                values.append(apply(index, name, [values[each] for each in inputs]))
        return values

    def after_bias(self) -> "Expression":
        """The same epilogue on the accumulator plus a new operand 0. The other operands move up by one."""
        instructions = [Instruction(ACCUMULATOR), Instruction(OPERAND, (0,))]
        for name, inputs in self.instructions:
            if name == ACCUMULATOR:
                instructions.append(Instruction("add", (0, 1)))
            else:
                shift = {OPERAND: 1, SCALAR: 0}.get(name, 2)
                instructions.append(Instruction(name, tuple(index + shift for index in inputs)))
        return Expression(tuple(instructions))

    def never_decreases(self, scales: Collection[tuple[str, int]] = ()) -> bool:
        """Whether its form shows that a greater accumulator gives no smaller a result.

        The operands and scalars in `scales` are known to be finite and not negative. Any other may have any value.
        """

        def leaf(_: int, name: str, slot: int) -> str:
            return "rising" if name == ACCUMULATOR else "scale" if (name, slot) in scales else "fixed"

        def apply(_: int, name: str, inputs: list[str]) -> str:
            if "rising" not in inputs or "other" in inputs:
                return "other" if "other" in inputs else "fixed"
            keeps_order = (name == "subtract" and inputs[1] != "rising") or (name == "multiply" and "scale" in inputs)
            return "rising" if name in _NEVER_DECREASING or keeps_order else "other"

        return self.fold(leaf, apply)[-1] != "other"

    def without_bias(self) -> tuple["Expression", int | None]:
        """If all that reads the accumulator is its sum with an operand: the epilogue on that sum, and that operand."""
        steps = self.instructions
        readers = [
            (index, name, [steps[each] for each in inputs if steps[each].name != ACCUMULATOR])
            for index, (name, inputs) in enumerate(steps)
            if name not in LEAVES and any(steps[each].name == ACCUMULATOR for each in inputs)
        ]
        match readers:
            case [(index, "add", [(name, (slot,))])] if name == OPERAND:
                return self._replace(instructions=(*steps[:index], Instruction(ACCUMULATOR), *steps[index + 1 :])), slot
        return self, None

    def integer_instructions(self, integer_operands: Collection[int]) -> frozenset[int]:
        """The instructions whose values stay integers, if the accumulator and these operands are."""
        is_integer = self.fold(
            lambda _, name, slot: name == ACCUMULATOR or (name == OPERAND and slot in integer_operands),
            lambda _, name, inputs: name in EXACT_ON_INTEGERS and all(inputs),
        )
        return frozenset(index for index, each in enumerate(is_integer) if each)

    def as_lists(self) -> list[tuple[str | int, ...]]:
        """The instructions as saved tuning results spell them."""
        return [(name, *inputs) for name, inputs in self.instructions]
