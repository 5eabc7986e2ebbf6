"""One direction of one layer, on PyTorch tensors of known shapes: what the eager and the traced paths both launch."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from convsmith.ops import call_cache
from convsmith.ops.directions import DERIVATIVES
from convsmith.ops.launch import launch
from convsmith.ops.trace_epilogue import IDENTITY
from convsmith.runtime.arrays import library_of
from convsmith.runtime.arrays.library import Shortcut
from convsmith.runtime.arrays.torch_tensors import described_together
from convsmith.settings import Options

_TORCH = library_of(torch.empty(0), "a tensor")


class Layer(NamedTuple):
    """The forward convolution, in two or three dimensions. These are the first fields of Settings."""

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
    """Its identity stands for all its fields in the table of prepared calls, which is quicker to hash."""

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
            derived = []
            for own, (operator, a, b) in zip((first, second), DERIVATIVES[self.operator], strict=True):
                call = Call(self.layer, self.options, operator, own.dtype, own.shape, own.stride(), self.is_kept)
                derived.append((call, a, b))
            self._derived = derived
        return self._derived

    def launch(self, first: Tensor, second: Tensor, bias: Tensor | None = None) -> Any:
        signature, addresses = described_together(first, second, bias)
        if shortcut := call_cache.shortcuts.get(key := (self.options, self, signature)):
            return shortcut(addresses, _TORCH.current_stream(first))
        settings = (*self.layer, self.dtype, self.operator, tuple(self.size), self.like)
        arrays = [first, second] if bias is None else [first, second, bias]
        return launch(self.options, None, settings, _TORCH, arrays, IDENTITY, None, key if self.is_kept else None)

    def settled(self, first: Tensor, second: Tensor, bias: Tensor | None = None) -> Shortcut | None:
        """What `launch` has just used for these, if it would go on using that."""
        return call_cache.shortcuts.get((self.options, self, described_together(first, second, bias)[0]))
