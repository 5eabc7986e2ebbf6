"""An engine's builds: one for each shape and layout of inputs that it has met."""

import threading
from collections.abc import Mapping, Sequence

import numpy as np

from convsmith.engine.build import Build, Request, build
from convsmith.engine.kit import Kit, Planner
from convsmith.engine.network import Network, Types
from convsmith.engine.on_gpu import GpuRunner
from convsmith.engine.on_host import HostRunner
from convsmith.engine.runner import Runner
from convsmith.execute.route import Route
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
        self.requests: dict[Request, Build | None] = {}  # None for a saved one that has not been needed yet
        self.latest: Build | None = None
        self.planner: Planner | None = None
        self.runner: Runner | None = HostRunner(route.target) if route.device in ("cpu", "emulator") else None
        if target := route.target:
            self.kit = kit if kit and kit.arch == target.arch else Kit.empty(target)
            self.planner = Planner(target, options, self.kit, may_compile)
            if route.gpu:
                self.runner = GpuRunner(route.gpu, self.planner)
        self.lock = threading.RLock()

    def get(self, request: Request, may_tune: bool = True) -> tuple[Build, bool]:
        """Also whether the build is final. It is not if tuning was wanted and may not be done now."""
        with self.lock:
            if (found := self.requests.get(request)) is not None:
                return found, True
            found, final = self._build(request, may_tune)
            if final:
                if len(self.requests) >= MAX_BUILDS:
                    del self.requests[next(iter(self.requests))]
                self.requests[request] = found
            self.latest = found
            return found, final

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

        store = self.runner.store if self.runner else lambda arrays: [0] * len(arrays)
        made = build(model, self.types, request, values, planner, tune, store)
        if self.runner:
            self.runner.load(made)
        elif planner:
            planner.compile(made.launches, None)
        return made, not owed
