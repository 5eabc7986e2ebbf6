"""An engine's builds: one for each shape and layout of inputs that it has met."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import nullcontext

import numpy as np

from convsmith.engine.build import Block, Build, Request, build
from convsmith.engine.kit import Kit, Planner
from convsmith.engine.network import Network, Types
from convsmith.engine.on_gpu import GpuRunner
from convsmith.engine.on_host import HostRunner
from convsmith.engine.runner import Runner
from convsmith.execute.route import Route
from convsmith.runtime.locks import ProcessLock
from convsmith.settings import Options
from convsmith.spec.problem import ConvProblem

MAX_BUILDS = 256


class Builds:
    """A route with a target but no GPU, other than the emulator's, has no runner: its builds can only be saved."""

    def __init__(
        self,
        network: Network,
        types: Types,
        route: Route,
        options: Options,
        kit: Kit | None = None,
        may_compile: bool = True,
    ) -> None:
        self.network, self.types, self.route, self.kit = network, types, route, kit
        self.options, self.may_compile = options, may_compile
        self.requests: dict[Request, Build | None] = {}  # None for a saved one that has not been needed yet
        self.latest: Build | None = None
        self.planner: Planner | None = None
        self.runner: Runner | None = HostRunner(route.target) if route.device in ("cpu", "emulator") else None
        if target := route.target:
            self.kit = kit if kit and kit.arch == target.arch else Kit.empty(target)
            self.planner = Planner(target, options, self.kit, may_compile)
            if route.gpu:
                self.runner = GpuRunner(route.gpu, self.planner)
        self.lock = ProcessLock()
        self._answers: dict[Request, set[str]] = {}  # the keys in the kit that each build took
        self._uses = Counter(self.kit.answers.keys() if self.kit else ())  # those from a file stay

    def get(self, request: Request, may_tune: bool = True) -> tuple[Build, bool]:
        """Also whether the build is final. It is not if tuning was wanted and may not be done now."""
        with self.lock():
            if (found := self.requests.get(request)) is not None:
                return found, True
            with self.planner.one_build() if self.planner else nullcontext(set[str]()) as answers:
                found, final = self._build(request, may_tune)
            if final:
                self.requests[request], self._answers[request] = found, answers
                self._uses.update(answers)
                if len(self.requests) > MAX_BUILDS:
                    self._forget(next(iter(self.requests)))
            self.latest = found
            return found, final

    def _forget(self, request: Request) -> None:
        del self.requests[request]
        self.network.keep_models_for([[spec.shape for spec in each.inputs] for each in self.requests])
        for key in self._answers.pop(request, ()):
            self._uses[key] -= 1
            if self.kit and not self._uses[key]:
                del self._uses[key]
                self.kit.answers.pop(key, None)

    def _build(self, request: Request, may_tune: bool) -> tuple[Build, bool]:
        model, planner, gpu, owed = (
            self.network.model_for([s.shape for s in request.inputs]),
            self.planner,
            self.route.gpu,
            [],
        )
        specs = dict(zip((port.name for port in model.inputs), request.inputs, strict=True))
        values = {
            name: np.frombuffer(data, specs[name].dtype.numpy).reshape(specs[name].shape)
            for name, data in request.values
        }

        def tune(problems: Mapping[ConvProblem, Sequence[float]]) -> None:
            if planner and gpu and may_tune:
                planner.tune(gpu, problems)
            elif planner and gpu:
                owed.extend(planner.untuned(problems))

        store = self.runner.store if self.runner else lambda arrays: [Block(0)] * len(arrays)
        made = build(model, self.types, request, values, planner, tune, store)
        if self.runner:
            self.runner.load(made)
        elif planner:
            planner.compile(made.launches, None)
        return made, not owed
