"""`convsmith run` and `convsmith build`."""

import json

import numpy as np
import onnx
import pytest
from PIL import Image

import convsmith as cs
from tests.models import classifier, noise, onnx_model

pytestmark = pytest.mark.usefixtures("no_gpu")
X = noise(2, 3, 5, 7)


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(classifier(), "open.onnx")
    onnx.save(classifier("n, 3, 5, 7"), "batch.onnx")
    ports = "(float16[2, 2] a, int64[n] b, bool c) => (float16[] y, int64[] z, bool[] w)"
    model = onnx_model(ports + "{ y = Neg(a) z = Abs(b) w = Not(c) }")
    model.graph.output[0].name = model.graph.node[0].output[0] = "../y\x1b[0m"
    onnx.save(model, "three.onnx")
    for name, port in (
        ("planes", "float[1, 3, 24, 32]"),
        ("pixels", "uint8[n, h, w, 3]"),
        ("grey", "float[2, 1, 24, 24]"),
    ):
        onnx.save(onnx_model(f"({port} x) => ({port} y) {{ y = Identity(x) }}"), f"{name}.onnx")
    np.save("x.npy", X)
    np.save("double.npy", np.asfortranarray(X, ">f8"))
    np.savez_compressed("x.npz", image=X)
    np.savez("anonymous.npz", X)
    onnx.save_tensor(onnx.numpy_helper.from_array(X), "x.pb")
    X.tofile("x.bin")


@pytest.mark.parametrize(
    "line",
    [
        *(
            f"open.onnx --input {name}"
            for name in ("x.npy", "image=x.npy", "double.npy", "x.npz", "anonymous.npz", "x.pb")
        ),
        *(f"open.onnx --input x.bin --in-shapes {text}" for text in ("2x3x5x7", "2_3_5_7", "2,3,5,7", "image=2x3x5x7")),
        "batch.onnx --input x.bin",
    ],
)
def test_each_kind_of_input(convsmith, line):
    assert "output scores: 2x6 float32" in convsmith(f"run {line} --save-outputs out/here")
    np.testing.assert_array_equal(np.load("out/here/scores.npy"), cs.compile("open.onnx")(X)[0])


def test_random_data_of_any_type_and_names_that_are_no_paths(convsmith, tmp_path):
    printed = convsmith("run three.onnx --in-shapes b=9 --save-outputs out --explain --profile --check")
    assert "\x1b" not in printed
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["w.npy", "y_0m.npy", "z.npy"]
    report = json.loads(convsmith("run three.onnx --in-shapes 2_2,4 --io-dtype bfloat16 --json"))
    assert [(each["shape"], each["dtype"]) for each in report["outputs"]] == [
        ([2, 2], "bfloat16"),
        ([4], "int64"),
        ([], "bool"),
    ]


def test_a_photograph(convsmith):
    pixels = np.random.default_rng(0).integers(256, size=(60, 90, 3), dtype=np.uint8)
    (picture := Image.fromarray(pixels)).save("photo.png")

    def run(line):
        convsmith(f"run {line} --input photo.png --save-outputs .")
        return np.load("y.npy")

    np.testing.assert_array_equal(run("pixels.onnx"), pixels[None])
    stretched = np.asarray(picture.resize((32, 24), Image.BILINEAR)).transpose(2, 0, 1) / 255
    np.testing.assert_allclose(
        run("planes.onnx --mean 0.5,0,0 --std 2")[0] * 2 + [[[0.5]], [[0]], [[0]]], stretched, atol=0.005
    )
    cropped = np.asarray(picture.convert("L").resize((45, 30), Image.BILINEAR))[3:27, 10:34] / 255
    np.testing.assert_allclose(run("grey.onnx --resize 30"), np.broadcast_to(cropped, (2, 1, 24, 24)), atol=0.006)


@pytest.mark.parametrize("name", ["photo.bmp", "photo.WEBP", "photo.ppm"])
def test_other_formats_of_photograph(convsmith, name):
    pixels = np.random.default_rng(0).integers(256, size=(6, 9, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(name, lossless=True)
    convsmith(f"run pixels.onnx --input {name} --save-outputs .")
    np.testing.assert_array_equal(np.load("y.npy"), pixels[None])


def test_check_fails_with_the_node(convsmith):
    np.save("large.npy", np.abs(X) * 0 + 6e4)
    onnx.save(
        onnx_model(
            "(float[2, 3, 5, 7] x) => (float[] y) { [wide] a = Conv(x, w) y = Conv(a, w) }",
            w=np.ones((3, 3, 1, 1), np.float32),
        ),
        "m.onnx",
    )
    line = "run m.onnx --input large.npy --dtype float16 --check"
    assert "is wide: it overflows float16" in convsmith(line, fails=True)
    assert "Every step agrees" in convsmith(f"{line} --keep-float32 wide,y")


def test_build_without_a_gpu_and_run_the_engine(convsmith):
    printed = convsmith("build open.onnx --in-shapes 2x3x5x7 --in-shapes 1_3_16_16 --dtype float16 --arch sm_75")
    assert "Wrote open.engine" in printed
    with cs.options(arch="sm_75"):
        assert cs.load("open.engine", rebuild=False).shapes == [[X.shape], [(1, 3, 16, 16)]]
    report = json.loads(convsmith("run open.engine --device emulator --arch sm_75 --trace t.json --check --json"))
    assert report["check"]["ok"]
    assert report["profile"]["steps"][0]["name"] == "bridge: image from float32 NCHW to float16 NCHW"
    assert "types are settled" in convsmith("run open.engine --dtype float32", fails=True)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run absent.onnx", "absent.onnx cannot be read"),
        ("run x.npy", "x.npy is not an ONNX model"),
        ("run x.npz", "no convsmith engine"),
        ("run open.onnx", "give them with --in-shapes"),
        ("run open.onnx --in-shapes 2x3xfive", "--in-shapes is"),
        ("run open.onnx --in-shapes 2x4x5x7", "input 'image' has shape (2, 4, 5, 7)"),
        ("run open.onnx --input absent.npy", "absent.npy"),
        ("run open.onnx --input picture=x.npy", "input 'picture' is unknown"),
        ("run open.onnx --input x.npy --input x.pb", "2 inputs are given"),
        ("run open.onnx --input x.npy --in-shapes 1x3x5x7", "x.npy has shape (2, 3, 5, 7)"),
        ("run open.onnx --input x.bin --in-shapes 1x3x5x7", "x.bin has 840 bytes"),
        ("run open.onnx --input pickled.npy", "pickled.npy is not a whole .npy file"),
        ("run open.onnx --input cut.npz", "cut.npz is not a whole .npz file"),
        ("run open.onnx --input cut.pb", "cut.pb is not an ONNX tensor"),
        ("run pixels.onnx --input x.npy", "does not fit the input x"),
        ("run open.onnx --input x.npy --keep-float32 nothing", "keep_float32 names 'nothing'"),
        ("build open.onnx --arch sm_75", "give them with --in-shapes"),
        ("build planes.onnx -o planes.onnx", "would replace the input"),
        ("build outside.onnx -o outside.onnx.data", "would replace the input"),
        ("build outside.onnx -o link", "would replace the input"),
        ("build batch.onnx --in-shapes 2x3x5x7 --dtype int8 --calibrate x.npy -o x.npy", "would replace the input"),
        ("run open.onnx --input x.npy --trace open.onnx", "would replace the input"),
        ("run open.onnx --input scores.npy --save-outputs .", "would replace the input"),
        ("run open.onnx --input x.npy --mean 1 --std 0.5", "--mean and --std would have no effect"),
        ("build planes.onnx --resize 30", "--resize would have no effect"),
        ("build planes.onnx -o no/folder.engine", "folder that exists"),
        ("build planes.onnx --arch sm_75 --tune full", "needs a GPU"),
    ],
)
def test_bad_input(convsmith, tmp_path, line, message):
    np.save("scores.npy", X)
    outside = {"save_as_external_data": True, "location": "outside.onnx.data", "size_threshold": 0}
    onnx.save(classifier("2, 3, 5, 7"), "outside.onnx", **outside)
    (tmp_path / "link").symlink_to("outside.onnx.data")
    np.save("pickled.npy", np.array([{}], object))
    for kind in ("npz", "pb"):
        (tmp_path / f"cut.{kind}").write_bytes((tmp_path / f"x.{kind}").read_bytes()[:-30])
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert message in convsmith(line, fails=True)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
