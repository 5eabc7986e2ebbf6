"""Reading ONNX: old opsets, external data, and files that are damaged or ask for what is missing."""

import numpy as np
import onnx
import onnxruntime
import pytest

import convsmith as cs
from convsmith.onnx import Backend
from tests.models import classifier, noise, onnx_model

pytestmark = pytest.mark.usefixtures("no_gpu")
X = noise(2, 3, 5, 7)
PORTS = "(float[2, 3, 5, 7] x) => (float[] y)"


@pytest.mark.parametrize(
    ("opset", "nodes"),
    [
        (7, "y = Upsample<scales = [1.0, 1.0, 2.0, 1.5]>(x)"),
        (9, 'y = Upsample<mode = "linear">(x, up)'),
        (10, "y = Resize(x, down)"),
        (9, "y = Softmax<axis = 2>(x)"),
        (9, "a = Slice<starts = [1], ends = [-1], axes = [3]>(x) y = Clip<min = 0.0>(a)"),
        (10, "a = Pad<pads = [0, 0, 1, 2, 0, 0, 3, 0], value = 2.0>(x) y = Unsqueeze<axes = [0, 5]>(a)"),
        (11, "a, y = Split<axis = -1, split = [3, 4]>(x)"),
        (11, "y = ReduceSum<axes = [1, -1], keepdims = 0>(x)"),
        (
            19,
            "y = AveragePool<kernel_shape = [3, 2], strides = [2, 3], pads = [1, 1, 0, 0], "
            "ceil_mode = 1, count_include_pad = 1>(x)",
        ),
        (18, 'y = MaxPool<kernel_shape = [2, 4], auto_pad = "SAME_LOWER">(x)'),
        (18, "k = Constant<value_floats = [1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0]>() y = MatMul(x, k)"),
    ],
)
def test_agrees_with_onnx_runtime(opset, nodes):
    model = onnx_model(f"{PORTS} {{ {nodes} }}", opset, up=np.float32([1, 1, 2, 3]), down=np.float32([1, 1, 0.6, 0.5]))
    settings = onnxruntime.SessionOptions()
    settings.log_severity_level = 3
    (wanted,) = onnxruntime.InferenceSession(model.SerializeToString(), settings).run(None, {"x": X})
    np.testing.assert_allclose(Backend.run_model(model, X).y, wanted, 1e-5, 1e-6)


def test_an_input_that_decides_a_shape_is_built_for_at_each_value():
    engine = cs.compile(onnx_model("(float[2, 3, 5, 7] x, int64[2] s) => (float[] y) { n = Neg(s) y = Reshape(x, n) }"))
    for sizes in ([6, 35], [30, -1], [6, 35]):
        np.testing.assert_array_equal(engine(X, -np.array(sizes)), X.reshape(sizes))


def test_a_run_time_index_out_of_range_gives_nan():
    node = onnx.helper.make_node("Gather", ["x", "i"], ["y"])
    (y,) = Backend.run_node(node, [np.float32([1, 2, 3]), np.array([-3, 3, -4, 2**32])])
    np.testing.assert_array_equal(y, [1, np.nan, np.nan, np.nan])


def test_nodes_may_come_in_any_order():
    np.testing.assert_array_equal(cs.compile(onnx_model(f"{PORTS} {{ y = Neg(a) a = Relu(x) }}"))(X), -X.clip(0))


def test_one_error_lists_all_that_is_missing():
    model = onnx_model(f"{PORTS} {{ [one] a = Det(x) b = Det(a) [two] c = other.Relu(b) [three] y = Linear(c, c) }}")
    with pytest.raises(cs.ModelError, match=r"(?s)Det, at node 'one' and 1 more.*other.Relu.*Linear") as error:
        cs.compile(model)
    assert isinstance(error.value, cs.Unsupported)
    assert not Backend.is_compatible(model)


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("[after] y = Neg(a) [loop] a = Add(x, a)", "cycle: node 'loop'"),
        ("[n] y = Neg(ghost)", "node 'n' reads 'ghost'"),
        ("y = Neg(x) [n] y = Abs(x)", "node 'n' makes 'y'"),
        ("z = Neg(x)", "output 'y' is made by no node"),
        ("[n] y = Conv(x, w)", "node 'n'.*does not fit"),
        ("[n] y = Conv<strides = [0, 1]>(x, x)", "node 'n'.*positive"),
        ("[n] y = Add(x, w)", "node 'n'.*do not broadcast"),
        ("[n] y = Add(x)", "node 'n'.*do not fit"),
        ("[n] y = Relu<slope = 2.0>(x)", "node 'n'.*attribute 'slope'"),
        ("[n] y = Gather(x, i)", "node 'n'.*indices"),
        ("[n] y = Transpose<perm = [0, 0, 1, 2]>(x)", "node 'n'.*twice"),
        ("[n] y = DepthToSpace<blocksize = 0>(x)", "node 'n'"),
        ("[n] y = Expand(x, huge)", "node 'n'.*limits"),
        ("s = Cast<to = 7>(x) [n] y = Reshape(w, s)", "node 'n'"),
    ],
)
def test_a_malformed_graph(nodes, message):
    model = onnx_model(f"{PORTS} {{ {nodes} }}", w=(4, 4, 1, 1), i=[2], huge=[2**50, 1, 1, 1, 1])
    with pytest.raises((cs.ModelError, cs.InvalidProblem, cs.Unsupported), match=message):
        cs.compile(model)(X)


def test_any_cut_or_foreign_file_is_refused_by_name(tmp_path):
    whole, path = classifier().SerializeToString(), tmp_path / "model.onnx"
    pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"
    for content in (*(whole[:length] for length in range(0, len(whole) - 12, 7)), b"\x89PNG", b"PK\3\4", pointer):
        path.write_bytes(content)
        with pytest.raises(cs.ModelError, match=r"model\.onnx"):
            cs.compile(path)
    for other in (tmp_path, tmp_path / "absent.onnx"):
        with pytest.raises(cs.ModelError, match="cannot be read"):
            cs.compile(other)


def test_a_changed_byte_gives_our_error_or_a_result():
    whole, random, refused = classifier().SerializeToString(), np.random.default_rng(0), 0
    for _ in range(400):
        content = bytearray(whole)
        content[random.integers(-130, 260)] = random.integers(256)
        try:
            cs.compile(content)(X)
        except cs.Error:
            refused += 1
    assert refused > 100


@pytest.fixture
def external(tmp_path):
    (folder := tmp_path / "snapshot").mkdir()
    onnx.save(classifier(), folder / "model.onnx", save_as_external_data=True, location="weights", size_threshold=0)
    return folder / "model.onnx"


def assert_loads(path):
    np.testing.assert_equal(cs.compile(str(path))(X), cs.compile(classifier())(X))


def test_external_data(external):
    assert_loads(external)
    with pytest.raises(cs.ModelError, match="given by its path"):
        cs.compile(external.read_bytes())


def test_a_hub_cache_of_symbolic_links(external, tmp_path):
    (tmp_path / "blobs").mkdir()
    for digest, file in enumerate(list(external.parent.iterdir())):
        file.rename(tmp_path / "blobs" / str(digest))
        file.symlink_to(f"../blobs/{digest}")
    assert_loads(external)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        *(
            ("location", place, "outside the model's folder")
            for place in ("../secret", "{}/secret", "link", "up/secret")
        ),
        ("location", "absent", "is missing"),
        ("offset", "-8", "does not hold"),
        ("offset", "999999", "does not hold"),
        ("length", "4", "does not hold"),
        ("length", "many", "damaged"),
    ],
)
def test_external_data_that_is_elsewhere_or_short(external, tmp_path, key, value, message):
    (tmp_path / "secret").write_bytes(bytes(9999))
    (external.parent / "link").symlink_to(tmp_path / "secret")
    (external.parent / "up").symlink_to(tmp_path)
    model = onnx.load(external, load_external_data=False)
    next(entry for entry in model.graph.initializer[0].external_data if entry.key == key).value = value.format(tmp_path)
    external.write_bytes(model.SerializeToString())
    with pytest.raises(cs.ModelError, match=f"model.onnx: tensor 'w'.*{message}"):
        cs.compile(external)
