"""Random numbers, from a counter-based generator: element i of a node is the i-th output of SplitMix64 (Steele, Lea and
Flood), seeded by the call's key and the node's own number. So the values depend on no layout, kernel or device.
"""

import hashlib
import math
import secrets
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convsmith.graph.operator_table import listed, operator
from convsmith.graph.operators.arithmetic import less
from convsmith.graph.operators.gathering import counting_along
from convsmith.graph.operators.ordering import ordered
from convsmith.graph.operators.tap_tables import for_a_table
from convsmith.graph.tensor import Tensor, apply
from convsmith.spec.dtype import DType
from convsmith.spec.tensor import dense_strides

# The model's constant that holds the state, and the value that its RandomKey makes. Every random operator reads that.
STATE, KEY = "the state of the random numbers", "the key of the random numbers"
_GOLDEN_GAMMA, _MULTIPLIERS = 0x9E3779B97F4A7C15, (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)


def state_for(seed: int | None) -> NDArray[Any]:
    """The first word keeps the state from sharing its memory with a constant that happens to be equal."""
    digest = secrets.token_bytes(8) if seed is None else hashlib.blake2b(str(seed).encode(), digest_size=8).digest()
    return np.frombuffer(b"\x89counter" + digest, np.uint64)


@operator("RandomKey")
def random_key(state: Tensor) -> Tensor:
    """Our own: another number at each call."""
    return ordered("advance", "", (1,), DType.uint64, state).reshape()


def _mixed(z: Tensor) -> Tensor:
    for shift, multiplier in zip((30, 27), _MULTIPLIERS, strict=True):
        z = apply("bitwise_xor", z, apply("shift_right", z, shift)) * multiplier
    return apply("bitwise_xor", z, apply("shift_right", z, 31))


def _uniforms(key: Tensor, shape: Sequence[int], number: int) -> list[Tensor]:
    """Two independent ones, from 0 to below 1, with 24 bits each."""
    z = _mixed(_mixed(for_a_table(key)) + number)
    for axis, (size, stride) in enumerate(zip(shape, dense_strides(shape), strict=True)):
        z = z + (counting_along(z, axis, size, len(shape)) * stride).cast(DType.uint64) * _GOLDEN_GAMMA
    bits = _mixed(z)
    return [
        each.cast(DType.float32) * 2.0**-24
        for each in (apply("shift_right", bits, 40), apply("bitwise_and", bits, 2**24 - 1))
    ]


def _as_result(key: Tensor, values: Tensor, dtype: DType) -> Tensor:
    return (
        Tensor(key.builder, values.value).cast(dtype)
        if dtype is not values.dtype
        else Tensor(key.builder, values.value)
    )


@operator("RandomUniform", static=("shape",))
def uniform(
    key: Tensor, shape: Any, *, number: int, dtype: str = "float32", low: float = 0.0, high: float = 1.0
) -> Tensor:
    """A 16-bit result is cut short and not rounded, so that it stays below one."""
    steps = min(round(1 / DType[dtype].unit_roundoff), 2**24)
    unit = apply("floor", _uniforms(key, listed(shape), number)[0] * steps) / steps
    return _as_result(key, unit * (high - low) + low, DType[dtype])


@operator("RandomNormal", static=("shape",))
def normal(
    key: Tensor, shape: Any, *, number: int, dtype: str = "float32", mean: float = 0.0, scale: float = 1.0
) -> Tensor:
    """By the Box-Muller transform."""
    first, second = _uniforms(key, listed(shape), number)
    radius = apply("sqrt", apply("log1p", -first) * -2)
    return _as_result(key, radius * apply("cos", second * (2 * math.pi)) * scale + mean, DType[dtype])


@operator("RandomUniformLike")
def uniform_like(
    key: Tensor, x: Tensor, *, number: int, dtype: str | None = None, low: float = 0.0, high: float = 1.0
) -> Tensor:
    return uniform(key, x.shape, number=number, dtype=dtype or x.dtype.name, low=low, high=high)


@operator("RandomNormalLike")
def normal_like(
    key: Tensor, x: Tensor, *, number: int, dtype: str | None = None, mean: float = 0.0, scale: float = 1.0
) -> Tensor:
    return normal(key, x.shape, number=number, dtype=dtype or x.dtype.name, mean=mean, scale=scale)


@operator("Bernoulli")
def bernoulli(key: Tensor, x: Tensor, *, number: int, dtype: str | None = None) -> Tensor:
    return Tensor(key.builder, less(_uniforms(key, x.shape, number)[0], x).value).cast(
        DType[dtype] if dtype else x.dtype
    )


NAMES = ("RandomUniform", "RandomNormal", "RandomUniformLike", "RandomNormalLike", "Bernoulli")
