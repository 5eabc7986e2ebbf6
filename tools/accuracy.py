"""The error of each type and precision, as JSON for report.py. Needs a GPU to mean anything but the inputs' rounding.

All start from the same float32 values, so a narrow type's error includes that of rounding them to it.
"""

import json

import numpy as np

import convsmith as cs
from convsmith.cpu.elementwise import nearest
from convsmith.spec.dtype import DType

# label: (type, precision, family). wgmma has no float16 accumulators.
MODES = {
    "float32": ("float32", "full", None),
    "tf32x3": ("float32", "tf32x3", None),
    "tf32": ("float32", "tf32", None),
    "float16": ("float16", "full", None),
    "half": ("float16", "half", "mma"),
    "bfloat16": ("bfloat16", "full", None),
    "int8": ("int8", "full", None),
    "float8_e4m3fn": ("float8_e4m3fn", "full", None),
}
CHANNELS = (64, 512)


def stored(values: np.ndarray, dtype: DType, axes: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray | float]:
    """8-bit values are scaled to fill their range."""
    scale = np.abs(values).max(axes, keepdims=True) / dtype.limits[1] if dtype.size_bytes == 1 else 1.0
    return nearest(values / scale, dtype), scale


def errors(channels: int) -> dict[str, float]:
    random = np.random.default_rng(0)
    x, w = (random.standard_normal(shape, np.float32) for shape in ((32, 28, 28, channels), (128, 3, 3, channels)))
    truth, found = cs.conv2d(x.astype(np.float64), w.astype(np.float64), layout="NHWC"), {}
    for label, (dtype, precision, family) in MODES.items():
        (a, a_scale), (b, b_scale) = stored(x, DType[dtype], (0, 1, 2, 3)), stored(w, DType[dtype], (1, 2, 3))
        with cs.options(family=family, config={"split_k": 1}):
            y = cs.conv2d(a, b, layout="NHWC", precision=precision, out_dtype="float32") * np.ravel(a_scale * b_scale)
        found[label] = float(np.linalg.norm(y - truth) / np.linalg.norm(truth))
    return found


if __name__ == "__main__":
    rows = [{"terms": 9 * channels, "errors": errors(channels)} for channels in CHANNELS]
    print(json.dumps({"suites": {"accuracy": {"layers": rows}}}))
