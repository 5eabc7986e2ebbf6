"""The layers of a traced function, with PyTorch's parameters and defaults. Images have their channels first."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from convsmith.engine.dispatch import info_of
from convsmith.errors import InvalidProblem, Unsupported
from convsmith.graph.operators.translations import interpolation, padding_of, pool_attributes
from convsmith.ops.arguments import state
from convsmith.ops.directions import OPERATORS, Settings
from convsmith.ops.geometry import fitting_sizes
from convsmith.ops.layout import Layout
from convsmith.ops.trace_network import Trace, Traced, trace_for
from convsmith.spec.dtype import FLOATS
from convsmith.spec.expression import Expression
from convsmith.spec.sizes import as_size
from convsmith.spec.tensor import TensorSpec

Steps = int | Sequence[int]


def _record(function: str, operator: str, *arguments: Any, **attributes: Any) -> Traced:
    trace = trace_for(function)
    return trace.call(operator, trace.label(function), *arguments, **attributes)


def record_convolution(trace: Trace, settings: Settings, first: Any, second: Any, bias: Any, epilogue: Any) -> Traced:
    """`epilogue` is a function or None."""
    direction, names, _ = OPERATORS[settings.operator]
    given = dict(zip((*names, "bias"), (first, second, bias), strict=True))
    values = {name: trace.value(array) for name, array in given.items() if array is not None}
    statement = state(settings, {name: info_of(value, name) for name, value in values.items()}, Expression())
    frame, problem = statement.frame, statement.problem
    label, own = trace.label(f"{settings.operator}{settings.dims}d"), frame.layouts[2]

    def as_stated(value: Traced, given: Layout, spec: TensorSpec) -> Traced:
        ordered = trace.call("Transpose", label, value, perm=np.argsort(given.axes).tolist())
        return trace.call("Reshape", label, ordered, shape=list(spec.shape), allowzero=1)

    x, weight = map(as_stated, (values[name] for name in names), frame.layouts, (frame.first, frame.second))
    pads = [axis.before for axis in frame.axes] + [axis.after for axis in frame.axes]
    steps = {"strides": [axis.stride for axis in frame.axes], "dilations": [axis.dilation for axis in frame.axes]}
    reversed_taps = (..., *[slice(None, None, -1)] * len(frame.axes))
    if settings.flip and direction != "wgrad":
        weight = weight[reversed_taps]
    if direction == "dgrad":
        if problem.padding_mode != "zeros":
            raise Unsupported(
                f"padding_mode is {problem.padding_mode!r}; in a network a transposed convolution takes 'zeros'"
            )
        ends = zip(frame.axes, x.shape[2:], strict=True)
        steps["output_padding"] = [axis.size - fitting_sizes(axis, size)[0] for axis, size in ends]
    elif problem.padding_mode != "zeros":
        mode = padding_of([], problem.padding_mode)["mode"]
        x, pads = trace.call("Pad", label, x, pads=pads, axes=list(range(2, x.ndim)), mode=mode), [0] * len(pads)
    operator = "ConvTranspose" if direction == "dgrad" else "Conv"
    permission = {} if problem.precision == "full" else {"precision": problem.precision}
    attributes = {"group": problem.groups, "pads": pads, **steps, **permission}
    if direction == "wgrad":  # where the second factor is the result's gradient
        y = trace.call("ConvWeightGradient", label, x, weight, kernel_shape=list(frame.shape[2:]), **attributes)
        y = y[reversed_taps] if settings.flip else y
    else:
        y = trace.call(operator, label, x, weight, values.get("bias"), **attributes)
    y = trace.call("Reshape", label, y, shape=[y.shape[axis] for axis in sorted(own.axes)], allowzero=1)
    y = trace.call("Transpose", label, y, perm=[sorted(own.axes).index(axis) for axis in own.axes])
    if {problem.input.dtype, problem.output.dtype} <= set(FLOATS):
        y = trace.call("Narrow", label, y, to=problem.output.dtype.name)
        return trace.value(epilogue(y)) if epilogue else y
    if epilogue is None and y.spec.dtype is problem.output.dtype:
        return y
    y = trace.call("Narrow", label, y, to=problem.epilogue_spec.compute_type.name)
    return trace.call("Saturate", label, epilogue(y) if epilogue else y, to=problem.output.dtype.name)


def max_pool2d(
    input: Any,
    kernel_size: Steps,
    stride: Steps | None = None,
    padding: Steps = 0,
    dilation: Steps = 1,
    ceil_mode: bool = False,
) -> Traced:
    """The maximum of each window, or NaN if it holds one."""
    return _record(
        "max_pool2d", "MaxPool", input, **pool_attributes(2, kernel_size, stride, padding, dilation, ceil_mode)
    )


def max_pool3d(
    input: Any,
    kernel_size: Steps,
    stride: Steps | None = None,
    padding: Steps = 0,
    dilation: Steps = 1,
    ceil_mode: bool = False,
) -> Traced:
    """`max_pool2d` with a depth."""
    return _record(
        "max_pool3d", "MaxPool", input, **pool_attributes(3, kernel_size, stride, padding, dilation, ceil_mode)
    )


def avg_pool2d(
    input: Any,
    kernel_size: Steps,
    stride: Steps | None = None,
    padding: Steps = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Traced:
    """The mean of each window."""
    return _average_pool(2, input, (kernel_size, stride, padding, 1, ceil_mode), count_include_pad, divisor_override)


def avg_pool3d(
    input: Any,
    kernel_size: Steps,
    stride: Steps | None = None,
    padding: Steps = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Traced:
    """`avg_pool2d` with a depth."""
    return _average_pool(3, input, (kernel_size, stride, padding, 1, ceil_mode), count_include_pad, divisor_override)


def _average_pool(dims: int, input: Any, window: tuple[Any, ...], counts_padding: bool, divisor: int | None) -> Traced:
    attributes = {**pool_attributes(dims, *window), "count_include_pad": int(counts_padding), "divisor": divisor}
    return _record(f"avg_pool{dims}d", "AveragePool", input, **attributes)


def adaptive_avg_pool2d(input: Any, output_size: Steps) -> Traced:
    """The means of windows that cover the image evenly. A size of 1 is global pooling."""
    return _record("adaptive_avg_pool2d", "AdaptivePool", input, sizes=np.resize(output_size, 2).tolist(), average=1)


def linear(input: Any, weight: Any, bias: Any = None) -> Traced:
    """input @ weight.T + bias."""
    return _record("linear", "Linear", input, weight, bias)


def concat(tensors: Sequence[Any], dim: int = 0, *, axis: int | None = None) -> Traced:
    """Join along an axis, which may be named either way."""
    return _record("concat", "Concat", *tensors, axis=int(dim if axis is None else axis))


def softmax(input: Any, dim: int = -1, *, axis: int | None = None) -> Traced:
    """Along an axis, which may be named either way."""
    return _record("softmax", "Softmax", input, axis=int(dim if axis is None else axis))


def batch_norm(
    input: Any, running_mean: Any, running_var: Any, weight: Any = None, bias: Any = None, *, eps: float = 1e-5
) -> Traced:
    """As in inference."""
    return _record(
        "batch_norm", "BatchNormalization", input, weight, bias, running_mean, running_var, epsilon=float(eps)
    )


def layer_norm(input: Any, normalized_shape: Steps, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Traced:
    """Over the last axes, which must have this shape."""
    shape, given = tuple(np.atleast_1d(normalized_shape).tolist()), trace_for("layer_norm").value(input).shape
    if not shape or given[-len(shape) :] != shape:
        raise InvalidProblem(f"normalized_shape is {normalized_shape!r}; it must be the end of the input's, {given}")
    return _record("layer_norm", "LayerNormalization", input, weight, bias, axis=-len(shape), epsilon=float(eps))


def group_norm(input: Any, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Traced:
    """Over each group of channels, and all pixels."""
    return _record(
        "group_norm", "GroupNormalization", input, weight, bias, num_groups=int(num_groups), epsilon=float(eps)
    )


def pad(input: Any, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Traced:
    """`pad` holds two sides for each of the last axes, from the last back."""
    return _record("pad", "Pad", input, **padding_of(pad, mode, value))


def interpolate(
    input: Any,
    size: Steps | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    *,
    antialias: bool = False,
) -> Traced:
    """Resize by "nearest", "nearest-exact", "linear", "bilinear", "trilinear" or "bicubic"."""
    shape = trace_for("interpolate").value(input).shape[2:]
    if (size is None) == (scale_factor is None):
        raise InvalidProblem("interpolate needs either a size or a scale_factor")
    scales = None if scale_factor is None else np.resize(scale_factor, len(shape)).astype(float).tolist()
    if scales:
        sizes = [math.floor(old * scale) for old, scale in zip(shape, scales, strict=True)]
    else:
        sizes = list(map(as_size, np.resize(size, len(shape))))  # type: ignore[arg-type]
    operator, attributes = interpolation(shape, sizes, scales, mode, bool(align_corners), antialias)
    return _record("interpolate", operator, input, **attributes)
