"""Prints an Expression as C++."""

from collections.abc import Collection

from convsmith.spec.expression import ACCUMULATOR, OPERAND, SCALAR, Expression
from convsmith.spec.functions import FUNCTIONS, REDUCTIONS


def statements(expression: Expression, last: int, integers: Collection[int] = (), floats: str = "operands") -> str:
    """The body of a function that returns the instruction `last`, with only the instructions that it needs.

    The `integers` have type i32, and the other instructions have type Compute. Float operands are read from the array
    `floats`. Reductions have already been computed, and are read from the array `reduced`.
    """
    needed, lines = {last}, [f"    return v{last};\n"]
    for index in range(last, -1, -1):
        if index not in needed:
            continue
        (name, inputs), cuda_type = expression.instructions[index], "i32" if index in integers else "Compute"
        if name == ACCUMULATOR:
            value = "acc"
        elif name == OPERAND:
            value = f"{'operands.integers' if index in integers else floats}[{inputs[0]}]"
        elif name == SCALAR:
            value = f"scalars[{inputs[0]}]"
        elif name in REDUCTIONS:
            value = f"reduced[{expression.reductions.index(index)}]"
        else:
            arguments = (f"Compute(v{i})" if i in integers and index not in integers else f"v{i}" for i in inputs)
            value = FUNCTIONS[name].cuda.format(*arguments, T=cuda_type)
            needed.update(inputs)
        lines.append(f"    const {cuda_type} v{index} = {value};\n")
    return "".join(reversed(lines))
