"""Every way to run a problem, ranked by the cost model."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from convsmith.errors import InvalidProblem, Unsupported
from convsmith.kernels.family import Family
from convsmith.kernels.registry import FAMILIES, FAMILIES_BY_KIND
from convsmith.program.program import Program
from convsmith.settings import Options, Pin
from convsmith.spec.problem import Problem
from convsmith.spec.sizes import Undecided
from convsmith.spec.substitution import at_typical_sizes
from convsmith.spec.target import Target

# effort: (how many candidates at most, how many of one design, how many places each approach is sure of)
_BREADTH = {"quick": (6, 1, 1), "full": (48, 2, 4)}
# A config whose estimate is this far behind the best is no candidate: the model errs by much less.
_HOPELESS = 2.0


@dataclass(frozen=True)
class Choice:
    kernels: Family[Any, Any]
    config: Any
    estimate_us: float

    @property
    def family(self) -> str:
        return self.kernels.name

    def build(self, problem: Problem, target: Target) -> Program:
        return self.kernels.build(problem, target, self.config)

    def variants(self, pins: Sequence[Pin]) -> list["Choice"]:
        configs = self.kernels.variants(self.config)
        return [replace(self, config=c) for c in configs if all(getattr(c, field) == value for field, value in pins)]


@dataclass(frozen=True)
class Ranking:
    choices: list[Choice]  # the best first; never empty
    rejected: dict[str, str]
    # For a problem of open sizes, only building a choice shows whether one kernel serves them all.
    why_unbuildable: Callable[[Choice], Undecided | None] = lambda _: None

    def in_untuned_order(self) -> list[Choice]:
        return sorted(self.choices, key=lambda each: each.estimate_us * each.kernels.handicap(each.config))

    def untuned(self) -> Choice:
        errors = []
        for choice in self.in_untuned_order():
            if (error := self.why_unbuildable(choice)) is None:
                return choice
            errors.append(error)
        raise next((error for error in errors if error.condition is not None), errors[0])

    def candidates(self, effort: str) -> list[Choice]:
        """What tuning times, the untuned choice first."""
        count, per_design, per_approach = _BREADTH[effort]
        designs: Counter[object] = Counter()
        approaches: Counter[object] = Counter()
        sure, others = [self.untuned()], list[Choice]()
        for choice in self.choices:
            if choice.estimate_us > _HOPELESS * self.choices[0].estimate_us:
                break
            if self.why_unbuildable(choice):
                continue
            family = choice.kernels
            designs[design := (family.name, family.design(choice.config))] += 1
            if designs[design] <= per_design and choice != sure[0]:
                approaches[approach := (family.name, family.approach(choice.config))] += 1
                (sure if approaches[approach] <= per_approach else others).append(choice)
        return [*sure, *others][:count]


def options_for(problem: Problem, options: Options) -> Options:
    return options if problem.takes_pins else options._replace(family=None, config=())


def rank(problem: Problem, target: Target, options: Options) -> Ranking:
    families, options = FAMILIES_BY_KIND[problem.kind], options_for(problem, options)
    if options.family is not None and options.family not in FAMILIES:
        raise InvalidProblem(f"family is {options.family!r}; it must be one of {', '.join(map(repr, FAMILIES))}")
    absent = [name for name in FAMILIES if name not in families] if problem.takes_pins else []
    lack = "it does not run image filters" if problem.kind == "filter" else f"it has no {problem.kind} kernel"
    choices, rejected = [], dict.fromkeys(absent, lack)
    example = at_typical_sizes(problem)
    for name, family in families.items():
        if options.family not in (None, name):
            rejected[name] = f"the family option asks for {options.family}"
        elif isinstance(configs := family.configs(problem, target, dict(options.config)), str):
            rejected[name] = configs
        else:
            choices += [Choice(family, config, family.estimate(example, target, config)) for config in configs]
    if not choices:
        reasons = "".join(f"\n  {name}: {reason}" for name, reason in rejected.items())
        raise Unsupported(f"no kernel family can run {problem} on {target.arch} with these options:{reasons}")
    ranking = Ranking(sorted(choices, key=lambda choice: choice.estimate_us), rejected)

    def why_unbuildable(choice: Choice) -> Undecided | None:
        try:
            if reason := choice.kernels.why_config_unsupported(problem, target, choice.config):
                raise Undecided(reason)
            choice.build(problem, target)
        except Undecided as error:
            return Undecided(f"the {choice.family} kernel for {problem}: {error}", error.condition)
        return None

    return ranking if example is problem else replace(ranking, why_unbuildable=why_unbuildable)
