"""Prints the lowest version that pyproject.toml admits of each dependency, and of those of the named extras."""

import re
import sys
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())["project"]
extras = [requirement for name in sys.argv[1:] for requirement in project["optional-dependencies"][name]]
for requirement in (*project["dependencies"], *extras):
    print(re.sub(r">=([^,]+).*", r"==\1", requirement))
