"""A convolution, fully described: all that a kernel may be specialised on, and all that tuning depends on.

The letters are those of cuDNN. The input is N x C x H x W, the weight K x C x R x S and the result N x K x P x Q.
Here, as in the kernels, C and K count the channels of one group.

The gradient of an input (dgrad) is stated as the convolution that it is: of the result's gradient, spread out by the
stride, with the weight reversed and its first two axes swapped.
"""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

from convsmith.spec.dtype import DType
from convsmith.spec.epilogue import EpilogueSpec
from convsmith.spec.expression import Expression
from convsmith.spec.tensor import TensorSpec

PADDING_MODES = ("zeros", "reflect", "replicate", "circular")

# A call's tensors are numbered in this order, the epilogue's operands last. The second is the weight, or for wgrad the
# gradient of the forward result.
INPUT, SECOND, OUTPUT, FIRST_OPERAND = range(4)
WEIGHT = GRADIENT = SECOND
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
    """What the three directions share. Every tensor has rank 4, with its axes in the order above.

    The two factors are the input and a second tensor, which each subclass names. `output` is whatever it writes.
    """

    input: TensorSpec
    output: TensorSpec
    height: Axis
    width: Axis
    groups: int = 1
    padding_mode: str = "zeros"
    flip: bool = False
    epilogue: Expression = field(default_factory=Expression)
    operands: tuple[TensorSpec, ...] = ()  # broadcast to the shape of the output
    # As in a network: no launch writes the weight, so it may be read early, and those ahead leave the rest in L2.
    fixed_weight: bool = False
    # A dgrad. A padding mode then describes the result: what falls on its padding is added to what that stands in for.
    transposed: bool = False
    precision: str = "full"  # a permission, which suits the input's type
    padding_value: int = 0  # what the mode "zeros" pads an 8-bit integer input with: its zero point
    open_sizes: object = None  # if sizes are expressions: a token that keeps caches from confusing it with their values

    def __hash__(self) -> int:
        return hash((self.input.shape, self.output.shape, self.input.strides))  # the cost model asks very often

    @property
    def kind(self) -> str:
        return self.direction

    @property
    @abstractmethod
    def direction(self) -> str: ...

    @property
    @abstractmethod
    def second(self) -> TensorSpec:
        """The factor that is not the input."""

    @property
    @abstractmethod
    def k(self) -> int:
        """The filters of one group."""

    @property
    @abstractmethod
    def flops(self) -> int: ...

    @abstractmethod
    def with_tensors(self, tensors: Sequence[TensorSpec]) -> Self: ...

    def with_tensor(self, index: int, tensor: TensorSpec) -> Self:
        return self.with_tensors([tensor if i == index else each for i, each in enumerate(self.tensors)])

    @property
    def tensors(self) -> tuple[TensorSpec, ...]:
        return (self.input, self.second, self.output, *self.operands)

    @property
    def written(self) -> tuple[int, ...]:
        return (OUTPUT,)

    @property
    def cold(self) -> tuple[int, ...]:
        return (WEIGHT,) if self.fixed_weight else tuple(range(len(self.tensors)))

    @property
    def has_work(self) -> bool:
        return self.pixels > 0

    def subject(self) -> dict[str, Any]:
        axes = (self.height, self.width)
        optional = {
            "spread": self.phased and [axis.spread for axis in axes],
            "fixed_weight": self.fixed_weight,
            "precision": self.precision != "full" and self.precision,
            "padding_value": self.padding_value,
        }
        return {
            "stride": [axis.stride for axis in axes],
            "dilation": [axis.dilation for axis in axes],
            "padding": [(axis.before, axis.after) for axis in axes],
            "padding_mode": self.padding_mode,
            "groups": self.groups,
            "flip": self.flip,
            "epilogue": self.epilogue.as_lists(),
            **{name: value for name, value in optional.items() if value},
        }

    @property
    def sum_type(self) -> DType:
        return DType.int32 if self.input.dtype.is_integer else self.input.dtype.sum_type

    @cached_property
    def epilogue_spec(self) -> EpilogueSpec:
        return EpilogueSpec(self.output, self.operands, self.epilogue, self.sum_type, self.saturates)

    @property
    def saturates(self) -> bool:
        """Whether an integer result is rounded and saturated; if not, it is truncated and wraps."""
        return True

    @cached_property
    def c(self) -> int:
        return self.input.shape[1] // self.groups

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
        return self.terms * math.prod(max(map(abs, tensor.dtype.limits)) for tensor in (self.input, self.second))

    @property
    def padded(self) -> bool:
        return self.phased or any(axis.before or axis.after for axis in (self.height, self.width))

    @cached_property
    def traffic_bytes(self) -> int:
        """What must cross device memory. A stride wider than the filter skips part of the input."""
        images, channels = self.input.shape[:2]
        rows, columns = (min(axis.size, axis.outputs * axis.taps) for axis in (self.height, self.width))
        read = images * channels * rows * columns * self.input.dtype.size_bytes
        return read + sum(tensor.distinct_bytes for tensor in self.tensors[SECOND:])


def _sides(tensor: TensorSpec) -> str:
    return "x".join(map(str, tensor.shape))


@dataclass(frozen=True)
class FpropProblem(ConvProblem):
    """A forward convolution, or with `transposed` a dgrad that is stated as one.

    The groups of a weight follow each other along its filters, or else, if it has only K of those, along its channels.
    """

    weight: TensorSpec = field(kw_only=True)

    __hash__ = ConvProblem.__hash__

    def __str__(self) -> str:
        if self.transposed:
            shape = (self.input.shape[1], self.k, *self.weight.shape[2:])
            return f"{_sides(self.input)} * transposed {'x'.join(map(str, shape))} {self.input.dtype}"
        return f"{_sides(self.input)} * {_sides(self.weight)} {self.input.dtype}"

    @property
    def direction(self) -> str:
        return "dgrad" if self.transposed else "fprop"

    @property
    def second(self) -> TensorSpec:
        return self.weight

    @cached_property
    def k(self) -> int:
        return self.output.shape[1] // self.groups

    @property
    def groups_along_channels(self) -> bool:
        return self.groups > 1 and self.weight.shape[:2] == (self.k, self.input.shape[1])

    @property
    def flops(self) -> int:
        return round(2 * self.output.size * self.terms * self.busy)

    def with_tensors(self, tensors: Sequence[TensorSpec]) -> Self:
        input, weight, output, *operands = tensors
        return replace(self, input=input, weight=weight, output=output, operands=tuple(operands))


@dataclass(frozen=True)
class WgradProblem(ConvProblem):
    """The gradient of a weight, K x C x R x S, from the input and the `gradient` of the forward result.

    The axes, the letters and the counts are those of the forward convolution.
    """

    gradient: TensorSpec = field(kw_only=True)

    __hash__ = ConvProblem.__hash__

    def __str__(self) -> str:
        return f"the weight's gradient in {_sides(self.input)} * {_sides(self.output)} {self.input.dtype}"

    @property
    def direction(self) -> str:
        return "wgrad"

    @property
    def second(self) -> TensorSpec:
        return self.gradient

    @cached_property
    def k(self) -> int:
        return self.gradient.shape[1] // self.groups

    @property
    def flops(self) -> int:
        return 2 * self.output.size * self.pixels

    def with_tensors(self, tensors: Sequence[TensorSpec]) -> Self:
        input, gradient, output, *operands = tensors
        return replace(self, input=input, gradient=gradient, output=output, operands=tuple(operands))
