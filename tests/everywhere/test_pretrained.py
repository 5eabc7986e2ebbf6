"""A pretrained ResNet-50 on a real photograph, on the GPU if there is one. RESNET50_WEIGHTS may name a local file."""

import os
import runpy
from pathlib import Path

import numpy as np
from PIL import Image

import convsmith as cs
from tests.networks import import_torchvision


def test_the_example_gives_pytorchs_top_five(tmp_path, capsys):
    import_torchvision()
    Image.fromarray(np.load(Path(cs.__file__).with_name("cli") / "cat.npy")).save(tmp_path / "cat.png")
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "resnet50.py"))
    example["main"](tmp_path / "cat.png", os.environ.get("RESNET50_WEIGHTS"))
    lines = capsys.readouterr().out.splitlines()
    assert "cat" in lines[0]
    assert lines[-1].startswith("PyTorch has the same top five")
