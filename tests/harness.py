"""Runs one Case on one device, and compares every output with PyTorch's in float64.

Each array lies inside a larger buffer. The rest of an input's is NaN, which spoils any sum that strays into it; the
rest of the output's must keep its bytes.
"""

from dataclasses import dataclass

import ml_dtypes
import numpy as np
import torch
from torch.nn import functional

import convsmith as cs

GUARD = 64  # elements on either side
STYLES = ("nchw", "nhwc", "slice", "pitched", "odd", "reversed")

# name: (the shapes of its arrays by the result's axes, ours, PyTorch's, whether it is exact on small integers)
EPILOGUES = {
    "none": ((), None, lambda y: y, True),
    "relu": ((), cs.relu, torch.relu, True),
    "residual": (("nkpq",), lambda y, a: cs.relu(y + a), lambda y, a: (y + a).relu(), True),
    "scale": (("1k11",), lambda y, a: cs.clip(y * a - 1, -20, 30), lambda y, a: (y * a - 1).clip(-20, 30), True),
    "broadcast": (("nk11", "11pq"), lambda y, a, b: a * y - b, lambda y, a, b: a * y - b, True),
    "silu": ((), cs.silu, functional.silu, False),
    "gated": (
        ("nk11", "nkpq"),
        lambda y, a, b: cs.relu(0.5 * cs.hardswish(y) * a + b),
        lambda y, a, b: (0.5 * functional.hardswish(y) * a + b).relu(),
        False,
    ),
}


@dataclass(frozen=True)
class Case:
    x: tuple  # N, C, H, W
    w: tuple  # K, R, S
    stride: tuple = (1, 1)
    padding: tuple = ((0, 0), (0, 0))
    dilation: tuple = (1, 1)
    groups: int = 1
    padding_mode: str = "zeros"
    flip: bool = False
    bias: bool = False
    epilogue: str = "none"
    dtype: str = "float16"
    out_dtype: str | None = None
    styles: tuple = ("nhwc", "nhwc", "nhwc")  # of the input, the weight, and the output and epilogue arrays
    integers: bool = True

    @property
    def y(self):
        spans = zip(self.x[2:], self.w[1:], self.stride, self.padding, self.dilation, strict=True)
        sides = (
            (size + sum(pads) - (taps - 1) * dilation - 1) // stride + 1 for size, taps, stride, pads, dilation in spans
        )
        return (self.x[0], self.w[0], *sides)


def numpy_type(name):
    return np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)


def embed(values, dtype, style, filler):
    """A flat buffer of `filler`, and a view of it that holds the values."""
    n, c, h, w = values.shape
    shape = {"slice": (n, c + 16, h, w), "pitched": (n, c, h + 1, w + 3), "odd": (n, 2 * c + 1, h, w + 1)}.get(
        style, values.shape
    )
    buffer = np.full(np.prod(shape) + 2 * GUARD + 1, filler, numpy_type(dtype))
    body = buffer[GUARD + (style == "odd") :][: np.prod(shape)]
    whole = body.reshape(shape) if style == "nchw" else body.reshape(n, *shape[2:], shape[1]).transpose(0, 3, 1, 2)
    channels = {"slice": slice(8, c + 8), "odd": slice(1, None, 2)}.get(style, slice(None))
    view = whole[:, channels, :h, :w]
    view = view[:, :, ::-1, ::-1] if style == "reversed" else view
    view[...] = values
    return buffer, view


class Run:
    """A case's arrays, on a device."""

    def __init__(self, case, place, seed=0):
        self.case, self.place, self.random = case, place, np.random.default_rng(seed)
        terms = case.x[1] // case.groups * case.w[1] * case.w[2]
        self.values = {}
        x = self._array("x", case.x, case.styles[0])
        w = self._array("w", (case.w[0], case.x[1] // case.groups, *case.w[1:]), case.styles[1], terms**-0.5)
        bias = self._array("bias", (1, case.w[0], 1, 1), "nchw")[0, :, 0, 0] if case.bias else None
        shapes, function, _, _ = EPILOGUES[case.epilogue]
        operands = [
            self._array(
                index,
                [size if letter != "1" else 1 for size, letter in zip(case.y, shape, strict=True)],
                case.styles[2],
            )
            for index, shape in enumerate(shapes)
        ]
        buffer, self.result = embed(np.full(case.y, np.nan), case.out_dtype or case.dtype, case.styles[2], 77)
        self.out = place.mirror(buffer)
        self.arguments = (x, w, bias, case.stride, case.padding, case.dilation, case.groups)
        self.keywords = {
            "padding_mode": case.padding_mode,
            "flip": case.flip,
            "epilogue": function and (lambda y: function(y, *operands)),
            "out": self.out.view_like(self.result),
        }

    def _array(self, name, shape, style, scale=1.0):
        values = (
            self.random.integers(-2, 3, shape) if self.case.integers else scale * self.random.standard_normal(shape)
        )
        buffer, view = embed(values, self.case.dtype, style, np.nan)
        self.values[name] = torch.from_numpy(view.astype(np.float64, order="C"))
        return self.place.mirror(buffer).view_like(view)

    def explain(self, **options):
        with self.place.options(**options):
            return cs.explain(cs.conv2d, *self.arguments, **self.keywords)

    def __call__(self, **options):
        """The result, once it is known that nothing around it was written."""
        with self.place.options(**options):
            assert cs.conv2d(*self.arguments, **self.keywords) is self.keywords["out"]
        buffer = self.out.fetch()
        result = self.result.copy()
        self.result[...] = 77
        assert (buffer == 77).all(), "bytes outside `out` were written"
        return result

    def check(self, **options):
        case, result = self.case, self(**options)
        _, _, function, exact = EPILOGUES[case.epilogue]
        operands = [value for name, value in self.values.items() if isinstance(name, int)]
        truth = function(self._sums(lambda value: value), *operands).numpy()
        if case.integers and exact:
            np.testing.assert_array_equal(result.astype(np.float64), truth.astype(result.dtype).astype(np.float64))
            return
        sum_error = 2.0**-53 if case.dtype == "float64" else 2.0**-24
        slope = 2 + 2 * sum(operand.abs() for operand in operands)
        allowed = (32 * sum_error * (self._sums(torch.abs) + 1) * slope).numpy()
        allowed += np.abs(truth) * float(ml_dtypes.finfo(result.dtype).eps) + 2.0**-24 * (result.itemsize == 2)
        wrong = np.argwhere(~(np.abs(result.astype(np.float64) - truth) <= allowed))
        assert not len(wrong), f"{len(wrong)} wrong; at {wrong[0]}, {result[*wrong[0]]} for {truth[*wrong[0]]}"

    def _sums(self, prepare):
        case = self.case
        x, w = prepare(self.values["x"]), prepare(self.values["w"])
        x = functional.pad(x, (*case.padding[1], *case.padding[0]), case.padding_mode.replace("zeros", "constant"))
        bias = prepare(self.values["bias"]).flatten() if case.bias else None
        return torch.conv2d(x, w.flip(2, 3) if case.flip else w, bias, case.stride, 0, case.dilation, case.groups)
