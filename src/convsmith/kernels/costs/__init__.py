"""The constants of the cost models: a TOML file for each GPU, with a table for each model."""

import tomllib
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from convsmith.spec.target import Target

CostsT = TypeVar("CostsT")
LOADED: dict[tuple[str, str], Any] = {}  # by file and table; the fitting tool replaces entries as it searches


@cache
def tables(gpu: str) -> dict[str, dict[str, float]]:
    return tomllib.loads(Path(__file__).with_name(f"{gpu}.toml").read_text(encoding="utf-8"))


def costs_of(target: Target, table: str, kind: type[CostsT]) -> CostsT:
    """One table of the target's file, as the NamedTuple that documents it."""
    if (key := (target.costs, table)) not in LOADED:
        LOADED[key] = kind(**tables(target.costs)[table])
    found: CostsT = LOADED[key]
    return found


def soft_max(sharpness: float, *times: float) -> float:
    """The time of activities that overlap, but not perfectly: a norm, which nears the maximum as it sharpens."""
    total = 0.0
    for time in times:
        total += time**sharpness
    return float(total ** (1 / sharpness))
