"""The four operators as one convolution: each is given two of its three arrays, and works out the third's shape."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from convsmith.errors import InvalidProblem
from convsmith.ops.geometry import resolve_axes, resolve_transposed_axes, what_would_fit, whole_number
from convsmith.ops.layout import Layout
from convsmith.spec.conv import Axis
from convsmith.spec.tensor import TensorSpec

CONVOLUTION, TRANSPOSED, INPUT_GRADIENT, WEIGHT_GRADIENT = "conv", "conv_transpose", "conv_input", "conv_weight"
FIRST, SECOND, GRADIENT = range(3)
# For each operator, how the gradient of each of its operands comes about: by which operator, and from what.
DERIVATIVES = {
    CONVOLUTION: ((INPUT_GRADIENT, GRADIENT, SECOND), (WEIGHT_GRADIENT, FIRST, GRADIENT)),
    INPUT_GRADIENT: ((CONVOLUTION, GRADIENT, SECOND), (WEIGHT_GRADIENT, GRADIENT, FIRST)),
    WEIGHT_GRADIENT: ((INPUT_GRADIENT, SECOND, GRADIENT), (CONVOLUTION, FIRST, GRADIENT)),
}


class Settings(NamedTuple):
    """A call's arguments other than its arrays and epilogue, as given, with tuples for lists."""

    dims: int
    stride: Any
    padding: Any
    dilation: Any
    groups: Any
    padding_mode: Any
    layout: Any
    flip: Any
    precision: Any
    out_dtype: Any
    operator: str = CONVOLUTION
    size: Any = None  # the operator's output_padding, input_size or weight_size
    like: tuple[int, ...] | None = None  # strides for a new result to follow


class Frame(NamedTuple):
    """The arrays are in a problem's axes. `axes` are those of the forward convolution."""

    first: TensorSpec
    second: TensorSpec
    shape: tuple[int, ...]
    layouts: tuple[Layout, Layout, Layout]  # of the two, and of the result
    axes: tuple[Axis, ...]
    groups: int


Specs = Mapping[str, TensorSpec]


def _layouts(settings: Settings, specs: Specs, image: str, weight: str) -> tuple[Layout, Layout]:
    """Of the images, and of the weight."""
    layout = Layout.named(settings.layout, settings.dims)
    rank, shape = len(layout.axes), specs[image].shape
    if len(shape) not in (rank, rank - 1):
        needed = f"{layout.letters('NCDHW')}, or {layout.unbatched().letters('NCDHW')} for one image"
        raise InvalidProblem(f"{_told(specs, image)}; it must be {needed}")
    if len(specs[weight].shape) != rank:
        letters = "CKTRS" if settings.operator == TRANSPOSED else "KCTRS"
        raise InvalidProblem(f"{_told(specs, weight)}; it must be {layout.letters(letters)}")
    own = layout if len(shape) == rank else layout.unbatched()
    if 0 in own.to_problem(specs[image]).shape[1:]:
        raise InvalidProblem(f"{_told(specs, image)}; only the batch may be empty")
    if 0 in specs[weight].shape:
        raise InvalidProblem(f"{_told(specs, weight)}; it may not be empty")
    return own, layout


def _told(specs: Specs, name: str) -> str:
    return f"{name} {'is' if name.endswith('_size') else 'has shape'} {specs[name].shape}"


def _groups(given: Any, channels: int, filters: int) -> int:
    groups = whole_number(given, 1)
    if groups is None or channels % groups or filters % groups:
        raise InvalidProblem(
            f"groups is {given!r}; it must be a positive integer that divides both the input's {channels} channels "
            f"and the weight's {filters} filters"
        )
    return groups


def _convolution(settings: Settings, specs: Specs, image: str = "input", weight: str = "weight") -> Frame:
    layout, filter_layout = _layouts(settings, specs, image, weight)
    x, w = layout.to_problem(specs[image]), filter_layout.to_problem(specs[weight])
    groups = _groups(settings.groups, x.shape[1], w.shape[0])
    if x.shape[1] != w.shape[1] * groups:
        raise InvalidProblem(
            f"input of shape {specs[image].shape} has {x.shape[1]} channels, but weight of shape "
            f"{specs[weight].shape} with groups={groups} needs {w.shape[1] * groups}; check groups and layout"
        )
    sizes, taps = x.shape[-settings.dims :], w.shape[-settings.dims :]
    axes = resolve_axes(sizes, taps, settings.stride, settings.padding, settings.dilation, settings.padding_mode)
    shape = (x.shape[0], w.shape[0], *(axis.outputs for axis in axes))
    return Frame(x, w, shape, (layout, filter_layout, layout), axes, groups)


def _transposed(settings: Settings, specs: Specs) -> Frame:
    layout, filter_layout = _layouts(settings, specs, "input", "weight")
    x, w = layout.to_problem(specs["input"]), filter_layout.to_problem(specs["weight"])
    if x.shape[1] != w.shape[0]:
        raise InvalidProblem(
            f"input of shape {specs['input'].shape} has {x.shape[1]} channels, but weight of shape "
            f"{specs['weight'].shape} needs {w.shape[0]}: a transposed weight's first axis is the input's channels"
        )
    groups = _groups(settings.groups, x.shape[1], w.shape[1] * (whole_number(settings.groups, 1) or 1))
    sizes, taps = x.shape[-settings.dims :], w.shape[-settings.dims :]
    axes = resolve_transposed_axes(
        sizes, taps, settings.stride, settings.padding, settings.size, settings.dilation, settings.padding_mode
    )
    shape = (x.shape[0], w.shape[1] * groups, *(axis.size for axis in axes))
    return Frame(x, w, shape, (layout, filter_layout, layout), axes, groups)


def _backward(settings: Settings, specs: Specs, image: str, weight: str) -> tuple[Frame, TensorSpec]:
    """The forward convolution, with a stand-in for the array whose size is given; and its result's gradient."""
    name, given = image if image.endswith("_size") else weight, settings.size
    if not isinstance(given, tuple) or not all(map(_is_size, given)):
        raise InvalidProblem(f"{name} is {given!r}; it must be a shape, such as (8, 64, 56, 56)")
    gradient = specs["grad_output"]
    forward = _convolution(settings, {**specs, name: TensorSpec.dense(given, gradient.dtype)}, image, weight)
    layout = forward.layouts[0]
    expected = tuple(forward.shape[axis] for axis in layout.axes)
    if gradient.shape != expected:
        advice = ""
        if len(gradient.shape) == len(expected) and (own := layout.to_problem(gradient).shape)[:2] == forward.shape[:2]:
            axes, sides = forward.axes[-settings.dims :], own[-settings.dims :]
            advice = f"; as it is, {what_would_fit(axes, sides, name == weight, settings.padding == 'same')}"
        raise InvalidProblem(
            f"grad_output has shape {gradient.shape}, but with {name} {given} it must be {expected}{advice}"
        )
    return forward, layout.to_problem(gradient)


def _is_size(value: Any) -> bool:
    """PyTorch's symbolic sizes pass too, and stay symbolic."""
    return hasattr(value, "__index__") and not isinstance(value, bool) and bool(value >= 0)


def _input_gradient(settings: Settings, specs: Specs) -> Frame:
    forward, gradient = _backward(settings, specs, "input_size", "weight")
    return forward._replace(first=gradient, shape=forward.first.shape)


def _weight_gradient(settings: Settings, specs: Specs) -> Frame:
    forward, gradient = _backward(settings, specs, "input", "weight_size")
    layout, filter_layout, _ = forward.layouts
    return forward._replace(second=gradient, shape=forward.second.shape, layouts=(layout, layout, filter_layout))


class Operator(NamedTuple):
    direction: str
    operands: tuple[str, str]
    frame: Callable[[Settings, Specs], Frame]


OPERATORS = {
    CONVOLUTION: Operator("fprop", ("input", "weight"), _convolution),
    TRANSPOSED: Operator("dgrad", ("input", "weight"), _transposed),
    INPUT_GRADIENT: Operator("dgrad", ("grad_output", "weight"), _input_gradient),
    WEIGHT_GRADIENT: Operator("wgrad", ("input", "grad_output"), _weight_gradient),
}
