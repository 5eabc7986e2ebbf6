"""The problems that stand for several steps of a network. Only GPUs run them; the CPU runs the steps."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

from convsmith.spec.conv import FIRST_OPERAND, INPUT, OUTPUT, WEIGHT, Axis, FpropProblem, WgradProblem
from convsmith.spec.elementwise import ElementwiseProblem, InNetwork
from convsmith.spec.expression import Expression
from convsmith.spec.tensor import TensorSpec


class Prologue(NamedTuple):
    """What is done to the input as it is loaded. The expression's accumulator stands for an element of the input."""

    expression: Expression
    operands: tuple[TensorSpec, ...]  # broadcast to the input; they vary only by image and channel


class SecondInput(NamedTuple):
    """Some channels of a concat, where they lie before it. Their place in the input is never read."""

    array: TensorSpec
    first_channel: int


class MaxPool(NamedTuple):
    """Its padding is left out of every maximum, and no window lies wholly in it."""

    result: TensorSpec
    axes: tuple[Axis, ...]


@dataclass(frozen=True)
class FusedProblem:
    """A convolution together with what makes its input, with the reduction after it, or with both.

    Its input comes from at most one of these:
    - A `prologue`.
    - A causal layer's `history`: earlier frames, in another array, that take the place of the last planes of the
      padding before its depth.
    - A `second_input`.
    - The `earlier` layers of a chain, each of which feeds the next. The problem's input is that of the first.
      Their results are not stored, except for that of the last if the problem `stores_hidden`.

    With a `pool`, the problem's result is the pool's, and that of the convolution is never stored.

    The tensors and the scalars of the parts follow each other: the convolution, what makes its input, the reduction.
    The reduction's main operand is a view of the convolution's result, and so is not listed again.
    """

    conv: FpropProblem
    prologue: Prologue | None = None
    reduction: ElementwiseProblem | None = None
    history: TensorSpec | None = None
    earlier: tuple[FpropProblem, ...] = ()
    fixed_operands: bool = False  # no launch writes the earlier layers' operands that vary only by channel
    stores_hidden: bool = False
    pool: MaxPool | None = None
    second_input: SecondInput | None = None

    kind = "fused"
    has_work = True
    takes_pins = False

    def __hash__(self) -> int:
        return hash(self.conv)

    def __str__(self) -> str:
        parts = (self.prologue and "a prologue", *self.layers, self.pool and "a max pool", self.reduction)
        return ", then ".join(map(str, filter(None, parts)))

    @property
    def layers(self) -> tuple[FpropProblem, ...]:
        return (*self.earlier, self.conv)

    def weight_index(self, layer: int) -> int:
        """Among the tensors. An earlier layer's operands follow its weight."""
        if layer == len(self.earlier):
            return WEIGHT
        return len(self.conv.tensors) + sum(1 + len(each.operands) for each in self.earlier[:layer])

    def operand_indices(self, layer: int) -> range:
        """Gives the indices of a layer's epilogue operands among the problem's tensors."""
        first = FIRST_OPERAND if layer == len(self.earlier) else self.weight_index(layer) + 1
        return range(first, first + len(self.layers[layer].operands))

    def first_scalar(self, layer: int) -> int:
        """Of an earlier layer."""
        return sum(each.epilogue.scalar_count for each in (self.conv, *self.earlier[:layer]))

    @property
    def prologue_operands(self) -> tuple[TensorSpec, ...]:
        return self.prologue.operands if self.prologue else ()

    @property
    def hidden_index(self) -> int:
        """Among the tensors, if it `stores_hidden`."""
        return self.operand_indices(len(self.earlier) - 1).stop

    @property
    def further_tensors(self) -> tuple[TensorSpec, ...]:
        """Those of what makes the convolution's input."""
        hidden = (self.earlier[-1].output,) if self.stores_hidden else ()
        of_earlier = (tensor for layer in self.earlier for tensor in (layer.weight, *layer.operands))
        apart = self.second_input.array if self.second_input else self.history
        return (apart,) if apart else (*self.prologue_operands, *of_earlier, *hidden)

    @property
    def conv_scalar_count(self) -> int:
        """All but those of the reduction."""
        return self.first_scalar(len(self.earlier)) + (self.prologue.expression.scalar_count if self.prologue else 0)

    @cached_property
    def reduction_indices(self) -> list[int]:
        """Where each of the reduction's tensors is among this problem's."""
        if self.reduction is None:
            return []
        first, main = len(self.conv.tensors) + len(self.further_tensors), self.reduction.main
        return [OUTPUT if i == main else first + i - (i > main) for i in range(len(self.reduction.tensors))]

    @property
    def tensors(self) -> tuple[TensorSpec, ...]:
        pairs = zip(self.reduction.tensors if self.reduction else (), self.reduction_indices, strict=True)
        others = (tensor for tensor, index in pairs if index != OUTPUT)
        own = (self.layers[0].input, self.conv.weight, self.pool.result if self.pool else self.conv.output)
        return (*own, *self.conv.operands, *self.further_tensors, *others)

    @property
    def written(self) -> tuple[int, ...]:
        hidden = (self.hidden_index,) if self.stores_hidden else ()
        return (OUTPUT, *hidden, *self.reduction_indices[: len(self.reduction.results) if self.reduction else 0])

    @property
    def cold(self) -> tuple[int, ...]:
        return (*self.conv.cold, *map(self.weight_index, range(len(self.earlier))))

    @property
    def traffic_bytes(self) -> int:
        return sum(tensor.distinct_bytes for tensor in self.tensors)

    def subject(self) -> dict[str, Any]:
        reduction = self.reduction and self.reduction.subject() | {
            "strides": self.reduction.tensors[self.reduction.main].strides
        }
        optional = {
            "earlier": [layer.subject() for layer in self.earlier],
            "fixed_operands": self.fixed_operands,
            "stores_hidden": self.stores_hidden,
            "second_input": self.second_input and [self.second_input.first_channel],
            "pool": self.pool and [(axis.taps, axis.stride, axis.before) for axis in self.pool.axes],
        }
        return self.conv.subject() | {
            "prologue": self.prologue and self.prologue.expression.as_lists(),
            "reduction": reduction,
            **{name: value for name, value in optional.items() if value},
        }

    def with_tensors(self, tensors: Sequence[TensorSpec]) -> Self:
        count, reduction = len(self.conv.tensors), self.reduction
        operands = tuple(tensors[count : count + len(self.further_tensors)])
        if reduction:
            pairs = zip(reduction.tensors, self.reduction_indices, strict=True)
            reduction = reduction.with_tensors([own if index == OUTPUT else tensors[index] for own, index in pairs])
        prologue = self.prologue and self.prologue._replace(operands=operands)
        layers = []
        for index, layer in enumerate(self.earlier):
            weight, *own = tensors[self.weight_index(index) :][: 1 + len(layer.operands)]
            hidden = (
                tensors[self.hidden_index] if self.stores_hidden and index == len(self.earlier) - 1 else layer.output
            )
            layers.append(layer.with_tensors([layer.input, weight, hidden, *own]))
        pool, output = (
            self.pool and self.pool._replace(result=tensors[OUTPUT]),
            self.conv.output if self.pool else tensors[OUTPUT],
        )
        layers.append(self.conv.with_tensors([self.conv.input, tensors[WEIGHT], output, *tensors[FIRST_OPERAND:count]]))
        *earlier, conv = layers[0].with_tensor(INPUT, tensors[INPUT]), *layers[1:]
        return replace(
            self,
            conv=conv,
            prologue=prologue,
            reduction=reduction,
            history=self.history and operands[0],
            earlier=tuple(earlier),
            pool=pool,
            second_input=self.second_input and self.second_input._replace(array=operands[0]),
        )


@dataclass(frozen=True)
class FusedWgradProblem:
    """wgrad with a prologue on its input. The prologue's operands follow wgrad's tensors, and it has the scalars."""

    conv: WgradProblem
    prologue: Prologue

    kind = "fused_wgrad"
    written = (OUTPUT,)
    has_work = True
    takes_pins = False

    def __str__(self) -> str:
        return f"a prologue, then {self.conv}"

    @property
    def tensors(self) -> tuple[TensorSpec, ...]:
        return self.conv.tensors + self.prologue.operands

    @property
    def cold(self) -> tuple[int, ...]:
        return self.conv.cold

    @property
    def traffic_bytes(self) -> int:
        return sum(tensor.distinct_bytes for tensor in self.tensors)

    def subject(self) -> dict[str, Any]:
        return self.conv.subject() | {"prologue": self.prologue.expression.as_lists()}

    def with_tensors(self, tensors: Sequence[TensorSpec]) -> Self:
        count = len(self.conv.tensors)
        prologue = self.prologue._replace(operands=tuple(tensors[count:]))
        return replace(self, conv=self.conv.with_tensors(tensors[:count]), prologue=prologue)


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
