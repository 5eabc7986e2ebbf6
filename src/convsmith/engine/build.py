"""A model, for inputs of given shapes and strides, as a list of tasks on numbered buffers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

from numpy.typing import NDArray

from convsmith.engine.kit import Planner
from convsmith.engine.memory import plan_memory
from convsmith.engine.network import Types
from convsmith.errors import InvalidProblem
from convsmith.graph.model import Model
from convsmith.graph.pipeline import passes
from convsmith.graph.steps import Step, steps_of
from convsmith.kernels.plan import KernelSpec, Plan
from convsmith.spec.problem import ConvProblem
from convsmith.spec.tensor import TensorSpec

# A call's base addresses: nothing, for the constants; the arena; then the inputs and the outputs.
ABSOLUTE, ARENA, FIRST_PORT = range(3)


class Request(NamedTuple):
    """All that a build depends on."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec | None, ...] = ()  # of the arrays that the caller gives to be filled
    values: tuple[tuple[str, bytes], ...] = ()  # of the inputs that decide shapes


@dataclass(frozen=True, eq=False)
class Block:
    """A constant's copy on the device, which lasts while some build refers to it."""

    address: int
    owner: object = None  # of host memory


class Task(NamedTuple):
    step: Step  # without its places, which would keep the whole graph alive
    plan: Plan | None  # None on the CPU
    buffers: tuple[tuple[int, int], ...]  # (base, bytes past it) for each of its tensors, and for its workspace

    def addresses(self, bases: Sequence[int]) -> list[int]:
        return [bases[base] + past for base, past in self.buffers]


@dataclass(frozen=True, eq=False)
class Build:
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    tasks: tuple[Task, ...]
    arena_bytes: int
    alive_bytes: int
    constant_bytes: int
    structure: Any
    blocks: tuple[Block, ...]

    @property
    def launches(self) -> list[KernelSpec]:
        return [launch for task in self.tasks if task.plan for launch in task.plan.launches]


def _output_specs(
    model: Model, made: Sequence[Any], given: Sequence[TensorSpec | None], types: Types
) -> list[TensorSpec]:
    specs = []
    for port, value, out in zip(model.outputs, made, given or [None] * len(made), strict=True):
        new = TensorSpec.dense(value.shape, types.at_the_edge(value.dtype), model.orders.get(port.name))
        if out and (out.shape != new.shape or out.dtype is not new.dtype):
            raise InvalidProblem(
                f"out for {port.name!r} is {out.shape} {out.dtype}; it must be {new.shape} {new.dtype}"
            )
        specs.append(out or new)
    return specs


def _back_and_forth(plans: Sequence[Plan | None]) -> list[Plan | None]:
    """Each launch that can goes through its tiles against the one ahead, and so begins with what is still in L2."""
    turned: list[Plan | None] = []
    backwards = True
    for plan in plans:
        launches = []
        for launch in plan.launches if plan else ():
            backwards = launch.can_turn and not backwards
            launches.append(launch.turned() if backwards else launch)
        turned.append(plan and replace(plan, launches=tuple(launches)))
    return turned


def build(
    model: Model,
    types: Types,
    request: Request,
    values: Mapping[str, NDArray[Any]],
    planner: Planner | None,
    tune: Callable[[Mapping[ConvProblem, Sequence[float]]], None],
    store: Callable[[Sequence[NDArray[Any]]], list[Block]],
) -> Build:
    """`store` puts constants where the device can read them."""
    graph = model.graph([spec.shape for spec in request.inputs], values)
    outputs = _output_specs(model, graph.outputs, request.outputs, types)
    for value, spec in zip(graph.inputs, request.inputs, strict=True):
        value.dtype, value.strides, value.alignment_bytes = spec.dtype, spec.strides, spec.alignment_bytes
    named = [(port.name, spec) for port, spec in zip(model.outputs, outputs, strict=True)]
    ranges = {name: (low, high) for name, low, high in types.ranges}
    for rewrite in passes(types.dtype, types.kept(model), named, planner, types.precision, ranges):
        rewrite(graph)
    steps = steps_of(graph)

    tune({step.problem: step.numbers for step in steps if isinstance(step.problem, ConvProblem)})
    plan_of = cache(planner.plan) if planner else lambda problem: None
    plans = _back_and_forth([plan_of(step.problem) for step in steps])
    ports = {value: FIRST_PORT + index for index, value in enumerate(graph.inputs + graph.outputs)}
    arena = plan_memory(steps, [plan.workspace_bytes if plan else 0 for plan in plans], ports)
    constants = {p.buffer: p.buffer.data for step in steps for p in step.places if p.buffer.data is not None}
    blocks = store(list(constants.values()))
    homes: dict[Any, tuple[int, int]] = {
        **{key: (ARENA, offset) for key, offset in arena.offsets.items()},
        **{value: (base, 0) for value, base in ports.items()},
        **{value: (ABSOLUTE, block.address) for value, block in zip(constants, blocks, strict=True)},
    }
    tasks = []
    for index, (step, plan) in enumerate(zip(steps, plans, strict=True)):
        buffers = [(homes[p.buffer][0], homes[p.buffer][1] + p.offset_bytes) for p in step.places]
        tasks.append(Task(replace(step, places=()), plan, (*buffers, homes.get(index, (ARENA, 0)))))
    constant_bytes = sum(data.nbytes for data in constants.values())
    sizes = (arena.size_bytes, arena.alive_bytes, constant_bytes)
    return Build(request.inputs, tuple(outputs), tuple(tasks), *sizes, model.structure, tuple(blocks))
