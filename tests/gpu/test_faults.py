"""After a fault, nothing saved is lost, and the next call works or says why not."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch

import convsmith as cs
from convsmith.tuning import measure, saved
from tests.cases import CASES
from tests.harness import Run
from tests.models import classifier, noise, onnx_model
from tests.places import GPUS

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("cache")]
GPU = GPUS[-1]


def python(*arguments):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    interruptible = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a shell's background jobs ignore it
    return subprocess.Popen([sys.executable, *arguments], env=environment, preexec_fn=interruptible, **pipes)


def tuning(batch, effort):
    line = f"conv {batch}x32x20x20 32x32x3x3 --channels-last --dtype float16 --tune {effort}"
    return python("-m", "convsmith", *line.split())


def test_eight_processes_tune_into_one_cache_and_one_is_killed():
    victim, *workers = [tuning(1 + number % 3, "quick") for number in range(8)]
    victim.stdout.readline()
    victim.kill()
    for worker in workers:
        assert "Every output agrees" in worker.communicate()[0]
    assert len(saved.records()) == 3


@pytest.mark.parametrize("stage", ["building", "timing"])
def test_ctrl_c_ends_the_command_quietly(stage):
    assert tuning(2, "quick").wait() == 0
    before, command = saved.records(), tuning(2, "full")
    assert any(stage in line for line in command.stdout)
    command.send_signal(signal.SIGINT)
    assert "Traceback" not in command.communicate(timeout=30)[0]
    assert (command.returncode, saved.records()) == (130, before)


@pytest.mark.parametrize("calls", [0, 3, 7])
def test_tuning_goes_on_after_ctrl_c(calls, monkeypatch):
    model = onnx_model(
        "(float[1, 8, 9, 9] x) => (float[1, 4, 7, 7] y) { c = Conv(x, a) r = Relu(c) y = Conv(r, b) }",
        a=(16, 8, 3, 3),
        b=(4, 16, 1, 1),
    )
    x, left, real = noise(1, 8, 9, 9), iter(range(calls)), measure.Testbed.mismatch

    def interrupted(*arguments):
        if next(left, None) is None:
            raise KeyboardInterrupt
        return real(*arguments)

    with cs.options(tune="quick"):
        with monkeypatch.context() as patch:
            patch.setattr(measure.Testbed, "mismatch", interrupted)
            with pytest.raises(KeyboardInterrupt):
                cs.compile(model)
        done = saved.records()
        y = cs.compile(model)(x)
    assert all(record in saved.records() for record in done)
    with cs.options(device="cpu"):
        np.testing.assert_allclose(y, cs.compile(model)(x), atol=1e-4)


def test_running_out_of_memory():
    side, w = 2**17, torch.ones(64, 1, 1, 1, device="cuda")
    x = torch.ones(1, device="cuda").expand(1, 1, side, side)
    with pytest.raises(torch.OutOfMemoryError):
        cs.conv2d(x, w)
    with pytest.raises(cs.DeviceError, match=r"OUT_OF_MEMORY.*smaller batch"), cs.options(tune="quick"):
        cs.tune(cs.conv2d, cs.symbol((4096, 64, 1024, 256), "float32"), cs.symbol((8, 64, 1, 1), "float32"))
    Run(CASES["float32"], GPU).check(tune="quick")

    small = x[..., :4, :4]
    engine = cs.compile(lambda x: cs.conv2d(x, w).mean((2, 3)), small, shapes={"x": (1, 1, None, None)})
    assert (engine(small) == 1).all()
    with pytest.raises(cs.DeviceError, match="OUT_OF_MEMORY"):
        engine(x[..., : 2**15, : 2**15])
    assert (engine(small) == 1).all()


def test_a_new_thread_compiles_tunes_and_runs():
    def work():
        with cs.options(tune="quick"):
            return cs.conv2d(np.ones((1, 5, 4, 4), "float16"), np.ones((3, 5, 2, 2), "float16")), cs.compile(
                classifier()
            )

    with ThreadPoolExecutor(1) as pool:
        y, engine = pool.submit(work).result()
    assert (y == 20).all()
    assert engine(noise(1, 3, 4, 4))[0].shape == (1, 6)


@pytest.mark.parametrize("start", ["cs.conv2d(x, x)", "import torch; torch.ones(1).cuda()", "pass"])
def test_a_forked_child_works_or_says_why_not(start):
    script = f"""
import os, numpy as np, convsmith as cs
x = np.ones((1, 2, 3, 3), "float32")
{start}
if not os.fork():
    try:
        print(cs.conv2d(x, x).item(), flush=True)
    except cs.DeviceError as error:
        with cs.options(device="cpu"):
            print(error, cs.conv2d(x, x).item(), flush=True)
    os._exit(0)
os.wait()
print(cs.conv2d(x, x).item())
"""
    output = python("-W", "ignore", "-c", script).communicate(timeout=120)[0]
    assert output.endswith("18.0\n18.0\n")
    assert ("'spawn'" in output) == (start != "pass")


def test_a_captured_call_keeps_its_constants_while_the_engine_drops_its_build(monkeypatch):
    monkeypatch.setattr("convsmith.engine.program_cache.MAX_BUILDS", 1)
    monkeypatch.setattr("convsmith.engine.dispatch._MAX_READY", 1)
    x = torch.randn(1, 2, 4, 50, device="cuda")
    engine = cs.compile(lambda x: cs.interpolate(x, (4, 70), mode="bilinear"), x, shapes={"x": (1, 2, 4, None)})
    wanted, graph = engine(x), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = engine(x)
    for width in range(40, 46):
        engine(x[..., :width])
    graph.replay()
    assert torch.equal(y, wanted)
