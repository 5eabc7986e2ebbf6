"""Every way to run a problem, ranked by the cost model."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from convsmith.errors import InvalidProblem, Unsupported
from convsmith.kernels.families import FAMILIES
from convsmith.kernels.plan import Plan
from convsmith.settings import Options, Pin
from convsmith.spec.problem import ConvProblem
from convsmith.spec.target import Target

# effort: (how many candidates at most, how many of them may differ in tile_m alone)
_BREADTH = {"quick": (6, 1), "full": (48, 2)}
# A config whose estimate is this far behind the best is no candidate: the model errs by much less.
_HOPELESS = 2.0
_UNCOMMON_TILE_HANDICAP = 1.12


@dataclass(frozen=True)
class Choice:
    family: str
    config: Any
    estimate_us: float

    def build(self, problem: ConvProblem, target: Target) -> Plan:
        return FAMILIES[self.family].build(problem, target, self.config)

    def variants(self, pins: Sequence[Pin]) -> list["Choice"]:
        configs = FAMILIES[self.family].variants(self.config)
        return [replace(self, config=c) for c in configs if all(getattr(c, field) == value for field, value in pins)]


@dataclass(frozen=True)
class Ranking:
    choices: list[Choice]  # the best first; never empty
    rejected: dict[str, str]

    def untuned(self) -> Choice:
        """Among near equals, a common tile (2^n or 3 * 2^n pixels) wins: other image sizes will reuse its binary."""

        def handicapped_us(choice: Choice) -> float:
            odd_factor = choice.config.tile_m // (choice.config.tile_m & -choice.config.tile_m)
            return choice.estimate_us * (1 if odd_factor <= 3 else _UNCOMMON_TILE_HANDICAP)

        return min(self.choices, key=handicapped_us)

    def candidates(self, effort: str) -> list[Choice]:
        """What tuning times. The model ranks tile sizes well, so the count goes to designs that differ otherwise."""
        count, per_design = _BREADTH[effort]
        seen: Counter[object] = Counter()
        chosen = [self.untuned()]
        for choice in self.choices:
            if len(chosen) == count or choice.estimate_us > _HOPELESS * self.choices[0].estimate_us:
                break
            seen[design := (choice.family, choice.config._replace(tile_m=0))] += 1
            if seen[design] <= per_design and choice != chosen[0]:
                chosen.append(choice)
        return chosen


def rank(problem: ConvProblem, target: Target, options: Options) -> Ranking:
    if options.family is not None and options.family not in FAMILIES:
        raise InvalidProblem(f"family is {options.family!r}; it must be one of {', '.join(map(repr, FAMILIES))}")
    choices, rejected = [], {}
    for name, family in FAMILIES.items():
        if options.family not in (None, name):
            rejected[name] = f"the family option asks for {options.family}"
        elif isinstance(configs := family.configs(problem, target, dict(options.config)), str):
            rejected[name] = configs
        else:
            choices += [Choice(name, config, family.estimate(problem, target, config)) for config in configs]
    if not choices:
        reasons = "".join(f"\n  {name}: {reason}" for name, reason in rejected.items())
        raise Unsupported(f"no kernel family can run {problem} on {target.arch} with these options:{reasons}")
    return Ranking(sorted(choices, key=lambda choice: choice.estimate_us), rejected)
