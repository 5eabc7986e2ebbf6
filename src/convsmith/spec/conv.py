"""A convolution, fully described: all that a kernel may be specialised on, and all that tuning depends on.

The letters are those of cuDNN. The input is N x C x H x W, the weight K x C x R x S and the result N x K x P x Q.
In three dimensions each has a depth before its height: D, T and Z. A 1-D convolution has a height of one.
Here, as in the kernels, C and K count the channels of one group.

The gradient of an input (dgrad) is stated as the convolution that it is: of the result's gradient, dilated by the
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
from convsmith.spec.expression import LEAVES, Expression
from convsmith.spec.sizes import largest, least
from convsmith.spec.tensor import TensorSpec

PADDING_MODES = ("zeros", "reflect", "replicate", "circular")

# A call's tensors are numbered in this order, the epilogue's operands last. The second is the weight, or for wgrad the
# gradient of the forward result.
INPUT, SECOND, OUTPUT, FIRST_OPERAND = range(4)
WEIGHT = GRADIENT = SECOND
DIRECTIONS = ("fprop", "dgrad", "wgrad")


@dataclass(frozen=True)
class Axis:
    """How the window moves along the depth, the height or the width. Negative padding crops.

    A transposed convolution has a stride of one, and its inputs lie `input_dilation` apart. Its outputs then fall into
    phases, by their remainder modulo that. Each phase is a plain sub-convolution with some of the taps.
    """

    size: int
    taps: int
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0
    input_dilation: int = 1

    @property
    def extent(self) -> int:
        """From the window's first input to its last, inclusive."""
        return (self.taps - 1) * self.dilation + 1

    @property
    def padded(self) -> int:
        return self.before + (self.size - 1) * self.input_dilation + 1 + self.after

    @property
    def outputs(self) -> int:
        return (self.padded - self.extent) // self.stride + 1

    def with_outputs(self, count: int) -> "Axis":
        return replace(self, after=self.after + (count - 1) * self.stride + self.extent - self.padded)

    def transposed(self, outputs: int) -> "Axis":
        """From so many of this axis's outputs back to its inputs."""
        input_dilation = self.stride if largest(outputs) > 1 else 1
        axis = Axis(outputs, self.taps, 1, self.dilation, self.extent - 1 - self.before, 0, input_dilation)
        return axis.with_outputs(self.size)

    @property
    def phases(self) -> int:
        return min(self.input_dilation, self.outputs)

    @property
    def tap_step(self) -> int:
        """Between the taps of one phase."""
        return self.input_dilation // math.gcd(self.input_dilation, self.dilation)

    @property
    def tap_inverse(self) -> int:
        """The modular inverse that turns a distance, in units of the two dilations' GCD, into a count of taps."""
        return pow(self.dilation * self.tap_step // self.input_dilation, -1, self.tap_step)

    def taps_of(self, phase: int) -> range:
        """Those that meet an input, and not a gap between two."""
        units, missed = divmod(self.before - phase, self.input_dilation // self.tap_step)
        return range(self.taps if missed else units * self.tap_inverse % self.tap_step, self.taps, self.tap_step)

    def lead_of(self, phase: int) -> int:
        """The padding before this phase's sub-convolution."""
        return (self.before - phase - self.taps_of(phase).start * self.dilation) // self.input_dilation

    @property
    def sub_conv(self) -> "Axis":
        """A plain axis that covers every phase: it has the most outputs, taps and padding of any."""
        if self.input_dilation == 1:
            return self
        taps, dilation = -(-self.taps // self.tap_step), self.dilation * self.tap_step // self.input_dilation
        return Axis(self.size, taps, 1, dilation, self.before // self.input_dilation).with_outputs(
            -(-self.outputs // self.input_dilation)
        )


NO_AXIS = Axis(1, 1)


@dataclass(frozen=True)
class ConvProblem:
    """What the three directions share. Every tensor has two axes more than `axes`, in the order above.

    The two factors are the input and a second tensor, which each subclass names. `output` is whatever it writes.
    """

    input: TensorSpec
    output: TensorSpec
    axes: tuple[Axis, ...]  # the height and the width, after the depth if there is one
    groups: int = 1
    padding_mode: str = "zeros"
    flip: bool = False
    epilogue: Expression = field(default_factory=Expression)
    operands: tuple[TensorSpec, ...] = ()  # broadcast to the shape of the output
    # As in a network: no launch writes the weight, so it may be read early, and earlier launches leave the rest in L2.
    fixed_weight: bool = False
    # A dgrad. A padding mode then describes the result: what falls on its padding is added to what that stands in for.
    transposed: bool = False
    precision: str = "full"  # the math mode, which suits the input's type
    padding_value: int = 0  # what the mode "zeros" pads an 8-bit integer input with: its zero point
    known_scales: tuple[tuple[str, int], ...] = ()  # the epilogue's leaves that an engine knows never to be negative

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        """The cost model asks very often. It is of integers only, and so the same in every process."""
        counts = (len(self.operands), len(self.epilogue.instructions))
        return hash((self.input.shape, self.output.shape, self.input.strides, self.axes, counts))

    @property
    def kind(self) -> str:
        return f"{self.direction}3d" if self.has_depth else self.direction

    @property
    def has_depth(self) -> bool:
        return len(self.axes) == 3

    @property
    def depth(self) -> Axis:
        return self.axes[0] if self.has_depth else NO_AXIS

    @property
    def height(self) -> Axis:
        return self.axes[-2]

    @property
    def width(self) -> Axis:
        return self.axes[-1]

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

    @property
    def takes_pins(self) -> bool:
        return True

    def subject(self) -> dict[str, Any]:
        axes = self.axes
        optional = {
            "spread": self.phased and [axis.input_dilation for axis in axes],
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
    def accumulator_type(self) -> DType:
        return DType.int32 if self.input.dtype.is_integer else self.input.dtype.compute_type

    @cached_property
    def epilogue_spec(self) -> EpilogueSpec:
        return EpilogueSpec(self.output, self.operands, self.epilogue, self.accumulator_type, self.saturates)

    @property
    def commutes_with_maxima(self) -> bool:
        """A max pool may come before an epilogue that never decreases. Integer arithmetic may wrap, and so decrease."""
        integers = (self.epilogue.instructions[index].name for index in self.epilogue_spec.integer_instructions)
        return self.epilogue.never_decreases(self.known_scales) and set(integers) <= set(LEAVES)

    @property
    def saturates(self) -> bool:
        """Whether an integer result is rounded and saturated; if not, it is truncated and wraps."""
        return True

    @cached_property
    def c(self) -> int:
        return self.input.shape[1] // self.groups

    @cached_property
    def sub_convs(self) -> tuple[Axis, ...]:
        return tuple(axis.sub_conv for axis in self.axes)

    @cached_property
    def phased(self) -> bool:
        return any(axis.input_dilation > 1 for axis in self.axes)

    @cached_property
    def phases(self) -> int:
        return math.prod(axis.phases for axis in self.axes)

    @cached_property
    def taps(self) -> int:
        """The taps of the phase that has most."""
        return math.prod(axis.taps for axis in self.sub_convs)

    @cached_property
    def tap_fraction(self) -> float:
        """The average number of taps in a phase, as a fraction of `taps`."""
        if not self.phased:
            return 1
        all_taps = math.prod(axis.taps for axis in self.axes)
        return all_taps / (math.prod(axis.input_dilation for axis in self.axes) * self.taps)

    @cached_property
    def pixels(self) -> int:
        """The rows of the implicit GEMM, in each phase."""
        return math.prod((axis.outputs for axis in self.sub_convs), start=self.input.shape[0])

    @cached_property
    def gemm_k(self) -> int:
        """The length of the implicit GEMM's reduction, in the phase that has most taps."""
        return self.taps * self.c

    @property
    def largest_accumulator(self) -> float:
        """For integers: the magnitude that no accumulator can pass."""
        return self.gemm_k * math.prod(max(map(abs, tensor.dtype.limits)) for tensor in (self.input, self.second))

    @cached_property
    def padded(self) -> bool:
        return self.phased or any(axis.before or axis.after for axis in self.axes)

    @property
    def folds_border(self) -> bool:
        """Whether some window reads padding that stands for pixels of the image."""
        return self.padded and self.padding_mode != "zeros"

    @cached_property
    def traffic_bytes(self) -> int:
        """What must cross device memory. A stride wider than the filter skips part of the input."""
        images, channels = self.input.shape[:2]
        pixels = math.prod(least(axis.size, axis.outputs * axis.taps) for axis in self.axes)
        read = images * channels * pixels * self.input.dtype.size_bytes
        return read + sum(tensor.distinct_bytes for tensor in self.tensors[SECOND:])


def _sides(tensor: TensorSpec) -> str:
    return "x".join(map(str, tensor.shape))


@dataclass(frozen=True)
class FpropProblem(ConvProblem):
    """A forward convolution, or with `transposed` a dgrad that is stated as one.

    The groups of a weight follow each other along its filters, or else, if it has only K of those, along its channels.
    """

    weight: TensorSpec = field(kw_only=True)
    weight_pitch: int = 0  # if an engine has stored zeros after each tap's channels, how many that makes in all

    __hash__ = ConvProblem.__hash__

    def with_weight_padded(self, channels: int) -> "FpropProblem":
        """The weight is then taken to include some of those zeros."""
        filters, _, *taps = self.weight.shape
        return replace(self, weight=replace(self.weight, shape=(filters, channels, *taps)))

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
        return round(2 * self.output.size * self.gemm_k * self.tap_fraction)

    def with_tensors(self, tensors: Sequence[TensorSpec]) -> Self:
        input, weight, output, *operands = tensors
        return replace(self, input=input, weight=weight, output=output, operands=tuple(operands))


@dataclass(frozen=True)
class WgradProblem(ConvProblem):
    """The gradient of a weight, from the input and the `gradient` of the forward result.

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
