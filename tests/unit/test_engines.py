"""An engine's interface, on the CPU."""

import json
import re
import zipfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from onnx.numpy_helper import to_array
from torch.nn import functional

import convsmith as cs
from convsmith.engine.serialize.index import FORMAT
from convsmith.runtime import nvrtc
from convsmith.spec.target import TARGETS
from tests.models import classifier, noise, onnx_model

pytestmark = pytest.mark.usefixtures("no_gpu")
X = noise(2, 3, 5, 7)


def wanted(x):
    w, b, m = (torch.tensor(to_array(each)) for each in classifier().graph.initializer)
    features = torch.conv2d(torch.as_tensor(x).float(), w, b, padding=1).relu()
    return features.mean((2, 3)) @ m, features


def assert_right(results, x, tolerance=1e-5):
    for got, expected in zip(results, wanted(x), strict=True):
        np.testing.assert_allclose(np.asarray(got, np.float32), expected, tolerance, tolerance)


def test_inputs_by_position_and_by_name_in_any_open_size():
    engine = cs.compile(classifier())
    assert (engine.device, engine.inputs[0], engine.outputs[0].name) == (
        "cpu",
        ("image", ("n", 3, "h", "w"), "float32"),
        "scores",
    )
    first = engine(X)
    for x in (X + 1, noise(1, 3, 9, 4), noise(0, 3, 2, 2), X[:, ::-1, ::2]):
        for results in (engine(x), engine(image=x), engine({"image": x})):
            assert_right(results, x.copy())
    assert_right(first, X)
    assert isinstance(engine(torch.tensor(X))[0], torch.Tensor)


def test_out_is_filled_and_returned():
    engine, wide = cs.compile(classifier()), np.zeros((2, 12), np.float32)
    results = engine(X, out={"scores": (scores := wide[:, ::2])})
    assert results[0] is scores
    assert_right(results, X)
    assert not wide[:, 1::2].any()


def test_threads():
    engine, inputs = cs.compile(classifier()), [noise(1 + i % 3, 3, 8, 8 + i % 4) for i in range(40)]
    with ThreadPoolExecutor(8) as pool:
        for x, results in zip(inputs, pool.map(engine, inputs), strict=True):
            assert_right(results, x)


@pytest.mark.parametrize(
    ("dtype", "io_dtype"), [("float16", None), ("bfloat16", "float16"), (None, "float16"), ("float64", None)]
)
def test_types(dtype, io_dtype):
    engine = cs.compile(classifier(), X, dtype=dtype, io_dtype=io_dtype)
    results = engine(X.astype(io_dtype or "float32"))
    assert {each.dtype.name for each in results} == {port.dtype for port in engine.outputs} == {io_dtype or "float32"}
    assert_right(results, X, 0.03)


def overflowing(**keywords):
    model = onnx_model(
        "(float[1, 4, 3, 3] x) => (float[] y) { a = Conv(x, w) [wild] b = Conv(a, big) [back] y = Conv(b, small) }",
        w=np.ones((4, 4, 1, 1), np.float32),
        big=np.full((4, 4, 1, 1), 1e4, np.float32),
        small=np.full((4, 4, 1, 1), 1e-3, np.float32),
    )
    return cs.compile(model, dtype="float16", **keywords)


def test_check_names_the_node_that_overflows_and_keep_float32_mends_it():
    x = np.ones((1, 4, 3, 3), np.float32)
    found = overflowing().check(x)
    assert (found.ok, found.node) == (False, "wild")
    assert "overflows float16" in str(found)
    mended = overflowing(keep_float32=["wild", "back"])
    assert mended.check(x).ok
    np.testing.assert_allclose(mended(x), 640, 1e-5)


def test_check_names_the_node_that_drifts():
    w = np.ones((1, 1, 1, 1), np.float32)
    x = 1 + 1e-4 * noise(1, 1, 8, 8)
    found = cs.compile(lambda x: cs.conv2d(cs.conv2d(x, w), w, -w.ravel()), x, dtype="float16").check(x)
    assert found.node.startswith("conv2d_2")
    assert "drifts" in found.finding


def test_the_profile_is_a_table_and_a_trace(tmp_path):
    profile = cs.compile(classifier()).profile(X)
    assert "first + act" in str(profile)
    profile.save(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [event["name"] for event in events] == [step.name for step in profile.steps]
    assert sum(event["dur"] for event in events) == pytest.approx(profile.time_us)


def test_a_traced_function_has_every_argument_of_conv2d():
    x, w, b = noise(2, 9, 8, 4), noise(6, 3, 2, 2), noise(6)
    keywords = {"stride": (2, 1), "padding": "same", "dilation": (1, 2), "groups": 2, "layout": "NHWC", "flip": True}

    def layers(x):
        y = cs.conv2d(x, w, b, padding_mode="circular", epilogue=lambda y: cs.clip(2 * y, max=b), **keywords)
        z = cs.conv1d(y[0, 0], w.reshape(2, 6, 6)[:, :3], layout="NWC", epilogue="elu", out_dtype="float16")
        return y, z

    for got, expected in zip(cs.compile(layers, x)(x), layers(x), strict=True):
        assert got.dtype == expected.dtype
        np.testing.assert_allclose(got, expected, 1e-3, 1e-5)


def test_a_traced_function_is_traced_again_for_an_open_size_with_its_first_weights():
    w, b = noise(5, 6), noise(5)

    def layers(library, x, w, b):
        joined = library.concat([x[:, ::-1] if library is cs else x.flip(1), -x], 1).reshape(x.shape[0], 6, -1)
        return {
            "y": (cs.linear if library is cs else functional.linear)(joined.sum(-1), w, b),
            "rest": [None, x[0] ** 2],
        }

    original = torch.tensor(w), torch.tensor(b)
    engine = cs.compile(lambda x: layers(cs, x, w, b), X, shapes={"x": (None, 3, 5, 7)})
    w[...] = 0
    for x in (X, noise(3, 3, 5, 7)):
        got, expected = engine(x), layers(torch, torch.tensor(x), *original)
        np.testing.assert_allclose(got["y"], expected["y"], 1e-4, 1e-4)
        assert got["rest"][0] is None
        np.testing.assert_allclose(got["rest"][1], expected["rest"][1])


OUT = np.zeros((2, 6), np.float32)
BAD_CALLS = {
    "input 'image' is missing": lambda engine: engine(),
    "input 'img' is unknown.*image: nx3xhxw": lambda engine: engine(img=X),
    "given twice": lambda engine: engine(X, image=X),
    "2 inputs are given": lambda engine: engine(X, X),
    r"'image' has shape \(2, 5, 7, 3\)": lambda engine: engine(X.transpose(0, 2, 3, 1)),
    "'image' has type float64": lambda engine: engine(X.astype(float)),
    "is a list": lambda engine: engine([1.0]),
    "symbol": lambda engine: engine(cs.symbol(X.shape, X.dtype)),
    "node 'first'.*window": lambda engine: engine(noise(1, 3, 0, 4)),
    "out for 'scores' is": lambda engine: engine(X, out=OUT[:1]),
    "read-only": lambda engine: engine(X, out=np.broadcast_to(OUT, OUT.shape)),
    "shares elements with 'image'": lambda engine: engine(X, out=X.reshape(2, -1)[:, :6]),
    "keep_float32 names 'frist'.*first": lambda _: cs.compile(classifier(), keep_float32=["frist"]),
    "dtype has type half precision": lambda _: cs.compile(classifier(), dtype="half precision"),
    "precision is 'low'": lambda _: cs.compile(classifier(), precision="low"),
    "shapes is": lambda _: cs.compile(classifier(), shapes={"image": "1x3x8x8"}),
    "input 'x' is unknown": lambda _: cs.compile(classifier(), shapes={"x": (1, 3, 8, 8)}),
    "model is a int": lambda _: cs.compile(3),
    "0 examples do not fit": lambda _: cs.compile(lambda x: x),
    "branches on": lambda _: cs.compile(lambda x: x if x > 0 else -x, X),
    "returns a ndarray": lambda _: cs.compile(lambda x: X, X),
    "for use in a function given to cs.compile": lambda _: cs.max_pool2d(X, 2),
    "node 'concat_1'": lambda _: cs.compile(lambda x: cs.concat([x, x[:, :1]], 0), X),
    "weight of 'conv2d_1' overflows float16": lambda _: cs.compile(lambda x: cs.conv2d(x, X * 1e6), X, dtype="float16"),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_calls(message):
    with pytest.raises(cs.InvalidProblem, match=message):
        BAD_CALLS[message](cs.compile(classifier()))
    assert not OUT.any()


# ---- Files ----


@pytest.fixture
def saved(tmp_path):
    with cs.options(arch="sm_75"):
        engine = cs.compile(classifier(), X, dtype="float16")
    engine.save(tmp_path / "model.engine")
    with pytest.raises(cs.DeviceError, match="built for sm_75"):
        engine(X)
    return tmp_path / "model.engine"


def test_a_saved_engine_runs_on_the_cpu_and_in_the_emulator_at_any_open_size(saved):
    assert_right(cs.load(saved)(x := noise(3, 3, 4, 4)), x, 5e-3)
    with cs.options(device="emulator", arch="sm_75"):
        assert_right(cs.load(saved)(X), X, 5e-3)


def test_another_gpu_of_the_architecture_needs_no_compiler_for_the_saved_shapes(saved, monkeypatch, cache):
    monkeypatch.setitem(TARGETS, "sm_75", replace(TARGETS["sm_75"], model="tiny", sm_count=1, l2_bytes=1 << 20))
    monkeypatch.setattr(nvrtc, "_library", None)
    with cs.options(arch="sm_75"):
        engine = cs.load(saved, rebuild=False)
    assert engine.explain().launches
    assert not cache.exists()
    with pytest.raises(cs.ModelError, match="rebuild=False"):
        engine.prepare(noise(64, 3, 64, 64))
    with cs.options(arch="sm_80"), pytest.raises(cs.ModelError, match="built for sm_75"):
        cs.load(saved, rebuild=False)


def test_saving_again_without_a_gpu_loses_nothing(saved, tmp_path):
    cs.load(saved).save(tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == saved.read_bytes()


@pytest.mark.parametrize(
    ("name", "tolerance"), [("format-1.engine", 5e-3), ("format-1-int8.engine", 0.05), ("format-2.engine", 5e-3)]
)
def test_an_engine_of_a_released_format_still_opens(name, tolerance):
    assert_right(cs.load(Path(__file__).with_name(name))(X), X, tolerance)


def test_a_file_of_format_2_needs_no_compiler_in_any_later_build(monkeypatch):
    monkeypatch.setattr(nvrtc, "_library", None)
    with cs.options(arch="sm_75"):
        assert cs.load(Path(__file__).with_name("format-2.engine"), rebuild=False).explain().launches


def test_calibration_from_a_release_that_numbered_values_otherwise_still_applies():
    """That release split the pool's sum into two nodes. The second convolution reads the pool's unnamed result."""
    report = cs.load(Path(__file__).with_name("format-1-pooled.engine")).explain()
    assert (report.notes, [step.kind for step in report.steps].count("conv")) == ([], 2)


@pytest.mark.parametrize(("name", "arch"), [("format-1.engine", "sm_75"), ("format-1-int8.engine", "sm_90")])
def test_the_cubins_of_another_build_are_compiled_again_or_refused(name, arch):
    """Format 1 finds a cubin by its source, which every later build has changed."""
    with cs.options(arch=arch):
        with pytest.raises(cs.ModelError, match="needs compiling"):
            cs.load(Path(__file__).with_name(name), rebuild=False)
        engine = cs.load(Path(__file__).with_name(name))
    assert all(engine._programs.bundle.cubin(launch).startswith(b"\x7fELF") for launch in engine.explain().launches)


def test_a_traced_engine_keeps_its_structure_and_says_which_shapes_it_has(tmp_path):
    engine = cs.compile(lambda x: {"a": [x + 1], "b": 2}, X, shapes={"x": ("n", 3, 5, 7)})
    engine(X[:1])
    engine.save(tmp_path / "e")
    loaded = cs.load(tmp_path / "e")
    np.testing.assert_equal(loaded(X[:1]), {"a": [X[:1] + 1], "b": 2})
    with pytest.raises(cs.InvalidProblem, match="traced for x: 2x3x5x7 float32; x: 1x3x5x7"):
        loaded(noise(3, 3, 5, 7))


def test_a_failed_save_leaves_the_old_file(saved, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    engine, before = cs.load(saved), saved.read_bytes()
    monkeypatch.setattr(zipfile.ZipFile, "writestr", full)
    with pytest.raises(OSError, match=r"model\.engine"):
        engine.save(saved)
    assert (saved.read_bytes(), list(saved.parent.iterdir())) == (before, [saved])


def rewritten(path, change):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    index = json.loads(members["engine.json"])
    change(index)
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in (members | {"engine.json": json.dumps(index)}).items():
            archive.writestr(name, content)


def bomb(path):
    with (
        zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED, compresslevel=9) as archive,
        archive.open("zeros", "w") as member,
    ):
        for _ in range(260):
            member.write(bytes(1 << 20))


DAMAGE = {
    "cannot be read": Path.unlink,
    "not a whole.*zip": lambda path: path.write_bytes(path.read_bytes()[:-100]),
    "not a whole.*CRC": lambda path: path.write_bytes(
        path.read_bytes().replace(classifier().graph.initializer[1].raw_data, bytes(32))
    ),
    "not a whole": lambda path: path.write_bytes(classifier().SerializeToString()),
    "no convsmith engine": lambda path: torch.save({"w": torch.ones(1)}, path),
    f"format {FORMAT + 1}.*upgrade": lambda path: rewritten(path, lambda index: index.update(format=FORMAT + 1)),
    "reshape": lambda path: rewritten(path, lambda index: index["constants"][0].update(shape=[5])),
    "object": lambda path: rewritten(path, lambda index: index["constants"][0].update(dtype="object")),
    "cycle": lambda path: rewritten(path, lambda index: index["models"][0]["operations"][0].update(inputs=["p"])),
    "unpacks to": bomb,
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_or_foreign_file(saved, message):
    DAMAGE[message](saved)
    with pytest.raises(cs.ModelError, match=f"{re.escape(str(saved))}.*{message}"):
        cs.load(saved)
