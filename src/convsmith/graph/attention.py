"""Writes attention as one node, with its operands read where they lie and with at most one mask."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from operator import mul
from typing import Any, NamedTuple

import numpy as np

from convsmith.cpu.elementwise import unbroadcast
from convsmith.graph.ir import Attend, behind_views
from convsmith.graph.tensor import Tensor, apply
from convsmith.graph.views import Invertible, Moved, Shape
from convsmith.spec.attention import max_width
from convsmith.spec.dtype import FLOATS, DType
from convsmith.spec.sizes import largest, smallest
from convsmith.spec.tensor import TensorSpec, dense_strides

# A score that is filled with this or less gets no weight, unless its whole row is filled. Such a row gives the mean of
# the values, which a bias does too if it is large enough to swallow any score.
HIDING_FILL, _SWALLOWING_BIAS = -6e4, -1e30
MAX_STEPS = 16  # that are followed back from a value


class Step(NamedTuple):
    """One thing that is done to the scores: "scale" by the number, "mask" with the tensor, or fill with the number.

    "fill where" and "fill unless" test the tensor. It broadcasts to scores that have these `leading` axes.
    """

    kind: str
    tensor: Tensor | None = None
    leading: Shape = ()
    number: float = 1


def fits(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Whether the attention kernels take these operands."""
    are_floats = all(each.dtype in FLOATS and each.value.size for each in (query, key, value))
    return are_floats and query.shape[-1] <= max_width(_widest(query, key, value))


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, op: Attend) -> Tensor:
    """The operands have the same leading axes, and the mask broadcasts to the scores."""
    steps = [] if mask is None else [Step("mask", mask, query.shape[:-2])]
    return attend_after(query, key, value, steps, op).reshape(*query.shape[:-1], value.shape[-1])


def attend_after(query: Tensor, key: Tensor, value: Tensor, steps: Sequence[Step], op: Attend) -> Tensor:
    """A model merges the axes of batch and heads for its products, which would take a copy. This splits them again."""
    dtype, operands = _widest(query, key, value), list(map(unmerged, (query, key, value)))
    shapes = [*(each.shape[:-2] for each in operands), *(step.leading for step in steps if step.tensor)]
    leading = _refinement(shapes) or operands[0].shape[:-2]
    operands = [each if each.dtype is dtype else each.cast(dtype) for each in operands]
    inputs = [each.reshape(*leading, *each.shape[-2:]).value for each in operands]
    queries, keys = query.shape[-2], key.shape[-2]
    mask = _mask_of(steps, leading, query.builder.constant(0, dtype.compute_type))
    if mask and (visible := _visibility(mask)) is not None:
        is_causal = visible.shape[-2:] == (queries, keys) and (visible == np.tri(queries, keys, dtype=bool)).all()
        if visible.all() or is_causal:
            mask, op = None, op._replace(causal=op.causal or not visible.all())
    inputs += [mask.with_rank(len(leading) + 2).value] if mask else []
    return query.builder.add(op, inputs, (*leading, queries, value.shape[-1]), dtype)


def _widest(*tensors: Tensor) -> DType:
    dtypes = {each.dtype for each in tensors}
    return dtypes.pop() if len(dtypes) == 1 else DType.float64 if DType.float64 in dtypes else DType.float32


def _refinement(shapes: Sequence[Shape]) -> Shape | None:
    """The shape that splits the axes of each of these, if there is one.

    Open sizes are sorted by their bounds, since a batch that may be 1 is neither greater than 1 nor equal to it.
    """
    found = dict.fromkeys((1, *(end for shape in shapes for end in accumulate(shape, mul))))
    ends = sorted(found, key=lambda end: (largest(end), smallest(end)))
    return None if any(b % a for a, b in pairwise(ends)) else tuple(b // a for a, b in pairwise(ends))


def _on_axes(tensor: Tensor, old: Shape, new: Shape) -> Tensor:
    """A tensor that broadcasts to the old leading axes, as one that broadcasts to the new."""
    tensor = tensor.with_rank(len(old) + 2)
    if _refinement([old, new]) != new:
        return tensor.expand(*old, 1, 1).reshape(*new, *tensor.shape[-2:])
    old_ends = list(zip(accumulate(old, mul), tensor.shape, strict=False))
    owners = (next(size for old_end, size in old_ends if end <= old_end) for end in accumulate(new, mul))
    return tensor.reshape(
        *(size if owner > 1 else 1 for size, owner in zip(new, owners, strict=True)), *tensor.shape[-2:]
    )


def _mask_of(steps: Sequence[Step], leading: Shape, zero: Tensor) -> Tensor | None:
    """One mask that does what the steps do, but for scaling the product. It is boolean or an addend."""
    mask: Tensor | None = None

    def addend(given: Tensor | None) -> Tensor:
        return zero if given is None else apply("where", given, zero, -math.inf) if given.dtype is DType.bool else given

    for kind, tensor, own_leading, number in steps:
        if tensor is None:
            mask = mask and addend(mask).upcast() * number
            continue
        tensor = _on_axes(tensor, own_leading, leading)
        if kind == "mask":
            mask = tensor if mask is None else addend(mask).upcast() + addend(tensor)
        elif mask is None and number == -math.inf:
            mask = tensor if kind == "fill unless" else apply("equal", tensor, 0, dtype=DType.bool)
        else:
            choices: list[Tensor | float] = [addend(mask).upcast(), min(number, _SWALLOWING_BIAS)]
            mask = apply("where", tensor, *(choices if kind == "fill unless" else choices[::-1]))
    return mask


def _visibility(mask: Tensor) -> Any:
    """Which keys a constant mask lets each query see, if it does nothing else."""
    if mask.value.data is None:
        return None
    data = unbroadcast(np.atleast_2d(mask.value.data))
    return data if mask.dtype is DType.bool else data == 0 if ((data == 0) | (data <= HIDING_FILL)).all() else None


def transpose(tensor: Tensor) -> Tensor:
    return tensor.permute(*range(tensor.rank - 2), -1, -2)


def before_views(tensor: Tensor) -> tuple[Tensor, bool] | None:
    """The nearest source of a view that holds the same matrices in the same order, and whether they are transposed.

    An einsum takes several reshapes and permutations for that, so this follows strides through them.
    """
    chain = behind_views(tensor.value)[:MAX_STEPS]
    wanted = TensorSpec.dense(tensor.shape, tensor.dtype).canonical()
    for end, source in enumerate(chain[1:], 1):
        for is_transposed in (False, True):
            if source.shape[-2:] != tensor.shape[-2:][:: -1 if is_transposed else 1]:
                continue
            axes = range(len(source.shape))
            moved: Moved = 0, dense_strides(source.shape, (*axes[:-2], *axes[:-3:-1]) if is_transposed else None)
            for node in (value.producer for value in reversed(chain[:end])):
                if moved and node and isinstance(node.op, Invertible):
                    moved = node.op.move(node.inputs[0].shape, moved[1])
            if moved and replace(wanted, strides=moved[1]).canonical() == wanted:
                return Tensor(tensor.builder, source), is_transposed
    return None


def source_of(tensor: Tensor, peel: Callable[[Tensor], Tensor | None]) -> tuple[Tensor, bool]:
    """The same matrices before any reshapes of the leading axes, any transposes, and whatever `peel` undoes.

    Also returns whether they have been transposed since.
    """
    is_transposed = False
    for _ in range(MAX_STEPS):
        if found := before_views(tensor):
            tensor, is_transposed = found[0], is_transposed != found[1]
        elif source := peel(tensor):
            tensor = source
        else:
            break
    return tensor, is_transposed


def unmerged(tensor: Tensor, peel: Callable[[Tensor], Tensor | None] = lambda _: None) -> Tensor:
    source, is_transposed = source_of(tensor, peel)
    return transpose(source) if is_transposed else source
