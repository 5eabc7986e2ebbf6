"""Restates a public call on PyTorch tensors as one Call with its channels first, with views before and after it."""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from convsmith.ops import call_cache
from convsmith.ops.arguments import state
from convsmith.ops.autograd.calls import Call, Layer
from convsmith.ops.autograd.derivatives import differentiable
from convsmith.ops.directions import INPUT_GRADIENT, TRANSPOSED, Settings
from convsmith.ops.launch import array_names, frozen
from convsmith.ops.layout import Layout, plain_layout
from convsmith.runtime.arrays.library import ArrayInfo
from convsmith.runtime.arrays.torch_tensors import (
    AUTOCAST_TYPES,
    autocast_type,
    converted,
    is_traced,
)
from convsmith.settings import Options
from convsmith.spec.dtype import as_dtype
from convsmith.spec.expression import Expression
from convsmith.spec.tensor import TensorSpec


class Recipe(NamedTuple):
    """Calling it runs the convolution and its bias. `through` is what runs the Call, from derivatives.py."""

    call: Call
    first_type: Any  # after autocast
    layouts: tuple[Layout, ...] | None  # of the two operands and the result, unless all are in the order of a problem
    lacking: tuple[int, ...] | None  # for a transposed convolution: the zeros to pad the input with

    def __call__(self, first: Tensor, second: Tensor, bias: Tensor | None, through: Any = differentiable) -> Any:
        call, first_type, layouts, lacking = self
        if first.dtype is not first_type:
            first = converted(first, first_type)
        if layouts:
            first, second = _to_problem(first, layouts[0]), _to_problem(second, layouts[1])
        if lacking:
            first = torch.nn.functional.pad(first, lacking)
        result = through(first, second, bias, call)
        return _to_caller(result, layouts[2]) if layouts else result


def padding_after(counts: Sequence[int]) -> tuple[int, ...]:
    """For `torch.nn.functional.pad`: so many zeros at the end of each of the last axes."""
    return tuple(side for count in reversed(counts) for side in (0, count))


def _made(options: Options, settings: tuple[Any, ...], wide: bool, autocast: Any, *described: Any) -> Recipe:
    """Each tensor is described by its shape, strides, type and device. Sizes may be symbolic."""
    given, names = Settings(*settings), array_names(settings, len(described), len(described) > 2, False)
    types = [autocast if autocast and dtype in AUTOCAST_TYPES else dtype for _, _, dtype, _ in described]
    infos = {
        name: ArrayInfo(TensorSpec(tuple(shape), strides, as_dtype(dtype, name)), None)
        for name, (shape, strides, _, _), dtype in zip(names, described, types, strict=True)
    }
    statement = state(given, infos, Expression())
    frame, result = statement.frame, statement.frame.layouts[2].to_problem(statement.result)
    steps = zip(*((axis.stride, (axis.before, axis.after), axis.dilation) for axis in frame.axes), strict=True)
    dims = len(frame.axes)
    layer = Layer._make(
        (dims, *steps, frame.groups, given.padding_mode, plain_layout(dims), bool(given.flip), given.precision)
    )
    dtype = getattr(torch, (frame.first.dtype.compute_type if wide else result.dtype).name)
    operator, lacking = given.operator, None
    if operator == TRANSPOSED:
        # An output_padding of a whole stride or more leaves room for further windows.
        more = [axis.outputs - size for axis, size in zip(frame.axes, frame.first.shape[2:], strict=True)]
        operator, lacking = INPUT_GRADIENT, padding_after(more) if any(more) else None
    plain = all(layout.axes == tuple(range(2 + dims)) for layout in frame.layouts)
    call = Call(layer, options, operator, dtype, result.shape, result.strides)
    return Recipe(call, types[0], None if plain else frame.layouts, lacking)


def recipe_for(settings: tuple[Any, ...], options: Options, wide: bool, *tensors: Any) -> Recipe:
    """For the two operands and the bias. If `wide`, the result has the accumulator's type."""
    described = [(t.shape, t.stride(), t.dtype, t.device) for t in tensors if t is not None]
    key: call_cache.Key = (options, frozen(settings), wide, autocast_type(tensors[0]), *described)
    if is_traced():  # symbolic sizes cannot be hashed
        return _made(*key)
    recipe: Any = call_cache.shortcuts.get(key)
    if recipe is None:
        recipe = _made(*key)
        call_cache.enter(call_cache.shortcuts, key, recipe)
    return cast(Recipe, recipe)


def _to_problem(tensor: Tensor, layout: Layout) -> Tensor:
    ordered = tensor.permute([layout.axes.index(axis) for axis in sorted(layout.axes)])
    return ordered[tuple(slice(None) if axis in layout.axes else None for axis in range(layout.rank))]


def _to_caller(tensor: Tensor, layout: Layout) -> Tensor:
    squeezed = tensor.squeeze([axis for axis in range(layout.rank) if axis not in layout.axes])
    return squeezed.permute([sorted(layout.axes).index(axis) for axis in layout.axes])
