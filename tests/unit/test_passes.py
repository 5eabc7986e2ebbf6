"""Each pass keeps the outputs, and leaves the steps that it is for."""

import numpy as np
import onnxruntime
import pytest

import convsmith as cs
from convsmith.engine import compile as compiling
from convsmith.graph.ir import Value
from convsmith.graph.passes import passes
from convsmith.graph.passes.small_filters import small_filter_exponents
from convsmith.spec.dtype import DType
from tests.models import noise, onnx_model

W1, W3, CHANNELS, BY_CHANNEL = (8, 8, 1, 1), (8, 8, 3, 3), (8,), (8, 1, 1)
SAME = "<pads = [1, 1, 1, 1]>"
VARIANCE = np.linspace(0.5, 2, 8, dtype=np.float32)

# name: (the pass, the nodes from x to y, their weights, the steps that remain)
CASES = {
    "shape arithmetic": (
        None,
        "s = Shape(x) n = Gather(s, first) t = Concat<axis = 0>(n, rest) r = Reshape(x, t) k = Mul(a, a) y = Add(r, k)",
        {"first": [0], "rest": [-1], "a": (288,)},
        "pointwise",
    ),
    "zero pad": (
        "fold_pads",
        f"p = Pad(x, sides) y = Conv{SAME}(p, w)",
        {"sides": [0, 0, 2, 0, 0, 0, 1, 3], "w": W3},
        "conv",
    ),
    "reflecting pad": (
        "fold_pads",
        'p = Pad<mode = "reflect">(x, sides) y = Conv(p, w)',
        {"sides": [0, 0, 1, 2, 0, 0, 1, 2], "w": W3},
        "conv",
    ),
    "reflecting pad under zeros": (
        None,
        f'p = Pad<mode = "reflect">(x, sides) y = Conv{SAME}(p, w)',
        {"sides": [0, 0, 1, 2, 0, 0, 1, 2], "w": W3},
        "resample conv",
    ),
    "pad of ones": (
        None,
        "p = Pad(x, sides, one) y = Conv(p, w)",
        {"sides": [0, 0, 1, 1, 0, 0, 1, 1], "one": np.float32(1), "w": W3},
        "resample conv",
    ),
    "batch norm": (
        "fold_batch_norms",
        "c = Conv(x, w, b) n = BatchNormalization(c, g, h, m, v) y = Relu(n)",
        {"w": W3, "b": CHANNELS, "g": CHANNELS, "h": CHANNELS, "m": CHANNELS, "v": VARIANCE},
        "conv",
    ),
    "a constant less the sum": (
        None,
        "c = Conv(x, w) d = Sub(k, c) y = Div(k, d)",
        {"w": W3, "k": 9 + noise(8, 1, 1)},
        "conv",
    ),
    "the same activation twice": (
        "drop_repeats",
        f"a = Tanh(x) b = Tanh(x) c = Conv{SAME}(a, w) d = Conv{SAME}(b, v) y = Mul(c, d)",
        {"w": W3, "v": W3},
        "pointwise conv conv",
    ),
    "projections of one input": (
        "merge_projections",
        "a = Conv(x, w, k) b = Conv(x, v) c = Conv(x, u, h) "
        "p = MaxPool<kernel_shape = [2, 2]>(a) q = MaxPool<kernel_shape = [2, 2]>(b) "
        "r = MaxPool<kernel_shape = [2, 2]>(c) y = Sum(p, q, r)",
        {"w": W1, "v": W1, "u": W1, "k": CHANNELS, "h": CHANNELS},
        "conv resample resample resample pointwise",
    ),
    "divisions by two and by three": (
        "simplify_divisions",
        "t = Tanh(x) h = Div(t, two) s = Sin(h) y = Div(s, three)",
        {"two": np.float32(2), "three": np.float32(3)},
        "pointwise",
    ),
    "nearest upsampling": (
        "fold_upsampling",
        f'u = Resize<mode = "nearest">(x, , scales) c = Conv{SAME}(u, w, b) y = Relu(c)',
        {"scales": np.float32([1, 1, 2, 2]), "w": W3, "b": CHANNELS},
        "conv",
    ),
    "uneven upsampling, in groups": (
        "fold_upsampling",
        'u = Resize<mode = "nearest">(x, , scales) y = Conv<pads = [0, 3, 2, 1], group = 2>(u, w)',
        {"scales": np.float32([1, 1, 3, 1]), "w": (6, 4, 2, 5)},
        "conv",
    ),
    "upsampling by a fraction": (
        None,
        f'u = Resize<mode = "nearest">(x, , scales) y = Conv{SAME}(u, w)',
        {"scales": np.float32([1, 1, 2.5, 2]), "w": W3},
        "resample conv",
    ),
    "a residual before its leaky ReLU": (
        "activate_residuals",
        f"c = Conv{SAME}(x, w) a = LeakyRelu<alpha = 0.1>(c) d = Conv{SAME}(a, v) y = Add(d, c)",
        {"w": W3, "v": W3},
        "conv conv",
    ),
    "a residual that a layer multiplies": (
        None,
        f"c = Conv{SAME}(x, w) a = LeakyRelu<alpha = 0.1>(c) d = Conv{SAME}(a, v) e = Conv{SAME}(c, v) y = Add(d, e)",
        {"w": W3, "v": W3},
        "conv pointwise conv conv",
    ),
    "a group norm as exporters spell it": (
        None,
        "c = Conv(x, w) r = Reshape(c, groups) n = InstanceNormalization(r, ones, zeros) s = Shape(c) "
        "b = Reshape(n, s) m = Mul(b, g) a = Add(m, h) y = Conv(a, w)",
        {"w": W1, "groups": [0, 2, -1], "ones": (2,), "zeros": (2,), "g": BY_CHANNEL, "h": BY_CHANNEL},
        "conv reduce conv",
    ),
    "residual and gate": (
        "fuse_epilogues",
        f"p = GlobalAveragePool(x) c = Conv{SAME}(x, w) s = Sigmoid(c) a = Mul(c, s) g = Mul(a, p) y = Add(g, x)",
        {"w": W3},
        "reduce conv",
    ),
    "a sum that is needed twice": (
        None,
        "c = Conv(x, w) r = Relu(c) d = Conv(r, w) y = Add(d, c)",
        {"w": W1},
        "conv pointwise conv",
    ),
    "chain": ("fuse_chains", "a = Exp(x) b = Mul(a, k) c = Tanh(b) y = Sub(c, a)", {"k": BY_CHANNEL}, "pointwise"),
    "a layer norm, spelled out": (
        "fuse_chains",
        "m = ReduceMean(x, one) d = Sub(x, m) q = Mul(d, d) v = ReduceMean(q, one) "
        "s = Sqrt(v) n = Div(d, s) y = Mul(n, k)",
        {"one": [1], "k": BY_CHANNEL},
        "reduce",
    ),
    "a rounding that is asked for": (
        None,
        "h = Cast<to = 10>(x) f = Cast<to = 1>(h) y = Sub(f, x)",
        {},
        "pointwise pointwise",
    ),
    "arithmetic behind a transpose": (
        "hoist_arithmetic",
        "t = Transpose<perm = [0, 2, 3, 1]>(x) m = MatMul(t, w) u = Transpose<perm = [0, 3, 1, 2]>(m) "
        "s = Mul(u, k) y = Add(s, x)",
        {"w": (8, 8), "k": BY_CHANNEL},
        "conv",
    ),
    "gelu": (
        "simplify_activations",
        "c = Conv(x, w) d = Div(c, root) e = Erf(d) a = Add(e, one) m = Mul(c, a) y = Mul(m, half)",
        {"w": W3, "root": np.float32(2**0.5), "one": np.float32(1), "half": np.float32(0.5)},
        "conv",
    ),
    "almost a gelu": (
        None,
        "d = Div(x, root) e = Erf(d) a = Add(e, one) m = Mul(x, a) y = Mul(m, half)",
        {"root": np.float32(1.41), "one": np.float32(1), "half": np.float32(0.5)},
        "pointwise",
    ),
    "shortcut": (
        "merge_shortcuts",
        f"a = Conv{SAME}(x, w) h = Conv<strides = [2, 2]>(a, u) m = Conv(h, up, b) "
        f"s = Conv<strides = [2, 2]>(a, up, b) t = Add(m, s) y = Relu(t)",
        {"w": W3, "u": W1, "up": (16, 8, 1, 1), "b": (16,)},
        "conv conv concat conv",
    ),
    "concats that extend each other": (
        "place_concats",
        "a = Conv(x, w) b = Conv(a, w) ab = Concat<axis = 1>(a, b) c = Conv(ab, u) "
        "abc = Concat<axis = 1>(a, b, c) y = Conv(abc, v)",
        {"w": W1, "u": (8, 16, 1, 1), "v": (8, 24, 1, 1)},
        "conv conv conv conv",
    ),
    "a split that is joined again": (
        "rejoin_splits",
        "c = Conv(x, w) a, b = Split<axis = 1, num_outputs = 2>(c) d = Relu(b) "
        "j = Concat<axis = 1>(a, b, d) y = Conv(j, u)",
        {"w": W1, "u": (8, 12, 1, 1)},
        "conv pointwise conv",
    ),
    "a part that is joined twice": (
        None,
        "a = Conv(x, w) j = Concat<axis = 1>(a, x, a) y = Conv(j, u)",
        {"w": W1, "u": (8, 24, 1, 1)},
        "conv concat concat conv",
    ),
    "flatten": (
        "fuse_bridges",
        "c = Conv(x, w) f = Flatten(c) y = MatMul(f, m)",
        {"w": W3, "m": (128, 5)},
        "conv conv",
    ),
}


def compiled(name):
    _, nodes, weights, _ = CASES[name]
    model = onnx_model(f"(float[n, 8, 6, 6] x) => (float[] y) {{ {nodes} }}", **weights)
    with cs.options(device="cpu"):
        return model, cs.compile(model, shapes={"x": (2, 8, 6, 6)})


def work_of(engine):
    return [(step.label.kind, step.problem) for step in engine._programs.latest.program.steps]


@pytest.mark.parametrize("name", CASES)
def test_the_outputs_stay(name):
    model, engine = compiled(name)
    x, session = noise(2, 8, 6, 6), onnxruntime.InferenceSession(model.SerializeToString())
    wanted = x.astype(np.float16) - x if "rounding" in name else session.run(None, {"x": x})[0]
    np.testing.assert_allclose(engine(x), wanted, 1e-4, 1e-5)
    assert " ".join(step.kind for step in engine.explain().steps) == CASES[name][3]


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case[0]])
def test_each_pass_does_its_part(name, monkeypatch):
    def without(*arguments):
        return [each for each in passes(*arguments) if getattr(each, "func", each).__name__ != CASES[name][0]]

    _, engine = compiled(name)
    monkeypatch.setattr(compiling, "passes", without)
    _, slower = compiled(name)
    assert work_of(slower) != work_of(engine)
    np.testing.assert_allclose(slower(noise(2, 8, 6, 6)), engine(noise(2, 8, 6, 6)), 1e-4, 1e-5)


def test_weights_are_packed_once_in_the_type_and_layout_of_their_kernel():
    with cs.options(arch="sm_80"):
        report = cs.compile(
            lambda x: cs.conv2d(x, noise(64, 64, 3, 3)), cs.symbol((8, 64, 28, 28), "float32"), dtype="float16"
        ).explain()
    assert report.constant_bytes == 64 * 64 * 9 * 2
    assert [launch.name for launch in report.launches if "relayout" in launch.name] == []


def test_memory_is_reused_and_a_result_replaces_its_residual():
    w = noise(8, 8, 1, 1)

    def blocks(x):
        x = cs.conv2d(x, w)
        for _ in range(20):
            x = x + cs.conv2d(cs.conv2d(x, w / 9, epilogue="tanh"), w / 9)
        return x.mean([2, 3])

    with cs.options(device="cpu"):
        assert cs.compile(blocks, noise(1, 8, 16, 16)).explain().arena_bytes == 2 * 8 * 16 * 16 * 4


def test_a_filter_is_small_only_if_all_its_channels_are():
    data = np.full((3, 9, 1, 1), 2.0**-20, np.float32)
    data[1, -1], data[2, 0] = -1, 1
    assert small_filter_exponents(Value("w", data.shape, DType.float16, data=data)).tolist() == [-19, 0, 0]
