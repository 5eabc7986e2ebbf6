"""Cases that other tools get wrong, with their right results. Ones hide wrong indices, so random data follows."""

import tracemalloc

import numpy as np
import pytest

import convsmith as cs
from tests.harness import Case, Run
from tests.places import CPU, EMULATORS, GPUS, PLACES, on

ONE, NCHW = ((1, 1), (1, 1)), ("nchw",) * 3
TURING = [CPU, EMULATORS[0], GPUS[0]]
ONE_TO_NINE = np.arange(1, 10, dtype=np.float32).reshape(1, 1, 3, 3).copy()


def ones(*shape, dtype=np.float16):
    return np.ones(shape, dtype)


@on(TURING)
def test_float32_on_turing(place):
    run = Run(
        Case((8, 16, 8, 8), (16, 4, 4), padding=ONE, bias=True, epilogue="relu", dtype="float32", integers=False), place
    )
    run.check()
    if place.arch:
        report = run.explain()
        assert report.launches[0].family == "simt"
        assert "float32" in report.rejected["mma"]
        assert "sm_75" in report.rejected["wgmma"]


@on(TURING)
def test_float16_stem_on_turing_uses_tensor_cores(place):
    run = Run(Case((1, 3, 224, 224), (64, 7, 7), (2, 2), ((3, 3), (3, 3)), styles=NCHW, integers=False), place)
    run.check()
    if place.arch:
        (launch,) = run.explain().launches
        assert launch.family == "stem"
        assert "MMA_BYTES = 16" in launch.source


@on(PLACES)
def test_pitched_one_channel_image(place):
    source, destination = np.zeros(10 * 128, np.float32), np.full(10 * 128, -7, np.float32)
    x, y = (buffer.reshape(1, 1, 10, 128)[..., :10] for buffer in (source, destination))
    x[0, 0, :2] = [[0, 1, 4, 4, 4, 2, 0, 0, 0, 0], [4, 4, 3, 1, 3, 0, 0, 0, 0, 0]]
    mirror = place.mirror(destination)
    with place.options():
        cs.conv2d(place.put(x), place.put(ones(1, 1, 1, 5, dtype=np.float32)), padding=(0, 2), out=mirror.view_like(y))
    rows = mirror.fetch().reshape(10, 128)
    assert rows[:2, :10].tolist() == [[5, 9, 13, 15, 14, 10, 6, 2, 0, 0], [11, 12, 15, 11, 7, 4, 3, 0, 0, 0]]
    assert (rows[2:, :10] == 0).all()
    assert (rows[:, 10:] == -7).all()


@on([CPU, *GPUS])
def test_pitched_separable_filter_at_full_size(place):
    random = np.random.default_rng(0)
    buffers = [random.random(1024 * 1152, np.float32), *np.full((2, 1024 * 1152), -7, np.float32).copy()]
    views = [buffer.reshape(1, 1, 1024, 1152)[..., :1111] for buffer in buffers]
    mirrors = [place.mirror(buffer) for buffer in buffers]
    x, between, y = (mirror.view_like(view) for mirror, view in zip(mirrors, views, strict=True))
    taps = random.random(21, np.float32)
    row, column = place.put(taps.reshape(1, 1, 1, 21)), place.put(taps.reshape(1, 1, 21, 1))
    with place.options():
        for _ in range(1000 if place.device == "cuda" else 1):
            cs.conv2d(x, row, padding="same", flip=True, out=between)
            cs.conv2d(between, column, padding="same", flip=True, out=y)
    truth = views[0][0, 0].astype(np.float64)
    for axis in (1, 0):
        truth = np.apply_along_axis(np.convolve, axis, truth, taps, "same")
    rows = mirrors[2].fetch().reshape(1024, 1152)
    np.testing.assert_allclose(rows[:, :1111], truth, rtol=2e-6)
    assert (rows[:, 1111:] == -7).all()


@on(PLACES)
def test_residual_in_a_concat_slice(place):
    buffer = np.full(16 * 768, 5, np.float16)
    image = buffer.reshape(1, 4, 4, 768)
    image[..., 256:512] = 2
    mirror = place.mirror(buffer)
    x, out = mirror.view_like(image[..., 256:512]), mirror.view_like(image[..., 512:])
    with place.options():
        w = place.put(ones(256, 3, 3, 256) / 256)
        cs.conv2d(x, w, padding=1, layout="NHWC", epilogue=lambda y: cs.relu(y) + x, out=out)
    mirror.fetch()
    expected = np.array([[10, 14, 14, 10], [14, 20, 20, 14], [14, 20, 20, 14], [10, 14, 14, 10]])
    assert (image[0, :, :, 512:] == expected[..., None]).all()
    assert (image[..., :256] == 5).all()
    assert (image[..., 256:512] == 2).all()


@on(PLACES)
@pytest.mark.parametrize("epilogue", ["relu", lambda y: cs.clip(y, 0, 6)], ids=["relu", "clip"])
@pytest.mark.parametrize(("dtype", "channels"), [(np.float32, 1), (np.float16, 1), (np.float16, 8)])
def test_nan_reaches_only_its_windows(place, epilogue, dtype, channels):
    x = ones(1, 5, 5, channels, dtype=dtype)
    x[0, 0, 0, 0] = np.nan
    y = place.conv2d(x, ones(channels, 3, 3, channels, dtype=dtype), layout="NHWC", epilogue=epilogue)
    assert np.isnan(y[0, 0, 0]).all()
    assert np.isnan(y).sum() == channels


@on(PLACES)
def test_nan_stays_in_its_group(place):
    x = ones(1, 4, 4, 64)
    x[..., 32:] = np.nan
    y = place.conv2d(x, ones(128, 1, 1, 32), groups=2, layout="NHWC")
    assert (y[..., :64] == 32).all()
    assert np.isnan(y[..., 64:]).all()


@on([CPU, EMULATORS[-1], *GPUS])
def test_float32_is_not_rounded_to_tf32(place):
    x = np.full((1 if place.device == "emulator" else 2, 1152, 16, 16), 1 + 2.0**-12, np.float32)
    np.testing.assert_array_equal(place.conv2d(x, np.eye(1152, dtype=np.float32)[:, :, None, None]), x)


@on(PLACES)
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_same_bits_each_run(place, dtype, monkeypatch):
    shape = (1, 64, 8, 8) if place.device == "emulator" else (32, 64, 32, 32)
    run = Run(Case(shape, (64, 3, 3), padding=((2, 2), (2, 2)), dilation=(2, 2), dtype=dtype, integers=False), place)
    results = set()
    for order in range(3):
        monkeypatch.setenv("CONVSMITH_EMULATOR_SEED", str(order))
        results.add(run().tobytes())
    assert len(results) == 1
    run.check()


@on(PLACES)
def test_empty_batch(place):
    x, w = ones(0, 3, 3, 3), ones(3, 3, 3, 3)
    if place.device == "cuda":
        x, w = place.put(ones(1, 3, 3, 3))[:0], place.put(w)
    with place.options():
        assert cs.conv2d(x, w).shape == (0, 3, 1, 1)
        assert cs.explain(cs.conv2d, x, w).launches == []


@on(PLACES)
def test_same_padding_with_an_even_filter_or_a_stride(place):
    y = place.conv2d(ONE_TO_NINE, ones(1, 1, 2, 2, dtype=np.float32), padding="same")
    assert y[0, 0].tolist() == [[12, 16, 9], [24, 28, 15], [15, 17, 9]]
    y = place.conv2d(ones(1, 3, 224, 224), ones(64, 3, 7, 7), stride=2, padding="same")
    assert y.shape == (1, 64, 112, 112)
    assert (y[0, :, [0, 50, -1], [0, 50, -1]] == np.array([[75], [147], [48]])).all()


@on(PLACES)
@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("reflect", [[33, 36, 39], [42, 45, 48], [51, 54, 57]]),
        ("replicate", [[21, 27, 33], [39, 45, 51], [57, 63, 69]]),
        ("circular", [[45] * 3] * 3),
    ],
)
def test_borders_need_no_padded_copy(place, mode, expected):
    assert place.conv2d(ONE_TO_NINE, np.ones_like(ONE_TO_NINE), padding=1, padding_mode=mode)[0, 0].tolist() == expected
    with place.options():
        symbols = cs.symbol((8, 64, 256, 256), "float16"), cs.symbol((64, 64, 3, 3), "float16")
        report = cs.explain(cs.conv2d, *symbols, padding=1, padding_mode=mode)
    assert report.workspace_bytes <= 64 * 64 * 3 * 3 * 2  # the weights may be copied


def test_the_cpu_works_in_bounded_chunks():
    x, w = ones(1, 16, 1024, 1024, dtype=np.float32), ones(1, 16, 3, 3, dtype=np.float32)
    out = np.empty((1, 1, 1024, 1024), np.float32)
    tracemalloc.start()
    with cs.options(device="cpu"):
        cs.conv2d(x, w, padding=1, padding_mode="reflect", out=out)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (out == 144).all()
    assert peak_bytes < x.nbytes / 8


@on(PLACES)
@pytest.mark.parametrize("style", ["nchw", "nhwc"])
def test_groups_of_64(place, style):
    images, groups = (1, 4) if place.device == "emulator" else (10, 32)
    Run(
        Case((images, 64 * groups, 14, 14), (64 * groups, 3, 3), (2, 2), ONE, groups=groups, styles=(style,) * 3), place
    ).check()


@on([CPU, EMULATORS[1], *GPUS])
def test_three_channels(place):
    expected = np.full((96, 96), 147)
    expected[0], expected[:, 0], expected[0, 0] = 84, 84, 48
    assert (place.conv2d(ones(1, 3, 384, 384), ones(256, 3, 7, 7), stride=4, padding=3) == expected).all()
    Run(Case((1, 3, 384, 384), (256, 7, 7), (4, 4), ((3, 3), (3, 3)), styles=NCHW), place).check()
