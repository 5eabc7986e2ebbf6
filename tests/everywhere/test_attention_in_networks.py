"""Every way in which a model can hold an attention leads to one step, which stores no scores and copies no operand."""

import io
import logging
import math
import warnings

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional

import convsmith as cs
from convsmith.frontends.torch_attention import ATTENTION
from convsmith.frontends.torch_backend import backend
from tests.aten_samples import Call, translated
from tests.networks import Attention, Function
from tests.places import CPU, EMULATORS, GPUS, on

BATCH, TOKENS, HEADS, WIDTH = 4, 21, 4, 8
CHANNELS = HEADS * WIDTH
_random = torch.Generator().manual_seed(0)
BIAS = torch.randn(1, HEADS, TOKENS, TOKENS, generator=_random)
WINDOW_MASK = torch.where(torch.rand(2, TOKENS, TOKENS, generator=_random) < 0.3, -100.0, 0.0)
sdpa = functional.scaled_dot_product_attention


def padding(x):
    """True for the keys to hide. It depends on the input, and hides all of the first sequence."""
    return (x[:, :, 0] > 0.5) | (torch.arange(BATCH, device=x.device) == 0)[:, None]


def in_batches(q, k, v, x):
    q, k, v = (each.reshape(-1, TOKENS, WIDTH) for each in (q, k, v))
    scores = torch.baddbmm(q.new_empty(len(q), TOKENS, TOKENS), q, k.transpose(1, 2), beta=0, alpha=0.3)
    return torch.bmm(scores.float().softmax(-1).to(v.dtype), v).view(BATCH, HEADS, TOKENS, WIDTH)


def in_windows(q, k, v, x):
    scores = (q * 0.3) @ k.transpose(-2, -1) + BIAS.to(x)
    scores = scores.view(-1, 2, HEADS, TOKENS, TOKENS) + WINDOW_MASK.to(x)[None, :, None]
    return scores.view(-1, HEADS, TOKENS, TOKENS).softmax(-1) @ v


def with_repeated_keys(q, k, v, x):
    k, v = (each[:, :2, None].expand(-1, -1, 2, -1, -1).reshape(q.shape) for each in (k, v))
    return (q @ k.transpose(2, 3) / 3).softmax(-1) @ v


def filled(fill, hidden):
    return lambda q, k, v, x: (q @ k.mT * 0.3).masked_fill(hidden(x), fill).softmax(-1) @ v


SPELLINGS = {
    "by name": lambda q, k, v, x: sdpa(q, k, v),
    "by name, causal": lambda q, k, v, x: sdpa(q, k, v, is_causal=True, scale=0.5),
    "by name, masked": lambda q, k, v, x: sdpa(q, k, v, ~padding(x)[:, None, None]),
    "by name, grouped": lambda q, k, v, x: sdpa(q, k[:, :2], v[:, :2], BIAS.to(x), enable_gqa=True),
    "by our name": lambda q, k, v, x: cs.scaled_dot_product_attention(q, k, v, is_causal=True),
    "scaled scores": lambda q, k, v, x: (q @ k.transpose(-2, -1) / math.sqrt(WIDTH)).softmax(-1) @ v,
    "einsum": lambda q, k, v, x: torch.einsum("bhij,bhjd->bhid", torch.einsum("bhid,bhjd->bhij", q, k).softmax(-1), v),
    "batched products": in_batches,
    "shifted windows": in_windows,
    "repeated keys": with_repeated_keys,
    "a finite fill": filled(-6e4, lambda x: padding(x)[:, None, None]),
    "a causal fill": filled(-math.inf, lambda x: torch.ones(TOKENS, TOKENS, device=x.device).tril() == 0),
}


def layer(spelling):
    def forward(x, project, merge):
        q, k, v = project(x).view(BATCH, TOKENS, 3, HEADS, WIDTH).permute(2, 0, 3, 1, 4).unbind()
        return merge(spelling(q, k, v, x).transpose(1, 2).reshape(x.shape))

    torch.manual_seed(0)
    return Function(forward, nn.Linear(CHANNELS, 3 * CHANNELS), nn.Linear(CHANNELS, CHANNELS)).requires_grad_(False)


def tokens():
    return 2 * torch.randn(BATCH, TOKENS, CHANNELS, generator=torch.Generator().manual_seed(1))


def checked(place, module, x, source=None, **keywords):
    """The kinds of the engine's steps. A float16 module on a GPU exports other operators than on the CPU."""
    with torch.no_grad():
        wanted = module(x)
    if on_gpu := place.device == "cuda":
        module, x = module.cuda().half(), x.cuda().half()
    with place.options():
        engine = cs.compile(source or module, x, **({"io_dtype": "float16"} if on_gpu else {}), **keywords)
        tolerance = 1e-2 if on_gpu or keywords else 2e-5
        torch.testing.assert_close(engine(x).float().cpu(), wanted, atol=tolerance, rtol=tolerance, equal_nan=True)
        return [step.kind for step in engine.explain().steps]


@on([CPU, GPUS[-1]])
@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_is_one_step(place, name):
    kinds = checked(place, layer(SPELLINGS[name]), tokens())
    making_the_mask = ["pointwise", "resample"] if name in ("by name, masked", "a finite fill") else []
    assert [kind for kind in kinds if kind not in making_the_mask] == ["conv", "attention", "conv"]


@pytest.mark.parametrize("name", ["shifted windows", "scaled scores", "batched products", "a causal fill"])
def test_a_float16_module_spells_it_with_more_casts(name):
    with cs.options(arch="sm_90"):
        engine = cs.compile(layer(SPELLINGS[name]).half(), cs.symbol((BATCH, TOKENS, CHANNELS), "float16"))
    assert [step.kind for step in engine.explain().steps] == ["conv", "attention", "conv"]


@on([EMULATORS[-1], GPUS[0]])
@pytest.mark.parametrize("name", ["shifted windows", "a finite fill"])
def test_in_float16(place, name):
    assert "attention" in checked(place, layer(SPELLINGS[name]), tokens(), dtype="float16")


@pytest.mark.parametrize("exporter", ["torchscript", "dynamo at opset 18", "dynamo at opset 23"])
@pytest.mark.parametrize("name", ["by name, causal", "repeated keys", "shifted windows"])
def test_as_exporters_spell_it(name, exporter):
    module, x, opset = layer(SPELLINGS[name]), tokens(), int(exporter[-2:]) if "dynamo" in exporter else 17
    with warnings.catch_warnings(action="ignore"):
        if "dynamo" in exporter:
            model = torch.onnx.export(module, (x,), opset_version=opset, verbose=False).model_proto
        else:
            torch.onnx.export(module, (x,), file := io.BytesIO(), opset_version=opset, dynamo=False)
            model = onnx.load_from_string(file.getvalue())
    kinds = checked(CPU, module, x, model)
    assert (kinds.count("conv"), kinds.count("attention"), kinds.count("reduce")) == (2, 1, 0)


@on([CPU, EMULATORS[1], GPUS[-1]])
def test_a_plain_softmax_of_a_wholly_masked_row_is_still_nan(place):
    module = layer(filled(-math.inf, lambda x: padding(x)[:, None, None]))
    assert module(tokens())[0].isnan().all()
    assert "attention" in checked(place, module, tokens())


@pytest.mark.parametrize(
    "spelling",
    [
        lambda q, k, v, x: (q @ k.mT).softmax(-2) @ v,
        lambda q, k, v, x: (q @ k.mT).tanh().softmax(-1) @ v,
        lambda q, k, v, x: (q @ k.mT).masked_fill(BIAS > 0, -2).softmax(-1) @ v,
        lambda q, k, v, x: ((q @ k.mT).masked_fill(padding(x)[:, None, None], -1e5) * 1e-5).softmax(-1) @ v,
        lambda q, k, v, x: (q @ k.mT).softmax(-1).mT @ v,
        lambda q, k, v, x: ((q @ k.mT).softmax(-1) * BIAS) @ v,
        lambda q, k, v, x: (q[:, :1] @ k[:, :1].mT + BIAS).softmax(-1) @ v,
    ],
    ids=["other axis", "capped", "small fill", "scaled fill", "transposed", "gated weights", "shared scores"],
)
def test_what_only_resembles_attention_keeps_its_meaning(spelling):
    assert "attention" not in checked(CPU, layer(spelling), tokens())


def test_tokens_along_the_last_axis():
    torch.manual_seed(0)
    assert "attention" in checked(CPU, Attention(32).eval(), torch.randn(2, 32, 5, 6))


def test_a_width_past_the_limit_is_spelled_out():
    assert "attention" not in checked(CPU, Function(lambda x: sdpa(x, x, x, is_causal=True)), torch.randn(2, 5, 600))


MODULES = {
    "MultiheadAttention": lambda: Function(
        lambda x, own: own(x, x, x, need_weights=False)[0], nn.MultiheadAttention(CHANNELS, HEADS, batch_first=True)
    ),
    "MultiheadAttention with weights and padding": lambda: Function(
        lambda x, own: own(x, x, x, key_padding_mask=x[:, :, 0].T > 1)[0], nn.MultiheadAttention(CHANNELS, HEADS)
    ),
    "TransformerEncoderLayer": lambda: Function(
        lambda x, own: own(x), nn.TransformerEncoderLayer(CHANNELS, HEADS, 64, batch_first=True)
    ),
    "TransformerEncoderLayer with padding and norms first": lambda: Function(
        lambda x, own: own(x, src_key_padding_mask=x[:, :, 0] > 1),
        nn.TransformerEncoderLayer(CHANNELS, HEADS, 64, activation="gelu", batch_first=True, norm_first=True),
    ),
}


@on([CPU, GPUS[-1]])
@pytest.mark.parametrize("name", MODULES)
def test_pytorchs_modules(place, name, caplog):
    torch.manual_seed(0)
    module, x = MODULES[name](), tokens()
    kinds = checked(place, module, x)
    assert kinds.count("attention") == 1
    torch.compiler.reset()
    x = x.to(next(module.parameters()))
    with torch.no_grad(), caplog.at_level(logging.INFO, "convsmith"):
        got = torch.compile(module, backend=backend)(x)
        torch.testing.assert_close(got, module(x), atol=1e-2, rtol=1e-2)
    assert "leaves to PyTorch" not in caplog.text
    assert " attention " in caplog.text


@on([CPU, GPUS[-1]])
@pytest.mark.parametrize("function", [sdpa, cs.scaled_dot_product_attention], ids=["PyTorch's", "ours"])
def test_torch_compile_leaves_training_to_pytorch(place, function):
    x = torch.randn(2, 2, 9, 8, device=place.device, requires_grad=True)
    torch.compiler.reset()
    compiled = torch.compile(lambda x: function(x, 2 * x, x, is_causal=True), backend=backend, fullgraph=True)
    wanted = sdpa(x, 2 * x, x, is_causal=True)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in (compiled(x), wanted)))
    with torch.no_grad():
        torch.testing.assert_close(compiled(x), wanted)


@pytest.mark.parametrize("name", [name for name in ATTENTION if "scaled_dot" in name])
@pytest.mark.parametrize("causal", [False, True])
def test_each_aten_variant_takes_its_arguments_in_the_schemas_order(name, causal):
    operator, (q, k, v) = getattr(torch.ops.aten, name).default, torch.randn(3, 2, HEADS, TOKENS, WIDTH)
    names = [argument.name for argument in operator._schema.arguments]
    mask = None if causal else next(({each: BIAS} for each in ("attn_mask", "attn_bias") if each in names), None)
    given = {"attn_bias": None, "compute_log_sumexp": False, "is_causal": causal, "scale": 0.7, **(mask or {})}
    given = {name: value for name, value in given.items() if name in names}
    wanted = sdpa(q, k, v, mask and BIAS, is_causal=causal, scale=0.7)
    result = wanted if len(operator._schema.returns) == 1 else (wanted,)
    torch.testing.assert_close(translated(Call(operator, (q, k, v), given, result))[0], wanted)
    assert isinstance(translated(Call(operator, (q, k, v), given | {"dropout_p": 0.1}, result)), str)


def test_long_sequences_need_memory_for_the_tokens_only():
    def attention(x):
        mask = x.new_zeros(2, 8, 16384, 16384) + torch.arange(16384.0).expand(16384, -1)
        return sdpa(x, x, x, mask, is_causal=False)

    with cs.options(arch="sm_90"):
        report = cs.compile(Function(attention), cs.symbol((2, 8, 16384, 64), "float32"), dtype="float16").explain()
    assert report.constant_bytes == 4 * 16384
    assert report.arena_bytes <= 4 * (2 * 8 * 16384 * 64 * 2)


@pytest.mark.parametrize("dense", [False, True], ids=["expanded", "written out"])
def test_a_broadcast_constant_is_stored_once(dense, tmp_path):
    row = np.broadcast_to(np.arange(512, dtype=np.float32), (512, 512))
    row, x = row.copy() if dense else row, np.ones((512, 512), np.float32)
    with CPU.options():
        engine = cs.compile(lambda x: cs.concat([x + row, row]), x)
        np.testing.assert_array_equal(engine(x), np.concatenate([x + row, row]))
    assert engine.explain().constant_bytes == 512 * 4
    engine.save(tmp_path / "model.engine")
    assert dense or (tmp_path / "model.engine").stat().st_size < 20_000


@on([CPU, EMULATORS[-1], GPUS[-1]])
def test_a_traced_call_is_saved_and_loaded(place, tmp_path):
    x = np.random.default_rng(0).standard_normal((2, 4, 30, 16)).astype(np.float16)
    with place.options():
        cs.compile(lambda x: cs.scaled_dot_product_attention(x, x[:, :2], x[:, 2:], None, 0, True, 0.2, True), x).save(
            tmp_path / "attention.engine"
        )
        got = cs.load(tmp_path / "attention.engine")(x)
    q = torch.from_numpy(x).float()
    np.testing.assert_allclose(got, sdpa(q, q[:, :2], q[:, 2:], is_causal=True, scale=0.2, enable_gqa=True), atol=3e-3)
