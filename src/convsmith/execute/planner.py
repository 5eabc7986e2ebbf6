"""Turns a program of problems into a program of launches. Calls, image filters and networks all go through this."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace
from functools import partial

from convsmith.program.program import Program
from convsmith.runtime.compile_pool import CompilePool
from convsmith.runtime.gpu import Gpu
from convsmith.settings import Options
from convsmith.spec.problem import Problem
from convsmith.spec.sizes import largest
from convsmith.spec.substitution import at_typical_sizes
from convsmith.spec.target import Target
from convsmith.tuning import progress, saved
from convsmith.tuning.length_classes import choice_by_class
from convsmith.tuning.measure import Sample
from convsmith.tuning.select import Choice, Ranking, options_for, rank
from convsmith.tuning.tuner import time_choices

_COMPILED_AHEAD = 2  # problems, whose candidates are compiled while an earlier one's are timed


@dataclass(frozen=True)
class Decision:
    """A choice, and what it rests on."""

    choice: Choice
    effort: saved.Effort | None = None  # None for an estimate
    time_us: float | None = None
    timings: tuple[tuple[Choice, float], ...] = ()  # if they were taken just now


def satisfies(effort: str | None, tune: str) -> bool:
    """Whether a choice that was tuned with this effort is all that the tune option asks for."""
    return tune not in saved.EFFORTS or effort in saved.EFFORTS[saved.EFFORTS.index(tune) :]


def samples_of(program: Program, scalars: Sequence[float]) -> dict[Problem, Sample]:
    """The program's distinct problems, each with its own scalars."""
    return {step.problem: Sample(step.scalars_among(scalars)) for step in program.steps if step.problem}


class Planner:
    """Decides each problem once: by timing if it is asked to tune, else by a saved result, else by the cost model."""

    def __init__(self, target: Target, options: Options) -> None:
        self.target, self.options = target, options
        self._decisions: dict[Problem, Decision] = {}
        self._alone: dict[Problem, Program] = {}

    def ranking(self, problem: Problem) -> Ranking:
        return rank(problem, self.target, self.options)

    def decision(self, problem: Problem) -> Decision:
        if problem not in self._decisions:
            self._keep(problem, self._untimed(problem))
        return self._decisions[problem]

    def _untimed(self, problem: Problem) -> Decision:
        example = at_typical_sizes(problem)
        if (
            self.options.tune != "estimate"
            and example is problem
            and (found := saved.look_up(problem, self.target, self.options))
        ):
            choice, record = found
            return Decision(choice, record.effort, record.time_us)
        return Decision(self._best_estimate(problem))

    def _best_estimate(self, problem: Problem) -> Choice:
        return choice_by_class(problem, self.target, self.options) or self.ranking(problem).untuned()

    def _keep(self, problem: Problem, decision: Decision) -> None:
        self._decisions[problem] = decision
        self._alone.pop(problem, None)

    def untuned(self, samples: Mapping[Problem, Sample]) -> dict[Problem, Sample]:
        """Those for which the tune option asks more than has been done."""
        return {
            problem: sample
            for problem, sample in samples.items()
            if problem.has_work and not satisfies(self.decision(problem).effort, self.options.tune)
        }

    @property
    def effort(self) -> saved.Effort:
        """The effort of any tuning that it does now. That is full, unless the tune option is "quick"."""
        return "quick" if self.options.tune == "quick" else "full"

    def tune(self, gpu: Gpu, samples: Mapping[Problem, Sample]) -> None:
        """Times these problems' candidates, and saves the winners."""
        problems, target, effort = list(samples), self.target, self.effort
        if len(problems) == 1:
            self._time(gpu, problems[0], samples[problems[0]], self.ranking(problems[0]).candidates(effort), effort)
            return
        with CompilePool(partial(gpu.function, target=target)) as pool:
            queue: list[tuple[list[Choice], list[Future[object]]]] = []
            for index, problem in progress.shown(enumerate(problems), len(problems), f"tuning {len(problems)} layers"):
                for later in problems[len(queue) : index + 1 + _COMPILED_AHEAD]:
                    choices = self.ranking(later).candidates(effort)
                    example = at_typical_sizes(later)
                    launches = (launch for choice in choices for launch in choice.build(example, target).launches)
                    queue.append((choices, pool.submit(launches)))
                choices, jobs = queue[index]
                wait(jobs)
                with progress.hidden():
                    self._time(gpu, problem, samples[problem], choices, effort)

    def _time(self, gpu: Gpu, problem: Problem, sample: Sample, choices: list[Choice], effort: saved.Effort) -> None:
        """A problem of open sizes is timed at its typical ones. Its winner is no result for those alone."""
        pins, example = options_for(problem, self.options).config, at_typical_sizes(problem)
        sample = sample._replace(scalars=at_typical_sizes(tuple(sample.scalars)))
        timings = time_choices(gpu, self.target, example, sample, choices, lambda choice: choice.variants(pins))
        choice, time_us = timings[0]
        if example is problem:
            subject = saved.subject_of(problem, self.target, self.options)
            saved.save(saved.Record(subject, choice.family, choice.config._asdict(), time_us, effort))
        self._keep(problem, Decision(choice, effort, time_us, tuple(timings)))

    def alone(self, problem: Problem) -> Program:
        """The chosen launches, as a program of this problem alone."""
        if problem not in self._alone:
            self._alone[problem] = self.decision(problem).choice.build(problem, self.target)
        return self._alone[problem]

    def plan(self, program: Program) -> Program:
        """The program with every step's launches, and with room in its workspace for theirs."""
        steps = tuple(step.run_by(self.alone(step.problem)) if step.problem else step for step in program.steps)
        ends = (step.workspace.offset_bytes + largest(step.workspace_bytes) for step in steps)
        return replace(program, steps=steps, workspace_bytes=max([program.workspace_bytes, *ends]))
