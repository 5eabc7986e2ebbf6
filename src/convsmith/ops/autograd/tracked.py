"""A public call as a primitive between views, followed by its epilogue in PyTorch's operators."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from convsmith.errors import InvalidProblem, Unsupported
from convsmith.ops import call_cache
from convsmith.ops.arguments import broadcast, state
from convsmith.ops.autograd.calls import Call, Layer
from convsmith.ops.autograd.derivatives import differentiable, run
from convsmith.ops.autograd.epilogues import evaluate
from convsmith.ops.autograd.fast_path import repeat_of
from convsmith.ops.directions import INPUT_GRADIENT, OPERATORS, TRANSPOSED, Settings
from convsmith.ops.launch import array_names, frozen
from convsmith.ops.layout import Layout
from convsmith.ops.trace_epilogue import IDENTITY, Traced
from convsmith.runtime.arrays.library import ArrayInfo
from convsmith.runtime.arrays.torch_tensors import (
    AUTOCAST_TYPES,
    autocast_type,
    converted,
    is_autocast,
    is_traced,
    stream_named,
)
from convsmith.settings import Options
from convsmith.spec.dtype import DType, as_dtype
from convsmith.spec.expression import SUM, Expression
from convsmith.spec.tensor import CHANNELS_FIRST, TensorSpec

# Rounding commutes with these, so their sums need no wider type.
EXACT_ACTIVATIONS = ("relu", "relu6")
_OPTIONAL = (type(None), Tensor)


class _Recipe(NamedTuple):
    call: Call
    first_type: Any  # after autocast
    layouts: tuple[Layout, ...] | None  # of the two operands and the result, unless all are N x C x H x W
    lacking: tuple[int, ...] | None  # for a transposed convolution: zeros to put after the input's columns and rows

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


def _made(settings: tuple[Any, ...], options: Options, wide: bool, autocast: Any, *described: Any) -> _Recipe:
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
    layer = Layer._make((2, *steps, frame.groups, given.padding_mode, "NCHW", bool(given.flip), given.precision))
    dtype = getattr(torch, (frame.first.dtype.sum_type if wide else result.dtype).name)
    operator, lacking = given.operator, None
    if operator == TRANSPOSED:
        # An output_padding of a whole stride or more leaves room for further windows.
        down, across = (axis.outputs - size for axis, size in zip(frame.axes, frame.first.shape[2:], strict=True))
        operator, lacking = INPUT_GRADIENT, (0, across, 0, down) if down or across else None
    plain = all(layout.axes == CHANNELS_FIRST for layout in frame.layouts)
    call = Call(layer, options, operator, dtype, result.shape, result.strides)
    return _Recipe(call, types[0], None if plain else frame.layouts, lacking)


_kept = lru_cache(maxsize=4096)(_made)


def _recipe(settings: tuple[Any, ...], options: Options, wide: bool, *tensors: Any) -> _Recipe:
    described = [(t.shape, t.stride(), t.dtype, t.device) for t in tensors if t is not None]
    return (_made if is_traced() else _kept)(frozen(settings), options, wide, autocast_type(tensors[0]), *described)


def _to_problem(tensor: Tensor, layout: Layout) -> Tensor:
    ordered = tensor.permute([layout.axes.index(axis) for axis in sorted(layout.axes)])
    return ordered[tuple(slice(None) if axis in layout.axes else None for axis in CHANNELS_FIRST)]


def _to_caller(tensor: Tensor, layout: Layout) -> Tensor:
    squeezed = tensor.squeeze([axis for axis in CHANNELS_FIRST if axis not in layout.axes])
    return squeezed.permute([sorted(layout.axes).index(axis) for axis in layout.axes])


def sums(settings: tuple[Any, ...], options: Options, first: Tensor, second: Tensor, bias: Any, wide: bool) -> Any:
    """The convolution and its bias; if `wide`, in the type of the sums."""
    return _recipe(settings, options, wide, first, second, bias)(first, second, bias, run)


def result_type(settings: tuple[Any, ...], first: Tensor, out: Tensor | None) -> Any:
    asked = Settings(*settings).out_dtype
    dtype = asked and getattr(torch, as_dtype(asked, "out_dtype").name)
    if out is not None and dtype not in (None, out.dtype):
        raise InvalidProblem(f"out has type {out.dtype}, but out_dtype is {dtype}; leave out_dtype out")
    return dtype or (out.dtype if out is not None else (is_autocast(first) and autocast_type(first)) or first.dtype)


def is_quantised(settings: tuple[Any, ...], first: Tensor, out: Any) -> bool:
    """In plain Python, which `torch.compile` can follow."""
    names = f"{first.dtype} {Settings(*settings).out_dtype} {getattr(out, 'dtype', None)}"
    return "int8" in names or "int32" in names or "float8" in names


def finished(result: Tensor, epilogue: Callable[[Tensor], Tensor] | None, out: Tensor | None) -> Tensor:
    shape = result.shape
    if epilogue is not None and (result := epilogue(result)).shape != shape:
        raise InvalidProblem(f"an array of the epilogue does not broadcast to the result's {tuple(shape)}")
    if out is not None and out.shape != shape:
        raise InvalidProblem(f"out has shape {tuple(out.shape)}, but the result has {tuple(shape)}")
    return result


def convolve_tracked(
    settings: tuple[Any, ...],
    options: Options,
    stream: int | None,
    first: Any,
    second: Any,
    bias: Any,
    epilogue: Traced,
    out: Any,
    short_key: call_cache.Key | None,
) -> Any:
    if stream is not None and first.is_cuda:
        with torch.cuda.stream(stream_named(stream, first.device)):  # autograd then takes the backward pass there too
            return convolve_tracked(settings, options, None, first, second, bias, epilogue, out, None)
    if not (isinstance(second, Tensor) and isinstance(bias, _OPTIONAL) and isinstance(out, _OPTIONAL)):
        first_name, second_name = OPERATORS[Settings(*settings).operator].operands
        raise InvalidProblem(
            f"{first_name} is a tensor that PyTorch tracks; {second_name}, bias and out must be tensors"
        )
    if is_quantised(settings, first, out):
        raise Unsupported(
            "a convolution of 8-bit values, or into integers or float8, has no gradient and cannot be traced; "
            "call it under torch.no_grad(), or on detached tensors"
        )
    if short_key:
        recipe = _recipe(settings, options, False, first, second, bias)
        as_given = not (recipe.layouts or recipe.lacking) and first.dtype == recipe.first_type == recipe.call.dtype
        call_cache.enter(short_key, shortcut := repeat_of(recipe.call, first, second) if as_given else recipe)
        return shortcut(first, second, bias)  # now, so that no later call compiles
    if epilogue is IDENTITY and out is None:
        return sums(settings, options, first, second, bias, False)

    dtype = result_type(settings, first, out)
    wide = out is not None or any(
        step.name not in (SUM, *EXACT_ACTIVATIONS) for step in epilogue.expression.instructions
    )
    result = sums(settings, options, first, second, bias, wide)
    for number, array in enumerate(epilogue.arrays, 1):
        spec = TensorSpec.dense(array.shape, DType.float32)
        broadcast(f"the epilogue's array {number}", spec, tuple(result.shape))
    result = finished(result, partial(evaluate, epilogue), out)
    return result.to(dtype) if out is None else out.copy_(result)
