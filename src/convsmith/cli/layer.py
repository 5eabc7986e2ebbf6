"""The commands for one layer: conv, explain and source."""

from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import convsmith as cs
from convsmith.cli.flags import LayerFlags, with_layer_flags
from convsmith.cli.output import Json, print_json
from convsmith.cli.trial import run_trial, terms_of
from convsmith.runtime.arrays.symbol import Symbol
from convsmith.runtime.memory import host_empty
from convsmith.runtime.whole_files import write_whole
from convsmith.settings import current_options
from convsmith.standalone.text import files_for


def _explained(flags: LayerFlags) -> cs.Report:
    operator, symbols, keywords = flags.call()
    return cs.explain(operator, *symbols, **keywords)


def _random(symbol: Symbol, scale: float, random: np.random.Generator) -> Any:
    array = host_empty(symbol.spec)
    if symbol.spec.dtype.is_integer:
        array[...] = random.integers(256, size=symbol.shape) - (0 if symbol.spec.dtype.name == "uint8" else 128)
    else:
        array[...] = scale * random.standard_normal(symbol.shape)
    return array


@with_layer_flags
def conv(flags: LayerFlags, json: Json = False) -> None:
    """Run a convolution or one of its gradients on random data, check it against float64, and time it."""
    _explained(flags)  # bad flags are reported before any array is made
    operator, symbols, keywords = flags.call()
    terms, random = terms_of(operator, symbols, keywords), np.random.default_rng(0)
    scales = iter((1, max(terms, 1) ** -0.5, 1))
    arrays = [_random(each, next(scales), random) if isinstance(each, Symbol) else each for each in symbols]
    trial = run_trial(operator, arrays, keywords)
    tflops = 2 * trial.result.size * terms / trial.time_us / 1e6
    if json:
        print_json(trial.report.as_dict() | {"time_us": trial.time_us, "tflops": tflops, "max_error": trial.max_error})
    else:
        print(trial.report)
        print(f"\nEvery output agrees with float64; the largest error is {trial.max_error:.2g}.")
        print(f"It took {trial.time_us:.2f} us on {trial.report.device}, which is {tflops:.3g} TFLOP/s.")


@with_layer_flags
def explain(flags: LayerFlags, json: Json = False) -> None:
    """Show what a convolution would launch, and why the other kernel families were passed over."""
    report = _explained(flags)
    if json:
        print_json(report.as_dict())
    else:
        print(report)


@with_layer_flags
def source(
    flags: LayerFlags,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Write to this file.")] = None,
    launch: Annotated[int | None, typer.Option(min=1, help="Which launch; by default the convolution's own.")] = None,
    standalone: Annotated[
        bool, typer.Option("--standalone", help="Write NAME.cu and NAME.h, with a C launcher, for nvcc.")
    ] = False,
) -> None:
    """Print the CUDA C++ of a convolution's kernel."""
    report = _explained(flags)
    if report.target is None:
        raise cs.InvalidProblem(
            "this convolution would run on the CPU, which has no source; pass --arch, such as sm_80"
        )
    if report.subject is None:
        raise cs.InvalidProblem("the result is empty, so there is no kernel")
    if standalone:
        if launch:
            raise cs.InvalidProblem(
                "--launch picks one of a call's launches, and --standalone writes them all; drop either"
            )
        files = files_for(output or Path("convolution.cu"), *report.subject, report.target, current_options()[0])
        for path, text in files.items():
            write_whole(path, text.encode())
        print(f"Wrote {' and '.join(map(str, files))}.")
        return
    launch = launch or 1 + sum(each.name.startswith("relayout") for each in report.launches)
    if launch > len(report.launches):
        raise cs.InvalidProblem(f"--launch is {launch}, but the plan has {len(report.launches)} launches")
    if len(report.launches) > 1:
        typer.echo(f"This is launch {launch} of {len(report.launches)}; --launch picks another.", err=True)
    if output:
        write_whole(output, report.launches[launch - 1].source.encode())
    else:
        print(report.launches[launch - 1].source, end="")
