"""A lock that a forked child can take, though another thread of its parent held it."""

import os
import threading
from contextlib import AbstractContextManager
from weakref import WeakSet


class ProcessLock:
    """Reentrant. Take it as `with lock():`."""

    def __init__(self) -> None:
        self.renew()
        _locks.add(self)

    def renew(self) -> None:
        self._lock = threading.RLock()

    def __call__(self) -> AbstractContextManager[bool]:
        return self._lock


def _renew_all() -> None:
    for lock in _locks:
        lock.renew()


_locks = WeakSet[ProcessLock]()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_all)
