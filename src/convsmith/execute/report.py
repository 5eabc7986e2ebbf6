"""What `explain` and `tune` return: every launch of a call, and why the other families were passed over."""

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from enum import Enum, auto
from typing import Any

from convsmith.errors import DeviceError
from convsmith.execute.route import Route
from convsmith.kernels.plan import KernelSpec
from convsmith.runtime import binaries, driver
from convsmith.settings import Options
from convsmith.spec.problem import ConvProblem
from convsmith.spec.target import Target
from convsmith.tuning import decide, saved
from convsmith.tuning.select import Ranking, rank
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
    subject: tuple[ConvProblem, Sequence[float]] | None = None  # of the launches: the problem and its numbers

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
    problem: ConvProblem,
    route: Route,
    options: Options,
    *,
    result: str,
    notes: Sequence[str],
    numbers: Sequence[float],
    timing: Timing,
) -> Report:
    target, notes = route.target, list(notes)
    if timing is Timing.CANDIDATES and route.gpu is None:
        reason = driver.absence() or f"this call would run on {route.device!r}"
        raise DeviceError(f"tuning times kernels on a GPU, but {reason}; cs.explain gives the estimate without one")
    if problem.output.size == 0 or target is None:
        note = (
            "runs in NumPy and BLAS; set arch to see a GPU's kernels" if problem.output.size else "nothing to compute"
        )
        return Report(str(problem), result, route.device, target, notes=[*notes, *_unused(problem, []), note])

    timing = timing if problem.pixels else Timing.NOTHING
    if route.copies:
        problem = problem.compacted()
        notes.append(HOST_COPIES)
    if timing is Timing.CANDIDATES and route.gpu:
        effort = options.tune if options.tune in saved.EFFORTS else "full"
        decision = decide.by_timing(route.gpu, target, problem, numbers, options, effort)
    else:
        decision = decide.without_timing(problem, target, options)
        if not decision.satisfies(options.tune):
            notes.append(f"a call on a GPU would first tune ({options.tune!r}), and may then run another kernel")
    if timing is Timing.CHOICE and route.gpu:
        timings = time_choices(route.gpu, target, problem, numbers, [decision.choice])
        decision = replace(decision, time_us=timings[0][1], timings=tuple(timings))
    plan = decision.choice.build(problem, target)
    return Report(
        str(problem),
        result,
        route.device,
        target,
        list(plan.launches),
        _passed_over(rank(problem, target, options), decision),
        plan.workspace_bytes,
        basis="timed" if decision.timings else "saved" if decision.effort else "estimate",
        estimate_us=decision.choice.estimate_us,
        time_us=decision.time_us,
        candidates=[Candidate(c.family, c.config._asdict(), us, c.estimate_us) for c, us in decision.timings],
        notes=notes + _unused(problem, plan.launches),
        subject=(problem, numbers),
    )


def _unused(problem: ConvProblem, launches: Sequence[KernelSpec]) -> list[str]:
    used = problem.precision == "full" or any(launch.precision != "full" for launch in launches)
    return [] if used else [f"precision={problem.precision!r} permits less, but the sums are computed in full"]


def _passed_over(ranking: Ranking, decision: decide.Decision) -> dict[str, str]:
    reasons = dict(ranking.rejected)
    for choice, time_us in decision.timings:
        reasons.setdefault(choice.family, f"it is slower: its best took {time_us:.2f} us")
    for choice in ranking.choices:
        reasons.setdefault(choice.family, f"it is slower: its best estimate is {choice.estimate_us:.1f} us")
    reasons.pop(decision.choice.family, None)
    return reasons
