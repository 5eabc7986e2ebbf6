"""The problems whose results depend on the order of elements. Their tensors have fixed ranks and any strides.

| Kind     | Result                    | Operands                                                                   |
| scan     | outer x length x inner    | The same shape. `function` accumulates along the length                    |
| sort     | rows x count indices      | Keys, rows x length. It is stable, and a NaN is the greatest key           |
| scatter  | slots x inner             | Data like the result; updates, count x inner; the updates' slots, sorted;  |
|          |                           | and the update at each place of that order. `function` applies each update |
| search   | Indices                   | Ascending counts. At place p is the index of the first count above p       |
| suppress | batch x classes x limit   | Boxes, batch x count x 4, as two lower and two upper ends; scores, batch x |
|          | indices, and then -1      | classes x count; their descending order; the most overlap and least score  |
| advance  | One integer               | The state, two integers. The result is the second, which is then increased |
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from convsmith.spec.dtype import DType
from convsmith.spec.elementwise import InNetwork
from convsmith.spec.tensor import TensorSpec

ASCENDING, DESCENDING, REPLACE = "ascending", "descending", "replace"


@dataclass(frozen=True)
class OrderedProblem(InNetwork):
    kind: str
    result: TensorSpec
    operands: tuple[TensorSpec, ...]
    compute_type: DType
    function: str = ""  # a binary one of spec/functions.py, or one of the names above

    has_work = False  # each has one config, and the tuner's random indices would not be valid

    def __str__(self) -> str:
        return f"{self.kind} of {'x'.join(map(str, self.operands[0].shape))} {self.operands[0].dtype}"

    @property
    def tensors(self) -> tuple[TensorSpec, ...]:
        return (self.result, *self.operands)

    @property
    def written(self) -> tuple[int, ...]:
        return (0, 1) if self.kind == "advance" else (0,)

    def subject(self) -> dict[str, Any]:
        return {"function": self.function, "compute_type": self.compute_type.name}

    def with_tensors(self, tensors: Sequence[TensorSpec]) -> Self:
        return replace(self, result=tensors[0], operands=tuple(tensors[1:]))
