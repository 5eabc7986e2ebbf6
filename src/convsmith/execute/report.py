"""What `explain` and `tune` return: every launch of a call, and why the other families were passed over."""

import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from enum import Enum, auto
from typing import Any

from convsmith.errors import DeviceError
from convsmith.execute.planner import Decision, Planner, samples_of
from convsmith.execute.route import Route
from convsmith.program.launch import KernelSpec
from convsmith.program.program import Program
from convsmith.runtime import binaries, driver
from convsmith.settings import Options
from convsmith.spec.conv import ConvProblem
from convsmith.spec.problem import Problem
from convsmith.spec.target import Target
from convsmith.tuning.select import Ranking
from convsmith.tuning.tuner import time_choices

HOST_COPIES = "the arrays are in host memory: each call copies them to the GPU, and the result back"
_WIDTH = 110


class Timing(Enum):
    """What a report times."""

    NOTHING = auto()
    CHOICE = auto()  # the plan that a call would run, if on a GPU
    CANDIDATES = auto()


@dataclass(frozen=True)
class Candidate:
    family: str
    config: Mapping[str, Any]
    time_us: float
    estimate_us: float


@dataclass(frozen=True, repr=False)
class Report:
    """Prints as a table. `time_us` is None unless the plan has been timed, now or for a saved result."""

    problem: str
    result: str
    device: str
    target: Target | None = None
    launches: list[KernelSpec] = field(default_factory=list)
    rejected: dict[str, str] = field(default_factory=dict)
    workspace_bytes: int = 0
    basis: str | None = None  # "estimate", "saved" or "timed"
    estimate_us: float | None = None
    time_us: float | None = None
    candidates: list[Candidate] = field(default_factory=list)  # the winner first
    notes: list[str] = field(default_factory=list)
    subject: tuple[Problem, Sequence[float]] | None = None  # of the launches: the problem and its scalars

    def compile(self) -> list[bytes]:
        """A cubin for each launch. This needs NVRTC, and no GPU."""
        if self.target is None:
            return []
        return [binaries.binary(launch.source, binaries.architecture_for(self.target)) for launch in self.launches]

    def as_dict(self) -> dict[str, Any]:
        """Everything but the sources, ready for JSON."""
        shown = ("name", "family", "config", "grid", "cluster", "threads", "shared_bytes")
        entries = {name: value for name, value in vars(self).items() if name not in ("target", "subject")}
        return entries | {
            "arch": self.target and self.target.arch,
            "launches": [{name: getattr(launch, name) for name in shown} for launch in self.launches],
            "candidates": [asdict(candidate) for candidate in self.candidates],
        }

    def __repr__(self) -> str:
        device = f"{self.device}, {self.target.arch} ({self.target.model})" if self.target else self.device
        rows = [("problem", self.problem), ("result", self.result), ("device", device)]
        for number, launch in enumerate(self.launches, 1):
            blocks = launch.grid[0] * launch.grid[1] * launch.grid[2]
            shape = f"{blocks} blocks of {launch.threads} threads, {launch.shared_bytes} bytes of shared memory"
            rows.append((f"launch {number}", f"{launch.name}: {shape}"))
        if self.launches:
            time = (
                f"{self.time_us:.2f} us, {self.basis}"
                if self.time_us
                else f"about {self.estimate_us:.1f} us, estimated"
            )
            rows += [("family", self.launches[0].family), ("config", _choices(self.launches[0].config))]
            rows += [("workspace", f"{self.workspace_bytes} bytes"), ("time", time)]
        rows += [(f"not {family}", reason) for family, reason in self.rejected.items()]
        rows += [("note", note) for note in self.notes]
        rows += [
            (f"{c.time_us:.2f} us", f"{c.family} {_choices(c.config)}")
            for c in self.candidates[:5]
            if self.candidates[1:]
        ]
        if len(self.candidates) > 5:
            rows.append(("", f"and {len(self.candidates) - 5} slower candidates"))
        margin = max(len(label) for label, _ in rows) + 2
        return "\n".join(
            textwrap.fill(text, _WIDTH, initial_indent=label.ljust(margin), subsequent_indent=" " * margin)
            for label, text in rows
        )


def _choices(config: Mapping[str, Any]) -> str:
    return " ".join(f"{name}={value}" for name, value in config.items())


def report(
    program: Program,
    route: Route,
    options: Options,
    *,
    subject: str,
    result: str,
    notes: Sequence[str],
    scalars: Sequence[float],
    timing: Timing,
) -> Report:
    """Of an unplanned program. The candidates, and the reasons against other families, are those of its first step."""
    target, gpu, notes, samples = route.target, route.gpu, list(notes), samples_of(program, scalars)
    if timing is Timing.CANDIDATES and gpu is None:
        reason = driver.absence() or f"this call would run on {route.device!r}"
        raise DeviceError(f"tuning times kernels on a GPU, but {reason}; cs.explain gives the estimate without one")
    if not samples or target is None:
        note = "runs in NumPy and BLAS; set arch to see a GPU's kernels" if samples else "nothing to compute"
        return Report(subject, result, route.device, target, notes=[*notes, *_unused(samples, []), note])

    if route.copies:
        notes.append(HOST_COPIES)
    planner, timeable = Planner(target, options), {each: sample for each, sample in samples.items() if each.has_work}
    if timing is Timing.CANDIDATES and gpu and timeable:
        planner.tune(gpu, timeable)
    elif planner.untuned(samples):
        notes.append(f"a call on a GPU would first tune ({options.tune!r}), and may then run another kernel")
    decisions = {problem: planner.decision(problem) for problem in samples}
    if timing is Timing.CHOICE and gpu:
        for problem, sample in timeable.items():
            timings = time_choices(gpu, target, problem, sample, [decisions[problem].choice])
            decisions[problem] = replace(decisions[problem], time_us=timings[0][1], timings=tuple(timings))

    (problem, first), program = next(iter(decisions.items())), planner.plan(program)
    each_step = [decisions[step.problem] for step in program.steps if step.problem]
    times = [decision.time_us for decision in each_step if decision.time_us is not None]
    return Report(
        subject,
        result,
        route.device,
        target,
        program.launches,
        _passed_over(planner.ranking(problem), first),
        program.workspace_bytes,
        basis="timed" if first.timings else "saved" if first.effort else "estimate",
        estimate_us=sum(decision.choice.estimate_us for decision in each_step),
        time_us=sum(times) if len(times) == len(each_step) else None,
        candidates=[Candidate(c.family, c.config._asdict(), us, c.estimate_us) for c, us in first.timings],
        notes=notes + _unused(samples, program.launches),
        subject=(problem, samples[problem].scalars),
    )


def _unused(problems: Iterable[Problem], launches: Sequence[KernelSpec]) -> list[str]:
    """A note on a precision that was asked for, and that no launch makes use of."""
    asked = {problem.precision for problem in problems if isinstance(problem, ConvProblem)}
    unused = set() if any(launch.precision != "full" for launch in launches) else asked - {"full"}
    return [f"precision={each!r} allows less, but these kernels compute in full precision" for each in unused]


def _passed_over(ranking: Ranking, decision: Decision) -> dict[str, str]:
    reasons = dict(ranking.rejected)
    for choice, time_us in decision.timings:
        reasons.setdefault(choice.family, f"it is slower: its best took {time_us:.2f} us")
    for choice in ranking.choices:
        reasons.setdefault(choice.family, f"it is slower: its best estimate is {choice.estimate_us:.1f} us")
    reasons.pop(decision.choice.family, None)
    return reasons
