"""The custom operators convsmith::conv2d, conv2d_input and conv2d_weight, which carry a Call through the dispatcher.

Exported programs hold those names, so the same three serve 3-D layers: the lists then have an entry for the depth.
"""

import json
import math
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from convsmith.errors import InvalidProblem
from convsmith.ops.autograd.calls import Call, Layer
from convsmith.ops.directions import CONVOLUTION, INPUT_GRADIENT, WEIGHT_GRADIENT
from convsmith.ops.layout import plain_layout
from convsmith.settings import Options
from convsmith.spec.tensor import dense_like

_NAMES = {CONVOLUTION: "conv2d", INPUT_GRADIENT: "conv2d_input", WEIGHT_GRADIENT: "conv2d_weight"}
_SCHEMA = (
    "(Tensor first, Tensor second, Tensor? bias, SymInt[] size, SymInt[] like, int[] stride, SymInt[] padding, "
    "int[] dilation, int groups, str padding_mode, bool flip, str precision, ScalarType dtype, str options) -> Tensor"
)


def dispatch(first: Tensor, second: Tensor, bias: Tensor | None, call: Call) -> Any:
    layer = call.layer
    steps = (list(layer.stride), [side for sides in layer.padding for side in sides], list(layer.dilation))
    kinds = (layer.groups, layer.padding_mode, layer.flip, layer.precision, call.dtype, json.dumps(call.options))
    return OPERATORS[call.operator](first, second, bias, list(call.size), list(call.like), *steps, *kinds)


def call_of(operator: str, size: Any, like: Any, stride: Any, padding: Any, dilation: Any, *kinds: Any) -> Call:
    """From the arguments that follow the tensors."""
    groups, mode, flip, precision, dtype, options = kinds
    dims, sides = len(stride), tuple(zip(padding[::2], padding[1::2], strict=True))
    layer = Layer(dims, tuple(stride), sides, tuple(dilation), groups, mode, plain_layout(dims), flip, precision)
    return Call(layer, options_of(options), operator, dtype, tuple(size), tuple(like), is_kept=False)


@lru_cache(maxsize=64)
def options_of(text: str) -> Options:
    options = Options(*json.loads(text))
    return options._replace(config=tuple((field, value) for field, value in options.config))


def _kernel(operator: str, first: Tensor, second: Tensor, bias: Tensor | None, *arguments: Any) -> Any:
    call = call_of(operator, *arguments)
    if (result := call.launch(first, second, bias)).shape != call.size:
        raise InvalidProblem(f"size is {call.size}, but the result has shape {tuple(result.shape)}")
    return result


def _fake(operator: str, first: Tensor, second: Tensor, bias: Tensor | None, *arguments: Any) -> Tensor:
    call = call_of(operator, *arguments)
    return first.new_empty_strided(call.size, dense_like(call.size, call.like), dtype=call.dtype)


def _defined(operator: str) -> Any:
    name = f"convsmith::{_NAMES[operator]}"
    custom = torch.library.custom_op(name, partial(_kernel, operator), mutates_args=(), schema=_SCHEMA)
    custom.register_fake(partial(_fake, operator))
    return custom


OPERATORS = {operator: _defined(operator) for operator in _NAMES}


def _flops(operator: str, first: Any, second: Any, *_: Any, out_shape: Any, **__: Any) -> int:
    """From the tensors' shapes, as PyTorch's FlopCounterMode gives them."""
    shapes = {CONVOLUTION: (out_shape, second), INPUT_GRADIENT: (first, second), WEIGHT_GRADIENT: (second, out_shape)}
    result, weight = shapes[operator]
    return int(2 * math.prod(result) * math.prod(weight[1:]))


def teach_the_flop_counter() -> None:
    from torch.utils.flop_counter import register_flop_formula

    for operator, name in _NAMES.items():
        register_flop_formula(getattr(torch.ops.convsmith, name))(partial(_flops, operator))
