"""Adjusts a network's launches to each other, so that each finds more of its operands in L2. No kernel changes."""

from dataclasses import replace

from convsmith.program import parameters as fields
from convsmith.program.address import Address
from convsmith.program.program import Program, Step
from convsmith.spec.conv import WEIGHT, FpropProblem
from convsmith.spec.fused import FusedProblem
from convsmith.spec.sizes import largest
from convsmith.spec.target import Target

_LEAST_PREFETCH_BYTES = 32 << 10


def alternating(program: Program) -> Program:
    """Successive launches take their tiles in opposite orders if they can, so that each begins with what is in L2."""
    steps, backwards = [], True
    for step in program.steps:
        launches = []
        for launch in step.launches:
            backwards = launch.can_reverse and not backwards
            launches.append(launch.reversed() if backwards else launch)
        steps.append(replace(step, launches=tuple(launches)))
    return replace(program, steps=tuple(steps))


def prefetching_ahead(program: Program, target: Target) -> Program:
    """A short wgmma layer prefetches the weight of the next layer, whose blocks can seldom start before it ends.

    It uses the span that a single call has for its input, which in a network is in L2 already.
    """
    steps, coming, coming_at, passing_bytes = list(program.steps), None, 0, 0
    for index, step in reversed(list(enumerate(steps))):
        passing_bytes += sum(largest(tensor.distinct_bytes) for tensor in step.tensors)
        if coming and _can_prefetch(step) and passing_bytes + coming[1] <= target.l2_bytes // 2:
            steps[index] = _with_span(step, "x_prefetch", *coming)
            if _can_prefetch(steps[coming_at]):
                steps[coming_at] = _with_span(steps[coming_at], "f_prefetch", coming[0], 0)
            coming = None
        if weight := _constant_weight(step, target):
            coming, coming_at, passing_bytes = weight, index, 0
    return replace(program, steps=tuple(steps))


def _conv_of(step: Step) -> FpropProblem | None:
    problem = step.problem.conv if isinstance(step.problem, FusedProblem) else step.problem
    return problem if isinstance(problem, FpropProblem) and problem.fixed_weight else None


def _constant_weight(step: Step, target: Target) -> tuple[Address, int] | None:
    """Where it begins, and its bytes."""
    if not (conv := _conv_of(step)):
        return None
    weight, size_bytes = conv.weight, conv.weight.span_bytes
    is_whole = weight.alignment_bytes == 16 and not weight.reach[0] and size_bytes == weight.distinct_bytes
    suits = is_whole and _LEAST_PREFETCH_BYTES <= size_bytes <= target.l2_bytes // 8
    return (step.addresses[WEIGHT], size_bytes) if suits else None


def _can_prefetch(step: Step) -> bool:
    launches = step.launches if _conv_of(step) else ()
    return bool(launches) and launches[0].family == "wgmma"


def _with_span(step: Step, name: str, address: Address, size_bytes: int) -> Step:
    """With open sizes, a grid below the largest prefetches only the start."""
    first, *rest = step.launches
    span = fields.span(address.buffer, size_bytes, largest(first.grid[0] * first.grid[1]), address.offset_bytes)
    return replace(step, launches=(replace(first, parameters=first.parameters.with_field(name, span)), *rest))
