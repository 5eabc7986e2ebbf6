"""Attention cases, with their arrays in many layouts, and PyTorch's result in float64."""

from dataclasses import dataclass

import numpy as np
import torch
from torch.nn import functional

import convsmith as cs
from convsmith.kernels.registry import FAMILIES_BY_KIND
from convsmith.spec.dtype import DType
from tests.harness import GUARD, numpy_type

FAMILIES = FAMILIES_BY_KIND["attention"]
STYLES = ("dense", "tokens first", "merged", "odd", "transposed", "reversed")


@dataclass(frozen=True)
class Case:
    queries: int
    keys: int
    width: int
    value_width: int | None = None
    batch: int = 1
    heads: tuple = (2, 2, 2)  # of the query, the key and the value
    dtype: str = "float16"
    mask: str | None = None  # its type
    mask_axes: str = "bhqk"  # a "1" is broadcast
    causal: bool = False
    scale: float | None = None
    styles: tuple = ("tokens first",) * 3


def embedded(values, dtype, style):
    """A view, with these values, of a buffer that holds NaN everywhere else."""
    b, h, t, w = values.shape
    shape = {"merged": (b, t, 3, h, w), "odd": (b, h, t + 1, w + 1)}.get(style, values.shape)
    buffer = np.full(np.prod(shape) + 2 * GUARD + 1, np.nan).astype(numpy_type(dtype))
    body = buffer[GUARD + (style == "odd") :][: np.prod(shape)]
    view = {
        "dense": lambda: body.reshape(shape),
        "tokens first": lambda: body.reshape(b, t, h, w).transpose(0, 2, 1, 3),
        "merged": lambda: body.reshape(shape)[:, :, 1].transpose(0, 2, 1, 3),
        "odd": lambda: body.reshape(shape)[:, :, :t, :w],
        "transposed": lambda: body.reshape(b, h, w, t).swapaxes(2, 3),
        "reversed": lambda: body.reshape(shape)[:, ::-1, ::-1],
    }[style]()
    view[...] = values
    return view


def arrays_of(case, seed=0):
    random = np.random.default_rng(seed)
    matrices = (case.queries, case.width), (case.keys, case.width), (case.keys, case.value_width or case.width)
    arrays = [
        embedded(1.4 * random.standard_normal((case.batch, heads, *matrix)), case.dtype, style)
        for heads, matrix, style in zip(case.heads, matrices, case.styles, strict=True)
    ]
    if case.mask:
        sizes = (case.batch, case.heads[0], case.queries, case.keys)
        shape = [1 if axis == "1" else size for axis, size in zip(case.mask_axes, sizes, strict=True)]
        visible = random.random(shape) < 0.7
        visible[:, :, 1::5] = False  # some queries see nothing
        biases = np.where(visible, random.standard_normal(shape), -np.inf)
        arrays.append(visible if case.mask == "bool" else biases.astype(numpy_type(case.mask)))
    return arrays


def truth(arrays, is_causal=False, **keywords):
    """The result, and the same mixture of the values' magnitudes, to which its error is proportional."""
    query, key, value, *masks = (torch.from_numpy(np.array(a, bool if a.dtype == bool else np.float64)) for a in arrays)
    bias = torch.zeros(query.shape[-2], key.shape[-2], dtype=torch.float64)
    for mask in (*masks, *([torch.ones_like(bias, dtype=torch.bool).tril()] if is_causal else [])):
        bias = bias + (torch.where(mask, 0.0, -np.inf) if mask.dtype == torch.bool else mask)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return [
            functional.scaled_dot_product_attention(query, key, each, bias, **keywords).numpy()
            for each in (value, value.abs())
        ]


def assert_right(got, arrays, **keywords):
    """A 16-bit result has two roundings: that of the weights, and its own."""
    (wanted, magnitudes), dtype = truth(arrays, **keywords), DType[arrays[0].dtype.name]
    relative = 2 * dtype.unit_roundoff + 300 * dtype.compute_type.unit_roundoff
    slack = relative * magnitudes + (1e-6 if dtype.size_bytes == 2 else 0)
    assert got.shape == wanted.shape
    assert np.all(np.abs(got - wanted) <= slack), f"the largest error is {np.abs(got - wanted).max():.3g}"


def keywords_of(case):
    return {"is_causal": case.causal, "scale": case.scale, "enable_gqa": len(set(case.heads)) > 1}


def report_of(case, place, **options):
    with place.options(**options):
        return cs.explain(cs.scaled_dot_product_attention, *map(place.put, arrays_of(case)), **keywords_of(case))


def attended(place, arrays, options=None, **keywords):
    with place.options(**options or {}):
        result = cs.scaled_dot_product_attention(*map(place.put, arrays), **keywords)
    # A query with negative strides is no PyTorch tensor on a GPU, and so neither is its result.
    return place.get(torch.from_dlpack(result) if isinstance(result, cs.Array) else result)


def check(case, place, seed=0, **options):
    arrays = arrays_of(case, seed)
    assert_right(attended(place, arrays, options, **keywords_of(case)), arrays, **keywords_of(case))


def random_case(seed, family):
    """One that the family can run, on sm_80 and later."""
    random = np.random.default_rng(seed)

    def pick(*choices):
        return choices[random.integers(len(choices))]

    unit, dtype = (8 if family == "wgmma" else pick(1, 2, 4, 8)), pick("float16", "bfloat16")
    if family == "simt":
        dtype = pick(dtype, "float32", "float32", "float64")
    styles = STYLES[:3] if family == "wgmma" else STYLES[: -1 if dtype == "bfloat16" else None]
    width = unit * int(random.integers(1, pick(40, 80, 170) // unit + 1))
    return Case(
        queries=int(random.integers(1, pick(20, 150, 260))),
        keys=int(random.integers(1, pick(20, 150, 300))),
        width=width,
        value_width=pick(width, unit * int(random.integers(1, 150 // unit))),
        batch=pick(1, 2),
        heads=pick((1, 1, 1), (3, 3, 3), (4, 2, 2), (2, 1, 1), (4, 1, 2)),
        dtype=dtype,
        mask=pick(None, None, None, "bool", dtype, "float32"),
        mask_axes=pick("bhqk", "b11k", "11qk", "1hqk", "b1q1"),
        causal=pick(False, False, True),
        scale=pick(None, None, None, 0.2, -0.1),
        styles=tuple(pick(*styles) for _ in range(3)),
    )
