"""The limits of docs/limits.md, what size costs below them, and hostile names."""

import sys
import tracemalloc
from itertools import pairwise

import numpy as np
import onnx
import pytest

import convsmith as cs
from convsmith.engine import arena
from tests.models import classifier, noise, onnx_model

pytestmark = pytest.mark.usefixtures("no_gpu")
X, W = noise(1, 4, 3, 3), noise(4, 4, 1, 1)


def calls_in(function):
    """Work, counted so that a busy machine does not change it."""
    count = 0

    def note(*_):
        nonlocal count
        count += 1

    sys.setprofile(note)
    try:
        function()
    finally:
        sys.setprofile(None)
    return count


def lines_in(function, module):
    """The lines of one module that run, for loops that call nothing."""
    count = 0

    def note(frame, *_):
        nonlocal count
        count += 1
        return note if frame.f_code.co_filename == module.__file__ else None

    sys.settrace(lambda frame, *_: note(frame) if frame.f_code.co_filename == module.__file__ else None)
    try:
        function()
    finally:
        sys.settrace(None)
    return count


def repeated(step, x, count):
    for _ in range(count):
        x = step(x)
    return x


GRAPHS = {
    "residual": lambda x, n: repeated(lambda x: cs.relu(cs.conv2d(x, W) + x), x, n // 3),
    "views": lambda x, n: cs.relu(repeated(lambda x: x.permute(0, 1, 3, 2).reshape(1, 4, 3, 3), x, n // 2)),
    "pointwise": lambda x, n: repeated(lambda x: cs.tanh(x) * 1.01, x, n // 2),
    "wide": lambda x, n: cs.concat([cs.conv2d(x, W) for _ in range(n // 2)], 1),
    "growing": lambda x, n: repeated(lambda x: cs.concat([x, cs.relu(x[:, :2])], 1), x, n // 3),
    "nested concats": lambda x, n: repeated(lambda y: cs.concat([cs.relu(x), y.permute(0, 1, 3, 2)], 1), x, n // 3),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_ten_times_the_nodes_cost_about_ten_times_as_much(name):
    small, large = (calls_in(lambda n=n: cs.compile(lambda x: GRAPHS[name](x, n), X)) for n in (100, 1000))
    assert large < 15 * small


def test_a_sum_of_many_layers_costs_in_proportion(monkeypatch):
    """All of its terms are alive at once."""
    monkeypatch.setattr(arena, "_MANY_BUFFERS", 50)

    def model(count):
        layers = " ".join(f"c{i} = Conv(x, w{i})" for i in range(count))
        total = f"y = Sum({', '.join(f'c{i}' for i in range(count))})"
        weights = {f"w{i}": W.shape for i in range(count)}
        return onnx_model(f"(float[1, 4, 3, 3] x) => (float[] y) {{ {layers} {total} }}", **weights)

    small, large = model(100), model(1000)
    assert lines_in(lambda: cs.compile(large), arena) < 15 * lines_in(lambda: cs.compile(small), arena)
    weights = sum(onnx.numpy_helper.to_array(each) for each in small.graph.initializer)
    np.testing.assert_allclose(cs.compile(small)(X), cs.conv2d(X, weights), atol=1e-4)


def test_buffers_that_are_alive_together_never_overlap(seed):
    random = np.random.default_rng(seed)
    firsts, spans, sizes = random.integers(1, [[60], [15], [3000]], (3, 150)).tolist()
    lives = [
        arena._Life(size_bytes=n, first=at, last=at + span) for at, span, n in zip(firsts, spans, sizes, strict=True)
    ]
    for pack in (arena._largest_first, arena._in_order_of_use):
        placed = sorted(zip(pack(lives), lives, strict=True), key=lambda pair: pair[0])
        for step in range(80):
            alive = [(start, start + life.size_bytes) for start, life in placed if life.first <= step <= life.last]
            assert all(end <= start for (_, end), (start, _) in pairwise(alive))


def peak_bytes(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("operator", ["MaxPool", "AveragePool"])
def test_a_long_pool_needs_little_memory(operator):
    model = onnx_model(f"(float[1, 1, 16000] x) => (float[] y) {{ y = {operator}<kernel_shape = [4000]>(x) }}")
    x, results = noise(1, 1, 16000), []
    assert peak_bytes(lambda: results.append(cs.compile(model)(x))) < 20e6
    windows = np.lib.stride_tricks.sliding_window_view(x, 4000, 2)[:, :, ::97]
    np.testing.assert_allclose(
        results[0][..., ::97], windows.max(3) if "Max" in operator else windows.mean(3), atol=1e-5
    )


def test_a_table_past_its_limit_is_refused_before_it_is_made():
    def refused():
        with pytest.raises(cs.Unsupported, match=r"2\^28"):
            cs.compile(lambda x: cs.interpolate(x, (3, 2**27), mode="bicubic"), X)

    assert peak_bytes(refused) < 20e6


def test_planning_does_not_grow_with_the_image():
    def plan(side):
        with cs.options(arch="sm_90"):
            cs.explain(
                cs.conv2d,
                cs.symbol((1, side, side, 32), "float16"),
                cs.symbol((32, 3, 3, 32), "float16"),
                layout="NHWC",
            )

    assert calls_in(lambda: plan(7000)) < 3 * calls_in(lambda: plan(700))


def too_many_nodes():
    model = classifier()
    model.graph.node.extend([model.graph.node[1]] * 100_000)
    return model


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cs.conv2d(X, W, stride=2**30), r"2\^30|1073741823"),
        (lambda: cs.conv2d(X, W, padding=2**30), r"2\^30|1073741823"),
        (
            lambda: cs.explain(
                cs.conv2d, cs.symbol((1, 2**30, 1, 1), "float16"), cs.symbol((1, 2**30, 1, 1), "float16")
            ),
            r"2\^30",
        ),
        (lambda: cs.conv2d(X, W, epilogue=lambda y: repeated(cs.tanh, y, 10**9)), "256"),
        (lambda: cs.conv2d(X, W, epilogue=lambda y: sum((X.copy() for _ in range(17)), y)), "16"),
        (lambda: cs.ndimage.gaussian_filter(X, 1e9), r"2\^20|1048576"),
        (lambda: cs.compile(too_many_nodes()), "100000"),
        (lambda: cs.compile(lambda x: x.reshape(*[1] * 12, 36), X), "12"),
        (lambda: cs.compile(classifier(), shapes={"image": (2**20, 3, 2**10, 2**10)}), r"2\^40"),
    ],
)
def test_past_a_limit(call, message):
    with pytest.raises(cs.Error, match=message):
        call()


def test_a_trace_stops_at_the_limit(monkeypatch):
    monkeypatch.setattr("convsmith.graph.recorder.MAX_OPERATIONS", 1000)
    with pytest.raises(cs.ModelError, match="more nodes than the limit"):
        cs.compile(lambda x: repeated(cs.tanh, x, 10**9), X)


@pytest.mark.parametrize("name", ["\x1b]0;title\a\x9b2J", "../../escaped", '*/ "\n#error [red]{0}'])
def test_names_are_never_code_a_path_or_markup(name, convsmith, tmp_path):
    model = classifier("1, 3, 4, 4")
    for each in (*model.graph.node, *model.graph.input, *model.graph.output, *model.graph.initializer):
        each.name = name + each.name
    for node in model.graph.node:
        node.input[:], node.output[:] = ([name + each for each in names] for names in (node.input, node.output))
    onnx.save(model, file := tmp_path / "model.onnx")
    out = tmp_path / "a" / "b" / "out"
    texts = [convsmith(f"run {file} --explain --profile --check --save-outputs {out}"), repr(cs.compile(model))]
    assert {path.parent for path in tmp_path.rglob("*.npy")} == {out}
    with pytest.raises(cs.InvalidProblem) as refusal:
        cs.compile(model)(np.ones(3))
    with cs.options(device="emulator"), pytest.MonkeyPatch.context() as patch:
        patch.setattr("convsmith.engine.runners.host.HostRunner.load", lambda *_: None)
        sources = [
            [each.source for each in cs.compile(m).explain().launches] for m in (model, classifier("1, 3, 4, 4"))
        ]
    assert sources[0] == sources[1]
    model.graph.node[1].op_type = name
    onnx.save(model, file)
    texts += [str(refusal.value), convsmith(f"run {file}", fails=True)]
    assert "".join(texts).replace("\n", "").isprintable()
