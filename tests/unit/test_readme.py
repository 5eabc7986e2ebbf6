"""The examples of the README and the manual run."""

import re
from pathlib import Path

import pytest


@pytest.mark.usefixtures("no_gpu")
def test_the_example(capsys):
    (example,) = re.findall(r"(?s)```python\n(.*?)```", (Path(__file__).parents[2] / "README.md").read_text())
    names = {}
    exec(example, names)
    assert names["y"].shape == names["x"].shape
    assert names["y"].min() == 0
    assert "mma_fprop_f16" in capsys.readouterr().out


def test_the_training_example():
    (example,) = re.findall(
        r"(?s)```python\n(.*?)```", (Path(__file__).parents[2] / "docs" / "training.md").read_text()
    )
    exec(example, names := {})
    assert all(parameter.grad.any() for parameter in names["model"].parameters())
