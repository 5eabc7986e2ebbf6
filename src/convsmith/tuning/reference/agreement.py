"""Holds the candidates for an arbitrary expression to the results of the first, which is the untuned choice."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convsmith.spec.problem import Problem
from convsmith.tuning.reference.sampling import offsets_in, random_pattern, sample_indices

_SAMPLES = 1024
_REORDERING_ERROR = 2.0**-12  # of a reduction whose terms are added in another order, relative to a typical result


class Agreement:
    """An expression may magnify any rounding error, as `floor` does, so no bound holds for all of them.

    A candidate that disagrees is therefore not known to be wrong. The tuner leaves it out, and does not raise.
    """

    is_independent = False

    def __init__(self, problem: Problem, index: int) -> None:
        random, result = np.random.default_rng(0), problem.tensors[index]
        self.patterns: Sequence[NDArray[Any]] = [random_pattern(each.dtype, 1, random) for each in problem.tensors]
        sites = (sample_indices(size, _SAMPLES, random) for size in result.shape)
        self.offsets = offsets_in(result, *sites) + np.zeros(_SAMPLES, np.int64)
        self._rounding = 2 * result.dtype.unit_roundoff
        self._wanted: NDArray[Any] | None = None

    def mismatch(self, values: NDArray[Any]) -> str | None:
        got = values.astype(np.float64)
        wanted = self._wanted = got if self._wanted is None else self._wanted
        typical = np.abs(np.nan_to_num(wanted, posinf=0, neginf=0)).mean() if self._rounding else 0
        wrong = np.flatnonzero(~np.isclose(got, wanted, self._rounding, _REORDERING_ERROR * typical, equal_nan=True))
        return f"an output is {got[wrong[0]]:.6g}, and not {wanted[wrong[0]]:.6g}" if len(wrong) else None
