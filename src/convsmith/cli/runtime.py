"""Writes out the source of the C runtime."""

from importlib.resources import files
from pathlib import Path
from typing import Annotated

import typer

from convsmith.runtime.whole_files import write_whole
from convsmith.standalone.destination import require_replaceable

_NAMES = ("convsmith_runtime.h", "convsmith_runtime.cpp", "CMakeLists.txt")


def runtime(output: Annotated[Path, typer.Option("--output", "-o", help="The folder to write it in.")]) -> None:
    """Write the source of a C library that runs saved engines, and needs only the NVIDIA driver."""
    for name in _NAMES:
        require_replaceable(output / name)
    output.mkdir(parents=True, exist_ok=True)
    for name in _NAMES:
        write_whole(output / name, files("convsmith.standalone").joinpath("runtime", name).read_bytes())
        print(f"wrote {output / name}")
