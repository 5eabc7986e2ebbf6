"""The demo: a photograph through three convolution layers."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import convsmith as cs
from convsmith.cli.output import Json, print_json, print_table
from convsmith.cli.trial import run_trial
from convsmith.runtime import nvrtc

PHOTOGRAPH = Path(__file__).with_name("cat.npy")
CREDIT = "Chelsea the cat, by Stefan van der Walt (CC0), from scikit-image's sample data"
_GENERATIONS = {"sm_75": "Turing", "sm_80": "Ampere", "sm_90": "Hopper"}


def _edge_filters(count: int) -> NDArray[Any]:
    """Derivatives of a 5x5 Gaussian in `count` directions, the same for each colour."""
    y, x = np.mgrid[-2:3, -2:3]
    angles = np.linspace(0, 2 * np.pi, count, endpoint=False)[:, None, None]
    slopes = (x * np.cos(angles) + y * np.sin(angles)) * np.exp(-(x * x + y * y) / 2)
    return np.repeat(slopes[..., None], 3, axis=-1).astype(np.float16)


def _layers(activations: list[NDArray[Any]]) -> Iterator[tuple[str, list[NDArray[Any]], dict[str, Any]]]:
    """Each takes the latest of the activations."""
    random = np.random.default_rng(0)

    def parameters(channels: int) -> list[NDArray[Any]]:
        shapes = ((64, 3, 3, channels), (64,))
        return [(random.standard_normal(shape) / np.sqrt(9 * channels)).astype(np.float16) for shape in shapes]

    yield "5x5 edges, ReLU", [_edge_filters(32)], {"padding_mode": "reflect", "epilogue": "relu"}
    yield "3x3 stride 2, bias, SiLU", parameters(32), {"stride": 2, "epilogue": "silu"}
    skip = activations[-1]
    yield "3x3, bias, residual, ReLU", parameters(64), {"epilogue": lambda y: cs.relu(y + skip)}


def demo(json: Json = False) -> None:
    """Take a photograph through three layers, check each result, and show the kernels chosen."""
    activations = [(np.load(PHOTOGRAPH)[None] / 255).astype(np.float16)]
    layers: list[dict[str, Any]] = []
    elsewhere = []
    for name, parameters, keywords in _layers(activations):
        arrays, keywords = [activations[-1], *parameters], keywords | {"padding": "same", "layout": "NHWC"}
        with cs.options(tune="quick"):
            trial = run_trial(cs.conv2d, arrays, keywords)
        activations.append(trial.result)
        kernel = " + ".join(launch.name for launch in trial.report.launches) or "NumPy and BLAS"
        outcome = {"kernel": kernel, "time_us": trial.time_us, "max_error": trial.max_error}
        layers.append({"layer": name, "result": trial.result.shape, "device": trial.report.device, **outcome})
        for arch in _GENERATIONS if trial.report.device == "cpu" else ():
            with cs.options(device="auto", arch=arch):
                elsewhere.append((name, arch, cs.explain(cs.conv2d, *arrays, **keywords)))

    builds, obstacle = _build(elsewhere)
    if json:
        print_json({"photograph": CREDIT, "layers": layers, "builds": builds, "not_built": obstacle})
        return
    print(f"{CREDIT}, in float16 on {layers[0]['device']}.\n")
    print_table(
        ("layer", "result", "kernel", "time", "largest error"),
        (
            (r["layer"], str(r["result"]), r["kernel"], f"{r['time_us']:,.1f} us", f"{r['max_error']:.1e}")
            for r in layers
        ),
    )
    print("\nEvery output agrees with a float64 reference.")
    if builds:
        print("\nNo GPU was used. These are the kernels that one would run, built just now:\n")
        print_table(
            ("GPU", "layer", "kernel", "cubin"),
            (
                (f"{_GENERATIONS[b['arch']]} ({b['arch']})", b["layer"], b["kernel"], f"{b['bytes']:,} bytes")
                for b in builds
            ),
        )
    elif obstacle:
        print(f"\nNo GPU kernel was built: {obstacle}")


def _build(reports: list[tuple[str, str, cs.Report]]) -> tuple[list[dict[str, Any]], str | None]:
    """What was built, or else why NVRTC is not to be had."""
    try:
        nvrtc.version()
    except cs.CompileError as error:
        return [], str(error)
    with ThreadPoolExecutor() as pool:
        cubins = list(pool.map(cs.Report.compile, (report for _, _, report in reports)))
    builds = [
        {"arch": arch, "layer": name, "kernel": launch.name, "bytes": len(cubin)}
        for (name, arch, report), built in zip(reports, cubins, strict=True)
        for launch, cubin in zip(report.launches, built, strict=True)
    ]
    return sorted(builds, key=lambda build: str(build["arch"])), None
