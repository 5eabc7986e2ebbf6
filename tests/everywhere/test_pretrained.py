"""Pretrained ResNets on real photographs, on the GPU if there is one.

RESNET50_WEIGHTS and RESNET18_WEIGHTS may name local files.
"""

import os
import runpy
import warnings
from pathlib import Path

import numpy as np
import onnx
import torch
from PIL import Image

import convsmith as cs
from tests.networks import import_torchvision
from tests.photographs import crops
from tests.quantised import by_onnx_runtime, quantised_by_onnx_runtime


def test_the_example_gives_pytorchs_top_five(tmp_path, capsys):
    import_torchvision()
    Image.fromarray(np.load(Path(cs.__file__).with_name("cli") / "cat.npy")).save(tmp_path / "cat.png")
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "resnet50.py"))
    example["main"](tmp_path / "cat.png", os.environ.get("RESNET50_WEIGHTS"))
    lines = capsys.readouterr().out.splitlines()
    assert "cat" in lines[0]
    assert lines[-1].startswith("PyTorch has the same top five")


def test_a_resnet_that_onnx_runtime_quantised_agrees_with_it(tmp_path):
    import_torchvision()
    import timm

    weights = os.environ.get("RESNET18_WEIGHTS")
    module = timm.create_model("resnet18.a1_in1k", pretrained=not weights, checkpoint_path=weights).eval()
    samples, images = [crops(3, seed) for seed in (1, 2)], crops(3, 0)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, (torch.from_numpy(images),), tmp_path / "resnet.onnx", dynamo=False, opset_version=17)
    original = onnx.load(tmp_path / "resnet.onnx")
    model = quantised_by_onnx_runtime(original, samples, tmp_path, per_channel=True)
    engine, (wanted,), (exact,) = cs.compile(model), by_onnx_runtime(model, images), by_onnx_runtime(original, images)
    calibrated = cs.compile(original, dtype="int8", calibration=samples)

    # A value on a tie may round either way, and from there on the two part by steps: but by less than quantising costs.
    cost = np.linalg.norm(wanted - exact)
    assert np.linalg.norm(engine(images) - wanted) < 0.7 * cost
    assert np.linalg.norm(calibrated(images) - exact) < 1.2 * cost
    assert engine(images).argmax(1).tolist() == wanted.argmax(1).tolist()
    assert 281 <= calibrated(images)[0].argmax() <= 285  # the cats
    layers = [step.result.split()[1] for step in engine.explain().steps if step.kind == "conv"]
    assert len(layers) == 21
    assert set(layers[:-1]) <= {"int8", "uint8"}
