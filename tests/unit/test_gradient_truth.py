"""The tuner's check of a gradient: it accepts the right values, and no others."""

from dataclasses import replace

import numpy as np
import pytest

from convsmith.cpu.device import load
from convsmith.program.program import Program
from convsmith.settings import Options
from convsmith.spec.conv import DIRECTIONS, OUTPUT
from convsmith.tuning import saved
from convsmith.tuning.reference import references_for
from tests.cases import CASES, GRADIENT_CASES, problem_of
from tests.harness import Case, Run
from tests.places import EMULATORS

_CASES = CASES | GRADIENT_CASES


@pytest.mark.parametrize("direction", DIRECTIONS[1:])
@pytest.mark.parametrize(
    "name", ["groups", "strided, dilated, unevenly padded", "float32", "one channel", *GRADIENT_CASES]
)
def test_the_truth_is_the_cpus_result(name, direction):
    problem, _, scalars = problem_of(Run(replace(_CASES[name], direction=direction), EMULATORS[-1]))
    truth, tensors = references_for(problem, scalars)[OUTPUT], problem.tensors
    buffers = [np.resize(p, t.span_bytes // t.dtype.size_bytes) for p, t in zip(truth.patterns, tensors, strict=True)]
    load(Program.of(problem))(
        [b.ctypes.data - t.reach[0] * b.itemsize for b, t in zip(buffers, tensors, strict=True)], scalars, 0
    )
    samples = buffers[OUTPUT][truth.offsets - problem.output.reach[0]]
    assert truth.mismatch(samples) is None
    assert "not within" in truth.mismatch(samples * 1.05)


def test_a_saved_result_belongs_to_one_direction():
    """All three have the same arrays here."""
    runs = [Run(Case((8, 8, 1, 1), (8, 1, 1), direction=direction), EMULATORS[-1]) for direction in DIRECTIONS]
    assert (
        len({saved.Record(saved.subject_of(*problem_of(run)[:2], Options()), "", {}, 1, "").key for run in runs}) == 3
    )
