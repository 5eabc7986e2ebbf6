"""Evaluates an epilogue with PyTorch's own operators, which it can differentiate."""

from typing import Any

import torch
from torch import Tensor

from convsmith.ops.trace_epilogue import Traced
from convsmith.spec.expression import OPERAND, SCALAR
from convsmith.spec.functions import FUNCTIONS


def apply_in_torch(name: str, *inputs: Any) -> Any:
    if spelled_out := FUNCTIONS[name].torch:
        return spelled_out(torch, *inputs)
    return getattr(torch if hasattr(torch, name) else torch.nn.functional, name)(*inputs)


def evaluate(epilogue: Traced, accumulators: Tensor) -> Tensor:
    def leaf(_: int, name: str, slot: int) -> Any:
        if name == OPERAND:
            return torch.as_tensor(epilogue.arrays[slot]).to(accumulators.dtype)
        return epilogue.scalars[slot] if name == SCALAR else accumulators

    def apply(_: int, name: str, inputs: list[Any]) -> Any:
        if not any(isinstance(value, Tensor) for value in inputs):
            inputs[0] = accumulators.new_full((), inputs[0])
        return apply_in_torch(name, *inputs)

    result: Tensor = epilogue.expression.fold(leaf, apply)[-1]
    return result
