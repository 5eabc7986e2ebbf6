"""Builds the C runtime, and runs sanitised.py in a process that has AddressSanitizer and a stand-in libcuda.so.1."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from convsmith.cli.app import app
from convsmith.errors import InvalidProblem
from tests.c_runtime.interface import build
from tests.stand_in import library
from tests.standalone import INCLUDE

ROOT = Path(__file__).parents[2]
SANITISE = ["-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
# The emulator defines AddressSanitizer's hooks for its own checks, so beside the real ones they need other names.
HOOKS = [f"__asan_{access}{size}_noabort" for access in ("load", "store") for size in (1, 2, 4, 8, 16, "N")]


def test_on_the_stand_in_driver_under_the_sanitisers(tmp_path):
    build(tmp_path, *SANITISE)
    library.build(tmp_path)
    flags = [*SANITISE, "-std=c99", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", "-I.", "-isystem", INCLUDE]
    example = ["-x", "c", ROOT / "examples/classify.c", "-L.", "-lruntime", "-l:libcuda.so.1", "-o", "classify.so"]
    subprocess.run(["g++", *flags, *example], cwd=tmp_path, check=True)

    def path_of(name):
        return subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()

    environment = os.environ | {
        "LD_PRELOAD": f"{path_of('libasan.so')} {path_of('libstdc++.so')}",
        "CXX": " ".join(["g++", *(f"-D{hook}=__wrap_{hook} -Wl,--wrap={hook}" for hook in HOOKS)]),
        "LD_LIBRARY_PATH": str(tmp_path),
        "ASAN_OPTIONS": "detect_leaks=0",  # Python frees little at its exit. The stand-in counts the driver's objects
    }
    command = [sys.executable, "-m", "pytest", "--noconftest", "-qs", Path(__file__).with_name("sanitised.py")]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_command_replaces_its_own_files_and_no_others(tmp_path):
    command = ["runtime", "-o", str(tmp_path)]
    for _ in range(2):
        app(command, standalone_mode=False)
    assert {each.name for each in tmp_path.iterdir()} == {
        "convsmith_runtime.h",
        "convsmith_runtime.cpp",
        "CMakeLists.txt",
    }
    (tmp_path / "CMakeLists.txt").write_text("project(mine)")
    with pytest.raises(InvalidProblem, match="exists, and convsmith did not write it"):
        app(command, standalone_mode=False)
    assert (tmp_path / "CMakeLists.txt").read_text() == "project(mine)"
