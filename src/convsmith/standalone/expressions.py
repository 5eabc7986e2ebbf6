"""Prints size expressions as C++."""

from collections import Counter
from collections.abc import Sequence

from convsmith.spec.sizes import expression_of
from convsmith.spec.terms import OPERATIONS, SizeExpression, Term, in_order


def printed(values: Sequence[int]) -> tuple[list[str], list[str], list[str]]:
    """The names of the sizes that the values need, statements for the parts that they share, and each value's text."""
    wanted = [expression_of(value) for value in values]
    parts = in_order(wanted)
    uses = Counter([*wanted, *(operand for part in parts if isinstance(part, Term) for operand in part[1:])])
    statements, texts = list[str](), dict[SizeExpression, str]()
    compound: set[SizeExpression] = set()  # those that need brackets as operands
    for part in parts:
        if not isinstance(part, Term):
            texts[part] = str(part)
            continue
        pattern = OPERATIONS[part.operation].cpp
        is_call = pattern.endswith(")")
        text = pattern.format(*(f"({texts[x]})" if x in compound and not is_call else texts[x] for x in part[1:]))
        if uses[part] > 1:
            texts[part] = f"v{len(statements)}"
            statements.append(f"const i64 {texts[part]} = {text};")
        else:
            texts[part] = text
            if not is_call:
                compound.add(part)
    return [part for part in parts if isinstance(part, str)], statements, [texts[each] for each in wanted]
