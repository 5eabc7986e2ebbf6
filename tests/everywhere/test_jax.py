"""The convolutions under `jit`, `grad` and `vmap`, against `lax.conv_general_dilated`. Run with -s to see the times."""

import random
import time
from functools import partial

import jax
import numpy as np
import pytest
from jax import lax
from jax import numpy as jnp

import convsmith as cs
from convsmith.spec.functions import FUNCTIONS

ACTIVATIONS = [name for name, function in FUNCTIONS.items() if function.defaults is not None and name != "sqrt"]
BORDERS = {"zeros": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    with jax.default_device(device := jax.devices(request.param)[0]), jax.default_matmul_precision("highest"):
        yield device


def normal(*shape, dtype="float32"):
    return jnp.asarray(np.random.default_rng(shape).standard_normal(shape), dtype)


def agree(got, wanted, tolerance=1e-4):
    assert jax.tree.structure(got) == jax.tree.structure(wanted)
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(wanted), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        ours, theirs = (np.asarray(each, "float64") for each in (ours, theirs))
        np.testing.assert_allclose(ours, theirs, atol=tolerance * max(np.abs(theirs).max(initial=0), 1))


def random_layer(seed):
    """Our function, one that is made of JAX's, and their arguments."""
    chance, dims, is_transposed = random.Random(seed), 1 + seed % 3, seed % 4 == 3
    stride, dilation, taps = (tuple(chance.randint(1, top) for _ in range(dims)) for top in (2, 2, 3))
    padding = tuple((chance.randint(0, 2), chance.randint(0, 1)) for _ in range(dims))
    groups, mode, is_last = chance.choice((1, 2)), chance.choice(list(BORDERS)), chance.random() < 0.5
    extra = tuple(chance.randrange(max(pair)) for pair in zip(stride, dilation, strict=True))
    layout = ("N{}C" if is_last else "NC{}").format("DHW"[-dims:])
    settings = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups, "layout": layout}

    def ours(x, w, b):
        x, w = (jnp.moveaxis(each, 1, -1) if is_last else each for each in (x, w))
        if is_transposed:
            y = getattr(cs, f"conv_transpose{dims}d")(x, w, b, output_padding=extra, **settings)
        else:
            y = getattr(cs, f"conv{dims}d")(x, w, b, padding_mode=mode, **settings)
        return jnp.moveaxis(y, -1, 1) if is_last else y

    def theirs(x, w, b):
        if is_transposed:
            w = jnp.flip(w, range(2, 2 + dims)).reshape(groups, -1, *w.shape[1:]).swapaxes(1, 2)
            reaches = ((n - 1) * step for n, step in zip(taps, dilation, strict=True))
            sides = [(r - before, r - after + e) for r, (before, after), e in zip(reaches, padding, extra, strict=True)]
            y = lax.conv_general_dilated(x, lax.collapse(w, 0, 2), (1,) * dims, sides, stride, dilation, None, groups)
        else:
            padded = jnp.pad(x, ((0, 0), (0, 0), *padding), BORDERS[mode])
            y = lax.conv_general_dilated(padded, w, stride, "VALID", None, dilation, None, groups)
        return y + b.reshape(-1, *[1] * dims)

    weight = normal(4, 6 // groups, *taps) if is_transposed else normal(6, 4 // groups, *taps)
    return ours, theirs, (normal(2, 4, *(chance.randint(5, 7) for _ in range(dims))), weight, normal(6))


def gradients(function):
    return jax.grad(lambda *arguments: jnp.sin(function(*arguments) / 4).sum(), (0, 1, 2))


def test_a_random_layer_and_its_gradients_of_two_orders(device, seed):
    def everything(function, *arguments):
        second = jax.grad(lambda *given: sum((each**2).sum() for each in gradients(function)(*given)), (0, 1, 2))
        return function(*arguments), gradients(function)(*arguments), second(*arguments)

    ours, theirs, arguments = random_layer(seed)
    agree(*(jax.jit(partial(everything, function))(*arguments) for function in (ours, theirs)))


def test_a_random_layer_and_its_gradients_under_vmap(device, seed):
    ours, theirs, arguments = random_layer(seed)
    axes = [(0, None, None), (None, 1, None), (2, 0, 0), (None, None, 0), (0, None, None)][seed % 5]
    stacked = [a if axis is None else jnp.stack([a, -a, a / 2], axis) for a, axis in zip(arguments, axes, strict=True)]

    def everything(function):
        mapped = jax.vmap(function, axes)
        return mapped(*stacked), jax.vmap(gradients(function), axes)(*stacked), gradients(mapped)(*stacked)

    agree(jax.jit(partial(everything, ours))(), jax.jit(partial(everything, theirs))())


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_epilogue_is_fused_under_jit_and_is_the_same_function_under_grad(device, name):
    def layer(x, w, skip):
        activation = partial(cs.gelu, approximate="tanh") if name == "gelu_tanh" else getattr(cs, name)
        return cs.conv2d(x, w, epilogue=lambda y: activation(y * 0.25 + skip))

    arguments = normal(2, 5, 5), normal(3, 2, 3, 3), normal(3, 1, 1)
    assert "stablehlo.add" not in jax.jit(layer).lower(*arguments).as_text()
    wanted = layer(*arguments)
    agree([jax.jit(layer)(*arguments), jax.vjp(layer, *arguments)[0]], [wanted, wanted])


def test_an_epilogues_arrays_get_gradients_and_can_be_mapped(device):
    def ours(x, w, gate):
        return cs.conv2d(x, w, epilogue=lambda y: cs.clip(y * gate, -2, 2) / 3 - cs.sqrt(abs(y) + 1))

    def theirs(x, w, gate):
        return jnp.clip((y := lax.conv(x, w, (1, 1), "VALID")) * gate, -2, 2) / 3 - jnp.sqrt(abs(y) + 1)

    x, w, gates = normal(2, 2, 5, 5), normal(3, 2, 3, 3), normal(4, 3, 1, 1)
    agree(*(gradients(function)(x, w, gates[0]) for function in (ours, theirs)))
    agree(*(jax.vmap(function, (None, None, 0))(x, w, gates) for function in (ours, theirs)))


def training_step(convolve, parameters, x):
    def loss(layers):
        y = x
        for index, (w, b) in enumerate(layers):
            y = jax.nn.relu(convolve(y, w, 1 + index % 2) + b)
        return (y.astype("float32") ** 2).mean()

    value, slopes = jax.value_and_grad(loss)(parameters)
    return value, slopes, jax.tree.map(lambda old, slope: old - 0.01 * slope, parameters, slopes)


CONVOLUTIONS = {
    "convsmith": lambda x, w, stride: cs.conv2d(x, w, None, stride, 1, layout="NHWC"),
    "XLA": lambda x, w, stride: lax.conv_general_dilated(
        x, w, (stride,) * 2, [(1, 1)] * 2, None, None, ("NHWC", "OHWI", "NHWC")
    ),
}


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 3e-2)])
def test_a_training_step(device, dtype, tolerance):
    images, side, width = (2, 8, 8) if device.platform == "cpu" else (64, 56, 128)
    sizes = [(width, width), (width, 2 * width), (2 * width, 2 * width), (2 * width, 4 * width)]
    parameters = [(normal(k, 3, 3, c, dtype=dtype) / (2 * c**0.5), normal(k, dtype=dtype)) for c, k in sizes]
    x, results = normal(images, side, side, width, dtype=dtype), []
    for name, convolve in CONVOLUTIONS.items():
        results.append(jax.block_until_ready((step := jax.jit(partial(training_step, convolve)))(parameters, x)))
        began = time.perf_counter()
        jax.block_until_ready([step(parameters, x) for _ in range(20)])
        print(f"{name}, {dtype} on {device.device_kind}: {(time.perf_counter() - began) / 20 * 1e6:.0f} us a step")
    agree(*results, tolerance)


def test_a_numpy_batch_integers_and_nothing(device):
    x, w = np.ones((1, 2, 3, 3), "float32"), jnp.ones((1, 2, 2, 2))
    agree(jax.grad(lambda w: cs.conv2d(x, w).sum())(w), 4 * w)
    agree(jax.jit(cs.conv2d)(x.astype("int8"), w.astype("int8")), jnp.full((1, 1, 2, 2), 8))
    agree(jax.grad(lambda w: cs.conv2d(x[:0], w).sum())(w), 0 * w)


def test_the_gpus_kernels_run_in_the_emulator():
    ours, theirs, arguments = random_layer(1)
    with jax.default_device(jax.devices("cpu")[0]):
        with cs.options(device="emulator"):
            got = jax.jit(gradients(ours))(*arguments)
        agree(got, gradients(theirs)(*arguments))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: cs.conv2d(x, x[:, :1]), "has 2 channels"),
        (lambda x: cs.conv2d(x, x, out=np.zeros((1, 1, 1, 1), "float32")), "out is given, but JAX is tracing"),
        (lambda x: cs.scaled_dot_product_attention(x, x, x), "only the convolutions work inside jit"),
    ],
)
def test_what_is_refused_while_tracing(function, message):
    with pytest.raises(cs.InvalidProblem, match=message):
        jax.jit(function)(jnp.ones((1, 2, 3, 3)))


def test_a_failure_while_it_runs_reaches_the_caller(device, monkeypatch):
    compiled = jax.jit(cs.conv2d).lower(x := jnp.ones((1, 2, 3, 3)), x).compile()
    monkeypatch.setattr("convsmith.ops.jax.custom_call._registered", {})
    with pytest.raises(Exception, match="convsmith: DeviceError: this computation was traced in another process"):
        compiled(x, x).block_until_ready()
