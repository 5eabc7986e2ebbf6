"""What a call costs the host, which a graph replay hides: the first call of a process, and a warm one."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict
from functools import partial

import torch

from convsmith.bench.compare import random_operands
from convsmith.bench.layers import Layer
from convsmith.errors import DeviceError
from convsmith.ops.conv import conv2d

_CALLS, _LAPS = 200, 25  # few enough calls that the launch queue never fills


def warm_call_us(layer: Layer, dtype: str, layout: str) -> dict[str, float]:
    """Calls go round several operand sets, so that addresses change as they do in a network."""
    sets = [random_operands(layer, getattr(torch, dtype), layout) for _ in range(4)]
    arguments = layer.arguments

    def lap(function: Callable[..., object]) -> float:
        torch.cuda.synchronize()
        started = time.perf_counter()
        for index in range(_CALLS):
            x, w = sets[index % 4]
            _result = function(x, w, None, *arguments)
        return (time.perf_counter() - started) * 1e6 / _CALLS

    contenders: dict[str, Callable[..., object]] = {"convsmith": conv2d, "pytorch": torch.nn.functional.conv2d}
    with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False):
        laps = [{name: lap(function) for name, function in contenders.items()} for _ in range(_LAPS)]
    return {name: statistics.median(each[name] for each in laps) for name in contenders}


def first_call_s(layer: Layer, dtype: str, layout: str) -> dict[str, float]:
    """In a new process with an empty cache, then in another with that cache. Imports and CUDA's start are left out."""
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"CONVSMITH_CACHE": cache, "CONVSMITH_TUNE": "off", "CUDA_CACHE_DISABLE": "1"}
        command = [sys.executable, "-m", __name__, json.dumps(asdict(layer)), dtype, layout]
        run = partial(subprocess.run, command, env=environment, capture_output=True, text=True)
        runs = {"cold_cache": run(), "warm_cache": run()}
    for done in runs.values():
        if done.returncode:
            raise DeviceError(f"the process that times a first call failed:\n{done.stderr[-1000:]}")
    return {name: float(done.stdout) for name, done in runs.items()}


def _time_first_call(layer: Layer, dtype: str, layout: str) -> float:
    x, w = random_operands(layer, getattr(torch, dtype), layout)
    torch.cuda.synchronize()
    started = time.perf_counter()
    conv2d(x, w, None, *layer.arguments)
    torch.cuda.synchronize()
    return time.perf_counter() - started


if __name__ == "__main__":
    print(_time_first_call(Layer(**json.loads(sys.argv[1])), *sys.argv[2:]))
