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
    direction: str = "fprop"  # the fields above describe the forward convolution, and the styles go by role

    @property
    def y(self):
        spans = zip(self.x[2:], self.w[1:], self.stride, self.padding, self.dilation, strict=True)
        sides = (
            (size + sum(pads) - (taps - 1) * dilation - 1) // stride + 1 for size, taps, stride, pads, dilation in spans
        )
        return (self.x[0], self.w[0], *sides)

    @property
    def shapes(self):
        """Of the two operands and the result."""
        w = (self.w[0], self.x[1] // self.groups, *self.w[1:])
        return {"fprop": (self.x, w, self.y), "dgrad": (self.y, w, self.x), "wgrad": (self.x, self.y, w)}[
            self.direction
        ]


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
        first, second, result = case.shapes
        terms = np.prod(case.y) * np.prod(case.w[1:]) * case.x[1] / case.groups / max(np.prod(result), 1)
        self.values = {}
        a, b = self._array("a", first, case.styles[0]), self._array("b", second, case.styles[1], max(terms, 1) ** -0.5)
        biased = case.bias and case.direction == "fprop"
        bias = self._array("bias", (1, case.w[0], 1, 1), "nchw")[0, :, 0, 0] if biased else None
        shapes, function, _, _ = EPILOGUES[case.epilogue]
        operands = [
            self._array(
                index,
                [size if letter != "1" else 1 for size, letter in zip(result, shape, strict=True)],
                case.styles[2],
            )
            for index, shape in enumerate(shapes)
        ]
        buffer, self.result = embed(np.full(result, np.nan), case.out_dtype or case.dtype, case.styles[2], 77)
        self.out = place.mirror(buffer)
        self.operator, *given = {
            "fprop": (cs.conv2d, a, b, bias),
            "dgrad": (cs.conv2d_input, result, b, a),
            "wgrad": (cs.conv2d_weight, a, result, b),
        }[case.direction]
        self.arguments = (*given, case.stride, case.padding, case.dilation, case.groups)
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
            return cs.explain(self.operator, *self.arguments, **self.keywords)

    def __call__(self, **options):
        """The result, once it is known that nothing around it was written."""
        with self.place.options(**options):
            assert self.operator(*self.arguments, **self.keywords) is self.keywords["out"]
        buffer = self.out.fetch()
        result = self.result.copy()
        self.result[...] = 77
        assert (buffer == 77).all(), "bytes outside `out` were written"
        return result

    def check(self, **options):
        case, result = self.case, self(**options)
        _, _, function, exact = EPILOGUES[case.epilogue]
        operands = [value for name, value in self.values.items() if isinstance(name, int)]
        truth = function(self.sums(), *operands).numpy()
        if case.integers and exact:
            np.testing.assert_array_equal(result.astype(np.float64), truth.astype(result.dtype).astype(np.float64))
            return
        sum_error = 2.0**-53 if case.dtype == "float64" else 2.0**-24
        slope = 2 + 2 * sum(operand.abs() for operand in operands)
        allowed = (32 * sum_error * (self.sums(torch.abs) + 1) * slope).numpy()
        allowed += np.abs(truth) * float(ml_dtypes.finfo(result.dtype).eps) + 2.0**-24 * (result.itemsize == 2)
        wrong = np.argwhere(~(np.abs(result.astype(np.float64) - truth) <= allowed))
        assert not len(wrong), f"{len(wrong)} wrong; at {wrong[0]}, {result[*wrong[0]]} for {truth[*wrong[0]]}"

    def sums(self, prepare=lambda value: value):
        case, a, b = self.case, prepare(self.values["a"]), prepare(self.values["b"])
        if case.direction == "fprop":
            return self._forward(a, b, prepare(self.values["bias"]).flatten() if "bias" in self.values else None)
        wanted = torch.zeros(case.shapes[2], dtype=torch.float64, requires_grad=True)
        y, gradient = (self._forward(wanted, b), a) if case.direction == "dgrad" else (self._forward(a, wanted), b)
        return torch.autograd.grad(y, wanted, gradient)[0]

    def _forward(self, x, w, bias=None):
        case = self.case
        x = functional.pad(x, (*case.padding[1], *case.padding[0]), case.padding_mode.replace("zeros", "constant"))
        return torch.conv2d(x, w.flip(2, 3) if case.flip else w, bias, case.stride, 0, case.dilation, case.groups)
