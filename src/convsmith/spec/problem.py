"""A convolution, fully described: all that a kernel may be specialised on, and all that tuning depends on.

The letters are those of cuDNN. The input is N x C x H x W, the weight K x C x R x S and the result N x K x P x Q.
Here, as in the kernels, C and K count the channels of one group.

The gradient of an input (dgrad) is stated as the convolution that it is: of the result's gradient, spread out by the
stride, with the weight reversed and its first two axes swapped.
"""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

from convsmith.spec.dtype import DType
from convsmith.spec.epilogue import Epilogue
from convsmith.spec.tensor import TensorSpec

PADDING_MODES = ("zeros", "reflect", "replicate", "circular")

# A call's arrays are numbered in this order, the epilogue's operands last.
INPUT, WEIGHT, OUTPUT, FIRST_OPERAND = range(4)
DIRECTIONS = ("fprop", "dgrad", "wgrad")


@dataclass(frozen=True)
class Axis:
    """How the window moves along the height or the width. Negative padding crops.

    The inputs of a transposed convolution lie `spread` apart, and its stride is one. Its outputs then fall into phases,
    by their remainder: each phase is a plain convolution with some of the taps.
    """

    size: int
    taps: int
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0
    spread: int = 1

    @property
    def extent(self) -> int:
        """From the window's first input to its last, inclusive."""
        return (self.taps - 1) * self.dilation + 1

    @property
    def padded(self) -> int:
        return self.before + (self.size - 1) * self.spread + 1 + self.after

    @property
    def outputs(self) -> int:
        return (self.padded - self.extent) // self.stride + 1

    def with_outputs(self, count: int) -> "Axis":
        return replace(self, after=self.after + (count - 1) * self.stride + self.extent - self.padded)

    def transposed(self, outputs: int) -> "Axis":
        """From so many of this axis's outputs back to its inputs."""
        spread = self.stride if outputs > 1 else 1
        axis = Axis(outputs, self.taps, 1, self.dilation, self.extent - 1 - self.before, 0, spread)
        return axis.with_outputs(self.size)

    @property
    def phases(self) -> int:
        return min(self.spread, self.outputs)

    @property
    def tap_step(self) -> int:
        """Between the taps of one phase."""
        return self.spread // math.gcd(self.spread, self.dilation)

    @property
    def tap_inverse(self) -> int:
        """What turns a distance, in units of the spread's and dilation's common divisor, into a count of taps."""
        return pow(self.dilation * self.tap_step // self.spread, -1, self.tap_step)

    def taps_of(self, phase: int) -> range:
        """Those that meet an input, and not a gap between two."""
        units, missed = divmod(self.before - phase, self.spread // self.tap_step)
        return range(self.taps if missed else units * self.tap_inverse % self.tap_step, self.taps, self.tap_step)

    def lead_of(self, phase: int) -> int:
        """The padding ahead of its own convolution."""
        return (self.before - phase - self.taps_of(phase).start * self.dilation) // self.spread

    @property
    def sweep(self) -> "Axis":
        """The plain axis that holds each phase: it has the most outputs, taps and padding of any."""
        if self.spread == 1:
            return self
        taps, dilation = -(-self.taps // self.tap_step), self.dilation * self.tap_step // self.spread
        return Axis(self.size, taps, 1, dilation, self.before // self.spread).with_outputs(
            -(-self.outputs // self.spread)
        )


@dataclass(frozen=True)
class ConvProblem:
    """Every tensor has rank 4, with its axes in the order above whatever their order in memory.

    The groups of a weight follow each other along its filters, or else, if it has only K of those, along its channels.
    """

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
    # A dgrad. A padding mode then describes the result: what falls on its padding is added to what that stands in for.
    transposed: bool = False
    precision: str = "full"  # a permission, which suits the input's type
    padding_value: int = 0  # what the mode "zeros" pads an 8-bit integer input with: its zero point

    def __hash__(self) -> int:
        return hash((self.input.shape, self.weight.shape, self.input.strides))  # the cost model asks very often

    def __str__(self) -> str:
        image, filters = ("x".join(map(str, tensor.shape)) for tensor in (self.input, self.weight))
        if self.transposed:
            shape = (self.input.shape[1], self.k, *self.weight.shape[2:])
            return f"{image} * transposed {'x'.join(map(str, shape))} {self.input.dtype}"
        return f"{image} * {filters} {self.input.dtype}"

    @property
    def direction(self) -> str:
        return "dgrad" if self.transposed else "fprop"

    @property
    def tensors(self) -> tuple[TensorSpec, ...]:
        return (self.input, self.weight, self.output, *self.operands)

    @property
    def sum_type(self) -> DType:
        return DType.int32 if self.input.dtype.is_integer else self.input.dtype.sum_type

    @property
    def real_type(self) -> DType:
        """That of the epilogue's numbers, and of its steps that are not whole."""
        return self.sum_type.sum_type

    @cached_property
    def whole_steps(self) -> frozenset[int]:
        """The steps of the epilogue that are computed in int32."""
        integers = [index for index, operand in enumerate(self.operands) if self.takes_whole(operand)]
        return self.epilogue.whole_steps(integers) if self.sum_type.is_integer else frozenset()

    def takes_whole(self, operand: TensorSpec) -> bool:
        return self.sum_type.is_integer and operand.dtype in (DType.int8, DType.uint8, DType.int32)

    @property
    def saturates(self) -> bool:
        """Whether an integer result is rounded and saturated; if not, it is truncated and wraps."""
        return True

    @cached_property
    def c(self) -> int:
        return self.input.shape[1] // self.groups

    @cached_property
    def k(self) -> int:
        return self.output.shape[1] // self.groups

    @property
    def groups_along_channels(self) -> bool:
        return self.groups > 1 and self.weight.shape[:2] == (self.k, self.input.shape[1])

    @cached_property
    def sweeps(self) -> tuple[Axis, Axis]:
        return self.height.sweep, self.width.sweep

    @property
    def phased(self) -> bool:
        return self.height.spread > 1 or self.width.spread > 1

    @cached_property
    def phases(self) -> int:
        return self.height.phases * self.width.phases

    @cached_property
    def taps(self) -> int:
        """Of the phase that has most."""
        return self.sweeps[0].taps * self.sweeps[1].taps

    @cached_property
    def busy(self) -> float:
        """The taps of a phase, on average, relative to that."""
        height, width = self.height, self.width
        return height.taps * width.taps / (height.spread * width.spread * self.taps) if self.phased else 1

    @cached_property
    def pixels(self) -> int:
        """The rows of the implicit GEMM, in each phase."""
        return self.input.shape[0] * self.sweeps[0].outputs * self.sweeps[1].outputs

    @cached_property
    def terms(self) -> int:
        """The length of the longest sum."""
        return self.taps * self.c

    @property
    def largest_sum(self) -> float:
        """For integers: the magnitude that no sum can pass."""
        return self.terms * math.prod(max(map(abs, tensor.dtype.limits)) for tensor in (self.input, self.weight))

    @property
    def padded(self) -> bool:
        return self.phased or any(axis.before or axis.after for axis in (self.height, self.width))

    @property
    def flops(self) -> int:
        return round(2 * self.output.size * self.terms * self.busy)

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


@dataclass(frozen=True)
class WgradProblem(ConvProblem):
    """A weight's gradient. In the weight's place stands the result's gradient, and the output is K x C x R x S.

    The axes, the letters and the counts are those of the forward convolution.
    """

    __hash__ = ConvProblem.__hash__

    def __str__(self) -> str:
        image, filters = ("x".join(map(str, tensor.shape)) for tensor in (self.input, self.output))
        return f"the weight's gradient in {image} * {filters} {self.input.dtype}"

    @property
    def direction(self) -> str:
        return "wgrad"

    @cached_property
    def k(self) -> int:
        return self.weight.shape[1] // self.groups

    @property
    def groups_along_channels(self) -> bool:
        return False

    @property
    def flops(self) -> int:
        return 2 * self.output.size * self.pixels
