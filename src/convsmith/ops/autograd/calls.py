"""One direction of one layer, on PyTorch tensors of known shapes: what the eager and the traced paths both launch."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from convsmith.ops import prepared
from convsmith.ops.directions import CONVOLUTION, INPUT_GRADIENT, WEIGHT_GRADIENT
from convsmith.ops.launch import launch
from convsmith.ops.tracing import IDENTITY
from convsmith.runtime.arrays import library_of
from convsmith.settings import Options
from convsmith.spec.problem import OUTPUT

_TORCH = library_of(torch.empty(0), "a tensor")
FIRST, SECOND, GRADIENT = range(3)
# For each operator, how the gradient of each of its operands comes about: by which operator, and from what.
DERIVATIVES = {
    CONVOLUTION: ((INPUT_GRADIENT, GRADIENT, SECOND), (WEIGHT_GRADIENT, FIRST, GRADIENT)),
    INPUT_GRADIENT: ((CONVOLUTION, GRADIENT, SECOND), (WEIGHT_GRADIENT, GRADIENT, FIRST)),
    WEIGHT_GRADIENT: ((INPUT_GRADIENT, SECOND, GRADIENT), (CONVOLUTION, FIRST, GRADIENT)),
}


class Layer(NamedTuple):
    """The forward convolution, on N x C x H x W. These are the first fields of Settings."""

    dims: int
    stride: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    dilation: tuple[int, ...]
    groups: int
    padding_mode: str
    layout: str
    flip: bool
    precision: str


@dataclass(eq=False, slots=True)
class Call:
    """It serves operands of one set of shapes, types and devices, so a warm launch need not look at those."""

    layer: Layer
    options: Options
    operator: str
    # The result
    dtype: torch.dtype
    size: tuple[int, ...]
    like: tuple[int, ...]  # strides for it to follow
    is_kept: bool = True  # for later calls, so that it is worth a place in the table of prepared ones
    _derived: list[tuple["Call", int, int]] = field(default_factory=list)

    def derived(self, first: Tensor, second: Tensor) -> list[tuple["Call", int, int]]:
        """As DERIVATIVES. Each gradient has its operand's type, and lies in memory as that does."""
        if not self._derived:
            self._derived = [
                (
                    replace(self, operator=operator, dtype=own.dtype, size=own.shape, like=own.stride(), _derived=[]),
                    a,
                    b,
                )
                for own, (operator, a, b) in zip((first, second), DERIVATIVES[self.operator], strict=True)
            ]
        return self._derived

    def launch(self, first: Tensor, second: Tensor, bias: Tensor | None = None) -> Any:
        addresses = [first.data_ptr(), second.data_ptr()]
        how = (first.stride(), second.stride(), addresses[0] & 15, addresses[1] & 15, first.is_neg(), second.is_neg())
        if bias is not None:
            addresses.append(bias.data_ptr())
            how += (bias.stride(), addresses[2] & 15, bias.is_neg())  # type: ignore[assignment]
        if ready := prepared.find(key := (self.options, self, how)):
            return ready.launch(addresses, OUTPUT, None, (), _TORCH.current_stream(first), None, [])
        settings = (*self.layer, self.dtype, self.operator, tuple(self.size), self.like)
        arrays = [first, second] if bias is None else [first, second, bias]
        return launch(self.options, None, settings, _TORCH, arrays, IDENTITY, None, key if self.is_kept else None)
