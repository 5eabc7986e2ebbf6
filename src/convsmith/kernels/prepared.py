"""Lets an implicit-GEMM family have its operands as it likes them: channels-last, in whole vectors, and small."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from convsmith.kernels import relayout
from convsmith.kernels.arithmetic import round_up
from convsmith.kernels.batches import Part, parts_of
from convsmith.kernels.family import Family, Pins
from convsmith.kernels.folding import could_fold, folded
from convsmith.kernels.plan import Plan
from convsmith.kernels.relayout import Copy
from convsmith.spec.problem import INPUT, OUTPUT, WEIGHT, Axis, ConvProblem
from convsmith.spec.target import Target
from convsmith.spec.tensor import WIDEST_ACCESS_BYTES

RELAYOUTS = {"none": (), "weight": (WEIGHT,), "input": (INPUT,), "both": (INPUT, WEIGHT)}
_UNCOMMON_TILE_HANDICAP = 1.12
_COPY_ALIGNMENT_BYTES = 256


class _Form(NamedTuple):
    parts: list[Part]  # as the family sees them; the largest first
    copies: dict[int, Copy]

    @property
    def problem(self) -> ConvProblem:
        return self.parts[0].problem


def _vector(problem: ConvProblem) -> int:
    return WIDEST_ACCESS_BYTES // problem.input.dtype.size_bytes


@lru_cache(maxsize=64)
def _form(family: Family[Any], problem: ConvProblem, name: str) -> _Form:
    pitch = (
        family.padded_channels(problem.c, _vector(problem)) if name == "both" and not could_fold(problem) else problem.c
    )
    copies = {}
    if WEIGHT in RELAYOUTS[name]:
        copies[WEIGHT] = Copy(problem.weight, 1, pitch)
        problem = replace(problem, weight=copies[WEIGHT].result, fixed_weight=False)
    if INPUT in RELAYOUTS[name]:
        problem = _without_skipped_pixels(problem)
        copies[INPUT] = Copy(problem.input, problem.groups, pitch)
        problem = replace(problem, input=copies[INPUT].result)
    return _Form(parts_of(folded(problem)) if family.forms_addresses else [Part(folded(problem), {})], copies)


def _without_skipped_pixels(problem: ConvProblem) -> ConvProblem:
    axes, x = [problem.height, problem.width], problem.input
    shape, strides = list(x.shape), list(x.strides)
    for index, axis in enumerate(axes):
        if axis.taps == 1 and not axis.before and not axis.after:
            axes[index], shape[2 + index] = Axis(axis.outputs, 1), axis.outputs
            strides[2 + index] *= axis.stride
    read = replace(x, shape=tuple(shape), strides=tuple(strides)).canonical()
    return replace(problem, input=read, height=axes[0], width=axes[1])


@lru_cache(maxsize=16)
def _usual_relayouts(problem: ConvProblem) -> list[str]:
    """Those that leave more to read in whole vectors. Zeros may at most double the channels."""
    vector, as_given = _vector(problem), folded(problem)
    lacking = {b for b in (INPUT, WEIGHT) if as_given.tensors[b].vector_width(1, as_given.c) < vector}
    # A border that reflects or wraps is often chosen for the largest images, which should need no temporary.
    keeps_input = problem.padded and problem.padding_mode != "zeros"
    if problem.c % vector and not could_fold(problem):
        return ["none"] if keeps_input or 2 * problem.c <= vector else ["none", "both"]
    wanted = [set(), lacking - {INPUT}, set() if keeps_input else lacking]
    return [name for name, buffers in RELAYOUTS.items() if set(buffers) in wanted]


class Prepared(Family[Any]):
    """A family whose configs have a `tile_m`, and a `relayout` that names which operands are copied first."""

    def __init__(self, family: Family[Any]) -> None:
        self._family, self.name, self.config_type = family, family.name, family.config_type

    def rejects(self, problem: ConvProblem, target: Target) -> str | None:
        reasons = [
            self._family.rejects(_form(self._family, problem, name).problem, target)
            for name in _usual_relayouts(problem)
        ]
        return reasons[-1] if all(reasons) else None

    def proposals(self, problem: ConvProblem, target: Target, pins: Pins) -> Iterator[Any]:
        rest = Pins({field: value for field, value in pins.items() if field != "relayout"})
        for name in pins.among("relayout", _usual_relayouts(problem)):
            if name in RELAYOUTS and not self._family.rejects(
                seen := _form(self._family, problem, name).problem, target
            ):
                for config in self._family.proposals(seen, target, rest):
                    yield config if name == "none" else config._replace(relayout=name)

    def flaw(self, problem: ConvProblem, target: Target, config: Any) -> str | None:
        return self._family.flaw(_form(self._family, problem, config.relayout).problem, target, config)

    def estimate(self, problem: ConvProblem, target: Target, config: Any) -> float:
        parts, copies = _form(self._family, problem, config.relayout)
        total_us = sum(self._family.estimate(part.problem, target, config) for part in parts)
        return total_us + (_relayout_us(self._family, problem, target, config.relayout) if copies else 0)

    def build(self, problem: ConvProblem, target: Target, config: Any) -> Plan:
        """The workspace holds the family's own, and then the copies."""
        parts, copies = _form(self._family, problem, config.relayout)
        plans, workspace = [self._family.build(part.problem, target, config) for part in parts], len(problem.tensors)
        offsets, end = {}, max(plan.workspace_bytes for plan in plans)
        for buffer, copy in copies.items():
            offsets[buffer] = round_up(end, _COPY_ALIGNMENT_BYTES)
            end = offsets[buffer] + copy.result.span_bytes

        labels = {"family": self.name, "config": config._asdict()}
        launches = [relayout.launch(copies, offsets, workspace, target, **labels)] if copies else []
        for part, plan in zip(parts, plans, strict=True):
            moved = tuple(
                (
                    buffer,
                    workspace if buffer in copies else buffer,
                    offsets.get(buffer, 0) + part.offsets_bytes.get(buffer, 0),
                )
                for buffer in {*copies, *part.offsets_bytes}
            )
            launches += (replace(launch, redirections=moved) for launch in plan.launches)
        return Plan(tuple(launches), problem.tensors, OUTPUT, round_up(end, WIDEST_ACCESS_BYTES))

    def variants(self, config: Any) -> list[Any]:
        return self._family.variants(config)

    def approach(self, config: Any) -> object:
        return config.relayout, self._family.approach(config)

    def design(self, config: Any) -> object:
        return config._replace(tile_m=0)

    def handicap(self, config: Any) -> float:
        """Among near equals, a common tile (2^n or 3 * 2^n pixels) wins: other image sizes will reuse its binary."""
        return 1 if config.tile_m // (config.tile_m & -config.tile_m) <= 3 else _UNCOMMON_TILE_HANDICAP


@lru_cache(maxsize=64)
def _relayout_us(family: Family[Any], problem: ConvProblem, target: Target, name: str) -> float:
    return relayout.estimate(_form(family, problem, name).copies, target)
