"""Time far more configs than tuning would, as data for the cost models. Needs a GPU.

python benchmarks/sweep.py OUT.jsonl COUNT SUITE:DTYPE:ARCH...
"""

import json
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from multiprocessing import get_context
from pathlib import Path

from convsmith.bench.layers import Layer, read_suite
from convsmith.runtime import binaries
from convsmith.runtime.gpu import gpu_at
from convsmith.settings import Options
from convsmith.spec.dtype import DType
from convsmith.spec.problem import Axis, ConvProblem
from convsmith.spec.tensor import CHANNELS_LAST, TensorSpec
from convsmith.tuning.select import Choice, rank
from convsmith.tuning.tuner import time_choices


def problem_of(layer: Layer, dtype: str) -> ConvProblem:
    shapes = (*layer.shapes, (layer.n, layer.k, *layer.outputs))
    tensors = (TensorSpec.dense(shape, DType[dtype], CHANNELS_LAST).canonical() for shape in shapes)
    height = Axis(layer.h, layer.r, layer.stride_h, layer.dil_h, layer.pad_h, layer.pad_h)
    width = Axis(layer.w, layer.s, layer.stride_w, layer.dil_w, layer.pad_w, layer.pad_w)
    return ConvProblem(*tensors, height, width, layer.groups)


def varied(choices: list[Choice], count: int) -> list[Choice]:
    """Favours good estimates, but counts against a choice each earlier pick that shares a value with it."""
    pool, picked, uses = [c for c in choices if c.family == choices[0].family][:1500], [], Counter()

    def traits(choice: Choice) -> list[object]:
        return [*enumerate(choice.config), *[choice.config[1:]] * 8]

    while pool and len(picked) < count:
        best = min(pool, key=lambda c: c.estimate_us * (1 + sum(uses[trait] for trait in traits(c)) / 120))
        pool.remove(best)
        picked.append(best)
        uses.update(traits(best))
    return picked


def main(out: str, count: str, *jobs: str) -> None:
    gpu, queue = gpu_at(0), []
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool, Path(out).open("a") as file:
        for suite, dtype, arch in (job.split(":") for job in jobs):
            target = gpu.target_as(arch)
            architecture = (
                binaries.cubin_architecture(target) if target is gpu.target else arch.replace("sm", "compute")
            )
            for layer in read_suite(suite):
                problem = problem_of(layer, dtype)
                choices = varied(rank(problem, target, Options()).choices, int(count))
                sources = {launch.source for choice in choices for launch in choice.build(problem, target).launches}
                builds = [pool.submit(binaries.binary, source, architecture) for source in sources]
                queue.append(
                    ({"suite": suite, "layer": layer.name, "dtype": dtype, "arch": arch}, problem, choices, builds)
                )
        for label, problem, choices, builds in queue:
            for build in builds:
                build.result()
            started = time.perf_counter()
            timings = time_choices(
                gpu, gpu.target_as(label["arch"]), problem, (), choices, lambda choice: choice.variants(())
            )
            rows = [(choice.family, choice.config._asdict(), time_us) for choice, time_us in timings]
            print(json.dumps(label | {"rates": asdict(gpu.target.rates), "timings": rows}), file=file, flush=True)
            print(*label.values(), f"{timings[0][1]:.2f} us, in {time.perf_counter() - started:.1f} s", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
