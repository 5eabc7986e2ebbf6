"""What `explain` and `profile` return."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from convsmith.engine.build import Build
from convsmith.engine.network import Network
from convsmith.errors import printable
from convsmith.graph.model import Port
from convsmith.graph.placement import layout_name
from convsmith.program.launch import KernelSpec
from convsmith.program.program import Step
from convsmith.runtime.whole_files import write_whole
from convsmith.spec.tensor import TensorSpec


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(printable(cell).ljust(n) for cell, n in zip(row, widths, strict=True)).rstrip() for row in rows]


def _megabytes(size_bytes: int) -> str:
    return f"{size_bytes / 1e6:.3g} MB" if size_bytes < 1e9 else f"{size_bytes / 1e6:.0f} MB"


class Built(NamedTuple):
    build: Build
    network: Network
    waits: Mapping[str, str]  # the values that the host reads after it, each with the node that makes it


@dataclass(frozen=True)
class StepReport:
    kind: str  # as in a step's Label; or "wait", where the host reads a size from the device
    nodes: tuple[str, ...]  # of the model
    bridges: tuple[str, ...]  # the changes of type or layout that it makes, in words
    result: str
    launches: tuple[KernelSpec, ...]  # none on the CPU
    time_us: float | None = None

    @classmethod
    def of(cls, step: Step, time_us: float | None = None) -> "StepReport":
        results = (step.tensors[index] for index in step.written)
        result = ", ".join(f"{'x'.join(map(str, each.shape)) or 'scalar'} {layout_name(each)}" for each in results)
        index, count = step.label.slice
        result += f" (slice {index + 1} of {count})" if count > 1 else ""
        return cls(step.label.kind, step.label.nodes, step.label.bridges, result, step.launches, time_us)

    @property
    def name(self) -> str:
        if self.kind == "bridge":
            return f"bridge: {self.bridges[0]}"
        return " + ".join(self.nodes) + "".join(f" (fused bridge: {each})" for each in self.bridges)

    @property
    def kernels(self) -> str:
        return " + ".join(launch.name for launch in self.launches) or (
            "the host reads it" if self.kind == "wait" else "NumPy"
        )

    def as_dict(self) -> dict[str, Any]:
        shown = ("name", "family", "config", "grid", "cluster", "threads", "shared_bytes")
        launches = [{name: getattr(launch, name) for name in shown} for launch in self.launches]
        return {"name": self.name, **vars(self), "launches": launches}


@dataclass(frozen=True, repr=False)
class EngineReport:
    """Prints as a table. `alive_bytes` is the most that the activations need at once, and so the least arena."""

    device: str
    inputs: list[str]
    outputs: list[str]
    steps: list[StepReport]
    arena_bytes: int
    alive_bytes: int
    constant_bytes: int
    notes: list[str]

    @classmethod
    def of(
        cls, device: str, inputs: Sequence[Port], outputs: Sequence[Port], builds: Sequence[Built]
    ) -> "EngineReport":
        """Of a model, or of its segments. Those share one arena."""
        steps, given, made = list[StepReport](), dict[str, TensorSpec](), dict[str, TensorSpec]()
        for build, network, waits in builds:
            steps += map(StepReport.of, build.program.steps)
            steps += (StepReport("wait", (node,), (), name, ()) for name, node in waits.items())
            given |= zip((port.name for port in network.inputs), build.inputs, strict=True)
            made |= zip((port.name for port in network.outputs), build.outputs, strict=True)

        def described(port: Port, spec: TensorSpec | None) -> str:
            return (
                f"{port.name}: {'x'.join(map(str, spec.shape)) or 'scalar'} {layout_name(spec)}" if spec else str(port)
            )

        notes = [note for each in builds for note in each.build.notes]
        notes += ["the steps after the last wait are built when real inputs give its size"] * bool(builds[-1].waits)
        return cls(
            device,
            [described(port, given.get(port.name)) for port in inputs],
            [described(port, made.get(port.name)) for port in outputs],
            steps,
            max(each.build.program.workspace_bytes for each in builds),
            max(each.build.alive_bytes for each in builds),
            sum(constant.size_bytes for each in builds for constant in each.build.program.constants),
            notes,
        )

    @property
    def launches(self) -> list[KernelSpec]:
        return [launch for step in self.steps for launch in step.launches]

    def as_dict(self) -> dict[str, Any]:
        return vars(self) | {"steps": [step.as_dict() for step in self.steps]}

    def __repr__(self) -> str:
        memory = f"{_megabytes(self.arena_bytes)} of activations ({_megabytes(self.alive_bytes)} alive at once)"
        facts = [("device", self.device), *(("input", each) for each in self.inputs)]
        facts += [*(("output", each) for each in self.outputs), *(("note", each) for each in self.notes)]
        facts.append(("memory", f"{memory}, {_megabytes(self.constant_bytes)} of weights"))
        rows = [(str(n), step.kind, step.result, step.kernels, step.name) for n, step in enumerate(self.steps, 1)]
        return "\n".join([*_table(facts), "", *_table([("", "step", "result", "kernel", "nodes"), *rows])])


@dataclass(frozen=True, repr=False)
class Profile:
    """Prints as a table. On a GPU each step is timed apart; in a whole call, `time_us`, they overlap."""

    device: str
    steps: list[StepReport]
    time_us: float

    @classmethod
    def of(cls, device: str, build: Build, times_us: Sequence[float], time_us: float) -> "Profile":
        return cls(device, [StepReport.of(*each) for each in zip(build.program.steps, times_us, strict=True)], time_us)

    def as_dict(self) -> dict[str, Any]:
        return vars(self) | {"steps": [step.as_dict() for step in self.steps]}

    def chrome_trace(self) -> dict[str, Any]:
        """For Perfetto and chrome://tracing, with the steps end to end."""
        events, now = [], 0.0
        for step in self.steps:
            event = {"name": step.name, "cat": step.kind, "ph": "X", "ts": now, "dur": step.time_us, "pid": 0, "tid": 0}
            events.append(event | {"args": {"kernel": step.kernels, "result": step.result}})
            now += step.time_us or 0
        return {"traceEvents": events, "displayTimeUnit": "ns"}

    def save(self, path: str | PathLike[str]) -> None:
        """Write the Chrome trace."""
        write_whole(Path(path), json.dumps(self.chrome_trace()).encode())

    def __repr__(self) -> str:
        times = [step.time_us or 0 for step in self.steps]
        rows = [
            (str(n), f"{us:9.1f}", f"{us / (sum(times) or 1):6.1%}", step.result, step.kernels, step.name)
            for n, (step, us) in enumerate(zip(self.steps, times, strict=True), 1)
        ]
        total = f"A call takes {self.time_us:.1f} us on {self.device}; its steps, timed apart, take {sum(times):.1f}."
        return "\n".join(
            [*_table([("", "us".rjust(9), "share".rjust(6), "result", "kernel", "nodes"), *rows]), "", total]
        )
