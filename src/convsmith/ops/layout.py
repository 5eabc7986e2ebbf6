"""Maps between a caller's axes (any layout, batched or not) and a problem's: N, C, any D, H and W."""

from dataclasses import dataclass, replace
from typing import Any

from convsmith.errors import InvalidProblem
from convsmith.spec.tensor import TensorSpec, channels_last

# For each number of dimensions: whether a layout's name puts the channels last.
_NAMES = {
    1: {"NCHW": False, "NHWC": True, "NCW": False, "NWC": True},
    2: {"NCHW": False, "NHWC": True},
    3: {"NCDHW": False, "NDHWC": True},
}
_BATCH, _CHANNEL, _HEIGHT, _WIDTH = range(4)


def plain_layout(dims: int) -> str:
    """The name of the layout that is PyTorch's."""
    return next(iter(_NAMES[dims]))


@dataclass(frozen=True)
class Layout:
    """`axes` says which of a problem's axes each of the caller's is."""

    axes: tuple[int, ...]

    @classmethod
    def named(cls, name: Any, dims: int) -> "Layout":
        if name not in (known := _NAMES[dims]):
            raise InvalidProblem(f"layout is {name!r}; it must be one of {', '.join(map(repr, known))}")
        rank = 2 + max(dims, 2)
        order = channels_last(rank) if known[name] else range(rank)
        return cls(tuple(axis for axis in order if dims > 1 or axis != _HEIGHT))

    @property
    def rank(self) -> int:
        """Of the problem's tensors."""
        return max(self.axes) + 1

    def unbatched(self) -> "Layout":
        return Layout(self.axes[1:])

    def letters(self, alphabet: str) -> str:
        """The alphabet has a letter for the depth, whether or not there is one."""
        own = alphabet if self.rank == len(alphabet) else alphabet[:2] + alphabet[3:]
        return " x ".join(own[axis] for axis in self.axes)

    def to_problem(self, spec: TensorSpec) -> TensorSpec:
        """An axis that the caller lacks gets length one, and the stride that a dense array would give it."""
        found = dict(zip(self.axes, zip(spec.shape, spec.strides, strict=True), strict=True))
        found.setdefault(_HEIGHT, (1, found[_WIDTH][0] * found[_WIDTH][1]))
        found.setdefault(_BATCH, (1, max(size * stride for size, stride in found.values())))
        shape, strides = zip(*(found[axis] for axis in range(self.rank)), strict=True)
        return replace(spec, shape=shape, strides=strides)

    def to_caller(self, spec: TensorSpec) -> TensorSpec:
        return spec.permuted(self.axes)

    def result_order(self, *operands: TensorSpec) -> tuple[int, ...]:
        """Channels-last if either operand is. Where sizes of one hide the order, the layout's name decides."""
        last = channels_last(self.rank)
        if any(_lies_in(last, operand) for operand in operands):
            return last
        ambiguous = any(all(size == 1 for size in operand.shape[1:]) for operand in operands)
        return last if ambiguous and self.axes[-1] == _CHANNEL else tuple(range(self.rank))


def _lies_in(order: tuple[int, ...], spec: TensorSpec) -> bool:
    """Whether each axis steps over all the axes inside it. Like PyTorch, this heeds strides on axes of length one."""
    inside = 1
    for axis in reversed(order):
        if abs(spec.strides[axis]) < inside or (axis == _BATCH and inside == abs(spec.strides[order[-1]])):
            return False
        inside = abs(spec.strides[axis]) * max(spec.shape[axis], 1)
    return True
