"""Time far more configs than tuning would, as data for the cost models. Needs a GPU.

python tools/sweep.py OUT.jsonl COUNT:SUITE:DTYPE:ARCH:LAYOUT:DIRECTION[:LAYERS]...

DTYPE may be followed by a precision, as in float32+tf32. For the suite attention, DIRECTION is attention too;
for those of chain_suites.py, it is fused.
"""

import json
import re
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

from problems import Source, cases, problem_of, sources_of, target_on

from convsmith.runtime import binaries
from convsmith.runtime.gpu import gpu_at
from convsmith.settings import Options
from convsmith.spec.problem import Problem
from convsmith.spec.target import Target
from convsmith.tuning.measure import Sample
from convsmith.tuning.select import Choice, rank
from convsmith.tuning.tuner import time_choices

_RIVAL = 1.6  # another family's best estimate may be this far behind, and still get a share of the count


class Entry(NamedTuple):
    label: dict[str, str]
    problem: Problem
    scalars: list[float]
    target: Target
    choices: list[Choice]

    def sources(self) -> set[Source]:
        return sources_of((choice.build(self.problem, self.target) for choice in self.choices), self.target)


def varied(choices: list[Choice], count: int) -> list[Choice]:
    """Favours good estimates, but counts against a choice each earlier pick that shares a value with it."""
    bests = {choice.family: choice.estimate_us for choice in reversed(choices)}
    pool = [choice for choice in choices if bests[choice.family] <= _RIVAL * choices[0].estimate_us][:1500]
    picked, uses = [], Counter()

    def traits(choice: Choice) -> list[object]:
        return [(choice.family, trait) for trait in (*enumerate(choice.config), *[choice.config[2:]] * 4)]

    while pool and len(picked) < count:
        best = min(pool, key=lambda c: c.estimate_us * (1 + sum(uses[trait] for trait in traits(c)) / (3 * count)))
        pool.remove(best)
        picked.append(best)
        uses.update(traits(best))
    return picked


def entries(job: str, gpu: Target) -> list[Entry]:
    count, suite, dtype, arch, layout, direction, *pattern = job.split(":")
    target = target_on(gpu, arch)
    found = []
    for layer in cases(suite):
        if re.search("".join(pattern), layer):
            label = {
                "suite": suite,
                "layer": layer,
                "dtype": dtype,
                "arch": arch,
                "layout": layout,
                "direction": direction,
            }
            problem, scalars = problem_of(label)
            choices = varied(rank(problem, target, Options()).choices, int(count))
            found.append(Entry(label, problem, scalars, target, choices))
    return found


def main(out: str, *jobs: str) -> None:
    gpu = gpu_at(0)
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool, Path(out).open("a") as file:
        queue = [
            (entry, [pool.submit(binaries.binary, *source) for source in entry.sources()])
            for listed in pool.map(entries, jobs, [gpu.target] * len(jobs))
            for entry in listed
        ]
        for (label, problem, scalars, target, choices), builds in queue:
            for build in builds:
                build.result()
            started = time.perf_counter()
            timings = time_choices(gpu, target, problem, Sample(scalars), choices, lambda choice: choice.variants(()))
            rows = [(choice.family, choice.config._asdict(), time_us) for choice, time_us in timings]
            print(json.dumps(label | {"rates": asdict(gpu.target.rates), "timings": rows}), file=file, flush=True)
            print(*label.values(), f"{timings[0][1]:.2f} us, in {time.perf_counter() - started:.1f} s", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
