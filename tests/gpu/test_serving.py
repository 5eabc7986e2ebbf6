"""New weights and ranges of sizes, on whole networks. Run with -s to see the times."""

import time
from statistics import geometric_mean, median

import pytest
import torch

import convsmith as cs
from convsmith.bench.modern_networks import MODERN_NETWORKS
from convsmith.bench.networks import enliven
from convsmith.runtime import nvrtc
from tests.networks import error_of
from tests.ranged import Case

pytestmark = pytest.mark.gpu


def resnet50():
    return enliven(pytest.importorskip("timm").create_model("resnet50").cuda(), torch.randn(8, 3, 224, 224).cuda())


def test_resnet50_takes_new_weights():
    x, new = torch.randn(8, 3, 224, 224, device="cuda"), resnet50()
    (engine := cs.compile(resnet50(), x, dtype="float16"))(x)
    began = time.perf_counter()
    engine.update_weights(new.state_dict())
    print(f"new weights took {time.perf_counter() - began:.3f} s")
    assert torch.equal(engine(x), cs.compile(new, x, dtype="float16")(x))


def device_us(engine, x):
    return engine.profile(x).time_us


def hifigan():
    pytest.importorskip("transformers")
    return next(each for each in MODERN_NETWORKS if each.name == "hifigan").module().eval().cuda()


SIDE = cs.Dim("side", min=224, max=640)
RANGED = {
    "resnet50": (resnet50, "x", (cs.Dim("batch", max=64), 3, SIDE, SIDE)),
    "hifigan": (hifigan, "spectrogram", (1, cs.Dim("frames", min=50, max=2000), 80)),
}


@pytest.mark.parametrize("name", RANGED)
def test_one_engine_takes_100_shapes_with_no_compiler(name, cache, tmp_path, monkeypatch):
    make, port, shape = RANGED[name]
    module, case = make().requires_grad_(False), Case(None, shape)
    began = time.perf_counter()
    cs.compile(module, cs.symbol(case.sizes("min"), "float32"), shapes={port: shape}, dtype="float16").save(
        tmp_path / "e"
    )
    build_s, first_ms = time.perf_counter() - began, []
    with monkeypatch.context() as patch:
        patch.setattr(nvrtc, "compile_source", None)
        engine = cs.load(tmp_path / "e", rebuild=False)
        for seed in range(100):
            x = torch.randn(case.sizes(seed), device="cuda")
            torch.cuda.synchronize()
            began = time.perf_counter()
            got = engine(x)
            first_ms.append(1e3 * (time.perf_counter() - began))
            assert error_of(got, module(x)) < 0.1
    inputs = [torch.randn(case.sizes(seed), device="cuda") for seed in range(6)]
    ratios = [device_us(engine, x) / device_us(cs.compile(module, x, dtype="float16"), x) for x in inputs]
    print(
        f"{name}: built in {build_s:.0f} s; first calls take {median(first_ms):.1f} ms, at most {max(first_ms):.1f}; "
        f"{geometric_mean(ratios):.2f}x the time of an engine for the shape, at most {max(ratios):.2f}x"
    )
