"""Folders go by what their tests need: nothing, NVRTC (compiler), g++ (emulator), or a GPU.

Those in `everywhere` run once on each device.
"""

import gc
import os
import re
from collections import defaultdict
from dataclasses import replace

import pytest
import torch

from convsmith.ops import call_cache
from convsmith.runtime import driver
from convsmith.spec.target import TARGETS
from tests.cases import turn_of

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
_QUICK_ONE_IN = 75


def pytest_addoption(parser):
    parser.addoption("--seeds", type=int, default=12, help="random cases for each family, device and architecture")
    parser.addoption(
        "--in-turns", action="store_true", help="a case that is marked in_turns runs on a third of its architectures"
    )
    parser.addoption(
        "--quick", action="store_true", help="all of unit/, the launch path, and a fixed sample of the rest"
    )


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(metafunc.config.getoption("seeds")))


def _is_quick(item):
    is_sampled = hasattr(item, "callspec") and turn_of(item.nodeid) % _QUICK_ONE_IN == 0
    return item.path.parent.name == "unit" or item.path.name == "test_calls.py" or is_sampled


def _out_of_turn(items):
    """Every case keeps at least one architecture, and on a GPU it keeps all."""
    by_case = defaultdict(list)
    for item in items:
        if item.get_closest_marker("in_turns") and not item.get_closest_marker("gpu"):
            by_case[re.sub(r"sm_\d+", "", item.nodeid)].append(item)
    for case, runs in by_case.items():
        yield from (item for index, item in enumerate(runs) if (index + turn_of(case)) % len(runs) >= len(runs) / 3)


def pytest_collection_modifyitems(config, items):
    left_out = {item for item in items if config.getoption("quick") and not _is_quick(item)}
    left_out.update(_out_of_turn(items) if config.getoption("in_turns") else ())
    config.hook.pytest_deselected(items=[item for item in items if item in left_out])
    items[:] = (item for item in items if item not in left_out)
    for item in items:
        if item.get_closest_marker("gpu") and driver.absence():
            item.add_marker(pytest.mark.skip(reason=f"needs a GPU: {driver.absence()}"))
    gc.freeze()  # or each full collection walks through all of PyTorch and every test
    gc.set_threshold(50_000)


@pytest.fixture(scope="session", autouse=True)
def _own_environment(tmp_path_factory, worker_id):
    """All workers share one cache, which is not the user's."""
    root = tmp_path_factory.getbasetemp()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CONVSMITH_CACHE", str((root if worker_id == "master" else root.parent) / "cache"))
        for name in ("DEVICE", "ARCH", "TUNE"):
            patch.delenv(f"CONVSMITH_{name}", raising=False)
        yield


@pytest.fixture(autouse=True)
def _seeded():
    """Or a test's weights and inputs would depend on which tests its worker has run before."""
    torch.manual_seed(0)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache."""
    monkeypatch.setenv("CONVSMITH_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(driver, "absence", lambda: "no NVIDIA driver is installed")
    monkeypatch.setattr(driver, "api", driver.api.__wrapped__)
    monkeypatch.setattr(call_cache, "prepared", {})
    monkeypatch.setattr(call_cache, "shortcuts", {})


@pytest.fixture
def small_gpus(monkeypatch):
    """Emulated GPUs of 3 SMs, on which a persistent block gets several tiles of a small problem."""
    for arch, target in TARGETS.items():
        monkeypatch.setitem(TARGETS, arch, replace(target, sm_count=3))
    monkeypatch.setattr(call_cache, "prepared", {})
    monkeypatch.setattr(call_cache, "shortcuts", {})
