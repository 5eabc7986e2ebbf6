"""Random tensors of any size, which repeat a short pattern so that the host need not hold them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convsmith.spec.dtype import DType
from convsmith.spec.tensor import TensorSpec

PERIOD = 262_139  # a prime, so that no stride of a tensor falls in step with it


def sample_indices(size: int, count: int, random: np.random.Generator) -> NDArray[Any]:
    """Indices below `size`, of which about a third lie on a border."""
    return np.where(
        random.random(count) < 1 / 3, random.integers(2, size=count) * (size - 1), random.integers(size, size=count)
    )


def random_pattern(dtype: DType, scale: float, random: np.random.Generator) -> NDArray[Any]:
    if dtype is DType.bool:
        return random.random(PERIOD) < 0.5
    if dtype.is_integer:
        return random.integers(max(dtype.limits[0], -100), 100, PERIOD).astype(dtype.numpy)
    return (random.standard_normal(PERIOD, np.float32) * scale).astype(dtype.numpy)


def offsets_in(tensor: TensorSpec, *indices: Any) -> NDArray[Any]:
    return np.asarray(sum(index * stride for index, stride in zip(indices, tensor.strides, strict=True)), np.int64)


class Bounded:
    """A reference that knows the least and the most that each sampled output may be.

    Each tensor's memory repeats its entry of `patterns` from its lowest address on.
    """

    is_independent = True
    patterns: Sequence[NDArray[Any]]
    _tensors: Sequence[TensorSpec]
    _sites: Sequence[NDArray[Any]]  # the samples' indices along each axis of the result
    _low: NDArray[Any]  # NaN where an output is not judged
    _high: NDArray[Any]

    def mismatch(self, values: NDArray[Any]) -> str | None:
        """The first of the outputs at `offsets` that is wrong, in words."""
        got = values.astype(np.float64).reshape(self._low.shape)
        wrong = np.argwhere(~((self._low <= got) & (got <= self._high)) & ~np.isnan(self._low))
        if not len(wrong):
            return None
        at = tuple(wrong[0])
        site = [int(index[at]) for index in self._sites]
        return f"output {site} is {got[at]:.6g}, not within {self._low[at]:.6g} to {self._high[at]:.6g}"

    def _values(self, buffer: int, *indices: Any) -> NDArray[Any]:
        tensor = self._tensors[buffer]
        values: NDArray[Any] = self.patterns[buffer][(offsets_in(tensor, *indices) - tensor.reach[0]) % PERIOD]
        return values.astype(np.float64)
