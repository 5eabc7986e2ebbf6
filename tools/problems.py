"""The problems that the benchmark's calls make, and their kernels, found with no GPU."""

from collections.abc import Iterable
from typing import Any

from chain_suites import CHAIN_SUITES

import convsmith as cs
from convsmith.bench.images import FILTER_SUITES
from convsmith.bench.layers import ATTENTION_SUITE, attention_suite, keywords, read_suite
from convsmith.program.program import Program
from convsmith.runtime import binaries
from convsmith.spec.dtype import EIGHT_BIT, DType
from convsmith.spec.problem import Problem
from convsmith.spec.target import TARGETS, Target
from convsmith.spec.tensor import channels_last, dense_strides

Source = tuple[str, str]  # a kernel's text, and the architecture that NVRTC builds it for


def cases(suite: str) -> dict[str, Any]:
    known = FILTER_SUITES | CHAIN_SUITES
    listed = attention_suite() if suite == ATTENTION_SUITE else known.get(suite) or read_suite(suite)
    return {case.name: case for case in listed}


def problem_of(label: dict[str, str], bias_relu: bool = False) -> tuple[Problem, list[float]]:
    """With its scalars. A label has a suite, a layer, a dtype such as float32+tf32, a layout and a direction."""
    case = cases(label["suite"])[label["layer"]]
    dtype, _, precision = label["dtype"].partition("+")
    if label["suite"] in CHAIN_SUITES:
        return case.problem(DType[dtype]), []
    if label["suite"] in FILTER_SUITES:
        image, output = (cs.symbol((case.height, case.width), dtype, (case.pitch, 1)) for _ in range(2))
        function, weights = case.call()
        call, named = [function, image, *weights], {"output": output, "mode": "nearest"}
    elif label["suite"] == ATTENTION_SUITE:
        shapes = ((case.batch, case.heads, tokens, case.width) for tokens in (case.queries, case.keys, case.keys))
        operands = (cs.symbol(shape, dtype, dense_strides(shape, (0, 2, 1, 3))) for shape in shapes)
        call, named = [cs.scaled_dot_product_attention, *operands], {}
    else:
        order = channels_last(2 + len(case.axes)) if label["layout"] == "NHWC" else None
        direction = case.direction_of(label["direction"])
        operands = (cs.symbol(s, dtype, dense_strides(s, order)) for s in case.operand_shapes(direction))
        scale = cs.symbol((case.k, *[1] * len(case.axes)), "float32") if DType[dtype] in EIGHT_BIT else None
        call, named = list(case.call(direction, *operands)), keywords(precision or "full", scale, dtype)
        if bias_relu:
            call[3], named["epilogue"] = cs.symbol((case.k,), dtype), "relu"
    with cs.options(arch="sm_90", tune="estimate"):
        return cs.explain(*call, **named).subject


def target_on(gpu: Target, arch: str) -> Target:
    return gpu if arch == gpu.arch else TARGETS[arch].carried_by(gpu)


def sources_of(plans: Iterable[Program], target: Target) -> set[Source]:
    architecture = binaries.architecture_for(target, portable=target.jit_target is not None)
    return {(launch.source, architecture) for plan in plans for launch in plan.launches}
