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

FLOAT8 = "float8_e4m3fn"
GUARD = 64  # elements on either side
STYLES = ("nchw", "nhwc", "slice", "pitched", "odd", "reversed")

# name: (the shapes of its arrays by the result's axes, ours, PyTorch's, whether it is exact on small integers)
EPILOGUES = {
    "none": ((), None, lambda y: y, True),
    "relu": ((), cs.relu, torch.relu, True),
    "residual": (("nkpq",), lambda y, a: cs.relu(y + a), lambda y, a: (y + a).relu(), True),
    "two residuals": (("nkpq", "nkpq"), lambda y, a, b: 2 * y + a - b, lambda y, a, b: 2 * y + a - b, True),
    "scale": (("1k11",), lambda y, a: cs.clip(y * a - 1, -20, 30), lambda y, a: (y * a - 1).clip(-20, 30), True),
    "broadcast": (("nk11", "11pq"), lambda y, a, b: a * y - b, lambda y, a, b: a * y - b, True),
    "quantised": (
        ("1k11", "nkpq"),
        lambda y, a, b: cs.relu(y * a + cs.abs(b) * 0.75),
        lambda y, a, b: (y * a + b.abs() * 0.75).relu(),
        False,
    ),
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
    x: tuple  # N, C, H, W; or N, C, D, H, W
    w: tuple  # K, R, S; or K, T, R, S
    stride: tuple = ()  # this and the next two default to PyTorch's
    padding: tuple = ()
    dilation: tuple = ()
    groups: int = 1
    padding_mode: str = "zeros"
    flip: bool = False
    bias: bool = False
    epilogue: str = "none"
    dtype: str = "float16"
    out_dtype: str | None = None
    styles: tuple = ("nhwc", "nhwc", "nhwc")  # of the input, the weight, and the output and epilogue arrays
    integers: bool = True
    precision: str = "full"
    weight_dtype: str | None = None
    direction: str = "fprop"  # the fields above describe the forward convolution, and the styles go by role

    def __post_init__(self):
        for name, default in (("stride", 1), ("padding", (0, 0)), ("dilation", 1)):
            object.__setattr__(self, name, getattr(self, name) or (default,) * self.dims)

    @property
    def dims(self):
        return len(self.x) - 2

    @property
    def y(self):
        spans = zip(self.x[2:], self.w[1:], self.stride, self.padding, self.dilation, strict=True)
        sides = (
            (size + sum(pads) - (taps - 1) * dilation - 1) // stride + 1 for size, taps, stride, pads, dilation in spans
        )
        return (self.x[0], self.w[0], *sides)

    @property
    def result_dtype(self):
        return self.out_dtype or {"int8": "int32", "uint8": "int32", FLOAT8: "float16"}.get(self.dtype, self.dtype)

    @property
    def shapes(self):
        """Of the two operands and the result."""
        w = (self.w[0], self.x[1] // self.groups, *self.w[1:])
        return {"fprop": (self.x, w, self.y), "dgrad": (self.y, w, self.x), "wgrad": (self.x, self.y, w)}[
            self.direction
        ]


def numpy_type(name):
    return np.dtype(getattr(ml_dtypes, name, name))


def rounded(values, dtype):
    """The nearest values of the type, in float64. 8-bit types and int32 saturate."""
    if dtype.kind in "iu":
        values = np.clip(np.rint(values), np.iinfo(dtype).min, np.iinfo(dtype).max)
    with np.errstate(over="ignore"):
        return (np.clip(values, -448, 448) if dtype.name == FLOAT8 else values).astype(dtype).astype(np.float64)


def embed(values, dtype, style, filler):
    """A flat buffer of `filler`, and a view of it that holds the values."""
    n, c, *sides = values.shape
    shape = {
        "slice": (n, c + 16, *sides),
        "pitched": (n, c, *(side + 1 for side in sides[:-1]), sides[-1] + 3),
        "odd": (n, 2 * c + 1, *sides[:-1], sides[-1] + 1),
    }.get(style, values.shape)
    if "int" in dtype:
        filler, values = np.nan_to_num(filler, nan=101), np.nan_to_num(values, nan=103)
    buffer = np.full(np.prod(shape) + 2 * GUARD + 1, filler, numpy_type(dtype))
    body = buffer[GUARD + (style == "odd") :][: np.prod(shape)]
    whole = body.reshape(shape) if style == "nchw" else np.moveaxis(body.reshape(n, *shape[2:], shape[1]), -1, 1)
    channels = {"slice": slice(8, c + 8), "odd": slice(1, None, 2)}.get(style, slice(None))
    view = whole[:, channels, *map(slice, sides)]
    view = np.flip(view, tuple(range(2, view.ndim))) if style == "reversed" else view
    view[...] = values
    return buffer, view


class Run:
    """A case's arrays, on a device."""

    def __init__(self, case, place, seed=0):
        self.case, self.place, self.random = case, place, np.random.default_rng(seed)
        first, second, result = case.shapes
        terms = np.prod(case.y) * np.prod(case.w[1:]) * case.x[1] / case.groups / max(np.prod(result), 1)
        self.values = {}
        a = self._array("a", first, case.styles[0], case.dtype)
        b = self._array("b", second, case.styles[1], case.weight_dtype or case.dtype, max(terms, 1) ** -0.5)
        biased = case.bias and case.direction == "fprop"
        bias_shape, bias_type = (1, case.w[0], *[1] * case.dims), "int32" if "int" in case.dtype else case.dtype
        bias = self._array("bias", bias_shape, "nchw", bias_type)[0, :, *[0] * case.dims] if biased else None
        shapes, function, _, _ = EPILOGUES[case.epilogue]
        # An integer convolution's residual is like its result, and its scales are floats.
        own, scales = (case.result_dtype, "float32") if "int" in case.dtype else (case.dtype, case.dtype)
        operands = [
            self._array(
                index,
                [
                    size if letter != "1" else 1
                    for size, letter in zip(result, shape + shape[-1] * (case.dims - 2), strict=True)
                ],
                case.styles[2],
                own if shape == "nkpq" else scales,
                2.0**-10 if "int" in case.dtype else 1,
            )
            for index, shape in enumerate(shapes)
        ]
        buffer, self.result = embed(np.full(result, np.nan), case.result_dtype, case.styles[2], 72)
        self.out = place.mirror(buffer)
        suffix, *given = {
            "fprop": ("", a, b, bias),
            "dgrad": ("_input", result, b, a),
            "wgrad": ("_weight", a, result, b),
        }[case.direction]
        self.operator = getattr(cs, f"conv{case.dims}d{suffix}")
        self.arguments = (*given, case.stride, case.padding, case.dilation, case.groups)
        self.keywords = {
            "padding_mode": case.padding_mode,
            "flip": case.flip,
            "precision": case.precision,
            "epilogue": function and (lambda y: function(y, *operands)),
            "out": self.out.view_like(self.result),
        }

    def _array(self, name, shape, style, dtype, scale=1.0):
        if "int" in dtype:
            values = self.random.integers(256, size=shape) - (0 if dtype == "uint8" else 128)
        elif self.case.integers:
            values = self.random.integers(-2, 3, shape)
        else:
            values = scale * self.random.standard_normal(shape)
        buffer, view = embed(values, dtype, style, np.nan)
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
        self.result[...] = 72
        assert (buffer == 72).all(), "bytes outside `out` were written"
        return result

    def check(self, **options):
        case, result = self.case, self(**options)
        _, _, function, exact = EPILOGUES[case.epilogue]
        operands = [value for name, value in self.values.items() if isinstance(name, int)]
        truth = function(self.sums(), *operands).numpy()
        dtype, result, magnitudes = result.dtype, result.astype(np.float64), self.sums(torch.abs) + 1
        if "int" in case.dtype:  # the sums are exact, and so are these epilogues of them
            exact = case.epilogue in ("none", "relu") or (case.epilogue == "residual" and dtype.kind in "iu")
        elif case.precision == "half" or case.dtype == FLOAT8:
            exact &= case.integers and bool((magnitudes <= 2048).all())
        else:
            exact &= case.integers
        if exact:
            np.testing.assert_array_equal(result, rounded(truth, dtype))
            return
        sum_error = {"float64": 2.0**-48, FLOAT8: 2.0**-11}.get(case.dtype, 2.0**-19)
        sum_error += {"tf32": 2.0**-11, "half": 2.0**-9}.get(case.precision, 0)
        allowed = (sum_error * magnitudes * (2 + 2 * sum(operand.abs() for operand in operands))).numpy()
        allowed += np.abs(truth) * 2.0**-22 * (case.dtype != "float64")
        wrong = np.argwhere(
            ~((rounded(truth - allowed, dtype) <= result) & (result <= rounded(truth + allowed, dtype)))
        )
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
        x = functional.pad(x, sum(reversed(case.padding), ()), case.padding_mode.replace("zeros", "constant"))
        w = w.flip(tuple(range(2, w.ndim))) if case.flip else w
        return getattr(torch, f"conv{case.dims}d")(x, w, bias, case.stride, 0, case.dilation, case.groups)
