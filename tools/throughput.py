"""The images a second that one of torchvision's networks holds in int8, tuned, while the GPU heats.

python tools/throughput.py [--network resnet50] [--seconds 30] [--tune full] BATCH...   (needs a GPU)

The images are float16, channels-last and already on the GPU. A short run picks the best batch, which is then held.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Sequence
from itertools import cycle, islice

import torch

import convsmith as cs
from convsmith.bench.networks import images, made

_TRIAL_S, _CALLS_PER_WAIT = 1, 32


def rate(engine: cs.Engine, batch: int, seconds: float) -> float:
    inputs = [images(batch), images(batch)]
    engine(inputs[0])
    torch.cuda.synchronize()
    done, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds:
        for x in islice(cycle(inputs), _CALLS_PER_WAIT):
            engine(x)
            done += batch
        torch.cuda.synchronize()
    return done / elapsed


def main(network: str, batches: Sequence[int], seconds: float, tune: str) -> None:
    """An ONNX file with an open batch is calibrated once, and on few images."""
    samples = images(8)
    with tempfile.NamedTemporaryFile(suffix=".onnx") as file, cs.options(tune=tune):
        names = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}}
        torch.onnx.export(made(network), (samples.float(),), file.name, dynamo=False, **names)
        engine = cs.compile(file.name, dtype="int8", io_dtype="float16", calibration=samples)
    trials = {batch: rate(engine, batch, _TRIAL_S) for batch in batches}
    best = max(trials, key=trials.__getitem__)
    found = {"short_runs": trials, "batch": best, "seconds": seconds, "images_per_s": rate(engine, best, seconds)}
    print(json.dumps({"gpu": torch.cuda.get_device_name(), "network": network, **found}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("batches", type=int, nargs="+")
    parser.add_argument("--network", default="resnet50")
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--tune", default="full")
    main(**vars(parser.parse_args()))
