"""The tables of the README and docs/, in Markdown. Unless a column says otherwise, a layer's calls are apart."""

from collections.abc import Iterable
from statistics import geometric_mean, median

from runs import RUNS, Results, Rows

_NETWORK_NAMES = {"resnet50": "ResNet-50", "mobilenet_v2": "MobileNetV2", "convnext_tiny": "ConvNeXt-T"}
# The README's rows: a run, a suite, and what they are.
HEADLINES = [
    ("float16", "resnet50-b1", "ResNet-50's layers, batch 1"),
    ("float16", "resnet50-b32", "ResNet-50's layers, batch 32"),
    ("float16", "large", "Large layers (VAE, U-Net, VGG)"),
    ("float16", "awkward", "Few or odd channels"),
    ("float16", "depthwise", "Depthwise and narrow groups"),
    ("float16-nchw", "resnet50-b32", "ResNet-50, batch 32, NCHW"),
    ("dgrad", "resnet50-b32", "ResNet-50, batch 32, dgrad"),
    ("wgrad", "resnet50-b32", "ResNet-50, batch 32, wgrad"),
    ("best layouts", "resnet50-b32", "ResNet-50, batch 32, float32, each side in its better layout"),
    ("tf32", "resnet50-b32", "ResNet-50, batch 32, TF32"),
    ("filters", "filters", "Image filters in float32, against NPP"),
]
ACROSS_TYPES = [
    ("tf32x3", "resnet50-b32", "tf32x3, against cuDNN's channels-last float32"),
    ("int8", "resnet50-b32", "int8, against cuDNN's float16"),
    ("float8_e4m3fn", "resnet50-b32", "float8, against cuDNN's float16"),
]


def table(header: str, rows: Iterable[list[str]]) -> str:
    columns = header.split(", ")
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (columns, ["---"] * len(columns), *rows))


def mean(rows: Rows, over: str, under: str | None = None) -> float:
    return geometric_mean(row[over] / (row[under] if under else 1) for row in rows)


def apart(rows: Rows) -> Rows:
    return [row | row["apart"] for row in rows]


def speedups(rows: Rows) -> list[float]:
    return [(row.get("cudnn_us") or row["npp_us"]) / row["convsmith_us"] for row in rows]


def _ratios(rows: Rows) -> list[str]:
    """The geometric mean, the median and the worst case; and the geometric mean back to back."""
    ratios = speedups(apart(rows))
    others = (median(ratios), min(ratios), geometric_mean(speedups(rows)))
    return [f"**{geometric_mean(ratios):.2f}x**", *(f"{ratio:.2f}x" for ratio in others)]


def _in_best_layouts(results: Results) -> dict[str, Rows]:
    """Each side takes the layout in which the whole suite is faster."""
    layouts = [results[run]["resnet50-b32"] for run in ("float32", "float32-nchw")]
    ours, theirs = (min(layouts, key=lambda rows: mean(apart(rows), side)) for side in ("convsmith_us", "cudnn_us"))
    merged = [
        own | {"cudnn_us": peer["cudnn_us"], "apart": own["apart"] | {"cudnn_us": peer["apart"]["cudnn_us"]}}
        for own, peer in zip(ours, theirs, strict=True)
    ]
    return {"resnet50-b32": merged}


def headlines(results: Results, chosen: list[tuple[str, str, str]]) -> str:
    results = results | {"best layouts": _in_best_layouts(results)}
    lines = ([label, *_ratios(results[run][suite])] for run, suite, label in chosen)
    return table("Work, Speed-up, Median, Worst layer, Back to back", lines)


def headline_networks(results: Results) -> str:
    cells = {
        (
            row["network"],
            row["batch"],
        ): f"{row['convsmith_us']:.0f} us, **{row['best_peer_us'] / row['convsmith_us']:.2f}x**"
        for row in results["networks"]["networks"]
    }
    lines = ([name, cells[model, 1], cells[model, 32]] for model, name in _NETWORK_NAMES.items())
    return table("Network, Batch 1, Batch 32", lines)


def headline_notes(results: Results) -> str:
    (int8,) = results["int8-network"]["networks"]
    steps = [row for row in results["training"]["training"] if row["network"] == "resnet50"]
    graph, eager, inference = (row["pytorch_us"] / row["convsmith_us"] for row in steps[:3])  # the converted model's
    return (
        f"In [int8](docs/precision.md), ResNet-50 takes {int8['convsmith_us']:.0f} us at batch 32. Converted and "
        f"untuned, its training step runs at\n{eager:.2f}x the speed of eager PyTorch's, and {graph:.2f}x with both in "
        f"a CUDA graph; that peer is not `torch.compile`.\nIts eager inference at batch 1 runs at {inference:.2f}x."
    )


def headline_modern(results: Results) -> str:
    steps = [row for row in results["compiled-steps"]["training"] if row["pytorch_peak_bytes"]]
    ratios = {
        "Networks with attention, norms and gates, untuned": [
            row["best_peer_us"] / row["convsmith_us"] for row in results["modern"]["modern"]
        ],
        "A training step in bfloat16, untuned": _over_pytorch(steps),
        "3-D layers, against cuDNN": speedups(apart(results["volumes"]["volumes"])),
        "1-D layers, against cuDNN": speedups(apart(results["audio"]["audio"])),
    }
    lines = (
        [label, str(len(each)), f"**{median(each):.2f}x**", f"{min(each):.2f}x", f"{max(each):.2f}x"]
        for label, each in ratios.items()
    )
    return table("Work, Cases, Median, Worst, Best", lines)


def summary(results: Results, runs: Iterable[str]) -> str:
    lines = []
    for name in filter(results.get, runs):
        for suite, rows in results[name].items():
            times = [f"{mean(apart(rows), column):.1f}" for column in ("cudnn_us", "convsmith_us", "floor_us")]
            untuned = f"{mean(apart(rows), 'convsmith_us', 'untuned_us'):.0%}"
            lines.append([suite, RUNS[name][0] or name, *times, *_ratios(rows), untuned])
    return table("Suite, Mode, cuDNN, convsmith, Floor, Speed-up, Median, Worst layer, Back to back, Untuned", lines)


def layers(results: Results, runs: Iterable[str]) -> str:
    sections = []
    for name in filter(results.get, runs):
        for suite, rows in results[name].items():
            lines = []
            for row, alone in zip(rows, apart(rows), strict=True):
                times = [f"{alone[column]:.2f}" for column in ("cudnn_us", "convsmith_us", "untuned_us", "floor_us")]
                cautious, overlapped = (f"{ratio:.2f}x" for ratio in speedups([alone, row]))
                lines.append(
                    [row["layer"], *times, cautious, f"{row['convsmith_us']:.2f}, {overlapped}", row["kernel"]]
                )
            body = table("Layer, cuDNN, convsmith, Untuned, Floor, Speed-up, Back to back, Kernel", lines)
            sections.append(f"## {suite}, {RUNS[name][0] or name}\n\n{body}")
    return "\n\n".join(sections)


def filters(results: Results) -> str:
    lines = []
    for suite, rows in results["filters"].items():
        for name, some in [*((row["layer"], [row]) for row in rows), (f"**{suite}**", rows)]:
            columns = ("npp", "cupy", "convsmith", "untuned", "floor")
            cautious, *_, overlapped = _ratios(some)
            times = [f"{mean(apart(some), f'{column}_us'):.1f}" for column in columns]
            lines.append([name, *times, cautious if some is rows else cautious.strip("*"), overlapped])
    return table("Image and taps, NPP, CuPy, convsmith, Untuned, Floor, Against NPP, Back to back", lines)


def _over_pytorch(rows: Rows) -> list[float]:
    return [row["pytorch_us"] / row["convsmith_us"] for row in rows]


def attention(results: Results) -> str:
    rows, lines = results["attention"]["attention"], []
    for row, alone in zip(rows, apart(rows), strict=True):
        times = [f"{alone[column]:.1f}" for column in ("pytorch_us", "convsmith_us", "floor_us")]
        lines.append([row["layer"], *times, *(f"{ratio:.2f}x" for ratio in _over_pytorch([alone, row]))])
    means = (f"**{mean(each, 'pytorch_us', 'convsmith_us'):.2f}x**" for each in (apart(rows), rows))
    return table(
        "Shape, PyTorch, convsmith, Floor, Speed-up, Back to back", [*lines, ["**Geometric mean**", "", "", "", *means]]
    )


def headline_attention(results: Results) -> str:
    rows = apart(results["attention"]["attention"])
    return (
        f"Attention runs at **{mean(rows, 'pytorch_us', 'convsmith_us'):.2f}x** the speed of PyTorch's fastest kernel, "
        f"by the geometric mean over {len(rows)} shapes with the\ncalls apart. The worst of them is at "
        f"{min(_over_pytorch(rows)):.2f}x."
    )


def networks(results: Results, run: str = "networks") -> str:
    rows, lines = results[run][run], []
    peers = list(dict.fromkeys(peer for row in rows for peer in row["peers_us"]))
    for row in rows:
        times = (*map(row["peers_us"].get, peers), row["best_peer_us"], row["convsmith_us"], row["untuned_us"])
        cells = [f"{us:.0f}" if us else "" for us in times]
        lines.append(
            [row["network"], str(row["batch"]), *cells, f"**{row['best_peer_us'] / row['convsmith_us']:.2f}x**"]
        )
    return table(f"Network, Batch, {', '.join(peers)}, Best that counts, convsmith, Untuned, Speed-up", lines)


def accuracy(results: Results) -> str:
    rows = results["accuracy"]["accuracy"]
    lines = ([mode, *(f"{row['errors'][mode]:.1e}" for row in rows)] for mode in rows[0]["errors"])
    return table(", ".join(["Mode", *(f"{row['terms']} terms" for row in rows)]), lines)


def quantised(results: Results) -> str:
    lines = []
    for row in results["int8-network"]["networks"]:
        times = (*row["peers_us"].values(), row["convsmith_us"], row["untuned_us"])
        cells = [*(f"{us:.0f}" for us in times), f"**{times[0] / times[1]:.2f}x**"]
        lines.append([row["network"], str(row["batch"]), *cells])
    return table("Network, Batch, float16, int8, Untuned, Speed-up", lines)


def training(results: Results) -> str:
    lines = []
    for row in results["training"]["training"]:
        theirs, ours = row["pytorch_us"] / 1e3, row["convsmith_us"] / 1e3
        lines.append([row["network"], row["what"], f"{theirs:.2f}", f"{ours:.2f}", f"**{theirs / ours:.2f}x**"])
    return table("Network, Work, PyTorch (ms), convsmith (ms), Speed-up", lines)


def compiled_steps(results: Results) -> str:
    lines = []
    for row in results["compiled-steps"]["training"]:
        theirs, ours, peak = row["pytorch_us"] / 1e3, row["convsmith_us"] / 1e3, row["pytorch_peak_bytes"]
        memory = f"{row['convsmith_peak_bytes'] / peak:.2f}" if peak else ""
        work = row["what"].removeprefix("torch.compile at ")
        lines.append([row["network"], work, f"{theirs:.2f}", f"{ours:.2f}", f"**{theirs / ours:.2f}x**", memory])
    return table("Network, Work, Inductor (ms), convsmith (ms), Speed-up, Peak memory against Inductor's", lines)


def brought_models(results: Results) -> str:
    labels = {"detr": "DETR, 800x1066", "yolo": "YOLOv8n with NMS, 640x640", "pipeline": "Stable Diffusion, 10 steps"}
    times = ((row["network"], row["peer_us"], row["convsmith_us"]) for row in results["brought_models"]["brought"])
    lines = (
        [labels[name], f"{theirs:.0f}", f"{ours:.0f}", f"**{theirs / ours:.2f}x**"] for name, theirs, ours in times
    )
    return table("Model, torch.compile, convsmith, Speed-up", lines)


def call_costs(results: Results) -> str:
    ((host,),) = results["host"].values()
    warm = "{convsmith:.1f} us; PyTorch's own, {pytorch:.1f} us".format(**host["warm_call_us"])
    lines = [
        ["A warm call's host time", warm],
        ["A process's first call, with an empty cache", f"{host['first_call_s']['cold_cache']:.2f} s"],
        ["A process's first call, with a warm cache", f"{host['first_call_s']['warm_cache']:.2f} s"],
    ]
    for rows in results.get("variants", {}).values():
        fused = [row | row["variants_us"] for row in rows]
        lines.append(["bfloat16's time against float16's", f"{mean(fused, 'bfloat16', 'convsmith_us') - 1:+.1%}"])
        lines.append(["Bias and ReLU", f"{mean(fused, 'bias_relu', 'convsmith_us') - 1:+.1%}"])
    return table("Cost, Measured", lines)


def engine_costs(results: Results) -> str:
    (costs,) = results["engine_costs"]["resnet50"]
    lines = {
        "A build from ONNX, with an empty cache": "{from_onnx_s:.1f} s",
        "A build from the module, with `torch.export` and an empty cache": "{from_module_s:.1f} s",
        "A build from ONNX, fully tuned": "{tuned_s:.0f} s",
        "Importing convsmith's modules": "{import_s:.2f} s",
        "Loading its file, and the first call": "{load_and_first_call_s:.2f} s",
        "A warm call's host time": "{call_us:.0f} us",
        "One image on the CPU, in float32": "{cpu_ms:.0f} ms; ONNX Runtime, {onnxruntime_ms:.0f} ms",
    }
    return table("Cost, Measured", ([label, text.format(**costs)] for label, text in lines.items()))
