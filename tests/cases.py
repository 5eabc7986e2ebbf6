"""The cases that every family and device must pass: a fixed list, and seeded random ones."""

import random
import zlib
from dataclasses import replace
from functools import cache
from unittest import mock

from convsmith.kernels.family import Pins
from convsmith.kernels.registry import FAMILIES_BY_KIND
from convsmith.ops import reports
from convsmith.spec.target import TARGETS
from tests.harness import EPILOGUES, FLOAT8, STYLES, Case, Run
from tests.places import Place

ONE, NCHW = ((1, 1), (1, 1)), ("nchw",) * 3

CASES = {
    "pointwise": Case((2, 64, 7, 9), (128, 1, 1), bias=True, epilogue="relu"),
    "3x3": Case((2, 72, 9, 11), (72, 3, 3), padding=ONE),
    "strided, dilated, unevenly padded": Case((3, 32, 13, 12), (24, 3, 2), (2, 3), ((2, 0), (1, 4)), (2, 1), flip=True),
    "groups": Case((1, 96, 6, 7), (120, 3, 3), padding=ONE, groups=3, bias=True, dtype="bfloat16"),
    "slices with a residual": Case((2, 16, 5, 6), (40, 3, 3), padding=ONE, epilogue="residual", styles=("slice",) * 3),
    "pitched, into float32": Case((2, 24, 6, 5), (16, 2, 2), out_dtype="float32", styles=("pitched",) * 3),
    "real numbers": Case((1, 128, 6, 6), (64, 3, 3), padding=ONE, bias=True, epilogue="gated", integers=False),
    "three channels first": Case((2, 3, 17, 15), (20, 7, 7), (2, 2), ((3, 3), (3, 3)), styles=NCHW),
    "odd and misaligned": Case((1, 37, 6, 5), (51, 3, 3), padding=ONE, epilogue="broadcast", styles=("odd",) * 3),
    "negative strides": Case((2, 6, 5, 7), (10, 2, 3), epilogue="residual", styles=("reversed",) * 3),
    "depthwise with a multiplier": Case((1, 6, 9, 8), (12, 3, 3), padding=ONE, groups=6, padding_mode="reflect"),
    "depthwise": Case((2, 40, 15, 9), (40, 3, 3), padding=ONE, groups=40, bias=True, epilogue="residual"),
    "depthwise planes": Case((3, 5, 9, 12), (5, 5, 5), (2, 2), ((2, 2), (2, 2)), groups=5, bias=True, styles=NCHW),
    "depthwise, dilated": Case((1, 16, 17, 20), (16, 3, 3), (1, 2), ((6, 6), (4, 4)), (6, 4), groups=16, flip=True),
    "depthwise, 35x35": Case((1, 2, 9, 12), (2, 35, 35), padding=((17, 17), (17, 17)), groups=2, dtype="float32"),
    "depthwise, 7x7": Case(
        (2, 24, 17, 19), (24, 7, 7), padding=((3, 3), (3, 3)), groups=24, bias=True, epilogue="residual"
    ),
    "depthwise, 17x26": Case(
        (1, 8, 5, 21), (8, 17, 26), padding=((8, 8), (13, 12)), groups=8, dtype="bfloat16", flip=True
    ),
    "groups of four": Case((1, 48, 7, 18), (48, 3, 3), padding=ONE, groups=12, bias=True, epilogue="relu"),
    "one channel": Case((2, 1, 13, 50), (32, 5, 20), (2, 2), padding_mode="replicate", padding=ONE),
    "three channels last": Case((2, 3, 12, 20), (64, 3, 3), padding=ONE, bias=True, epilogue="relu"),
    "three filters": Case((1, 64, 9, 20), (3, 3, 3), padding=ONE, bias=True),
    "255 filters": Case((2, 64, 5, 9), (255, 1, 1), bias=True),
    "patches": Case((2, 3, 32, 48), (24, 16, 16), (16, 16), bias=True, epilogue="residual"),
    "patches of planes": Case((2, 3, 16, 24), (16, 8, 8), (8, 8), styles=NCHW),
    "pointwise on planes": Case((2, 72, 10, 12), (80, 1, 1), bias=True, epilogue="relu", styles=NCHW),
    "strided pointwise on planes": Case((2, 32, 14, 14), (24, 1, 1), (2, 2), styles=NCHW),
    "3x3 on planes": Case((2, 32, 6, 8), (72, 3, 3), padding=ONE, epilogue="residual", styles=NCHW),
    "float32 planes": Case((2, 16, 6, 6), (24, 3, 3), padding=ONE, bias=True, dtype="float32", styles=NCHW),
    "long filter": Case((1, 8, 2, 40), (8, 1, 35), padding=((0, 0), (17, 17)), epilogue="scale"),
    "causal, in 1-D": Case((2, 5, 1, 37), (5, 1, 4), padding=((0, 0), (3, 3)), groups=5, bias=True, styles=NCHW),
    "one channel, in 1-D": Case((2, 1, 1, 160), (19, 1, 10), (1, 5), epilogue="residual", styles=NCHW),
    "one filter, in 1-D": Case((1, 6, 1, 50), (1, 1, 7), padding=((0, 0), (3, 3)), padding_mode="reflect", styles=NCHW),
    "float32": Case((2, 20, 9, 8), (36, 3, 3), padding=ONE, dtype="float32", padding_mode="circular", integers=False),
    "float64": Case(
        (1, 5, 8, 8), (7, 3, 3), padding=ONE, dtype="float64", epilogue="silu", integers=False, styles=NCHW
    ),
}

# What only the gradients find hard.
GRADIENT_CASES = {
    "3x3, stride 2": Case((3, 80, 13, 14), (96, 3, 3), (2, 2), ONE, epilogue="relu"),
    "1x1, stride 2": Case((2, 64, 9, 10), (128, 1, 1), (2, 2), epilogue="scale"),
    "phases with no taps": Case((1, 16, 19, 21), (16, 3, 2), (4, 6), ONE, (2, 4), epilogue="residual"),
    "padding wider than the filter": Case((2, 16, 6, 7), (16, 2, 1), (1, 2), ((4, 3), (2, 5))),
    "a stride wider than the image": Case((2, 8, 3, 4), (8, 2, 3), (7, 50), ((6, 6), (0, 0))),
    "strided groups": Case((2, 64, 9, 9), (96, 4, 4), (2, 2), ONE, groups=2, dtype="bfloat16"),
    "strided depthwise": Case((2, 24, 13, 14), (24, 3, 3), (2, 2), ONE, groups=24),
    "depthwise, nine phases": Case((1, 8, 14, 13), (16, 5, 2), (3, 3), ((2, 2), (0, 1)), groups=8, epilogue="residual"),
    "strided, into three channels": Case((1, 3, 15, 37), (32, 5, 5), (2, 2), ((2, 2), (2, 2)), epilogue="scale"),
    "strided and reflected": Case((2, 16, 7, 8), (16, 5, 5), (2, 3), ((4, 2), (3, 4)), padding_mode="reflect"),
    "bare patches": Case((2, 3, 32, 48), (64, 16, 16), (16, 16)),
    "many pixels": Case((3, 64, 20, 23), (64, 1, 1), epilogue="residual", out_dtype="float32"),
}

ALL, NCDHW = ((1, 1),) * 3, NCHW
VOLUME_CASES = {
    "3x3x3": Case((2, 72, 4, 5, 11), (72, 3, 3, 3), padding=ALL, bias=True, epilogue="residual"),
    "causal": Case(
        (1, 16, 3, 9, 10), (24, 3, 3, 3), padding=((2, 0), *ONE), epilogue="broadcast", styles=("slice",) * 3
    ),
    "causal and replicated": Case((2, 32, 3, 7, 9), (16, 3, 3, 3), padding=((2, 0), *ONE), padding_mode="replicate"),
    "reflected": Case(
        (1, 16, 3, 18, 9), (16, 3, 3, 5), padding=(*ONE, (2, 2)), padding_mode="reflect", dtype="bfloat16"
    ),
    "strided": Case((2, 16, 7, 6, 9), (32, 3, 3, 3), (2, 2, 2), ALL, flip=True, epilogue="relu"),
    "dilated along the depth": Case((1, 8, 9, 4, 9), (8, 2, 2, 1), (1, 1, 2), ((3, 1), (0, 1), (0, 0)), (3, 1, 1)),
    "too long for im2col": Case((1, 8, 40, 3, 4), (8, 2, 2, 2), dilation=(35, 1, 1)),
    "volumes first": Case((2, 16, 3, 4, 8), (24, 3, 3, 3), padding=ALL, bias=True, styles=NCDHW),
    "one channel": Case((1, 1, 6, 7, 20), (16, 3, 3, 3), padding=ALL, bias=True),
    "video stem": Case((2, 3, 4, 10, 18), (16, 3, 7, 7), (1, 2, 2), ((1, 1), (3, 3), (3, 3))),
    "three filters": Case((1, 32, 4, 5, 17), (3, 3, 3, 3), padding=((0, 0), *ONE)),
    "depthwise": Case((2, 18, 5, 7, 8), (18, 3, 3, 3), padding=ALL, groups=18, bias=True),
    "depthwise, 7x7x7": Case((1, 8, 5, 6, 8), (8, 7, 7, 7), padding=((3, 3),) * 3, groups=8, dtype="float32"),
    "1x3x3": Case((2, 16, 3, 5, 9), (24, 1, 3, 3), padding=((0, 0), *ONE), epilogue="residual"),
    "1x3x3 that cannot fold": Case((2, 16, 3, 5, 8), (24, 1, 3, 3), padding=((0, 0), *ONE), styles=NCDHW),
    "3x1x1": Case((2, 24, 6, 4, 5), (16, 3, 1, 1), (2, 1, 1), ((1, 1), (0, 0), (0, 0)), bias=True),
    "tubelets": Case((1, 3, 4, 16, 16), (16, 2, 8, 8), (2, 8, 8)),
    "patches that are cut": Case((20, 3, 2, 6, 4), (24, 2, 6, 4), (2, 6, 4), bias=True, styles=NCDHW),
}


@cache
def _problem(case):
    return problem_of(Run(case, Place("emulator", "sm_90")))[0]


def accepts(family, case, arch):
    """As the family's `configs`, but one sound config is enough."""
    problem, target = _problem(case), TARGETS[arch or "sm_90"]
    kernels = FAMILIES_BY_KIND[problem.kind].get(family)
    if kernels is None or kernels.why_unsupported(problem, target):
        return False
    return any(
        not kernels.why_config_unsupported(problem, target, config)
        for config in kernels.proposals(problem, target, Pins())
    )


def families_of(arch, direction="fprop"):
    """Every registered family that runs on this architecture."""
    cases = [replace(case, direction=direction) for case in CASES.values()]
    return [name for name in FAMILIES_BY_KIND[direction] if any(accepts(name, case, arch) for case in cases)]


def _draw(chance, wide_depthwise=False):
    """Half the draws are tame enough for the choosiest family."""
    pick, tame = chance.choice, chance.random() < 0.5
    groups = pick((1, 1, 1, 2, 3))
    c, k = (pick((8, 16, 32, 48, 64, 72, 128, 192) if tame else (1, 2, 3, 4, 6, 8, 12, 17, 32, 40)) for _ in range(2))
    if chance.random() < 0.3:
        groups, c, k = pick((1, 2, 5, 8, 12, 32)), pick((1, 1, 1, 2, 3, 4)), pick((1, 1, 1, 2, 4, 5))
    taps, dilation = (pick((1, 2, 3, 3, 5)), pick((1, 3, 3, 4))), (pick((1, 1, 2)), pick((1, 1, 3)))
    if wide_depthwise:
        groups, c, k, taps = pick((1, 5, 8, 16, 40)), 1, 1, (pick((1, 2, 5, 7, 18)), chance.randint(4, 20))
    sides = [(t - 1) * d + chance.randint(1, pick((12, 12, 36))) for t, d in zip(taps, dilation, strict=True)]
    dtype = pick(
        ("float16", "bfloat16") if tame else ("float16", "float16", "bfloat16", "float32", "float32", "float64")
    )
    styles = ("nhwc", "nhwc", "nchw", "slice", "pitched") if tame else STYLES
    case = Case(
        (chance.randint(1, 3), c * groups, *sides),
        (k * groups, *taps),
        pick(((1, 1), (1, 1), (2, 2), (1, 3), (2, 1), (3, 2), (2, 4))),
        tuple(tuple(chance.randint(0, min(side - 1, 3)) for _ in range(2)) for side in sides),
        dilation,
        groups,
        "zeros" if tame else pick(("zeros", "zeros", "reflect", "replicate", "circular")),
        flip=chance.random() < 0.3,
        bias=chance.random() < 0.5,
        epilogue=pick(("none", "relu", *EPILOGUES)),
        dtype=dtype,
        out_dtype=pick((None,) * 8 + ("float32", "float16")),
        styles=(pick(styles), pick(styles), pick((*styles, pick(STYLES)))),
        integers=chance.random() < 0.5,
    )
    # The tests pass negative strides to a GPU through an interface that has no bfloat16.
    return replace(case, dtype="float16") if dtype == "bfloat16" and "reversed" in case.styles else case


def _with_depth(case, chance):
    """The image shrinks, to keep the emulator's work about the same."""
    pick = chance.choice
    taps, dilation = pick((1, 2, 3, 3)), pick((1, 1, 2))
    if chance.random() < 0.15:
        case = replace(case, w=(case.w[0], 1, 1), stride=(), padding=())
    extents = [(t - 1) * d for t, d in zip((taps, *case.w[1:]), (dilation, *case.dilation), strict=True)]
    sides = [extents[0] + chance.randint(1, 5), min(case.x[2], extents[1] + 6), min(case.x[3], extents[2] + 18)]
    padding = tuple(chance.randint(0, min(sides[0] - 1, taps)) for _ in range(2))
    return replace(
        case,
        x=(min(case.x[0], 2), case.x[1], *sides),
        w=(case.w[0], taps, *case.w[1:]),
        stride=(pick((1, 1, 2, 3)), *case.stride),
        padding=(padding, *case.padding),
        dilation=(dilation, *case.dilation),
    )


def _as_sequence(case, chance):
    """A 1-D layer, which the harness runs with a height of one. Half are in NCW."""
    pick = chance.choice
    taps, dilation, stride = pick((1, 3, 4, 7, 12, 31)), pick((1, 1, 2, 9)), pick((1, 1, 1, 2, 3, 5))
    length = (taps - 1) * dilation + chance.randint(2, pick((20, 90, 300)))
    groups = pick((1, 1, 3)) if case.x[1] < 16 else case.groups
    c, k = case.x[1] // case.groups, case.w[0] // case.groups
    c, k = pick(((c, k), (c, k), (1, k), (c, pick((1, 2)))))
    return replace(
        case,
        x=(case.x[0], c * groups, 1, length),
        w=(k * groups, 1, taps),
        stride=(1, stride),
        padding=((0, 0), tuple(chance.randint(0, min(length - 1, taps * dilation // pick((1, 2)))) for _ in range(2))),
        dilation=(1, dilation),
        groups=groups,
        padding_mode=pick((case.padding_mode, case.padding_mode, "reflect", "replicate")),
        styles=pick((case.styles, ("nchw", pick(STYLES[:-1]), "nchw"))),
    )


def _in_another_precision(case, chance):
    modes = [("float32", "tf32"), ("float32", "tf32x3"), ("float16", "half")]
    modes += [("int8", "full"), ("uint8", "full"), (FLOAT8, "full")] * (case.direction != "wgrad")
    (dtype, precision), pick = chance.choice(modes), chance.choice
    results = (None, None, "int8", "uint8", "float16", "float32", "int32", FLOAT8)
    weight = pick(("int8", "int8", "uint8")) if "int" in dtype else None
    case = replace(case, dtype=dtype, precision=precision, weight_dtype=weight, out_dtype=pick(results))
    unnamed = FLOAT8 in (dtype, case.out_dtype)  # like bfloat16
    return replace(case, styles=tuple("odd" if unnamed and s == "reversed" else s for s in case.styles))


def random_case(seed, family=None, arch=None, direction="fprop", plain=None, dims=2):
    """Unless `plain` says, every other pair of seeds takes an 8-bit type or a lower precision."""
    chance = random.Random(f"{seed} {family} {arch}")
    plain = seed // 2 % 2 == 0 if plain is None else plain
    while True:
        case = replace(_draw(chance, family == "banded"), direction=direction)
        if family == "winograd":  # which hardly any draw would suit
            x, w = (case.x[0], case.x[1] // case.groups, *(side + 2 for side in case.x[2:])), case.w[0] // case.groups
            case = replace(case, x=x, w=(w, 3, 3), stride=(1, 1), dilation=(1, 1), groups=1, dtype="float32")
        if dims != 2 or family == "sequence":
            case = (_with_depth if dims == 3 else _as_sequence)(case, chance)
        case = case if plain or family in ("filter", "sequence", "winograd") else _in_another_precision(case, chance)
        if family is None or accepts(family, case, arch):
            return case


def problem_of(run):
    """The problem, the target and the epilogue's numbers that the operator makes of this run."""
    with mock.patch.object(reports, "report") as report:
        run.explain()
    program, route, _ = report.call_args.args
    return program.steps[0].problem, route.target, report.call_args.kwargs["scalars"]


def random_config(run, family, seed, **wanted):
    """Settles one choice at a time, in random order, so that a rare value is as likely as a common one.

    None if no config has the `wanted` values.
    """
    chance, (problem, target, _) = random.Random(seed), problem_of(run)
    configs = [config._asdict() for config in FAMILIES_BY_KIND[problem.kind][family].configs(problem, target, {})]
    if not (configs := [config for config in configs if wanted.items() <= config.items()]):
        return None
    for field in chance.sample(list(configs[0]), len(configs[0])):
        value = chance.choice(sorted({config[field] for config in configs}))
        configs = [config for config in configs if config[field] == value]
    return configs[0]


def turn_of(name):
    """A number for taking turns. It comes from the name, so that adding a case changes nothing for the others."""
    return zlib.crc32(name.encode())
