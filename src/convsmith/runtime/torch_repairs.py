"""Repairs to the shapes that PyTorch before 2.13 gives while it exports a module. They hold only during our export.

Like torch_private.py, this module uses PyTorch's private names. Delete it when pyproject.toml asks for PyTorch 2.13.
"""

import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import _meta_registrations
from torch._decomp import decompositions
from torch._subclasses import fake_impls
from torch.fx.experimental.symbolic_shapes import statically_known_true


def _lstm_layer(original: Callable[..., Any], x: Any, state: Sequence[Any], *rest: Any, **named: Any) -> Any:
    """PyTorch's leaves an extra axis on the final states, unless the batch is one."""
    y, finals = original(x, state, *rest, **named)
    return y, tuple(final.reshape(first.shape) for final, first in zip(finals, state, strict=True))


def _slice(_mode: Any, _operator: Any, x: Any, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Any:
    """Where an index may lie past the end of an open axis, PyTorch's takes the length to depend on data."""
    shape, strides, size = list(x.shape), list(x.stride()), x.shape[dim]

    def clamped(index: Any) -> Any:
        if index < 0:
            return index + size if statically_known_true(-index <= size) else torch.sym_max(index + size, 0)
        return index if statically_known_true(index <= size) else torch.sym_min(index, size)

    first = 0 if start is None else clamped(start)
    length = (size if end is None or statically_known_true(end == sys.maxsize) else clamped(end)) - first
    length = length if statically_known_true(length >= 0) else torch.sym_max(length, 0)
    shape[dim], strides[dim] = (length + step - 1) // step, strides[dim] * step
    return x.as_strided(shape, strides, x.storage_offset() + first * x.stride(dim))


@contextmanager
def repaired_shapes(has_open_sizes: bool) -> Iterator[None]:
    patches: list[Any] = []
    if torch.__version__ < (2, 13):  # type: ignore[operator]
        lstm_layer = partial(_lstm_layer, decompositions.one_layer_lstm)
        patches.append(mock.patch.object(decompositions, "one_layer_lstm", lstm_layer))
        if has_open_sizes:
            patches.append(mock.patch.dict(fake_impls.op_implementations_dict, {torch.ops.aten.slice.Tensor: _slice}))
            # PyTorch's makes a guard of the remainder, which would tie a pool to even sizes or to odd ones.
            patches.append(mock.patch.object(_meta_registrations, "div_rtn", operator.floordiv))
    with ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch)
        yield
