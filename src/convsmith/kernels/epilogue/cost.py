"""What the arithmetic of an epilogue or a prologue costs. Each family's cost model places it in its own pipeline."""

from functools import lru_cache
from typing import NamedTuple

from convsmith.spec.expression import LEAVES, Expression
from convsmith.spec.functions import QUANTISERS

_CHEAP = ("add", "subtract", "multiply", "negative", "minimum", "maximum", "abs", "relu", "relu6", "leaky_relu")
_CHEAP_IN_EPILOGUES = (*_CHEAP, "less", "equal", "where", *QUANTISERS.values())
# The instructions of the other functions, and how many of those go to the special function unit.
_FUNCTIONS = {
    **dict.fromkeys(("sigmoid", "silu"), (6, 2)),
    **dict.fromkeys(("hardswish", "hardsigmoid"), (6, 0)),
    "rough_silu": (3, 1),
    "gelu": (10, 1),
    "gelu_tanh": (10, 2),
    "gelu_slope": (15, 2),
}
_SLOW_FUNCTION = (24, 2)
_SPECIAL_CLOCKS = 8  # a scheduler's special function unit takes four lanes at a time


class Costs(NamedTuple):
    """Factors on `epilogue_clocks`, unless named otherwise."""

    wgmma_alone: float  # for a warp that has its scheduler to itself
    wgmma_shared: float  # for all of a scheduler's warps together
    wgmma_tile_latency: float  # in clocks, before a tile's first result
    wgmma_tile_issue: float  # in clocks, that each warpgroup's tile takes of a scheduler
    wgmma_serial: (
        float  # the share of the shorter of the arithmetic and the rest of a tile that the other does not hide
    )
    multistage: float
    direct: float


def _functions_of(expression: Expression) -> list[str]:
    return [step.name for step in expression.instructions if step.name not in LEAVES]


def instructions(expression: Expression) -> int:
    """For each element."""
    return sum(1 if name in _CHEAP else _FUNCTIONS.get(name, _SLOW_FUNCTION)[0] for name in _functions_of(expression))


def special_clocks(expression: Expression) -> int:
    """Of a scheduler's special function unit, for one element in each lane."""
    return _SPECIAL_CLOCKS * sum(special for _, special in _costly(expression))


def _costly(expression: Expression) -> list[tuple[int, int]]:
    return [_FUNCTIONS.get(n, _SLOW_FUNCTION) for n in _functions_of(expression) if n not in _CHEAP_IN_EPILOGUES]


@lru_cache(maxsize=256)
def epilogue_clocks(expression: Expression) -> int:
    """A scheduler's, for one element in each lane. The constants of the stores already cover a bias and a ReLU."""
    return max(sum(count for count, _ in _costly(expression)), special_clocks(expression))
