"""A node's arithmetic, and how one formula is written into another."""

from collections.abc import Hashable, Sequence
from typing import Generic, NamedTuple, TypeVar

from convsmith.spec.epilogue import LEAVES, NUMBER, OPERAND, SUM, Epilogue, Step

T = TypeVar("T", bound=Hashable)


class Formula(NamedTuple):
    program: Epilogue = Epilogue()
    numbers: tuple[float, ...] = ()


COPY = Formula(Epilogue((Step(OPERAND, (0,)),)))


class Writer(Generic[T]):
    """Each method returns the index of a step. What is written twice is one step."""

    def __init__(self) -> None:
        self._steps: dict[Step, int] = {}
        self._operands: dict[T, int] = {}
        self._numbers: dict[str, int] = {}  # by their text, which tells -0.0 from 0.0 and finds a NaN

    def step(self, name: str, *inputs: int) -> int:
        return self._steps.setdefault(Step(name, inputs), len(self._steps))

    def operand(self, operand: T) -> int:
        return self.step(OPERAND, self._operands.setdefault(operand, len(self._operands)))

    def number(self, number: float) -> int:
        return self.step(NUMBER, self._numbers.setdefault(repr(float(number)), len(self._numbers)))

    def inline(self, formula: Formula, operands: Sequence[int], known: dict[int, int] | None = None) -> int:
        """`operands` are the steps that stand for the formula's. `known` does the same for any of its own steps."""
        written: list[int] = []
        for index, (name, inputs) in enumerate(formula.program.steps):
            if known and index in known:
                written.append(known[index])
            elif name == OPERAND:
                written.append(operands[inputs[0]])
            elif name == NUMBER:
                written.append(self.number(formula.numbers[inputs[0]]))
            else:
                written.append(self.step(name, *(written[each] for each in inputs)))
        return written[-1]

    def finish(self, last: int) -> tuple[Formula, list[T]]:
        """The formula of one step and the operands that it reads, without anything that it does not need."""
        steps, needed = list(self._steps), {last}
        for index in range(last, -1, -1):
            if index in needed and steps[index].name not in LEAVES:
                needed.update(steps[index].inputs)
        places = {old: new for new, old in enumerate(sorted(needed))}
        slots: dict[str, list[int]] = {SUM: [], OPERAND: [], NUMBER: []}
        kept = []
        for name, inputs in map(steps.__getitem__, places):
            if name in (OPERAND, NUMBER):
                slots[name].append(inputs[0])
                kept.append(Step(name, (len(slots[name]) - 1,)))
            else:
                kept.append(Step(name, tuple(places[each] for each in inputs)))
        operands, numbers = list(self._operands), list(self._numbers)
        formula = Formula(Epilogue(tuple(kept)), tuple(float(numbers[slot]) for slot in slots[NUMBER]))
        return formula, [operands[slot] for slot in slots[OPERAND]]
