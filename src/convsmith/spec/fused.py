"""The problems that stand for several steps of a network. Only GPUs run them; the CPU runs the steps."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

from convsmith.spec.conv import OUTPUT, WEIGHT, FpropProblem
from convsmith.spec.elementwise import ElementwiseProblem, InNetwork
from convsmith.spec.expression import Expression
from convsmith.spec.tensor import TensorSpec


class Prologue(NamedTuple):
    """What is done to the input as it is loaded. The expression's accumulator stands for an element of the input."""

    expression: Expression
    operands: tuple[TensorSpec, ...]  # broadcast to the input; they vary only by image and channel


@dataclass(frozen=True)
class FusedProblem:
    """A convolution together with the arithmetic before it, the reduction after it, or both.

    A causal layer may have a `history`: earlier frames, in another array, that take the place of the last planes of the
    padding before its depth. It then has no prologue.

    The tensors and the scalars of the parts follow each other: convolution, prologue or history, reduction. The
    reduction's main operand is a view of the convolution's result, and so is not listed again.
    """

    conv: FpropProblem
    prologue: Prologue | None = None
    reduction: ElementwiseProblem | None = None
    history: TensorSpec | None = None

    kind = "fused"
    has_work = True
    takes_pins = False

    def __hash__(self) -> int:
        return hash(self.conv)

    def __str__(self) -> str:
        return ", then ".join(
            ["a prologue"] * bool(self.prologue) + list(map(str, filter(None, (self.conv, self.reduction))))
        )

    @property
    def prologue_operands(self) -> tuple[TensorSpec, ...]:
        return self.prologue.operands if self.prologue else ()

    @property
    def further_inputs(self) -> tuple[TensorSpec, ...]:
        return (self.history,) if self.history else self.prologue_operands

    @property
    def conv_scalar_count(self) -> int:
        """Those of the epilogue and of the prologue."""
        return self.conv.epilogue.scalar_count + (self.prologue.expression.scalar_count if self.prologue else 0)

    @cached_property
    def reduction_indices(self) -> list[int]:
        """Where each of the reduction's tensors is among this problem's."""
        if self.reduction is None:
            return []
        first, main = len(self.conv.tensors) + len(self.further_inputs), self.reduction.main
        return [OUTPUT if i == main else first + i - (i > main) for i in range(len(self.reduction.tensors))]

    @property
    def tensors(self) -> tuple[TensorSpec, ...]:
        pairs = zip(self.reduction.tensors if self.reduction else (), self.reduction_indices, strict=True)
        return (*self.conv.tensors, *self.further_inputs, *(tensor for tensor, index in pairs if index != OUTPUT))

    @property
    def written(self) -> tuple[int, ...]:
        return (OUTPUT, *self.reduction_indices[: len(self.reduction.results) if self.reduction else 0])

    @property
    def cold(self) -> tuple[int, ...]:
        return self.conv.cold

    @property
    def traffic_bytes(self) -> int:
        return sum(tensor.distinct_bytes for tensor in self.tensors)

    def subject(self) -> dict[str, Any]:
        reduction = self.reduction and self.reduction.subject() | {
            "strides": self.reduction.tensors[self.reduction.main].strides
        }
        return self.conv.subject() | {
            "prologue": self.prologue and self.prologue.expression.as_lists(),
            "reduction": reduction,
        }

    def with_tensors(self, tensors: Sequence[TensorSpec]) -> Self:
        count, reduction = len(self.conv.tensors), self.reduction
        operands = tuple(tensors[count : count + len(self.further_inputs)])
        if reduction:
            pairs = zip(reduction.tensors, self.reduction_indices, strict=True)
            reduction = reduction.with_tensors([own if index == OUTPUT else tensors[index] for own, index in pairs])
        prologue = self.prologue and self.prologue._replace(operands=operands)
        conv, history = self.conv.with_tensors(tensors[:count]), self.history and operands[0]
        return replace(self, conv=conv, prologue=prologue, reduction=reduction, history=history)


@dataclass(frozen=True)
class GateProblem:
    """Two linear layers in a row, on one vector for each image, as in a squeeze-and-excitation gate.

    Its tensors and scalars are the second layer's, but with the first's input; and then the rest of the first's.
    """

    first: FpropProblem
    second: FpropProblem

    kind = "gate"
    written = (OUTPUT,)
    has_work = True
    takes_pins = False

    def __str__(self) -> str:
        return f"a gate of {self.first.c}, {self.first.k} and {self.second.k} channels for {self.first.pixels} images"

    @property
    def tensors(self) -> tuple[TensorSpec, ...]:
        return (self.first.input, *self.second.tensors[WEIGHT:], self.first.weight, *self.first.operands)

    @property
    def cold(self) -> tuple[int, ...]:
        return (WEIGHT, len(self.second.tensors))

    @property
    def traffic_bytes(self) -> int:
        return sum(tensor.distinct_bytes for tensor in self.tensors)

    def subject(self) -> dict[str, Any]:
        return {"first": self.first.subject(), "second": self.second.subject()}

    def with_tensors(self, tensors: Sequence[TensorSpec]) -> Self:
        count = len(self.second.tensors)
        first = self.first.with_tensors([tensors[0], tensors[count], self.first.output, *tensors[count + 1 :]])
        return replace(self, first=first, second=self.second.with_tensors([self.second.input, *tensors[WEIGHT:count]]))


@dataclass(frozen=True)
class CastsProblem(InNetwork):
    """Several weights, each converted to another type. All are filters x taps x channels, and dense.

    A result lies in that order, and a source has its channels before its taps.
    """

    results: tuple[TensorSpec, ...]
    sources: tuple[TensorSpec, ...]

    kind = "casts"

    def __str__(self) -> str:
        return f"the casts of {len(self.results)} weights to {self.results[0].dtype}"

    @property
    def tensors(self) -> tuple[TensorSpec, ...]:
        return self.results + self.sources

    @property
    def written(self) -> tuple[int, ...]:
        return tuple(range(len(self.results)))

    def subject(self) -> dict[str, Any]:
        return {}

    def with_tensors(self, tensors: Sequence[TensorSpec]) -> Self:
        return replace(self, results=tuple(tensors[: len(self.results)]), sources=tuple(tensors[len(self.results) :]))
