"""Each array library on a GPU: in place, on the caller's stream, and inside CUDA graphs."""

import gc
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module

import numpy as np
import pytest
import torch

import convsmith as cs

pytestmark = pytest.mark.gpu
RANDOM = np.random.default_rng(0)
X, W = (RANDOM.integers(-2, 3, shape).astype(np.float16) for shape in ((2, 12, 12, 64), (32, 3, 3, 64)))
Y = torch.conv2d(*(torch.from_numpy(a).double().permute(0, 3, 1, 2) for a in (X, W))).permute(0, 2, 3, 1).numpy()
SPLITS = [{}, {"family": "mma", "config": {"split_k": 3}}]  # without and with a workspace


def conv(x, w, **keywords):
    return cs.conv2d(x, w, layout="NHWC", **keywords)


def on_gpu():
    return torch.from_numpy(X).cuda(), torch.from_numpy(W).cuda()


def late_copy(x):
    """Zeros that become x only after the current stream has been busy for a while."""
    late = torch.zeros_like(x)
    torch.cuda.synchronize()
    torch.cuda._sleep(200_000_000)
    return late.copy_(x)


@pytest.mark.parametrize("options", SPLITS)
@pytest.mark.parametrize("named", [False, True])
def test_pytorch_on_the_callers_stream_without_waiting(options, named):
    (x, w), stream = on_gpu(), torch.cuda.Stream()
    with cs.options(**options):
        with torch.cuda.stream(stream):
            conv(x, w)
            late = late_copy(x)
        with cs.options(stream=stream) if named else torch.cuda.stream(stream):
            y = conv(late, w)
    assert not stream.query()
    stream.synchronize()
    np.testing.assert_array_equal(y.cpu().numpy(), Y)


@pytest.mark.parametrize("options", SPLITS)
@pytest.mark.parametrize("tune", ["off", "full"])
def test_graph_capture(options, tune, cache):
    (x, w), graph = on_gpu(), torch.cuda.CUDAGraph()
    changing = torch.zeros_like(x)
    with cs.options(tune=tune, **options), torch.cuda.graph(graph):
        y = conv(changing, w)
    changing.copy_(x)
    graph.replay()
    np.testing.assert_array_equal(y.cpu().numpy(), Y)
    assert not (cache / "tuning").exists()


@pytest.mark.parametrize("family", ["simt", "mma", "wgmma"])
def test_dependent_launches_see_each_others_results(family):
    x = torch.zeros(4, 20, 20, 64, device="cuda", dtype=torch.float16)
    shift = torch.eye(64, device="cuda", dtype=torch.float16).roll(1, 0).reshape(64, 1, 1, 64)
    bias, graph = torch.ones(64, device="cuda", dtype=torch.float16), torch.cuda.CUDAGraph()
    with cs.options(family=family), torch.cuda.graph(graph):
        for _ in range(500):
            x = conv(x, shift, bias=bias)
    graph.replay()
    assert (x == 500).all()


def test_threads_share_a_plan():
    x, w = on_gpu()
    with ThreadPoolExecutor(8) as pool:
        inputs = [x * scale for scale in (1, 2, -1, -2)] * 100
        results = list(pool.map(lambda each: conv(each, w), inputs))
    for y, scale in zip(results, (1, 2, -1, -2) * 100, strict=True):
        np.testing.assert_array_equal(y.cpu().numpy(), Y * scale)


def test_autocast():
    x, w = on_gpu()
    with torch.autocast("cuda"):
        y = conv(x.float(), w.float())
    assert y.dtype == torch.float16
    np.testing.assert_array_equal(y.cpu().numpy(), Y)


@pytest.mark.parametrize("options", SPLITS)
def test_numpy_goes_to_the_gpu_and_back(options):
    wide, out = np.zeros((2, 12, 12, 128), np.float16), np.full((2, 10, 10, 64), 7, np.float32)
    wide[:, ::-1, :, ::2] = X
    with cs.options(**options):
        conv(wide[:, ::-1, :, ::2], W, epilogue=lambda y: y + np.ones(32), out=out[..., 32:])
        np.testing.assert_array_equal(conv(X, W), Y)
    np.testing.assert_array_equal(out[..., 32:], Y + 1)
    assert (out[..., :32] == 7).all()
    assert "copies them to the GPU" in cs.explain(cs.conv2d, X, W, layout="NHWC").notes[0]


def test_pytorch_cpu_tensors_stay_unless_sent():
    x, w = torch.from_numpy(X), torch.from_numpy(W)
    assert cs.explain(cs.conv2d, x, w, layout="NHWC").device == "cpu"
    with cs.options(device="cuda:0"):
        assert cs.explain(cs.conv2d, x, w, layout="NHWC").device == "cuda:0"
        np.testing.assert_array_equal(conv(x, w).numpy(), Y)


@pytest.mark.parametrize("options", SPLITS)
@pytest.mark.parametrize("named", [False, True])
def test_cupy(options, named):
    import cupy

    stream = cupy.cuda.Stream(non_blocking=True)
    x, w = cupy.asarray(X), cupy.asarray(W)
    with cs.options(**options):
        conv(x, w)
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
            late = cupy.asarray(late_copy(torch.as_tensor(x, device="cuda")))
        with cs.options(stream=stream) if named else stream:
            y = conv(late, w)
    stream.synchronize()
    assert isinstance(y, cupy.ndarray)
    np.testing.assert_array_equal(y.get(), Y)


@pytest.mark.parametrize("options", SPLITS)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_jax(options, dtype):
    import jax

    x, w = (jax.numpy.asarray(array, dtype) for array in (X, W))
    with cs.options(**options):
        results = [conv(x * scale, w) for scale in (1, 2, 4)]
    for y, scale in zip(results, (1, 2, 4), strict=True):
        assert isinstance(y, jax.Array)
        assert y.devices() == x.devices()
        np.testing.assert_array_equal(np.asarray(y + 0, np.float64), (Y * scale).astype(y.dtype).astype(np.float64))


@pytest.mark.parametrize("protocol", [("__dlpack__", "__dlpack_device__"), ("__cuda_array_interface__",)])
def test_an_unknown_library(protocol):
    x, w = on_gpu()
    stranger = type("Stranger", (), {name: property(lambda _, name=name: getattr(x, name)) for name in protocol})()
    y = conv(stranger, w)
    assert isinstance(y, cs.Array)
    views = torch.from_dlpack(y), torch.as_tensor(y, device="cuda")
    assert views[0].data_ptr() == views[1].data_ptr()
    del y
    gc.collect()
    conv(stranger, w * 0)
    np.testing.assert_array_equal(views[0].cpu().numpy(), Y)


def test_dropped_results_are_reused():
    x = torch.ones(64, 128, 128, 64, device="cuda", dtype=torch.float16)  # 128 MiB
    stranger = type("Stranger", (), {"__cuda_array_interface__": x.__cuda_array_interface__})()
    addresses = {conv(stranger, x[:, :1, :1]).__cuda_array_interface__["data"][0] for _ in range(40)}
    assert len(addresses) < 20


def test_arrays_on_different_devices():
    x, w = on_gpu()
    with pytest.raises(cs.InvalidProblem, match="weight is on the host, but input is on cuda:0"):
        conv(x, W)
    with cs.options(device="cpu"), pytest.raises(cs.InvalidProblem, match="the arrays are on cuda:0"):
        conv(x, w)
    with cs.options(device="cuda:99"), pytest.raises(cs.DeviceError, match="cuda:99"):
        conv(X, W)
    with pytest.raises(cs.InvalidProblem, match="shares elements with input"):
        conv(x, w, out=x[:, :10, :10, :32])


def test_over_2_to_the_31_elements_in_one_image():
    x, w = (torch.ones(shape, device="cuda", dtype=torch.float16) for shape in ((1, 514, 2048, 2048), (1, 514, 3, 3)))
    y = cs.conv2d(x, w, padding=1)[0, 0]
    assert (y[0, 0], y[-1, -1], y[0, 5]) == (2056, 2056, 3084)
    assert (y[1:-1, 1:-1] == 4624).all()


def test_over_2_to_the_31_pixels():
    x = torch.ones(1, 1, 2**31 + 77, device="cuda", dtype=torch.float16)
    x[..., -2] = 5
    y = cs.conv1d(x, x[..., :3], padding=1)[0, 0]
    assert y[-4:].tolist() == [3, 7, 7, 6]
    assert (y[1:-3] == 3).all()


@pytest.mark.parametrize("taps", [(3, 3), (1, 1501)])
def test_a_filter_with_host_weights_is_captured_in_a_graph(taps):
    x, weights = torch.rand(40, 50, device="cuda"), np.random.default_rng(0).random(taps)
    cs.ndimage.correlate(x, weights)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = cs.ndimage.correlate(x, weights)
    expected = cs.ndimage.correlate(x.mul_(2).cpu(), weights)
    weights[...] = 0
    graph.replay()
    torch.testing.assert_close(y.cpu(), expected)


@pytest.mark.parametrize("library", ["numpy", "cupy", "jax.numpy"])
def test_filters_keep_the_array_s_kind(library):
    module, pixels = import_module(library), np.arange(6 * 7 * 8, dtype=np.uint8).reshape(6, 7, 8)
    x = module.asarray(pixels)
    for function, arguments in ((cs.ndimage.sobel, ()), (cs.ndimage.convolve1d, (np.array([1, 2, -4]),))):
        y = function(x, *map(module.asarray, arguments))
        assert type(y) is type(x)
        with cs.options(device="cpu"):
            assert y.tolist() == function(pixels, *arguments).tolist()


def test_float8_from_jax_and_back():
    import jax

    x, w = (
        jax.numpy.full(shape, value, "float8_e4m3fn") for shape, value in (((1, 32, 4, 4), 1.5), ((16, 32, 1, 1), 2))
    )
    y = cs.conv2d(x, w, out_dtype="float8_e4m3fn")
    assert y.dtype == x.dtype
    assert (np.asarray(y, np.float32) == 96).all()


def test_autocasts_copies_are_ordered_with_the_chosen_stream():
    x, w = (each.float() for each in on_gpu())
    stream = torch.cuda.Stream()
    with torch.no_grad(), torch.autocast("cuda", torch.float16), cs.options(stream=stream.cuda_stream):
        conv(x * 0, w * 0)
        torch.cuda.synchronize()
        torch.cuda._sleep(10**8)  # holds back any copy that is made on the current stream
        y = conv(x, w)
    torch.cuda.synchronize()
    np.testing.assert_array_equal(y.cpu(), Y)
