"""The bench command."""

import re
from dataclasses import asdict
from importlib.util import find_spec
from statistics import geometric_mean
from typing import Annotated, Any

import typer

import convsmith as cs
from convsmith.bench.layers import Layer, read_suite, suite_names
from convsmith.cli.output import Json, print_json, print_table
from convsmith.runtime.gpu import current_ordinal, gpu_at
from convsmith.settings import current_options
from convsmith.spec.dtype import as_dtype

_DEFAULT_SUITES = ["resnet50-b1", "resnet50-b32", "large"]


def bench(
    suites: Annotated[list[str] | None, typer.Argument(help=f"{', '.join(suite_names())}, or a CSV file.")] = None,
    dtype: Annotated[str, typer.Option(help="float16, bfloat16, float32 or float64.")] = "float16",
    layout: Annotated[str, typer.Option(help="The order in memory: NHWC or NCHW.")] = "NHWC",
    arch: Annotated[str | None, typer.Option(help="Build our kernels for an older GPU, such as sm_75.")] = None,
    tune: Annotated[str, typer.Option(help="off, estimate, quick or full.")] = "full",
    layers: Annotated[str, typer.Option(help="Only the layers whose name matches this regular expression.")] = "",
    variants: Annotated[bool, typer.Option("--variants", help="Also time bfloat16, and bias + ReLU.")] = False,
    host: Annotated[bool, typer.Option("--host", help="Time the host instead: a first call and a warm one.")] = False,
    json: Json = False,
) -> None:
    """Time layers against cuDNN. Needs a GPU and PyTorch."""
    element, layout = as_dtype(dtype, "--dtype"), layout.upper()
    if layout not in ("NHWC", "NCHW"):
        raise cs.InvalidProblem(f"--layout is {layout!r}; it must be NHWC or NCHW")
    chosen = {suite: _matching(read_suite(suite), layers, suite) for suite in suites or _DEFAULT_SUITES}
    with cs.options(device="cuda", tune=tune, arch=arch or current_options()[0].arch):
        versions = _versions()
        from convsmith.bench.compare import Mode, compare
        from convsmith.bench.host import first_call_s, warm_call_us

        results: dict[str, Any] = {}
        for suite, its_layers in chosen.items():
            if host:
                with cs.options(tune="off"):
                    rows = [
                        {
                            "layer": layer.name,
                            "warm_call_us": warm_call_us(layer, dtype, layout),
                            "first_call_s": first_call_s(layer, dtype, layout),
                        }
                        for layer in its_layers
                    ]
                results[suite] = {"layers": rows}
            else:
                rows = [asdict(compare(suite, layer, Mode(element, layout, tune, variants))) for layer in its_layers]
                results[suite] = {"layers": rows, **_summary(rows)}
            if not json:
                print(f"\n{suite}, {dtype} {layout}, on {versions['gpu']}; times in us\n")
                (_print_host if host else _print_device)(results[suite])
    if json:
        print_json({**versions, "dtype": dtype, "layout": layout, "arch": arch, "tune": tune, "suites": results})


def _matching(layers: list[Layer], pattern: str, suite: str) -> list[Layer]:
    try:
        matching = [layer for layer in layers if re.search(pattern, layer.name)]
    except re.error as error:
        raise cs.InvalidProblem(f"--layers is {pattern!r}, which is no regular expression: {error}") from None
    if not matching:
        raise cs.InvalidProblem(f"--layers is {pattern!r}, which matches no layer of {suite}")
    return matching


def _versions() -> dict[str, Any]:
    model = gpu_at(current_ordinal()).target.model
    if find_spec("torch"):
        import torch

        if torch.cuda.is_available():
            return {"gpu": model, "torch": torch.__version__, "cudnn": torch.backends.cudnn.version()}
    raise cs.Unsupported("the benchmark reaches cuDNN through PyTorch; install a CUDA build of torch")


def _summary(rows: list[dict[str, Any]]) -> dict[str, Any]:
    def mean(ratio: Any) -> float:
        return geometric_mean(map(ratio, rows))

    return {
        "speedup": mean(lambda row: row["cudnn_us"] / row["convsmith_us"]),
        "untuned_share": mean(lambda row: row["convsmith_us"] / row["untuned_us"]),
        "variant_costs": {
            name: mean(lambda row, name=name: row["variants_us"][name] / row["convsmith_us"])
            for name in rows[0]["variants_us"]
        },
    }


def _print_device(suite: dict[str, Any]) -> None:
    times = ("cudnn_us", "convsmith_us", "untuned_us", "floor_us")
    print_table(
        ("layer", "cuDNN", "convsmith", "untuned", "floor", "speed-up", "kernel"),
        (
            (
                r["layer"],
                *(f"{r[name]:.2f}" for name in times),
                f"{r['cudnn_us'] / r['convsmith_us']:.2f}x",
                r["kernel"],
            )
            for r in suite["layers"]
        ),
    )
    print(f"\nGeometric mean: {suite['speedup']:.2f}x cuDNN. Untuned: {suite['untuned_share']:.0%} of that speed.")
    for name, cost in suite["variant_costs"].items():
        print(f"{name} takes {cost:.3f} times as long.")


def _print_host(suite: dict[str, Any]) -> None:
    print_table(
        ("layer", "warm call", "PyTorch's", "first call, empty cache", "first call, warm cache"),
        (
            (
                r["layer"],
                *(f"{us:.1f}" for us in r["warm_call_us"].values()),
                *(f"{s:.2f} s" for s in r["first_call_s"].values()),
            )
            for r in suite["layers"]
        ),
    )
