"""The kernels between the convolutions, on random shapes, strides and types, against PyTorch in float64."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import convsmith as cs
from tests.places import CPU, EMULATORS, GPUS, on

SOME_PLACES = [CPU, EMULATORS[-1], GPUS[0], GPUS[-1]]
ROUNDINGS = {"float16": 2e-3, "float32": 2e-5, "float64": 1e-12}
GUARD = 77


def strided(random, shape, dtype):
    """A view in any axis order, perhaps with gaps and a start off the vector grid; and its buffer."""
    order, gaps = random.permutation(len(shape)), random.choice([0, 0, 0, 1, 8], len(shape))
    buffer = np.full([shape[axis] + gaps[axis] for axis in order], GUARD, dtype)
    view = buffer.transpose(np.argsort(order))[tuple(slice(gap, None) for gap in gaps)]
    view[...] = random.standard_normal(shape)
    return view, buffer


def check(place, random, ours, theirs, *shapes):
    """`out` has strides of its own, and the bytes around it must stay as they are."""
    dtype = random.choice([*ROUNDINGS, "float16"])
    inputs = [strided(random, shape, dtype)[0] for shape in shapes]
    wanted = theirs(*(torch.tensor(each, dtype=torch.float64) for each in inputs)).numpy()
    out, buffer = strided(random, wanted.shape, dtype)
    mirror, given = place.mirror(buffer.ravel()), list(map(place.put, inputs))
    with place.options():
        cs.compile(ours, *(cs.symbol(each.shape, dtype) for each in inputs))(*given, out=mirror.view_like(out))
    mirror.fetch()
    np.testing.assert_allclose(out, wanted, ROUNDINGS[dtype], ROUNDINGS[dtype] * np.abs(wanted).max())
    out[...] = GUARD
    assert (buffer == GUARD).all()


def any_shape(random, rank):
    shape = random.choice([1, 2, 3, 5, 8, 12, 16, 40], rank)
    while shape.prod() > 6000:
        shape[shape.argmax()] //= 2
    return tuple(shape.tolist())


@on(SOME_PLACES)
def test_arithmetic(place, seed):
    random = np.random.default_rng(seed)
    shape = any_shape(random, random.integers(1, 6))
    other = tuple(size if random.random() < 0.6 else 1 for size in shape)[random.integers(len(shape)) :]
    check(place, random, lambda x, y: cs.silu(x * y - 1) + x, lambda x, y: functional.silu(x * y - 1) + x, shape, other)


@on(SOME_PLACES)
def test_totals(place, seed):
    random = np.random.default_rng(seed)
    shape = any_shape(random, rank := int(random.integers(2, 5)))
    axes = sorted(random.choice(rank, random.integers(1, rank), replace=False).tolist())
    if seed % 3 == 0:  # a row too long for registers
        shape = tuple(
            int(random.choice([777, 2048, 20000])) if a == axes[0] else min(n, 2) for a, n in enumerate(shape)
        )
    last = shape[-1:]
    pairs = [
        (lambda x, _: x.mean(axes), lambda x, _: x.mean(axes)),
        (lambda x, y: (x * y).max(axes, keepdims=True) + 1, lambda x, y: (x * y).amax(axes, True) + 1),
        (lambda x, _: cs.softmax(x, axes[0]), lambda x, _: x.softmax(axes[0])),
        (lambda x, y: cs.layer_norm(x, last, y, y, 0.1), lambda x, y: functional.layer_norm(x, last, y, y, 0.1)),
    ]
    check(place, random, *pairs[seed % 4], shape, last)


@on(SOME_PLACES)
def test_resampling(place, seed):
    random = np.random.default_rng(seed)
    shape = (int(random.integers(1, 3)), int(random.choice([1, 3, 8, 24])), *random.integers(7, 14, 2).tolist())
    size, stride, new = (random.integers(low, high, 2).tolist() for low, high in ((2, 8), (1, 4), (1, 20)))
    window = {"kernel_size": size, "stride": stride, "padding": [n // 2 for n in size], "ceil_mode": bool(seed & 8)}
    name, keywords = [
        ("max_pool2d", window),
        ("avg_pool2d", {**window, "count_include_pad": bool(random.integers(2))}),
        ("adaptive_avg_pool2d", {"output_size": new}),
        ("interpolate", {"size": new, "mode": str(random.choice(["nearest", "nearest-exact"]))}),
        ("interpolate", {"size": new, "mode": "bilinear", "align_corners": bool(seed & 8)}),
        ("interpolate", {"scale_factor": 0.3 + 2 * random.random(), "mode": "bicubic", "antialias": bool(seed & 8)}),
        ("pad", {"pad": [*stride, 2, 0], "mode": str(random.choice(["reflect", "replicate", "circular"]))}),
        ("pad", {"pad": [*stride, -1, 3, 1, 2], "value": 1.5}),
    ][seed % 8]
    check(
        place,
        random,
        lambda x: getattr(cs, name)(x, **keywords),
        lambda x: getattr(functional, name)(x, **keywords),
        shape,
    )


@on(SOME_PLACES)
def test_a_nan_reaches_just_its_own_windows_and_rows(place):
    x = np.ones((1, 8, 6, 6), np.float32)
    x[0, 0, 0, 0], x[0, 1, 0, 0] = np.nan, np.inf

    def layers(library, x):
        return library.max_pool2d(x, 3, 2, 1), library.avg_pool2d(x, 3, 2, 1), library.softmax(x, -1), x.argmax(1)

    with place.options():
        results = cs.compile(lambda x: layers(cs, x), cs.symbol(x.shape, x.dtype))(place.put(x))
    for got, wanted in zip(results, layers(functional, torch.tensor(x)), strict=True):
        np.testing.assert_allclose(place.get(got), wanted, 1e-6)


@on(SOME_PLACES)
@pytest.mark.parametrize("norm", ["layer_norm", "group_norm"])
def test_norms_bear_a_large_mean_and_a_large_spread(place, norm):
    """A variance taken from raw squares would fail the first image, and one kept in float16 the second."""
    x = np.random.default_rng(0).standard_normal((2, 8, 40, 40))
    x = np.stack([x[0] + 1000, x[1] * 5000]).astype(np.float16)
    argument = (40,) if norm == "layer_norm" else 2
    with place.options():
        engine = cs.compile(lambda x: getattr(cs, norm)(x, argument), cs.symbol(x.shape, x.dtype), dtype="float16")
    wanted = getattr(functional, norm)(torch.tensor(x).double(), argument)
    np.testing.assert_allclose(place.get(engine(place.put(x))), wanted, atol=4e-3)
