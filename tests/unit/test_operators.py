"""The operators' contract, on the CPU, against PyTorch."""

import subprocess
import sys

import jax
import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.nn import functional

import convsmith as cs
from convsmith.cpu import conv as cpu_conv

pytestmark = pytest.mark.usefixtures("no_gpu")
sizes = st.integers(1, 3)


def normal(*shape, dtype=torch.float64):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


@settings(
    max_examples=200,
    derandomize=True,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
    deadline=None,
    database=None,
)
@given(dims=st.integers(1, 2), batched=st.booleans(), last=st.booleans(), numbers=st.tuples(*[sizes] * 8))
def test_agrees_with_pytorch(dims, batched, last, numbers):
    n, c, k, taps, stride, padding, dilation, groups = numbers
    x = normal(*[n] * batched, c * groups, *(8, 7)[:dims])
    w, b = normal(k * groups, c, *(taps, 2)[:dims]), normal(k * groups)
    ours, theirs = (cs.conv1d, functional.conv1d) if dims == 1 else (cs.conv2d, functional.conv2d)
    arguments = (b, stride, [padding - 1] * dims, (dilation,), groups)
    if last:
        y = ours(x.movedim(int(batched), -1), w.movedim(1, -1), *arguments, layout="NHWC").movedim(-1, int(batched))
    else:
        y = ours(x, w, *arguments)
    torch.testing.assert_close(y, theirs(x, w, *arguments))


@pytest.mark.parametrize("x_shape", [(2, 4, 5, 5), (1, 1, 5, 5), (2, 4, 1, 1), (1, 4, 1, 6)])
@pytest.mark.parametrize("x_last", [False, True])
@pytest.mark.parametrize("w_last", [False, True])
@pytest.mark.parametrize("taps", [1, 3])
def test_result_has_pytorchs_memory_order(x_shape, x_last, w_last, taps):
    x, w = (
        normal(*shape, dtype=torch.float32).to(memory_format=torch.channels_last if last else torch.contiguous_format)
        for shape, last in ((x_shape, x_last), ((6, x_shape[1], taps, taps), w_last))
    )
    assert cs.conv2d(x, w, padding=2).stride() == torch.conv2d(x, w, padding=2).stride()


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("side", [1, 4])
def test_nhwc_arrays_give_a_row_major_result(channels, side):
    y = cs.conv2d(np.ones((2, side, side, channels)), np.ones((5, 1, 1, channels)), padding=1, layout="NHWC")
    assert y.shape == (2, side + 2, side + 2, 5)
    assert y.flags.c_contiguous


def test_uneven_padding_in_one_dimension():
    y = cs.conv1d(np.arange(4.0).reshape(1, 4), np.array([[[1.0, 10.0]]]), padding=((2, 0),), flip=True)
    assert y.tolist() == [[0, 0, 1, 12, 23]]


def test_small_blocks_give_the_same_result(monkeypatch):
    x, w = normal(3, 4, 6, 7), normal(4, 2, 3, 3)
    for elements in (1, 120, 600, 4000):
        monkeypatch.setattr(cpu_conv, "BLOCK_ELEMENTS", elements)
        torch.testing.assert_close(cs.conv2d(x, w, padding=1, groups=2), torch.conv2d(x, w, padding=1, groups=2))


def test_autocast():
    x, w, b = (normal(*shape, dtype=torch.float32) for shape in ((1, 4, 5, 5), (3, 4, 3, 3), (3,)))
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(cs.conv2d(x, w, b), torch.conv2d(x, w, b))
        assert "autocast" in str(cs.explain(cs.conv2d, x, w, b))


def test_a_gradient_that_cannot_be_given_is_refused_not_dropped():
    x, w = normal(1, 1, 3, 3), torch.nn.Parameter(normal(1, 1, 3, 3))
    with torch.no_grad():
        torch.testing.assert_close(cs.conv2d(x, w), torch.conv2d(x, w))
    assert cs.explain(cs.conv2d, x, w).device == "cpu"
    with pytest.raises(cs.Unsupported, match="gradient"):
        cs.conv2d(x.numpy(), w)
    with pytest.raises(cs.Unsupported, match="gradient"):
        cs.ndimage.gaussian_filter(w, 1)


def test_autograd_learns_that_out_changed():
    out, factor = torch.ones(1, 1, 1, 1), torch.ones(1, requires_grad=True)
    loss = (out * factor).sum()
    cs.conv2d(torch.ones(1, 1, 2, 2), torch.ones(1, 1, 2, 2), out=out)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_jax_arrays(dtype):
    with jax.default_device(jax.devices("cpu")[0]):
        x = jax.numpy.ones((1, 2, 3, 3), dtype)
        y = cs.conv2d(x, x, epilogue=lambda y: x[:, :1, :1, :1] + y)
        assert isinstance(y, jax.Array)
        assert (y.dtype, y.item()) == (dtype, 19)
        with pytest.raises(cs.InvalidProblem, match="read-only"):
            cs.conv2d(x, x, out=y)


def test_an_unknown_library_gets_a_dlpack_array():
    class Stranger:
        def __init__(self, array):
            self.array, self.__dlpack_device__ = array, array.__dlpack_device__

        def __dlpack__(self, **options):
            return self.array.__dlpack__(**options)

    y = cs.conv2d(Stranger(np.ones((1, 2, 3, 3))), np.ones((4, 2, 2, 2)))
    assert isinstance(y, cs.Array)
    assert (y.shape, y.device) == ((1, 4, 2, 2), "cpu")
    assert (torch.from_dlpack(y) == 8).all()
    assert np.from_dlpack(cs.conv2d(y, y)).item() == 1024
    narrow = cs.conv2d(y, y, out_dtype="bfloat16")
    for imported in (torch.from_dlpack(narrow), torch.from_dlpack(narrow.__dlpack__())):
        assert (imported.dtype, imported.item()) == (torch.bfloat16, 1024)


def test_a_permitted_precision_is_reported_as_unused():
    x = np.ones((1, 1, 2, 2), np.float32)
    assert cs.conv2d(x, x, precision="tf32").item() == 4
    assert "compute in full precision" in str(cs.explain(cs.conv2d, x, x, precision="tf32"))


def test_importing_is_light(cache):
    heavy = "{'torch', 'jax', 'cupy', 'cuda.bindings.driver', 'cuda.bindings.nvrtc', 'ml_dtypes', 'typer', 'rich'}"
    script = f"import sys; sys.path[:0] = {sys.path}; import convsmith; print(sorted({heavy} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
    assert not cache.exists()
