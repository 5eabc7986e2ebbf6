"""PyTorch tensors. This is the warm path that eager users pay for, so it reads each tensor's fields directly."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from convsmith.errors import InvalidProblem, Unsupported
from convsmith.program.program import Launcher
from convsmith.runtime.arrays.library import Allocator, ArrayInfo, Library, Shortcut, Signature
from convsmith.runtime.torch_private import (
    any_autocast,
    current_gpu,
    dispatch_modes,
    empty_on_current_gpu,
    in_forward_mode,
    is_transformed,
    jit_trace,
    raw_stream,
)
from convsmith.spec.conv import OUTPUT
from convsmith.spec.dtype import DType, as_dtype
from convsmith.spec.tensor import TensorSpec, alignment_of

_grad_mode: Any = torch.is_grad_enabled
AUTOCAST_TYPES = (torch.float16, torch.bfloat16, torch.float32)


def is_traced() -> bool:
    """Whether something watches the dispatcher, and would miss a launch that goes round it."""
    return bool(dispatch_modes() or jit_trace() or is_transformed())


def needs_gradient(arrays: Sequence[Any]) -> bool:
    if _grad_mode():
        for array in arrays:
            if getattr(array, "requires_grad", False):
                return True
    return in_forward_mode()


def autocast_type(lead: Any) -> Any:
    """What autocast converts a convolution's operands to, if it is on where this one is."""
    if not any_autocast() or not torch.is_autocast_enabled(kind := "cuda" if lead.is_cuda else "cpu"):
        return None
    return torch.get_autocast_dtype(kind)


def is_autocast(array: Any) -> bool:
    return isinstance(array, torch.Tensor) and array.dtype in AUTOCAST_TYPES


def converted(tensor: Any, dtype: Any) -> Any:
    """None stays None. The named methods take half the time of `to`."""
    if tensor is None or tensor.dtype is dtype:
        return tensor
    return (
        tensor.half() if dtype is torch.float16 else tensor.bfloat16() if dtype is torch.bfloat16 else tensor.to(dtype)
    )


def described_together(first: Any, second: Any, bias: Any) -> tuple[Signature, list[int]]:
    """Spelled out, since each Python call would add a few percent to a small layer's host time."""
    addresses = [first.data_ptr(), second.data_ptr()]
    # fmt: off
    signature: Signature = (
        first.shape, first.stride(), first.dtype, first.device, addresses[0] & 15, first.is_neg(),
        second.shape, second.stride(), second.dtype, second.device, addresses[1] & 15, second.is_neg(),
    )
    # fmt: on
    if bias is not None:
        addresses.append(bias.data_ptr())
        signature += (bias.shape, bias.stride(), bias.dtype, bias.device, addresses[2] & 15, bias.is_neg())
    return signature, addresses


def _empty_on(gpu: int | None) -> Any:
    device = torch.device("cpu") if gpu is None else torch.device("cuda", gpu)
    return lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device=device)


def stream_on(gpu: int) -> int:
    """The current one. A CPU tensor's device is -1."""
    return raw_stream(gpu) if gpu >= 0 else 0


def stream_named(handle: int, device: Any) -> Any:
    return torch.cuda.ExternalStream(handle, device) if handle else torch.cuda.default_stream(device)


class Torch(Library):
    reserves_for_graphs = True

    def describe(self, array: Any, stream: int, held: list[Any]) -> tuple[Signature, int]:
        backward = _grad_mode() and array.requires_grad
        if backward or (in_forward_mode() and forward_ad.unpack_dual(array).tangent is not None):
            raise Unsupported(
                "a tensor requires a gradient, which only a convolution of PyTorch tensors computes; "
                "call under torch.no_grad(), or pass tensor.detach()"
            )
        try:
            address = array.data_ptr()
            return (self, array.shape, array.stride(), array.dtype, array.device, address & 15, array.is_neg()), address
        except RuntimeError as error:
            raise InvalidProblem(f"a tensor has no plain strided storage ({error}); pass a dense one") from error

    def interpret(self, signature: Signature, argument: str, types: Sequence[DType]) -> ArrayInfo:
        _, shape, strides, dtype, device, low_bits, negated = signature
        if device.type not in ("cpu", "cuda"):
            raise InvalidProblem(f"{argument} is on {device}; move it to the CPU or to a CUDA GPU")
        if negated:
            raise InvalidProblem(f"{argument} is a lazily negated view; pass {argument}.resolve_neg()")
        spec = TensorSpec(tuple(shape), strides, as_dtype(dtype, argument, types), alignment_of(low_bits))
        return ArrayInfo(spec, device.index if device.type == "cuda" else None)

    def allocator(self, spec: TensorSpec, gpu: int | None) -> Allocator:
        shape, strides, dtype = spec.shape, spec.strides, getattr(torch, spec.dtype.name)
        anywhere = _empty_on(gpu)

        def allocate(stream: int | None) -> tuple[Any, int]:
            if stream is None or gpu is None:
                is_quick = gpu is not None and empty_on_current_gpu and current_gpu() == gpu
                array = (empty_on_current_gpu if is_quick else anywhere)(shape, strides, dtype)
                return array, array.data_ptr()
            # The caching allocator orders the reuse of memory by the stream on which it was allocated.
            with torch.cuda.stream(stream_named(stream, torch.device("cuda", gpu))):
                return allocate(None)

        return allocate

    def current_stream(self, array: Any) -> int:
        return raw_stream(array.get_device()) if array.is_cuda else 0

    def at_a_glance(self, first: Any, second: Any, bias: Any) -> tuple[Signature, list[int], int] | None:
        if dispatch_modes() or jit_trace() or is_transformed() or in_forward_mode():
            return None
        try:
            signature, addresses = described_together(first, second, bias)
        except (AttributeError, RuntimeError):  # one is no dense tensor, which the long way will explain
            return None
        if _grad_mode() and (second.requires_grad or first.requires_grad or (bias is not None and bias.requires_grad)):
            return (signature, autocast_type(first)), [], 0
        return (
            None if any_autocast() else (signature, addresses, raw_stream(first.get_device()) if first.is_cuda else 0)
        )

    def shortcut(self, run: Launcher, result: TensorSpec, workspace: TensorSpec, gpu: int | None) -> Shortcut:
        own, spare = ((t.shape, t.strides, getattr(torch, t.dtype.name)) for t in (result, workspace))
        anywhere, needs_workspace = _empty_on(gpu), workspace.size > 0
        can_be_quick = gpu is not None and empty_on_current_gpu is not None

        def call(addresses: list[int], stream: int) -> Any:
            empty = empty_on_current_gpu if can_be_quick and current_gpu() == gpu else anywhere
            addresses.insert(OUTPUT, (array := empty(*own)).data_ptr())
            if needs_workspace:
                scratch = empty(*spare)  # it must outlive the launch
                addresses.append(scratch.data_ptr())
            run(addresses, (), stream)
            return array

        return call

    def tracks(self, arrays: list[Any]) -> bool:
        return needs_gradient(arrays) or is_traced()

    def autocast(self, arrays: list[Any], stream: int | None) -> list[Any]:
        if not any_autocast() or (dtype := autocast_type(arrays[0])) is None:
            return arrays
        if stream is not None and arrays[0].is_cuda:
            with torch.cuda.stream(stream_named(stream, arrays[0].device)):
                return self.autocast(arrays, None)
        return [converted(a, dtype) if is_autocast(a) else a for a in arrays]

    def note_write(self, array: Any, held: list[Any]) -> None:
        if not array.is_inference():
            torch.autograd.graph.increment_version(array)
