"""Rewrites the table in docs/network-operators.md from the registries of the front ends.

python -m tools.operator_table
"""

import re
from pathlib import Path

import onnx

from convsmith.frontends import onnx_runtime_operators
from convsmith.frontends.onnx_models import is_known
from convsmith.frontends.torch_graphs import ALL_TRANSLATIONS

PAGE = Path(__file__).parents[1] / "docs" / "network-operators.md"


def page() -> str:
    rows = {
        "ONNX": {each.name for each in onnx.defs.get_all_schemas() if is_known(each.name)},
        f"ONNX Runtime's `{onnx_runtime_operators.DOMAIN}`": set(onnx_runtime_operators.KNOWN),
        "PyTorch's ATen": {f"`{name}`" for name in ALL_TRANSLATIONS if "." not in name},
        "torchvision": {f"`{name.partition('.')[2]}`" for name in ALL_TRANSLATIONS if name.startswith("torchvision.")},
    }
    lines = [
        f"| {source} | {', '.join(sorted(names, key=lambda name: (name.strip('`_').lower(), name)))} |\n"
        for source, names in rows.items()
    ]
    return re.sub(r"(?<=\| Operators \|\n\|---\|---\|\n)(\|.*\n)*", lambda _: "".join(lines), PAGE.read_text())


if __name__ == "__main__":
    PAGE.write_text(page())
