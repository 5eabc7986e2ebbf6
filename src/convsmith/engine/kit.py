"""The choices and the binaries of one engine for one architecture: what its file carries beside the model."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

from convsmith.errors import ModelError
from convsmith.execute.on_cpu import Problem
from convsmith.kernels.families import strided_plan
from convsmith.kernels.plan import KernelSpec, Plan
from convsmith.runtime import binaries, nvrtc
from convsmith.runtime.gpu import Gpu
from convsmith.runtime.store import key_of
from convsmith.settings import Options
from convsmith.spec.problem import ConvProblem
from convsmith.spec.target import Target
from convsmith.tuning import decide, progress, saved
from convsmith.tuning.decide import Decision
from convsmith.tuning.select import rank

_LAUNCH_US = 1.7  # of a copy that is too small to take longer


@dataclass
class Kit:
    """Keys are digests: of a question about a problem, and of a kernel's source."""

    arch: str
    gpu: str
    sm_count: int
    l2_bytes: int
    answers: dict[str, Any] = field(default_factory=dict)
    cubins: dict[str, bytes] = field(default_factory=dict)
    nvrtc: tuple[int, int] | None = None  # the newest version that built any of them, if that was recorded

    @classmethod
    def empty(cls, target: Target) -> "Kit":
        return cls(target.arch, target.model, target.sm_count, target.l2_bytes)

    def is_well_formed(self) -> bool:
        def is_answer(answer: Any) -> bool:
            match answer:
                case {"family": str(), "config": dict(), "effort": effort, "time_us": time_us}:
                    return effort in (None, *saved.EFFORTS) and (time_us is None or saved.is_time(time_us))
            return answer is False or saved.is_time(answer)

        match self:
            case Kit(str(), str(), int(sm_count), int(l2_bytes), nvrtc=None | (int(), int())):
                return 0 < sm_count < 2**16 and 0 < l2_bytes < 2**40 and all(map(is_answer, self.answers.values()))
        return False


class Planner:
    """Chooses each problem's plan, and advises the passes. It keeps the answers, so that a load need not think."""

    def __init__(self, target: Target, options: Options, kit: Kit, may_compile: bool = True) -> None:
        self.target, self.kit, self._options, self._may_compile = target, kit, options, may_compile
        self._untimed = cache(lambda problem: rank(problem, target, options).untuned())
        self._decisions: dict[ConvProblem, Decision] = {}
        self._asked: set[str] = set()

    @contextmanager
    def one_build(self) -> Iterator[set[str]]:
        """Yields the keys of the answers that it takes."""
        self._asked = set()
        try:
            yield self._asked
        finally:
            self._untimed.cache_clear()
            self._decisions.clear()

    def _key(self, question: str, problem: ConvProblem) -> str:
        subject = saved.subject_of(problem, self.target, self._options) | {"gpu": None, "sm_count": None}
        self._asked.add(key := key_of(question, json.dumps(subject, sort_keys=True)))
        return key

    def _answer(self, key: str, find: Callable[[], Any]) -> Any:
        if isinstance(self.kit.answers.get(key), dict | None):
            self.kit.answers[key] = find()
        return self.kit.answers[key]

    def time_us(self, problem: ConvProblem) -> float:
        return float(self._answer(self._key("time", problem), lambda: self._untimed(problem).estimate_us))

    def copies_input(self, problem: ConvProblem) -> bool:
        key = self._key("relayout", problem)
        return bool(self._answer(key, lambda: getattr(self._untimed(problem).config, "relayout", "") == "input"))

    def copy_us(self, moved_bytes: int) -> float:
        rate = self._answer("bytes_per_us", lambda: self.target.rates.memory_gb_per_s * 1e3)
        return _LAUNCH_US + moved_bytes / max(float(rate), 1)

    def decision(self, problem: ConvProblem) -> Decision:
        if problem not in self._decisions:
            kept = self.kit.answers.get(self._key("choice", problem))
            if isinstance(kept, dict) and (
                choice := saved.restored(problem, self.target, kept["family"], kept["config"])
            ):
                self._keep(problem, Decision(choice, kept["effort"], kept["time_us"]))
            elif self._options.tune != "estimate" and (found := saved.look_up(problem, self.target, self._options)):
                self._keep(problem, Decision(found[0], found[1].effort, found[1].time_us))
            else:
                self._keep(problem, Decision(self._untimed(problem)))
        return self._decisions[problem]

    def _keep(self, problem: ConvProblem, decision: Decision) -> None:
        self._decisions[problem], choice = replace(decision, timings=()), decision.choice
        self.kit.answers[self._key("choice", problem)] = {
            "family": choice.family,
            "config": choice.config._asdict(),
            "effort": decision.effort,
            "time_us": decision.time_us,
        }

    def untuned(self, problems: Iterable[ConvProblem]) -> list[ConvProblem]:
        """Those that the tune option asks more for."""
        return [problem for problem in problems if not self.decision(problem).satisfies(self._options.tune)]

    def tune(self, gpu: Gpu, problems: Mapping[ConvProblem, Sequence[float]]) -> None:
        """Each comes with its numbers. The later layers' candidates are compiled while the earlier ones are timed."""
        if not (wanted := self.untuned(problems)):
            return
        self._require_compiler("tuning")
        effort, target, jobs = self._options.tune, self.target, dict[str, Any]()
        pool = ThreadPoolExecutor(os.cpu_count())

        def submit(problem: ConvProblem) -> list[Any]:
            choices = rank(problem, target, self._options).candidates(effort)
            launches = [launch for choice in choices for launch in choice.build(problem, target).launches]
            for launch in launches:
                if launch.source not in jobs:
                    jobs[launch.source] = pool.submit(gpu.function, launch, target)
            return [jobs[launch.source] for launch in launches]

        try:
            waiting = [submit(wanted[0])]
            for index, problem in progress.shown(enumerate(wanted), len(wanted), f"tuning {len(wanted)} layers"):
                waiting += map(submit, wanted[len(waiting) : index + 3])
                wait(waiting[index])
                with progress.hidden():
                    timed = decide.by_timing(gpu, target, problem, problems[problem], self._options, effort)
                self._keep(problem, timed)
        finally:
            pool.shutdown(cancel_futures=True)

    def plan(self, problem: Problem) -> Plan:
        """A plan for another GPU of the architecture is right too, and is taken if only its binaries are at hand."""
        if isinstance(problem, ConvProblem):
            build = partial(self.decision(problem).choice.build, problem)
        else:
            build = partial(strided_plan, problem)
        plan = build(self.target)
        if self.kit.cubins and not all(map(self.cubin, plan.launches)):
            twin = build(replace(self.target, sm_count=self.kit.sm_count, l2_bytes=self.kit.l2_bytes))
            plan = twin if all(map(self.cubin, twin.launches)) else plan
        return plan

    def cubin(self, launch: KernelSpec) -> bytes | None:
        return self.kit.cubins.get(key_of(launch.source))

    def compile(self, launches: Iterable[KernelSpec], gpu: Gpu | None) -> None:
        """Load the kernels on the GPU; with none, put their cubins in the kit."""

        def provide(launch: KernelSpec) -> None:
            cubin = self.cubin(launch)
            if cubin is None or (gpu and self.target.carrier):
                self._require_compiler(f"the kernel {launch.name} for these inputs")
            if gpu:
                gpu.function(launch, self.target, cubin)
            elif cubin is None:
                architecture = binaries.architecture_for(self.target)
                self.kit.cubins[key_of(launch.source)] = binaries.binary(launch.source, architecture)
                self.kit.nvrtc = max(nvrtc.version(), self.kit.nvrtc or (0, 0))

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(provide, {launch.source: launch for launch in launches}.values()))

    def _require_compiler(self, purpose: str) -> None:
        if not self._may_compile:
            raise ModelError(
                f"{purpose} needs compiling, and the engine was loaded with rebuild=False; "
                "use the shapes and strides that it was built for, or pass rebuild=True"
            )
