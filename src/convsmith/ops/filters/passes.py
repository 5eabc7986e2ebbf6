"""Turns an image filter's windows into passes over planes, with temporaries between them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product, starmap
from typing import NamedTuple

import numpy as np

from convsmith.ops.filters.recipe import Sweep, Window
from convsmith.program.address import Address
from convsmith.program.program import Program, Step
from convsmith.spec.conv import Axis
from convsmith.spec.dtype import DType
from convsmith.spec.expression import ACCUMULATOR, Expression, Instruction
from convsmith.spec.filter import FILL, FIRST_WEIGHT, HEIGHT, MAX_SEPARABLE_TAPS, NUDGE, WIDTH, FilterProblem
from convsmith.spec.sizes import round_up
from convsmith.spec.tensor import TensorSpec

# A call's arrays are these two, then the weights that are on a GPU.
SOURCE, RESULT = 0, 1
# A call's scalars are the fill value, the nudge, a one, and then the other weights.
_ONE = FIRST_WEIGHT
_UNCHANGED = Expression()
_IS_POSITIVE = Expression((Instruction(ACCUMULATOR), Instruction("negative", (0,)), Instruction("less", (1, 0))))
_WORTH_A_ROW = 16  # a shorter axis would leave most of a tile empty


class Outline(NamedTuple):
    """All that a filter's passes depend on, beside its arrays."""

    windows: tuple[Window, ...]
    summed: bool
    truncates_between: bool
    accumulator: DType
    in_place: bool  # the result shares elements with the input
    is_boolean: bool  # the result is of bytes, which a last pass turns into 0 and 1


class _Array(NamedTuple):
    spec: TensorSpec
    buffer: int
    offset_bytes: int = 0


class _Weights(NamedTuple):
    window: Window
    array: _Array | None
    first_scalar: int


class _Dimension(NamedTuple):
    size: int = 1
    source_stride: int = 0
    result_stride: int = 0
    sweep: Sweep | None = None


def program_of(outline: Outline, tensors: Sequence[TensorSpec]) -> Program:
    """The workspace holds the temporaries, and after them whatever each pass needs for itself."""
    source, result = _Array(tensors[SOURCE], SOURCE), _Array(tensors[RESULT], RESULT)
    copy = [_Weights(Window(()), None, _ONE)]
    passes = _paired(_weights(outline.windows, tensors), outline.summed) or [copy]
    truncates = outline.truncates_between and result.spec.dtype.is_integer
    # The last pass of a chain no longer reads the input. Any other way of writing over it needs a copy.
    copies = outline.in_place and (outline.summed or len(passes) == 1)
    temporary = _pitched(result.spec.shape, result.spec.dtype if truncates or copies else outline.accumulator)
    count = 1 if copies else 0 if outline.summed else min(len(passes) - 1, 2)
    temporaries = [_Array(temporary, len(tensors), i * round_up(temporary.span_bytes, 256)) for i in range(count)]

    steps, workspace = list[Step](), Address(len(tensors), count * round_up(temporary.span_bytes, 256))
    all_passes = [*passes, copy] if copies else passes
    for index, weights in enumerate(all_passes if result.spec.size else []):
        joins = outline.summed and index < len(passes)
        last = (joins and not copies) or index == len(all_passes) - 1
        target = result if last else temporaries[index % count]
        steps += _steps(weights, source, target, workspace, outline.accumulator, truncates, adds=joins and index > 0)
        if not joins or index == len(passes) - 1:
            source = target
    if outline.is_boolean and steps:
        steps += _steps(copy, result, result, workspace, outline.accumulator, epilogue=_IS_POSITIVE)
    return Program(tuple(tensors), (RESULT,), tuple(steps), workspace.offset_bytes)


def _pitched(shape: Sequence[int], dtype: DType) -> TensorSpec:
    """Long rows start on whole vectors."""
    padded = [*shape[:-1], *(round_up(size, 4) if size >= _WORTH_A_ROW else size for size in shape[-1:])]
    return replace(TensorSpec.dense(padded, dtype), shape=tuple(shape)).canonical()


def _weights(windows: Sequence[Window], tensors: Sequence[TensorSpec]) -> list[_Weights]:
    located, buffer, number = [], RESULT + 1, _ONE + 1
    for window in windows:
        located.append(_Weights(window, _Array(tensors[buffer], buffer) if window.on_gpu else None, number))
        buffer += window.on_gpu
        number += 0 if window.on_gpu else math.prod(sweep.taps for sweep in window.sweeps)
    return located


def _paired(weights: list[_Weights], summed: bool) -> list[list[_Weights]]:
    """Two lines of weights make one pass. Pairs form from the end, where an array's closest axes usually are."""

    def is_short_line(each: _Weights) -> bool:
        return len(each.window.sweeps) == 1 and each.window.sweeps[0].taps <= MAX_SEPARABLE_TAPS

    passes: list[list[_Weights]] = []
    while weights:
        pair = weights[-2:]
        alike = len(pair) == 2 and pair[0].window.flip == pair[1].window.flip
        taken = 2 if alike and not summed and all(map(is_short_line, pair)) else 1
        passes.insert(0, weights[-taken:])
        weights = weights[:-taken]
    return passes


def _dimensions(source: TensorSpec, result: TensorSpec, sweeps: Sequence[Sweep]) -> list[_Dimension]:
    """N, C, a D if there are three sweeps, H and W; and then any other axes that these cannot take in."""
    swept = {sweep.axis: sweep for sweep in sweeps}
    every = [
        _Dimension(*each, swept.get(axis))
        for axis, each in enumerate(zip(source.shape, source.strides, result.strides, strict=True))
    ]
    plane, others = [each for each in every if each.sweep], list[_Dimension]()
    for each in sorted(every, key=lambda each: abs(each.result_stride)):
        if each.sweep or each.size == 1:
            continue
        if others and each[1:3] == (
            others[-1].size * others[-1].source_stride,
            others[-1].size * others[-1].result_stride,
        ):
            others[-1] = others[-1]._replace(size=others[-1].size * each.size)
        else:
            others.append(each)
    while len(plane) < 2:
        chosen = max(others, key=lambda each: min(each.size, _WORTH_A_ROW), default=None)
        plane.append(others.pop(others.index(chosen)) if chosen else _Dimension())
    plane.sort(key=lambda each: (each.size > 1, -abs(each.source_stride)))
    others = [*others[:1], *sorted(others[1:], reverse=True)]
    channels, images, *looped = others + [_Dimension()] * (2 - len(others))
    return [images, channels, *plane, *looped]


def _weight_spec(weights: _Weights, plane: Sequence[_Dimension], accumulator: DType) -> tuple[TensorSpec, list[int]]:
    """As a pass sees them, and which of the call's scalars they are."""
    sweeps = [each.sweep if each.sweep in weights.window.sweeps else None for each in plane]
    taps = tuple(sweep.taps if sweep else 1 for sweep in sweeps)
    if weights.array:
        strides = (weights.array.spec.strides[sweep.weights_axis] if sweep else 0 for sweep in sweeps)
        return replace(weights.array.spec, shape=(1, 1, *taps), strides=(0, 0, *strides)), []
    given = weights.window.sweeps
    scalars = weights.first_scalar + np.arange(math.prod(taps)).reshape([sweep.taps for sweep in given])
    ordered = scalars.transpose([given.index(sweep) for sweep in sweeps if sweep])
    return TensorSpec((0, 1, *taps), (0,) * (2 + len(taps)), accumulator), ordered.ravel().tolist()


def _steps(
    weights: Sequence[_Weights],
    source: _Array,
    result: _Array,
    workspace: Address,
    accumulator: DType,
    truncates: bool = False,
    adds: bool = False,
    epilogue: Expression = _UNCHANGED,
) -> Iterator[Step]:
    """One pass: a step, or one for each index of the axes that a problem has no room for."""
    sweeps = [sweep for each in weights for sweep in each.window.sweeps]
    dimensions, rank = _dimensions(source.spec, result.spec, sweeps), 2 + max(len(sweeps), 2)
    plane, looped = dimensions[2:rank], dimensions[rank:]

    def spec(array: _Array, strides: Sequence[int]) -> TensorSpec:
        alignment = math.gcd(
            array.spec.alignment_bytes, *(step * array.spec.dtype.size_bytes for step in strides[rank:])
        )
        return TensorSpec(
            tuple(each.size for each in dimensions[:rank]), tuple(strides[:rank]), array.spec.dtype, alignment
        )

    x = spec(source, [each.source_stride for each in dimensions])
    y = spec(result, [each.result_stride for each in dimensions])
    axes = tuple(
        Axis(each.size, s.taps, before=s.before, after=s.taps - 1 - s.before)
        if (s := each.sweep)
        else Axis(each.size, 1)
        for each in plane
    )
    first_axis = WIDTH if len(weights) == 2 and plane[WIDTH].sweep in weights[0].window.sweeps else HEIGHT
    ordered = weights[::-1] if first_axis == WIDTH else weights
    specs, scalars = zip(*(_weight_spec(each, plane, accumulator) for each in ordered), strict=True)
    problem = FilterProblem(
        x,
        y,
        axes,
        weight=specs[0],
        groups=x.shape[1],
        flip=weights[0].window.flip,
        epilogue=epilogue.after_bias() if adds else epilogue,
        operands=(y,) if adds else (),
        borders=tuple(each.sweep.border if each.sweep else "replicate" for each in plane),
        accumulator=accumulator,
        skips_zeros=weights[0].window.skips_zeros and len(weights) == 1,
        row_weight=specs[1] if len(specs) == 2 else None,
        first_axis=first_axis,
        truncates_between=truncates and len(specs) == 2,
    )

    tables = [(each.array.buffer if each.array else SOURCE, 0) for each in ordered]
    for index in product(*(range(each.size) for each in looped)):
        read = source.offset_bytes + x.dtype.size_bytes * sum(
            i * d.source_stride for i, d in zip(index, looped, strict=True)
        )
        past = result.offset_bytes + y.dtype.size_bytes * sum(
            i * d.result_stride for i, d in zip(index, looped, strict=True)
        )
        places = ((source.buffer, read), tables[0], *[(result.buffer, past)] * (2 if adds else 1), *tables[1:])
        yield Step.of(
            problem,
            starmap(Address, places),
            workspace,
            (FILL, NUDGE, *(number for each in scalars for number in each)),
        )
