"""The interface of a kernel family."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from convsmith.program.program import Program
from convsmith.spec.conv import ConvProblem
from convsmith.spec.problem import ProblemT
from convsmith.spec.sizes import Undecided, round_up
from convsmith.spec.substitution import at_typical_sizes
from convsmith.spec.target import Target

ConfigT = TypeVar("ConfigT")
ConvT = TypeVar("ConvT", bound=ConvProblem)
_MAX_CHOICE = 2**16


class NoConfig(NamedTuple):
    """For a family that has nothing to choose."""


class Pins(dict[str, Any]):
    """The fields of a config that the user has fixed."""

    def among(self, field: str, usual: Iterable[Any]) -> Iterable[Any]:
        return [self[field]] if field in self else usual

    def applied(self, fields: Sequence[str], rows: Sequence[tuple[Any, ...]]) -> list[tuple[Any, ...]]:
        """The rows of a table that agree with the pins; if none does, every row with the pins written over it."""
        pinned = [tuple(self.get(field, value) for field, value in zip(fields, row, strict=True)) for row in rows]
        return [row for row, same in zip(rows, pinned, strict=True) if row == same] or list(dict.fromkeys(pinned))


class Family(ABC, Generic[ProblemT, ConfigT]):
    """A kernel template and what is known about it. A config is a NamedTuple of free choices; the rest is derived."""

    name: str
    config_type: Any
    proposes_for_open_sizes = False  # true where sizes decide which kinds of config can run at all

    def why_unsupported(self, problem: ProblemT, target: Target) -> str | None:
        """Why no config of this family can run the problem, if that is so."""
        return None

    @abstractmethod
    def proposals(self, problem: ProblemT, target: Target, pins: Pins) -> Iterator[ConfigT]:
        """The configs worth considering that agree with the pins. Some may turn out to be unsupported."""

    @abstractmethod
    def why_config_unsupported(self, problem: ProblemT, target: Target, config: ConfigT) -> str | None:
        """Why this config cannot run the problem, if that is so."""

    @abstractmethod
    def estimate(self, problem: ProblemT, target: Target, config: ConfigT) -> float:
        """Microseconds for the whole program, comparable across families."""

    @abstractmethod
    def build(self, problem: ProblemT, target: Target, config: ConfigT) -> Program: ...

    def variants(self, config: ConfigT) -> list[ConfigT]:
        """Configs with the same binary that the model cannot tell from this one. Tuning tries them on its finalists."""
        return []

    def approach(self, config: ConfigT) -> object:
        """What kind of kernel the config is. The model may misjudge one kind against another, so tuning tries each."""
        return None

    def design(self, config: ConfigT) -> object:
        """The config without the sizes that the model ranks well. Tuning prefers candidates that differ in this."""
        return config

    def handicap(self, config: ConfigT) -> float:
        """How much faster than another this config must seem, to be chosen untimed."""
        return 1

    def proposals_for(self, problem: ProblemT, target: Target, pins: Pins) -> Iterator[ConfigT]:
        """What is worth considering is only a matter of speed, so most families are shown typical sizes."""
        return self.proposals(problem if self.proposes_for_open_sizes else at_typical_sizes(problem), target, pins)

    def configs(self, problem: ProblemT, target: Target, pins: Mapping[str, Any]) -> list[ConfigT] | str:
        """The supported configs that agree with the pins, or the reason why there is none.

        Arithmetic on open sizes is slow, so each config is checked at the typical ones only. `Ranking` does the rest.
        """
        try:
            if reason := self.why_unsupported(problem, target):
                return reason
        except Undecided as error:
            return str(error)
        kinds = self.config_type.__annotations__
        for field, value in pins.items():
            if field not in kinds:
                return f"it has no choice {field!r}; its choices are {', '.join(kinds)}"
            if type(value) is not kinds[field] or (kinds[field] is int and not 1 <= value <= _MAX_CHOICE):
                needed = f"positive int up to {_MAX_CHOICE}" if kinds[field] is int else kinds[field].__name__
                return f"{field} is {value!r}; it must be a {needed}"
        proposals = self.proposals_for(problem, target, Pins(pins))
        example = at_typical_sizes(problem)
        found = {c: self.why_config_unsupported(example, target, c) for c in proposals}
        sound = [config for config, why_config_unsupported in found.items() if why_config_unsupported is None]
        reasons = list(
            dict.fromkeys(why_config_unsupported for why_config_unsupported in found.values() if why_config_unsupported)
        )[:3]
        return sound or "; or ".join(reasons) or f"none of its tilings has {dict(pins)}"


class ConvFamily(Family[ConvT, ConfigT]):
    """A family of convolution kernels, with what the transforms that wrap it need to know."""

    forms_addresses = True  # its threads compute each load's address, which TMA would do for them

    def takes_phases(self, problem: ConvT) -> bool:
        """For a direct family: whether one launch can run all the phases of this transposed convolution."""
        return False

    def padded_channels(self, c: int, vector: int) -> int:
        """How many channels a group should have, if both operands are copied anyway."""
        return round_up(c, vector)


AnyConvFamily = ConvFamily[Any, Any]


class Wrapper(ConvFamily[ConvT, Any]):
    """Restates problems for another family, whose configs it shares."""

    proposes_for_open_sizes = True

    def __init__(self, family: AnyConvFamily) -> None:
        self.inner, self.name, self.config_type = family, family.name, family.config_type

    def variants(self, config: Any) -> list[Any]:
        return self.inner.variants(config)

    def approach(self, config: Any) -> object:
        return self.inner.approach(config)

    def design(self, config: Any) -> object:
        return self.inner.design(config)

    def handicap(self, config: Any) -> float:
        return self.inner.handicap(config)
