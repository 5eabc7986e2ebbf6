"""Where a call runs, from the options and from where its arrays are."""

from dataclasses import dataclass

from convsmith.cpu import device as cpu
from convsmith.errors import InvalidProblem, Unsupported
from convsmith.program.program import Launcher, Program
from convsmith.runtime import driver
from convsmith.runtime.gpu import Gpu, current_ordinal, gpu_at
from convsmith.settings import Options
from convsmith.spec.target import Target, target_named

EMULATED_ARCH = "sm_90"  # unless arch names another


@dataclass(frozen=True)
class Residence:
    """Where a call's arrays are."""

    gpu: int | None = None
    wants_gpu: bool = False  # in host memory, but of a kind that goes to a GPU if there is one
    symbolic: bool = False  # nowhere: as if on whichever device is chosen


@dataclass(frozen=True)
class Route:
    device: str  # "cpu", "emulator", "cuda:N", or "cuda" for a GPU that is not at hand
    target: Target | None = None
    gpu: Gpu | None = None
    copies: bool = False  # host arrays are copied to the GPU, and the result back

    def load(self, program: Program) -> Launcher:
        """Compiles the program's kernels, or fetches them from the cache. On the CPU it needs none."""
        if self.target is None:
            return cpu.load(program)
        if self.gpu:
            return self.gpu.load(program, self.target)
        from convsmith.emulator import device as emulator

        return emulator.load(program, self.target)


def route(options: Options, residence: Residence, *, runs: bool = True) -> Route:
    """If nothing `runs`, an arch needs no GPU that can run it."""
    device, arch = options.device, options.arch
    described = target_named(arch) if arch else None
    named = int(device.partition(":")[2]) if ":" in device else None
    if residence.gpu is not None and (device in ("cpu", "emulator") or named not in (None, residence.gpu)):
        raise InvalidProblem(
            f"device is {device!r}, but the arrays are on cuda:{residence.gpu}; move them, or use 'auto'"
        )
    if device == "emulator":
        return Route(device, described or target_named(EMULATED_ARCH))

    imagined = None if runs or device == "cpu" else described
    if imagined and driver.absence():
        return Route("cuda", imagined)
    stays = (
        device == "auto" and residence.gpu is None and not imagined and (not residence.wants_gpu or driver.absence())
    )
    if device == "cpu" or stays:
        if options.family or options.config:
            raise Unsupported(
                "the family and config options choose among GPU kernels, but this call would run on the CPU; "
                "use arrays on a GPU, or device='cuda' or 'emulator'"
            )
        return Route("cpu")

    gpu = gpu_at(next((ordinal for ordinal in (residence.gpu, named) if ordinal is not None), current_ordinal()))
    if imagined and not gpu.can_run(arch):
        return Route("cuda", imagined)
    return Route(f"cuda:{gpu.ordinal}", gpu.target_as(arch), gpu, residence.gpu is None and not residence.symbolic)
