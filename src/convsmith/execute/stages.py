"""A pipeline made ready to run on its route, and its report."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from convsmith.execute.copies import run_through_copies
from convsmith.execute.executable import Executable, prepare
from convsmith.execute.report import HOST_COPIES, Report, Timing, report
from convsmith.execute.route import Route
from convsmith.settings import Options
from convsmith.spec.pipeline import Pipeline, Stage
from convsmith.spec.tensor import TensorSpec


def _numbers_of(stage: Stage, numbers: Sequence[float]) -> list[float]:
    return [numbers[index] for index in stage.numbers]


def prepare_stages(
    pipeline: Pipeline,
    given: Sequence[TensorSpec],
    route: Route,
    options: Options,
    numbers: Sequence[float],
    stream: int,
) -> Executable:
    """If the route copies, the pipeline's tensors are the gapless copies of those `given`."""
    direct, distinct = replace(route, copies=False), {stage.problem: stage for stage in pipeline.stages}
    ready = {
        each: prepare(each, direct, options, _numbers_of(stage, numbers), stream) for each, stage in distinct.items()
    }
    steps = [(ready[stage.problem].run, stage) for stage in pipeline.stages]
    workspace_bytes = pipeline.temporary_bytes + max((each.workspace_bytes for each in ready.values()), default=0)
    state = {name: any(getattr(each, name) for each in ready.values()) for name in ("provisional", "tuned")}

    def run(addresses: Sequence[int], numbers: Sequence[float], stream: int) -> None:
        for launch, stage in steps:
            own = [addresses[buffer] + past for buffer, past in stage.places]
            launch([*own, addresses[-1] + pipeline.temporary_bytes], _numbers_of(stage, numbers), stream)

    if route.copies and route.gpu and steps:
        copying = partial(
            run_through_copies, route.gpu, given, pipeline.tensors, [pipeline.written], workspace_bytes, run
        )
        return Executable(copying, 0, **state)
    return Executable(run, workspace_bytes, **state)


def report_stages(
    pipeline: Pipeline, route: Route, options: Options, numbers: Sequence[float], timing: Timing
) -> Report:
    """The candidates, and the reasons against other families, are those of the first stage."""
    result, direct = str(pipeline.tensors[pipeline.written]), replace(route, copies=False)
    if not pipeline.stages:
        return Report(str(pipeline.tensors[0]), result, route.device, route.target, notes=["nothing to compute"])
    distinct = {
        problem: report(
            problem, direct, options, result=result, notes=(), numbers=_numbers_of(stage, numbers), timing=timing
        )
        for problem, stage in {stage.problem: stage for stage in pipeline.stages}.items()
    }
    reports = [distinct[stage.problem] for stage in pipeline.stages]

    def total(name: str) -> float | None:
        times = [getattr(each, name) for each in reports]
        return None if None in times else sum(times)

    return replace(
        reports[0],
        problem=", then ".join(each.problem for each in distinct.values()),
        launches=[launch for each in reports for launch in each.launches],
        workspace_bytes=pipeline.temporary_bytes + max(each.workspace_bytes for each in reports),
        estimate_us=total("estimate_us"),
        time_us=total("time_us"),
        notes=[*[HOST_COPIES] * route.copies, *dict.fromkeys(note for each in reports for note in each.notes)],
    )
