"""Networks of 3-D layers: the passes, the fusions and the types that 2-D networks have."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import convsmith as cs
from convsmith.graph import fusion
from convsmith.kernels.registry import FAMILIES_BY_KIND
from convsmith.runtime.gpu import gpu_at
from tests.networks import Function
from tests.places import CPU, EMULATORS, GPUS, on

hopper = on([EMULATORS[-1], GPUS[-1]])
pytestmark = pytest.mark.usefixtures("small_gpus")


@pytest.fixture
def always_fused(place, monkeypatch):
    if place.device == "cuda" and gpu_at(0).target.arch != "sm_90":
        pytest.skip("wgmma needs a Hopper GPU")
    monkeypatch.delitem(FAMILIES_BY_KIND["fused"], "chain")
    monkeypatch.setattr(fusion, "_LEAST_GAIN_US", -np.inf)


def checked(place, module, shape, tolerance=1e-2, **keywords):
    """The report of a float16 engine on channels-last arrays, once its result agrees with float64."""
    torch.manual_seed(0)
    x = torch.randn(shape).half().movedim(1, -1).contiguous().movedim(-1, 1)
    given = x.to("cuda" if place.device == "cuda" else "cpu")
    with place.options(tune="estimate"):
        engine = cs.compile(module.eval(), given, **{"dtype": "float16", "io_dtype": "float16"} | keywords)
    with torch.no_grad():
        wanted = module.double()(x.double())
    assert (engine(given).cpu() - wanted).norm() / wanted.norm() < tolerance
    return engine.explain()


def kinds(report):
    return [step.kind for step in report.steps if step.kind != "bridge"]


@on([CPU, EMULATORS[1], GPUS[-1]])
@pytest.mark.parametrize("mode", ["constant", "replicate"])
def test_a_causal_pad_and_a_batch_norm_fold_into_their_layer(place, mode):
    norm = nn.BatchNorm3d(16)
    norm.running_mean.normal_(), norm.running_var.uniform_(0.5, 2)
    forward = Function(
        lambda x, conv, norm: norm(conv(functional.pad(x, (1, 1, 1, 1, 2, 0), mode))).relu(), nn.Conv3d(8, 16, 3), norm
    )
    assert kinds(checked(place, forward, (2, 8, 3, 5, 6))) == ["conv"]


@on([CPU, GPUS[-1]])
@pytest.mark.parametrize("mode", ["constant", "replicate", "reflect"])
def test_a_pad_folds_into_a_1d_layer(place, mode):
    forward = Function(lambda x, conv: conv(functional.pad(x, (4, 1), mode)), nn.Conv1d(8, 16, 3, dilation=2))
    assert kinds(checked(place, forward, (2, 8, 21))) == ["conv"]


@on([CPU, GPUS[-1]])
@pytest.mark.parametrize("factors", [(1, 2, 2), (2, 2, 2)])
def test_an_upsampling_becomes_phases(place, factors):
    module = nn.Sequential(nn.Upsample(scale_factor=factors), nn.Conv3d(32, 32, 3, padding=1))
    assert kinds(checked(place, module, (1, 32, 4, 16, 16))) == ["conv"]


@hopper
@pytest.mark.usefixtures("always_fused")
@pytest.mark.parametrize("images", [1, 2])
def test_a_norms_statistics_and_a_prologue_fuse(place, images):
    def forward(x, wide, narrow):
        return functional.instance_norm(wide(narrow(x * x[:, :, 1:2, 2:3, :1].sigmoid())))

    report = checked(
        place, Function(forward, nn.Conv3d(16, 16, 3, padding=1), nn.Conv3d(16, 16, 1)), (images, 16, 3, 9, 5)
    )
    first, last = (launch.source for launch in report.launches if launch.name.endswith("_fused"))
    assert ("HAS_PROLOGUE = true" in first, "GATHERS_MOMENTS = true" in last) == (True, True)


def streamed(x, conv):
    """Three chunks of two frames. Each is convolved after the last two frames of the chunk before it."""
    chunks = [chunk.tanh() for chunk in x.split(2, 2)]
    results = [conv(torch.cat([chunks[i - 1], chunks[i]], 2)) for i in (1, 2)]
    return results[0].amax((3, 4)) + results[1].amax((3, 4))


@hopper
@pytest.mark.usefixtures("always_fused")
@pytest.mark.parametrize("images", [1, 2])
def test_a_causal_layer_reads_its_cached_frames_in_place(place, images):
    """The first result has just the shape of the frames that it reads last, and must not be written over them."""
    report = checked(place, Function(streamed, nn.Conv3d(16, 16, 3, padding=(0, 1, 1))), (images, 16, 6, 20, 17))
    assert "concat" not in kinds(report)
    assert any("HAS_HISTORY = true" in launch.source for launch in report.launches)


@on([CPU, EMULATORS[-1], GPUS[-1]])
def test_a_calibrated_network_runs_in_int8(place):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv3d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool3d(2), nn.Conv3d(32, 16, 2)).eval()
    x = torch.randn(2, 16, 4, 6, 6)
    with place.options(tune="estimate"):
        engine = cs.compile(module, x, dtype="int8", calibration=[x])
        got = engine(x)
    assert (got - module(x)).norm() / module(x).norm() < 0.04
    assert engine.explain().notes == []


@on([CPU, GPUS[-1]])
def test_a_traced_function(place):
    x, w = torch.randn(2, 4, 6, 7, 8), torch.randn(4, 4, 2, 3, 3) / 8

    def layers(x, library):
        y = library.max_pool3d(library.conv3d(x, w, None, 1, 1), 2)
        return library.avg_pool3d(library.conv_transpose3d(y, w, None, 2), (1, 2, 3), 1)

    with place.options():
        torch.testing.assert_close(cs.compile(lambda x: layers(x, cs), x)(x), layers(x, functional))
