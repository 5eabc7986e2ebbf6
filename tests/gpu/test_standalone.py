"""Standalone files, on arrays of many sizes and strides."""

import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

import convsmith as cs
from convsmith.cli.flags import LayerFlags
from convsmith.runtime.gpu import gpu_at
from tests.standalone import LAYERS, library, nvcc, strides, write

pytestmark = pytest.mark.gpu
GAP = 77
SMALLEST = {
    "column_filter": (11, 3),
    "line": (3, 5),
    "speech": (5, 20),
    "patches": (16, 16),
}  # where the filter needs more than 3x3


def laid_out(values, channels_last, style):
    """A copy within a larger buffer, and the buffer."""
    order = [0, 2, 3, 1] if channels_last else [0, 1, 2, 3]
    order = order[::-1] if style == "turned" else order
    sizes = [values.shape[axis] for axis in order]
    outer = sizes.copy()
    if style == "pitched":
        outer[order.index(3)] = (values.shape[3] // 16 + 1) * 16
    elif style != "dense":
        outer = [size + 1 for size in sizes]
    buffer = torch.full(outer, GAP, dtype=values.dtype, device="cuda")
    view = buffer[tuple(slice(-size, None) if style == "odd" else slice(size) for size in sizes)]
    return view.permute(*np.argsort(order)).copy_(values), buffer


@pytest.mark.parametrize("arch", ["sm_75", None])
@pytest.mark.parametrize("name", LAYERS)
def test_any_size_and_strides(name, arch, tmp_path):
    run, size_for = library(tmp_path, name, arch or gpu_at(0).target.arch)
    flags, rng = LAYERS[name], np.random.default_rng(0)
    _, symbols, keywords = LayerFlags(**flags).call()
    if len(symbols[0].shape) == 3:
        keywords |= {"stride": (1, *keywords["stride"]), "padding": (0, *keywords["padding"]), "dilation": 1}
    shapes = [(*each.shape[:2], 1, each.shape[2]) if len(each.shape) == 3 else each.shape for each in symbols]
    (n, c, h, w), last = shapes[0], flags.get("channels_last", False)

    def integers(shape, symbol):
        return torch.from_numpy(rng.integers(-2, 3, shape)).to(getattr(torch, symbol.spec.dtype.name)).cuda()

    weight, *bias = (integers(*each) for each in zip(shapes[1:], symbols[1:], strict=True))
    rows, columns = SMALLEST.get(name, (3, 3))
    sizes = [(1, rows, columns), (9, 130, 70), *rng.integers((1, rows, max(columns, 5)), (5, 50, 90), (4, 3)).tolist()]
    cases = [
        *(((n, h, w), style) for style in ("dense", "pitched")),
        *((size, style) for size in sizes for style in ("dense", "pitched", "odd", "turned")),
    ]
    stream = torch.cuda.Stream()
    for (n, h, w), style in cases:
        with torch.cuda.stream(stream):
            x = laid_out(integers((n, c, h, w), symbols[0]), last, style)[0]
            f = laid_out(weight, last, "dense" if style == "pitched" else style)[0]
            with cs.options(family="simt", config={"tile_m": 32, "tile_k": 8, "split_k": 1}):
                wanted = cs.conv2d(x.contiguous(), weight, *bias, **keywords)
            assert size_for(h, w) == wanted.shape[2:]
            y, buffer = laid_out(torch.zeros_like(wanted), last, style)
            x_at, f_at, y_at = ((each.data_ptr(), strides(*each.stride())) for each in (x, f, y))
            assert run(*x_at, *f_at, *(each.data_ptr() for each in bias), *y_at, n, h, w, stream.cuda_stream) is None
            assert torch.equal(y, wanted), (n, h, w, style)
            y.fill_(GAP)
            assert (buffer == GAP).all()


def test_the_pitched_example(tmp_path):
    arch = gpu_at(0).target.arch
    write(
        tmp_path, "row_filter", {"input": "1x1x1024x1111", "weight": "1x1x1x5", "padding": "same", "flip": True}, arch
    )
    nvcc(
        tmp_path, arch, "row_filter.cu", Path(__file__).parents[2] / "examples" / "pitched_filter.cpp", "-o", "example"
    )
    assert subprocess.check_output([tmp_path / "example"], text=True).splitlines() == [
        "5 9 13 15 14 10 6 2 0 0",
        "11 12 15 11 7 4 3 0 0 0",
        "1180 elements between the rows are as they were.",
    ]
