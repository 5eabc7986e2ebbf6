"""Outputs that are written over inputs, as a batch norm's running statistics are."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from convsmith.graph.ir import Value
from convsmith.graph.lowering import Lowered, copy_step
from convsmith.graph.placement import place_of
from convsmith.program.program import Label
from convsmith.spec.elementwise import ElementwiseProblem
from convsmith.spec.fused import FusedProblem


def with_safe_updates(steps: Sequence[Lowered], updates: Mapping[Value, Value]) -> list[Lowered]:
    """`updates` has the input of each such output. If the old value is still needed, the new one is copied last."""
    users, work = defaultdict[Value, list[int]](list), list(steps)
    for index, step in enumerate(steps):
        for buffer in dict.fromkeys(place.buffer for place in step.places):
            users[buffer].append(index)
    for output, given in updates.items():
        first, last_read = min(users[output], default=len(steps)), max(users[given], default=-1)
        if last_read < first or (last_read == first and _reads_where_it_writes(steps[first], output, given)):
            continue
        spare = replace(output, name=f"the new {given.name}")
        for index in users[output]:
            places = tuple(p._replace(buffer=spare) if p.buffer is output else p for p in work[index].places)
            work[index] = replace(work[index], places=places)
        label = Label("bridge", (spare.name,), (), (f"{spare.name} over the old one",))
        work.append(copy_step(place_of(spare), place_of(output), label))
    return work


def _reads_where_it_writes(step: Lowered, output: Value, given: Value) -> bool:
    """A thread of a pointwise kernel or of a reduction loads all its operands before it stores a result."""
    problem = step.problem
    if not isinstance(problem, ElementwiseProblem | FusedProblem):
        return False
    own = problem.reduction_indices if isinstance(problem, FusedProblem) else range(len(step.places))
    places = {index: place for index, place in enumerate(step.places) if place.buffer in (output, given)}
    layouts = {(place.offset_bytes, place.spec.shape, place.spec.canonical().strides) for place in places.values()}
    return len(layouts) == 1 and all(index in own for index in places)
