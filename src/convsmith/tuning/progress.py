"""Shows on standard error how far tuning has come: a bar on a terminal, and a line to a stage elsewhere."""

import sys
from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


def shown(items: Iterable[T], total: int, description: str) -> Iterator[T]:
    if sys.stderr is None or not sys.stderr.isatty():
        print(f"convsmith: {description}", file=sys.stderr)
        yield from items
        return
    from rich.console import Console
    from rich.progress import track

    yield from track(items, description, total, console=Console(stderr=True), transient=True)
