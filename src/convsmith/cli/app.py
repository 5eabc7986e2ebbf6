"""The commands, and the one place where an error becomes a message and an exit status."""

import sys
from typing import Annotated

import typer

from convsmith import __version__
from convsmith.cli import bench, cache, demo, doctor, filter, layer, network, runtime
from convsmith.errors import Error

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in (
    demo.demo,
    layer.conv,
    layer.explain,
    layer.source,
    network.run,
    network.build,
    runtime.runtime,
    filter.filter,
    bench.bench,
    doctor.doctor,
):
    app.command()(command)
app.add_typer(cache.app, name="cache")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"convsmith {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Generate, compile, tune and run convolution kernels on NVIDIA GPUs."""


def main() -> None:
    try:
        app(prog_name="convsmith")
    except (Error, OSError, MemoryError) as error:
        sys.exit(f"error: {error}")
