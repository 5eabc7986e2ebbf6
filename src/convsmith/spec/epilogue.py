"""How accumulators become a result. It is described apart from a convolution, since other kernels end this way too."""

from dataclasses import dataclass
from functools import cached_property

from convsmith.spec.dtype import DType
from convsmith.spec.expression import Expression
from convsmith.spec.tensor import TensorSpec


@dataclass(frozen=True)
class EpilogueSpec:
    """The result and the operands are N x K x P x Q, or N x K x Z x P x Q."""

    result: TensorSpec
    operands: tuple[TensorSpec, ...]
    expression: Expression
    accumulator_type: DType
    saturates: bool = True  # an integer result is rounded and saturated; if not, it is truncated and wraps

    @property
    def compute_type(self) -> DType:
        """The float type of the scalars, and of the instructions that do not stay integers."""
        return self.accumulator_type.compute_type

    @cached_property
    def integer_instructions(self) -> frozenset[int]:
        """The instructions that are computed exactly, in int32."""
        if not self.accumulator_type.is_integer:
            return frozenset()
        integers = [index for index, operand in enumerate(self.operands) if self.keeps_integer(operand)]
        return self.expression.integer_instructions(integers)

    def keeps_integer(self, operand: TensorSpec) -> bool:
        return self.accumulator_type.is_integer and operand.dtype in (DType.int8, DType.uint8, DType.int32)

    @property
    def has_even_pixels(self) -> bool:
        """Whether one stride leads from each pixel to the next, across rows and images, in all its tensors."""
        return all(tensor.pixel_stride is not None for tensor in (self.result, *self.operands))
