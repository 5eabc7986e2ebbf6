"""`cs.scaled_dot_product_attention` as an operator: every family, on each device, against PyTorch in float64."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import torch

import convsmith as cs
from convsmith.spec.target import TARGETS
from tests.attention import FAMILIES, Case, arrays_of, assert_right, attended, check, random_case, report_of
from tests.places import CPU, EMULATORS, GPUS, PLACES, marks_of, on

CASES = {
    "several key tiles": Case(150, 300, 64, styles=("merged",) * 3),
    "whole tiles": Case(128, 256, 32, heads=(1, 1, 1), dtype="bfloat16"),
    "one of each": Case(1, 1, 8),
    "width 40": Case(70, 77, 40),
    "width 36": Case(33, 150, 36),
    "width 512": Case(20, 70, 512, heads=(1, 1, 1)),
    "causal": Case(300, 290, 16, heads=(1, 1, 1), causal=True),
    "causal with more keys": Case(20, 200, 24, causal=True),
    "padding mask": Case(40, 270, 32, batch=2, mask="bool", mask_axes="b11k"),
    "position bias": Case(49, 49, 32, batch=2, mask="float16", mask_axes="1hqk"),
    "grouped queries": Case(30, 50, 16, 24, batch=2, heads=(4, 2, 1)),
    "float32": Case(40, 100, 20, dtype="float32", mask="float32", causal=True),
    "float32 of width 512": Case(5, 20, 512, heads=(1, 1, 1), dtype="float32"),
    "float64 of width 256": Case(5, 20, 256, heads=(1, 1, 1), dtype="float64"),
    "awkward strides": Case(19, 35, 7, 5, styles=("odd", "transposed", "reversed")),
}
# Each family with the place where it is the usual choice for 16-bit types, or else the only one.
_KERNELS = [
    pytest.param(place, family, id=f"{place}-{family}", marks=marks_of(place))
    for places in (EMULATORS, GPUS)
    for place, family in zip(places, ("simt", "mma", "wgmma"), strict=True)
]
kernels = pytest.mark.parametrize(("place", "family"), _KERNELS)


def skip_unless_the_gpu_has(place, family):
    if family == "wgmma" and place.device == "cuda" and report_of(Case(1, 1, 8), place).target.arch != "sm_90":
        pytest.skip("wgmma needs a Hopper GPU")


def test_every_family_is_tested():
    assert {param.values[1] for param in _KERNELS} == set(FAMILIES)


@pytest.mark.usefixtures("small_gpus")
@on(PLACES)
@pytest.mark.parametrize("name", CASES)
@pytest.mark.in_turns
def test_listed_case(place, name):
    check(CASES[name], place)


@pytest.mark.usefixtures("small_gpus")
@kernels
def test_random_case_with_a_random_config(place, family, seed, monkeypatch):
    skip_unless_the_gpu_has(place, family)
    monkeypatch.setenv("CONVSMITH_EMULATOR_SEED", str(seed))
    case = random_case(seed, family)
    report = report_of(case, place, family=family)
    configs = FAMILIES[family].configs(report.subject[0], report.target, {})
    config = configs[np.random.default_rng(seed).integers(len(configs))]._asdict()
    assert report_of(case, place, family=family, config=config).launches[0].config == config
    check(case, place, seed, family=family, config=config)


def test_random_case_on_the_cpu(seed):
    for number in range(4 * seed, 4 * seed + 4):
        check(random_case(number, "simt"), CPU, number)


@kernels
def test_the_largest_scores_pick_one_key(place, family):
    """Their product with the scale has a rounding error that, as an exponent, would overflow a weight."""
    skip_unless_the_gpu_has(place, family)
    query, key, value = arrays_of(Case(20, 300, 64))
    arrays = [query * np.float16(8000), key * np.float16(8000), value]
    assert_right(attended(place, arrays, {"family": family}), arrays)


@kernels
def test_a_huge_finite_mask_on_a_whole_row_leaves_the_mean(place, family):
    """In float32 it swallows the scores, as it does in PyTorch."""
    skip_unless_the_gpu_has(place, family)
    arrays = arrays_of(Case(20, 300, 64))
    mask = np.full((20, 300), np.finfo(np.float32).min, np.float32)
    got = attended(place, [*arrays, mask], {"family": family})
    np.testing.assert_allclose(got, np.broadcast_to(arrays[2].mean(2, np.float64, keepdims=True), got.shape), atol=3e-4)


@kernels
def test_a_nan_spoils_only_its_own_query_or_head(place, family):
    skip_unless_the_gpu_has(place, family)
    query, key, value = arrays_of(Case(20, 300, 64))
    query[0, 0, 3, 5] = key[0, 1, 7, 0] = np.nan
    spoilt = np.zeros(query.shape, bool)
    spoilt[0, 0, 3] = spoilt[0, 1] = True
    np.testing.assert_array_equal(np.isnan(attended(place, [query, key, value], {"family": family})), spoilt)


@on([CPU, EMULATORS[2], GPUS[2]])
@pytest.mark.parametrize(
    "shapes",
    [
        [(5, 8), (6, 8), (6, 3)],
        [(2, 1, 3, 5, 8), (4, 3, 6, 8), (1, 6, 8), (4, 1, 1, 6)],
        [(2, 5, 8), (2, 0, 8), (2, 0, 8)],
        [(2, 0, 8), (2, 6, 8), (2, 6, 8)],
        [(2, 5, 0), (2, 6, 0), (2, 6, 8)],
    ],
    ids=["no batch", "broadcast", "no keys", "no queries", "no width"],
)
def test_unusual_shapes(place, shapes):
    arrays = [np.random.default_rng(0).standard_normal(shape).astype(np.float16) for shape in shapes]
    assert_right(attended(place, arrays, scale=0.3), arrays, scale=0.3)


def test_memory_on_the_cpu_does_not_grow_with_the_square_of_the_tokens():
    x = np.random.default_rng(0).standard_normal((2, 8192, 8), np.float32)
    tracemalloc.start()
    got = attended(CPU, [x, x, x])
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 2 * 8192**2 * 4 / 6
    assert_right(got[:, -50:], [x[:, -50:], x, x])


@pytest.mark.parametrize("arch", TARGETS)
def test_long_sequences_take_one_launch_and_no_workspace(arch):
    x = cs.symbol((2, 8, 16384, 64), "float16")
    with cs.options(arch=arch):
        report = cs.explain(cs.scaled_dot_product_attention, x, x, x, is_causal=True)
    assert [launch.family for launch in report.launches] == ["wgmma" if arch == "sm_90" else "mma"]
    assert report.workspace_bytes == 0


@on([GPUS[2]])
@pytest.mark.parametrize(
    "case", [Case(16384, 16384, 64, heads=(1, 1, 1)), Case(2000, 2000, 128, batch=12, causal=True)]
)
def test_large_case(place, case):
    arrays, rows = arrays_of(case), np.s_[:, :, : 300 if case.keys > 2000 else None]
    assert_right(
        attended(place, arrays, is_causal=case.causal)[rows], [arrays[0][rows], *arrays[1:]], is_causal=case.causal
    )


@on([GPUS[2]])
@pytest.mark.usefixtures("cache")
def test_tuning_checks_and_saves_a_choice(place):
    case = replace(CASES["padding mask"], queries=500)
    check(case, place, tune="quick")
    assert report_of(case, place).basis == "saved"


def _zeros(*shapes, dtype="float32"):
    return [np.zeros(shape, dtype) for shape in shapes]


_X = np.zeros((2, 4, 8), np.float32)


@pytest.mark.parametrize(
    ("arrays", "keywords", "error", "cause"),
    [
        (_zeros((8,), (4, 8), (4, 8)), {}, cs.InvalidProblem, "tokens and a width"),
        (_zeros((4, 8), (4, 6), (4, 8)), {}, cs.InvalidProblem, "same width"),
        (_zeros((4, 8), (4, 8), (5, 8)), {}, cs.InvalidProblem, "as many values as keys"),
        (_zeros((4, 3, 8), (2, 3, 8), (2, 3, 8)), {}, cs.InvalidProblem, "enable_gqa=True"),
        (_zeros((4, 3, 8), (3, 3, 8), (3, 3, 8)), {"enable_gqa": True}, cs.InvalidProblem, "a multiple"),
        (_zeros((6, 3, 8), (2, 3, 8), (3, 3, 8)), {"enable_gqa": True}, cs.Unsupported, "multiple of the other"),
        (_zeros(*[(4, 520)] * 3), {}, cs.Unsupported, "the limit in float32 is 512"),
        (_zeros(*[(4, 8)] * 3, dtype="int32"), {}, cs.InvalidProblem, "types int32"),
        ([_X, _X, _X.astype("float16")], {}, cs.InvalidProblem, "the same one"),
        ([_X, _X, _X, np.zeros((3, 4), bool)], {}, cs.InvalidProblem, "attn_mask has shape"),
        ([_X, _X, _X, np.zeros((4, 4), "int64")], {}, cs.InvalidProblem, "attn_mask has type"),
        ([_X] * 3, {"dropout_p": 0.1}, cs.Unsupported, "for inference"),
        ([_X] * 3, {"scale": float("nan")}, cs.InvalidProblem, "finite number"),
        ([_X] * 3, {"is_causal": "no"}, cs.InvalidProblem, "True or False"),
        ([torch.zeros(4, 8, requires_grad=True)] * 3, {}, cs.Unsupported, "for inference"),
    ],
)
def test_a_refusal_names_its_cause(arrays, keywords, error, cause):
    with pytest.raises(error, match=cause):
        cs.scaled_dot_product_attention(*arrays, **keywords)


def test_the_result_lies_as_the_queries_do_and_follows_autocast():
    x = torch.randn(2, 5, 3, 8).transpose(1, 2)
    with torch.autocast("cpu", torch.bfloat16):
        result = cs.scaled_dot_product_attention(x, x, x)
    assert (result.stride(), result.dtype) == (x.stride(), torch.bfloat16)
