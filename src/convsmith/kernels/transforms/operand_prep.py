"""Gives an implicit-GEMM family operands that suit it: channels-last, in whole vectors, and with 32-bit offsets."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from convsmith.kernels.family import AnyConvFamily, Pins, Wrapper
from convsmith.kernels.transforms import relayout
from convsmith.kernels.transforms.patchify import patchified, widens_input
from convsmith.kernels.transforms.relayout import Copy
from convsmith.kernels.transforms.split_batch import parts_of
from convsmith.program.address import Address
from convsmith.program.program import Program
from convsmith.spec.conv import INPUT, SECOND, Axis, ConvProblem, FpropProblem, WgradProblem
from convsmith.spec.sizes import largest, round_up
from convsmith.spec.target import Target
from convsmith.spec.tensor import WIDEST_ACCESS_BYTES, TensorSpec
from convsmith.spec.transposed import Part

_UNCOMMON_TILE_HANDICAP = 1.12
_COPY_ALIGNMENT_BYTES = 256


class _Form(NamedTuple):
    parts: list[Part[Any]]  # as the family sees them; the largest first
    copies: dict[int, Copy]

    @property
    def problem(self) -> ConvProblem:
        first: ConvProblem = self.parts[0].problem
        return first


def _relayouts(problem: ConvProblem) -> dict[str, tuple[int, ...]]:
    return {"none": (), relayout.operand_name(problem, SECOND): (SECOND,), "input": (INPUT,), "both": (INPUT, SECOND)}


def _vector(problem: ConvProblem) -> int:
    return WIDEST_ACCESS_BYTES // problem.input.dtype.size_bytes


@lru_cache(maxsize=64)
def _form(family: AnyConvFamily, problem: ConvProblem, name: str) -> _Form:
    """A weight's channels can be padded only together with the input's. wgrad's operands can be padded separately.

    A weight that is stored with enough zeros already needs no copy.
    """
    is_wgrad, vector, copies = isinstance(problem, WgradProblem), _vector(problem), {}
    pads = (name == "both" or is_wgrad) and not widens_input(problem)
    pitch = family.padded_channels(problem.c, vector) if pads else problem.c
    if SECOND in _relayouts(problem)[name]:
        if isinstance(problem, FpropProblem) and problem.c < pitch <= problem.weight_pitch:
            problem = problem.with_weight_padded(pitch)
        elif isinstance(problem, FpropProblem):
            copies[SECOND], weight = _weight_copy(family, problem, pitch)
            problem = replace(problem, weight=weight, fixed_weight=False)
        else:
            copies[SECOND] = Copy(problem.second, problem.groups, family.padded_channels(problem.k, vector))
            problem = problem.with_tensor(SECOND, copies[SECOND].result)
    if INPUT in _relayouts(problem)[name]:
        problem = _without_skipped_pixels(problem)
        copies[INPUT] = Copy(problem.input, problem.groups, pitch)
        problem = replace(problem, input=copies[INPUT].result)
    whole = patchified(problem)
    if family.forms_addresses and isinstance(whole, FpropProblem):
        return _Form(parts_of(whole), copies)
    return _Form([Part(whole, {})], copies)


def _weight_copy(family: AnyConvFamily, problem: FpropProblem, pitch: int) -> tuple[Copy, TensorSpec]:
    """Contiguous filters are read like a row of pixels. That puts the taps outermost, which TMA cannot follow."""
    weight, groups = problem.weight, problem.groups if problem.groups_along_channels else 1
    if weight.strides[0] == 1 and (family.forms_addresses or math.prod(weight.shape[2:]) == 1):
        order = (2, 1, *range(3, len(weight.shape)), 0)
        copy = Copy(weight.permuted(order), groups, pitch)
        return copy, copy.result.permuted([order.index(axis) for axis in sorted(order)])
    return (copy := Copy(weight, groups, pitch)), copy.result


def _without_skipped_pixels(problem: ConvProblem) -> ConvProblem:
    axes, x = list(problem.axes), problem.input
    shape, strides = list(x.shape), list(x.strides)
    for index, axis in enumerate(axes):
        if axis.taps == axis.input_dilation == 1 and not axis.before and not axis.after:
            axes[index], shape[2 + index] = Axis(axis.outputs, 1), axis.outputs
            strides[2 + index] *= axis.stride
    read = replace(x, shape=tuple(shape), strides=tuple(strides)).canonical()
    return replace(problem, input=read, axes=tuple(axes))


@lru_cache(maxsize=16)
def _usual_relayouts(family: AnyConvFamily, problem: ConvProblem, target: Target) -> list[str]:
    """The relayouts that let more be loaded in whole vectors. Padding may at most double the channels."""
    vector, as_given, is_wgrad = _vector(problem), patchified(problem), isinstance(problem, WgradProblem)
    if not problem.pixels or not (
        family.forms_addresses or problem.input.is_planar or family.why_unsupported(as_given, target)
    ):
        return ["none"]
    channels = {INPUT: as_given.c, SECOND: as_given.k if is_wgrad else as_given.c}
    lacking = {b for b in (INPUT, SECOND) if as_given.tensors[b].vector_width(1, channels[b]) < vector}
    # A border that reflects or wraps is often chosen for the largest images, which should need no temporary.
    keeps_input = problem.folds_border and not problem.has_depth
    if is_wgrad:
        lacking = {b for b in lacking if 2 * channels[b] > vector or (b == INPUT and widens_input(problem))}
    elif problem.c % vector and not widens_input(problem):
        return ["none"] if keeps_input or 2 * problem.c <= vector else ["none", "both"]
    wanted = [set(), lacking - {INPUT}, set() if keeps_input else lacking]
    return [name for name, buffers in _relayouts(problem).items() if set(buffers) in wanted]


class OperandPrep(Wrapper[ConvProblem]):
    """A family whose configs have a `tile_m`, and a `relayout` that names which operands are copied first."""

    def why_unsupported(self, problem: ConvProblem, target: Target) -> str | None:
        names = _usual_relayouts(self.inner, problem, target)
        reasons = [self.inner.why_unsupported(_form(self.inner, problem, name).problem, target) for name in names]
        return reasons[-1] if all(reasons) else None

    def proposals(self, problem: ConvProblem, target: Target, pins: Pins) -> Iterator[Any]:
        rest = Pins({field: value for field, value in pins.items() if field != "relayout"})
        for name in pins.among("relayout", _usual_relayouts(self.inner, problem, target)):
            if name not in _relayouts(problem) or (name != "none" and not problem.pixels):
                continue
            if not self.inner.why_unsupported(seen := _form(self.inner, problem, name).problem, target):
                for config in self.inner.proposals_for(seen, target, rest):
                    yield config if name == "none" else config._replace(relayout=name)

    def why_config_unsupported(self, problem: ConvProblem, target: Target, config: Any) -> str | None:
        return self.inner.why_config_unsupported(_form(self.inner, problem, config.relayout).problem, target, config)

    def estimate(self, problem: ConvProblem, target: Target, config: Any) -> float:
        parts, copies = _form(self.inner, problem, config.relayout)
        total_us = sum(self.inner.estimate(part.problem, target, config) for part in parts)
        return total_us + (_relayout_us(self.inner, problem, target, config.relayout) if copies else 0)

    def build(self, problem: ConvProblem, target: Target, config: Any) -> Program:
        """The workspace holds the family's own, and then the copies."""
        parts, copies = _form(self.inner, problem, config.relayout)
        plans, workspace = [self.inner.build(part.problem, target, config) for part in parts], len(problem.tensors)
        offsets, end = {}, max(largest(plan.workspace_bytes) for plan in plans)
        for buffer, copy in copies.items():
            offsets[buffer] = round_up(end, _COPY_ALIGNMENT_BYTES)
            end = offsets[buffer] + largest(copy.result.span_bytes)

        labels = {"family": self.name, "config": config._asdict()}
        launches = [relayout.launch(problem, copies, offsets, workspace, target, **labels)] if copies else []
        for part, plan in zip(parts, plans, strict=True):
            moves = {buffer: Address(buffer, past) for buffer, past in part.offsets_bytes.items()}
            copied = {buffer: Address(workspace, offset) for buffer, offset in offsets.items()}
            launches += (launch.relocated(moves).relocated(copied) for launch in plan.launches)
        return Program.of(problem, launches, round_up(end, WIDEST_ACCESS_BYTES))

    def approach(self, config: Any) -> object:
        return config.relayout, self.inner.approach(config)

    def design(self, config: Any) -> object:
        return config._replace(tile_m=0)

    def handicap(self, config: Any) -> float:
        """Among near equals, a common tile (2^n or 3 * 2^n pixels) wins: other image sizes will reuse its binary."""
        return 1 if config.tile_m // (config.tile_m & -config.tile_m) <= 3 else _UNCOMMON_TILE_HANDICAP


@lru_cache(maxsize=64)
def _relayout_us(family: AnyConvFamily, problem: ConvProblem, target: Target, name: str) -> float:
    return relayout.estimate(_form(family, problem, name).copies, target)
