"""An operator's call: its parameters and tensor maps, the order of streams, and the life of its memory."""

import gc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage

import convsmith as cs
from convsmith.runtime.arrays import lifetimes
from tests.driver.workloads import WITH_A_WORKSPACE, WITH_CLUSTERS, W, X, layer, on_machines, on_the_cpu
from tests.stand_in.arrays import DeviceArray, captured, new_stream, synchronise, values_of
from tests.stand_in.machines import CUDA_12_2, HOPPER, WITHOUT_POOLS

pytestmark = pytest.mark.usefixtures("stand_in")


@pytest.mark.parametrize("options", [{"family": "wgmma"}, WITH_CLUSTERS, WITH_A_WORKSPACE], ids=str)
def test_a_warm_call_takes_other_arrays_and_numbers(options, stand_in):
    with cs.options(**options):
        for scale in (1, 2, -1):
            x, w, skip = DeviceArray(X * scale), DeviceArray(W), DeviceArray(X[:, :4, :4] * -scale)
            y = layer(x, w, epilogue=lambda y, scale=scale, skip=skip: y * (scale / 2) + skip)
            np.testing.assert_array_equal(values_of(y), on_the_cpu(layer, X) * scale**2 / 2 - X[:, :4, :4] * scale)
    assert stand_in.calls["cuModuleLoadData"] == len({each.function for each in stand_in.launches})
    assert (stand_in.launches[0].geometry.cluster != (1, 1, 1)) >= (options is WITH_CLUSTERS)
    assert all(each.geometry.dependent for each in stand_in.launches)


def test_the_driver_moves_a_tensor_map_only_when_its_array_moves(stand_in):
    x, w, out = DeviceArray(X), DeviceArray(W), DeviceArray(X[:, :4, :4].copy())
    with cs.options(family="wgmma"):
        for each in (x, x, DeviceArray(-X)):
            layer(each, w, out=out)
    np.testing.assert_array_equal(values_of(out), -on_the_cpu(layer, X))
    assert stand_in.calls["cuTensorMapReplaceAddress"] == 1


@on_machines(HOPPER, WITHOUT_POOLS)
def test_host_arrays_go_to_the_gpu_and_leave_nothing_there(stand_in):
    with cs.options(**WITH_A_WORKSPACE):
        np.testing.assert_array_equal(layer(X[:, ::-1]), on_the_cpu(layer, X[:, ::-1]))
    assert (len(stand_in.launches), stand_in.used_bytes) == (2, 0)


def test_a_filter_of_several_stages():
    volume = np.arange(5 * 6 * 7, dtype=np.float32).reshape(5, 6, 7) % 11
    got = values_of(cs.ndimage.gaussian_filter(DeviceArray(volume), 0.5))
    np.testing.assert_allclose(got, ndimage.gaussian_filter(volume, 0.5), rtol=1e-5)


def test_the_call_waits_for_a_producers_stream_and_that_stream_for_the_call(stream):
    x, out = DeviceArray(X, new_stream()), DeviceArray(X[:, :4, :4].copy(), new_stream())
    with cs.options(stream=stream):
        layer(x, DeviceArray(W), out=out)
    x.fill(-X)
    np.testing.assert_array_equal(values_of(out), on_the_cpu(layer, X))


def test_operands_are_kept_until_the_gpu_is_done_with_them():
    x, w = DeviceArray(X), DeviceArray(W)
    layer(x, w)
    layer(x, w)
    assert len(lifetimes._in_use) == 2
    synchronise()
    layer(x, w)
    assert len(lifetimes._in_use) == 1


@on_machines(HOPPER, WITHOUT_POOLS)
def test_dropped_results_are_freed_though_another_stream_read_them(stand_in, stream, monkeypatch):
    monkeypatch.setattr(lifetimes, "_DROPPED_LIMIT_BYTES", 5000)
    x, w = DeviceArray(X), DeviceArray(W)
    before = stand_in.used_bytes
    for _ in range(8):
        y = layer(x, w)
        synchronise()
        values_of(y, stream)
    assert stand_in.used_bytes - before < 5 * 2048


def test_threads_share_a_plan():
    def work(scale):
        with cs.options(stream=new_stream()):
            return values_of(layer(DeviceArray(X * scale), w))

    w = DeviceArray(W)
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(work, (1, 2, -1)))
    np.testing.assert_array_equal(results, [on_the_cpu(layer, X) * scale for scale in (1, 2, -1)])


@on_machines(HOPPER, CUDA_12_2, WITHOUT_POOLS)
def test_a_captured_cupy_call_keeps_its_workspace(cupy, stream):
    x, w = cupy.asarray(X), cupy.asarray(W)
    with cs.options(**WITH_A_WORKSPACE), captured(stream) as graph:
        y = layer(x, w)
    gc.collect()
    graph.replay()
    np.testing.assert_array_equal(values_of(y), on_the_cpu(layer, X))


def test_a_call_on_another_librarys_arrays_can_be_captured(stream):
    x, w = DeviceArray(X * 0, stream), DeviceArray(W)
    with cs.options(stream=stream, **WITH_A_WORKSPACE), captured(stream) as graph:
        y = layer(x, w)
    x.fill(X)
    graph.replay()
    np.testing.assert_array_equal(values_of(y), on_the_cpu(layer, X))


def test_calls_on_one_thread_leave_anothers_capture_whole(stream):
    def work():
        x, w = DeviceArray(X), DeviceArray(W)
        return layer(X), values_of([layer(x, w), layer(x, w)][1])

    with captured(stream), ThreadPoolExecutor(1) as pool:
        np.testing.assert_array_equal(*pool.submit(work).result())


@on_machines(replace(HOPPER, memory_bytes=100_000))
def test_a_smaller_call_works_after_memory_ran_out(stand_in):
    with pytest.raises(cs.DeviceError, match=r"OUT_OF_MEMORY.*smaller batch"):
        layer(np.concatenate([X] * 4))
    assert stand_in.used_bytes == 0
    np.testing.assert_array_equal(layer(X), on_the_cpu(layer, X))
