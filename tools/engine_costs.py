"""What a ResNet-50 engine costs the host, at batch 1: building, tuning, loading, a call, and a run on the CPU.

python tools/engine_costs.py [COST...]   (needs torchvision, ONNX Runtime, and for most costs a GPU)

Each figure comes from a new process, and leaves out imports and CUDA's start. Each build begins with an empty cache.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import convsmith as cs
from convsmith.runtime.gpu import gpu_at

SHAPE = (1, 3, 224, 224)
COSTS = ("from_onnx", "from_module", "tuned", "load", "cpu")


def seconds(work: Callable[[], object], laps: int = 1) -> float:
    def once() -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    return statistics.median(once() for _ in range(laps))


def resnet50() -> Any:
    import torch
    import torchvision

    from convsmith.bench.networks import enliven

    return enliven(torchvision.models.resnet50(), torch.randn(SHAPE))


def cost_of(name: str, folder: Path) -> dict[str, float]:
    model, saved, x = folder / "resnet50.onnx", folder / "resnet50.engine", np.random.default_rng(0).random(SHAPE, "f")
    if name == "cpu":
        import onnxruntime

        with cs.options(device="cpu"):
            engine = cs.compile(model)
        ours = seconds(lambda: engine(x), 21)
        session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
        time.sleep(1)  # BLAS's threads spin for a while after their last work
        return {"cpu_ms": 1e3 * ours, "onnxruntime_ms": 1e3 * seconds(lambda: session.run(None, {"x": x}), 21)}

    gpu_at(0)
    if name == "load":
        engines, import_s = [], seconds(lambda: cs.load)  # the first use of a name imports the package's parts
        load_s = seconds(lambda: engines.append(cs.load(saved, rebuild=False)) or engines[0](x))
        import torch

        on_gpu = torch.tensor(x, device="cuda")
        call_us = 1e6 * seconds(lambda: engines[0](on_gpu), 101)
        return {"import_s": import_s, "load_and_first_call_s": load_s, "call_us": call_us}
    import onnx  # noqa: F401

    given, engines = resnet50() if name == "from_module" else model, []
    with cs.options(tune="full" if name == "tuned" else "off"):
        build_s = seconds(lambda: engines.append(cs.compile(given, x, dtype="float16")))
    engines[0].save(saved)
    return {f"{name}_s": build_s}


def main(folder: Path, names: list[str]) -> None:
    import torch

    costs = {}
    torch.onnx.export(resnet50(), (torch.randn(SHAPE),), folder / "resnet50.onnx", input_names=["x"], dynamo=False)
    for name in names or COSTS:
        command = [sys.executable, __file__, "--one", name, str(folder)]
        environment = os.environ | {"CONVSMITH_CACHE": str(folder / f"cache-{name}")}
        costs |= json.loads(subprocess.check_output(command, env=environment))
    print(json.dumps({"suites": {"resnet50": {"networks": [costs]}}}))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        print(json.dumps(cost_of(sys.argv[2], Path(sys.argv[3]))), flush=True)
    else:
        with tempfile.TemporaryDirectory() as place:
            main(Path(place), sys.argv[1:])
