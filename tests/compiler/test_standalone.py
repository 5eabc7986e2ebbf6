"""Standalone files, as far as they go with no GPU."""

import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

import convsmith as cs
from convsmith.cli.flags import LayerFlags
from convsmith.engine.serialize import table
from convsmith.program.program import Program
from convsmith.settings import Options
from convsmith.spec.sizes import expression_of, is_open
from convsmith.spec.terms import evaluate
from convsmith.standalone import kernels
from convsmith.standalone.expressions import printed
from tests.standalone import LAYERS, NVCC, library, strides, write


def problem_of(flags, arch="sm_80"):
    operator, symbols, keywords = LayerFlags(**flags).call()
    with cs.options(arch=arch):
        report = cs.explain(operator, *symbols, **keywords)
    return report.subject[0], report.target


def any_size_kernels(name):
    problem, target = problem_of(LAYERS[name])
    return problem, target, kernels.kernels_for(problem, target, Options())[1:]


@pytest.mark.parametrize("name", LAYERS)
def test_the_expressions_give_what_a_build_for_other_sizes_would(name):
    """They go through the program table, so this also shows that an engine file has room for open sizes."""
    problem, target, built = any_size_kernels(name)
    for kernel in built:
        assert not is_open(kernel.launch.shared_bytes)  # the launcher has it as a constant
        for batch, rows, columns, sm_count in ((2, 2, 3, 132), (5, 30, 201, 7), (300, 9, 17, 1)):
            resized = replace(problem, axes=(kernels._with_outputs(problem.height, rows), problem.width))
            other = kernels._example(resized, kernel.demands, batch, columns, kernel.name == "general")
            sizes = {"batch": batch, "height": other.height.size, "width": other.width.size, "sm_count": sm_count}
            for array, tensor in zip(kernels.ARRAYS, other.tensors, strict=False):
                sizes |= {f"{array}_stride_{axis}": stride for axis, stride in enumerate(tensor.strides)}

            entry = table.Entry(Program.of(problem, [kernel.launch]), kernels.ARRAYS[: len(problem.tensors)])
            entry = entry._replace(ranges=[table.Range(each, 0, 2**62) for each in sizes])
            entry = entry._replace(program=replace(entry.program, scalars=(0,) * 4))
            content = table.encode(80, [table.Blob("cubin", 0, 0)], [entry], lambda _: 0, {})
            ((_, got),) = table.decode(content, [sizes])[0].launches
            (wanted,) = kernel.choice.build(other, replace(target, sm_count=sm_count)).launches
            assert (wanted.source, wanted.grid) == (kernel.launch.source, got.grid)
            assert without_prefetches(got, wanted) == without_prefetches(wanted, wanted)


def without_prefetches(launch, layout):
    """A tensor whose sizes are open is not prefetched."""
    image = bytearray(launch.parameters.image)
    for name, offset in layout.parameters.offsets:
        if name == "x_prefetch" or (name == "f_prefetch" and not any(image[offset + 8 : offset + 12])):
            image[offset : offset + 16] = bytes(16)
    return image


@pytest.mark.parametrize("name", ["patches", "depthwise", "row_filter"])
def test_the_printed_expressions_give_what_python_does(name, tmp_path):
    launch = any_size_kernels(name)[2][0].launch
    values = [launch.grid[0], *(patch.value for patch in launch.parameters.patches)]
    names, statements, texts = printed(values)
    sizes = {each: 40 + 7 * index for index, each in enumerate(names)}
    launcher = (Path(kernels.__file__).with_name("launcher.cuh")).read_text()
    lines = [
        "#include <algorithm>\n#include <cstdio>\nusing i64 = long long;",
        launcher[launcher.index("i64 floor_div") : launcher.index("// On an error")],
        "int main() {",
        *(f"const i64 {each} = {value};" for each, value in sizes.items()),
        *statements,
        *(f'std::printf("%lld ", i64({text}));' for text in texts),
        "}",
    ]
    subprocess.run(["g++", "-x", "c++", "-", "-o", tmp_path / "main"], input="\n".join(lines), text=True, check=True)
    wanted = [evaluate(expression_of(value), sizes) for value in values]
    assert list(map(int, subprocess.check_output([tmp_path / "main"]).split())) == wanted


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
