"""Reports, forced choices, what a binary is specialised on, and the untuned choice."""

import json
import random

import pytest

import convsmith as cs
from convsmith.kernels.registry import FAMILIES
from convsmith.program.parameters import divisor
from convsmith.program.tensor_map import Im2col, TensorMap
from convsmith.runtime.arrays.symbol import Symbol
from convsmith.spec.dtype import DType
from convsmith.spec.tensor import TensorSpec


def explain(
    x=(8, 28, 28, 128), w=(128, 3, 3, 128), dtype="float16", arch="sm_90", family=None, config=None, **keywords
):
    with cs.options(arch=arch, family=family, config=config):
        return cs.explain(cs.conv2d, cs.symbol(x, dtype), cs.symbol(w, dtype), layout="NHWC", **keywords)


@pytest.mark.parametrize(
    ("arch", "dtype", "family"),
    [
        ("sm_90", "float16", "wgmma"),
        ("sm_90", "bfloat16", "wgmma"),
        ("sm_90", "float32", "simt"),
        ("sm_100", "float16", "mma"),
        ("sm_80", "bfloat16", "mma"),
        ("sm_75", "float16", "mma"),
        ("sm_75", "bfloat16", "simt"),
    ],
)
def test_the_fastest_units_are_chosen_and_the_others_explained(arch, dtype, family):
    report = explain((8, 28, 28, 256), (256, 3, 3, 256), arch=arch, dtype=dtype)
    assert report.launches[0].family == family
    assert set(report.rejected) == set(FAMILIES) - {family}
    assert all(f"not {name}" in str(report) for name in report.rejected)
    assert json.loads(json.dumps(report.as_dict()))["launches"][0]["name"] == report.launches[0].name


@pytest.mark.parametrize(
    ("x", "w", "keywords", "names"),
    [
        ((32, 3, 224, 224), (64, 3, 7, 7), {"stride": 2, "padding": 3}, ["stem"]),
        ((32, 64, 56, 56), (256, 64, 1, 1), {}, ["wgmma"]),
        ((32, 96, 56, 56), (96, 1, 7, 7), {"groups": 96}, ["filter"]),
        ((32, 256, 14, 14), (256, 256, 3, 3), {}, ["relayout", "wgmma"]),
    ],
)
def test_planes_are_read_directly_or_through_a_visible_relayout(x, w, keywords, names):
    with cs.options(arch="sm_90"):
        report = cs.explain(cs.conv2d, cs.symbol(x, "float16"), cs.symbol(w, "float16"), **keywords)
    assert [launch.name.split("_")[0] for launch in report.launches] == names
    assert (report.workspace_bytes > 0) == ("relayout" in str(report).partition("family")[0])


@pytest.mark.parametrize("arch", ["sm_75", "sm_90"])
def test_narrow_layers_get_kernels_made_for_them(arch):
    assert explain((8, 56, 56, 96), (96, 3, 3, 1), arch=arch, groups=96).launches[0].family == "depthwise"
    assert explain((1, 540, 960, 3), (64, 3, 3, 3), arch=arch).launches[0].family == "stem"
    assert explain((1, 540, 960, 64), (3, 3, 3, 64), arch=arch).launches[0].family == "stem"
    (patches,) = explain((32, 224, 224, 3), (768, 16, 16, 3), arch=arch, stride=16).launches
    assert "int C = 48;" in patches.source


@pytest.mark.parametrize("x", [(32, 28, 28, 128), (8, 60, 60, 192), (64, 20, 20, 256)])
def test_a_layer_with_few_filters_does_not_read_each_pixel_once_for_each_tap(x):
    (launch,) = explain(x, (32, 3, 3, x[3]), padding=1).launches
    assert launch.config.get("load") != "im2col"


def test_pins_select_among_all_families():
    assert explain(config={"split_k": 4}).launches[0].config["split_k"] == 4
    report = explain(config={"warp_m": 32})
    assert report.launches[0].family == "mma"
    assert "no choice 'warp_m'" in report.rejected["wgmma"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"family": "wgmma", "arch": "sm_80"}, "sm_80 lacks"),
        ({"config": {"load": "patch"}, "padding": 1, "padding_mode": "circular"}, "patch lacks the pixels"),
        ({"family": "wgmma", "config": {"split_k": 9}}, "split_k is 9"),
        ({"family": "wgmma", "config": {"schedule": "fast"}}, "schedule is 'fast'"),
        ({"family": "mma", "config": {"stages": 40}}, "do not fit"),
        ({"family": "mma", "config": {"tile_m": 100}}, "multiples of 16"),
        ({"family": "simt", "config": {"split_k": 0}}, "split_k is 0; it must be a positive int"),
        ({"config": {"tile": 1}}, "(?s)wgmma: .*mma: .*simt: it has no choice 'tile'"),
    ],
)
def test_an_impossible_request_gives_the_reasons(arguments, message):
    with pytest.raises(cs.Unsupported, match=message):
        explain(**arguments)


def test_unknown_family_or_operator():
    with pytest.raises(cs.InvalidProblem, match="family is 'fft'"):
        explain(family="fft")
    with pytest.raises(cs.InvalidProblem, match=r"cs\.conv2d"):
        cs.explain(print)


@pytest.mark.parametrize("family", ["simt", "mma", "wgmma"])
def test_sizes_and_numbers_are_arguments(family):
    first = explain(family=family, padding=1, epilogue=lambda y: y * 2).launches[0]
    second = explain((3, 40, 33, 128), family=family, config=first.config, padding=2, epilogue=lambda y: y * 3)
    assert second.launches[0].source == first.source


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_one_config_serves_every_image_size_and_batch_with_one_kernel(arch):
    """Untuned, a new shape often gets another config, and so another kernel."""
    chosen = explain((4, 40, 40, 128), arch=arch, padding=1).launches[0]
    pinned = {"arch": arch, "padding": 1, "family": chosen.family, "config": chosen.config}
    shapes = [(batch, side, side, 128) for batch in (1, 2, 32) for side in (24, 57, 224)]
    assert {explain(shape, **pinned).launches[0].source for shape in shapes} == {chosen.source}


def test_division_by_multiplication_is_exact():
    for value in (1, 2, 3, 7, 56, 641, 65535, 65537, 2**30 - 1):
        image = divisor(value).image
        multiplier, shift = (int.from_bytes(image[at : at + 4], "little") for at in (8, 12))
        top = (2**31 - 1) // value * value
        for dividend in (0, value - 1, value, value + 1, top - 1, top, 2**31 - 1):
            assert ((dividend * multiplier >> 32) + dividend) % 2**32 >> shift == dividend // value


@pytest.mark.parametrize(
    ("axes", "box", "walk", "message"),
    [
        ([(64, 1), (8, 68)], [64, 8], None, "multiples of 16"),
        ([(64, 1), (8, 32)], [64, 8], None, "span the axis below"),
        ([(256, 1), (8, 256)], [128, 8], None, "256 bytes"),
        ([(64, 1), (800, 64)], [64, 257], None, "above 256"),
        ([(64, 1), (8, 64)], [64, 1025], Im2col((0, 0), (0, 0), (1, 1)), "1024"),
        ([(64, 1), (8, 64)], [64, 8], Im2col((-129, 0), (0, 0), (1, 1)), "-128"),
        ([(64, 1), (8, 64)], [64, 8], Im2col((0, 0), (0, 0), (9, 1)), "1 to 8"),
        ([(64, 1), (8, 64)], [64, 8], Im2col((0, 0), (-8, 0), (1, 1)), "no position"),
    ],
)
def test_tensor_map_limits(axes, box, walk, message):
    assert message in TensorMap.of(0, 2, axes, box, walk).why_unsupported()


@pytest.mark.parametrize(
    ("operator", "weight", "keywords", "frame"),
    [
        (cs.conv1d, (512, 80, 7), {"padding": 3}, 1),
        (cs.conv_transpose1d, (512, 256, 8), {"stride": 4, "padding": 2}, 1),
        (cs.conv1d, (256, 256, 11), {"padding": 25, "dilation": 5}, 4),
        (cs.conv1d, (32, 32, 3), {"padding": 1}, 256),
    ],
)
def test_a_vocoders_layer_needs_few_kernels_for_all_its_lengths(operator, weight, keywords, frame):
    """Its input is channels-last, as it is in HiFi-GAN, and its weight is as PyTorch keeps it."""
    channels, chance, sources = weight[operator is cs.conv1d], random.Random(0), set()
    for length in (frames * frame for frames in (50, 2000, *chance.sample(range(50, 2000), 16))):
        x = Symbol(TensorSpec.dense((1, channels, length), DType.float16, (0, 2, 1)))
        with cs.options(arch="sm_90"):
            report = cs.explain(operator, x, cs.symbol(weight, "float16"), **keywords)
        sources.update(launch.source for launch in report.launches)
    assert len(sources) <= 4
