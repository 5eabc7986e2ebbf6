"""The tuner's loop, against a clock that the test sets."""

import os
from dataclasses import replace

import numpy as np
import pytest

import convsmith as cs
from convsmith.kernels.families import FAMILIES
from convsmith.tuning import saved
from tests.driver.workloads import on_machines
from tests.stand_in import order
from tests.stand_in.machines import HOPPER, WITHOUT_POOLS

pytestmark = pytest.mark.usefixtures("stand_in", "no_saved_results")
X, W = np.ones((1, 4, 4, 4), np.float32), np.ones((4, 4, 1, 1), np.float32)
FEW = {"family": "simt", "config": {"tile_m": 32, "tile_k": 8, "split_k": 1}, "tune": "quick"}


@pytest.fixture
def no_saved_results(tmp_path, monkeypatch):
    """The kernels still come from the shared cache."""
    monkeypatch.setattr(saved, "RESULTS", replace(saved.RESULTS, name=f"tuning-{tmp_path.name}-{os.getpid()}"))


@on_machines(HOPPER, WITHOUT_POOLS)
def test_the_fastest_candidate_wins_is_saved_and_leaves_nothing_behind(stand_in):
    with cs.options(**FEW | {"tune": "off"}):
        favourite = cs.explain(cs.conv2d, X, W).launches[-1]
    stand_in.duration_us = lambda launch: (
        (9 if launch.function.image.source == favourite.source else 4) * launch.function.name.startswith("simt")
    )
    with cs.options(**FEW):
        assert (cs.conv2d(X, W) == 4).all()
    (record,) = saved.records()
    assert record.config != favourite.config
    assert record.time_us == pytest.approx(4)
    assert (stand_in.used_bytes, stand_in.live(order.Event), stand_in.live(dict)) == (0, [], [])


def test_a_wrong_candidate_raises_and_nothing_is_saved(stand_in, monkeypatch):
    def build(*arguments, real=FAMILIES["simt"].build):
        plan = real(*arguments)
        return replace(plan, launches=tuple(each.redirected({0: (1, 0)}) for each in plan.launches))

    monkeypatch.setattr(FAMILIES["simt"], "build", build)
    with cs.options(**FEW), pytest.raises(cs.DeviceError, match=r"simt kernel .* is wrong"):
        cs.conv2d(X[..., :1, :1].copy(), W)
    assert (saved.records(), stand_in.used_bytes) == ([], 0)


def test_an_engine_tunes_its_layers():
    with cs.options(**FEW):
        assert (cs.compile(lambda x: cs.conv2d(x, W), X)(X) == 4).all()
    assert [record.effort for record in saved.records()] == ["quick"]
