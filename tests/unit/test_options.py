"""Options, and the device that they lead to."""

import asyncio
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import convsmith as cs
from convsmith.kernels.registry import FAMILIES
from convsmith.runtime import driver, nvrtc
from convsmith.settings import current_options
from convsmith.spec.target import TARGETS, Feature, target_named

X = np.ones((1, 8, 4, 4), np.float16)


def test_options_nest_over_the_environment(monkeypatch):
    monkeypatch.setenv("CONVSMITH_TUNE", "quick")
    monkeypatch.setenv("CONVSMITH_ARCH", "sm_80")
    with cs.options(arch="sm_75", stream=SimpleNamespace(cuda_stream=12)), cs.options(device="cpu"):
        options, stream = current_options()
        assert (options.device, options.arch, options.tune, stream) == ("cpu", "sm_75", "quick", 12)
        with cs.options(arch=None, stream=None):
            assert (current_options()[0].arch, current_options()[1]) == (None, None)
    assert current_options()[0].arch == "sm_80"
    monkeypatch.setenv("CONVSMITH_TUNE", "hard")
    with pytest.raises(cs.InvalidProblem, match="CONVSMITH_TUNE is 'hard'"):
        cs.conv2d(X, X)


def test_options_belong_to_the_thread_or_task():
    async def task(arch):
        with cs.options(arch=arch):
            await asyncio.sleep(0)
            return current_options()[0].arch

    async def both():
        return await asyncio.gather(task("sm_75"), task("sm_80"))

    assert asyncio.run(both()) == ["sm_75", "sm_80"]
    with cs.options(arch="sm_75"), ThreadPoolExecutor() as pool:
        assert pool.submit(current_options).result()[0].arch is None


@pytest.mark.parametrize(
    "option",
    [{"device": "gpu"}, {"arch": "75"}, {"tune": True}, {"config": [1]}, {"config": {"a": 1.5}}, {"stream": "s"}],
)
def test_bad_option(option):
    with pytest.raises(cs.InvalidProblem, match=f"{next(iter(option))} is"), cs.options(**option):
        pass


@pytest.mark.usefixtures("no_gpu")
def test_without_a_gpu():
    assert cs.explain(cs.conv2d, X, X).device == "cpu"
    with cs.options(arch="sm_75"):
        assert cs.explain(cs.conv2d, X, X).launches[0].family in FAMILIES
        assert cs.conv2d(X, X).item() == 128
    with cs.options(device="cuda"), pytest.raises(cs.DeviceError, match=r"no NVIDIA driver.*CONVSMITH_DEVICE=cpu"):
        cs.conv2d(X, X)
    with cs.options(family="mma"), pytest.raises(cs.Unsupported, match="would run on the CPU"):
        cs.conv2d(X, X)
    with pytest.raises(cs.DeviceError, match="tuning times kernels on a GPU"):
        cs.tune(cs.conv2d, X, X)


def test_a_broken_driver_is_not_taken_for_no_gpu(monkeypatch):
    monkeypatch.setattr(driver, "_load_driver", lambda: SimpleNamespace(cuInit=lambda flags: 803))
    monkeypatch.setattr(driver, "absence", driver.absence.__wrapped__)
    with pytest.raises(cs.DeviceError, match=r"error 803.*nvidia-smi"):
        cs.conv2d(X, X, stride=3)


def test_a_gpu_older_than_turing():
    with cs.options(arch="sm_70"), pytest.raises(cs.Unsupported, match="needs sm_75"):
        cs.explain(cs.conv2d, X, X)


def test_without_nvrtc(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    with pytest.raises(cs.CompileError, match=r"NVRTC.*'cu13' extra"):
        nvrtc._library.__wrapped__()


def test_a_newer_gpu_gets_the_nearest_path_that_it_can_run():
    assert target_named("sm_121").shared_bytes_per_block == TARGETS["sm_120"].shared_bytes_per_block
    assert target_named("sm_103").arch == "sm_103"
    assert not target_named("sm_91").has(Feature.WGMMA)
