"""Each header lists the members of Config and Params that it introduces. The lists must match the generated code."""

import re
from pathlib import Path

import pytest

import convsmith as cs

KERNELS = Path(cs.__file__).with_name("kernels")
HEADERS = {path.relative_to(KERNELS).as_posix(): path.read_text() for path in KERNELS.rglob("*.cuh")}


def declared(text):
    return {name for names in re.findall(r"^//   (\w+(?:, \w+)*): ", text, re.MULTILINE) for name in names.split(", ")}


def with_includes(name):
    included = re.findall(r'^#include "(.+)"', HEADERS[name], re.MULTILINE)
    return HEADERS[name] + "".join(map(with_includes, included))


@pytest.mark.parametrize("name", sorted(name for name, text in HEADERS.items() if "void kernel_main" in text))
def test_a_kernel_declares_every_member_that_it_reads(name):
    text = HEADERS["core/types.cuh"] + HEADERS["core/params.cuh"] + with_includes(name)
    code = re.sub(r"//.*", "", text)
    assert set(re.findall(r"\b(?:Config::(?:template )?|params\.)(\w+)", code)) <= declared(text)


def test_the_host_generates_every_declared_member():
    host = "".join(path.read_text() for path in KERNELS.rglob("*.py"))
    generated = set(re.findall(r'"(\w+)"', host)) | {"Params"}
    generated |= {letter + suffix for letter in "xf" for suffix in re.findall(r'f"{letter}(\w+)"', host)}
    assert declared("".join(HEADERS.values())) <= generated
