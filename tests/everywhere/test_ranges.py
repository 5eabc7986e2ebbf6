"""An engine that is built for ranges of sizes agrees with PyTorch throughout them, and plans nothing at a call."""

import pytest
import torch

import convsmith as cs
from convsmith.engine import program_cache
from tests.networks import error_of, exported
from tests.places import CPU, EMULATORS, GPUS, marks_of
from tests.ranged import CASES

ON_MMA = ("residual", "inverted", "vocoder", "causal")
RUNS = [(place, name) for place in (CPU, *GPUS) for name in CASES]
RUNS += [(EMULATORS[2], name) for name in CASES if name != "detector"] + [(EMULATORS[1], name) for name in ON_MMA]


def agrees_throughout(engine, case, module, device, tolerance, monkeypatch):
    monkeypatch.setattr(program_cache, "compile_network", None)
    for pick in ("min", "max", 1, 2, 3):
        x = torch.randn(case.sizes(pick), generator=torch.Generator().manual_seed(0))
        assert error_of(engine(x.to(device)), module(x)) < tolerance, x.shape


@pytest.mark.parametrize(
    ("place", "name"), [pytest.param(*r, id="{}-{}".format(*r), marks=marks_of(r[0])) for r in RUNS]
)
def test_a_module(place, name, monkeypatch, tmp_path):
    case, device = CASES[name], "cuda" if place.device == "cuda" else "cpu"
    module, example = case.module(), torch.empty(case.sizes("max"), device=device)
    dtype = "float16" if place is not CPU and list(module.parameters()) else None
    with place.options():
        engine = cs.compile(module, example, shapes={"x": case.shape}, dtype=dtype)
        if place.device != "emulator":
            engine.save(tmp_path / "e")
            engine = cs.load(tmp_path / "e")
    agrees_throughout(engine, case, module, device, 0.03 if dtype else 1e-4, monkeypatch)


@pytest.mark.parametrize("name", ["residual", "norms", "vocoder", "causal", "unet", "detector"])
def test_its_onnx_file_with_all_the_arithmetic_on_shapes(name, monkeypatch):
    case, module = CASES[name], CASES[name].module()
    axes = {axis: size.name for axis, size in enumerate(case.shape) if isinstance(size, cs.Dim)}
    file = exported(
        module.requires_grad_(), torch.randn(case.sizes("max")), input_names=["x"], dynamic_axes={"x": axes}
    )
    with CPU.options():
        engine = cs.compile(file, shapes={"x": case.shape})
    agrees_throughout(engine, case, module.requires_grad_(False), "cpu", 1e-4, monkeypatch)
