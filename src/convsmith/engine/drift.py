"""Finds the first step at which an engine parts from the same network on the CPU in float32."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convsmith.engine.build import Build, Task
from convsmith.engine.builds import Builds
from convsmith.engine.calls import Caller, on_the_host
from convsmith.engine.network import Types
from convsmith.engine.report import StepReport, printable
from convsmith.execute.route import Route
from convsmith.graph.model import Port
from convsmith.settings import Options
from convsmith.spec.dtype import DType

# The root-mean-square error, relative to the reference, that counts as drift; by the coarsest type met so far.
# A pretrained ResNet-50 reaches a fifth of the limit in float16, and a third in bfloat16.
LIMITS = {DType.bfloat16: 0.2, DType.float16: 0.03, DType.float32: 1e-3}
_MAX_DIFFERENT_INTEGERS = 0.1  # near ties may fall either way


@dataclass(frozen=True, repr=False)
class Drift:
    """`node` is None if every step agrees. `error` is then the largest among them."""

    error: float
    node: str | None = None
    finding: str = ""

    @property
    def ok(self) -> bool:
        return self.node is None

    def as_dict(self) -> dict[str, Any]:
        return {
            "ok": self.ok,
            "node": self.node,
            "finding": self.finding,
            "error": self.error if self.error < np.inf else None,
        }

    def __repr__(self) -> str:
        if self.node is None:
            return f"Every step agrees with float32 on the CPU; the largest relative error is {self.error:.2g}."
        return (
            f"The first step to part from float32 on the CPU is {printable(self.node)}: {self.finding}. "
            "Name its nodes in keep_float32, or try another dtype."
        )


def _compared(got: NDArray[Any], wanted: NDArray[Any], dtype: DType, limit: float) -> tuple[float, str | None]:
    if dtype.is_integer:
        share = float(np.mean(got != wanted))
        return 0, f"{share:.0%} of its values differ" if share > _MAX_DIFFERENT_INTEGERS else None
    finite = np.isfinite(wanted)
    got, wanted = got[finite].astype(np.float64), wanted[finite].astype(np.float64)
    if not np.isfinite(got).all():
        return np.inf, f"it overflows {dtype}, where float32 reaches {np.abs(wanted).max():.3g}"
    error = float(np.linalg.norm(got - wanted) / (np.linalg.norm(wanted) or 1))
    return error, f"it drifts by {error:.2g} of its size, and the limit is {limit:g}" if error > limit else None


def _each_result(builds: Builds, caller: Caller, arrays: Sequence[Any], visit: Callable[[Task, Any], None]) -> None:
    def step_through(build: Build, ports: Sequence[int], stream: int) -> None:
        for task, result in builds.runner.results(build, ports, stream) if builds.runner else ():
            visit(task, result)

    caller.call(arrays, (), step_through)


def first_drift(builds: Builds, caller: Caller, ports: Sequence[Port], arrays: Sequence[Any]) -> Drift:
    caller.request(arrays)
    on_cpu = Builds(builds.network, Types(DType.float32, DType.float32), Route("cpu"), Options())
    copies = [on_the_host(array, f"input {port.name!r}") for port, array in zip(ports, arrays, strict=True)]
    copies = [each if DType[each.dtype.name].is_integer else each.astype(np.float32) for each in copies]
    wide = [port._replace(dtype=each.dtype.name) for port, each in zip(ports, copies, strict=True)]
    references = {port.name: each for port, each in zip(ports, copies, strict=True)}

    def note(task: Task, got: NDArray[Any]) -> None:
        if task.step.kind != "bridge":  # which goes by the name of its source
            references[task.step.value] = got

    _each_result(on_cpu, Caller(on_cpu, wide, ()), copies, note)
    found, limit = Drift(0), LIMITS[DType.float32]

    def compare(task: Task, got: NDArray[Any]) -> None:
        nonlocal found, limit
        tensors, wanted = task.step.problem.tensors, references.get(task.step.value)
        limit = max(limit, *(LIMITS.get(tensor.dtype, 0) for tensor in tensors))
        if found.ok and wanted is not None and wanted.shape == got.shape:
            error, finding = _compared(got, wanted, tensors[task.step.written].dtype, limit)
            found = (
                Drift(error, " + ".join(task.step.nodes) or StepReport.of(task).name, finding)
                if finding
                else Drift(max(error, found.error))
            )

    _each_result(builds, caller, arrays, compare)
    return found
