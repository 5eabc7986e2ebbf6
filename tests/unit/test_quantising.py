"""8-bit types and precisions: their arguments, calibration, engine files and the command line."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from PIL import Image

import convsmith as cs
from tests.models import classifier, noise, onnx_model
from tests.quantised import by_onnx_runtime

pytestmark = pytest.mark.usefixtures("no_gpu")
X, SAMPLES = noise(2, 3, 5, 7), [noise(8, 3, 6, 6)]
BYTES, FLOATS = np.ones((1, 2, 3, 3), np.int8), np.ones((1, 2, 3, 3), np.float32)


@pytest.mark.parametrize(
    ("arguments", "keywords", "message"),
    [
        ((BYTES, FLOATS), {}, "weight has type float32, but input has int8; it must be int8 or uint8"),
        (
            (BYTES, BYTES, np.ones(1, np.float32)),
            {},
            "must be int32 or int8 or uint8. A float bias goes after the scale",
        ),
        ((BYTES, BYTES), {"precision": "tf32"}, "for int8 it must be one of 'full'$"),
        ((FLOATS, FLOATS), {"precision": "half"}, "for float32 it must be one of 'full', 'tf32', 'tf32x3'"),
        ((BYTES, BYTES), {"out_dtype": "int16"}, "out_dtype has type int16; .*int8, uint8, float8_e4m3fn, int32"),
        ((BYTES.astype(np.int32),) * 2, {}, "input has type int32; convert it to one of .*int8"),
    ],
)
def test_types_that_do_not_fit_name_the_choices(arguments, keywords, message):
    with pytest.raises(cs.Error, match=message):
        cs.conv2d(*arguments, **keywords)


def test_eight_bits_have_no_gradients():
    with pytest.raises(cs.Unsupported, match="a weight's gradient takes one of float16"):
        cs.conv2d_weight(BYTES, (2, 2, 1, 1), BYTES)
    x = torch.ones(1, 2, 3, 3, requires_grad=True)
    for keywords in ({"out_dtype": torch.int8}, {"out": torch.zeros(1, 1, 1, 1, dtype=torch.uint8)}):
        with pytest.raises(cs.Unsupported, match="no gradient"):
            cs.conv2d(x, x, **keywords)


def test_torch_compile_keeps_the_rounding():
    def layer(x):
        return cs.conv2d(x, x, epilogue=lambda y: y * 0.0925, out_dtype=torch.int8)

    x = torch.ones(1, 2, 3, 3, dtype=torch.int8)
    assert torch.compile(layer, backend="eager")(x).item() == 2
    assert torch.compile(layer, backend="eager")(x * 100).item() == 127


def test_a_sum_that_may_not_fit_is_noted_and_wraps():
    x = np.full((1, 40_000, 1, 1), 255, np.uint8)
    assert "may not fit int32" in cs.explain(cs.conv2d, x, x).notes[0]
    assert cs.conv2d(x, x).item() == 40_000 * 255 * 255 - 2**32


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"dtype": "int8"}, "no scales.*calibration=batches or --calibrate FOLDER; or a quantised ONNX model"),
        ({"dtype": "uint8", "calibration": SAMPLES}, "one of float16, bfloat16, float32, float64, int8, float8_e4m3fn"),
        ({"calibration": SAMPLES}, "serves dtype='int8'"),
        ({"dtype": "int8", "calibration": []}, "no batches"),
        ({"dtype": "int8", "calibration": "folder"}, "must be batches"),
        ({"dtype": "int8", "calibration": [noise(1, 4, 5, 5)]}, r"calibration: input 'image' has shape \(1, 4, 5, 5\)"),
        ({"dtype": "int8", "calibration": [{"picture": X}]}, "'picture' is unknown"),
        ({"dtype": "int8", "calibration": [X * np.nan]}, "'image' holds an infinity or NaN"),
    ],
)
def test_what_calibration_needs(keywords, message):
    with pytest.raises(cs.Error, match=message):
        cs.compile(classifier(), **keywords)


def test_a_precision_that_fits_no_layer_names_the_choices():
    with pytest.warns(UserWarning, match="for float16 it must be one of 'full', 'half'. It has no effect"):
        cs.compile(classifier(), X, dtype="float16", precision="tf32")


def test_batches_come_in_any_form():
    (batch,) = SAMPLES
    loader = torch.utils.data.DataLoader([(torch.from_numpy(image), 0) for image in batch], batch_size=3)
    forms = (batch, [{"image": batch}], (each[None].astype(np.float64) for each in batch), loader)
    fixed, x = classifier("4, 3, 6, 6"), noise(4, 3, 6, 6)
    first, *others = (cs.compile(fixed, dtype="int8", calibration=form)(x)[0] for form in forms)
    assert all(np.array_equal(first, other) for other in others)
    assert not np.array_equal(first, cs.compile(fixed)(x)[0])


def test_one_outlier_does_not_set_the_scale():
    w, samples = noise(8, 8, 1, 1), noise(64, 8, 32, 32)
    samples[0, 0, 0, 0] = 20
    errors = []
    for data in (samples, samples[:1, :, :1, :1]):
        engine = cs.compile(
            lambda x: cs.conv2d(x, w), samples, shapes={"x": [None] * 4}, dtype="int8", calibration=data
        )
        errors.append(np.linalg.norm((engine(samples) - cs.conv2d(samples, w))[1:]))
    assert errors[0] < 0.8 * errors[1]


def test_layers_that_stay_in_float_are_named():
    engine = cs.compile(classifier(), X, dtype="int8", calibration=SAMPLES, keep_float32=["last"])
    assert engine.explain().notes == ["last stays in float32: keep_float32 names it"]
    model = onnx_model(
        "(float[4, 4] a) => (float[4, 4] c) { [own] b = MatMul(a, w) [both] c = MatMul(b, a) }", w=(4, 4)
    )
    report = cs.compile(model, dtype="int8", calibration=noise(4, 4)).explain()
    assert "both stays in float32: its weight is not a constant" in str(report)


def test_an_output_that_a_layer_also_reads_keeps_its_float():
    model = onnx_model("(float[1, 4, 3, 3] x) => (float[] a, float[] b) { a = Exp(x) b = Conv(a, w) }", w=(4, 4, 1, 1))
    x = noise(1, 4, 3, 3)
    np.testing.assert_allclose(cs.compile(model, dtype="int8", calibration=x)(x)[0], np.exp(x), 1e-6)


def test_a_calibrated_engine_is_saved_with_its_scales(tmp_path):
    engine = cs.compile(classifier(), X, dtype="int8", calibration=SAMPLES)
    engine.save(tmp_path / "model.engine")
    loaded, other = cs.load(tmp_path / "model.engine"), noise(1, 3, 9, 9)
    np.testing.assert_array_equal(loaded(other)[0], engine(other)[0])
    assert loaded.explain().notes == []
    assert loaded.check(other).ok
    assert not loaded.check(other * 50).ok


def test_a_module_is_calibrated_for_every_batch_size():
    torch.manual_seed(0)
    layers = (torch.nn.Conv2d(3, 8, 3), torch.nn.BatchNorm2d(8), torch.nn.ReLU6(), torch.nn.ConvTranspose2d(8, 4, 2, 2))
    module, x = torch.nn.Sequential(*layers).eval(), torch.from_numpy(X)
    engine = cs.compile(module, x, shapes={"input": (None, 3, None, None)}, dtype="int8", calibration=SAMPLES)
    assert 0 < (engine(x) - module(x)).norm() < 0.03 * module(x).norm()
    assert engine.explain(x).notes == []


@pytest.mark.parametrize("zero", [-128, 0, 3, 4])
def test_ties_round_before_the_zero_point_is_added(zero):
    model = onnx_model(
        """(int8[1, 1, 1, 200] x) => (int8[1, 1, 1, 202] y) {
            a = DequantizeLinear(x, one, z) b = DequantizeLinear(w, half) c = Conv<pads = [0, 1, 0, 1]>(a, b)
            y = QuantizeLinear(c, one, z)
        }""",
        one=np.float32(1),
        half=np.float32(0.5),
        z=np.int8(zero),
        w=np.ones((1, 1, 1, 1), np.int8),
    )
    x = np.arange(-100, 100, dtype=np.int8).reshape(1, 1, 1, -1)
    np.testing.assert_array_equal(cs.compile(model)(x), by_onnx_runtime(model, x)[0])


def test_a_dynamically_quantised_model(tmp_path):
    from onnxruntime.quantization import QuantType, quantize_dynamic

    onnx.save(classifier(), tmp_path / "float.onnx")
    quantize_dynamic(tmp_path / "float.onnx", tmp_path / "dynamic.onnx", weight_type=QuantType.QUInt8)
    model = onnx.load(tmp_path / "dynamic.onnx")
    assert "ConvInteger" in {node.op_type for node in model.graph.node}
    for got, wanted in zip(cs.compile(model)(X), by_onnx_runtime(model, X), strict=True):
        np.testing.assert_allclose(got, wanted, 1e-4, 1e-5)


def test_the_commands_calibrate_from_a_folder(convsmith, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(classifier("n, 3, 5, 7"), "model.onnx")
    Path("samples/cats").mkdir(parents=True)
    assert "must be a folder of photographs" in convsmith("run model.onnx --dtype int8 --calibrate samples", fails=True)
    np.save("samples/x.npy", X)
    Image.new("RGB", (20, 30), "teal").save("samples/cats/one.png")
    for name in ("labels.txt", ".DS_Store"):
        Path("samples", name).write_text("no sample")
    assert "--calibrate FOLDER" in convsmith("run model.onnx --dtype int8 --input samples/x.npy", fails=True)
    output = convsmith("run model.onnx --dtype int8 --calibrate samples --input samples/x.npy --explain --check")
    assert "bridge: image from float32 NCHW to int8" in output
    convsmith("build model.onnx --dtype int8 --calibrate samples --in-shapes 2x3x5x7 --mean 0.5")
    assert "to int8" in convsmith("run model.engine --explain")
    assert "types are settled" in convsmith("run model.engine --calibrate samples", fails=True)


@pytest.mark.parametrize(
    "flags",
    [
        "--dtype int8 --bias --epilogue relu",
        "--dtype uint8 --out-dtype int8 --epilogue silu",
        "--dtype float8_e4m3fn --out-dtype float8_e4m3fn",
        "--precision tf32x3 --direction wgrad",
    ],
)
def test_the_conv_command_checks_each_mode(convsmith, flags):
    assert json.loads(convsmith(f"conv 2x8x9x9 8x8x3x3 {flags} --json"))["max_error"] < 1e-3
