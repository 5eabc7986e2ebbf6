"""New weights reach the GPU in order, at the old addresses where they can, and with no compiler."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import convsmith as cs
from convsmith.runtime import nvrtc
from convsmith.tuning.select import Choice
from tests.models import onnx_model
from tests.stand_in.arrays import DeviceArray, captured, new_stream, synchronise, values_of

X = np.random.default_rng(0).integers(-2, 3, (1, 16, 4, 4)).astype("float32")


def weights(seed, tied=False):
    a, b = np.random.default_rng(seed).integers(-2, 3, (2, 16, 16, 1, 1)).astype("float32")
    return {"a": a, "b": a if tied else b}


def wanted(given, x=X):
    return np.einsum("ok,kc,nchw->nohw", given["b"][..., 0, 0], given["a"][..., 0, 0], x)


def compiled(given):
    nodes = "c = Conv(x, a)  y = Conv(c, b)"
    with cs.options(family="mma"):
        return cs.compile(
            onnx_model(f"(float[n, 16, 4, 4] x) => (float[n, 16, 4, 4] y) {{ {nodes} }}", **given), X, dtype="float16"
        )


def test_they_take_the_place_of_the_old_after_the_calls_in_flight(stand_in, stream, monkeypatch):
    engine, x = compiled(weights(1)), DeviceArray(X)
    outs = [DeviceArray(np.zeros_like(X)) for _ in range(2)]
    with cs.options(stream=stream):
        engine(x, out=outs[0])
    monkeypatch.setattr(nvrtc, "compile_source", None)
    monkeypatch.setattr(Choice, "build", None)  # the last build's launches serve again
    stand_in.calls.clear()
    engine.update_weights(weights(2))
    with cs.options(stream=new_stream()):
        engine(x, out=outs[1])
    assert not stand_in.calls.keys() & {"cuMemAlloc", "cuMemAllocAsync", "cuModuleLoadData", "cuGraphCreate"}
    synchronise()
    np.testing.assert_array_equal([values_of(each) for each in outs], [wanted(weights(1)), wanted(weights(2))])


@pytest.mark.parametrize("tied", [False, True])
def test_a_loaded_engine_takes_them_for_each_shape_with_no_compiler_and_saves_them(
    stand_in, tmp_path, monkeypatch, tied
):
    (engine := compiled(weights(1)))(twice := X.repeat(2, 0))
    engine.save(tmp_path / "old")
    monkeypatch.setattr(nvrtc, "compile_source", None)
    with cs.options(family="mma"):
        loaded = cs.load(tmp_path / "old", rebuild=False)
    used_bytes = stand_in.used_bytes
    loaded.update_weights(new := weights(2, tied))
    assert stand_in.used_bytes == used_bytes
    loaded.save(tmp_path / "new")
    for each in (loaded, cs.load(tmp_path / "new", rebuild=False)):
        for x in (X, twice):
            np.testing.assert_array_equal(each(x), wanted(new, x))


def test_a_captured_graph_gets_them_or_the_update_is_refused(stand_in, stream):
    for first, is_refused in ((weights(1), False), (weights(1, tied=True), True)):
        engine, x, y = compiled(first), DeviceArray(X), DeviceArray(np.zeros_like(X))
        with cs.options(stream=stream):
            engine(x, out=y)
            with captured(stream) as graph:
                engine(x, out=y)
        graph.replay()
        if is_refused:
            with pytest.raises(cs.Unsupported, match="captured in a CUDA graph"):
                engine.update_weights(weights(2))
        else:
            engine.update_weights(weights(2, tied=True))
            engine.update_weights(weights(2))
        graph.replay()
        np.testing.assert_array_equal(values_of(y, stream), wanted(first if is_refused else weights(2)))
        np.testing.assert_array_equal(engine(X), values_of(y, stream))


@pytest.mark.parametrize("tied", [False, True], ids=["in place", "in new memory"])
def test_a_call_on_another_thread_sees_all_the_old_or_all_the_new(stand_in, monkeypatch, tied):
    """The other thread makes its call between the copies of two weights."""
    engine, copy, calls = compiled(old := weights(1, tied)), stand_in.cuMemcpyHtoDAsync, []
    engine(X)
    with ThreadPoolExecutor(1) as pool:

        def copy_and_call(*arguments):
            copy(*arguments)
            if threading.current_thread() is threading.main_thread():
                calls.append(pool.submit(engine, X))

        with monkeypatch.context() as patch:
            patch.setattr(stand_in, "cuMemcpyHtoDAsync", copy_and_call)
            engine.update_weights(weights(2))
    assert len(calls) == 2
    for call in calls:
        assert any(np.array_equal(call.result(), wanted(each)) for each in (old, weights(2)))
    np.testing.assert_array_equal(engine(X), wanted(weights(2)))
