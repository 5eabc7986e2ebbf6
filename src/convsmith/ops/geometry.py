"""Checks a convolution's stride, dilation and padding, and resolves them into the axes of a problem."""

import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from convsmith.errors import InvalidProblem
from convsmith.spec.conv import NO_AXIS, PADDING_MODES, Axis

INTEGER_LIMIT = 2**30
_NAMES = {1: ("length",), 2: ("height", "width"), 3: ("depth", "height", "width")}
_PADDING_FORMS = {
    1: "an int, ((left, right),)",
    2: "an int, (h, w), ((top, bottom), (left, right))",
    3: "an int, (d, h, w), ((front, back), (top, bottom), (left, right))",
}


def whole_number(value: Any, least: int) -> int | None:
    try:
        number = operator.index(value)
    except TypeError:
        return None
    return number if least <= number < INTEGER_LIMIT else None


def _per_axis(value: Any, dims: int) -> tuple[Any, ...]:
    """One entry for each axis; none if the count is wrong."""
    entries = value if isinstance(value, tuple) else (value,)
    return entries * dims if len(entries) == 1 else entries if len(entries) == dims else ()


def _steps(argument: str, value: Any, dims: int) -> list[int]:
    steps = [step for entry in _per_axis(value, dims) if (step := whole_number(entry, 1))]
    if len(steps) != dims:
        raise InvalidProblem(f"{argument} is {value!r}; it must be a positive integer below 2^30, or {dims} of them")
    return steps


def _padded(axes: list[Axis], padding: Any) -> list[Axis]:
    if padding == "valid":
        return axes
    if padding == "same":
        totals = [max((axis.size - 1) // axis.stride * axis.stride + axis.extent - axis.size, 0) for axis in axes]
        sides = [total // 2 + last * (total % 2) for total in totals for last in (0, 1)]
    else:
        entries = [side for entry in _per_axis(padding, len(axes)) for side in _per_axis(entry, 2)]
        sides = [side for entry in entries if (side := whole_number(entry, 0)) is not None]
    if len(sides) != 2 * len(axes):
        raise InvalidProblem(
            f"padding is {padding!r}; it must be {_PADDING_FORMS[len(axes)]}, 'valid' or 'same', and not negative; "
            "each side must be below 2^30"
        )
    return [replace(axis, before=sides[2 * i], after=sides[2 * i + 1]) for i, axis in enumerate(axes)]


def resolve_axes(
    sizes: Sequence[int], taps: Sequence[int], stride: Any, padding: Any, dilation: Any, padding_mode: Any
) -> tuple[Axis, ...]:
    """A 1-D convolution gets a height of one."""
    dims = len(sizes)
    if padding_mode not in PADDING_MODES:
        raise InvalidProblem(
            f"padding_mode is {padding_mode!r}; it must be one of {', '.join(map(repr, PADDING_MODES))}"
        )
    steps = zip(sizes, taps, _steps("stride", stride, dims), _steps("dilation", dilation, dims), strict=True)
    axes = _padded([Axis(*values) for values in steps], padding)
    for name, axis in zip(_NAMES[dims], axes, strict=True):
        if axis.extent > axis.padded:
            raise InvalidProblem(
                f"weight's filter spans {axis.extent} along the {name} ({axis.taps} taps, dilation {axis.dilation}), "
                f"but the padded input has only {axis.padded}; use more padding or a smaller filter"
            )
        most = {"reflect": axis.size - 1, "circular": axis.size}.get(padding_mode)
        if most is not None and max(axis.before, axis.after) > most:
            raise InvalidProblem(
                f"padding is {padding!r}, but padding_mode {padding_mode!r} allows at most {most} "
                f"on a {name} of {axis.size}"
            )
        if axis.extent >= 2 * INTEGER_LIMIT:
            raise InvalidProblem(f"dilation is {dilation!r}; the filter must span less than 2^31 along the {name}")
    return (NO_AXIS, *axes) if dims == 1 else tuple(axes)


def resolve_transposed_axes(
    sizes: Sequence[int],
    taps: Sequence[int],
    stride: Any,
    padding: Any,
    output_padding: Any,
    dilation: Any,
    padding_mode: Any,
) -> tuple[Axis, ...]:
    """The axes of the convolution that leads from a transposed one's result back to its input, of these sizes."""
    dims = len(sizes)
    steps = zip(taps, _steps("stride", stride, dims), _steps("dilation", dilation, dims), strict=True)
    axes = _padded([Axis(size * s, count, s, d) for size, (count, s, d) in zip(sizes, steps, strict=True)], padding)
    extras, results = _per_axis(output_padding, dims), []
    for index, (name, axis, size) in enumerate(zip(_NAMES[dims], axes, sizes, strict=True)):
        least = axis.size if padding == "same" else fitting_sizes(axis, size)[0]
        choices = 1 if padding == "same" else max(axis.stride, axis.dilation)
        extra = whole_number(extras[index], 0) if extras else None
        if extra is None or extra >= choices:
            raise InvalidProblem(
                f"output_padding is {output_padding!r}; along the {name} it must be {_span(range(choices))}, for a "
                f"result of {_span(range(least, least + choices))}, and it may be one integer or {dims} of them"
            )
        if least + extra < 1:
            whole = least + extra + axis.before + axis.after
            raise InvalidProblem(
                f"padding is {padding!r}, which crops all {whole} of the result's {name}; "
                f"its two sides may add up to {whole - 1} at most"
            )
        results.append(least + extra)
    return resolve_axes(results, taps, stride, padding, dilation, padding_mode)


def fitting_sizes(axis: Axis, outputs: int) -> range:
    """The sizes of input that would give so many outputs, with the same padding."""
    least = (outputs - 1) * axis.stride + axis.extent - axis.before - axis.after
    return range(least, least + axis.stride)


def what_would_fit(axes: Sequence[Axis], outputs: Sequence[int], of_filter: bool, is_same: bool) -> str:
    """In words: the input's or the filter's sides from which so many outputs would come."""
    phrases = []
    for name, axis, count in zip(_NAMES[len(axes)], axes, outputs, strict=True):
        if of_filter:
            longest = axis.padded - 1 - (count - 1) * axis.stride
            fitting = range((longest - axis.stride) // axis.dilation + 2, longest // axis.dilation + 2)
        else:
            fitting = (
                range((count - 1) * axis.stride + 1, count * axis.stride + 1) if is_same else fitting_sizes(axis, count)
            )
        fitting = range(max(fitting.start, 1), fitting.stop)
        if not fitting or (of_filter and is_same):
            return f"no {'weight_size' if of_filter else 'input_size'} fits it with this stride, padding and dilation"
        phrases.append(f"{name} {_span(fitting)}")
    return f"it fits {'a filter' if of_filter else 'an input'} of {' and '.join(phrases)}"


def _span(numbers: range) -> str:
    return str(numbers[0]) if len(numbers) == 1 else f"{numbers[0]} to {numbers[-1]}"
