"""Divides an engine's ranges into classes of sizes. Each class gets one program, with kernels that suit its sizes."""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import product
from typing import Any

from convsmith.engine.build import Build, Request
from convsmith.engine.network import Network
from convsmith.graph.views import order_of
from convsmith.program.program import Step
from convsmith.spec.sizes import Undecided, is_open
from convsmith.spec.substitution import Template
from convsmith.spec.tensor import TensorSpec, channels_last
from convsmith.spec.terms import Range, evaluate

Box = tuple[Range, ...]  # a part of each of the network's ranges
_CLASSES_FOR_SPEED = 6
_WIDEST_SPREAD = 4  # a class whose largest input is at most this many times its smallest is not divided for speed
MAX_CLASSES = 32


def _halves(box: Box, whole: Box, index: int, first_above: int) -> list[Box]:
    """A part keeps the user's `opt` if it holds that."""
    own, opt = box[index], whole[index].typical
    parts = (own._replace(most=first_above - own.step), own._replace(least=first_above))
    centred = (part._replace(typical=opt if opt in part.values else part.middle) for part in parts)
    return [(*box[:index], part, *box[index + 1 :]) for part in centred]


def divided_for_speed(network: Network) -> list[Box]:
    """Halves the class whose inputs differ most in size, along the range that contributes most to that."""
    powers = Counter[object]()
    for port in network.inputs:
        powers |= Counter(port.shape or ())

    def spreads(box: Box) -> list[float]:
        return [(each.most / each.least) ** powers[each.name] for each in box]

    boxes = [network.ranges]
    while len(boxes) < _CLASSES_FOR_SPEED:
        box = max(boxes, key=lambda each: math.prod(spreads(each)))
        if math.prod(own := spreads(box)) <= _WIDEST_SPREAD:
            break
        index, at = own.index(max(own)), boxes.index(box)
        boxes[at : at + 1] = _halves(box, network.ranges, index, max(box[index].middle, box[index].values[1]))
    return boxes


def divided_to_decide(box: Box, whole: Box, error: Undecided) -> list[Box] | None:
    """Two parts, at a size where the error's condition changes sign. None if no edge of the box shows one."""
    if (condition := error.condition) is None:
        return None
    names = [each.name for each in box]
    for index, along in enumerate(box):
        for corner in product(*((each.least, each.most) for each in box)) if along in condition.ranges else ():

            def is_negative(size: int, corner: Sequence[int] = corner, name: str = along.name) -> bool:
                return bool(evaluate(condition.expression, dict(zip(names, corner, strict=True)) | {name: size}) < 0)

            if (last := is_negative(along.most)) != is_negative(along.least):
                first = bisect_left(along.values, True, key=lambda size: is_negative(size) == last)
                return _halves(box, whole, index, along.values[first])
    return None


def opened(network: Network, request: Request, box: Box) -> Request | None:
    """The request of a class, whose inputs lie as these do. None unless they are dense and aligned."""
    inputs, shapes = [], network.opened([spec.shape for spec in request.inputs], box)
    for spec, shape in zip(request.inputs, shapes, strict=True):
        orders = [None, channels_last(len(shape)) if len(shape) > 2 else None, order_of(spec.strides)]
        fitting = [order for order in orders if TensorSpec.dense(spec.shape, spec.dtype, order).canonical() == spec]
        if not fitting:
            return None
        inputs.append(TensorSpec.dense(shape, spec.dtype, fitting[0]).canonical())
    return Request(tuple(inputs), ranges=box)


def open_axes(builds: Sequence[Build]) -> list[list[bool]]:
    """For each axis of each output, whether any of these classes leaves it open."""
    outputs = zip(*(build.outputs for build in builds), strict=True)
    return [[any(map(is_open, axis)) for axis in zip(*(s.shape for s in specs), strict=True)] for specs in outputs]


class _StepsAt(Sequence[Step]):
    """A class's steps at given sizes. They are worked out when first read, which a GPU's first call does not do."""

    def __init__(self, template: Template[tuple[Step, ...]], sizes: Mapping[str, int]) -> None:
        self._template, self._sizes = template, sizes

    @cached_property
    def _steps(self) -> tuple[Step, ...]:
        return self._template.at(self._sizes)

    def __getitem__(self, index: Any) -> Any:
        return self._steps[index]

    def __len__(self) -> int:
        return len(self._template.record)


class SizeClass:
    """A build whose program holds open sizes."""

    def __init__(self, request: Request, build: Build) -> None:
        self._ranges, self._inputs, self.build = request.ranges, Template(request.inputs), build
        # Only the CPU needs a step's problem, and the second call with new sizes waits for this copy.
        self._steps = Template(tuple(replace(s, problem=None) if build.basis else s for s in build.program.steps))
        self._rest = Template(replace(build, program=replace(build.program, steps=())))

    def takes(self, inputs: Sequence[TensorSpec], sizes: Mapping[str, int]) -> bool:
        if not all(sizes[each.name] in each.values for each in self._ranges):
            return False
        return all(own.canonical() == given for own, given in zip(self._inputs.at(sizes), inputs, strict=True))

    def at(self, sizes: Mapping[str, int]) -> Build:
        rest = self._rest.at(sizes)
        return replace(rest, program=replace(rest.program, steps=_StepsAt(self._steps, sizes)))
