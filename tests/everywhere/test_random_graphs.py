"""Random networks of every kind of node, so that the passes meet each other in ways that nobody planned."""

import numpy as np
import torch
from torch.nn import functional

import convsmith as cs
from tests.places import CPU, EMULATORS, GPUS, on


class Builder:
    """Makes the same choices from the same seed, whether its values are traced or PyTorch's. All have four axes."""

    def __init__(self, seed, x):
        self.random, self.values = np.random.default_rng(seed), [x]
        self.in_torch = isinstance(x, torch.Tensor)
        self.library = functional if self.in_torch else cs

    def pick(self, choices):
        return choices[self.random.integers(len(choices))]

    def constant(self, *shape, scale=1.0):
        values = (self.random.uniform(-1, 1, shape) * scale).astype(np.float32)
        return torch.tensor(values).double() if self.in_torch else values

    def fitting(self, x, free_axis=None):
        def fits(other):
            pairs = enumerate(zip(other.shape, x.shape, strict=True))
            return all(a == b or axis == free_axis or (free_axis is None and a == 1) for axis, (a, b) in pairs)

        return self.pick([value for value in self.values if fits(value)])

    def conv(self, x, filters=None, size=None, stride=None):
        filters, size = filters or self.pick([3, 8, 16, x.shape[1]]), size or self.pick([1, 1, 3])
        weight = self.constant(filters, x.shape[1], size, size, scale=(x.shape[1] * size * size / 3) ** -0.5)
        bias = self.pick([None, self.constant(filters)])
        return self.library.conv2d(x, weight, bias, stride or self.pick([1, 1, 1, 2]), size // 2)

    def shortcut(self, x):
        stride = self.pick([1, 2])
        return self.conv(self.conv(x, 8, 3, stride), 32, 1, 1) + self.conv(x, 32, 1, stride)

    def by_channel(self, x):
        other = self.constant(x.shape[1], 1, 1)
        return self.pick([lambda: x * other, lambda: other - x, lambda: x + other, lambda: x / (other + 2)])()

    def binary(self, x):
        other = self.fitting(x)
        return self.pick([lambda: x + other, lambda: other - x, lambda: x * self.library.sigmoid(other)])()

    def activation(self, x):
        return getattr(self.library, self.pick(["relu", "silu", "gelu", "tanh", "hardswish"]))(x)

    def concat(self, x):
        axis = self.pick([1, 1, 1, 0, 3])
        parts = [self.fitting(x, axis) for _ in range(self.pick([1, 2]))]
        parts.insert(self.pick([0, 1]), x)
        return (torch if self.in_torch else cs).concat(parts, axis)

    def cut(self, x):
        axis = self.pick([1, 1, 2, 3])
        half = x.shape[axis] // 2
        return x[(*[slice(None)] * axis, self.pick([slice(half, None), slice(max(half, 1)), slice(None, None, 2)]))]

    def permute(self, x):
        return x.permute(*self.random.permutation(4).tolist())

    def reshape(self, x):
        n, c, h, w = x.shape
        return x.reshape(
            self.pick([(n, c, 1, h * w), (n, c, w, h), (1, n * c, h, w), (n, h, c, w), (n, c * h * w, 1, 1)])
        )

    def total(self, x):
        axes = self.pick([[2, 3], [1], [3]])
        return self.pick(
            [lambda: x.mean(axes, True), lambda: self.library.softmax(x, axes[0]), lambda: x - x.mean(axes, True)]
        )()

    def norm(self, x):
        return self.library.layer_norm(x, x.shape[3:], self.constant(x.shape[3]), eps=0.1)

    def linear(self, x):
        y = self.library.linear(x.permute(0, 2, 3, 1), self.constant(x.shape[1], x.shape[1], scale=x.shape[1] ** -0.5))
        return y.permute(0, 3, 1, 2)

    def product(self, x):
        return x @ x.permute(0, 1, 3, 2) / x.shape[3]

    def resample(self, x):
        return self.pick(
            [
                lambda: self.library.max_pool2d(x, 3, self.pick([1, 2]), 1),
                lambda: self.library.pad(x, [1, 0, 2, 1], self.pick(["constant", "replicate"])),
                lambda: self.library.interpolate(x, scale_factor=2.0, mode="bilinear"),
            ]
        )()

    def outputs(self, length):
        kinds = "conv conv conv by_channel binary binary activation concat concat cut permute reshape total"
        kinds += " norm linear product resample shortcut"
        for _ in range(length):
            x = self.pick([self.values[-1]] * 2 + [self.pick(self.values)])
            if np.prod(x.shape) > 4000 or max(x.shape) > 200:
                x = x[:2, :16, :6, :6]
                self.values.append(x)
            self.values.append(getattr(self, self.pick(kinds.split()))(x))
        return self.values[-1], self.pick(self.values), self.pick(self.values[-3:])


def check(place, seed, length):
    dtype, tolerance = ("float16", 0.02) if seed % 2 else ("float32", 1e-4)
    x = np.random.default_rng(seed).standard_normal((1 + seed % 3 // 2, 8, 6, 4), np.float32)
    x = x if seed % 5 else np.ascontiguousarray(x.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)
    with place.options():
        engine = cs.compile(lambda x: Builder(seed, x).outputs(length), given := place.put(x), dtype=dtype)
    for got, wanted in zip(engine(given), Builder(seed, torch.tensor(x).double()).outputs(length), strict=True):
        np.testing.assert_allclose(
            place.get(got), wanted, tolerance, tolerance * max(wanted.abs().max(), 1), err_msg=f"seed {seed}"
        )


def test_many_on_the_cpu(seed):
    for each in range(20 * seed, 20 * seed + 20):
        check(CPU, each, 5 + each % 20)


@on([EMULATORS[-1], GPUS[0], GPUS[-1]])
def test_with_kernels(place, seed):
    check(place, 1000 + seed, 8 if place.device == "emulator" else 24)


def test_calibrated_graphs_stay_near_their_floats(seed):
    for each in range(4 * seed, 4 * seed + 4):
        x = np.random.default_rng(each).standard_normal((2, 8, 6, 4), np.float32)
        with CPU.options():
            engine = cs.compile(lambda x, each=each: Builder(each, x).outputs(12), x, dtype="int8", calibration=x)
        for got, wanted in zip(engine(x), Builder(each, torch.tensor(x).double()).outputs(12), strict=True):
            assert np.linalg.norm(got - wanted.numpy()) <= 0.1 * max(wanted.norm(), 1), f"seed {each}"
