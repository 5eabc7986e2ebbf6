"""Shows on standard error how far a long task has come: a bar on a terminal, and a line to a stage elsewhere."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")
_hidden = ContextVar("convsmith_progress_hidden", default=False)


@contextmanager
def hidden() -> Iterator[None]:
    """For one step of a larger task, which shows its own progress."""
    token = _hidden.set(True)
    try:
        yield
    finally:
        _hidden.reset(token)


def shown(items: Iterable[T], total: int, description: str) -> Iterator[T]:
    if _hidden.get():
        yield from items
    elif sys.stderr is None or not sys.stderr.isatty():
        print(f"convsmith: {description}", file=sys.stderr)
        yield from items
    else:
        from rich.console import Console
        from rich.progress import track

        yield from track(items, description, total, console=Console(stderr=True), transient=True)
