"""The benchmark's layers, read from CSV files."""

import csv
import re
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, TypeVar

from convsmith.errors import InvalidProblem
from convsmith.ops.conv import conv2d
from convsmith.ops.gradients import conv2d_input, conv2d_weight
from convsmith.runtime.text_files import decoded

FOLDER, ATTENTION_SUITE = Path(__file__).with_name("workloads"), "attention"
Row = TypeVar("Row", "Layer", "AttentionLayer")


@dataclass(frozen=True)
class Layer:
    name: str
    n: int
    c: int
    h: int
    w: int
    k: int
    r: int
    s: int
    pad_h: int
    pad_w: int
    stride_h: int
    stride_w: int
    dil_h: int
    dil_w: int
    groups: int

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        """Of the input and the weight."""
        return (self.n, self.c, self.h, self.w), (self.k, self.c // self.groups, self.r, self.s)

    @property
    def arguments(self) -> tuple[Any, ...]:
        """The stride, padding, dilation and groups."""
        return (self.stride_h, self.stride_w), (self.pad_h, self.pad_w), (self.dil_h, self.dil_w), self.groups

    @property
    def outputs(self) -> tuple[int, int]:
        return (
            (self.h + 2 * self.pad_h - self.dil_h * (self.r - 1) - 1) // self.stride_h + 1,
            (self.w + 2 * self.pad_w - self.dil_w * (self.s - 1) - 1) // self.stride_w + 1,
        )

    def operand_shapes(self, direction: str) -> tuple[tuple[int, ...], ...]:
        (x, weight), y = self.shapes, (self.n, self.k, *self.outputs)
        return {"fprop": (x, weight), "dgrad": (y, weight), "wgrad": (x, y)}[direction]

    def call(self, direction: str, first: Any, second: Any) -> tuple[Any, ...]:
        """The public operator and its arguments."""
        if direction == "fprop":
            return conv2d, first, second, None, *self.arguments
        if direction == "dgrad":
            return conv2d_input, self.shapes[0], second, first, *self.arguments
        return conv2d_weight, first, self.shapes[1], second, *self.arguments

    @property
    def flops(self) -> int:
        p, q = self.outputs
        return 2 * self.n * p * q * self.k * self.r * self.s * self.c // self.groups

    def elements(self, direction: str) -> int:
        """Those that must cross device memory. A stride may skip inputs, but their gradients are still written."""
        p, q = self.outputs
        pixels_read = self.h * self.w if direction == "dgrad" else min(self.h, p * self.r) * min(self.w, q * self.s)
        return self.n * (self.c * pixels_read + self.k * p * q) + self.k * self.r * self.s * self.c // self.groups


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


def read_suite(name: str) -> list[Layer]:
    """One of ours by name, or a file with the same columns."""
    path = FOLDER / f"{name}.csv" if name in suite_names() else Path(name)
    if not path.is_file():
        raise InvalidProblem(f"suite is {name!r}; it must be a CSV file, or one of {', '.join(suite_names())}")
    return _read(path, Layer)


def attention_suite() -> list[AttentionLayer]:
    return _read(FOLDER / f"{ATTENTION_SUITE}.csv", AttentionLayer)


def _read(path: Path, kind: type[Row]) -> list[Row]:
    columns = [field.name for field in fields(kind)]
    lines = decoded(path.read_bytes()).splitlines()
    filled = [(number, line) for number, line in enumerate(lines, 1) if line.strip(" \t,;") and line[0] != "#"]
    if len(filled) < 2:
        raise InvalidProblem(f"{path} holds no layers; it needs a header, {','.join(columns)}, and a row for each")
    delimiter = max(",;\t", key=filled[0][1].count)
    rows = [[cell.strip() for cell in next(csv.reader([line], delimiter=delimiter))] for _, line in filled]
    header = [cell.lower() for cell in rows[0]]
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


def _layer(kind: type[Row], cells: dict[str, str], columns: list[str], place: str, overlong: bool) -> Row:
    if overlong:
        raise InvalidProblem(f"{place} has more cells than the header")
    for column in columns[1:]:
        text, least = cells.get(column, ""), 0 if column.startswith("pad") else 1
        if not re.fullmatch(r"[0-9]{1,18}([.,]00?)?", text) or _whole(text) < least:
            raise InvalidProblem(f"{place} has {text!r} for {column}; it must be a whole number, at least {least}")
    layer = kind(cells.get("name", ""), *(_whole(cells[column]) for column in columns[1:]))
    if isinstance(layer, Layer) and min(layer.outputs) < 1:
        raise InvalidProblem(f"{place} has a filter that is larger than its padded image")
    return layer
