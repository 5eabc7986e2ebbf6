"""An engine's builds: one for each shape and layout of inputs that it has met, or that its file holds."""

from collections import Counter
from collections.abc import Mapping
from contextlib import nullcontext
from weakref import WeakKeyDictionary

from convsmith.engine.build import Build, Request, Saved
from convsmith.engine.compile import compile_network
from convsmith.engine.constants import Contents
from convsmith.engine.network import Network, Types
from convsmith.engine.new_weights import Weights
from convsmith.engine.planner import EnginePlanner, KernelBundle
from convsmith.engine.runners.base import Runner
from convsmith.engine.runners.cuda_graph import GpuRunner
from convsmith.engine.runners.host import HostRunner
from convsmith.execute.planner import satisfies
from convsmith.execute.route import Route
from convsmith.runtime.locks import ProcessLock
from convsmith.settings import Options
from convsmith.spec.problem import Problem
from convsmith.tuning.measure import Sample

MAX_BUILDS = 256


class ProgramCache:
    def __init__(
        self,
        network: Network,
        types: Types,
        route: Route,
        options: Options,
        bundle: KernelBundle | None = None,
        may_compile: bool = True,
        saved: Mapping[Request, Saved | None] | None = None,
        calibrates: bool = False,
    ) -> None:
        """`saved` has the requests of an engine's file, and their programs if the file holds them.

        A network that `calibrates` stores the same values as an 8-bit one would.
        """
        self.network, self.types, self.route, self.bundle = network, types, route, bundle
        self.options, self.may_compile, self._calibrates = options, may_compile, calibrates
        self.requests = dict[Request, Build | None].fromkeys(saved or ())  # None until a saved one is needed
        self.latest: Build | None = None
        self.planner: EnginePlanner | None = None
        self.runner: Runner = HostRunner(route)
        self._saved = {request: each for request, each in (saved or {}).items() if each}
        if target := route.target:
            if not bundle or bundle.arch != target.arch:
                self.bundle, self._saved = (bundle := KernelBundle.empty(target)), {}
            self.planner = EnginePlanner(target, options, bundle, may_compile)
            if route.gpu:
                self.runner = GpuRunner(route.gpu, self.planner)
        self.lock = ProcessLock()
        self._loaded = WeakKeyDictionary[Build, Request]()  # also those that only a call or a caller's graph still uses
        self._answers: dict[Request, set[str]] = {}  # the keys in the bundle that each build took
        self._uses = Counter(bundle.answers.keys() if bundle else ())  # those from a file stay

    def get(self, request: Request, may_tune: bool = True) -> tuple[Build, bool]:
        """Also says whether the build is final. It is not if tuning was wanted and may not be done now."""
        with self.lock():
            if (found := self.requests.get(request)) is not None:
                return found, True
            with self.planner.one_build() if self.planner else nullcontext(set[str]()) as answers:
                found, contents = self._saved_or_compiled(request, may_tune)
            self._load(request, found, contents)
            if final := self._is_tuned(found):
                self.requests[request], self._answers[request] = found, answers
                self._uses.update(answers)
                if self.planner:
                    self._saved.pop(request, None)
                if len(self.requests) > MAX_BUILDS:
                    self._forget(next(iter(self.requests)))
            self.latest = found
            return found, final

    def _load(self, request: Request, build: Build, contents: Contents) -> None:
        if self.planner and self.route.device == "cuda":  # no GPU is at hand, so it can only be saved
            self.planner.compile(build.program.launches, None)
        self.runner.load(build, contents)
        self._loaded[build] = request

    def update(self, weights: Weights) -> None:
        """Nothing changes until every build has its new constants."""
        with self.lock():
            network, loaded = self.network.with_weights(weights), dict(self._loaded)
            unloaded = [request for request, build in self.requests.items() if build is None]
            newer = {}
            for request in dict.fromkeys([*loaded.values(), *unloaded]):
                with self.planner.one_build() if self.planner else nullcontext():
                    newer[request] = self._compiled(network, request, may_tune=False)
            saved = {request: newer[request] for request in unloaded} if self.planner else {}
            if self.planner and self.route.device.startswith("cuda"):
                launches = (launch for build, _ in saved.values() for launch in build.program.launches)
                self.planner.compile(launches, self.route.gpu)
            if not self.runner.overwrite({build: newer[request] for build, request in loaded.items()}):
                for request in loaded.values():
                    self._load(request, *newer[request])
                self.requests |= {request: newer[request][0] for request, build in self.requests.items() if build}
                self.latest = self.latest and newer[loaded[self.latest]][0]
            self.network, self._saved = network, saved

    def _is_tuned(self, build: Build) -> bool:
        return not (self.route.gpu and build.basis) or satisfies(build.basis.effort, self.options.tune)

    def _saved_or_compiled(self, request: Request, may_tune: bool) -> Saved:
        saved, target, options = self._saved.get(request), self.route.target, self.options
        if not (saved and saved[0].basis and target and self.route.device.startswith("cuda")) or target.jit_target:
            return self._compiled(self.network, request, may_tune)
        basis, pins = saved[0].basis, (options.family, options.config)
        if pins not in ((None, ()), (basis.family, basis.config)) or not self._is_tuned(saved[0]):
            return self._compiled(self.network, request, may_tune)
        if basis.sm_count != target.sm_count:
            # The saved grids are right here too, but fill this GPU less well. Fitting them is not worth a compiler.
            fitted = self._compiled(self.network, request, may_tune)
            if self.bundle and all(map(self.bundle.cubin, fitted[0].program.launches)):
                return fitted
        return saved

    def _compiled(self, network: Network, request: Request, may_tune: bool) -> Saved:
        def tune(samples: Mapping[Problem, Sample]) -> None:
            if self.planner and self.route.gpu and may_tune and (untuned := self.planner.untuned(samples)):
                self.planner.tune(self.route.gpu, untuned)

        model = network.model_for([spec.shape for spec in request.inputs])
        return compile_network(model, self.types, request, self.planner, tune, self._calibrates)

    def _forget(self, request: Request) -> None:
        del self.requests[request]
        self._saved.pop(request, None)
        self.network.keep_models_for([[spec.shape for spec in each.inputs] for each in self.requests])
        for key in self._answers.pop(request, ()):
            self._uses[key] -= 1
            if self.bundle and not self._uses[key]:
                del self._uses[key]
                self.bundle.answers.pop(key, None)

    def for_saving(self) -> dict[Request, Saved | None]:
        """Every request with its program, whose cubins are then in the bundle. The CPU passes on what it loaded."""
        if self.planner is None:
            return {request: self._saved.get(request) for request in self.requests}
        builds = {request: self.runner.as_it_stands(self.get(request)[0]) for request in list(self.requests)}
        self.planner.compile((launch for build in builds.values() for launch in build.program.launches), None)
        contents = self.runner.contents(builds.values())
        return {request: (build, contents) for request, build in builds.items()}
