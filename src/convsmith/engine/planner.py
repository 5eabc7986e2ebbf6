"""An engine's planner. It also advises the passes, and records its answers and cubins for the engine's file."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import wait
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from convsmith.engine.build import Basis
from convsmith.errors import ModelError, Unsupported
from convsmith.execute.planner import Decision, Planner, satisfies
from convsmith.kernels.costs import costs_of
from convsmith.kernels.transforms.relayout import Costs
from convsmith.program.launch import KernelSpec
from convsmith.program.program import Program
from convsmith.runtime import binaries, nvrtc
from convsmith.runtime.compile_pool import CompilePool
from convsmith.runtime.gpu import Gpu
from convsmith.runtime.store import key_of
from convsmith.settings import Options
from convsmith.spec.problem import Problem
from convsmith.spec.sizes import Undecided, typical
from convsmith.spec.substitution import Template
from convsmith.spec.target import Target
from convsmith.tuning import progress, saved
from convsmith.tuning.measure import Sample
from convsmith.tuning.select import Choice

_PATIENCE_S = 1.0  # before progress is shown
_FUSIONS = ("fused", "excitation", "fused_wgrad")
_ANY_GPU = {"gpu": None, "sm_count": None}


def _as_text(subject: dict[str, Any]) -> str:
    return json.dumps(subject | _ANY_GPU, sort_keys=True, default=repr)


class KeptChoice(NamedTuple):
    family: str
    config: dict[str, Any]
    effort: saved.Effort | None
    time_us: float | None


@dataclass
class KernelBundle:
    """An engine's choices and cubins for one architecture.

    An answer's key is a digest of a question about a problem, and a cubin's is a digest of its source. The answers let
    another GPU of the architecture, or a later release, plan the same network the same way without tuning again.
    """

    arch: str
    gpu: str
    sm_count: int
    l2_bytes: int
    answers: dict[str, KeptChoice | float] = field(default_factory=dict)
    nvrtc: tuple[int, int] | None = None  # the newest version that built any of the cubins, if that was recorded
    cubins: dict[str, bytes] = field(default_factory=dict)

    def __post_init__(self) -> None:
        times = (each.time_us if isinstance(each, KeptChoice) else each for each in self.answers.values())
        if not all(saved.is_time(time) for time in times if time):
            raise ValueError("its choices are malformed")

    @classmethod
    def empty(cls, target: Target) -> "KernelBundle":
        return cls(target.arch, target.model, target.sm_count, target.l2_bytes)

    def cubin(self, launch: KernelSpec) -> bytes | None:
        return self.cubins.get(key_of(launch.source))


class EnginePlanner(Planner):
    def __init__(self, target: Target, options: Options, bundle: KernelBundle, may_compile: bool = True) -> None:
        super().__init__(target, options)
        self.bundle, self._may_compile = bundle, may_compile
        self._estimates: dict[Problem, Choice] = {}
        self._subjects: dict[Problem, str] = {}
        self._asked: set[str] = set()
        self._ahead: CompilePool | None = None
        self.shows_progress = False

    def begin_build(self) -> set[str]:
        """Forgets the last build's plans, and returns a set that gathers the keys of the answers taken from now on.

        A build's plans are kept until the next begins, because new weights need the same plans again.
        """
        self._estimates, self._subjects, self._decisions, self._alone = {}, {}, {}, {}
        self._asked = set()
        return self._asked

    def _key(self, question: str, problem: Problem) -> str:
        if problem not in self._subjects:
            subject = saved.subject_of(problem, self.target, self.options)
            if ranges := Template(problem).ranges:
                subject["ranges"] = sorted(ranges)
            self._subjects[problem] = _as_text(subject)
        return self._ask(question, self._subjects[problem])

    def _ask(self, question: str, subject: str) -> str:
        self._asked.add(key := key_of(question, subject))
        return key

    def _answer(self, key: str, find: Callable[[], float]) -> float:
        known = self.bundle.answers.get(key)
        if known is None or isinstance(known, KeptChoice):
            known = self.bundle.answers[key] = find()
        return known

    # ---- The Advisor of the passes ----

    def time_us(self, problem: Problem) -> float:
        """Most fusions that are asked about have no kernel. That answer is kept too, as a time of zero."""

        def find() -> float:
            try:
                return self._best_estimate(problem).estimate_us
            except Unsupported:
                if problem.kind not in _FUSIONS:  # the user may see this error, and needs each family's reason
                    raise
                return 0

        if not (time_us := self._answer(self._key("time", problem), find)):
            raise Unsupported(f"no kernel family can run {problem} on {self.target.arch}")
        return time_us

    def copies_input(self, problem: Problem) -> bool:
        def find() -> bool:
            return getattr(self._best_estimate(problem).config, "relayout", "") == "input"

        return bool(self._answer(self._key("relayout", problem), find))

    def _memory_us(self, moved_bytes: float) -> float:
        return moved_bytes / max(self._answer("bytes_per_us", lambda: self.target.rates.memory_gb_per_s * 1e3), 1)

    def copy_us(self, moved_bytes: int) -> float:
        return costs_of(self.target, "relayout", Costs).launch_us + self._memory_us(typical(moved_bytes))

    def memory_floor_us(self, problem: Problem) -> float:
        return self._memory_us(max(typical(problem.traffic_bytes) - self.bundle.l2_bytes, 0))

    def expect(self, problem: Problem) -> None:
        """Starts compiling its kernels. An error can wait: if the step is kept, the network's layout raises it."""
        if self._ahead:
            with suppress(Unsupported, Undecided):
                self.alone(problem)

    # ---- Choices ----

    def _best_estimate(self, problem: Problem) -> Choice:
        """For these very sizes, since an engine that must take others has ranges."""
        if problem not in self._estimates:
            self._estimates[problem] = self.ranking(problem).untuned()
        return self._estimates[problem]

    def _untimed(self, problem: Problem) -> Decision:
        kept = self.bundle.answers.get(self._key("choice", problem))
        if isinstance(kept, KeptChoice) and (choice := saved.restored(problem, self.target, kept.family, kept.config)):
            return Decision(choice, kept.effort, kept.time_us)
        return super()._untimed(problem)

    def _keep(self, problem: Problem, decision: Decision) -> None:
        super()._keep(problem, replace(decision, timings=()))
        choice = decision.choice
        kept = KeptChoice(choice.family, choice.config._asdict(), decision.effort, decision.time_us)
        self.bundle.answers[self._key("choice", problem)] = kept

    def tune(self, gpu: Gpu, samples: Mapping[Problem, Sample]) -> None:
        self._require_compiler("tuning")
        super().tune(gpu, samples)

    def slice_count(self, problems: Sequence[Problem], race: Callable[[], tuple[int, float]] | None) -> int:
        """In how many slices of the batch these steps run. It is one, unless a timing has favoured more.

        `race` gives the fastest count, and the network's time with it. It is None if nothing may be timed now.
        """
        first, *later = (saved.subject_of(problem, self.target, self.options) for problem in problems)
        subject = first | {"operation": "stretch", "later": [each | _ANY_GPU for each in later]}
        kept = self.bundle.answers.get(key := self._ask("choice", _as_text(subject)))
        if not isinstance(kept, KeptChoice):
            kept = KeptChoice("slices", {"count": 1}, None, None)
            if self.options.tune != "estimate" and (record := saved.record_of(subject)):
                kept = KeptChoice(record.family, record.config, record.effort, record.time_us)
        if race and not satisfies(kept.effort, self.options.tune):
            count, time_us = race()
            kept = KeptChoice("slices", {"count": count}, self.effort, time_us)
            saved.save(saved.Record(subject, kept.family, kept.config, time_us, self.effort))
        self.bundle.answers[key] = kept
        return known if isinstance(known := kept.config.get("count"), int) else 1

    def basis(self, problems: Iterable[Problem]) -> Basis:
        efforts = {self.decision(problem).effort for problem in problems if problem.has_work}
        least = next((effort for effort in (None, *saved.EFFORTS) if effort in efforts), saved.EFFORTS[-1])
        return Basis(self.target.sm_count, least, self.options.family, self.options.config)

    # ---- Cubins ----

    def _provide(self, gpu: Gpu | None, launch: KernelSpec) -> None:
        cubin = self.bundle.cubin(launch)
        if cubin is None or (gpu and self.target.jit_target):
            self._require_compiler(f"the kernel {launch.name} for these inputs")
        if gpu:
            with gpu.beside_any_capture():  # on a thread of the pool, while the caller may be capturing
                gpu.function(launch, self.target, cubin)
        elif cubin is None:
            architecture = binaries.architecture_for(self.target)
            self.bundle.cubins[key_of(launch.source)] = binaries.binary(launch.source, architecture)
            self.bundle.nvrtc = max(nvrtc.version(), self.bundle.nvrtc or (0, 0))

    @contextmanager
    def compiling_ahead(self, gpu: Gpu | None) -> Iterator[None]:
        """Meanwhile a step's kernels are compiled as soon as they are chosen. `compile` then waits for those jobs."""
        with CompilePool(partial(self._provide, gpu)) as self._ahead:
            try:
                yield
            finally:
                self._ahead = None

    def alone(self, problem: Problem) -> Program:
        program = super().alone(problem)
        if self._ahead:
            self._ahead.submit(program.launches)
        return program

    def compile(self, launches: Iterable[KernelSpec], gpu: Gpu | None) -> None:
        """Loads the kernels on the GPU; with none, it puts their cubins in the bundle."""
        with nullcontext(self._ahead) if self._ahead else CompilePool(partial(self._provide, gpu)) as pool:
            jobs = pool.submit(launches)
            is_slow = self.shows_progress and wait(jobs, _PATIENCE_S).not_done
            for job in progress.shown(jobs, len(jobs), f"compiling {len(jobs)} kernels") if is_slow else jobs:
                job.result()

    def _require_compiler(self, purpose: str) -> None:
        if not self._may_compile:
            raise ModelError(
                f"{purpose} needs compiling, and the engine was loaded with rebuild=False; "
                "use the shapes and strides that it was built for, or pass rebuild=True"
            )
