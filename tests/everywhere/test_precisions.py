"""TF32, three TF32 products, float16 sums, 8-bit integers and float8, through the operators."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import convsmith as cs
from tests.harness import FLOAT8, Case, Run, numpy_type, rounded
from tests.places import CPU, EMULATORS, GPUS, PLACES, Place, marks_of, on

ONE, NCHW = ((1, 1), (1, 1)), ("nchw",) * 3
HOPPER, AMPERE = [EMULATORS[2], GPUS[2]], [EMULATORS[1], GPUS[1]]
ADA = [Place("emulator", "sm_89"), Place("cuda", "sm_89")]
LAYER = Case((2, 80, 9, 11), (80, 3, 3), padding=ONE, bias=True)
STEM = Case((1, 3, 20, 37), (32, 7, 7), (2, 2), ((3, 3), (3, 3)), bias=True)
DEPTHWISE = Case((1, 48, 9, 15), (48, 3, 3), padding=ONE, groups=48, bias=True)
TF32, TF32X3 = ({"dtype": "float32", "precision": name, "integers": False} for name in ("tf32", "tf32x3"))
TURING, EVERY = [EMULATORS[0], GPUS[0]], [*EMULATORS[:2], *GPUS]

# (places, family, a part of the kernel's name, case)
MODES = {
    "int8": (EVERY, "mma", "i8", replace(LAYER, dtype="int8")),
    "uint8, requantised": (EVERY, "mma", "u8", replace(LAYER, dtype="uint8", out_dtype="int8", epilogue="scale")),
    "int8 by TMA": (HOPPER, "wgmma", "i8", replace(LAYER, dtype="int8", epilogue="residual")),
    "uint8 by int8, with a residual": (
        HOPPER, "wgmma", "u8",
        replace(LAYER, dtype="uint8", weight_dtype="int8", out_dtype="uint8", epilogue="quantised"),
    ),
    "int8 in rows of 64": (HOPPER, "wgmma", "i8", replace(LAYER, x=(2, 64, 9, 11), dtype="int8", epilogue="relu")),
    "int8 in rows of 32": (HOPPER, "wgmma", "i8", replace(LAYER, x=(2, 32, 9, 11), dtype="int8")),
    "int8 planes": (HOPPER, "wgmma", "i8", replace(LAYER, dtype="int8", out_dtype="int8", styles=NCHW)),
    "int8, three channels": (EVERY, "stem", "i8", replace(STEM, dtype="int8", epilogue="relu")),
    "int8, depthwise": (TURING, "depthwise", "i8", replace(DEPTHWISE, dtype="int8", weight_dtype="uint8")),
    "int8, depthwise on tensor cores": (TURING, "stem", "i8", replace(DEPTHWISE, dtype="int8")),
    "float8": ([*EVERY, *ADA], "mma", "e4m3", replace(LAYER, dtype=FLOAT8, integers=False)),
    "float8 by TMA": (HOPPER, "wgmma", "e4m3", replace(LAYER, dtype=FLOAT8, out_dtype=FLOAT8, epilogue="residual")),
    "float8, three channels": ([*TURING, *ADA], "stem", "e4m3", replace(STEM, dtype=FLOAT8)),
    "half": (EVERY, "mma", "half", replace(LAYER, precision="half", integers=False)),
    "tf32, three channels": (AMPERE, "stem", "tf32_", replace(STEM, **TF32)),
    "tf32 planes": (HOPPER, "wgmma", "planar", Case((2, 40, 10, 12), (80, 1, 1), styles=NCHW, **TF32)),
    **{
        f"{mode['precision']} {direction} on {family}": (
            places, family, f"{mode['precision']}_", replace(LAYER, stride=(2, 1), direction=direction, **mode)
        )
        for mode in (TF32, TF32X3)
        for direction in ("fprop", "dgrad", "wgrad")
        for places, family in ((AMPERE, "mma"), (HOPPER, "wgmma"))
    },
}  # fmt: skip


@pytest.mark.parametrize(
    ("place", "name"), [pytest.param(p, n, id=f"{p}-{n}", marks=marks_of(p)) for n in MODES for p in MODES[n][0]]
)
def test_each_mode_on_its_kernels(place, name):
    _, family, mark, case = MODES[name]
    run = Run(case, place)
    report = run.explain(family=family)
    assert any(mark in launch.name for launch in report.launches if launch.name.startswith(family))
    assert not any("allows less" in note for note in report.notes)
    run.check(family=family)


@on([CPU, EMULATORS[0], GPUS[0]])
def test_a_math_mode_that_is_not_used_says_so(place):
    run = Run(replace(LAYER, x=(1, 8, 5, 5), **TF32), place)
    assert any("compute in full precision" in note for note in run.explain().notes)
    Run(replace(run.case, integers=True), place).check()


@on(PLACES)
@pytest.mark.parametrize(("channels", "interior"), [(1, 145161), (129, 18725769)])
def test_int8_sums_are_exact(place, channels, interior):
    x, weight = np.full((1, channels, 6, 6), 127, np.int8), np.full((1, channels, 3, 3), 127, np.int8)
    with place.options():
        y = cs.conv2d(place.put(x), place.put(weight), padding=1, epilogue="relu" if channels > 1 else None)
    assert str(y.dtype).endswith("int32")
    assert place.get(y)[0, 0, :2, :2].tolist() == [
        [interior // 9 * 4, interior // 9 * 6],
        [interior // 9 * 6, interior],
    ]


def tensor_core_runs(test):
    pairs = [*((place, "mma") for place in AMPERE), *((place, "wgmma") for place in HOPPER)]
    cases = [pytest.param(*pair, id=f"{pair[0]}-{pair[1]}", marks=marks_of(pair[0])) for pair in pairs]
    return pytest.mark.parametrize(("place", "family"), cases)(test)


def channels_last(array):
    return np.ascontiguousarray(array.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)


def convolved(place, family, x, weight, **keywords):
    with cs.options(family=family):
        return place.conv2d(channels_last(x), channels_last(weight), **keywords)


@tensor_core_runs
def test_tf32_rounds_to_nearest_and_only_when_asked(place, family):
    steps = np.array([1, 3, 5, 7], np.float32).repeat(8).reshape(1, 32, 1, 1)
    x, identity = np.tile(1 + steps * 2**-13, (1, 1, 4, 4)), np.eye(32, dtype=np.float32)[..., None, None]
    assert (convolved(place, family, x, identity, precision="tf32") == 1 + (steps > 4) * 2.0**-10).all()
    assert (convolved(place, family, x, identity, precision="tf32x3") == x).all()
    with pytest.raises(cs.Unsupported, match="would round float32, which takes precision='tf32x3' or 'tf32'"):
        convolved(place, family, x, identity)


@tensor_core_runs
@pytest.mark.parametrize("precision", ["tf32", "tf32x3"])
def test_infinities_and_nan_behave_as_in_float32(place, family, precision):
    quiet_nan = np.array(0x7F800001, np.uint32).view(np.float32)  # none of its payload is in TF32's bits
    values = np.array(
        [np.inf, -np.inf, np.nan, quiet_nan, 0, 1, -1, 0.3, -1e-20, 2.0**60, 1 + 2**-20, -7.7], np.float32
    )
    x, weight = np.zeros((1, 40, 1, 12), np.float32), np.zeros((12, 40, 1, 1), np.float32)
    x[0, 35, 0], weight[:, 35, 0, 0] = values, values
    with np.errstate(all="ignore"):
        wanted, got = np.outer(values, values), convolved(place, family, x, weight, precision=precision)[0, :, 0]
    np.testing.assert_allclose(got, wanted, 2.0**-10 if precision == "tf32" else 2.0**-19, 2.0**-126)


@tensor_core_runs
@pytest.mark.parametrize("mean", [0, 1])
def test_tf32x3_keeps_float32s_accuracy_on_long_sums(place, family, mean):
    """With a mean, all the sums' truncations would go one way."""
    random, (images, filters) = np.random.default_rng(0), (256, 128) if place.device == "cuda" else (2, 16)
    x, weight = (random.normal(mean, 1, (count, 512, 3, 3)).astype(np.float32) for count in (images, filters))
    truth = torch.conv2d(torch.from_numpy(x).double(), torch.from_numpy(weight).double()).numpy()
    with cs.options(config={"split_k": 1}):
        results = convolved(place, "simt", x, weight), convolved(place, family, x, weight, precision="tf32x3")
    full, fast = (np.linalg.norm(each - truth) for each in results)
    assert fast < 4 * full


@on([*HOPPER, *ADA])
def test_long_float8_sums_lose_nothing_to_the_tensor_cores(place):
    """A sum of 13 bits would stop growing once it is 2^14 times a term."""
    x, weight = np.ones((2, 2048, 3, 3), numpy_type(FLOAT8)), np.full((16, 2048, 3, 3), 2.0**-6, numpy_type(FLOAT8))
    weight[:, :128, 0, 0] = 16
    with cs.options(config={"split_k": 1}):
        y = convolved(place, "wgmma" if place in HOPPER else "mma", x, weight, out_dtype="float32")
    assert (y == 128 * 16 + (2048 * 9 - 128) / 64).all()


@on([CPU, *TURING, *HOPPER])
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", FLOAT8])
def test_results_round_half_to_even_and_saturate(place, dtype):
    every = np.arange(127, dtype=np.uint8).view(numpy_type(FLOAT8)).astype(np.float32)
    ties = (every[1:] + every[:-1]) / 2
    sizes = np.r_[every, ties, np.nextafter(ties, 0), np.nextafter(ties, 999), np.arange(0.5, 300), 464, 1e10, np.inf]
    x = np.r_[sizes, -sizes, np.nan].astype(np.float32).reshape(1, 1, 1, -1)
    y = place.conv2d(x, np.ones((1, 1, 1, 1), np.float32), out_dtype=dtype)
    wanted = rounded(
        x.astype(np.float64) if dtype == FLOAT8 else np.nan_to_num(x.astype(np.float64)), numpy_type(dtype)
    )
    np.testing.assert_array_equal(y, wanted)


@on([CPU, *TURING, *HOPPER])
def test_every_float8_value_is_read(place):
    x = np.zeros((1, 32, 1, 256), np.uint8)
    x[0, 5] = np.arange(256)
    x, weight = x.view(numpy_type(FLOAT8)), np.ones((16, 32, 1, 1), numpy_type(FLOAT8))
    for family in (None,) if place is CPU else ("simt", "mma"):
        np.testing.assert_array_equal(convolved(place, family, x, weight)[0, 0], x[0, 5].astype(np.float64))


RECTIFIERS = {
    "relu": cs.relu,
    "relu6": cs.relu6,
    "rounded": lambda y: cs.round(cs.relu(y)),
    "magnitude": lambda y: cs.abs(cs.relu(cs.relu(y))),
}


@on([EMULATORS[2], *GPUS])
@pytest.mark.parametrize("name", RECTIFIERS)
def test_a_relu_just_before_a_byte(place, name):
    """ptxas may fold the two into one instruction, and one form of that is illegal."""
    types = [(x, y) for x in ("int8", "float16") for y in ("uint8", "int8")]
    for dtype, out_dtype in types if place.device == "cuda" else types[2:3]:
        x, weight = np.arange(-64, 64).astype(dtype).reshape(1, 16, 2, 4), np.eye(16, dtype=dtype)[..., None, None]
        y = convolved(place, "mma", x, weight, epilogue=lambda y: RECTIFIERS[name](y * 3), out_dtype=out_dtype)
        np.testing.assert_array_equal(y, np.clip(x * 3.0, 0, 6 if name == "relu6" else np.iinfo(out_dtype).max))
