"""Models in which a size depends on data, beside ONNX Runtime."""

import pickle

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import convsmith as cs
from tests.networks import Function, exported, network
from tests.places import CPU, EMULATORS, GPUS, on

PLACES = [CPU, EMULATORS[-1], GPUS[0], GPUS[-1]]


def parsed(text):
    return onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 17]> {text}')


SELECTION = parsed("""g (float[n, 3] x) => (float[k, 3] rows, float total) <float zero = {0}, float[3] w = {1, 2, 3}> {
    best = ReduceMax <axes = [1], keepdims = 0> (x)
    kept = Greater (best, zero)
    places = NonZero (kept)
    column = Transpose (places)
    found = GatherND (x, column)
    rows = Mul (found, w)
    total = ReduceSum <keepdims = 0> (x) }""")
# As in speech synthesis: the durations add up to the length of what follows.
DURATIONS = parsed("""g (float[5] x) => (float[k] y) <int64 zero = {0}, int64 one = {1}> {
    sizes = Abs (x)
    sum = ReduceSum <keepdims = 0> (sizes)
    length = Cast <to = 7> (sum)
    frames = Range (zero, length, one)
    times = Cast <to = 1> (frames)
    y = Mul (times, sum) }""")
BRANCH = parsed("""g (float[5] x) => (float[5] y) <float zero = {0}> {
    sum = ReduceSum <keepdims = 0> (x)
    test = Greater (sum, zero)
    y = If (test) <then_branch = t () => (float[5] a) { a = Relu (x) },
                   else_branch = e () => (float[5] b) { b = Neg (x) }> }""")


def rows_with(count, rows=100):
    rng = np.random.default_rng(count)
    x = -rng.uniform(1, 2, (rows, 3)).astype(np.float32)
    x[rng.permutation(rows)[:count], 1] *= -1
    return x


def assert_agrees(engine, model, x, tolerance=1e-5):
    session = onnxruntime.InferenceSession(model.SerializeToString())
    for got, wanted in zip(engine.flat_outputs(x), session.run(None, {"x": x}), strict=True):
        assert got.shape == wanted.shape
        np.testing.assert_allclose(got, wanted, tolerance, tolerance)


@on(PLACES)
def test_any_count(place):
    with place.options():
        engine = cs.compile(SELECTION)
    for count in (7, 0, 1, 64, 65, 100):
        assert_agrees(engine, SELECTION, rows_with(count))


@on([CPU, GPUS[-1]])
@pytest.mark.parametrize("model", [DURATIONS, BRANCH], ids=["a length", "a branch"])
def test_what_the_model_computes(place, model):
    with place.options():
        engine = cs.compile(model)
    for scale in (3, -3, 0, 40):
        assert_agrees(engine, model, np.array([1, 2, -1, 0.5, 1], np.float32) * scale)


@on([CPU, EMULATORS[-1]])
def test_a_new_count_or_size_in_range_needs_no_new_build(place, monkeypatch):
    with place.options():
        engine = cs.compile(SELECTION, shapes={"x": (cs.Dim("n", min=70, max=200), 3)})
    engine(rows_with(7))
    monkeypatch.setattr("convsmith.engine.program_cache.compile_network", None)
    for count, rows in ((2, 100), (30, 70), (64, 200)):
        assert_agrees(engine, SELECTION, rows_with(count, rows))
    with pytest.raises(cs.InvalidProblem, match="n is 201"):
        engine(rows_with(3, 201))


def with_suppression(detector, x):
    """As YOLO's exporters do it, where the detector has its corners first and then its classes."""
    model = onnx.load_from_string(exported(detector, x, input_names=["x"], output_names=["corners", "scores"]))
    tail = parsed("""g (float[1, 4, a] corners, float[1, 5, a] scores) => (float[k, 4] found, int64[k] classes)
        <int64[1] limit = {20}, float[1] overlap = {0.45}, float[1] least = {0.6},
         int64 one = {1}, int64[2] at = {0, 2}> {
        boxes = Transpose <perm = [0, 2, 1]> (corners)
        selected = NonMaxSuppression (boxes, scores, limit, overlap, least)
        classes = Gather <axis = 1> (selected, one)
        places = Gather <axis = 1> (selected, at)
        found = GatherND (boxes, places) }""").graph
    model.graph.node.extend(tail.node)
    model.graph.initializer.extend(tail.initializer)
    del model.graph.output[:]
    model.graph.output.extend(tail.output)
    return model


@on([CPU, GPUS[0], GPUS[-1]])
def test_a_detector_with_its_suppression(place):
    images = torch.randn(2, 1, 3, 64, 64, generator=torch.Generator().manual_seed(0))
    model = with_suppression(network("detector", 64), images[0])
    with place.options():
        engine = cs.compile(model)
    for image in images.numpy():
        assert_agrees(engine, model, image, 1e-3)
        assert len(engine(image)[0]) > 10
    assert [step.kind for step in engine.explain().steps].count("wait") == 1


class Suppression(torch.autograd.Function):
    """Stands for torchvision's nms, whose compiled operator a CPU build of PyTorch lacks."""

    @staticmethod
    def forward(_, boxes, scores):
        return torch.zeros(len(scores) // 2, 3, dtype=torch.int64)

    @staticmethod
    def symbolic(graph, boxes, scores):
        limits = (graph.op("Constant", value_t=torch.tensor([each])) for each in (2**63 - 1, 0.5))
        return graph.op("NonMaxSuppression", boxes, scores, *limits)


def padded_detections(x):
    """The steps of Ultralytics' export: one mask for four arrays, one of which has no columns, and a fixed result."""
    boxes, scores, extras = x.split([4, 3, 0], 1)
    scores, classes = scores.max(1)
    mask = scores > 0
    boxes, scores, classes, extras = boxes[mask], scores[mask], classes[mask], extras[mask]
    apart = torch.cat([boxes + 20_000 * classes[:, None], boxes[:, 4:]], 1)
    kept = Suppression.apply(apart[None], scores[None, None])[:20, 2]
    found = torch.cat([boxes[kept], scores[kept, None], classes[kept, None].float(), extras[kept]], 1)
    return torch.nn.functional.pad(found.reshape(-1), (0, (20 - found.shape[0]) * 6)).reshape(20, 6)


@on(PLACES)
def test_a_padded_list_of_detections_waits_twice(place):
    def candidates(count):
        return np.hstack([np.random.default_rng(count).uniform(0, 9, (100, 4)).astype("f"), rows_with(count)])

    model = onnx.load_from_string(exported(Function(padded_detections), torch.tensor(candidates(9)), input_names=["x"]))
    with place.options():
        engine = cs.compile(model)
    for count in (0, 1, 90, 9):
        assert_agrees(engine, model, candidates(count))
    assert [step.kind for step in engine.explain().steps].count("wait") == 2


@on(PLACES)
def test_float16_keeps_the_boxes_apart_that_an_offset_for_their_class_has_moved(place):
    boxes = np.random.default_rng(0).integers(0, 9, (100, 4))
    x = np.hstack([boxes, rows_with(30)]).astype(np.float16).astype(np.float32)
    model = onnx.load_from_string(exported(Function(padded_detections), torch.tensor(x), input_names=["x"]))
    with place.options():
        assert_agrees(cs.compile(model, dtype="float16"), model, x)


@on(PLACES)
def test_arrays_that_are_empty_beside_an_open_size(place):
    model = parsed("""g (float[n, 3] x) => (float[n, 0] none, float[n, 2] padded, float[n, 1] sum)
        <int64[1] one = {1}, int64[4] sides = {0, 1, 0, 1}, float five = {5}> {
        cut = Slice (x, one, one, one)
        none = Exp (cut)
        padded = Pad (none, sides, five)
        sum = ReduceSum (none, one) }""")
    with place.options():
        engine = cs.compile(model, shapes={"x": (cs.Dim("n", min=2, max=200), 3)})
    for rows in (2, 77):
        assert_agrees(engine, model, rows_with(1, rows))


def test_two_waits():
    def chosen_twice(x):
        positive = x[x.amax(1) > 0] * 2
        return positive[positive[:, 1] > 3].sum(1)

    model = onnx.load_from_string(exported(Function(chosen_twice), torch.tensor(rows_with(9)), input_names=["x"]))
    engine = cs.compile(model)
    for count in (30, 0, 90):
        assert_agrees(engine, model, rows_with(count))
    assert [step.kind for step in engine.explain().steps].count("wait") == 2


def test_reports():
    engine, x = cs.compile(SELECTION), rows_with(7)
    before = engine.explain(cs.symbol(x.shape, "float32"))
    assert before.steps[-1].kind == "wait"
    assert "when real inputs" in before.notes[-1]
    report = engine.explain(x)
    assert report.outputs[0].startswith("rows: 7x3")
    assert "the host reads it" in repr(report)
    assert len(engine.profile(x).steps) == len(report.steps) - 1 > len(before.steps) - 1
    assert engine.check(x).ok


def test_it_is_saved_pickled_updated_and_fills_arrays(tmp_path):
    engine, x = cs.compile(SELECTION), rows_with(7)
    rows = engine(x)[0]
    engine.update_weights({"w": np.array([2, 4, 6], np.float32)})
    engine.save(tmp_path / "saved.engine")
    for each in (engine, cs.load(tmp_path / "saved.engine"), pickle.loads(pickle.dumps(engine))):
        each(x, out={"rows": (out := np.empty_like(rows))})
        np.testing.assert_array_equal(out, 2 * rows)


def test_io_dtype_holds_only_at_the_edges():
    """The sum, 2051, crosses the wait, and float16 would round it."""
    y = cs.compile(DURATIONS, io_dtype="float16")(np.array([2048, 1, 1, 1, 0], np.float16))
    assert (y.shape, y.dtype, y[3]) == ((2051,), np.float16, np.float16(3 * 2051))


def test_calibration_is_refused():
    with pytest.raises(cs.Unsupported, match="cut it there with outputs="):
        cs.compile(SELECTION, dtype="int8", calibration=[rows_with(3)])


def test_arithmetic_on_a_count_may_change_sign(monkeypatch):
    model = parsed("""g (float[5] x) => (float[k] y) <int64 zero = {0}, int64 one = {1}, int64 nine = {9}> {
        sum = ReduceSum <keepdims = 0> (x)
        length = Cast <to = 7> (sum)
        excess = Sub (length, nine)
        rest = Max (excess, one)
        places = Range (zero, rest, one)
        y = Cast <to = 1> (places) }""")
    engine = cs.compile(model)
    engine(np.ones(5, np.float32))
    monkeypatch.setattr("convsmith.engine.program_cache.compile_network", None)
    for value in (0.5, 3, 12):
        assert_agrees(engine, model, np.full(5, value, np.float32))
