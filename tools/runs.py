"""The benchmark runs behind the README and docs/, and their results."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent
RECORDED = HERE / "results"  # what the README and the docs show
GRADIENTS = ["dgrad", "wgrad"]
TF32 = {"tf32x3": "--dtype float32 --precision tf32x3", "tf32": "--dtype float32 --precision tf32"}
EIGHT_BIT = {"int8": "--dtype int8", "float8_e4m3fn": "--dtype float8_e4m3fn"}
OTHER_RANKS = {
    "volumes": "volumes",
    "volumes-ncdhw": "volumes --layout NCDHW",
    **{f"volumes-{name}": f"volumes --direction {name}" for name in GRADIENTS},
    "audio": "audio --layout NCW",
}
# Each run's label in the tables, and the arguments of `convsmith bench`; or none, where a script of its name serves.
RUNS = {
    "float16": ("float16", "resnet50-b1 resnet50-b32 large awkward depthwise others other-narrow"),
    "float16-nchw": ("float16 NCHW", "resnet50-b32 depthwise --layout NCHW"),
    "float32": ("float32", "resnet50-b32 --dtype float32"),
    "float32-nchw": ("float32 NCHW", "resnet50-b32 --dtype float32 --layout NCHW"),
    "sm_80": ("float16, built for sm_80", "resnet50-b32 --arch sm_80"),
    "sm_75": ("float16, built for sm_75", "resnet50-b32 --arch sm_75"),
    **{name: ("", f"{flags} --tune quick") for name, flags in OTHER_RANKS.items()},
    "filters": ("", "filters separable other-filters"),
    "networks": ("", "networks"),
    "attention": ("", "attention --tune quick"),
    "modern": ("", "modern --tune estimate"),
    **{name: ("", f"resnet50-b32 awkward depthwise others other-narrow --direction {name}") for name in GRADIENTS},
    **{name: ("", f"resnet50-b32 {flags}") for name, flags in (TF32 | EIGHT_BIT).items()},
    "int8-network": ("", "networks --dtype int8 --layers resnet50-b32"),
    "training": ("", "training --tune estimate --layers ^(?!compiled)"),
    "compiled-steps": ("", "training --tune estimate --layers ^compiled"),
    "variants": ("", "resnet50-b32 --variants"),
    "host": ("", "resnet50-b1 --host --layers c256k256_3x3s1"),
    "accuracy": ("", ""),
    "engine_costs": ("", ""),
    "brought_models": ("", ""),
}
COMPARISONS = [name for name, (label, _) in RUNS.items() if label]
Rows = list[dict[str, Any]]
Results = dict[str, dict[str, Rows]]  # by run and suite


def measure(folder: Path, names: list[str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name in names or RUNS:
        arguments = RUNS[name][1].split()
        command = ["-m", "convsmith", "bench", *arguments, "--json"] if arguments else [str(HERE / f"{name}.py")]
        store(folder / f"{name}.json", json.loads(subprocess.check_output([sys.executable, *command])))


def store(path: Path, report: dict[str, Any]) -> None:
    """With a line for each row, and five significant digits."""
    rounded = json.loads(json.dumps(report), parse_float=lambda text: float(f"{float(text):.5g}"))
    path.write_text(json.dumps(rounded).replace('{"layer"', '\n{"layer"').replace('{"network"', '\n{"network"') + "\n")


def read(folder: Path) -> Results:
    return {
        file.stem: {
            suite: each.get("layers") or each.get("steps") or each["networks"]
            for suite, each in json.loads(file.read_text())["suites"].items()
        }
        for file in sorted(folder.glob("*.json"))
        if file.stem in RUNS
    }


def gpus(folder: Path) -> dict[str, str | None]:
    """The model that each run was measured on, where its file names one."""
    return {file.stem: json.loads(file.read_text()).get("gpu") for file in folder.glob("*.json")}
