"""An engine's graph and its updates, its arena and its constants."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import convsmith as cs
from convsmith.runtime.driver import api
from convsmith.runtime.gpu import Gpu, gpu_at
from convsmith.tuning.select import Choice
from tests.driver.workloads import WITH_CLUSTERS, W, X, layer, network, on_machines, on_the_cpu
from tests.models import onnx_model
from tests.stand_in import driver, order
from tests.stand_in.arrays import DeviceArray, captured, new_stream, values_of
from tests.stand_in.machines import CUDA_12_2, CUDA_12_8, HOPPER, WITHOUT_POOLS

pytestmark = pytest.mark.usefixtures("stand_in")
BATCH = np.concatenate([X, -X])


def compiled():
    return cs.compile(network, X, shapes={"x": (None, 6, 6, 64)})


@on_machines(HOPPER, CUDA_12_2, CUDA_12_8)
def test_new_addresses_change_only_the_nodes_that_use_them(stand_in, machine):
    engine = compiled()
    results = [engine(DeviceArray(x)) for x in (X, -X)]
    np.testing.assert_array_equal(list(map(values_of, results)), [on_the_cpu(network, x) for x in (X, -X)])
    assert (stand_in.calls["cuGraphInstantiate"], stand_in.calls["cuGraphExecKernelNodeSetParams"]) == (1, 2)
    assert [each.geometry.dependent for each in stand_in.launches[:3]] == [False] + [machine is not CUDA_12_2] * 2


def test_a_node_keeps_its_cluster(stand_in):
    with cs.options(**WITH_CLUSTERS):
        engine = cs.compile(lambda x: cs.conv2d(x, np.ones((64, 3, 3, 64), "float16"), layout="NHWC"), X)
    for x in (X, -X):
        assert values_of(engine(DeviceArray(x)))[0, 0, 0, 0] == x[:, :3, :3].sum()
    assert {each.geometry.cluster for each in stand_in.launches} == {(1, 2, 1)}


@on_machines(HOPPER, WITHOUT_POOLS)
def test_streams_take_turns_at_an_arena_that_grows(stand_in):
    engine, results = compiled(), []
    for x in (X, -X, BATCH, X):
        with cs.options(stream=new_stream()):
            results.append((x, engine(DeviceArray(x))))
    for x, y in results:
        np.testing.assert_array_equal(values_of(y), on_the_cpu(network, x))


@on_machines(HOPPER, WITHOUT_POOLS)
def test_a_dropped_engine_frees_all_that_it_holds_once_its_last_call_is_done(stand_in, stream):
    x, out = DeviceArray(X), DeviceArray(np.zeros((1, 64), np.float16))
    before, engine = stand_in.used_bytes, compiled()
    with cs.options(stream=stream):
        engine(x, out=out)
    del engine
    gc.collect()
    assert stand_in.used_bytes == before
    assert (stand_in.live(driver.Graph), stand_in.live(dict), len(stand_in.live(order.Stream))) == ([], [], 2)


@pytest.mark.parametrize("of_an_engine", [True, False])
def test_finalisers_that_a_cold_call_sets_off_leave_a_capture_whole(cupy, stream, of_an_engine, monkeypatch):
    """Planning makes enough objects to start the collector, which may free another library's graph or memory."""

    def with_a_finaliser(function):
        def run(*arguments, **keywords):
            with gpu_at(0).current():
                api().cuStreamSynchronize(other)
            return function(*arguments, **keywords)

        return run

    x, w, other = cupy.asarray(BATCH), cupy.asarray(W), new_stream()
    call = compiled() if of_an_engine else lambda x: layer(x, w)
    monkeypatch.setattr(Choice, "build", with_a_finaliser(Choice.build))
    monkeypatch.setattr(Gpu, "function", with_a_finaliser(Gpu.function))
    with captured(stream) as graph:
        y = call(x)
    graph.replay()
    np.testing.assert_array_equal(values_of(y), on_the_cpu(network if of_an_engine else layer, BATCH))


@pytest.mark.parametrize("of_an_engine", [False, True])
def test_a_compilers_thread_collects_no_garbage_during_a_capture(cupy, stream, of_an_engine, monkeypatch):
    """The relaxed capture mode holds only for the thread that asked for it."""
    x, w, load, may_collect = cupy.asarray(BATCH), cupy.asarray(W), Gpu.function, []
    call = compiled() if of_an_engine else lambda x: layer(x, w)
    monkeypatch.setattr(Gpu, "function", lambda *given: may_collect.append(gc.isenabled()) or load(*given))
    with captured(stream):
        call(x)
    assert set(may_collect) == {False}
    assert gc.isenabled()


def test_a_captured_call_has_an_arena_of_its_own(cupy, stream):
    engine, x = compiled(), cupy.asarray(X)
    with captured(stream) as graph:
        y = engine(x)
    with cs.options(stream=new_stream()):
        other = engine(DeviceArray(-X))
    graph.replay()
    np.testing.assert_array_equal([values_of(y), values_of(other)], [on_the_cpu(network, x) for x in (X, -X)])


def test_a_wait_for_the_device_on_another_thread_does_not_spoil_a_first_call(stand_in, monkeypatch):
    def interrupted(real):
        return lambda *arguments: (pool.submit(stand_in.cuCtxSynchronize).result(), real(*arguments))[1]

    engine = compiled()
    for name in ("cuGraphAddKernelNode", "cuLaunchKernelEx"):
        monkeypatch.setattr(stand_in, name, interrupted(getattr(stand_in, name)))
    with ThreadPoolExecutor(1) as pool:
        np.testing.assert_array_equal(engine(X), on_the_cpu(network, X))


def test_an_input_that_decides_a_shape_is_read_on_the_calls_stream(stream):
    engine = cs.compile(onnx_model("(float[6] x, int64[2] sizes) => (float[?, ?] y) { y = Reshape(x, sizes) }"))
    x, sizes = DeviceArray(np.arange(6, dtype=np.float32)), DeviceArray(np.array([6, 1]))
    sizes.stream = stream  # which its interface does not name
    sizes.fill(np.array([2, 3]))
    with cs.options(stream=stream):
        assert values_of(engine(x, sizes)).tolist() == [[0, 1, 2], [3, 4, 5]]


def test_the_profile_and_the_check_step_through_the_launches(stand_in):
    stand_in.duration_us = lambda launch: 7 if launch.function.name.startswith("reduce") else 3
    engine = compiled()
    profile = engine.profile(X)
    assert [round(step.time_us) for step in profile.steps] == [3, 3, 7]
    assert round(profile.time_us) == 13
    assert engine.check(X).ok
