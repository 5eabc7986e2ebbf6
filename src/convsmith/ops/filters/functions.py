"""The image filters, with SciPy's signatures. Each is written as the recipe that it makes of its arguments."""

import math
from typing import Any

import numpy as np
from numpy.polynomial import hermite_e
from numpy.typing import NDArray

from convsmith.errors import InvalidProblem, Unsupported
from convsmith.ops.filters.public import public
from convsmith.ops.filters.recipe import MAX_TAPS, Recipe, border_of, per_axis, real, whole

_NO_BLUR = 1e-15  # SciPy leaves an axis alone up to this sigma
_SECOND_DIFFERENCE, _CROSS = (1, -2, 1), ((0, 1, 0), (1, -4, 1), (0, 1, 0))


def _window(recipe: Recipe, weights: Any, mode: Any, origin: Any, axes: Any, flip: bool) -> Recipe:
    chosen = recipe.axes(axes)
    border_of(mode)
    origins = per_axis("origin", origin, len(chosen))
    # As in SciPy, the weights' axes keep the input's order, and so do the origins unless some axis is left out.
    if len(chosen) < recipe.rank:
        origins = [origins[chosen.index(axis)] for axis in sorted(chosen)]
    recipe.add(weights, sorted(chosen), [mode] * len(chosen), origins, flip=flip, skips_zeros=True)
    return recipe


@public
def correlate(
    input: Any,
    weights: Any,
    output: Any = None,
    mode: str = "reflect",
    cval: float = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Any:
    """Slide the weights over the input, as `scipy.ndimage.correlate`. The result is of the input's kind.

    Args:
        input: any number of axes, with any strides.
        weights: one axis for each filtered axis, at most three of them longer than 1. A list, a host array, or an
            array on the input's GPU.
        output: a type, or an array of the input's shape to fill and return. It may be the input itself.
        mode: what lies beyond the edge: "reflect", "constant", "nearest", "mirror" or "wrap".
        cval: the value beyond the edge, for "constant".
        origin: shifts the weights toward the start of each axis.
        axes: the axes to filter; by default all.
    """
    return _window(Recipe(input, output, cval), weights, mode, origin, axes, flip=False)


@public
def convolve(
    input: Any,
    weights: Any,
    output: Any = None,
    mode: str = "reflect",
    cval: float = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Any:
    """`correlate` with the weights reversed, as `scipy.ndimage.convolve`."""
    return _window(Recipe(input, output, cval), weights, mode, origin, axes, flip=True)


@public
def correlate1d(
    input: Any,
    weights: Any,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: float = 0.0,
    origin: int = 0,
) -> Any:
    """`correlate` along one axis, as `scipy.ndimage.correlate1d`."""
    recipe = Recipe(input, output, cval)
    recipe.add(weights, [recipe.axis(axis)], [mode], [origin])
    return recipe


@public
def convolve1d(
    input: Any,
    weights: Any,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: float = 0.0,
    origin: int = 0,
) -> Any:
    """`convolve` along one axis, as `scipy.ndimage.convolve1d`."""
    recipe = Recipe(input, output, cval)
    recipe.add(weights, [recipe.axis(axis)], [mode], [origin], flip=True)
    return recipe


def _separable(recipe: Recipe, column_weights: Any, row_weights: Any, mode: Any, flip: bool) -> Recipe:
    if recipe.rank < 2:
        raise InvalidProblem(f"input has {recipe.rank} axes; a separable filter needs rows and columns")
    lines = {"column_weights": column_weights, "row_weights": row_weights}
    for axis, (name, weights), its_mode in zip((-2, -1), lines.items(), per_axis("mode", mode, 2), strict=True):
        recipe.add(weights, [recipe.axis(axis)], [its_mode], [0], flip=flip, argument=name)
    return recipe


@public
def correlate_separable(
    input: Any, column_weights: Any, row_weights: Any, output: Any = None, mode: Any = "reflect", cval: float = 0.0
) -> Any:
    """`correlate1d` along axis -2 and then along axis -1, in one pass and with no rounding between them."""
    return _separable(Recipe(input, output, cval, truncates_between=False), column_weights, row_weights, mode, False)


@public
def convolve_separable(
    input: Any, column_weights: Any, row_weights: Any, output: Any = None, mode: Any = "reflect", cval: float = 0.0
) -> Any:
    """`convolve1d` along axis -2 and then along axis -1, in one pass and with no rounding between them."""
    return _separable(Recipe(input, output, cval, truncates_between=False), column_weights, row_weights, mode, True)


def _gaussian(sigma: Any, order: Any, truncate: Any, radius: Any) -> NDArray[Any]:
    """The nth derivative of a Gaussian is the Gaussian times a Hermite polynomial. Correlation takes it mirrored."""
    deviation, order = real("sigma", sigma), whole("order", order, 0)
    if not 0 < deviation < math.inf:
        raise InvalidProblem(f"sigma is {sigma!r}; it must be a positive number")
    reach = real("truncate", truncate) * deviation + 0.5 if radius is None else whole("radius", radius, 0)
    if not reach >= 0:
        raise InvalidProblem(f"truncate is {truncate!r}; it must not be negative")
    if 2 * reach >= MAX_TAPS:
        raise Unsupported(f"sigma is {sigma!r}, which takes over {MAX_TAPS} taps; set a smaller radius or truncate")
    x = np.arange(-int(reach), int(reach) + 1) / deviation
    bell: NDArray[Any] = np.exp(-0.5 * x * x)
    bell /= bell.sum()
    return bell * hermite_e.hermeval(x, [0] * order + [deviation**-order]) if order else bell


@public
def gaussian_filter1d(
    input: Any,
    sigma: float,
    axis: int = -1,
    order: int = 0,
    output: Any = None,
    mode: str = "reflect",
    cval: float = 0.0,
    truncate: float = 4.0,
    *,
    radius: int | None = None,
) -> Any:
    """A Gaussian blur, or its derivative of some `order`, along one axis, as `scipy.ndimage.gaussian_filter1d`."""
    recipe = Recipe(input, output, cval)
    recipe.add(_gaussian(sigma, order, truncate, radius), [recipe.axis(axis)], [mode], [0])
    return recipe


def _each_axis(axes: list[int], **arguments: Any) -> list[tuple[Any, ...]]:
    """For each axis: itself, and its value of each argument. Modes are checked even where they go unused."""
    for mode in per_axis("mode", arguments["mode"], len(axes)):
        border_of(mode)
    return list(zip(axes, *(per_axis(name, value, len(axes)) for name, value in arguments.items()), strict=True))


@public
def gaussian_filter(
    input: Any,
    sigma: Any,
    order: Any = 0,
    output: Any = None,
    mode: Any = "reflect",
    cval: float = 0.0,
    truncate: float = 4.0,
    *,
    radius: Any = None,
    axes: Any = None,
) -> Any:
    """A Gaussian blur, as `scipy.ndimage.gaussian_filter`. `sigma`, `order`, `mode` and `radius` may differ by axis."""
    recipe = Recipe(input, output, cval)
    each = _each_axis(recipe.axes(axes), sigma=sigma, order=order, mode=mode, radius=radius)
    for axis, its_sigma, its_order, its_mode, its_radius in each:
        if not 0 <= real("sigma", its_sigma) <= _NO_BLUR:
            recipe.add(_gaussian(its_sigma, its_order, truncate, its_radius), [axis], [its_mode], [0])
    return recipe


@public
def uniform_filter(
    input: Any,
    size: Any = 3,
    output: Any = None,
    mode: Any = "reflect",
    cval: float = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Any:
    """The mean over a box, as `scipy.ndimage.uniform_filter`. `size`, `mode` and `origin` may differ by axis."""
    recipe = Recipe(input, output, cval)
    for axis, its_size, its_mode, its_origin in _each_axis(recipe.axes(axes), size=size, mode=mode, origin=origin):
        if not 0 <= real("size", its_size) <= MAX_TAPS:
            raise InvalidProblem(f"size is {size!r}; it must be from 0 to {MAX_TAPS}")
        if (taps := int(its_size)) > 1:
            recipe.add(np.full(taps, 1 / taps), [axis], [its_mode], [its_origin])
    return recipe


@public
def sobel(input: Any, axis: int = -1, output: Any = None, mode: Any = "reflect", cval: float = 0.0) -> Any:
    """The difference along `axis`, smoothed along all the others, as `scipy.ndimage.sobel`."""
    recipe = Recipe(input, output, cval)
    along = recipe.axis(axis)
    for each, its_mode in sorted(_each_axis(recipe.axes(None), mode=mode), key=lambda entry: entry[0] != along):
        recipe.add((-1, 0, 1) if each == along else (1, 2, 1), [each], [its_mode], [0])
    return recipe


@public
def laplace(input: Any, output: Any = None, mode: Any = "reflect", cval: float = 0.0, *, axes: Any = None) -> Any:
    """The sum of the second differences along the axes, as `scipy.ndimage.laplace`."""
    recipe = Recipe(input, output, cval, summed=True)
    each = sorted(_each_axis(recipe.axes(axes), mode=mode))
    while each:
        taken = 1 if len(each) == 1 or recipe.truncates_fractions() else 2
        its_axes, modes = zip(*each[-taken:], strict=True)
        recipe.add(_CROSS if taken == 2 else _SECOND_DIFFERENCE, its_axes, modes, [0] * taken, skips_zeros=True)
        del each[-taken:]
    return recipe
