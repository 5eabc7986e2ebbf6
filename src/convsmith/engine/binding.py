"""Gives an engine from a file, or from another process, a device here."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from convsmith.engine import files
from convsmith.engine.build import Build, Request
from convsmith.engine.builds import Builds
from convsmith.errors import InvalidProblem, ModelError
from convsmith.execute.route import Residence, Route, route
from convsmith.runtime import driver, nvrtc
from convsmith.runtime.gpu import runs_code_of
from convsmith.settings import Options


def engine_route(options: Options, residence: Residence) -> Route:
    """With an arch and no GPU that can run it, an engine is still built, to be explained and saved."""
    return route(options, residence, runs=options.arch is None)


def bound(path: Path, contents: files.Contents, options: Options, rebuild: bool) -> Builds:
    way = engine_route(options, Residence(wants_gpu=True, symbolic=True))
    built_for = contents.kit.arch if contents.kit else "the CPU"
    if not rebuild and way.device.startswith("cuda") and way.target and way.target.arch != built_for:
        raise ModelError(
            f"{path} was built for {built_for}, and this GPU is {way.target.arch}; "
            f"pass rebuild=True to compile it here, or build it with --arch {way.target.arch}"
        )
    kit = contents.kit
    if way.gpu and kit and kit.nvrtc and not runs_code_of(kit.nvrtc):
        if not rebuild:
            raise ModelError(
                f"{path} was built by NVRTC {nvrtc.version_name(kit.nvrtc)}, and this driver supports only CUDA "
                f"{driver.version_name(driver.version())}; upgrade the driver, pass rebuild=True to compile it here, "
                "or build it with convsmith's 'cu12' extra"
            )
        kit = replace(kit, cubins={}, nvrtc=None)
    builds = Builds(contents.network, contents.types, way, options, kit, rebuild)
    builds.requests = dict[Request, Build | None].fromkeys(contents.requests)
    try:
        for request in contents.requests[:1]:
            builds.get(request)
    except (InvalidProblem, ModelError) as error:
        raise ModelError(f"{path}: {error}") from None
    return builds


class Parcel(NamedTuple):
    """An engine on its way to another process."""

    content: bytes  # of its file
    options: Mapping[str, Any]  # for those that the receiver leaves at their defaults
    may_compile: bool

    @classmethod
    def of(cls, builds: Builds, content: bytes) -> "Parcel":
        """An engine for a GPU asks for one, whichever it is, and so never lands on the CPU unasked."""
        own = builds.options
        place = (
            {"device": "cuda"} if builds.route.device.startswith("cuda") else {"device": own.device, "arch": own.arch}
        )
        return cls(content, {"tune": own.tune, "family": own.family, "config": own.config, **place}, builds.may_compile)

    def opened(self, options: Options) -> Builds:
        path, defaults = Path("the pickled engine"), Options()
        taken = {
            name: value for name, value in self.options.items() if getattr(options, name) == getattr(defaults, name)
        }
        return bound(path, files.read(path, self.content), options._replace(**taken), self.may_compile)
