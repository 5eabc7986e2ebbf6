"""The autograd function of eager training, for a call whose operands lie just as those of an earlier one did.

PyTorch's own convolution runs no Python in either pass, so to keep up with it this one looks nothing up twice. Whatever
is unusual goes the general way of derivatives.py.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from convsmith.ops.autograd.calls import Call
from convsmith.ops.autograd.derivatives import bare_apply, bias_gradient, gradients, needs_only_values
from convsmith.ops.prepared import Prepared
from convsmith.runtime.arrays.torch_tensors import converted, stream_on
from convsmith.spec.problem import OUTPUT


@dataclass(eq=False, slots=True)
class Repeat:
    """The result has the type of the first operand. The launches are filled in as they are first made."""

    call: Call
    gpu: int  # or -1
    forward: Prepared | None = None
    # By how the gradient lies and what is wanted: each operand's index, its launch, and the sources of that.
    backward: dict[Any, list[tuple[int, Prepared, int, int]]] = field(default_factory=dict)

    def __call__(self, first: Tensor, second: Tensor, bias: Tensor | None) -> Any:
        return _repeated(first, second, bias, self)


class _Repeated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, first: Tensor, second: Tensor, bias: Any, repeat: Repeat) -> Any:
        narrow = converted(second, repeat.call.dtype)
        addresses = [first.data_ptr(), narrow.data_ptr()]
        ctx.save_for_backward(first, second, narrow)
        ctx.seen = (repeat, *addresses)
        if bias is not None:
            addresses.append((bias := converted(bias, repeat.call.dtype)).data_ptr())
        if ready := repeat.forward:
            return ready.launch(addresses, OUTPUT, None, (), stream_on(repeat.gpu), None, [])
        result = repeat.call.launch(first, narrow, bias)
        repeat.forward = repeat.call.settled(first, narrow, bias)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        (repeat, a, b), wanted, (first, second, narrow) = ctx.seen, ctx.needs_input_grad, ctx.saved_tensors
        # A hook on saved tensors may hand back others.
        if not needs_only_values(gradient) or first.data_ptr() != a or narrow.data_ptr() != b:
            return (*gradients(repeat.call, first, second, narrow, gradient, wanted), None)
        addresses = (a, b, gradient.data_ptr())
        key = (wanted, first.stride(), narrow.stride(), gradient.stride(), addresses[2] & 15, gradient.is_neg())
        if (steps := repeat.backward.get(key)) is None:
            results = gradients(repeat.call, first, second, narrow, gradient, wanted)
            _learn(repeat, key, repeat.call.derived(first, second), (first, narrow, gradient), wanted)
            return (*results, None)
        results, stream = [None, None, bias_gradient(gradient) if wanted[2] else None, None], stream_on(repeat.gpu)
        for index, ready, i, j in steps:
            results[index] = ready.launch([addresses[i], addresses[j]], OUTPUT, None, (), stream, None, [])
        return tuple(results)


def _learn(repeat: Repeat, key: Any, derived: Any, sources: tuple[Tensor, ...], wanted: tuple[bool, ...]) -> None:
    steps = [(n, call.settled(sources[i], sources[j]), i, j) for n, (call, i, j) in enumerate(derived) if wanted[n]]
    if all(ready for _, ready, _, _ in steps):
        repeat.backward[key] = steps


_repeated: Any = bare_apply(_Repeated)
