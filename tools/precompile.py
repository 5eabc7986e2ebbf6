"""Compile the kernels that report.py's runs will tune on an H100 into the cache. Needs no GPU.

python tools/precompile.py [RUN...]

Compiling is most of a run's time. Copy the cache's `binaries` folder to the GPU's machine, which must have the same
version of NVRTC. The networks need the packages of the tests.
"""

import argparse
import re
import sys
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context
from pathlib import Path
from unittest import mock

from problems import Source, cases, problem_of, sources_of, target_on
from runs import RUNS

import convsmith as cs
from convsmith.bench.images import FILTER_SUITES
from convsmith.cli.bench import OWN_SUITES
from convsmith.graph import slices
from convsmith.graph.ir import Value
from convsmith.graph.lowering import Lowered
from convsmith.graph.problems import Advisor
from convsmith.runtime import binaries
from convsmith.settings import Options
from convsmith.spec.problem import Problem
from convsmith.spec.target import TARGETS, Target
from convsmith.spec.tensor import channels_last, dense_strides
from convsmith.tuning.select import rank

GPU = TARGETS["sm_90"]
TUNED_RUNS = [name for name in RUNS if RUNS[name][1] and name not in ("training", "compiled-steps", "host", "modern")]
_DEFAULTS = {"dtype": "float16", "precision": "full", "layout": "NHWC", "direction": "fprop", "arch": GPU.arch}


def flags_of(run: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    parser.add_argument("suites", nargs="+")
    parser.add_argument("--layers", default="")
    parser.add_argument("--tune")
    parser.add_argument("--variants", action="store_true")
    for name, default in _DEFAULTS.items():
        parser.add_argument(f"--{name}", default=default)
    return parser.parse_args(RUNS[run][1].split())


def candidates(problem: Problem, target: Target) -> set[Source]:
    choices = rank(problem, target, Options()).candidates("full")
    return sources_of((choice.build(problem, target) for choice in choices), target)


def layer_sources(suite: str, layer: str, flags: argparse.Namespace) -> set[Source]:
    dtype = "float32" if suite in FILTER_SUITES else f"{flags.dtype}+{flags.precision}"
    label = vars(flags) | {"suite": suite, "layer": layer, "dtype": dtype}
    found = [problem_of(label)]
    if flags.variants:
        found += [problem_of(label, bias_relu=True), problem_of(label | {"dtype": "bfloat16"})]
    return set().union(*(candidates(problem, target_on(GPU, flags.arch)) for problem, _ in found))


@contextmanager
def problems_to_tune() -> Iterator[set[Problem]]:
    """Gathers what the builds within would time on a GPU: their steps, the parts of fused ones, and their slices."""
    problems = set[Problem]()

    def note(steps: Iterable[Lowered], planner: Advisor | None, _: object = None) -> None:
        problems.update(step.problem for step in steps if planner)

    def stretches(steps: list[Lowered], outputs: list[Value], planner: Advisor) -> list[slices.Stretch]:
        for stretch in (found := slices.stretches(steps, outputs, planner)):
            for count in stretch.counts:
                note(slices.in_slices(steps, outputs, stretch, count), planner)
        return found

    with mock.patch.multiple("convsmith.engine.compile", _tune=note, stretches=stretches):
        yield problems


def network_sources(name: str, batch: int, dtype: str) -> set[Source]:
    sys.path.append(str(Path(__file__).parent.parent))
    import torch

    from convsmith.bench.networks import SIDE, enliven
    from tests.networks import import_torchvision

    model = enliven(import_torchvision().models.get_model(name), torch.randn(4, 3, SIDE, SIDE))
    shape = (batch, 3, SIDE, SIDE)
    images = cs.symbol(shape, "float16", dense_strides(shape, channels_last(4)))
    samples = None if dtype == "float16" else [torch.randn(shape).half()]
    with cs.options(arch=GPU.arch), problems_to_tune() as problems:
        engine = cs.compile(model, images, dtype=dtype, io_dtype="float16", calibration=samples)
    return sources_of([engine.explain()], GPU).union(*(candidates(problem, GPU) for problem in problems))


def sources(run: str) -> Iterator[set[Source]]:
    """Those of each layer or network in turn."""
    flags = flags_of(run)
    for suite in flags.suites:
        if suite == "networks":
            chosen = (network for network in OWN_SUITES[suite] if re.search(flags.layers, network.name))
            yield from (network_sources(network.model, network.batch, flags.dtype) for network in chosen)
        else:
            yield from (layer_sources(suite, layer, flags) for layer in cases(suite) if re.search(flags.layers, layer))


def _compile(source: Source) -> int:
    return len(binaries.binary(*source))


def main(runs: list[str]) -> None:
    if unknown := [run for run in runs if run not in TUNED_RUNS]:
        sys.exit(f"{', '.join(unknown)}: a run must be one of {', '.join(TUNED_RUNS)}")
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        for run in runs or TUNED_RUNS:
            jobs = {}
            for found in sources(run):
                jobs |= {source: pool.submit(_compile, source) for source in found - jobs.keys()}
            print(f"{run}: {len(jobs)} kernels, {sum(job.result() for job in jobs.values()) / 1e6:.0f} MB", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
