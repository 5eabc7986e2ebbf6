"""Keeps Python's garbage collector from running where a build would set it off, and it would do harm."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_NEVER = 2**31 - 1


@contextmanager
def few_full_collections() -> Iterator[None]:
    """Tracing and planning make millions of objects that live on, which sets off a full collection every few seconds.

    With PyTorch imported, each takes half a second and frees little. Young objects are still collected meanwhile.
    If builds nest or overlap, the one that began first puts the threshold back.
    """
    youngest, middle, oldest = gc.get_threshold()
    gc.set_threshold(youngest, middle, _NEVER)
    try:
        yield
    finally:
        if oldest != _NEVER:
            gc.set_threshold(youngest, middle, oldest)


@contextmanager
def no_collections() -> Iterator[None]:
    """On any thread. The young objects are collected at the end, as the next allocation would otherwise do that."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.collect(0)
            gc.enable()
