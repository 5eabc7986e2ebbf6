"""Finds the steps of a network that may run side by side.

A short step leaves most of the GPU idle, and its time is mostly latency. So it waits only for the steps whose memory it
shares. A long step fills the GPU by itself, and keeps its place in the order.
"""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from convsmith.program.address import Address
from convsmith.program.program import Step
from convsmith.runtime.overlap import ANY_ADDRESS, share_elements
from convsmith.spec.dtype import DType
from convsmith.spec.sizes import is_open, largest, typical
from convsmith.spec.target import Target
from convsmith.spec.tensor import TensorSpec

_SHORT_US = 8.0  # a step is short if it would take less at the peak rates of the memory and the tensor cores
_FARTHEST = 32  # steps that are further apart keep their order, which bounds the search and the arena's growth


class Order(NamedTuple):
    """Says when one step may run. Both fields hold indices of steps."""

    after: tuple[int, ...]  # it waits for these, and through them for all else that it must
    first_beside: int  # the first step that may still run when this one does; its own index if there is none


class _Access(NamedTuple):
    address: Address
    spec: TensorSpec
    writes: bool


def orders(steps: Sequence[Step], target: Target, ports: Collection[int] = ()) -> list[Order]:
    """Finds each step's order. Every step follows the first, and so follows whatever came before the program.

    The `ports` are the caller's buffers. Two of those may be one array, as when an output updates an input.
    """
    accesses = [list(_accesses(step)) if _is_short(step, target) else None for step in steps]
    ancestors, found = list[int](), list[Order]()  # the former has a bit for each step
    for index, own in enumerate(accesses):
        known, after, first_beside = 0, [], index
        unknown = (1 << index) - 1
        while unknown:
            other = unknown.bit_length() - 1
            if not other or index - other > _FARTHEST or _must_wait(own, accesses[other], ports):
                after.append(other)
                known |= ancestors[other] | 1 << other
            else:
                first_beside = other
            unknown &= ~known & ((1 << other) - 1)
        ancestors.append(known)
        found.append(Order(tuple(after), first_beside))
    return found


def _is_short(step: Step, target: Target) -> bool:
    """Slices of the batch must run one after another, or their values would not stay in L2."""
    if step.label.slice[1] > 1:
        return False
    rates = target.rates
    moving_us = sum(typical(tensor.distinct_bytes) for tensor in step.tensors) / (rates.memory_gb_per_s * 1e3)
    multiply_adds = sum(typical(launch.multiply_adds) for launch in step.launches)
    return max(moving_us, multiply_adds / (rates.tensor_macs * target.sm_count * rates.clock_ghz * 1e3)) < _SHORT_US


def _accesses(step: Step) -> Iterator[_Access]:
    for index, (address, spec) in enumerate(zip(step.addresses, step.tensors, strict=True)):
        yield _Access(address, spec, index in step.written)
    if size := largest(step.workspace_bytes):
        yield _Access(step.workspace, TensorSpec.dense([size], DType.uint8), True)


def _must_wait(own: list[_Access] | None, others: list[_Access] | None, ports: Collection[int]) -> bool:
    if own is None or others is None:
        return True
    return any(_overlap(a, b, ports) for a in own for b in others if a.writes or b.writes)


def _overlap(a: _Access, b: _Access, ports: Collection[int]) -> bool:
    """With open sizes, two views of one buffer are taken to overlap."""
    if a.address.buffer != b.address.buffer:
        return a.address.buffer in ports and b.address.buffer in ports
    if any(is_open(n) for each in (a, b) for n in (each.address.offset_bytes, *each.spec.shape, *each.spec.strides)):
        return True
    return share_elements(ANY_ADDRESS + a.address.offset_bytes, a.spec, ANY_ADDRESS + b.address.offset_bytes, b.spec)
