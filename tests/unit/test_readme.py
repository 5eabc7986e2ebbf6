"""The README's example runs."""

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
