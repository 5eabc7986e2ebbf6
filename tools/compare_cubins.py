"""Show which launches an edit changes, by comparing the working tree with a git revision. Needs NVRTC, and no GPU.

python tools/compare_cubins.py REVISION [PATTERN]

Each tree plans the same calls and networks through the public interface. For every launch, the two must agree on the
choice, the grid, the parameter bytes and the machine code. Names and comments may differ, so a move or a rename that is
reported as no change cannot have altered speed or results. PATTERN selects cases by a regular expression.
"""

import csv
import hashlib
import io
import json
import os
import re
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product, zip_longest
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from elftools.elf.elffile import ELFFile

import convsmith as cs

ROOT = Path(__file__).parent.parent
# (architecture, type, precision, channels-last). The layers take these in turn.
SETTINGS = (
    ("sm_90", "float16", "full", True),
    ("sm_80", "bfloat16", "full", True),
    ("sm_90", "float32", "tf32x3", True),
    ("sm_75", "float16", "full", False),
    ("sm_90", "float16", "full", False),
    ("sm_90", "int8", "full", True),
    ("sm_90", "float32", "full", True),
)
Case = tuple[str, str, Callable[[], Any]]  # a name, an architecture, and what makes the report


def _symbol(shape: tuple[int, ...], dtype: str, channels_last: bool) -> Any:
    _, c, h, w = shape
    return cs.symbol(shape, dtype, (c * h * w, 1, c * w, c) if channels_last else None)


def _layers() -> Iterator[Case]:
    suites = (
        ROOT / "src/convsmith/bench/workloads" / f"{name}.csv" for name in ("resnet50-b32", "awkward", "depthwise")
    )
    rows = [row for path in suites for row in csv.reader(path.read_text().splitlines()[1:])]
    for index, (name, *cells) in enumerate(rows):
        n, c, h, w, k, r, s, pad_h, pad_w, stride_h, stride_w, dil_h, dil_w, groups = map(int, cells)
        p = (h + 2 * pad_h - dil_h * (r - 1) - 1) // stride_h + 1
        q = (w + 2 * pad_w - dil_w * (s - 1) - 1) // stride_w + 1
        geometry = ((stride_h, stride_w), (pad_h, pad_w), (dil_h, dil_w), groups)
        shapes = ((n, c, h, w), (k, c // groups, r, s), (n, k, p, q))
        for turn, direction in enumerate(("fprop", "dgrad", "wgrad")):
            arch, dtype, precision, channels_last = SETTINGS[(index + 3 * turn) % len(SETTINGS)]
            dtype = "float16" if dtype == "int8" and direction == "wgrad" else dtype
            x, weight, y = (_symbol(shape, dtype, channels_last) for shape in shapes)
            call = {
                "fprop": (cs.conv2d, x, weight, None),
                "dgrad": (cs.conv2d_input, shapes[0], weight, y),
                "wgrad": (cs.conv2d_weight, x, shapes[1], y),
            }[direction]
            mode = "reflect" if index % 6 == 0 and pad_h < h and pad_w < w else "zeros"
            report = partial(cs.explain, *call, *geometry, precision=precision, padding_mode=mode)
            yield f"{name} {direction} {dtype} {arch}", arch, report


def _designs() -> Iterator[Case]:
    """Paths through the kernels that the cost model seldom chooses for the layers above."""
    # (N, C, H, W, K, R, stride, groups)
    layers = {
        "3x3": (2, 80, 20, 24, 128, 3, 1, 1),
        "1x1": (2, 128, 16, 16, 200, 1, 1, 1),
        "strided": (2, 64, 19, 21, 64, 3, 2, 1),
        "rgb": (2, 3, 38, 40, 24, 7, 2, 1),
        "grouped": (2, 32, 18, 18, 32, 3, 1, 4),
        "depthwise": (2, 48, 30, 30, 48, 9, 1, 48),
    }
    pins: list[tuple[str, dict[str, Any]]] = [
        *(("wgmma", {"load": load}) for load in ("im2col", "patch", "planar")),
        *(("wgmma", {"store": store}) for store in ("tma", "threads")),
        ("wgmma", {"split_k": 2}),
        ("wgmma", {"schedule": "pingpong", "keep_filters": True}),
        *((family, {"split_k": 2, "relayout": "none"}) for family in ("mma", "simt")),
        *((family, {"schedule": "ahead"}) for family in ("stem", "depthwise", "banded")),
        ("filter", {}),
    ]
    settings = [*SETTINGS, ("sm_90", "float8_e4m3fn", "full", True), ("sm_90", "float32", "tf32", False)]
    for index, ((name, sizes), (family, config), turn) in enumerate(product(layers.items(), pins, range(4))):
        arch, dtype, precision, channels_last = settings[index % len(settings)]
        n, c, h, w, k, r, stride, groups = sizes
        shapes = ((n, c, h, w), (k, c // groups, r, r), (n, k, (h - 1) // stride + 1, (w - 1) // stride + 1))
        x, weight, y = (_symbol(shape, dtype, channels_last) for shape in shapes)
        calls = [(cs.conv2d, x, weight, None)] * 2 + [(cs.conv2d_input, shapes[0], weight, y)]
        calls.append((cs.conv2d_weight, x, shapes[1], y))
        residual = partial(lambda y, other: cs.relu(y + other), other=y) if turn == 1 else None
        explain = partial(cs.explain, *calls[turn], stride, r // 2, 1, groups, precision=precision, epilogue=residual)
        arch = "sm_90" if family == "wgmma" else arch
        yield f"{name} {family} {config} {dtype} {arch} {turn}", arch, partial(_pinned, explain, family, config)


def _pinned(explain: Callable[[], Any], family: str, config: dict[str, Any]) -> Any:
    """Many families cannot run a given layer. Both trees must then agree that there is no launch."""
    try:
        with cs.options(family=family, config=config):
            return explain()
    except cs.Error:
        return SimpleNamespace(launches=())


def _filters() -> Iterator[Case]:
    image, random = cs.symbol((2160, 3840), "float32"), np.random.default_rng(0)
    yield "gaussian", "sm_90", partial(cs.explain, cs.ndimage.gaussian_filter, image, 2.0)
    rgb = cs.symbol((1080, 1917, 3), "uint8")
    yield "uniform", "sm_90", partial(cs.explain, cs.ndimage.uniform_filter, rgb, (5, 5, 1))
    for side in (5, 41):
        weights = random.random((side, side))
        yield f"correlate {side}", "sm_80", partial(cs.explain, cs.ndimage.correlate, image, weights)


def _network(name: str, batch: int) -> Any:
    import torch
    from networks import import_torchvision

    torch.manual_seed(0)
    model = import_torchvision().models.get_model(name).eval()
    images = _symbol((batch, 3, 224, 224), "float16", channels_last=True)
    return cs.compile(model, images, dtype="float16", io_dtype="float16").explain()


def _cases() -> Iterator[Case]:
    yield from _layers()
    yield from _designs()
    yield from _filters()
    for name, batch in (("resnet50", 1), ("mobilenet_v3_small", 32), ("convnext_tiny", 32)):
        yield f"{name} at batch {batch}", "sm_90", partial(_network, name, batch)


def _machine_code(launch: Any, arch: str) -> str:
    """A digest of the cubin's instructions and of its constant banks for parameters and literals.

    Bank 4 is left out. It has a slot for the address of each named constant, whether or not any code reads that.
    """
    from convsmith.runtime.binaries import binary

    cubin = ELFFile(io.BytesIO(binary(launch.source, "sm_90a" if arch == "sm_90" else arch)))
    sections = [each.data() for each in cubin.iter_sections() if re.match(r"\.text|\.nv\.constant[0-3]", each.name)]
    return hashlib.sha256(b"".join(sections)).hexdigest()


def _describe(launch: Any, arch: str) -> dict[str, Any]:
    return {
        "name": launch.name,
        "config": [launch.family, *launch.config.values()],
        "grid": [*launch.grid, *launch.cluster, launch.threads, launch.shared_bytes, launch.dependent],
        "parameters": launch.parameters.image.hex(),
        "machine code": _machine_code(launch, arch),
    }


def record(pattern: str) -> None:
    """Prints every case's launches as JSON, for whichever convsmith is on the path."""
    with ThreadPoolExecutor() as pool:
        jobs = {}
        for name, arch, report in _cases():
            if re.search(pattern, name):
                with cs.options(arch=arch, tune="estimate"):
                    jobs[name] = [pool.submit(_describe, launch, arch) for launch in report().launches]
        print(json.dumps({name: [job.result() for job in launches] for name, launches in jobs.items()}))


def differences(old: dict[str, list[Any]], new: dict[str, list[Any]]) -> Iterator[str]:
    for case, launches in old.items():
        for number, (before, after) in enumerate(zip_longest(launches, new[case]), 1):
            if before is None or after is None:
                yield f"{case}, launch {number}: only the {'new' if after else 'old'} tree has it"
            elif changed := [key for key in before if key != "name" and before[key] != after[key]]:
                yield f"{case}, launch {number} ({after['name']}): {', '.join(changed)}"


def _recorded(source: Path, pattern: str) -> Any:
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (source, ROOT / "tests")))}
    command = [sys.executable, __file__, "--record", pattern]
    return json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)


def main(revision: str, pattern: str = "") -> None:
    archive = subprocess.run(["git", "archive", revision, "src"], cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout
    with tempfile.TemporaryDirectory() as folder, tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
        old, new = _recorded(Path(folder, "src"), pattern), _recorded(ROOT / "src", pattern)
    found = list(differences(old, new))
    print(*found, f"{len(found)} of {sum(map(len, old.values()))} launches differ from {revision}.", sep="\n")
    sys.exit(bool(found))


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    record(sys.argv[2]) if sys.argv[1] == "--record" else main(*sys.argv[1:])
