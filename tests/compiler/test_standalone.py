"""Standalone files, as far as they go with no GPU."""

import subprocess
from dataclasses import replace

import pytest

import convsmith as cs
from convsmith.cli.flags import LayerFlags
from convsmith.settings import Options
from convsmith.standalone import kernels
from tests.standalone import LAYERS, NVCC, library, strides, write


def problem_of(flags, arch="sm_80"):
    operator, symbols, keywords = LayerFlags(**flags).call()
    with cs.options(arch=arch):
        report = cs.explain(operator, *symbols, **keywords)
    return report.subject[0], report.target


@pytest.mark.parametrize("name", LAYERS)
def test_no_size_is_compiled_into_the_kernels_that_take_any(name):
    problem, target = problem_of(LAYERS[name])
    for kernel in kernels.kernels_for(problem, target, Options())[1:]:
        for batch, rows, columns in ((2, 2, 3), (5, 30, 201)):
            resized = replace(problem, height=kernels._with_outputs(problem.height, rows))
            other = kernels._example(resized, kernel.demands, batch, columns, kernel.name == "general")
            assert kernel.choice.build(other, target).launches[0].source == kernel.launch.source


def test_nvcc_builds_it_and_the_launcher_refuses_bad_calls(tmp_path):
    run, size_for = library(tmp_path, "deep", "sm_90")
    subprocess.run([*NVCC, "-x", "c", "-c", "deep.h"], cwd=tmp_path, check=True)
    assert [size_for(28, 5), size_for(0, 1)] == [(28, 5), (0, 1)]

    def refusal(x=256, y=512, sizes=(1, 4, 4)):
        steps = strides(1024, 1, 256, 64)
        return run(x, steps, 1024, steps, 2048, y, steps, *sizes, None)

    assert refusal(sizes=(0, 4, 4)) is None
    assert b"negative" in refusal(sizes=(1, -4, 4))
    assert b"larger than the padded image" in refusal(sizes=(1, 0, 4))
    assert b"in parts" in refusal(sizes=(2**40, 2**20, 2**20))
    assert b"null" in refusal(x=None)
    assert b"y is x" in refusal(y=256)
    assert b"no multiple" in refusal(x=257)


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("2d-blur", {}, "a name for a C function"),
        ("float", {}, "try float_conv.cu"),
        ("main", {}, "is taken"),
        ("sqrt", {}, "is taken"),
        ("pipe", {}, "is taken"),
        ("f", {"direction": "dgrad"}, "forward convolution"),
        ("f", {"family": "simt", "config": "split_k=2"}, "several launches"),
        ("f", {"launch": 1}, "drop either"),
        ("f", {"input": "0x3x8x8"}, "empty"),
    ],
)
def test_what_cannot_be_written(name, flags, message, tmp_path):
    with pytest.raises(cs.Error, match=message):
        write(tmp_path, name, LAYERS["first"] | flags, "sm_80")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("own", ["blur.h", "blur.cu"])
def test_it_replaces_only_what_it_wrote(own, tmp_path):
    write(tmp_path, "blur", LAYERS["row_filter"], "sm_80")
    write(tmp_path, "blur", LAYERS["row_filter"], "sm_75")
    assert "sm_75" in (tmp_path / "blur.h").read_text()

    (tmp_path / own).write_text("void blur(float* image);")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(cs.InvalidProblem, match=f"{own} exists"):
        write(tmp_path, "blur", LAYERS["row_filter"], "sm_80")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
