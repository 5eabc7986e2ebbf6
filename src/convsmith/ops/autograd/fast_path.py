"""The autograd function of eager training, for a call whose operands lie just as those of an earlier one did.

PyTorch's own convolution runs no Python in either pass, so to keep up with it this one looks nothing up twice. Whatever
is unusual goes the general way of derivatives.py.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from convsmith.execute.executable import conversion
from convsmith.ops.autograd.calls import Call
from convsmith.ops.autograd.derivatives import bias_gradient, gradients, needs_only_values
from convsmith.runtime.arrays import library_of
from convsmith.runtime.arrays.library import Shortcut
from convsmith.runtime.arrays.torch_tensors import converted, stream_on
from convsmith.runtime.gpu import gpu_at
from convsmith.runtime.torch_private import bare_apply
from convsmith.spec.dtype import as_dtype
from convsmith.spec.tensor import TensorSpec, alignment_of, dense_like


@dataclass(eq=False, slots=True)
class Repeat:
    """The result has the type of the first operand. The launches are filled in as they are first made."""

    call: Call
    gpu: int  # or -1
    downcast: Callable[[Tensor, int], tuple[Tensor, int]]  # the second operand in that type, and its address
    forward: Shortcut | None = None
    # By how the gradient lies and what is wanted: each operand's index, its launch, and the sources of that.
    backward: dict[Any, list[tuple[int, Shortcut, int, int]]] = field(default_factory=dict)

    def __call__(self, first: Tensor, second: Tensor, bias: Tensor | None) -> Any:
        return _repeated(first, second, bias, self)


def repeat_of(call: Call, first: Tensor, second: Tensor) -> Repeat:
    return Repeat(call, first.get_device(), _downcaster(call, second))


def _downcaster(call: Call, second: Tensor) -> Callable[[Tensor, int], tuple[Tensor, int]]:
    """Autocast converts a float32 weight at each call, and a launch of ours costs the host less than PyTorch's."""

    def by_pytorch(tensor: Tensor, stream: int) -> tuple[Tensor, int]:
        return (downcast := converted(tensor, call.dtype)), downcast.data_ptr()

    shape, strides = tuple(second.shape), second.stride()
    is_dense = second.numel() and not second.is_neg() and dense_like(shape, strides) == strides
    if not (second.is_cuda and is_dense) or second.dtype is call.dtype:
        return by_pytorch
    gpu, dtype = gpu_at(second.get_device()), as_dtype(call.dtype, "autocast")
    source = TensorSpec((second.numel(),), (1,), as_dtype(second.dtype, "weight"), alignment_of(second.data_ptr()))
    convert = conversion(gpu, source, dtype)
    allocate = library_of(second, "weight").allocator(TensorSpec(shape, strides, dtype), gpu.ordinal)

    def by_us(tensor: Tensor, stream: int) -> tuple[Tensor, int]:
        downcast, address = allocate(None)
        convert([address, tensor.data_ptr()], (), stream)
        return downcast, address

    return by_us


class _Repeated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, first: Tensor, second: Tensor, bias: Any, repeat: Repeat) -> Any:
        downcast, address = repeat.downcast(second, stream := stream_on(repeat.gpu))
        addresses = [first.data_ptr(), address]
        ctx.save_for_backward(first, second, downcast)
        ctx.seen = (repeat, *addresses)
        if bias is not None:
            addresses.append((bias := converted(bias, repeat.call.dtype)).data_ptr())
        if ready := repeat.forward:
            return ready(addresses, stream)
        result = repeat.call.launch(first, downcast, bias)
        repeat.forward = repeat.call.settled(first, downcast, bias)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        (repeat, a, b), wanted, (first, second, downcast) = ctx.seen, ctx.needs_input_grad, ctx.saved_tensors
        # A hook on saved tensors may hand back others.
        if not needs_only_values(gradient) or first.data_ptr() != a or downcast.data_ptr() != b:
            return (*gradients(repeat.call, first, second, downcast, gradient, wanted), None)
        addresses = (a, b, gradient.data_ptr())
        key = (wanted, first.stride(), downcast.stride(), gradient.stride(), addresses[2] & 15, gradient.is_neg())
        if (steps := repeat.backward.get(key)) is None:
            results = gradients(repeat.call, first, second, downcast, gradient, wanted)
            _learn(repeat, key, repeat.call.derived(first, second), (first, downcast, gradient), wanted)
            return (*results, None)
        results, stream = [None, None, bias_gradient(gradient) if wanted[2] else None, None], stream_on(repeat.gpu)
        for index, ready, i, j in steps:
            results[index] = ready([addresses[i], addresses[j]], stream)
        return tuple(results)


def _learn(repeat: Repeat, key: Any, derived: Any, sources: tuple[Tensor, ...], wanted: tuple[bool, ...]) -> None:
    steps = [(n, call.settled(sources[i], sources[j]), i, j) for n, (call, i, j) in enumerate(derived) if wanted[n]]
    if all(ready for _, ready, _, _ in steps):
        repeat.backward[key] = steps


_repeated: Any = bare_apply(_Repeated)
