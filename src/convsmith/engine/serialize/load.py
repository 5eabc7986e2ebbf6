"""Gives an engine from a file, or from another process, a device here."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from convsmith.engine.program_cache import ProgramCache
from convsmith.engine.serialize.read import EngineFile, read
from convsmith.errors import InvalidProblem, ModelError
from convsmith.execute.route import Residence, Route, route
from convsmith.runtime import driver, nvrtc
from convsmith.runtime.gpu import runs_code_of
from convsmith.settings import Options


def engine_route(options: Options, residence: Residence) -> Route:
    """With an arch and no GPU that can run it, an engine is still built, to be explained and saved."""
    return route(options, residence, runs=options.arch is None)


def bound(path: Path, contents: EngineFile, options: Options, rebuild: bool) -> ProgramCache:
    way = engine_route(options, Residence(wants_gpu=True, symbolic=True))
    built_for = contents.bundle.arch if contents.bundle else "the CPU"
    if not rebuild and way.device.startswith("cuda") and way.target and way.target.arch != built_for:
        raise ModelError(
            f"{path} was built for {built_for}, and this GPU is {way.target.arch}; "
            f"pass rebuild=True to compile it here, or build it with --arch {way.target.arch}"
        )
    bundle = contents.bundle
    if way.gpu and bundle and bundle.nvrtc and not runs_code_of(bundle.nvrtc):
        if not rebuild:
            raise ModelError(
                f"{path} was built by NVRTC {nvrtc.version_name(bundle.nvrtc)}, and this driver supports only CUDA "
                f"{driver.version_name(driver.version())}; upgrade the driver, pass rebuild=True to compile it here, "
                "or build it with convsmith's 'cu12' extra"
            )
        bundle = replace(bundle, cubins={}, nvrtc=None)
    programs = ProgramCache(contents.network, contents.types, way, options, bundle, rebuild, contents.builds)
    try:
        programs.load_saved()
    except (InvalidProblem, ModelError) as error:
        raise ModelError(f"{path}: {error}") from None
    return programs


class Parcel(NamedTuple):
    """An engine on its way to another process."""

    content: bytes  # of its file
    options: Mapping[str, Any]  # for those that the receiver leaves at their defaults
    may_compile: bool

    @classmethod
    def of(cls, programs: ProgramCache, content: bytes) -> "Parcel":
        """An engine for a GPU asks for one, whichever it is, and so never lands on the CPU unasked."""
        own = programs.options
        place = (
            {"device": "cuda"} if programs.route.device.startswith("cuda") else {"device": own.device, "arch": own.arch}
        )
        return cls(
            content, {"tune": own.tune, "family": own.family, "config": own.config, **place}, programs.may_compile
        )

    def opened(self, options: Options) -> ProgramCache:
        path, defaults = Path("the pickled engine"), Options()
        taken = {
            name: value for name, value in self.options.items() if getattr(options, name) == getattr(defaults, name)
        }
        return bound(path, read(path, self.content), options._replace(**taken), self.may_compile)
