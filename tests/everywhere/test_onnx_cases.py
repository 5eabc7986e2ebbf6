"""ONNX's own backend cases, for every operator that convsmith has."""

import re
import warnings
from collections import defaultdict
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.backend.test import loader

import convsmith as cs
from convsmith.frontends.onnx_restated import RESTATED
from convsmith.graph.operators import OPERATORS, random
from convsmith.onnx import Backend
from tests.cases import turn_of
from tests.places import CPU, EMULATORS, GPUS, on
from tools import operator_table

CLAIMED = sorted([*filter(onnx.defs.has, OPERATORS), "Constant", "Upsample", *RESTATED])
# ONNX defines these by functions of the claimed ones.
BY_FUNCTIONS = ["AffineGrid", "CenterCropPad", "HannWindow", "MeanVarianceNormalization", "RMSNormalization"]
BY_FUNCTIONS += ["ReduceLogSum", "ReduceLogSumExp", "RotaryEmbedding"]
# docs/network-operators.md gives the reasons.
LEFT_OUT = re.compile(
    r"FNUZ|E5M2|E8M0|FLOAT4|INT4|INT2|e5m2|e2m1|int4|int2|string|sequence|(if|loop\d+)_seq|_opt$|training_dropout(?!_zero)"
)
# Here ONNX's reference differs from ONNX Runtime and PyTorch, which we follow.
DISPUTED = re.compile(r"resize_downsample_scales_(linear|cubic)_align_corners")


def as_array(given):
    return onnx.numpy_helper.to_array(given) if isinstance(given, onnx.TensorProto) else given


def stored_case(folder):
    inputs, outputs = (
        [onnx.load_tensor(path) for path in sorted(folder.glob(f"test_data_set_0/{kind}_*.pb"))]
        for kind in ("input", "output")
    )
    return onnx.load(folder / "model.onnx"), [(inputs, outputs)]


@cache
def cases():
    """By the last operator of each. Those that only spell out another operator are left to that one."""
    found = defaultdict(list)
    with warnings.catch_warnings(action="ignore"):
        every = [
            each
            for kind in ("node", "pytorch-converted", "pytorch-operator")
            for each in loader.load_model_tests(kind=kind)
        ]
    for case in every:
        model, data = stored_case(Path(case.model_dir)) if case.model is None else (case.model, case.data_sets)
        operators = [node.op_type for node in model.graph.node]
        if set(operators) <= {*CLAIMED, *BY_FUNCTIONS} and "expanded" not in case.name:
            found[operators[-1]].append((case, model, data))
    return found


def run(case, model, data, device):
    prepared = Backend.prepare(model, device)
    for inputs, outputs in data:
        for got, wanted in zip(prepared.run(list(map(as_array, inputs))), map(as_array, outputs), strict=True):
            assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype), case.name
            rtol = max(case.rtol, 2**-6 * (got.dtype.name == "bfloat16"))  # as ONNX's own runner has it
            if got.dtype.kind in "iub":
                np.testing.assert_array_equal(got, wanted, case.name)
            else:
                np.testing.assert_allclose(got.astype(float), wanted.astype(float), rtol, case.atol, err_msg=case.name)


@on([CPU, EMULATORS[-1], GPUS[0], GPUS[-1]])
@pytest.mark.parametrize("operator", [each for each in CLAIMED if each not in random.NAMES])
def test_backend_cases(place, operator):
    device = "CPU" if place is CPU else "CUDA"
    first, *rest = cases()[operator]
    if place.device == "emulator":  # where each case takes a run of g++, and most reach the same three kernels
        rest = [each for each in rest if turn_of(each[0].name) % 3 == 0]
    with place.options():
        for case, model, data in (first, *rest):
            if LEFT_OUT.search(case.name):
                with pytest.raises(cs.Unsupported):
                    run(case, model, data, device)
            elif not DISPUTED.search(case.name):
                run(case, model, data, device)


@pytest.mark.parametrize("operator", BY_FUNCTIONS)
def test_operators_that_onnx_defines_by_functions(operator):
    assert cases()[operator]
    for each in cases()[operator]:
        run(*each, "CPU")


def test_the_table_of_operators_is_current():
    assert operator_table.PAGE.read_text() == operator_table.page()
    assert [operator for operator in CLAIMED if not re.search(rf"\b{operator}\b", operator_table.page())] == []
