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
from convsmith.engine.report import StepReport
from convsmith.errors import printable
from convsmith.execute.route import Route
from convsmith.graph.model import Port
from convsmith.settings import Options
from convsmith.spec.dtype import EIGHT_BIT, FLOATS, DType

# The root-mean-square error, relative to the reference, that counts as drift; by the coarsest type met so far.
# A pretrained ResNet-50 reaches a fifth of the limit in float16, and a third in bfloat16.
LIMITS = {**dict.fromkeys(EIGHT_BIT, 0.4), DType.bfloat16: 0.2, DType.float16: 0.03, DType.float32: 1e-3}
PRECISION_LIMITS = {"tf32": LIMITS[DType.float16], "half": LIMITS[DType.bfloat16]}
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
    if dtype in EIGHT_BIT and DType[wanted.dtype.name] in FLOATS:  # codes, at whatever scale suits them best
        got = got.astype(np.float64)
        got *= np.vdot(got, np.nan_to_num(wanted)) / (np.vdot(got, got) or 1)
    elif dtype.is_integer and dtype not in EIGHT_BIT:
        share = float(np.mean(got != wanted))
        return 0, f"{share:.0%} of its values differ" if share > _MAX_DIFFERENT_INTEGERS else None
    finite = np.isfinite(wanted)
    got, wanted = got[finite].astype(np.float64), wanted[finite].astype(np.float64)
    if not np.isfinite(got).all():
        return np.inf, f"it overflows {dtype}, where float32 reaches {np.abs(wanted).max():.3g}"
    error = float(np.linalg.norm(got - wanted) / (np.linalg.norm(wanted) or 1))
    return error, f"it drifts by {error:.2g} of its size, and the limit is {limit:g}" if error > limit else None


def _limit_of(task: Task) -> float:
    """Bytes that only pass through, as those of a photograph do, excuse nothing."""
    problem = task.step.problem
    coarse = (
        t.dtype
        for i, t in enumerate(problem.tensors)
        if t.dtype not in EIGHT_BIT or i == task.step.written or task.step.kind == "conv"
    )
    rounded = PRECISION_LIMITS.get(getattr(problem, "precision", "full"), 0)
    return max(rounded, *(LIMITS.get(dtype, 0) for dtype in coarse))


def each_result(builds: Builds, caller: Caller, arrays: Sequence[Any], visit: Callable[[Task, Any], None]) -> None:
    def step_through(build: Build, ports: Sequence[int], stream: int) -> None:
        for task, result in builds.runner.results(build, ports, stream) if builds.runner else ():
            visit(task, result)

    caller.call(arrays, (), step_through)


def first_drift(builds: Builds, caller: Caller, ports: Sequence[Port], arrays: Sequence[Any]) -> Drift:
    caller.request(arrays)
    on_cpu = Builds(builds.network, Types(DType.float32, DType.float32), Route("cpu"), Options())
    copies = [on_the_host(array, f"input {port.name!r}") for port, array in zip(ports, arrays, strict=True)]
    copies = [each.astype(np.float32) if DType[each.dtype.name] in FLOATS else each for each in copies]
    wide = [port._replace(dtype=each.dtype.name) for port, each in zip(ports, copies, strict=True)]
    references = {port.name: each for port, each in zip(ports, copies, strict=True)}

    def note(task: Task, got: NDArray[Any]) -> None:
        if task.step.kind != "bridge":  # which goes by the name of its source
            references[task.step.value] = got

    each_result(on_cpu, Caller(on_cpu, wide, ()), copies, note)
    found, limit = Drift(0), LIMITS[DType.float32]

    def compare(task: Task, got: NDArray[Any]) -> None:
        nonlocal found, limit
        tensors, wanted = task.step.problem.tensors, references.get(task.step.value)
        limit = max(limit, _limit_of(task))
        if found.ok and wanted is not None and wanted.shape == got.shape:
            error, finding = _compared(got, wanted, tensors[task.step.written].dtype, limit)
            found = (
                Drift(error, " + ".join(task.step.nodes) or StepReport.of(task).name, finding)
                if finding
                else Drift(max(error, found.error))
            )

    each_result(builds, caller, arrays, compare)
    return found
