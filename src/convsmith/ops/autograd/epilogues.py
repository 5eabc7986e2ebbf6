"""An epilogue in PyTorch's own operators, which it can differentiate."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from convsmith.ops.trace_epilogue import Traced
from convsmith.spec.expression import NUMBER, OPERAND, SUM


def _bound(of_tensors: Callable[..., Tensor], by_number: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def function(a: Any, b: Any) -> Tensor:
        if not isinstance(a, Tensor):
            return by_number(b, a)
        return of_tensors(a, b) if isinstance(b, Tensor) else by_number(a, b)

    return function


TORCH_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "negative": operator.neg,
    "minimum": _bound(torch.minimum, torch.clamp_max),
    "maximum": _bound(torch.maximum, torch.clamp_min),
    "leaky_relu": lambda x, slope: torch.where(x > 0, x, x * slope),
    "elu": lambda x, alpha: torch.where(x > 0, x, alpha * torch.expm1(x.clamp_max(0))),
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    **{name: getattr(torch, name) for name in ("abs", "exp", "sqrt", "round", "tanh", "sigmoid", "relu")},
    **{name: getattr(functional, name) for name in ("relu6", "silu", "hardsigmoid", "hardswish", "mish", "gelu")},
}


def evaluate(epilogue: Traced, sums: Tensor) -> Tensor:
    values: list[Any] = []
    for name, inputs in epilogue.expression.instructions:
        if name == SUM:
            values.append(sums)
        elif name == OPERAND:
            values.append(torch.as_tensor(epilogue.arrays[inputs[0]]).to(sums.dtype))
        elif name == NUMBER:
            values.append(epilogue.numbers[inputs[0]])
        else:
            first, *rest = (values[index] for index in inputs)
            if not any(isinstance(value, Tensor) for value in (first, *rest)):
                first = sums.new_full((), first)
            values.append(TORCH_FUNCTIONS[name](first, *rest))
    result: Tensor = values[-1]
    return result
