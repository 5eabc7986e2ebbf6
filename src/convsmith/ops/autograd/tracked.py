"""An eager call that PyTorch must differentiate or trace: a Recipe, and then the epilogue in PyTorch's operators."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from convsmith.errors import InvalidProblem, Unsupported
from convsmith.ops import call_cache
from convsmith.ops.arguments import broadcast
from convsmith.ops.autograd.derivatives import run
from convsmith.ops.autograd.epilogues import evaluate
from convsmith.ops.autograd.fast_path import repeat_of
from convsmith.ops.autograd.recipe import recipe_for
from convsmith.ops.directions import OPERATORS, Settings
from convsmith.ops.trace_epilogue import IDENTITY, Traced
from convsmith.runtime.arrays.torch_tensors import (
    autocast_type,
    is_autocast,
    stream_named,
)
from convsmith.settings import Options
from convsmith.spec.dtype import DType, as_dtype
from convsmith.spec.expression import ACCUMULATOR
from convsmith.spec.functions import EXACT_ACTIVATIONS
from convsmith.spec.tensor import TensorSpec

_OPTIONAL = (type(None), Tensor)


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
    # An epilogue sees the accumulators, unless rounding them first would change nothing.
    names = (each.name for each in epilogue.expression.instructions)
    wide = out is not None or any(name not in (ACCUMULATOR, *EXACT_ACTIVATIONS) for name in names)
    recipe = recipe_for(settings, options, wide, first, second, bias)
    if short_key:
        as_given = not (recipe.layouts or recipe.lacking) and first.dtype == recipe.first_type == recipe.call.dtype
        shortcut: Any = repeat_of(recipe.call, first, second) if as_given else recipe
        call_cache.enter(call_cache.shortcuts, short_key, shortcut)
        return shortcut(first, second, bias)  # it is used at once, so that no later call compiles
    if epilogue is IDENTITY and out is None:
        return recipe(first, second, bias, run)

    dtype, result = result_type(settings, first, out), recipe(first, second, bias, run)
    for number, array in enumerate(epilogue.arrays, 1):
        spec = TensorSpec.dense(array.shape, DType.float32)
        broadcast(f"the epilogue's array {number}", spec, tuple(result.shape))
    result = finished(result, partial(evaluate, epilogue), out)
    return result.to(dtype) if out is None else out.copy_(result)
