"""The benchmark's layers, read from CSV files."""

import csv
import math
import re
from abc import ABC, abstractmethod
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from convsmith.errors import InvalidProblem
from convsmith.ops import conv, gradients
from convsmith.ops.geometry import fitting_sizes
from convsmith.runtime.text_files import decoded
from convsmith.spec.conv import Axis

FOLDER, ATTENTION_SUITE = Path(__file__).with_name("workloads"), "attention"
Shape = tuple[int, ...]


@dataclass(frozen=True)
class ConvLayer(ABC):
    """A row of a suite. Each subclass has the columns of one number of dimensions."""

    name: str
    n: int
    c: int
    k: int
    groups: int

    @property
    @abstractmethod
    def axes(self) -> tuple[Axis, ...]: ...

    def direction_of(self, named: str) -> str:
        """The direction of the convolution that the other members describe, for one that the user names."""
        return named

    @property
    def channels(self) -> tuple[int, int]:
        """Of the input and the result."""
        return self.c, self.k

    @property
    def shapes(self) -> tuple[Shape, Shape]:
        """Of the input and the weight."""
        (c, k), axes = self.channels, self.axes
        return (self.n, c, *(axis.size for axis in axes)), (k, c // self.groups, *(axis.taps for axis in axes))

    @property
    def arguments(self) -> tuple[Any, ...]:
        """The stride, padding, dilation and groups."""
        return *zip(*((axis.stride, axis.before, axis.dilation) for axis in self.axes), strict=True), self.groups

    @property
    def outputs(self) -> Shape:
        return tuple(axis.outputs for axis in self.axes)

    def operand_shapes(self, direction: str) -> tuple[Shape, Shape]:
        (x, weight), y = self.shapes, (self.n, self.channels[1], *self.outputs)
        return {"fprop": (x, weight), "dgrad": (y, weight), "wgrad": (x, y)}[direction]

    def call(self, direction: str, first: Any, second: Any) -> tuple[Any, ...]:
        """The public operator and its arguments."""
        name = f"conv{len(self.axes)}d"
        if direction == "fprop":
            return getattr(conv, name), first, second, None, *self.arguments
        if direction == "dgrad":
            return getattr(gradients, f"{name}_input"), self.shapes[0], second, first, *self.arguments
        return getattr(gradients, f"{name}_weight"), first, self.shapes[1], second, *self.arguments

    @property
    def flops(self) -> int:
        return 2 * self.n * math.prod(self.outputs) * math.prod(self.shapes[1])

    def elements(self, direction: str) -> int:
        """Those that must cross device memory. A stride may skip inputs, but their gradients are still written."""
        read = (axis.size if direction == "dgrad" else min(axis.size, axis.outputs * axis.taps) for axis in self.axes)
        c, k = self.channels
        return self.n * (c * math.prod(read) + k * math.prod(self.outputs)) + math.prod(self.shapes[1])


@dataclass(frozen=True)
class Layer(ConvLayer):
    h: int
    w: int
    r: int
    s: int
    pad_h: int
    pad_w: int
    stride_h: int
    stride_w: int
    dil_h: int
    dil_w: int

    @property
    def axes(self) -> tuple[Axis, ...]:
        return (
            Axis(self.h, self.r, self.stride_h, self.dil_h, self.pad_h, self.pad_h),
            Axis(self.w, self.s, self.stride_w, self.dil_w, self.pad_w, self.pad_w),
        )


@dataclass(frozen=True)
class VolumeLayer(ConvLayer):
    d: int
    h: int
    w: int
    t: int
    r: int
    s: int
    stride_d: int
    stride_h: int
    stride_w: int
    pad_d: int
    pad_h: int
    pad_w: int

    @property
    def axes(self) -> tuple[Axis, ...]:
        return (
            Axis(self.d, self.t, self.stride_d, 1, self.pad_d, self.pad_d),
            Axis(self.h, self.r, self.stride_h, 1, self.pad_h, self.pad_h),
            Axis(self.w, self.s, self.stride_w, 1, self.pad_w, self.pad_w),
        )


@dataclass(frozen=True)
class AudioLayer(ConvLayer):
    """A transposed layer is described as the convolution from its result back to its input, of which it is dgrad."""

    w: int
    s: int
    stride: int
    pad: int
    dilation: int
    transposed: int

    @property
    def axes(self) -> tuple[Axis, ...]:
        axis = Axis(self.w, self.s, self.stride, self.dilation, self.pad, self.pad)
        return (replace(axis, size=fitting_sizes(axis, self.w)[0]) if self.transposed else axis,)

    def direction_of(self, named: str) -> str:
        return {"fprop": "dgrad", "dgrad": "fprop"}.get(named, named) if self.transposed else named

    @property
    def channels(self) -> tuple[int, int]:
        return (self.k, self.c) if self.transposed else (self.c, self.k)


@dataclass(frozen=True)
class AttentionLayer:
    name: str
    batch: int
    heads: int
    queries: int
    keys: int
    width: int

    @property
    def flops(self) -> int:
        return 4 * self.batch * self.heads * self.queries * self.keys * self.width

    @property
    def elements(self) -> int:
        """Of the three operands and the result."""
        return 2 * self.batch * self.heads * (self.queries + self.keys) * self.width


def keywords(precision: str, scale: Any, dtype: Any) -> dict[str, Any]:
    """Of a layer's call. An 8-bit layer has a scale for each filter, and a result of its own type."""
    return {"precision": precision} if scale is None else {"epilogue": lambda y: y * scale, "out_dtype": dtype}


def suite_names() -> list[str]:
    """Of the suites of convolutions."""
    return sorted(path.stem for path in FOLDER.glob("*.csv") if path.stem != ATTENTION_SUITE)


def read_suite(name: str) -> list[ConvLayer]:
    """One of ours by name, or a file with the columns of one of ours."""
    path = FOLDER / f"{name}.csv" if name in suite_names() else Path(name)
    if not path.is_file():
        raise InvalidProblem(f"suite is {name!r}; it must be a CSV file, or one of {', '.join(suite_names())}")
    return _read(path, Layer, VolumeLayer, AudioLayer)


def attention_suite() -> list[AttentionLayer]:
    return _read(FOLDER / f"{ATTENTION_SUITE}.csv", AttentionLayer)


def _columns(kind: type) -> list[str]:
    return [field.name for field in fields(kind)]


def _read(path: Path, *kinds: type) -> list[Any]:
    """The rows are of the kind of whose columns the header names most, or among equals of the first."""
    lines = decoded(path.read_bytes()).splitlines()
    filled = [(number, line) for number, line in enumerate(lines, 1) if line.strip(" \t,;") and line[0] != "#"]
    if len(filled) < 2:
        example = ",".join(_columns(kinds[0]))
        raise InvalidProblem(f"{path} holds no layers; it needs a header, such as {example}, and a row for each")
    delimiter = max(",;\t", key=filled[0][1].count)
    rows = [[cell.strip() for cell in next(csv.reader([line], delimiter=delimiter))] for _, line in filled]
    header = [cell.lower() for cell in rows[0]]
    kind = max(kinds, key=lambda kind: len(set(_columns(kind)) & set(header)))
    columns = _columns(kind)
    if unclear := [column for column in columns if header.count(column) != 1]:
        raise InvalidProblem(
            f"line {filled[0][0]} of {path} must be a header that names each of {', '.join(unclear)} once"
        )
    return [
        _layer(kind, dict(zip(header, row, strict=False)), columns, f"line {number} of {path}", any(row[len(header) :]))
        for (number, _), row in zip(filled[1:], rows[1:], strict=True)
    ]


def _whole(text: str) -> int:
    return int(re.split("[.,]", text)[0])


def _layer(kind: type, cells: dict[str, str], columns: list[str], place: str, overlong: bool) -> Any:
    if overlong:
        raise InvalidProblem(f"{place} has more cells than the header")
    for column in columns[1:]:
        text, least = cells.get(column, ""), 0 if column.startswith(("pad", "transposed")) else 1
        if not re.fullmatch(r"[0-9]{1,18}([.,]00?)?", text) or _whole(text) < least:
            raise InvalidProblem(f"{place} has {text!r} for {column}; it must be a whole number, at least {least}")
    layer = kind(cells.get("name", ""), *(_whole(cells[column]) for column in columns[1:]))
    if isinstance(layer, ConvLayer) and min(*layer.outputs, *layer.shapes[0]) < 1:
        raise InvalidProblem(f"{place} has a filter that is larger than its padded image")
    return layer
