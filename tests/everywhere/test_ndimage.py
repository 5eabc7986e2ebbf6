"""convsmith.ndimage against scipy.ndimage, on every device."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage as scipy_ndimage

import convsmith as cs
from convsmith import ndimage
from tests.filter_cases import MODES, Call, random_call
from tests.places import CPU, EMULATORS, GPUS, PLACES, on

SOME = [CPU, EMULATORS[0], EMULATORS[-1], GPUS[0], GPUS[-1]]
RANDOM = np.random.default_rng(0)
IMAGE = RANDOM.random((21, 38), np.float32)


def filtered(place, name, x, *arguments, **keywords):
    with place.options():
        return place.get(getattr(ndimage, name)(place.put(x), *arguments, **keywords))


@on(PLACES)
@pytest.mark.parametrize("half", range(2))
@pytest.mark.in_turns
def test_random_calls(place, seed, half):
    random_call(1000 * PLACES.index(place) + 2 * seed + half).check(place)


@on(SOME)
@pytest.mark.parametrize("mode", MODES)
def test_filters_longer_than_the_image(place, mode):
    x, keywords = IMAGE[:3, :5].copy(), {"mode": mode, "cval": 2}
    Call("correlate", x, (RANDOM.random((14, 37)),), keywords | {"origin": (3, -7)}, "float32").check(place)
    Call("convolve_separable", x, (RANDOM.random(20), RANDOM.random(33)), keywords, "float32").check(place)


@on(SOME)
@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize("taps", [(40, 36), (1, 1000), (1000, 1)])
def test_more_weights_than_a_launch_carries(place, taps, on_device):
    weights = RANDOM.standard_normal(taps)
    Call("convolve", IMAGE[:9], (weights,), {"mode": "wrap"}, "float32", weights_on_device=on_device).check(place)


@on(SOME)
@pytest.mark.parametrize(
    ("taps", "mode", "style", "on_device"),
    [
        ((3, 3, 3), "constant", "dense", False),
        ((9, 2, 5), "reflect", "turned", True),
        ((12, 9, 9), "wrap", "gaps", False),
    ],
)
def test_weights_over_three_axes(place, taps, mode, style, on_device):
    """The second is deeper than the volume, and the third has more weights than a launch carries."""
    x, weights = RANDOM.random((2, 4, 9, 13), np.float32), RANDOM.standard_normal((1, *taps))
    keywords = {"mode": mode, "cval": 2, "origin": (0, 1, 0, -1)}
    Call("convolve", x, (weights,), keywords, "float32", (style, "dense"), weights_on_device=on_device).check(place)


@on(SOME)
def test_a_zero_weight_in_a_volume_passes_on_no_nan(place):
    x, cross = RANDOM.random((5, 6, 7), np.float32), scipy_ndimage.generate_binary_structure(3, 1) * 1.0
    x[2, 3, 4] = np.nan
    np.testing.assert_allclose(filtered(place, "correlate", x, cross), scipy_ndimage.correlate(x, cross), 1e-6)


@on(PLACES)
def test_pitched_one_channel_image(place):
    source, destination = np.zeros(10 * 128, np.float32), np.full(10 * 128, -7, np.float32)
    x, y = (buffer.reshape(10, 128)[:, :10] for buffer in (source, destination))
    x[:2] = [[0, 1, 4, 4, 4, 2, 0, 0, 0, 0], [4, 4, 3, 1, 3, 0, 0, 0, 0, 0]]
    mirror = place.mirror(destination)
    with place.options():
        ndimage.convolve1d(place.put(x), [1] * 5, output=mirror.view_like(y), mode="constant")
    rows = mirror.fetch().reshape(10, 128)
    assert rows[:2, :10].tolist() == [[5, 9, 13, 15, 14, 10, 6, 2, 0, 0], [11, 12, 15, 11, 7, 4, 3, 0, 0, 0]]
    assert (rows[2:, :10] == 0).all()
    assert (rows[:, 10:] == -7).all()


@on([CPU, *GPUS])
def test_pitched_separable_filter_at_full_size(place):
    buffers = [RANDOM.random(1024 * 1152, np.float32), np.full(1024 * 1152, -7, np.float32)]
    views, mirrors = [each.reshape(1024, 1152)[:, :1111] for each in buffers], list(map(place.mirror, buffers))
    (x, y), taps = (mirror.view_like(view) for mirror, view in zip(mirrors, views, strict=True)), RANDOM.random(21)
    with place.options():
        for _ in range(1000 if place.device == "cuda" else 1):
            ndimage.convolve_separable(x, taps, taps, y, "nearest")
        assert len(cs.explain(ndimage.convolve_separable, x, taps, taps, y).launches) == (place.device == "cuda")
    mirrors[1].fetch()
    truth = scipy_ndimage.convolve(views[0].astype(float), np.outer(taps, taps), mode="nearest")
    np.testing.assert_allclose(views[1], truth, rtol=2e-6)
    assert (buffers[1].reshape(1024, 1152)[:, 1111:] == -7).all()


@on([CPU, EMULATORS[0], *GPUS])
def test_more_rows_or_images_than_a_grid_has_blocks_down(place):
    rows = np.tile(np.float32([1, 2, 4]), (70_001 if place.device == "emulator" else 524_281, 1))
    assert (filtered(place, "correlate1d", rows, [-1, 0, 1], mode="mirror") == [0, 3, 0]).all()
    batch, row = rows[:65_537].reshape(-1, 1, 1, 3), np.float32([[[[-1, 0, 1]]]]).copy()
    assert (place.conv2d(batch, row, padding=(0, 1), padding_mode="reflect") == [0, 3, 0]).all()


@on(PLACES)
def test_more_than_32_taps(place):
    ones = np.ones((64, 64), np.float32)
    for taps, constant in ((33, [*range(17, 33), *[33] * 32, *range(32, 16, -1)]), (1501, 64)):
        assert (filtered(place, "correlate1d", ones, np.ones(taps), mode="nearest") == taps).all()
        assert (filtered(place, "correlate1d", ones, np.ones(taps), mode="constant") == constant).all()


@on(SOME)
@pytest.mark.parametrize(
    ("dtype", "levels"), [("uint8", range(256)), ("uint16", (1, 999, 65535)), ("int16", (-32768, -7))]
)
@pytest.mark.in_turns
def test_smoothing_keeps_a_flat_region_at_its_level(place, dtype, levels):
    x = np.tile(np.array(levels, dtype)[:, None, None], (1, 3, 4))
    for name, arguments in (
        ("gaussian_filter", 1.3),
        ("gaussian_filter", 9),
        ("uniform_filter", 7),
        ("correlate", np.full((3, 3), 1 / 9)),
    ):
        assert (filtered(place, name, x, arguments, axes=(1, 2)) == x).all()


@on(SOME)
@pytest.mark.parametrize("dtype", ["uint8", "uint16", "int16"])
def test_integer_sums_too_large_for_float32_still_wrap_exactly(place, dtype):
    x, weights = RANDOM.integers(2**16, size=(9, 14)).astype(dtype), RANDOM.integers(-1200, 1200, (5, 5))
    weights *= 256 if dtype == "uint8" else 1  # past 2^31, SciPy's own conversion is undefined
    assert (filtered(place, "correlate", x, weights) == scipy_ndimage.correlate(x, weights)).all()


@on(SOME)
@pytest.mark.parametrize("on_device", [False, True])
def test_nan_and_infinity_go_where_scipy_s_do(place, on_device):
    x = IMAGE.copy()
    x[0, 0], x[10, 20], x[15, 5] = np.nan, np.nan, np.inf
    cross = np.array([[0, 1, 0], [2, 3, 0], [0, 1, 1]])
    for name, arguments in (("correlate", [cross]), ("correlate1d", [cross[1].copy()]), ("laplace", []), ("sobel", [])):
        call = Call(name, x, tuple(arguments), {}, "float32", weights_on_device=on_device)
        np.testing.assert_allclose(call.run(place), getattr(scipy_ndimage, name)(x, *arguments), atol=1e-5)


@on(SOME)
@pytest.mark.parametrize(("name", "arguments"), [("gaussian_filter", (1,)), ("laplace", ()), ("sobel", (1,))])
@pytest.mark.parametrize("shape", [(40, 70), (3, 4, 5, 6, 2)])
@pytest.mark.in_turns
def test_in_place(place, name, arguments, shape):
    call = Call(name, RANDOM.random(shape), arguments, {}, "float64", ("pitched", "in place"))
    call.check(place)
    replace(call, styles=("dense", "turned")).check(place)


@on(EMULATORS + GPUS)
@pytest.mark.parametrize(
    "config",
    [
        {"tile_h": 16, "tile_w": 32, "planes": 1, "thread_h": 8, "thread_w": 4},
        {"tile_h": 6, "tile_w": 40, "planes": 2, "thread_h": 2, "thread_w": 8},
        {"tile_h": 7, "tile_w": 12, "planes": 3, "thread_h": 7, "thread_w": 4},
    ],
    ids=lambda config: "-".join(map(str, config.values())),
)
@pytest.mark.in_turns
def test_each_design(place, config):
    x, style = RANDOM.random((3, 19, 45), np.float32), ("pitched", "pitched")
    Call("correlate", x, (RANDOM.random((1, 9, 11)),), {"mode": "mirror"}, "float32", style).check(place, config=config)
    for axis in (1, 2):
        Call("sobel", x, (axis,), {"mode": "constant", "cval": 3}, "float32", style).check(place, config=config)


@on([CPU, EMULATORS[-1], GPUS[-1]])
def test_big_endian_arrays_and_bool_images(place):
    image, taps = np.arange(35.0).reshape(5, 7).astype(">f4"), np.array([[1, 2, -1]], ">f8")
    out, mask = np.zeros_like(image), image % 3 == 0
    with place.options():
        np.testing.assert_array_equal(ndimage.correlate(image, taps), scipy_ndimage.correlate(image, taps))
        assert ndimage.correlate(image, taps, output=out) is out
        np.testing.assert_array_equal(out, scipy_ndimage.correlate(image, taps))
        counts = ndimage.convolve(mask, np.ones((3, 3)), output=np.uint8)
        np.testing.assert_array_equal(
            counts, scipy_ndimage.convolve(mask, np.ones((3, 3)), output=np.uint8), strict=True
        )
        np.testing.assert_array_equal(
            ndimage.convolve(mask, taps**2), scipy_ndimage.convolve(mask, taps**2), strict=True
        )
        x, w = image[None, None], np.full((1, 1, 1, 1), 2, ">f4")
        np.testing.assert_array_equal(cs.conv2d(x, w), 2 * x)
        np.testing.assert_array_equal(cs.compile(lambda x: cs.conv2d(x, w), x)(x), 2 * x)
