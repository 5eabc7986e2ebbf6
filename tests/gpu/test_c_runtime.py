"""The C runtime on a real driver. Run with -s to see its times beside Python's."""

import time

import pytest
import torch

import convsmith as cs
from tests.c_runtime.interface import Runtime, build

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    return Runtime(build(tmp_path_factory.mktemp("runtime"), "-O2"))


def device_us(run):
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    run()
    start.record()
    for _ in range(50):
        run()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3 / 50


@pytest.mark.parametrize("dtype", ["float16", "int8"])
def test_resnet50_gives_the_bits_that_python_gives(runtime, tmp_path, dtype):
    model = pytest.importorskip("timm").create_model("resnet50").eval().cuda()
    x, stream = torch.randn(32, 3, 224, 224, device="cuda"), torch.cuda.current_stream().cuda_stream
    engine = cs.compile(model, x, dtype=dtype, calibration=[x] if dtype == "int8" else None)
    engine.save(tmp_path / "e")
    wanted, got, captured = engine(x), x.new_zeros(32, 1000), x.new_zeros(32, 1000)

    began = time.perf_counter()
    context = runtime.create_context(loaded := runtime.load(tmp_path / "e"))
    runtime.run(context, [x.data_ptr()], [got.data_ptr()], stream)
    ready_s = time.perf_counter() - began
    assert torch.equal(got, wanted)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        runtime.run(context, [x.data_ptr()], [captured.data_ptr()], torch.cuda.current_stream().cuda_stream)
    graph.replay()
    assert torch.equal(captured, wanted)

    in_c = device_us(lambda: runtime.run(context, [x.data_ptr()], [got.data_ptr()], stream))
    print(f"ready in {ready_s:.3f} s; {in_c:.0f} us in C, {device_us(lambda: engine(x, out=got)):.0f} us in Python")
    runtime.destroy(loaded, context)
