"""Scaled dot-product attention: softmax(query @ key^T * scale + mask) @ value, for each head of a batch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple, Self

from convsmith.errors import InvalidProblem, Unsupported
from convsmith.spec.dtype import FLOATS, DType
from convsmith.spec.tensor import TensorSpec, broadcast

RESULT, QUERY, KEY, VALUE, MASK = range(5)
MAX_TOKENS = 2**30
Shape = tuple[int, ...]


def max_width(dtype: DType) -> int:
    """Of a query. One warp's 16 queries and a tile of keys must fit the 64 KiB of shared memory that Turing has."""
    return 256 if dtype is DType.float64 else 512


@dataclass(frozen=True)
class AttentionProblem:
    """Every tensor is a batch of matrices, with the same leading axes. One point of those axes is called a head.

    Grouped queries and broadcast masks are zero strides. A boolean mask is True where a query may see a key.
    """

    result: TensorSpec  # queries x value_width
    query: TensorSpec  # queries x width
    key: TensorSpec  # keys x width
    value: TensorSpec  # keys x value_width
    mask: TensorSpec | None  # queries x keys
    scale: float
    causal: bool = False  # query i sees keys 0 to i
    zeroes_masked_rows: bool = True  # a query that sees no key gives zeros, and not the NaN of a plain softmax
    in_network: bool = False

    kind = "attention"
    written = (RESULT,)

    def __str__(self) -> str:
        masks = [name for name, used in (("causal", self.causal), ("masked", self.mask)) if used]
        sizes = f"{self.heads} heads of {self.queries} queries, {self.keys} keys and width {self.width}"
        return f"{' '.join([*masks, 'attention'])} with {sizes}, {self.query.dtype}"

    @property
    def heads(self) -> int:
        return math.prod(self.query.shape[:-2])

    @property
    def queries(self) -> int:
        return self.query.shape[-2]

    @property
    def keys(self) -> int:
        return self.key.shape[-2]

    @property
    def width(self) -> int:
        return self.query.shape[-1]

    @property
    def value_width(self) -> int:
        return self.value.shape[-1]

    @property
    def tensors(self) -> tuple[TensorSpec, ...]:
        return (self.result, self.query, self.key, self.value, *([self.mask] if self.mask else []))

    @property
    def cold(self) -> tuple[int, ...]:
        return () if self.in_network else tuple(range(len(self.tensors)))

    @property
    def traffic_bytes(self) -> int:
        return sum(tensor.distinct_bytes for tensor in self.tensors)

    @property
    def has_work(self) -> bool:
        return self.keys > 0

    @property
    def takes_pins(self) -> bool:
        return not self.in_network

    def subject(self) -> dict[str, Any]:
        return {"causal": self.causal, "in_network": self.in_network}

    def with_tensors(self, tensors: Sequence[TensorSpec]) -> Self:
        result, query, key, value, *mask = tensors
        return replace(self, result=result, query=query, key=key, value=value, mask=mask[0] if mask else None)


class Shapes(NamedTuple):
    """How the arguments of a call become the tensors of a problem."""

    result: Shape  # as the caller sees it
    leading: Shape  # the problem's leading axes. With grouped queries, the axis of heads is split into several
    arguments: list[Shape]  # what each is reshaped to. Its leading axes then broadcast to the problem's


def check_types(dtypes: Sequence[DType]) -> None:
    """Of the query, the key, the value, and the mask if there is one."""
    query, key, value, *mask = dtypes
    if query not in FLOATS or key is not query or value is not query:
        raise InvalidProblem(
            f"query, key and value have types {query}, {key} and {value}; "
            f"all must have the same one, of {', '.join(map(str, FLOATS))}"
        )
    if mask and mask[0] not in (DType.bool, DType.float32, query):
        raise InvalidProblem(f"attn_mask has type {mask[0]}; it must be bool, float32, or the query's type")


def checked_shapes(shapes: Sequence[Shape], grouped: bool) -> Shapes:
    """Of the query, the key, the value, and the mask if there is one. The rules are PyTorch's.

    If the queries are `grouped`, a head of keys or values may serve several adjacent heads of queries.
    """
    query, key, value, *masks = shapes
    given = f"query, key and value have shapes {query}, {key} and {value}"
    if min(map(len, (query, key, value))) < (3 if grouped else 2):
        raise InvalidProblem(f"{given}; each must end in {'heads, ' if grouped else ''}tokens and a width")
    if query[-1] != key[-1]:
        raise InvalidProblem(f"{given}; a query and a key must have the same width")
    if key[-2] != value[-2]:
        raise InvalidProblem(f"{given}; there must be as many values as keys")
    if query[-2] > MAX_TOKENS or key[-2] > MAX_TOKENS:
        raise Unsupported(f"{given}; the limit is 2^30 tokens")

    counts = sorted({each[-3] for each in (query, key, value)}) if grouped else []
    if len(counts) > 1 and not all(count and query[-3] % count == 0 for count in counts):
        raise InvalidProblem(f"{given}; the query's heads must be a multiple of the key's and of the value's")
    if any(more % fewer for fewer, more in pairwise(counts)):
        raise Unsupported(f"{given}; of the key's and the value's heads, one must be a multiple of the other")
    try:
        batches = ((*each[:-3], query[-3]) if grouped else each[:-2] for each in (query, key, value))
        leading = broadcast(*batches)
    except ValueError:
        hint = "" if grouped else ", unless enable_gqa=True lets heads of queries share a head of keys"
        raise InvalidProblem(f"{given}; their leading axes must broadcast{hint}") from None
    scores = (*leading, query[-2], key[-2])
    for mask in masks:
        if len(mask) > len(scores) or any(
            n not in (1, size) for n, size in zip(mask[::-1], scores[::-1], strict=False)
        ):
            raise InvalidProblem(f"attn_mask has shape {mask}; it must broadcast to that of the scores, {scores}")

    def stated(shape: Shape) -> Shape:
        shape = (1,) * (len(scores) - len(shape)) + shape
        if len(counts) < 2:
            return shape
        heads = (more // fewer if more <= shape[-3] else 1 for fewer, more in pairwise([1, *counts]))
        return (*shape[:-3], *heads, *shape[-2:])

    return Shapes((*scores[:-1], value[-1]), stated(scores)[:-2], list(map(stated, shapes)))


def default_scale(width: int) -> float:
    return float(max(width, 1) ** -0.5)
