"""Fit the cost models to sweep.py's timings from a Hopper GPU, and print their tables for kernels/costs. Needs SciPy.

python tools/fit.py TIMINGS.jsonl...

The suites named `other...` are held out of the fit where a family has timings of other suites too.
"""

import json
import sys
from collections import defaultdict
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import numpy as np
from problems import problem_of, target_on
from scipy.optimize import least_squares

from convsmith.kernels import costs
from convsmith.kernels.registry import FAMILIES_BY_KIND
from convsmith.spec.target import TARGETS, Rates, Target

_WIDEST_MOVE = 4.5  # the factor by which one fit may change a constant
_DIRECT = ("stem", "depthwise", "banded", "filter", "sequence")
# (family, arch, direction): its table in kernels/costs/h100.toml
TABLES = {
    **{(name, "sm_90", "fprop"): name for name in ("wgmma", "simt", *_DIRECT)},
    **{(name, "sm_90", "wgrad"): f"{name}_wgrad" for name in ("wgmma", "stem", "depthwise")},
    **{(name, "sm_90", "attention"): f"{name}_attention" for name in ("wgmma", "mma", "simt")},
    **{(name, "sm_90", "fused"): name for name in ("chain", "wgmma_chain")},
    ("mma", "sm_75", "fprop"): "mma_16_bytes",
    ("mma", "sm_80", "fprop"): "mma_32_bytes",
}
Layers = dict[tuple[str, Any, Target], dict[Any, float]]  # (suite, problem, target): {config: microseconds}


def read(paths: list[str]) -> dict[tuple[str, str, str], Layers]:
    """Configs that the model cannot tell apart count as one, at their best time."""
    data: dict[tuple[str, str, str], Layers] = defaultdict(lambda: defaultdict(dict))
    for entry in (json.loads(line) for path in paths for line in Path(path).read_text().splitlines()):
        gpu = replace(TARGETS["sm_90"], rates=Rates(**entry["rates"]))
        target = target_on(gpu, entry["arch"])
        place = (entry["suite"], problem_of(entry)[0], target)
        for name, fields, time_us in entry["timings"]:
            family = FAMILIES_BY_KIND[entry["direction"]][name]
            config, times = family.config_type(**fields), data[name, entry["arch"], entry["direction"]][place]
            same = min([config, *family.variants(config)])
            times[same] = min(time_us, times.get(same, time_us))
    return data


def fit(name: str, arch: str, direction: str, layers: Layers) -> None:
    key, family = (TARGETS["sm_90"].costs, TABLES[name, arch, direction]), FAMILIES_BY_KIND[direction][name]
    layers = {
        place: {config: us for config, us in times.items() if not family.why_config_unsupported(*place[1:], config)}
        for place, times in layers.items()
    }
    fitted = {place: times for place, times in layers.items() if not place[0].startswith("other")} or layers
    (_, problem, target), times = next(iter(fitted.items()))
    family.estimate(problem, target, next(iter(times)))  # which loads its table
    start = costs.LOADED[key]

    def residuals(logarithms: Any) -> Any:
        """What matters is the order within a layer, most of all among its best configs."""
        costs.LOADED[key] = type(start)(*np.exp(logarithms).tolist())
        parts = [0.1 * (logarithms - np.log(start))]
        for (_, problem, target), times in fitted.items():
            measured = np.array(list(times.values()))
            errors = np.log([family.estimate(problem, target, config) for config in times] / measured)
            weights = (measured.min() / measured) ** 2
            parts.append(weights * (errors - 0.4 * np.average(errors, weights=weights)))
        return np.concatenate(parts)

    # With a sharpness below one, the soft maximum of two times would exceed their sum.
    floors = [min(value, 1) if "sharpness" in name else 0 for name, value in start._asdict().items()]
    bounds = (np.log(np.maximum(floors, np.divide(start, _WIDEST_MOVE))), np.log(np.multiply(start, _WIDEST_MOVE)))
    residuals(least_squares(residuals, np.log(start), bounds=bounds, loss="soft_l1", f_scale=0.05, max_nfev=40).x)
    print(
        f"\n[{key[1]}]",
        *(f"{field} = {float(f'{v:.3g}'):g}" for field, v in costs.LOADED[key]._asdict().items()),
        sep="\n",
    )
    shares = defaultdict(list)
    for (suite, problem, target), times in layers.items():
        chosen = min(times, key=partial(family.estimate, problem, target))
        shares[suite].append(min(times.values()) / times[chosen])
    for suite, values in shares.items():
        print(
            f"# {suite}: the best estimate has {geometric_mean(values):.1%} of the best speed; worst {min(values):.0%}"
        )


if __name__ == "__main__":
    for slot, its_layers in read(sys.argv[1:]).items():
        if slot in TABLES:
            fit(*slot, its_layers)
