"""An image filter's arguments, checked: which weights slide along which axes, and in what order."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from convsmith.errors import InvalidProblem, Unsupported
from convsmith.ops.geometry import INTEGER_LIMIT
from convsmith.runtime.arrays import library_of
from convsmith.runtime.arrays.symbol import Symbol
from convsmith.runtime.memory import view_at
from convsmith.spec.dtype import ALL_TYPES, IMAGE_TYPES, DType, dtype_name

# SciPy's names, and ours.
BORDERS = {
    "reflect": "symmetric",
    "constant": "zeros",
    "nearest": "replicate",
    "mirror": "reflect",
    "wrap": "circular",
    "grid-mirror": "symmetric",
    "grid-constant": "zeros",
    "grid-wrap": "circular",
}
MAX_TAPS = 2**20


class Sweep(NamedTuple):
    """Weights along one axis of the input."""

    axis: int
    taps: int
    before: int
    border: str
    weights_axis: int


class Window(NamedTuple):
    """One set of weights, without their values."""

    sweeps: tuple[Sweep, ...]  # at most three
    on_gpu: bool = False
    flip: bool = False  # for weights on a GPU; those on the host are reversed here
    skips_zeros: bool = False


@dataclass(eq=False)
class Recipe:
    """Each window filters the result of the one before; or if `summed`, each filters the input and they are added."""

    input: Any
    output: Any
    cval: Any
    summed: bool = False
    truncates_between: bool = True  # to an integer result's type
    windows: list[Window] = field(default_factory=list)
    weights: list[Any] = field(default_factory=list)  # each a float64 array, or the caller's array on a GPU
    scalars: dict[tuple[DType, DType], tuple[DType, list[float]]] = field(
        default_factory=dict
    )  # those worked out so far

    def __post_init__(self) -> None:
        if isinstance(self.input, list | tuple | Number):
            self.input = _from_list("input", self.input)
        self.cval = real("cval", self.cval)
        self.rank = len(shape_of(self.input, "input"))

    def axis(self, value: Any, argument: str = "axis") -> int:
        if not -self.rank <= (axis := whole(argument, value)) < self.rank:
            raise InvalidProblem(f"{argument} is {value!r}, but input has {self.rank} axes")
        return axis % self.rank

    def axes(self, given: Any) -> list[int]:
        if given is None:
            return list(range(self.rank))
        axes = [self.axis(axis, "an entry of axes") for axis in (given if _is_sequence(given) else [given])]
        if len(set(axes)) < len(axes):
            raise InvalidProblem(f"axes is {given!r}; it must name no axis twice")
        return axes

    def truncates_fractions(self) -> bool:
        """Whether the result is of an integer type, while the values filtered may not be whole."""
        source = dtype_name(getattr(self.input, "dtype", None))
        result = named_type(self.output) or dtype_name(getattr(self.output, "dtype", source))
        is_whole = [name == "bool" or "int" in name for name in (source, result)]
        return is_whole[1] and (not is_whole[0] or self.cval % 1 != 0)

    def add(
        self,
        weights: Any,
        axes: Sequence[int],
        modes: Sequence[Any],
        origins: Sequence[Any],
        *,
        flip: bool = False,
        skips_zeros: bool = False,
        argument: str = "weights",
    ) -> None:
        """The weights have one axis for each of `axes`."""
        weights = _located(argument, weights)
        on_gpu, shape = not isinstance(weights, np.ndarray), shape_of(weights, argument)
        if len(shape) != len(axes) or 0 in shape:
            raise InvalidProblem(f"{argument} has shape {shape}; it must have {len(axes)} axes, and not be empty")
        if np.prod(shape) > MAX_TAPS or sum(taps > 1 for taps in shape) > 3:
            raise Unsupported(
                f"{argument} has shape {shape}; weights may extend over three axes at most, and number up to "
                f"{MAX_TAPS}. If they are separable, filter a few axes at a time"
            )
        sweeps = [
            Sweep(axis, taps, _before(origin, taps, flip), border_of(mode), index)
            for index, (axis, taps, mode, origin) in enumerate(zip(axes, shape, modes, origins, strict=True))
        ]
        if not on_gpu:
            weights = np.flip(weights) if flip else weights
            if skips_zeros:  # SciPy's threshold
                weights = np.where(np.abs(weights) <= np.finfo(np.float64).eps, 0, weights)
                skips_zeros = not weights.all()
        kept = [sweep for sweep in sweeps if sweep.taps > 1] or sweeps[-1:]
        self.windows.append(Window(tuple(kept), on_gpu, flip and on_gpu, skips_zeros))
        self.weights.append(weights)


def named_type(output: Any) -> str | None:
    """If `output` names a type."""
    if isinstance(output, str) and output not in map(str, IMAGE_TYPES):
        try:
            output = np.dtype(output)
        except TypeError:
            return str(output)
    named = isinstance(output, str | type | np.dtype) or type(output).__name__ == "dtype"
    return dtype_name(output) if named else None


def shape_of(array: Any, argument: str) -> tuple[int, ...]:
    if type(array) is np.ndarray:
        return tuple(array.shape)
    library = library_of(array, argument)
    if hasattr(array, "shape"):
        return tuple(array.shape)
    return library.interpret(library.describe(array, 0, [])[0], argument, ALL_TYPES).spec.shape


def _from_list(argument: str, values: Any) -> NDArray[Any]:
    try:
        array = np.asarray(values)
    except (TypeError, ValueError) as error:
        raise InvalidProblem(f"{argument} is not a table of numbers: {error}") from None
    if array.dtype.kind not in "biufV":
        raise InvalidProblem(f"{argument} has type {array.dtype}; it must hold real numbers")
    return array


def _located(argument: str, weights: Any) -> Any:
    """Weights in host memory as a float64 array; others as they are."""
    if isinstance(weights, Symbol):
        return weights
    if type(weights) is np.ndarray or isinstance(weights, list | tuple | range | Number):
        return _from_list(argument, weights).astype(np.float64)
    library = library_of(weights, argument)
    held: list[Any] = []
    signature, address = library.describe(weights, library.current_stream(weights), held)
    info = library.interpret(signature, argument, ALL_TYPES)
    if info.gpu is not None:
        return weights
    return view_at(address, info.spec).astype(np.float64) if info.spec.size else np.empty(info.spec.shape)


def _before(origin: Any, taps: int, flip: bool) -> int:
    """How many taps come before the output's own pixel."""
    if not 0 <= (before := taps // 2 + whole("origin", origin)) < taps:
        raise InvalidProblem(
            f"origin is {origin!r}; for {taps} taps it must be from {-(taps // 2)} to {(taps - 1) // 2}"
        )
    return taps - 1 - before if flip else before


def border_of(mode: Any) -> str:
    if not isinstance(mode, str) or mode not in BORDERS:
        raise InvalidProblem(f"mode is {mode!r}; it must be one of {', '.join(map(repr, BORDERS))}")
    return BORDERS[mode]


def _is_sequence(value: Any) -> bool:
    return not isinstance(value, str) and np.iterable(value)


def per_axis(argument: str, value: Any, count: int) -> list[Any]:
    values = list(value) if _is_sequence(value) else [value] * count
    if len(values) != count:
        raise InvalidProblem(f"{argument} is {value!r}; it must be one value, or {count}: one for each filtered axis")
    return values


def whole(argument: str, value: Any, least: int = -INTEGER_LIMIT) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise InvalidProblem(f"{argument} is {value!r}; it must be an integer") from None
    if number < least:
        raise InvalidProblem(f"{argument} is {value!r}; it must be at least {least}")
    return number


def real(argument: str, value: Any) -> float:
    try:
        if not isinstance(value, str | bytes | complex):
            return float(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise InvalidProblem(f"{argument} is {value!r}; it must be a real number")
