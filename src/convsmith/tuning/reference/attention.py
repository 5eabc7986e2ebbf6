"""What sampled results of an attention must be."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convsmith.cpu.attention import softmax_weights
from convsmith.spec.attention import KEY, MASK, QUERY, VALUE, AttentionProblem
from convsmith.tuning.reference.sampling import Bounded, offsets_in, random_pattern, sample_indices

_HEADS, _QUERIES, _COLUMNS = 3, 12, 24


class AttentionReference(Bounded):
    def __init__(self, problem: AttentionProblem, scalars: Sequence[float]) -> None:
        self._tensors, random = problem.tensors, np.random.default_rng(0)
        # Scores have a deviation of about two, whatever the scale, so that a few keys stand out.
        gain = float(np.clip(2 / (abs(problem.scale) * max(problem.width, 1) ** 0.5 + 1e-9), 1e-3, 1e3))
        self.patterns = [
            random_pattern(t.dtype, gain if i == QUERY else 1, random) for i, t in enumerate(self._tensors)
        ]
        rows = np.unique([0, problem.queries - 1, *sample_indices(problem.queries, _QUERIES, random)])
        columns = np.unique([0, problem.value_width - 1, *random.integers(problem.value_width, size=_COLUMNS)])
        heads = np.unique([0, problem.heads - 1, *random.integers(problem.heads, size=_HEADS)])
        leading = np.unravel_index(heads, problem.query.shape[:-2]) if problem.query.shape[:-2] else ()
        self._sites = np.broadcast_arrays(*(index[:, None, None] for index in leading), rows[None, :, None], columns)
        self.offsets = offsets_in(problem.result, *self._sites).ravel()
        with np.errstate(all="ignore"):
            limits = [self._limits(problem, [index[i] for index in leading], rows, columns) for i in range(len(heads))]
        self._low, self._high = map(np.array, zip(*limits, strict=True))

    def _limits(
        self, problem: AttentionProblem, head: list[int], rows: NDArray[Any], columns: NDArray[Any]
    ) -> tuple[NDArray[Any], NDArray[Any]]:
        keys, width = np.arange(problem.keys), np.arange(problem.width)
        query, key = self._values(QUERY, *head, rows[:, None], width), self._values(KEY, *head, keys[:, None], width)
        value = self._values(VALUE, *head, keys[:, None], columns)
        mask = self._values(MASK, *head, rows[:, None], keys).astype(problem.mask.dtype.numpy) if problem.mask else None
        weights = softmax_weights(problem, query, key, mask, rows)
        # The weights are rounded to the operands' type, and the scores and the sums have errors of their own.
        element = problem.query.dtype
        terms = 256 + 8 * problem.width**0.5 + 4 * problem.keys**0.5
        error = (
            2 * element.unit_roundoff + terms * element.compute_type.unit_roundoff + problem.result.dtype.unit_roundoff
        )
        slack = error * (weights @ np.abs(value)) + (2.0**-20 if element.size_bytes == 2 else 0)
        return weights @ value - slack, weights @ value + slack
