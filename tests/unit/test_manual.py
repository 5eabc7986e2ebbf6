"""The examples of the README and the manual run, and their links lead somewhere."""

import re
from pathlib import Path

import jax
import numpy as np
import onnx
import pytest
import torch

import convsmith as cs
from tests.models import classifier, noise
from tests.networks import Function, import_torchvision

pytestmark = pytest.mark.usefixtures("no_gpu")
ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def run(page, **names):
    """A page's examples in order. Its arrays are given here if it takes them for granted."""
    for example in re.findall(r"(?s)```python\n(.*?)```", (ROOT / page).read_text()):
        exec(example, names)
    return names


def test_the_readme(capsys, monkeypatch):
    """With random weights. tests/everywhere/test_pretrained.py has the trained ones."""
    import_torchvision()
    import timm

    monkeypatch.setattr(timm, "create_model", lambda name, pretrained, make=timm.create_model: make(name))
    names = run("README.md")
    wanted = names["model"](names["image"])
    assert (names["engine"](names["image"]) - wanted).abs().max() < 0.05 * wanted.std()
    assert names["y"].shape == names["x"].shape
    assert names["y"].min() == 0
    assert "mma_fprop_f16" in capsys.readouterr().out


def test_getting_started():
    names = run("docs/getting-started.md")
    assert names["y"].max() == 144
    torch.testing.assert_close(names["features"].cpu(), names["module"](names["image"].cpu()), atol=0.01, rtol=0)


def test_operators():
    x, w, out = noise(1, 4, 5, 5), noise(4, 4, 3, 3), np.ones((1, 4, 5, 5), "float32")
    run("docs/operators.md", cs=cs, x=x, w=w, b=noise(4), gate=noise(4, 1, 1), skip=x, out=out)
    np.testing.assert_allclose(out, cs.conv2d(x, w, padding=1) + 1, atol=1e-6)


def test_filters():
    image, destination = noise(9, 9), np.zeros((9, 9), "float32")
    photo = np.full((9, 9, 3), 7, "uint8")
    names = run("docs/filters.md", photo=photo, image=image, column=[2], row=[3], destination=destination)
    np.testing.assert_allclose(destination, 6 * image, rtol=1e-6)
    assert names["blurred"].shape == photo.shape


def test_networks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(classifier(), "model.onnx")
    module, example = torch.nn.Conv2d(3, 4, 3), noise(1, 3, 16, 16)
    names = run(
        "docs/networks.md",
        cs=cs,
        torch=torch,
        module=module,
        model=module,
        example=example,
        w=noise(4, 3, 7, 7),
        b=None,
    )
    np.testing.assert_equal(names["engine"](example), names["y"])


def test_serving():
    model = Function(lambda x, conv: conv(x), torch.nn.Conv2d(3, 2, 1, 16)).requires_grad_(False)
    names = run("docs/serving.md", cs=cs, jax=jax, model=model, example=torch.zeros(1, 3, 224, 224))
    torch.testing.assert_close(names["engine"](x := torch.rand(2, 3, 256, 256)), model(x), atol=0.01, rtol=0)
    assert (names["step"](np.ones((1, 3, 3, 1), "float32"), np.ones((1, 4, 4, 1), "float32")) < 1).all()


def test_training():
    assert all(parameter.grad.any() for parameter in run("docs/training.md")["model"].parameters())


def test_precision():
    example = noise(1, 3, 8, 8)
    names = run("docs/precision.md", model=classifier(), example=example, batches=[example])
    assert 0 < names["y"].mean() < 100
    assert "int8" in str(names["engine"].explain())
    assert (names["exact"].dtype, names["y"].dtype) == (np.int32, np.uint8)


def test_tuning_and_the_emulator():
    x, w = noise(1, 64, 4, 4, dtype="float16"), noise(8, 64, 3, 3, dtype="float16")
    with cs.options(device="emulator", arch="sm_80"):
        names = run("docs/tuning.md", cs=cs, x=x, w=w)
    assert names["report"].launches[0].family == "wgmma"
    np.testing.assert_allclose(names["y"], run("docs/emulator.md", cs=cs, x=x, w=w)["y"], atol=0.1)


def test_no_example_is_left_out():
    languages = {page: set(re.findall(r"```(\w+)", page.read_text())) for page in PAGES}
    assert set().union(*languages.values()) == {"python", "c", "text"}
    this_file = Path(__file__).read_text()
    assert [page for page in PAGES if "python" in languages[page] and f'{page.name}"' not in this_file] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for file, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]+))?\)", page.read_text()):
        target = page.parent / file if file else page
        headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
