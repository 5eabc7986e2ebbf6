"""Many calls and many shapes hold no more memory than a few. The bounded tables are made small, or emptied."""

import functools
import gc
import tracemalloc

import numpy as np
import pytest
import torch

import convsmith as cs
from convsmith.engine import dispatch, program_cache
from convsmith.ops import call_cache
from convsmith.ops.filters import public
from convsmith.runtime import driver
from convsmith.runtime.gpu import gpu_at
from tests.models import noise, onnx_model
from tests.places import CPU, GPUS, on


@pytest.fixture(autouse=True)
def _small_tables(monkeypatch):
    monkeypatch.setattr(call_cache, "prepared", {})
    monkeypatch.setattr(call_cache, "shortcuts", {})
    for module, name in (
        (call_cache, "_MAX_ENTRIES"),
        (program_cache, "MAX_BUILDS"),
        (dispatch, "_MAX_READY"),
        (public, "_MAX_REMEMBERED"),
    ):
        monkeypatch.setattr(module, name, 4)


def held_bytes(place):
    """On the host, and in this process's two pools on the GPU."""
    for each in gc.get_objects():
        ours = type(each) is functools._lru_cache_wrapper and each.__module__.startswith("convsmith")
        if ours and each.cache_info().maxsize:
            each.cache_clear()
    gc.collect()
    on_gpu = 0
    if place.device == "cuda":
        torch.cuda.synchronize()
        with gpu_at(0).current():
            used = driver.api().CUmemPool_attribute.CU_MEMPOOL_ATTR_USED_MEM_CURRENT
            _, pool = driver.api().cuDeviceGetMemPool(0)
            on_gpu = int(driver.api().cuMemPoolGetAttribute(pool, used)[1])
        on_gpu += torch.cuda.memory_allocated()
    return np.array([tracemalloc.get_traced_memory()[0], on_gpu])


def growth(place, step, count):
    """Over `count` steps, after a few, at the rate of the quarter that grows least.

    A leak shows in every quarter. A table that is older than the tracing counts in full when it is next reallocated.
    """
    tracemalloc.start()
    try:
        with place.options():
            for number in range(16):
                step(number)
            held = [held_bytes(place)]
            for first in range(16, 16 + count, count // 4):
                for number in range(first, first + count // 4):
                    step(number)
                held.append(held_bytes(place))
            return 4 * np.diff(held, axis=0).min(0)
    finally:
        tracemalloc.stop()


def test_a_steady_leak_is_measured():
    kept = []
    assert growth(CPU, lambda _: kept.append(bytearray(5000)), 100)[0] > 450_000


def resizing_network():
    """Its table of weights differs with every size."""
    return onnx_model(
        """(float[1, 4, 2, w] x) => (float[1, 4, 2, 300] y) {
            c = Conv(x, f)
            y = Resize<mode = "linear">(c, , , sizes)
        }""",
        f=(4, 4, 1, 1),
        sizes=np.array([1, 4, 2, 300]),
    )


@on([CPU, GPUS[-1]])
def test_many_calls(place):
    x, w = place.put(noise(1, 4, 2, 9)), place.put(noise(4, 4, 1, 1))
    with place.options():
        engine = cs.compile(resizing_network())
    steps = (
        lambda n: cs.conv2d(x, w),
        lambda n: cs.conv2d(x, w, epilogue=lambda y: y * float(n) + x),
        lambda n: cs.ndimage.correlate1d(x, [1, n, 1]),
        lambda n: engine(x),
    )
    assert growth(place, lambda n: steps[n % 4](n), 100_000 if place.device == "cuda" else 1000).max() < 100_000


@on([CPU, GPUS[-1]])
def test_many_shapes(place):
    w, row = place.put(noise(4, 4, 1, 1)), place.put(noise(1, 4, 2, 1200))
    # One tiling, so that no new kernel is loaded.
    pinned = {"family": "simt", "config": {"tile_m": 32, "tile_k": 8}} if place.device == "cuda" else {}
    with place.options(**pinned):
        engine = cs.compile(resizing_network())

    def step(number):
        x = row[..., : 17 + number]
        with cs.options(**pinned):
            return cs.conv2d(x, w), engine(x)

    # Each shape's tables alone have 4,800 bytes.
    assert growth(place, step, 1000 if place.device == "cuda" else 100).max() < 400_000


def test_an_engine_forgets_the_traces_and_choices_of_the_builds_that_it_drops(monkeypatch):
    monkeypatch.setattr("convsmith.engine.planner.EnginePlanner.compile", lambda *_: None)
    w = noise(4, 4, 1, 1)
    with cs.options(arch="sm_120", family="simt"):
        engine = cs.compile(
            lambda x: cs.conv2d(x, w), cs.symbol((1, 4, 2, 2), "float32"), shapes={"x": (None, 4, 2, 2)}
        )
    sizes = []
    for batch in range(2, 14):
        engine.prepare(cs.symbol((batch, 4, 2, 2), "float32"))
        sizes.append((len(engine._programs.network.models), len(engine._programs.bundle.answers)))
    assert sizes[-1] == sizes[5]
    assert engine.explain(cs.symbol((2, 4, 2, 2), "float32")).launches


def test_a_full_call_cache_loses_only_its_oldest_entries():
    table = {}
    for number in range(6):
        call_cache.enter(table, (number,), number)
    assert list(table.values()) == [2, 3, 4, 5]
