"""The bench command."""

import re
from dataclasses import asdict
from importlib.util import find_spec
from statistics import geometric_mean, median
from typing import Annotated, Any, NamedTuple

import typer

import convsmith as cs
from convsmith.bench.images import FILTER_SUITES
from convsmith.bench.layers import ATTENTION_SUITE, Layer, attention_suite, read_suite, suite_names
from convsmith.bench.modern_networks import MODERN_NETWORKS
from convsmith.cli.flags import TYPES_HELP, Direction, Precision, direction_named
from convsmith.cli.output import Json, print_json, print_table
from convsmith.runtime.gpu import current_ordinal, gpu_at
from convsmith.settings import current_options
from convsmith.spec.dtype import EIGHT_BIT, FACTOR_TYPES, as_dtype, checked_precision


class _Network(NamedTuple):
    name: str
    model: str  # torchvision's name
    batch: int
    is_compiled: bool = False


_COMPILED_STEPS = (("resnet50", 128), ("resnet50", 32), ("efficientnet_b0", 64), ("convnext_tiny", 64), ("unet3d", 1))
_NETWORKS, _MODERN, _TRAINING = "networks", "modern", "training"
OWN_SUITES: dict[str, list[Any]] = {
    **FILTER_SUITES,
    ATTENTION_SUITE: attention_suite(),
    _MODERN: MODERN_NETWORKS,
    _NETWORKS: [_Network(f"{m}-b{n}", m, n) for m in ("resnet50", "mobilenet_v2", "convnext_tiny") for n in (1, 32)],
    _TRAINING: [
        *(_Network(f"{m}-b32", m, 32) for m in ("resnet50", "mobilenet_v2")),
        *(_Network(f"compiled-{m}-b{n}", m, n, is_compiled=True) for m, n in _COMPILED_STEPS),
    ],
}
_SUITES = ", ".join([*suite_names(), *OWN_SUITES])
_LAYOUTS = dict.fromkeys(("NWC", "NHWC", "NDHWC"), "NHWC") | dict.fromkeys(("NCW", "NCHW", "NCDHW"), "NCHW")
_DEFAULT_SUITES = ["resnet50-b1", "resnet50-b32", "large"]


def bench(
    suites: Annotated[list[str] | None, typer.Argument(help=f"{_SUITES}, or a CSV file.")] = None,
    dtype: Annotated[str, typer.Option(help=f"{TYPES_HELP} Networks take float16 or int8.")] = "float16",
    layout: Annotated[
        str, typer.Option(help="The order in memory: NHWC or NCHW, in any number of dimensions.")
    ] = "NHWC",
    arch: Annotated[str | None, typer.Option(help="Build our kernels for an older GPU, such as sm_75.")] = None,
    tune: Annotated[str, typer.Option(help="off, estimate, quick or full.")] = "full",
    layers: Annotated[str, typer.Option(help="Only the layers whose name matches this regular expression.")] = "",
    variants: Annotated[bool, typer.Option("--variants", help="Also time bfloat16, and bias + ReLU.")] = False,
    host: Annotated[bool, typer.Option("--host", help="Time the host instead: a first call and a warm one.")] = False,
    json: Json = False,
    direction: Direction = "fprop",
    precision: Precision = "full",
    max_autotune: Annotated[
        bool, typer.Option("--max-autotune", help="For networks: also time torch.compile in that mode, which is slow.")
    ] = False,
) -> None:
    """Time layers against cuDNN, filters against NPP, and the rest against PyTorch. Needs that and a GPU."""
    element, layout = as_dtype(dtype, "--dtype", FACTOR_TYPES), layout.upper()
    if checked_precision(precision, [element]) != "full" and (
        host or variants or OWN_SUITES.keys() & set(suites or ())
    ):
        raise cs.InvalidProblem("--precision is for the device times of layers, without --variants")
    if element in EIGHT_BIT and (host or variants or direction != "fprop"):
        raise cs.InvalidProblem(f"--dtype {dtype} is for device times in fprop, without --variants")
    direction = direction_named(direction)
    if direction != "fprop" and (host or variants or set(suites or ()) & OWN_SUITES.keys() - {_TRAINING}):
        raise cs.InvalidProblem(f"--direction {direction} is for the device times of layers; try the suite {_TRAINING}")
    if layout not in _LAYOUTS:
        raise cs.InvalidProblem(f"--layout is {layout!r}; it must be NHWC or NCHW, or their like in 1-D or 3-D")
    layout = _LAYOUTS[layout]
    chosen = {
        name: _matching(OWN_SUITES.get(name) or read_suite(name), layers, name) for name in suites or _DEFAULT_SUITES
    }
    if (host or variants) and not all(isinstance(its_layers[0], Layer) for its_layers in chosen.values()):
        raise cs.InvalidProblem("--host and --variants are for suites of layers, and only those in two dimensions")
    if max_autotune and (_NETWORKS not in chosen or dtype != "float16"):
        raise cs.InvalidProblem(f"--max-autotune is for the suite {_NETWORKS}, in float16")
    if ATTENTION_SUITE in chosen and element in EIGHT_BIT:
        raise cs.InvalidProblem(f"--dtype is {dtype}; attention takes floats of 16 bits or more")
    network_types = ("float16",) if chosen.keys() & {_MODERN, _TRAINING} else ("float16", "int8")
    if chosen.keys() & {_NETWORKS, _MODERN, _TRAINING} and (dtype not in network_types or layout != "NHWC"):
        raise cs.InvalidProblem("networks are timed in float16 and channels-last, or for inference with --dtype int8")
    with cs.options(device="cuda", tune=tune, arch=arch or current_options()[0].arch):
        versions = _versions()
        from convsmith.bench.attention import compare_attention
        from convsmith.bench.compare import Mode, compare
        from convsmith.bench.compare_filters import compare_filter
        from convsmith.bench.host import first_call_s, warm_call_us
        from convsmith.bench.modern import compare_modern
        from convsmith.bench.networks import compare_network
        from convsmith.bench.training import compare_compiled, compare_training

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
            elif suite == _NETWORKS:
                results[suite] = {
                    "networks": [
                        asdict(compare_network(n.model, n.batch, tune, dtype, max_autotune)) for n in its_layers
                    ]
                }
            elif suite == _MODERN:
                results[suite] = {"networks": [asdict(compare_modern(network, tune)) for network in its_layers]}
            elif suite == ATTENTION_SUITE:
                rows = [asdict(compare_attention(layer, element, tune)) for layer in its_layers]
                results[suite] = {"layers": rows, **_summary(rows)}
            elif suite == _TRAINING:
                steps = (
                    (compare_compiled if n.is_compiled else compare_training)(n.model, n.batch) for n in its_layers
                )
                results[suite] = {"steps": [asdict(row) for each in steps for row in each]}
            elif suite in FILTER_SUITES:
                rows = [asdict(compare_filter(case, tune)) for case in its_layers]
                results[suite] = {"layers": rows, **_summary(rows)}
            else:
                rows = [
                    asdict(compare(suite, layer, Mode(element, layout, tune, variants, direction, precision)))
                    for layer in its_layers
                ]
                results[suite] = {"layers": rows, **_summary(rows)}
            if not json:
                mode = "float32" if suite in FILTER_SUITES else f"{dtype} {layout} {direction}".removesuffix(" fprop")
                mode = dtype if suite == ATTENTION_SUITE else mode
                mode += "" if precision == "full" else f", precision {precision}"
                print(f"\n{suite}, {mode}, on {versions['gpu']}; times in us\n")
                printers = {_NETWORKS: _print_networks, _MODERN: _print_networks, _TRAINING: _print_training}
                (_print_host if host else printers.get(suite, _print_device))(results[suite])
    if json:
        print_json(
            {
                **versions,
                "dtype": dtype,
                "precision": precision,
                "layout": layout,
                "direction": direction,
                "arch": arch,
                "tune": tune,
                "suites": results,
            }
        )


def _matching(layers: list[Any], pattern: str, suite: str) -> list[Any]:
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
    raise cs.Unsupported("the benchmark runs its peers through PyTorch; install a CUDA build of torch")


def _peers(row: dict[str, Any]) -> dict[str, str]:
    """The column and the name of each. The speed-up is against the first."""
    names = {"cudnn_us": "cuDNN", "pytorch_us": "PyTorch", "npp_us": "NPP", "cupy_us": "CuPy"}
    return {column: name for column, name in names.items() if column in row}


def _speedup(row: dict[str, Any]) -> Any:
    peer_us = row[next(iter(_peers(row)))]
    return peer_us and peer_us / row["convsmith_us"]


def _speedups(rows: list[dict[str, Any]]) -> dict[str, float | None]:
    ratios = [*map(_speedup, rows)]
    return {"speedup": ratios[0] and geometric_mean(ratios), "median_speedup": ratios[0] and median(ratios)}


def _summary(rows: list[dict[str, Any]]) -> dict[str, Any]:
    def mean(ratio: Any) -> float:
        return geometric_mean(map(ratio, rows))

    return {
        **_speedups(rows),
        "apart": _speedups([row["apart"] for row in rows]),
        "untuned_share": mean(lambda row: row["convsmith_us"] / row["untuned_us"]),
        "variant_costs": {
            name: mean(lambda row, name=name: row["variants_us"][name] / row["convsmith_us"])
            for name in rows[0].get("variants_us", ())
        },
    }


def _print_device(suite: dict[str, Any]) -> None:
    def cell(value: float | None, unit: str = "") -> str:
        return "not installed" if value is None else f"{value:.2f}{unit}"

    peers = _peers(suite["layers"][0])
    times = (*peers, "convsmith_us", "untuned_us", "floor_us")

    def cells(row: dict[str, Any]) -> tuple[str, ...]:
        apart = row | row["apart"]
        ratios = (cell(_speedup(apart), "x"), cell(row["convsmith_us"]), cell(_speedup(row), "x"))
        return (row["layer"], *(cell(apart[name]) for name in times), *ratios, row["kernel"])

    print_table(
        ("layer", *peers.values(), "convsmith", "untuned", "floor", "speed-up", "back to back", "speed-up", "kernel"),
        map(cells, suite["layers"]),
    )
    print(f"\nAgainst {next(iter(peers.values()))}, by the geometric mean and the median:")
    for manner, each in (("with the calls apart", suite["apart"]), ("back to back, where ours overlap", suite)):
        print(f"  {cell(each['speedup'], 'x')} and {cell(each['median_speedup'], 'x')} {manner}")
    print(f"Untuned: {suite['untuned_share']:.0%} of the tuned speed.")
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


def _print_networks(suite: dict[str, Any]) -> None:
    rows = suite["networks"]
    peers = list(dict.fromkeys(peer for row in rows for peer in row["peers_us"]))
    own = ("best_peer_us", "convsmith_us", "untuned_us")
    print_table(
        ("network", "batch", *peers, "best that counts", "convsmith", "untuned", "over the best"),
        (
            (
                row["network"],
                str(row["batch"]),
                *(f"{us:.0f}" if us else "" for us in (*map(row["peers_us"].get, peers), *map(row.get, own))),
                f"{row['best_peer_us'] / row['convsmith_us']:.2f}x",
            )
            for row in rows
        ),
    )


def _print_training(suite: dict[str, Any]) -> None:
    print_table(
        ("network", "what", "PyTorch", "convsmith", "speed-up", "peak MB, theirs", "ours", "first step, s"),
        (
            (
                r["network"],
                r["what"],
                f"{r['pytorch_us']:.0f}",
                f"{r['convsmith_us']:.0f}",
                f"{r['pytorch_us'] / r['convsmith_us']:.2f}x",
                *(f"{r[key] / 1e6:.0f}" if r[key] else "" for key in ("pytorch_peak_bytes", "convsmith_peak_bytes")),
                f"{r['first_step_s']:.0f}" if r["first_step_s"] else "",
            )
            for r in suite["steps"]
        ),
    )
