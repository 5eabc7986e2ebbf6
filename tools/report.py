"""Run the benchmarks behind the README and docs/, compare results with those on record, or redraw the pages.

python tools/report.py measure FOLDER [RUN...]   (needs a GPU and PyTorch)
python tools/report.py compare FOLDER            (fails if a suite or network has lost over 3%)
python tools/report.py draw                      (from tools/results; needs Matplotlib)
"""

import re
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import tables
from runs import COMPARISONS, EIGHT_BIT, GRADIENTS, OTHER_RANKS, RECORDED, TF32, Results, Rows, gpus, measure, read

ROOT = Path(__file__).parent.parent
_ALLOWED_LOSS = 0.03
# For each page, what fills the space after each of its markers.
PARTS: dict[str, dict[str, Callable[[Results], str]]] = {
    "README.md": {
        "networks": tables.headline_networks,
        "notes": tables.headline_notes,
        "modern": tables.headline_modern,
        "attention": tables.headline_attention,
        "layers": partial(tables.headlines, chosen=tables.HEADLINES),
        "across types": partial(tables.headlines, chosen=tables.ACROSS_TYPES),
    },
    "docs/performance.md": {
        "networks": tables.networks,
        "modern": partial(tables.networks, run="modern"),
        "brought models": tables.brought_models,
        "engine costs": tables.engine_costs,
        "summary": partial(tables.summary, runs=COMPARISONS),
        "other ranks": partial(tables.summary, runs=OTHER_RANKS),
        "call costs": tables.call_costs,
        "gradients": partial(tables.summary, runs=GRADIENTS),
        "compiled steps": tables.compiled_steps,
        "training": tables.training,
        "attention": tables.attention,
        "filters": tables.filters,
    },
    "docs/precision.md": {
        "accuracy": tables.accuracy,
        "tf32": partial(tables.summary, runs=TF32),
        "8 bits": partial(tables.summary, runs=EIGHT_BIT),
        "quantised": tables.quantised,
    },
    "docs/layers.md": {
        "layers": partial(tables.layers, runs=[*COMPARISONS, *GRADIENTS, *TF32, *EIGHT_BIT, *OTHER_RANKS])
    },
}


def drawn(page: str, results: Results) -> str:
    def filled(part: re.Match[str]) -> str:
        return f"<!-- {part[1]} -->\n{PARTS[page][part[1]](results)}\n<!-- end -->"

    return re.sub("(?s)<!-- (.*?) -->.*?<!-- end -->", filled, (ROOT / page).read_text())


def chart(suites: dict[str, Rows], path: Path) -> None:
    from matplotlib import pyplot

    pyplot.rcParams.update({"font.size": 8, "svg.fonttype": "none", "svg.hashsalt": "convsmith"})
    figure, panels = pyplot.subplots(1, len(suites), figsize=(3.4 * len(suites), 4.6), layout="constrained")
    for panel, (suite, rows) in zip(panels, suites.items(), strict=True):
        ratios = tables.speedups(tables.apart(rows))
        colours = ["#2a7f62" if ratio >= 1 else "#c0504d" for ratio in ratios]
        bars = panel.barh([row["layer"] for row in rows], ratios, color=colours)
        panel.bar_label(bars, fmt="%.2f", padding=2, fontsize=7)
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set(title=suite, ylim=(max(map(len, suites.values())) - 0.4, -0.6), xmargin=0.15)
        panel.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("cuDNN's time / convsmith's time: calls apart, float16, channels-last, H100")
    figure.savefig(path, metadata={"Date": None})


def draw() -> None:
    results = read(RECORDED)
    for page in PARTS:
        (ROOT / page).write_text(drawn(page, results))
    suites = {suite: rows for suite, rows in results["float16"].items() if not suite.startswith("other")}
    chart(suites, ROOT / "docs" / "speedup.svg")


def changes(new: Results, old: Results) -> dict[str, float]:
    """By what share our device time has grown, for each suite apart and back to back, and for each network."""
    found = {}
    for run in new.keys() & old.keys() - {"training"}:  # whose eager times depend on the host
        for suite, rows in new[run].items():
            pairs = {}
            if "apart" in rows[0]:
                pairs[f"{suite}, back to back"] = rows, old[run][suite]
                pairs[f"{suite}, apart"] = tables.apart(rows), tables.apart(old[run][suite])
            elif "peers_us" in rows[0]:
                both = zip(rows, old[run][suite], strict=True)
                pairs = {f"{row['network']}, batch {row['batch']}": ([row], [before]) for row, before in both}
            for name, (now, before) in pairs.items():
                found[f"{run}: {name}"] = tables.mean(now, "convsmith_us") / tables.mean(before, "convsmith_us") - 1
    return dict(sorted(found.items()))


def compare(folder: Path) -> None:
    comparable = {run: suites for run, suites in read(folder).items() if gpus(RECORDED).get(run) == gpus(folder)[run]}
    for run in sorted(read(folder).keys() - comparable.keys()):
        print(f"{run} has no record on this GPU model")
    found = changes(comparable, read(RECORDED))
    print("\n".join(f"{change:+7.1%}  {name}" for name, change in found.items()))
    if not found or max(found.values()) > _ALLOWED_LOSS:
        sys.exit("Something takes over 3% longer than on record." if found else f"{folder} holds nothing to compare.")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["measure", place, *chosen]:
            measure(Path(place), chosen)
        case ["compare", place]:
            compare(Path(place))
        case ["draw"]:
            draw()
        case _:
            sys.exit(__doc__)
