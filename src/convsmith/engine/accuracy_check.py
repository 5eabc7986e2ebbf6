"""Finds the first step at which an engine parts from the same network on the CPU in float32."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from convsmith.engine.build import Build
from convsmith.engine.dispatch import Caller, on_the_host
from convsmith.engine.network import Types
from convsmith.engine.program_cache import ProgramCache
from convsmith.engine.report import StepReport
from convsmith.errors import printable
from convsmith.execute.route import Route
from convsmith.graph.model import Model, Port
from convsmith.program.program import Step
from convsmith.settings import Options
from convsmith.spec.dtype import EIGHT_BIT, FLOATS, DType

# The root-mean-square error, relative to the reference, that counts as drift; by the coarsest type met so far.
# A pretrained ResNet-50 reaches a fifth of the limit in float16, and a third in bfloat16.
LIMITS = {**dict.fromkeys(EIGHT_BIT, 0.4), DType.bfloat16: 0.2, DType.float16: 0.03, DType.float32: 1e-3}
PRECISION_LIMITS = {"tf32": LIMITS[DType.float16], "half": LIMITS[DType.bfloat16]}
_MAX_TRIALS = 8  # of the search for a cure, each of which runs the network on the CPU
_MAX_DIFFERENT_INTEGERS = 0.1  # near ties may fall either way


@dataclass(frozen=True, repr=False)
class Drift:
    """`node` is None if every step agrees. `error` is then the largest among them.

    `keep_float32` is a value for that argument of `compile` under which every step agrees, if the search found one.
    """

    error: float
    node: str | None = None
    finding: str = ""
    keep_float32: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        return self.node is None

    def as_dict(self) -> dict[str, Any]:
        return {
            "ok": self.ok,
            "node": self.node,
            "finding": self.finding,
            "keep_float32": list(self.keep_float32),
            "error": self.error if self.error < np.inf else None,
        }

    def __repr__(self) -> str:
        if self.node is None:
            return f"Every step agrees with float32 on the CPU; the largest relative error is {self.error:.2g}."
        advice = (
            f"With keep_float32={list(self.keep_float32)}, every step agrees."
            if self.keep_float32
            else "No keep_float32 was found that mends it; try another dtype, io_dtype or precision."
        )
        return printable(f"The first step to part from float32 on the CPU is {self.node}: {self.finding}. {advice}")


def _compared(got: NDArray[Any], wanted: NDArray[Any], dtype: DType, limit: float) -> tuple[float, str | None]:
    if dtype in EIGHT_BIT and DType[wanted.dtype.name] in FLOATS:  # quantised values, at whatever scale suits them best
        got = got.astype(np.float64)
        got *= np.vdot(got, np.nan_to_num(wanted)) / (np.vdot(got, got) or 1)
    elif dtype.is_integer and dtype not in EIGHT_BIT:
        share = float(np.mean(got != wanted))
        return 0, f"{share:.0%} of its values differ" if share > _MAX_DIFFERENT_INTEGERS else None
    finite = np.isfinite(wanted)
    got, wanted = got[finite].astype(np.float64), wanted[finite].astype(np.float64)
    if not np.isfinite(got).all():
        if not np.isfinite((largest := np.abs(wanted).max()).astype(dtype.numpy)):
            return np.inf, f"it overflows {dtype}, where float32 reaches {largest:.3g}"
        return np.inf, f"it gives {'NaN' if np.isnan(got).any() else 'infinity'} where float32 is finite"
    error = float(np.linalg.norm(got - wanted) / (np.linalg.norm(wanted) or 1))
    return error, f"it drifts by {error:.2g} of its size, and the limit is {limit:g}" if error > limit else None


def _limit_of(step: Step) -> float:
    """Bytes that only pass through, as those of a photograph do, excuse nothing."""
    coarse = (
        t.dtype
        for i, t in enumerate(step.tensors)
        if t.dtype not in EIGHT_BIT or i in step.written or step.label.kind == "conv"
    )
    return max(PRECISION_LIMITS.get(step.label.precision, 0), *(LIMITS.get(dtype, 0) for dtype in coarse))


def each_result(
    programs: ProgramCache, caller: Caller, arrays: Sequence[Any], visit: Callable[[Step, str, NDArray[Any]], None]
) -> None:
    """Runs the network one step at a time, and visits each result with its step and its name."""

    def step_through(build: Build, ports: Sequence[int], stream: int) -> None:
        for step, results in programs.runner.results(build, ports, stream):
            for name, result in zip(step.label.values, results, strict=True):
                visit(step, name, result)

    caller.call(arrays, (), step_through)


class _Outcome(NamedTuple):
    drift: Drift
    nodes: tuple[str, ...] = ()  # of the step that diverges; a bridge has none
    value: str = ""  # what that step computes, or copies
    underflow: "_Outcome | None" = None  # the last step before it that stored a nonzero value as zero


def first_drift(programs: ProgramCache, caller: Caller, ports: Sequence[Port], arrays: Sequence[Any]) -> Drift:
    caller.request(arrays)
    copies = [on_the_host(array, f"input {port.name!r}") for port, array in zip(ports, arrays, strict=True)]
    references = _references(programs, ports, copies)

    def trial(kept: Collection[str]) -> _Outcome:
        on_cpu = ProgramCache(
            programs.network, programs.types._replace(keep_float32=tuple(kept)), Route("cpu"), Options(), exact=True
        )
        return _outcome(on_cpu, Caller(on_cpu, ports, ()), copies, references)

    found, given = _outcome(programs, caller, arrays, references), programs.types.keep_float32
    # Where the CPU agrees in the same types, the fault is not one that they could cure.
    if found.drift.ok or (programs.route.device != "cpu" and trial(given).drift.ok):
        return found.drift
    lost = found.underflow
    if not (lost and trial(kept := (*given, *lost.nodes)).drift.ok):
        kept = _cure(programs.network.model_for([each.shape for each in copies]), given, found, trial)
    if lost and lost.nodes and set(lost.nodes) <= set(kept):
        finding = f"{lost.drift.finding}; then at {found.drift.node} {found.drift.finding}"
        return Drift(found.drift.error, lost.drift.node, finding, kept)
    return replace(found.drift, keep_float32=kept)


def _cure(
    model: Model, given: Sequence[str], failure: _Outcome, trial: Callable[[Collection[str]], _Outcome]
) -> tuple[str, ...]:
    """Keeps the nodes of each diverging step in float32, in turn; where that is not enough, their neighbours too."""
    kept = dict.fromkeys(given)
    for _ in range(_MAX_TRIALS):
        more = [name for name in failure.nodes if name not in kept] or _neighbours(model, kept, failure.value)
        if not more:
            break
        kept |= dict.fromkeys(more)
        if (failure := trial(kept)).drift.ok:
            return tuple(kept)
    return ()


def _neighbours(model: Model, kept: Collection[str], value: str) -> list[str]:
    """The further nodes that make or read a value of the kept ones, or this value."""
    values = {name for each in model.operations if each.name in kept for name in (*each.inputs, *each.outputs)}
    values = (values | {value}) - {"", *model.constants}
    return [o.name for o in model.operations if o.name not in kept and values & {*o.inputs, *o.outputs}]


def _references(
    programs: ProgramCache, ports: Sequence[Port], arrays: Sequence[NDArray[Any]]
) -> dict[str, NDArray[Any]]:
    """Each step's result in float32 on the CPU, by the name of its value."""
    on_cpu = ProgramCache(programs.network, Types(DType.float32, DType.float32), Route("cpu"), Options(), exact=True)
    copies = [each.astype(np.float32) if DType[each.dtype.name] in FLOATS else each for each in arrays]
    wide = [port._replace(dtype=each.dtype.name) for port, each in zip(ports, copies, strict=True)]
    references = {port.name: each for port, each in zip(ports, copies, strict=True)}

    def note(step: Step, value: str, got: NDArray[Any]) -> None:
        if step.label.kind != "bridge":  # which goes by the name of its source
            references[value] = got

    each_result(on_cpu, Caller(on_cpu, wide, ()), copies, note)
    return references


def _slice_like(got: NDArray[Any], whole: NDArray[Any], index: int, count: int) -> NDArray[Any] | None:
    """None if the step stores the value in another shape than the reference has."""
    if count == 1:
        return whole if whole.shape == got.shape else None
    parts = (np.split(whole, count, axis)[index] for axis, size in enumerate(whole.shape) if size % count == 0)
    return next((part for part in parts if part.shape == got.shape), None)


def _outcome(
    programs: ProgramCache, caller: Caller, arrays: Sequence[Any], references: Mapping[str, NDArray[Any]]
) -> _Outcome:
    found, limit = _Outcome(Drift(0)), LIMITS[DType.float32]

    def compare(step: Step, value: str, got: NDArray[Any]) -> None:
        nonlocal found, limit
        nodes, wanted, limit = step.label.nodes, references.get(value), max(limit, _limit_of(step))
        wanted = None if wanted is None else _slice_like(got, wanted, *step.label.slice)
        if not found.drift.ok or wanted is None:
            return
        dtype, name = DType[got.dtype.name], " + ".join(nodes) or StepReport.of(step).name
        error, finding = _compared(got, wanted, dtype, limit)
        if finding:
            found = found._replace(drift=Drift(error, name, finding), nodes=nodes, value=value)
            return
        found = found._replace(drift=Drift(max(error, found.drift.error)))
        if dtype is DType.float16 and (lost := np.abs(wanted[(got == 0) & (wanted.astype(np.float16) == 0)])).any():
            underflow = Drift(error, name, f"it underflows float16, where float32 has {lost.max():.3g}")
            found = found._replace(underflow=_Outcome(underflow, nodes))

    with np.errstate(over="ignore"):
        each_result(programs, caller, arrays, compare)
    return found
