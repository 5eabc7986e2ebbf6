"""The cache commands."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from convsmith.cli.output import Json, print_json, print_table
from convsmith.runtime.binaries import BINARIES
from convsmith.runtime.nvrtc import FAILED_SOURCES
from convsmith.settings import cache_folder
from convsmith.tuning import saved

app = typer.Typer(no_args_is_help=True, help="List, clear, export or import compiled kernels and tuning results.")


def _problem(subject: dict[str, Any]) -> str:
    try:
        input, weight = subject["tensors"][:2]
        if subject["operation"] == "stretch":
            return f"{1 + len(subject['later'])} steps from {'x'.join(map(str, input['shape']))} {input['dtype']}"
        if subject["operation"] == "filter":
            return f"{'x'.join(map(str, input['shape']))} {input['dtype']}, filtered"
        return f"{'x'.join(map(str, input['shape']))} * {'x'.join(map(str, weight['shape']))} {input['dtype']}"
    except (KeyError, TypeError, ValueError):  # imported from a later release
        return "?"


@app.command("list")
def list_entries(json: Json = False) -> None:
    """Show the cache's folder, its size and its tuning results."""
    sizes, records = [status.st_size for _, status in BINARIES.statuses()], saved.records()
    if json:
        binaries = {"count": len(sizes), "bytes": sum(sizes)}
        print_json({"folder": str(cache_folder()), "binaries": binaries, "tuning": list(map(asdict, records))})
        return
    print(f"{cache_folder()}: {len(sizes)} binaries ({sum(sizes) / 1e6:.1f} MB), {len(records)} tuning results")
    if records:
        print_table(
            ("problem", "GPU", "arch", "family", "time", "effort"),
            sorted(
                (
                    _problem(r.subject),
                    str(r.subject.get("gpu")),
                    str(r.subject.get("arch")),
                    r.family,
                    f"{r.time_us:.2f} us",
                    r.effort,
                )
                for r in records
            ),
        )


@app.command()
def clear(
    binaries: Annotated[bool, typer.Option("--binaries", help="Only the compiled kernels.")] = False,
    tuning: Annotated[bool, typer.Option("--tuning", help="Only the tuning results.")] = False,
    json: Json = False,
) -> None:
    """Delete the compiled kernels and the tuning results. Other files in the folder stay."""
    stores = [BINARIES, FAILED_SOURCES] if binaries or not tuning else []
    if tuning or not binaries:
        stores.append(saved.RESULTS)
    paths = [path for store in stores for path in store.files() + store.unfinished()]
    for path in paths:
        path.unlink(missing_ok=True)
    if json:
        print_json({"deleted": len(paths)})
    else:
        print(f"Deleted {len(paths)} files from {cache_folder()}.")


@app.command()
def export(file: Annotated[Path, typer.Argument(help="The JSON file to write.")], json: Json = False) -> None:
    """Write all tuning results to one file, for another machine."""
    count = saved.export_to(file)
    if json:
        print_json({"exported": count})
    else:
        print(f"Wrote {count} tuning results to {file}.")


@app.command("import")
def import_results(
    files: Annotated[list[Path], typer.Argument(help="Files from `cache export`.")], json: Json = False
) -> None:
    """Merge exported tuning results. Of two for one problem, the more thorough, then the faster, is kept."""
    taken, offered = saved.import_from(*files)
    if json:
        print_json({"imported": taken, "offered": offered})
    else:
        print(f"Took {taken} of {offered} tuning results; the rest were no better than those here.")
