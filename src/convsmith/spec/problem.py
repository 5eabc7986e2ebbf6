"""A forward convolution, fully described: all that a kernel may be specialised on, and all that tuning depends on.

The letters are those of cuDNN. The input is N x C x H x W, the weight K x C x R x S and the result N x K x P x Q.
Here, as in the kernels, C and K count the channels of one group.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

from convsmith.spec.dtype import DType
from convsmith.spec.epilogue import Epilogue
from convsmith.spec.tensor import TensorSpec

PADDING_MODES = ("zeros", "reflect", "replicate", "circular")

# A call's arrays are numbered in this order, the epilogue's operands last.
INPUT, WEIGHT, OUTPUT, FIRST_OPERAND = range(4)


@dataclass(frozen=True)
class Axis:
    """How the window moves along the height or the width."""

    size: int
    taps: int
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def extent(self) -> int:
        """From the window's first input to its last, inclusive."""
        return (self.taps - 1) * self.dilation + 1

    @property
    def padded(self) -> int:
        return self.before + self.size + self.after

    @property
    def outputs(self) -> int:
        return (self.padded - self.extent) // self.stride + 1


@dataclass(frozen=True)
class ConvProblem:
    """Every tensor has rank 4, with its axes in the order above whatever their order in memory."""

    input: TensorSpec
    weight: TensorSpec
    output: TensorSpec
    height: Axis
    width: Axis
    groups: int = 1
    padding_mode: str = "zeros"
    flip: bool = False
    epilogue: Epilogue = field(default_factory=Epilogue)
    operands: tuple[TensorSpec, ...] = ()  # broadcast to the shape of the output
    # As in a network: no launch writes the weight, so it may be read early, and those ahead leave the rest in L2.
    fixed_weight: bool = False

    def __hash__(self) -> int:
        return hash((self.input.shape, self.weight.shape, self.input.strides))  # the cost model asks very often

    def __str__(self) -> str:
        image, filters = ("x".join(map(str, tensor.shape)) for tensor in (self.input, self.weight))
        return f"{image} * {filters} {self.input.dtype}"

    @property
    def tensors(self) -> tuple[TensorSpec, ...]:
        return (self.input, self.weight, self.output, *self.operands)

    @property
    def sum_type(self) -> DType:
        return self.input.dtype.sum_type

    @cached_property
    def c(self) -> int:
        return self.weight.shape[1]

    @cached_property
    def k(self) -> int:
        return self.output.shape[1] // self.groups

    @cached_property
    def taps(self) -> int:
        return self.height.taps * self.width.taps

    @cached_property
    def pixels(self) -> int:
        """The rows of the implicit GEMM."""
        return self.input.shape[0] * self.height.outputs * self.width.outputs

    @cached_property
    def terms(self) -> int:
        """The length of each sum."""
        return self.taps * self.c

    @property
    def padded(self) -> bool:
        return any(axis.before or axis.after for axis in (self.height, self.width))

    @property
    def flops(self) -> int:
        return 2 * self.output.size * self.terms

    @cached_property
    def traffic_bytes(self) -> int:
        """What must cross device memory. A stride wider than the filter skips part of the input."""
        images, channels = self.input.shape[:2]
        rows, columns = (min(axis.size, axis.outputs * axis.taps) for axis in (self.height, self.width))
        read = images * channels * rows * columns * self.input.dtype.size_bytes
        return read + sum(tensor.distinct_bytes for tensor in self.tensors[WEIGHT:])

    def compacted(self) -> Self:
        """The same convolution on gapless copies of its arrays."""
        input, weight, output, *operands = (
            t.compacted() for t in (self.input, self.weight, self.output, *self.operands)
        )
        return replace(self, input=input, weight=weight, output=output, operands=tuple(operands))
