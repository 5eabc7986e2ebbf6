"""An expression with the values of its scalars, and how one such formula is written into another."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

from convsmith.spec.expression import LEAVES, OPERAND, SCALAR, Expression, Instruction
from convsmith.spec.sizes import is_open

T = TypeVar("T", bound=Hashable)


class Formula(NamedTuple):
    expression: Expression = Expression()
    scalars: tuple[float, ...] = ()


COPY = Formula(Expression((Instruction(OPERAND, (0,)),)))


class Writer(Generic[T]):
    """Builds a formula. Each method returns the index of an instruction, and what is written twice is shared."""

    def __init__(self) -> None:
        self._instructions: dict[Instruction, int] = {}
        self._operands: dict[T, int] = {}
        self._scalars: dict[str | float, int] = {}  # a number by its text, which tells -0.0 from 0.0 and finds a NaN

    def step(self, name: str, *inputs: int) -> int:
        return self._instructions.setdefault(Instruction(name, inputs), len(self._instructions))

    def operand(self, operand: T) -> int:
        return self.step(OPERAND, self._operands.setdefault(operand, len(self._operands)))

    def scalar(self, value: float) -> int:
        key = value if is_open(value) else repr(float(value))
        return self.step(SCALAR, self._scalars.setdefault(key, len(self._scalars)))

    def inline(self, formula: Formula, operands: Sequence[int], known: Mapping[int, int] | None = None) -> int:
        """Writes a formula out, and returns its last instruction."""
        return self.inline_all(formula, operands, known or {})[-1]

    def inline_all(self, formula: Formula, operands: Sequence[int], known: Mapping[int, int]) -> list[int]:
        """Writes a formula out, and returns what each of its instructions became.

        `operands` are the instructions that stand for the formula's operands. `known` does the same for any of its
        own instructions.
        """

        def leaf(index: int, name: str, slot: int) -> int:
            if index in known:
                return known[index]
            if name == SCALAR:
                return self.scalar(formula.scalars[slot])
            return operands[slot] if name == OPERAND else self.step(name)

        return formula.expression.fold(
            leaf, lambda index, name, inputs: known[index] if index in known else self.step(name, *inputs)
        )

    def finish(self, *results: int) -> tuple[Formula, list[T]]:
        """The formula of these instructions and the operands that it reads, without anything that it does not need."""
        instructions, needed = list(self._instructions), set(results)
        for index in range(max(results), -1, -1):
            if index in needed and instructions[index].name not in LEAVES:
                needed.update(instructions[index].inputs)
        places = {old: new for new, old in enumerate(sorted(needed))}
        slots: dict[str, list[int]] = {OPERAND: [], SCALAR: []}
        kept = []
        for name, inputs in map(instructions.__getitem__, places):
            if name in slots:
                slots[name].append(inputs[0])
                kept.append(Instruction(name, (len(slots[name]) - 1,)))
            else:
                kept.append(Instruction(name, tuple(places[each] for each in inputs)))
        expression = Expression(tuple(kept), tuple(places[each] for each in results) if len(results) > 1 else ())
        operands, scalars = list(self._operands), [float(key) if isinstance(key, str) else key for key in self._scalars]
        formula = Formula(expression, tuple(scalars[slot] for slot in slots[SCALAR]))
        return formula, [operands[slot] for slot in slots[OPERAND]]
