"""An engine's CUDA graph: new addresses, threads and streams, captures, tuning, and its file."""

import gc
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import convsmith as cs
from tests.networks import Function, error_of, exported, network

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def model():
    return network("detector", 64)


@pytest.fixture(scope="module")
def file(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "detector.onnx"
    axes = {"x": {0: "batch", 2: "height", 3: "width"}}
    path.write_bytes(exported(model, torch.randn(2, 3, 64, 64), input_names=["x"], dynamic_axes=axes))
    return path


def images(count, batch=2, side=64):
    return [torch.randn(batch, 3, side, side, device="cuda") for _ in range(count)]


def same(got, wanted):
    return all(torch.equal(*pair) for pair in zip(got, wanted, strict=True))


def test_results_stay_the_callers_own_while_addresses_and_shapes_change(model, file):
    engine = cs.compile(file, dtype="float16")
    inputs = [*images(3), *images(2, 1, 96), *images(2, 5, 128), *images(2)]
    results = [engine(x) for x in inputs]
    with torch.no_grad():
        assert max(error_of(got, model(x.cpu())) for x, got in zip(inputs, results, strict=True)) < 0.05
    assert same(engine(inputs[0]), results[0])


def test_threads_on_their_own_streams(file):
    engine, inputs = cs.compile(file, dtype="float16"), [*images(3), *images(3, 3)]
    wanted = [engine(x) for x in inputs]
    torch.cuda.synchronize()

    def work(index):
        with torch.cuda.stream(torch.cuda.Stream()):
            results = [engine(inputs[index]) for _ in range(100)]
            return all(same(each, wanted[index]) for each in results)

    with ThreadPoolExecutor(len(inputs)) as pool:
        assert all(pool.map(work, range(len(inputs))))


@pytest.mark.parametrize("warm", [True, False])
def test_a_call_can_be_captured(file, warm):
    engine, (x, later), graph = cs.compile(file, dtype="float16"), images(2), torch.cuda.CUDAGraph()
    if warm:
        engine(x)
    with torch.cuda.graph(graph):
        results = engine(x)
    x.copy_(later)
    graph.replay()
    assert same(results, engine(later))


def test_each_library_gets_its_own_kind(file):
    import cupy
    import jax

    engine, (x,) = cs.compile(file), images(1)
    wanted = engine(x)[1].cpu().numpy()
    host = x.cpu().numpy()
    for given in (host, x.cpu(), cupy.asarray(host), jax.device_put(host), np.asfortranarray(host)):
        got = engine(x=given)[1]
        assert type(got) is type(given)
        np.testing.assert_array_equal(got.get() if isinstance(got, cupy.ndarray) else np.asarray(got), wanted)
    assert error_of(engine(x.contiguous(memory_format=torch.channels_last))[1], wanted) < 1e-4


def test_a_dropped_engine_frees_its_memory(file):
    import cupy

    (x,) = images(1, 64, 512)

    def free_bytes():
        gc.collect()
        torch.cuda.synchronize()
        pool = cupy.cuda.runtime.deviceGetDefaultMemPool(0)
        return -cupy.cuda.runtime.memPoolGetAttribute(pool, cupy.cuda.runtime.cudaMemPoolAttrUsedMemCurrent)

    before, engine = free_bytes(), cs.compile(file, dtype="float16")
    engine(x)
    assert before - free_bytes() >= engine.explain().arena_bytes > 1e8
    del engine
    assert free_bytes() == before


LOADER = """
import sys
import numpy as np
sys.modules["onnx"] = sys.modules["cuda.bindings.nvrtc"] = None
import convsmith as cs
engine = cs.load(sys.argv[1], rebuild=False)
np.save(sys.argv[2], engine(np.load(sys.argv[2]))[0])
"""


@pytest.mark.parametrize("made_here", [True, False], ids=["tuned here", "built without a GPU"])
def test_a_saved_engine_needs_no_compiler_onnx_or_cache(file, tmp_path, cache, made_here):
    x, path, data = (
        np.random.default_rng(0).standard_normal((2, 3, 64, 64), np.float32),
        tmp_path / "e",
        tmp_path / "x.npy",
    )
    with cs.options(tune="quick" if made_here else "off"):
        engine = cs.compile(file, x, dtype="float16")
    if made_here:
        engine.save(path)
    else:
        arch = "sm_{}{}".format(*torch.cuda.get_device_capability())
        build = [
            "build",
            file,
            "--in-shapes",
            "1x3x96x96",
            "--in-shapes",
            "2_3_64_64",
            "--dtype",
            "float16",
            "--arch",
            arch,
            "-o",
            path,
        ]
        subprocess.run(
            [sys.executable, "-m", "convsmith", *build], check=True, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}
        )
    np.save(data, x)
    subprocess.run(
        [sys.executable, "-c", LOADER, path, data], check=True, env=os.environ | {"CONVSMITH_CACHE": "/dev/null/none"}
    )
    assert error_of(np.load(data), engine(x)[0]) <= (0 if made_here else 0.01)


def test_an_engine_for_another_gpu_is_rebuilt_or_refused(file, tmp_path):
    (x,) = images(1)
    with cs.options(arch="sm_75"):
        engine = cs.compile(file, x, dtype="float16")
    engine.save(tmp_path / "e")
    assert error_of(cs.load(tmp_path / "e")(x), engine(x)) < 0.02
    with pytest.raises(cs.ModelError, match="built for sm_75"):
        cs.load(tmp_path / "e", rebuild=False)


def test_the_profile_times_every_step(file):
    engine, (x,) = cs.compile(file, dtype="float16"), images(1)
    profile = engine.profile(x)
    assert [step.name for step in profile.steps] == [step.name for step in engine.explain().steps]
    assert min(step.time_us for step in profile.steps) > 0.5
    assert len(profile.steps) * 0.5 < profile.time_us


def test_a_failed_launch_raises(file, monkeypatch):
    from convsmith.runtime import launch

    def with_too_many_threads(config, grid, threads, shared_bytes, shaped=launch._shaped):
        return shaped(config, grid, 4096, shared_bytes)

    monkeypatch.setattr(launch, "_shaped", with_too_many_threads)
    with pytest.raises(cs.DeviceError, match="the launch of"):
        cs.compile(file, dtype="float16")(*images(1))


def test_arrays_past_2_to_the_31():
    x = torch.zeros(3, 8, 2**14, 2**13, dtype=torch.float16, device="cuda")
    x[-1, -1, -1, -1] = 8
    engine = cs.compile(lambda x: (cs.max_pool2d(x + 1, 2), x.max([2, 3])), x)
    pooled, greatest = engine(x)
    assert (pooled[-1, -1, -1, -1], pooled.sum(dtype=torch.float64), greatest.sum()) == (9, pooled.numel() + 8, 8)


def test_a_module_with_no_parameters_may_close_over_a_cuda_tensor():
    x, scale = torch.randn(2, 5, device="cuda"), torch.randn(5, device="cuda")
    assert torch.equal(cs.compile(Function(lambda x: x * scale), x)(x), x * scale)
