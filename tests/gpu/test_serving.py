"""New weights and ranges of sizes, on whole networks. Run with -s to see the times."""

import time

import pytest
import torch

import convsmith as cs
from convsmith.bench.networks import enliven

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
