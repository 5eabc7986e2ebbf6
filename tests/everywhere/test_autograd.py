"""Gradients through the public operators and the custom ones, on PyTorch's tensors."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.utils._python_dispatch import TorchDispatchMode

import convsmith as cs
from convsmith.ops import call_cache
from convsmith.ops.trace_epilogue import ACTIVATIONS

pytestmark = [
    pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]),
    pytest.mark.filterwarnings("ignore:There is a performance drop", "ignore:`torch.jit.script"),
]


def tensors(device, *shapes, dtype=torch.float64):
    torch.manual_seed(0)
    return [torch.randn(shape, dtype=dtype, device=device, requires_grad=True) for shape in shapes]


def gated(x, w, b, gate, skip):
    return cs.conv2d(x, w, b, padding=1, epilogue=lambda y: cs.silu(0.5 * cs.tanh(y) * gate + skip))


FUNCTIONS = {
    "conv2d": (
        partial(cs.conv2d, stride=(2, 1), padding=((2, 0), (1, 1)), dilation=(1, 2), groups=2),
        (2, 4, 5, 5),
        (2, 2, 3, 2),
        (2,),
    ),
    "reflected": (
        partial(cs.conv2d, padding=2, padding_mode="reflect", flip=True, stride=2),
        (1, 2, 4, 3),
        (2, 2, 3, 3),
    ),
    "one NHWC image": (
        partial(cs.conv2d, padding="same", layout="NHWC", padding_mode="circular"),
        (4, 3, 2),
        (3, 2, 2, 2),
        (3,),
    ),
    "conv1d": (partial(cs.conv1d, stride=2, padding=1, layout="NWC"), (2, 7, 2), (3, 3, 2), (3,)),
    "transposed": (
        partial(cs.conv_transpose2d, stride=2, padding=1, output_padding=1, groups=2),
        (1, 4, 3, 2),
        (4, 2, 3, 3),
        (4,),
    ),
    "output_padding beyond the stride": (
        partial(cs.conv_transpose2d, output_padding=(2, 1), dilation=3),
        (1, 2, 2, 3),
        (2, 1, 2, 2),
    ),
    "conv_transpose1d": (
        partial(cs.conv_transpose1d, stride=3, padding_mode="replicate", padding=1),
        (2, 4),
        (2, 3, 2),
        (3,),
    ),
    "conv2d_input": (lambda w, g: cs.conv2d_input((1, 2, 6, 5), w, g, 2, 1), (3, 2, 3, 3), (1, 3, 3, 3)),
    "conv2d_weight": (
        lambda x, g: cs.conv2d_weight(x, (3, 3, 3, 2), g, 2, 1, layout="NHWC"),
        (2, 6, 5, 2),
        (2, 3, 3, 3),
    ),
    "epilogue operands": (gated, (1, 2, 3, 3), (2, 2, 3, 3), (2,), (2, 1, 1), (1, 2, 3, 3)),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_first_and_second_derivatives(device, name):
    function, *shapes = FUNCTIONS[name]
    arguments = tensors(device, *shapes)
    with torch.no_grad():
        plain = function(*arguments)
    torch.testing.assert_close(function(*arguments), plain)
    assert gradcheck(function, arguments, check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(function, arguments, check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.parametrize("name", ["conv2d", "transposed", "conv2d_weight"])
@pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last])
def test_the_custom_operators(device, name, order):
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator.namespace == "convsmith":
                calls.append((operator, args))
            return operator(*args, **(kwargs or {}))

    calls, (function, *shapes) = [], FUNCTIONS[name]
    arguments = [t.to(memory_format=order) if t.ndim == 4 else t for t in tensors(device, *shapes)]
    with Recorder():
        function(*arguments)
    ((operator, args),) = calls
    args = [each.detach().requires_grad_() if isinstance(each, torch.Tensor) else each for each in args]
    torch.library.opcheck(operator, args)
    assert gradcheck(operator, args, fast_mode=True)
    assert gradgradcheck(operator, args, fast_mode=True)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_unfused_epilogue_is_the_fused_one(device, name):
    x, w = tensors(device, (2, 3, 5, 5), (4, 3, 2, 2))
    with torch.no_grad():
        fused = cs.conv2d(x, w, epilogue=name)
    torch.testing.assert_close(cs.conv2d(x, w, epilogue=name), fused, equal_nan=True)


def test_an_unfused_epilogue_still_meets_wide_sums(device):
    x = torch.full((1, 8, 1, 1), 200.0, dtype=torch.float16, device=device, requires_grad=True)
    y = cs.conv2d(x, x.detach(), epilogue=lambda y: cs.clip(y / 1000, 0, 1000))
    assert (y.dtype, y.item()) == (torch.float16, 320)


def test_only_an_operand_needs_a_gradient_and_out_gets_one(device):
    x, w, skip = tensors(device, (1, 2, 4, 4), (3, 2, 1, 1), (1, 3, 4, 4))
    out = torch.ones_like(skip)
    assert cs.conv2d(x.detach(), w.detach(), epilogue=lambda y: y + 2 * skip + out, out=out) is out
    out.sum().backward()
    torch.testing.assert_close(out, torch.conv2d(x, w) + 2 * skip + 1)
    assert (skip.grad == 2).all()


@pytest.mark.parametrize("taps", [1, 3])
@pytest.mark.parametrize("x_order", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("w_order", [torch.contiguous_format, torch.channels_last])
def test_each_gradient_has_its_operands_strides(device, taps, x_order, w_order):
    x, w = tensors(device, (2, 8, 5, 5), (16, 8, taps, taps), dtype=torch.float32)
    x, w = x.to(memory_format=x_order), w.to(memory_format=w_order)
    y, truth = cs.conv2d(x, w), torch.conv2d(x.double(), w.double())
    for got, wanted, operand in zip(
        *(torch.autograd.grad(each.sum(), (x, w)) for each in (y, truth)), (x, w), strict=True
    ):
        assert got.stride() == operand.stride()
        torch.testing.assert_close(got, wanted)


def test_autocast_gives_each_gradient_its_operands_type(device):
    operands = tensors(device, (2, 8, 6, 6), (8, 8, 3, 3), (8,), dtype=torch.float32)
    with torch.autocast(device, torch.bfloat16):
        ours, theirs = cs.conv2d(*operands), torch.conv2d(*operands)
    assert ours.dtype == theirs.dtype == torch.bfloat16
    gradient = torch.randn_like(ours)
    got, wanted = (torch.autograd.grad(y, operands, gradient, create_graph=True) for y in (ours, theirs))
    torch.testing.assert_close(got, wanted, rtol=0.02, atol=0.15)
    again = (torch.autograd.grad(each[0].square().mean(), operands[1]) for each in (got, wanted))
    torch.testing.assert_close(*again, rtol=0.03, atol=0.01)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("offset", [0, 1])
def test_autocast_converts_a_weight_anew_at_each_call(device, dtype, offset):
    x, store = tensors(device, (1, 5, 4, 4), (1 + 7 * 5 * 9,), dtype=torch.float32)
    x, w = x.to(dtype), store.detach()[offset : offset + 315].view(7, 3, 3, 5).permute(0, 3, 1, 2).requires_grad_()
    for _ in range(3):
        w.data.normal_()
        with torch.autocast(device, dtype):
            y = cs.conv2d(x, w)
        assert torch.equal(y, cs.conv2d(x, w.to(dtype)))


def test_the_backward_pass_uses_the_forward_options(device, monkeypatch):
    monkeypatch.setattr(call_cache, "prepared", {})
    monkeypatch.setattr(call_cache, "shortcuts", {})
    x, w = tensors(device, (1, 4, 5, 5), (4, 4, 3, 3), dtype=torch.float32)
    with cs.options(device="emulator" if device == "cpu" else "auto", family="simt", arch="sm_75"):
        y = cs.conv2d(x, w)
    y.sum().backward()
    assert {(key[0].family, key[0].arch) for key in (*call_cache.prepared, *call_cache.shortcuts)} == {
        ("simt", "sm_75")
    }
    assert len(call_cache.prepared) == 3


def test_a_changed_operand_is_noticed(device):
    x, w = tensors(device, (1, 1, 3, 3), (1, 1, 2, 2))
    y = cs.conv2d(x, w)
    with torch.no_grad():
        w.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_weight_swapped_behind_autograds_back_is_not_misread(device):
    x, w = tensors(device, (1, 2, 3, 3), (4, 2, 2, 2))
    for _ in range(3):
        cs.conv2d(x, w).sum().backward()
    y = cs.conv2d(x, w)
    w.data = w.data[:2].clone()
    with pytest.raises(cs.InvalidProblem, match="grad_output has shape"):
        y.sum().backward()


def test_a_repeated_call_notices_what_changes(device):
    """The first calls settle its launches. Later ones meet other gradients, saved copies, and a second derivative."""
    x, w, b, g = tensors(device, (2, 3, 5, 5), (4, 3, 2, 2), (4,), (2, 4, 4, 5))
    x = x.to(memory_format=torch.channels_last)
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda saved: saved.contiguous(), lambda saved: saved)
    for gradient, context, twice in [
        *[(g[..., :4], nullcontext(), False)] * 4,
        *[(g[..., 1:], nullcontext(), False), (g[..., :4].mT, nullcontext(), False)] * 2,
        (g[..., :4], hooks, False),
        (g[..., :4], nullcontext(), True),
    ]:
        with context:
            results = [convolve(x, w, b) for convolve in (cs.conv2d, torch.conv2d)]
        torch.testing.assert_close(*results)
        results = [torch.autograd.grad(y, (x, w, b), gradient, create_graph=twice) for y in results]
        torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(each[0].square().sum(), w) for each in results))


def test_an_empty_batch_has_a_gradient_of_zeros(device):
    x, w, b = tensors(device, (0, 3, 3, 3), (3, 3, 3, 3), (3,))
    cs.conv2d(x, w, b).sum().backward()
    assert x.grad.shape == x.shape
    assert not w.grad.any()
    assert not b.grad.any()


def test_forward_mode_with_no_backward_mode(device):
    x, w, tangent = (each.detach() for each in tensors(device, (1, 2, 4, 4), (3, 2, 3, 3), (1, 2, 4, 4)))
    with forward_ad.dual_level():
        got = forward_ad.unpack_dual(cs.conv2d(forward_ad.make_dual(x, tangent), w)).tangent
    torch.testing.assert_close(got, torch.conv2d(tangent, w))


def test_gradients_for_each_sample(device):
    x, w = (each.detach() for each in tensors(device, (3, 2, 5, 5), (4, 2, 3, 3)))

    def per_sample(convolve):
        return torch.vmap(torch.func.grad(lambda w, image: convolve(image, w).square().sum()), (None, 0))(w, x)

    torch.testing.assert_close(per_sample(cs.conv2d), per_sample(torch.conv2d))


@pytest.mark.parametrize("name", ["conv2d", "one NHWC image", "transposed", "conv2d_input", "epilogue operands"])
def test_torch_compile_takes_a_call_whole(device, name):
    torch._dynamo.reset()
    function, *shapes = FUNCTIONS[name]
    arguments = tensors(device, *shapes)
    results = (
        torch.compile(lambda *given: function(*given), backend="aot_eager", fullgraph=True)(*arguments),
        function(*arguments),
    )
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), arguments) for y in results))


def test_one_compilation_serves_every_size(device):
    torch._dynamo.reset()
    (w,) = tensors(device, (4, 3, 3, 3))
    compiled = torch.compile(
        lambda x: cs.conv2d(x, w, None, 2, 1, epilogue="relu"), backend="aot_eager", dynamic=True, fullgraph=True
    )
    for index, shape in enumerate([(2, 3, 9, 11), (5, 3, 14, 13)]):
        (x,) = tensors(device, shape)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            results = compiled(x), torch.conv2d(x, w, None, 2, 1).relu()
        torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), (x, w)) for y in results))


def test_bad_arguments_get_the_same_errors_with_a_gradient(device):
    x, w, other = tensors(device, (1, 3, 4, 4), (2, 3, 3, 3), (5,))
    for match, call in {
        "needs 2": lambda: cs.conv2d(x, w[:, :2]),
        "weight has type float32": lambda: cs.conv2d(x, w.float()),
        "does not broadcast": lambda: cs.conv2d(x, w, epilogue=lambda y: y + other),
        "out has shape": lambda: cs.conv2d(x, w, out=torch.empty(3, device=device)),
        "must be tensors": lambda: cs.conv2d(x, w.detach().cpu().numpy()),
    }.items():
        with pytest.raises(cs.InvalidProblem, match=match):
            call()
