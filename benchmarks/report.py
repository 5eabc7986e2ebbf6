"""Run the benchmarks behind docs/, or redraw the tables and the chart from their results.

python benchmarks/report.py measure FOLDER [RUN...]   (needs a GPU and PyTorch)
python benchmarks/report.py draw FOLDER               (needs Matplotlib)
"""

import json
import re
import subprocess
import sys
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any

DOCS = Path(__file__).parent.parent / "docs"
GRADIENTS = ["dgrad", "wgrad"]
PRECISIONS = {
    "tf32x3": "--dtype float32 --precision tf32x3",
    "tf32": "--dtype float32 --precision tf32",
    "int8": "--dtype int8",
    "float8_e4m3fn": "--dtype float8_e4m3fn",
}
# name: (the label in the tables, the arguments of `convsmith bench`)
RUNS = {
    "float16": ("float16", "resnet50-b1 resnet50-b32 large awkward depthwise others other-narrow"),
    "float16-nchw": ("float16 NCHW", "resnet50-b32 depthwise --layout NCHW"),
    "float32": ("float32", "resnet50-b32 --dtype float32"),
    "float32-nchw": ("float32 NCHW", "resnet50-b32 --dtype float32 --layout NCHW"),
    "sm_80": ("float16, built for sm_80", "resnet50-b32 --arch sm_80"),
    "sm_75": ("float16, built for sm_75", "resnet50-b32 --arch sm_75"),
    "filters": ("", "filters separable other-filters"),
    "networks": ("", "networks"),
    **{name: ("", f"resnet50-b32 awkward depthwise others other-narrow --direction {name}") for name in GRADIENTS},
    **{name: ("", f"resnet50-b32 {flags}") for name, flags in PRECISIONS.items()},
    "int8-network": ("", "networks --dtype int8 --layers resnet50-b32"),
    "accuracy": ("", ""),  # accuracy.py
    "training": ("", "training --tune estimate"),
    "variants": ("", "resnet50-b32 --variants"),
    "host": ("", "resnet50-b1 --host --layers c256k256_3x3s1"),
}
COMPARISONS = [name for name, (label, _) in RUNS.items() if label]
Rows = list[dict[str, Any]]


def measure(folder: Path, names: list[str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name in names or RUNS:
        command = [sys.executable, "-m", "convsmith", "bench", *RUNS[name][1].split(), "--json"]
        if name == "accuracy":
            command[1:] = [str(Path(__file__).with_name("accuracy.py"))]
        (folder / f"{name}.json").write_bytes(subprocess.check_output(command))


def mean(rows: Rows, over: str, under: str | None = None) -> float:
    return geometric_mean(row[over] / (row[under] if under else 1) for row in rows)


def table(header: str, rows: list[list[str]]) -> str:
    columns = header.split(", ")
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (columns, ["---"] * len(columns), *rows))


def speedup(row: dict[str, Any]) -> float:
    return row["cudnn_us"] / row["convsmith_us"]


def summary(results: dict[str, dict[str, Rows]], runs: list[str] = COMPARISONS) -> str:
    lines = []
    for name in runs:
        for suite, rows in results[name].items():
            times = [f"{mean(rows, column):.1f}" for column in ("cudnn_us", "convsmith_us", "floor_us")]
            ratios = [f"**{mean(rows, 'cudnn_us', 'convsmith_us'):.2f}x**", f"{min(map(speedup, rows)):.2f}x"]
            lines.append(
                [suite, RUNS[name][0] or name, *times, *ratios, f"{mean(rows, 'convsmith_us', 'untuned_us'):.0%}"]
            )
    return table("Suite, Mode, cuDNN, convsmith, Floor, Speed-up, Worst layer, Untuned", lines)


def filters(results: dict[str, dict[str, Rows]]) -> str:
    lines = []
    for suite, rows in results["filters"].items():
        for name, some in [*((row["layer"], [row]) for row in rows), (f"**{suite}**", rows)]:
            times = [f"{mean(some, f'{column}_us'):.1f}" for column in ("npp", "cupy", "convsmith", "untuned", "floor")]
            ratio = f"{mean(some, 'npp_us', 'convsmith_us'):.2f}x"
            lines.append([name, *times, f"**{ratio}**" if some is rows else ratio])
    return table("Image and taps, NPP, CuPy, convsmith, Untuned, Floor, Against NPP", lines)


def networks(results: dict[str, dict[str, Rows]]) -> str:
    lines = []
    for row in results["networks"]["networks"]:
        peers, ours = row["peers_us"], row["convsmith_us"]
        times = (*map(peers.get, ("eager", "torch.compile", "cuDNN fused")), ours, row["untuned_us"])
        cells = [f"{us:.0f}" if us else "" for us in times]
        lines.append([row["network"], str(row["batch"]), *cells, f"**{min(peers.values()) / ours:.2f}x**"])
    return table("Network, Batch, Eager, torch.compile, cuDNN fused, convsmith, Untuned, Over the best", lines)


def accuracy(results: dict[str, dict[str, Rows]]) -> str:
    rows = results["accuracy"]["accuracy"]
    lines = [[mode, *(f"{row['errors'][mode]:.1e}" for row in rows)] for mode in rows[0]["errors"]]
    return table(", ".join(["Mode", *(f"{row['terms']} terms" for row in rows)]), lines)


def quantised(results: dict[str, dict[str, Rows]]) -> str:
    lines = []
    for row in results["int8-network"]["networks"]:
        times = (*row["peers_us"].values(), row["convsmith_us"], row["untuned_us"])
        lines.append(
            [row["network"], str(row["batch"]), *(f"{us:.0f}" for us in times), f"**{times[0] / times[1]:.2f}x**"]
        )
    return table("Network, Batch, float16, int8, Untuned, Speed-up", lines)


def training(results: dict[str, dict[str, Rows]]) -> str:
    lines = [
        [
            r["network"],
            r["what"],
            *(f"{r[c] / 1e3:.2f}" for c in ("pytorch_us", "convsmith_us")),
            f"**{r['pytorch_us'] / r['convsmith_us']:.2f}x**",
        ]
        for r in results["training"]["training"]
    ]
    return table("Network, Work, PyTorch (ms), Converted (ms), Speed-up", lines)


def layers(results: dict[str, dict[str, Rows]], runs: list[str] = COMPARISONS) -> str:
    sections = []
    for name in runs:
        for suite, rows in results[name].items():
            columns = ("cudnn_us", "convsmith_us", "untuned_us", "floor_us")
            lines = [[r["layer"], *(f"{r[c]:.2f}" for c in columns), f"{speedup(r):.2f}x", r["kernel"]] for r in rows]
            body = table("Layer, cuDNN, convsmith, Untuned, Floor, Speed-up, Kernel", lines)
            sections.append(f"## {suite}, {RUNS[name][0] or name}\n\n{body}")
    return "\n\n".join(sections)


def extras(results: dict[str, dict[str, Rows]]) -> str:
    ((host,),) = results["host"].values()
    warm = "{convsmith:.1f} us; PyTorch's own, {pytorch:.1f} us".format(**host["warm_call_us"])
    lines = [
        ["A warm call's host time", warm],
        ["A process's first call, with an empty cache", f"{host['first_call_s']['cold_cache']:.2f} s"],
        ["The same with a warm cache, which compiles nothing", f"{host['first_call_s']['warm_cache']:.2f} s"],
    ]
    for rows in results["variants"].values():
        fused = [row | row["variants_us"] for row in rows]
        lines.append(["bfloat16's time against float16's", f"{mean(fused, 'bfloat16', 'convsmith_us') - 1:+.1%}"])
        lines.append(["Bias and ReLU", f"{mean(fused, 'bias_relu', 'convsmith_us') - 1:+.1%}"])
    return table("Cost, Measured", lines)


def chart(suites: dict[str, Rows], path: Path) -> None:
    from matplotlib import pyplot

    pyplot.rcParams.update({"font.size": 8, "svg.fonttype": "none", "svg.hashsalt": "convsmith"})
    figure, panels = pyplot.subplots(1, len(suites), figsize=(3.4 * len(suites), 4.6), layout="constrained")
    for panel, (suite, rows) in zip(panels, suites.items(), strict=True):
        ratios = [speedup(row) for row in rows]
        bars = panel.barh(
            [r["layer"] for r in rows], ratios, color=["#2a7f62" if r >= 1 else "#c0504d" for r in ratios]
        )
        panel.bar_label(bars, fmt="%.2f", padding=2, fontsize=7)
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set(title=suite, ylim=(max(map(len, suites.values())) - 0.4, -0.6), xmargin=0.15)
        panel.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("cuDNN's time / convsmith's time: float16, channels-last, H100")
    figure.savefig(path, metadata={"Date": None})


def draw(folder: Path) -> None:
    """Whatever the folder has all the runs for."""
    results = {
        file.stem: {
            suite: each.get("layers") or each.get("steps") or each["networks"]
            for suite, each in json.loads(file.read_text())["suites"].items()
        }
        for file in folder.glob("*.json")
        if file.stem in RUNS
    }
    # A part's marker: its page, what draws it, and the runs that it needs.
    parts = {
        "summary": ("performance.md", summary, COMPARISONS),
        "gradients": ("performance.md", partial(summary, runs=GRADIENTS), GRADIENTS),
        "training": ("performance.md", training, ["training"]),
        "filters": ("performance.md", filters, ["filters"]),
        "networks": ("performance.md", networks, ["networks"]),
        "extras": ("performance.md", extras, ["host", "variants"]),
        "precisions": ("precision.md", partial(summary, runs=list(PRECISIONS)), PRECISIONS),
        "quantised": ("precision.md", quantised, ["int8-network"]),
        "accuracy": ("precision.md", accuracy, ["accuracy"]),
        "precision layers": ("layers.md", partial(layers, runs=list(PRECISIONS)), PRECISIONS),
        "layers": ("layers.md", layers, COMPARISONS),
        "gradient layers": ("layers.md", partial(layers, runs=GRADIENTS), GRADIENTS),
    }
    for marker, (name, part, runs) in parts.items():
        if results.keys() >= set(runs):
            page, start, end = DOCS / name, f"<!-- {marker} -->", "<!-- end -->"
            page.write_text(re.sub(f"(?s){start}.*?{end}", f"{start}\n{part(results)}\n{end}", page.read_text()))
    if "float16" in results:
        chart(
            {suite: rows for suite, rows in results["float16"].items() if not suite.startswith("other")},
            DOCS / "speedup.svg",
        )


if __name__ == "__main__":
    action, place, *chosen = sys.argv[1:]
    measure(Path(place), chosen) if action == "measure" else draw(Path(place))
