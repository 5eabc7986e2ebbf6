"""Reads a filter's weights from a .npy file, or from a text table as people save it."""

import csv
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convsmith.cli.pictures import NPY_MAGIC, read_npy
from convsmith.errors import InvalidProblem
from convsmith.runtime.text_files import decoded

_DECIMAL = r"(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"
_NUMBER = re.compile(rf"([-+]?{_DECIMAL})(?:/({_DECIMAL}))?")
# Such a cell, like #DIV/0! or #N/A, would pass for a comment.
_SPREADSHEET_ERROR = re.compile(r'^[-+0-9.eE\s,;"]*(#[A-Z]+(/0)?[!?]|#N/?[AV]\b|#{3,}(?="?[,;\t]))')
_TYPOGRAPHY = str.maketrans({"\u2212": "-", "\u2013": "-"})
Lines = Sequence[tuple[int, str]]  # each with its number


class _FaultyLine(Exception):
    def __init__(self, line: int, fault: str) -> None:
        self.line, self.fault = line, fault


def read_weights(path: Path) -> NDArray[Any]:
    """Always two axes: a single line is a row."""
    content = path.read_bytes()
    if content.startswith(NPY_MAGIC) or path.suffix.lower() == ".npy":
        weights = np.atleast_2d(read_npy(path)).astype(np.float64)
        if weights.ndim > 2 or not weights.size or not np.isfinite(weights).all():
            raise InvalidProblem(
                f"{path} holds an array of shape {weights.shape}; it must be a table of finite numbers"
            )
        return weights
    try:
        rows = _table(_filled_lines(decoded(content)))
    except _FaultyLine as error:
        raise InvalidProblem(f"line {error.line} of {path} {error.fault}") from None
    if not rows:
        raise InvalidProblem(f"{path} holds no weights; it needs a row of numbers on each line, such as 1 2 1")
    return np.array(rows)


def _filled_lines(text: str) -> Lines:
    """Without comments, a spreadsheet's "sep=" line, or the brackets of a printed array."""
    lines = []
    for number, line in enumerate(re.split(r"\r\n?|\n", text.translate(_TYPOGRAPHY)), 1):
        if failed := _SPREADSHEET_ERROR.search(line):
            raise _FaultyLine(number, f"has the spreadsheet error {failed[1]!r} where a number should be")
        line = re.sub(r'^\s*(%|"#|sep=.\s*$).*|(#|//).*', "", line)
        line = re.sub(r"^\s*\[[\s\[]*|\][\s\],]*$|;\s*$", "", line)
        if re.search(r"[^\s,;]", line):
            lines.append((number, line))
    return lines


def _table(lines: Lines) -> list[list[float]]:
    """Commas either all part cells, or are all decimal commas. Exactly one of those readings must make a table."""
    with_commas = [(number, line) for number, line in lines if "," in line]
    if not with_commas:
        return _read(lines, _cells_between_gaps)
    readings = [_cells_between_commas, _cells_between_gaps]
    if re.search(r"[0-9]\s*[;\s]\s*[-+0-9]", with_commas[0][1]):  # the likelier reading's fault is the one to report
        readings.reverse()
    tables, faults = [], []
    for split in readings:
        try:
            tables.append(_read(lines, split))
        except _FaultyLine as fault:
            faults.append(fault)
    if not tables:
        raise max(faults, key=lambda fault: fault.line)
    if tables[0] != tables[-1]:
        number, line = with_commas[0]
        raise _FaultyLine(
            number,
            f"is ambiguous: {line.strip()!r} may be one number or two. "
            "Write decimals with a point, or put a space after a comma that separates numbers",
        )
    return tables[0]


def _cells_between_commas(line: str) -> list[str]:
    try:
        return next(csv.reader([line.rstrip().removesuffix(",")], skipinitialspace=True))
    except csv.Error:
        return [line]


def _cells_between_gaps(line: str) -> list[str]:
    return line.split(";") if ";" in line else [cell for part in line.split("\t") for cell in part.split() or [""]]


def _read(lines: Lines, split: Callable[[str], list[str]]) -> list[list[float]]:
    table = [(number, [cell.strip().strip('"') for cell in split(line)]) for number, line in lines]
    # Tabs also indent and align, so a column that they leave empty in every line is no column.
    tabbed = any("\t" in line for _, line in lines)
    used = {index for _, cells in table for index, cell in enumerate(cells) if cell or not tabbed}
    rows: list[list[float]] = []
    marks: set[str] = set()
    for number, cells in table:
        rows.append([_number(cell, number) for index, cell in enumerate(cells) if index in used])
        if len(rows[-1]) != len(rows[0]):
            raise _FaultyLine(number, f"has {len(rows[-1])} numbers, but line {table[0][0]} has {len(rows[0])}")
        marks.update(re.findall(r"[.,]", "".join(cells)))
        if len(marks) > 1:
            raise _FaultyLine(number, "is ambiguous: the file has both decimal points and decimal commas")
    return rows


def _number(cell: str, line: int) -> float:
    if not cell:
        raise _FaultyLine(line, "has an empty cell; write 0 for a weight of zero")
    match = None if cell.endswith(",") else _NUMBER.fullmatch(cell.replace(",", "."))
    if not match or not float(match[2] or 1) or not np.isfinite(value := float(match[1]) / float(match[2] or 1)):
        raise _FaultyLine(line, f"has {cell[:40]!r} where a finite number such as 2, -0.5 or 1/9 should be")
    return value
