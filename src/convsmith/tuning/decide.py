"""Turns the tune option into one choice, and says what the choice rests on."""

from collections.abc import Sequence
from dataclasses import dataclass

from convsmith.runtime.gpu import Gpu
from convsmith.settings import Options
from convsmith.spec.problem import ConvProblem
from convsmith.spec.target import Target
from convsmith.tuning import saved
from convsmith.tuning.select import Choice, rank
from convsmith.tuning.tuner import time_choices


@dataclass(frozen=True)
class Decision:
    choice: Choice
    effort: str | None = None  # None for an estimate
    time_us: float | None = None
    timings: tuple[tuple[Choice, float], ...] = ()  # if they were taken just now

    def satisfies(self, tune: str) -> bool:
        return tune not in saved.EFFORTS or self.effort in saved.EFFORTS[saved.EFFORTS.index(tune) :]


def without_timing(problem: ConvProblem, target: Target, options: Options) -> Decision:
    if options.tune != "estimate" and (found := saved.look_up(problem, target, options)):
        choice, record = found
        return Decision(choice, record.effort, record.time_us)
    return Decision(rank(problem, target, options).untuned())


def by_timing(
    gpu: Gpu, target: Target, problem: ConvProblem, numbers: Sequence[float], options: Options, effort: str
) -> Decision:
    candidates = rank(problem, target, options).candidates(effort)
    timings = time_choices(gpu, target, problem, numbers, candidates, lambda choice: choice.variants(options.config))
    choice, time_us = timings[0]
    subject = saved.subject_of(problem, target, options)
    saved.save(saved.Record(subject, choice.family, choice.config._asdict(), time_us, effort))
    return Decision(choice, effort, time_us, tuple(timings))
