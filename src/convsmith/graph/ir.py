"""The typed graph: values of known shape and type, made by seven kinds of work and four kinds of view."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from numpy.typing import NDArray

from convsmith.graph.views import Invertible, Shape, Strided, View
from convsmith.spec.conv import Axis
from convsmith.spec.dtype import EIGHT_BIT, DType, working_type
from convsmith.spec.elementwise import Window
from convsmith.spec.formulas import COPY, Formula
from convsmith.spec.functions import QUANTISERS
from convsmith.spec.tensor import WIDEST_ACCESS_BYTES


class Home(NamedTuple):
    """A value that is stored as a view of another, though it is not computed from it."""

    owner: "Value"
    views: tuple[View | Strided, ...]


@dataclass(eq=False, repr=False)
class Value:
    """A constant has `data`; an input has neither that nor a `producer`."""

    name: str
    shape: Shape
    dtype: DType
    producer: "Node | None" = None
    data: NDArray[Any] | None = None
    wide: bool = False  # a lower type for the network leaves it alone; see passes/dynamic_range.py
    keeps_type: bool = False  # it is on the way to a table of taps, which must not depend on the network's type
    # Where it lies, once layouts are chosen. A view has none of these.
    strides: Shape | None = None
    alignment_bytes: int = WIDEST_ACCESS_BYTES
    home: Home | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class QuantParams(NamedTuple):
    """A value is (q_values - zero) * scale. The two arrays have no axes, or else the value's shape."""

    q_values: Value
    scale: NDArray[Any]
    zero: NDArray[Any]


@dataclass(frozen=True)
class Convolve:
    """Its inputs are the image, the weight, and the formula's operands. The formula computes in `compute_type`."""

    axes: tuple[Axis, ...]  # the height and the width, after the depth if there is one
    groups: int
    compute_type: DType = DType.float32
    padding_mode: str = "zeros"
    formula: Formula = field(default_factory=Formula)
    transposed: bool = False  # its taps are reversed, and its inputs may be dilated
    precision: str = "full"
    padding_value: int = 0

    def along(self, axis: int) -> Shape:
        """The shape in which a vector broadcasts along this axis of the result, or of the weight."""
        return tuple(-1 if each == axis else 1 for each in range(2 + len(self.axes)))


@dataclass(frozen=True)
class WeightGradient:
    """Its inputs are a convolution's image and the gradient of its result. The axes are those of that convolution."""

    axes: tuple[Axis, ...]
    groups: int
    precision: str = "full"


@dataclass(frozen=True)
class Compute:
    """A formula at each point of a space, with reductions along `axes`. Its inputs broadcast to the space."""

    formula: Formula
    compute_type: DType
    space: Shape
    axes: Shape = ()
    rounds: bool = False  # the model asks for the result's rounding, so no later formula may skip it
    dequantises: bool = False  # it dequantises 8-bit values, which is better fused into each of its readers


@dataclass(frozen=True)
class Resample:
    """Its inputs are the source, and for each axis its indices and, for a sum, its weights. See ResampleProblem."""

    axes: Shape
    combine: str
    start: float
    compute_type: DType
    padding: tuple[str, tuple[tuple[int, int], ...]] | None = None  # if it only pads: the mode, and each axis's sides
    windows: tuple[Window | None, ...] = (None, None)  # of each axis, if its table holds only first taps

    @property
    def is_weighted(self) -> bool:
        return self.combine in ("sum", "route")


class Attend(NamedTuple):
    """Its inputs are the query, the key, the value, and perhaps a mask that broadcasts. See spec/attention.py."""

    scale: float
    causal: bool = False
    zeroes_masked_rows: bool = True


@dataclass(frozen=True)
class Ordered:
    """A scan, a sort or another of the problems in spec/ordered.py, whose operands are its inputs."""

    kind: str
    function: str
    compute_type: DType


@dataclass(frozen=True)
class Concat:
    axis: int


@dataclass(eq=False, repr=False)
class Node:
    op: Convolve | WeightGradient | Attend | Compute | Resample | Ordered | Concat | View
    inputs: list[Value]
    result: Value
    origins: tuple[str, ...]  # the model's nodes that it does the work of
    is_bridge: bool = False  # a copy that the model does not ask for
    bridges: tuple[str, ...] = ()  # in words, the changes of type or layout that it makes in passing
    further_results: tuple[Value, ...] = ()  # its formula has an output for each of its `results`

    def __post_init__(self) -> None:
        for result in self.results:
            result.producer = self

    @property
    def results(self) -> tuple[Value, ...]:
        return (self.result, *self.further_results)

    @property
    def factors(self) -> int:
        """How many of its inputs, from the first on, it multiplies as matrices. They all have one type."""
        return 2 if isinstance(self.op, Convolve | WeightGradient) else 3 if isinstance(self.op, Attend) else 0

    @property
    def multiplies_bytes(self) -> bool:
        return isinstance(self.op, Convolve) and self.inputs[0].dtype in EIGHT_BIT

    @property
    def quantises(self) -> bool:
        """Whether its formula ends in exactly the integers that its result holds."""
        formula = self.op.formula if isinstance(self.op, Convolve | Compute) else COPY
        return formula.expression.instructions[-1].name == QUANTISERS.get(self.result.dtype)

    @property
    def only_selects(self) -> bool:
        """Whether each result is one of its inputs or a constant, so that quantising could as well come first."""
        return isinstance(self.op, View | Concat) or (
            isinstance(self.op, Resample) and self.op.combine in ("copy", "maximum")
        )


def bridge(source: Value, dtype: DType, purpose: str) -> Node:
    result = Value(f"{source.name} for {purpose}", source.shape, dtype)
    return Node(Compute(COPY, working_type([source.dtype, dtype]), source.shape), [source], result, (), is_bridge=True)


def viewed(source: Value, view: View) -> Node:
    name = f"a view of {source.name.removeprefix('a view of ')}"
    return Node(view, [source], Value(name, view.shape_from(source.shape), source.dtype), ())


def behind_views(value: Value) -> list[Value]:
    """The value, then each that it is a reshape or permutation of."""
    chain = [value]
    while (node := chain[-1].producer) and isinstance(node.op, Invertible):
        chain.append(node.inputs[0])
    return chain


def readers(value: Value, users: dict[Value, set[Node | None]], invertible_only: bool = False) -> list[Node | None]:
    """The nodes that work on the value or on a view of it. None stands for the caller."""
    found, waiting = list[Node | None](), [value]
    while waiting:
        for user in users[waiting.pop()]:
            if user and isinstance(user.op, Invertible if invertible_only else View):
                waiting.append(user.result)
            elif user not in found:
                found.append(user)
    return found


def undoing(chain: Sequence[Value]) -> tuple[Invertible, ...]:
    """The views that lead from the first of such a chain back to the last."""
    nodes = (value.producer for value in chain[:-1])
    return tuple(n.op.inverse(n.inputs[0].shape) for n in nodes if n and isinstance(n.op, Invertible))


@dataclass
class Graph:
    inputs: list[Value] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)  # in an order in which they can run
    outputs: list[Value] = field(default_factory=list)

    def users(self) -> dict[Value, set[Node | None]]:
        """None stands for the caller, who uses the outputs."""
        users: dict[Value, set[Node | None]] = defaultdict(set)
        for node in self.nodes:
            for value in node.inputs:
                users[value].add(node)
        for value in self.outputs:
            users[value].add(None)
        return users

    def prune(self) -> None:
        """Drop the nodes that no output depends on."""
        needed, kept = set(self.outputs), []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.results):
                needed.update(node.inputs)
                kept.append(node)
        self.nodes = kept[::-1]
