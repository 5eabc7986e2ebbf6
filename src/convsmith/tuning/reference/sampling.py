"""Random tensors of any size, which repeat a short pattern so that the host need not hold them."""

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
