"""Maps between a caller's axes (any layout, 1-D or 2-D, batched or not) and a problem's N, C, H and W."""

from dataclasses import dataclass, replace
from typing import Any

from convsmith.errors import InvalidProblem
from convsmith.spec.tensor import CHANNELS_FIRST, CHANNELS_LAST, TensorSpec

_LAYOUTS = {"NCHW": CHANNELS_FIRST, "NHWC": CHANNELS_LAST}
_LAYOUTS_1D = _LAYOUTS | {"NCW": CHANNELS_FIRST, "NWC": CHANNELS_LAST}
_BATCH, _CHANNEL, _HEIGHT, _WIDTH = CHANNELS_FIRST


@dataclass(frozen=True)
class Layout:
    """`axes` says which of a problem's axes each of the caller's is."""

    axes: tuple[int, ...]

    @classmethod
    def named(cls, name: Any, dims: int) -> "Layout":
        known = _LAYOUTS if dims == 2 else _LAYOUTS_1D
        if name not in known:
            raise InvalidProblem(f"layout is {name!r}; it must be one of {', '.join(map(repr, known))}")
        return cls(tuple(axis for axis in known[name] if dims == 2 or axis != _HEIGHT))

    def unbatched(self) -> "Layout":
        return Layout(self.axes[1:])

    def letters(self, alphabet: str) -> str:
        return " x ".join(alphabet[axis] for axis in self.axes)

    def to_problem(self, spec: TensorSpec) -> TensorSpec:
        """An axis that the caller lacks gets length one, and the stride that a dense array would give it."""
        found = dict(zip(self.axes, zip(spec.shape, spec.strides, strict=True), strict=True))
        found.setdefault(_HEIGHT, (1, found[_WIDTH][0] * found[_WIDTH][1]))
        found.setdefault(_BATCH, (1, max(size * stride for size, stride in found.values())))
        shape, strides = zip(*(found[axis] for axis in CHANNELS_FIRST), strict=True)
        return replace(spec, shape=shape, strides=strides)

    def to_caller(self, spec: TensorSpec) -> TensorSpec:
        return spec.permuted(self.axes)

    def result_order(self, *operands: TensorSpec) -> tuple[int, ...]:
        """Channels-last if either operand is. Where sizes of one hide the order, the layout's name decides."""
        if any(_lies_in(CHANNELS_LAST, operand) for operand in operands):
            return CHANNELS_LAST
        ambiguous = any(operand.shape[1:] == (1, 1, 1) for operand in operands)
        return CHANNELS_LAST if ambiguous and self.axes[-1] == _CHANNEL else CHANNELS_FIRST


def _lies_in(order: tuple[int, ...], spec: TensorSpec) -> bool:
    """Whether each axis steps over all the axes inside it. Like PyTorch, this heeds strides on axes of length one."""
    inside = 1
    for axis in reversed(order):
        if abs(spec.strides[axis]) < inside or (axis == _BATCH and inside == abs(spec.strides[order[-1]])):
            return False
        inside = abs(spec.strides[axis]) * max(spec.shape[axis], 1)
    return True
