"""An engine's builds: one for each shape and layout of inputs that it has met, or for each class of sizes."""

from collections import Counter
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from typing import Any
from weakref import WeakKeyDictionary

from convsmith.engine import size_classes
from convsmith.engine.build import Build, Request, Saved
from convsmith.engine.compile import compile_network
from convsmith.engine.constants import Contents
from convsmith.engine.dims import unfit_for_ranges
from convsmith.engine.network import Network, Types
from convsmith.engine.new_weights import Weights
from convsmith.engine.planner import EnginePlanner, KernelBundle
from convsmith.engine.runners.base import Runner
from convsmith.engine.runners.cuda_graph import GpuRunner
from convsmith.engine.runners.host import HostRunner
from convsmith.engine.size_classes import MAX_CLASSES, SizeClass
from convsmith.execute.planner import satisfies
from convsmith.execute.route import Route
from convsmith.program.program import Constant
from convsmith.runtime.garbage import few_full_collections
from convsmith.runtime.locks import ProcessLock
from convsmith.settings import Options
from convsmith.spec.sizes import Undecided
from convsmith.spec.substitution import at_typical_sizes
from convsmith.spec.tensor import TensorSpec
from convsmith.tuning.saved import EFFORTS

MAX_BUILDS = 256


def _typical(request: Request) -> Request:
    return Request(tuple(spec.canonical() for spec in at_typical_sizes(request.inputs)))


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
        exact: bool = False,
    ) -> None:
        """`saved` has the requests of an engine's file, and their programs if the file holds them.

        A network that `calibrates` stores the same values as an 8-bit one would. If it is `exact`, each shape gets a
        build of its own even within the network's ranges.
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
            self.planner.shows_progress = network.models[0].trains
            if route.gpu:
                self.runner = GpuRunner(route.gpu, target)
        self.lock = ProcessLock()
        self._loaded = WeakKeyDictionary[Build, Request]()  # also those that only a call or a caller's graph still uses
        self._has_classes = bool(network.ranges) and not exact
        self._classes: dict[Request, SizeClass] = {}
        self.open_axes: list[list[bool]] = []  # of each output, once there is a class
        self._members: dict[Request, Build] = {}  # a class's build at given sizes, the most recent last
        self._answers: dict[Request, set[str]] = {}  # the keys in the bundle that each build took
        self._uses = Counter(bundle.answers.keys() if bundle else ())  # those from a file stay

    def beside(self, network: Network, types: Types) -> "ProgramCache":
        """For a part of the same model. It shares the arena, and whichever weights are on the device already."""
        other = ProgramCache(network, types, self.route, self.options, may_compile=self.may_compile)
        other.runner, other.lock = self.runner, self.lock
        return other

    def get(self, request: Request, may_tune: bool = True) -> tuple[Build, bool]:
        """Also says whether the build is final. It is not if tuning was wanted and may not be done now."""
        with self.lock():
            if (found := self.requests.get(request)) is not None:
                return found, True
            if self._has_classes and not request.ranges and (found := self._member(request, may_tune)):
                self.latest = found
                return found, True
            ahead = self._compiler.compiling_ahead(self.route.gpu) if self._compiler else nullcontext()
            with few_full_collections(), ahead:
                (found, contents), answers = self._answered(request, may_tune)
                self._load(request, found, contents)
            if final := self._is_tuned(found):
                self._keep(request, found, answers)
            self.latest = self.latest if request.ranges else found
            return found, final

    @property
    def _compiler(self) -> EnginePlanner | None:
        """The planner, if the builds need cubins. With no GPU at hand, they do so that they can be saved."""
        return self.planner if self.route.device.startswith("cuda") else None

    def _answered(self, request: Request, may_tune: bool) -> tuple[Saved, set[str]]:
        answers = self.planner.begin_build() if self.planner else set[str]()
        return self._saved_or_compiled(request, may_tune), answers

    def _load(self, request: Request, build: Build, contents: Contents) -> None:
        if compiler := self._compiler:
            compiler.compile(build.program.launches, self.route.gpu)
        if request.ranges:
            self.runner.load_class(build, contents)
            self._classes[request] = SizeClass(request, build)
            self.open_axes = size_classes.open_axes([each.build for each in self._classes.values()])
        else:
            self.runner.load(build, contents)
        self._loaded[build] = request

    def _keep(self, request: Request, build: Build, answers: set[str]) -> None:
        self.requests[request], self._answers[request] = build, set(answers)
        self._uses.update(answers)
        if self.planner:
            self._saved.pop(request, None)
        if len(self.requests) > MAX_BUILDS + len(self._classes):
            self._forget(next(each for each in self.requests if not each.ranges))

    # ---- Classes of sizes ----

    def cover(self, example: Request) -> None:
        """Builds for the whole of the network's ranges, with inputs that lie as the example's do, or else row-major."""
        dense = Request(tuple(TensorSpec.dense(spec.shape, spec.dtype).canonical() for spec in example.inputs))
        with self.lock():
            if not (self._class_of(example) or self._cover(example) or self._class_of(dense)):
                self._cover(dense)

    def _cover(self, example: Request) -> bool:
        """One class's kernels are compiled while the next is planned."""
        if size_classes.opened(self.network, example, self.network.ranges) is None:
            return False
        built, jobs, contents = [], [], dict[Constant, Any]()
        with ThreadPoolExecutor(1) as pool:
            for request, (build, own), answers in self._planned_classes(example):
                built.append((request, build, answers))
                contents |= own
                if self._compiler:
                    jobs.append(pool.submit(self._compiler.compile, build.program.launches, self.route.gpu))
                    if self.options.tune in EFFORTS:  # which times kernels, and needs the machine to itself
                        jobs[-1].result()
        for job in jobs:
            job.result()
        for request, build, answers in built:
            self._load(request, build, contents)
            self._keep(request, build, answers)
        return True

    def _planned_classes(self, example: Request) -> Iterator[tuple[Request, Saved, set[str]]]:
        """A class is divided further if some decision does not hold throughout it."""
        network = self.network
        waiting = size_classes.divided_for_speed(network) if self.planner else [network.ranges]
        count = len(waiting)
        while waiting:
            request = size_classes.opened(network, example, box := waiting.pop(0))
            assert request is not None
            try:
                yield request, *self._answered(request, may_tune=True)
            except Undecided as error:
                parts, count = size_classes.divided_to_decide(box, network.ranges, error), count + 1
                if parts is None or count > MAX_CLASSES:
                    raise unfit_for_ranges(error) from error
                waiting[:0] = parts

    def load_saved(self) -> None:
        """Loads every class of the engine's file, or else its first build."""
        classes = [request for request in self.requests if request.ranges]
        if self.planner and not self._saved.keys() >= set(classes):  # another device may need other classes
            self.requests = {request: None for request in self.requests if not request.ranges}
            for request in classes:
                self.cover(_typical(request))
            return
        for request in classes or list(self.requests)[:1]:
            self.get(request)

    def typical_request(self) -> Request | None:
        """For each range's `opt`."""
        wanted = [each.typical for each in self.network.ranges]
        return next((_typical(each) for each in self._classes if [r.typical for r in each.ranges] == wanted), None)

    def _class_of(self, request: Request) -> SizeClass | None:
        sizes = self.network.checked_sizes([spec.shape for spec in request.inputs])
        return next((each for each in self._classes.values() if each.takes(request.inputs, sizes)), None)

    def _member(self, request: Request, may_tune: bool) -> Build | None:
        """None if the arrays lie in a way that only a build of their own can serve."""
        if (build := self._members.pop(request, None)) is None:
            found = self._class_of(request)
            if found is None and self.may_compile and may_tune and self._cover(request):
                found = self._class_of(request)
            if found is None:
                return None
            build = found.at(sizes := self.network.checked_sizes([spec.shape for spec in request.inputs]))
            if any(
                out not in (None, own.canonical()) for out, own in zip(request.outputs, build.outputs, strict=False)
            ):
                return None
            self.runner.load_member(build, found.build, sizes)
        self._members[request] = build
        if len(self._members) > MAX_BUILDS:
            del self._members[next(iter(self._members))]
        return build

    # ---- New weights ----

    def update(self, weights: Weights) -> None:
        """Nothing changes until every build has its new constants."""
        with self.lock():
            network, loaded = self.network.with_weights(weights), dict(self._loaded)
            unloaded = [request for request, build in self.requests.items() if build is None]
            requests = dict.fromkeys([*loaded.values(), *unloaded])
            newer = {request: self._compiled(network, request, may_tune=False) for request in requests}
            saved = {request: newer[request] for request in unloaded} if self.planner else {}
            if self._compiler:
                launches = (launch for build, _ in saved.values() for launch in build.program.launches)
                self._compiler.compile(launches, self.route.gpu)
            if not self.runner.overwrite({build: newer[request] for build, request in loaded.items()}):
                for request in loaded.values():
                    self._load(request, *newer[request])
                self.requests |= {request: newer[request][0] for request, build in self.requests.items() if build}
                members, self._members = {build: request for request, build in self._members.items()}, {}
                if self.latest in members:
                    self.latest = self._member(members[self.latest], may_tune=False)
                else:
                    self.latest = self.latest and newer[loaded[self.latest]][0]
            self.network, self._saved = network, saved

    # ---- One build ----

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
        model = network.model_for([spec.shape for spec in request.inputs])
        tunes_on = self.route.gpu if may_tune else None
        return compile_network(model, self.types, request, self.planner, tunes_on, self._calibrates)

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
