"""Puts the stand-in where convsmith looks for the driver and NVRTC."""

import gc
import sys
import weakref
from collections import deque
from contextlib import contextmanager

import pytest

from convsmith.ops import call_cache
from convsmith.runtime import driver, gpu, nvrtc
from convsmith.runtime.arrays import lifetimes
from tests.stand_in.compiler import Compiler
from tests.stand_in.driver import Bindings, Driver


def _forget_the_machine():
    for cached in (driver.absence, driver.api, driver.version, gpu.gpu_at):
        cached.cache_clear()
    for cached in (nvrtc._library, nvrtc.version, nvrtc.capabilities):
        cached.cache_clear()


@contextmanager
def installed(machine):
    """convsmith sees this machine inside the block, at whose end any finding that was swallowed fails the test."""
    stand_in, earlier = Driver(machine), set(weakref.finalize._registry)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(driver, "_load_driver", lambda: stand_in.library)
        patch.setattr(driver, "_load_bindings", lambda: Bindings(stand_in))
        patch.setattr(nvrtc, "_load_bindings", lambda: Compiler(machine.nvrtc))
        patch.setattr(nvrtc, "FLAGS", (*nvrtc.FLAGS, "--stand-in"))  # which keeps its images apart in the cache
        patch.setattr(call_cache, "prepared", {})
        patch.setattr(call_cache, "shortcuts", {})
        patch.setattr(call_cache, "_captured_workspaces", [])
        patch.setattr(lifetimes, "_in_use", deque())
        patch.setattr(lifetimes, "_dropped", {})
        _forget_the_machine()
        try:
            yield stand_in
            gc.collect()
        finally:
            # What outlives the block must not hand its handles to a real driver.
            for finalizer, entry in list(weakref.finalize._registry.items()):
                if finalizer not in earlier and sys.modules.get(getattr(entry.func, "__module__", "")) is gpu:
                    finalizer.detach()
            _forget_the_machine()
    assert not stand_in.findings
