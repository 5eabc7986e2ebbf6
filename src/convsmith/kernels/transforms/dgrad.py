"""Adds to a family what dgrad needs beyond fprop: phases, and the gradient of padding that is not zeros."""

from collections.abc import Iterator
from functools import lru_cache, partial
from typing import Any

from convsmith.kernels.family import Pins, Wrapper
from convsmith.kernels.transforms import splitk_reduce
from convsmith.program.address import Address
from convsmith.program.launch import KernelSpec
from convsmith.program.program import Program
from convsmith.spec.conv import OUTPUT, FpropProblem
from convsmith.spec.sizes import round_up
from convsmith.spec.target import Target
from convsmith.spec.tensor import TensorSpec
from convsmith.spec.transposed import Part, has_border, phases_of, with_margins

_MAX_LAUNCHES, _MAX_PROPOSALS = 64, 256


@lru_cache(maxsize=16)
def _phases(problem: FpropProblem) -> list[Part[FpropProblem]]:
    """The phases, with the most work first."""
    return sorted(phases_of(problem), key=lambda part: -part.problem.flops)


def _working(problem: FpropProblem) -> list[FpropProblem]:
    return [part.problem for part in _phases(problem) if part.problem.taps]


class PhaseLaunches(Wrapper[FpropProblem]):
    """One launch for each phase, where a direct family cannot run them all in one."""

    def _is_whole(self, problem: FpropProblem) -> bool:
        return not problem.phased or self.inner.takes_phases(problem)

    def why_unsupported(self, problem: FpropProblem, target: Target) -> str | None:
        if self._is_whole(problem):
            return self.inner.why_unsupported(problem, target)
        if problem.phases > _MAX_LAUNCHES:
            return f"it takes a launch for each of the stride's {problem.phases} phases, and {_MAX_LAUNCHES} at most"
        reasons = [self.inner.why_unsupported(phase, target) for phase in _working(problem)]
        return next(filter(None, reasons), None) if reasons else "no window meets an input"

    def proposals(self, problem: FpropProblem, target: Target, pins: Pins) -> Iterator[Any]:
        """Only the best for the longest phase. Estimating every config on every phase would delay a first call."""
        if self._is_whole(problem):
            return self.inner.proposals_for(problem, target, pins)
        longest = _working(problem)[0]
        configs = list(self.inner.proposals_for(longest, target, pins))
        if len(_unlike(problem)) == 1 or len(configs) <= _MAX_PROPOSALS:
            return iter(configs)
        sound = [config for config in configs if not self.inner.why_config_unsupported(longest, target, config)]
        return iter(sorted(sound, key=partial(self.inner.estimate, longest, target))[:_MAX_PROPOSALS] or configs)

    def why_config_unsupported(self, problem: FpropProblem, target: Target, config: Any) -> str | None:
        parts = [problem] if self._is_whole(problem) else _unlike(problem)
        return next(filter(None, (self.inner.why_config_unsupported(part, target, config) for part in parts)), None)

    def estimate(self, problem: FpropProblem, target: Target, config: Any) -> float:
        if self._is_whole(problem):
            return self.inner.estimate(problem, target, config)
        working = sum(count * self.inner.estimate(phase, target, config) for phase, count in _unlike(problem).items())
        idle = (part.problem.output for part in _phases(problem) if not part.problem.taps)
        return working + sum(splitk_reduce.estimate(output.distinct_bytes, target) for output in idle)

    def build(self, problem: FpropProblem, target: Target, config: Any) -> Program:
        if self._is_whole(problem):
            return self.inner.build(problem, target, config)
        launches: list[KernelSpec] = []
        for phase, offsets in _phases(problem):
            if phase.taps:
                own = self.inner.build(phase, target, config).launches
            else:
                nothing = phase.output.compacted()
                nothing = TensorSpec(nothing.shape, nothing.strides, phase.accumulator_type)
                labels = {"family": self.name, "config": config._asdict()}
                own = [splitk_reduce.after_split_k(phase.epilogue_spec, target, nothing, 0, 0, **labels)]
            launches += (launch.relocated({b: Address(b, past) for b, past in offsets.items()}) for launch in own)
        return Program.of(problem, launches)


@lru_cache(maxsize=16)
def _unlike(problem: FpropProblem) -> dict[FpropProblem, int]:
    """One phase for each shape of filter and alignment of the result, and how many are like it."""
    kinds: dict[object, list[FpropProblem]] = {}
    for phase in _working(problem):
        kinds.setdefault((phase.weight.shape, phase.output.vector_width(1, phase.k)), []).append(phase)
    return {phases[0]: len(phases) for phases in kinds.values()}


@lru_cache(maxsize=16)
def _seen(problem: FpropProblem) -> FpropProblem:
    return with_margins(problem) if has_border(problem) else problem


class FoldedPadding(Wrapper[FpropProblem]):
    """If the padding is not zeros, the padded image's accumulators go to the workspace, and a launch folds them."""

    def why_unsupported(self, problem: FpropProblem, target: Target) -> str | None:
        return self.inner.why_unsupported(_seen(problem), target)

    def proposals(self, problem: FpropProblem, target: Target, pins: Pins) -> Iterator[Any]:
        return self.inner.proposals_for(_seen(problem), target, pins)

    def why_config_unsupported(self, problem: FpropProblem, target: Target, config: Any) -> str | None:
        return self.inner.why_config_unsupported(_seen(problem), target, config)

    def estimate(self, problem: FpropProblem, target: Target, config: Any) -> float:
        moved_bytes = _seen(problem).output.span_bytes + problem.output.distinct_bytes
        folding_us = splitk_reduce.estimate(moved_bytes, target) if has_border(problem) else 0
        return self.inner.estimate(_seen(problem), target, config) + folding_us

    def build(self, problem: FpropProblem, target: Target, config: Any) -> Program:
        """The workspace holds the accumulators, and then the family's own."""
        plan = self.inner.build(seen := _seen(problem), target, config)
        if not has_border(problem):
            return plan
        workspace, accumulators_bytes = len(problem.tensors), round_up(seen.output.span_bytes, 256)
        moves = {OUTPUT: Address(workspace), len(seen.tensors): Address(workspace, accumulators_bytes)}
        folding = splitk_reduce.fold_padding(problem, target, seen.output, family=self.name, config=config._asdict())
        launches = (*(launch.relocated(moves) for launch in plan.launches), folding)
        return Program.of(problem, launches, accumulators_bytes + plan.workspace_bytes)
