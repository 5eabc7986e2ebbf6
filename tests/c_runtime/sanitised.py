"""The C runtime on the stand-in driver. test_runtime.py runs these, in a process that it has prepared for them."""

import ctypes
import os
import struct
import zlib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import convsmith as cs
from convsmith.engine.serialize import table
from convsmith.program.program import Program
from convsmith.spec.dtype import DType
from convsmith.spec.sizes import Size
from convsmith.spec.tensor import TensorSpec
from convsmith.spec.terms import Range
from tests.c_runtime.interface import Failure, Runtime
from tests.driver.conftest import machine, stream  # noqa: F401
from tests.driver.workloads import WITH_A_WORKSPACE, WITH_CLUSTERS, X, network, on_machines, on_the_cpu
from tests.models import noise, onnx_model
from tests.stand_in import library, machines
from tests.stand_in.arrays import DeviceArray, captured, new_stream, synchronise, values_of
from tests.stand_in.install import installed
from tests.stand_in.order import require

# ruff: noqa: F811

os.environ.pop("LD_PRELOAD")  # the compilers that the emulator starts do not need it
runtime = Runtime("libruntime.so")
TYPES = {"float32": {}, "float16": {"dtype": "float16"}, "int8": {"dtype": "int8", "calibration": [noise(2, 3, 8, 8)]}}


def classifier():
    nodes = "c = Conv(x, w, b)  r = Relu(c)  p = GlobalAveragePool(r)  f = Flatten(p)  y = Gemm(f, m)"
    return onnx_model(f"(float[n, 3, h, w] x) => (float[n, 6] y) {{ {nodes} }}", w=(8, 3, 3, 3), b=(8,), m=(8, 6))


@pytest.fixture
def stand_in(machine):
    with installed(replace(machine, memory_bytes=1 << 24)) as driver, library.serving(driver):
        yield driver


@pytest.fixture
def file(stand_in, tmp_path):
    cs.compile(network, X).save(tmp_path / "e")
    return tmp_path / "e"


@contextmanager
def opened(path, contexts=1):
    engine, made = runtime.load(path), []
    try:
        made += (runtime.create_context(engine) for _ in range(contexts))
        yield made if contexts > 1 else made[0]
    finally:
        runtime.destroy(engine, *made)


def arrays_for(context, x):
    output = runtime.get(context, "output")
    return DeviceArray(x), DeviceArray(np.zeros(output.shape, output.type.decode()))


def result(context, x, stream):
    source, destination = arrays_for(context, x)
    runtime.run(context, [source.address], [destination.address], stream)
    return values_of(destination, stream)


def holdings(stand_in):
    return stand_in.used_bytes, stand_in.retained_contexts, len(stand_in.live(object))


@on_machines(machines.HOPPER, machines.CUDA_12_2, machines.TURING)
def test_it_makes_the_launches_that_python_makes(stand_in, stream, file):
    def launches():
        made, stand_in.launches = stand_in.launches, []
        return [(each.function.name, each.geometry, len(each.parameters)) for each in made]

    np.testing.assert_array_equal(cs.load(file)(X), wanted := on_the_cpu(network, X))
    by_python = launches()
    with opened(file) as context:
        np.testing.assert_array_equal(result(context, X, stream), wanted)
    assert launches() == by_python


@pytest.mark.parametrize(
    "options", [WITH_A_WORKSPACE, WITH_CLUSTERS, {"family": "wgmma", "config": {"load": "im2col"}}], ids=str
)
def test_new_addresses_update_one_graph(stand_in, stream, tmp_path, options):
    with cs.options(**options):
        cs.compile(lambda x: cs.conv2d(x, np.ones((64, 3, 3, 64), "float16"), layout="NHWC"), X).save(tmp_path / "e")
    engine, inputs = cs.load(tmp_path / "e"), (X, -X)
    wanted = list(map(engine, inputs))
    stand_in.calls.clear()
    with opened(tmp_path / "e") as context:
        np.testing.assert_array_equal([result(context, x, stream) for x in inputs], wanted)
    assert stand_in.calls["cuGraphInstantiate"] == 1


@pytest.mark.parametrize("types", TYPES)
def test_each_saved_shape_gives_the_bits_that_python_gives(stand_in, stream, tmp_path, types):
    inputs = noise(2, 3, 8, 8), noise(1, 3, 9, 12)
    engine = cs.compile(classifier(), inputs[0], **TYPES[types])
    wanted = list(map(engine, inputs))
    engine.save(tmp_path / "e")
    with opened(tmp_path / "e") as context:
        for index in (1, 0, 1):
            runtime.set_shapes(context, inputs[index].shape)
            np.testing.assert_array_equal(result(context, inputs[index], stream), wanted[index], strict=True)
        with pytest.raises(Failure, match=r"BAD_ARGUMENT.* It has x \(2, 3, 8, 8\); x \(1, 3, 9, 12\)"):
            runtime.set_shapes(context, (2, 3, 8, 9))
        with pytest.raises(Failure, match="no program for these shapes and strides"):
            runtime.set_shapes(context, (2, 3, 8, 8), strides=(192, 1, 24, 3))
        x = runtime.get(context, "input")
        assert (x.name, x.type, x.element_bytes, x.shape, x.size_bytes) == (b"x", b"float32", 4, (1, 3, 9, 12), 1296)


def test_contexts_share_the_weights_and_run_on_threads_and_streams_of_their_own(stand_in, file):
    def work(context, x):
        return [result(context, x, each) for each in (new_stream(), new_stream())]  # the second must wait for the first

    stand_in.calls.clear()
    with opened(file, contexts=2) as contexts, ThreadPoolExecutor(2) as pool:
        assert stand_in.calls["cuMemAlloc"] == 3
        got = list(pool.map(work, contexts, (X, -X)))
    np.testing.assert_array_equal(got, [[on_the_cpu(network, x)] * 2 for x in (X, -X)])


def test_one_context_on_two_streams_takes_turns_and_is_waited_for(stand_in, file):
    with opened(file) as context:
        pairs = [arrays_for(context, x) for x in (X, -X)]
        for source, destination in pairs:
            runtime.run(context, [source.address], [destination.address], new_stream())
    np.testing.assert_array_equal(values_of(pairs[1][1]), on_the_cpu(network, -X))


@on_machines(machines.HOPPER, machines.CUDA_12_2)
def test_a_run_can_be_captured(stand_in, stream, tmp_path):
    with cs.options(**WITH_CLUSTERS):
        cs.compile(layer := lambda x: cs.conv2d(x, np.ones((64, 3, 3, 64), "float16"), layout="NHWC"), X).save(
            tmp_path / "e"
        )
    with opened(tmp_path / "e") as context:
        source, destination = arrays_for(context, X)
        with captured(stream) as graph:
            runtime.run(context, [source.address], [destination.address], stream)
        assert not stand_in.launches
        graph.replay()
        synchronise()
    np.testing.assert_array_equal(values_of(destination), on_the_cpu(layer, X))


def test_everything_is_given_back(stand_in, stream, file):
    source, destination = DeviceArray(X), DeviceArray(on_the_cpu(network, X))
    before = holdings(stand_in)
    with opened(file) as context:
        runtime.run(context, [source.address], [destination.address], stream)
    assert holdings(stand_in) == before


def test_a_failure_of_any_driver_call_is_reported_and_leaks_nothing(stand_in, stream, file, monkeypatch):
    def session():
        with opened(file) as context:
            runtime.run(context, [source.address], [destination.address], stream)

    source, destination = DeviceArray(X), DeviceArray(on_the_cpu(network, X))
    monkeypatch.setattr(stand_in, "_run", lambda *_: None)
    stand_in.calls.clear()
    session()
    # These fail only if the context is lost, and then nothing can be given back.
    others = ("Destroy", "Free", "Unload", "Release", "Current", "Synchronize")
    names, before = [name for name in stand_in.calls if not name.endswith(others)], holdings(stand_in)
    assert len(names) > 20
    for name in names:
        with monkeypatch.context() as patch:
            patch.setattr(stand_in, name, lambda *_: require(False, "OUT_OF_MEMORY"))
            with pytest.raises(Failure, match=f"OUT_OF_MEMORY: {name}.* failed with CUDA_ERROR_OUT_OF_MEMORY"):
                session()
        synchronise()
        assert holdings(stand_in) == before, name


def test_bad_arguments_launch_nothing(stand_in, stream, file):
    with opened(file) as context:
        x, y = (each.address for each in arrays_for(context, X))
        for inputs, outputs, message in [
            (None, [y], "inputs or outputs is NULL"),
            ([0], [y], "address of x is NULL"),
            ([x + 2], [y], "not a multiple of 16"),
            ([x], [x], "has the address of another"),
        ]:
            with pytest.raises(Failure, match=f"BAD_ARGUMENT: .*{message}"):
                runtime.run(context, inputs, outputs, stream)
        for index in (-1, 1):
            with pytest.raises(Failure, match="no tensor of that index"):
                runtime.get(context, "output", index)
    with pytest.raises(Failure, match="an argument is NULL"):
        runtime.run(None, [x], [y], stream)
    with pytest.raises(Failure, match="gpu is 1, and there are 1"):
        runtime.load(file, gpu=1)
    assert not stand_in.launches


def test_the_wrong_machine_is_named(stand_in, file):
    for other, message in [
        (machines.TURING, "WRONG_GPU: the engine was built for sm_90, and this GPU is sm_75"),
        (replace(machines.HOPPER, driver=11080), "DRIVER_ERROR: the NVIDIA driver is older than CUDA 12"),
        (replace(machines.HOPPER, gpus=0), "DRIVER_ERROR: cuInit failed with CUDA_ERROR_NO_DEVICE"),
    ]:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(stand_in, "machine", other)
            with pytest.raises(Failure, match=message):
                runtime.load(file)


def table_of(content):
    offset, size_bytes = struct.unpack("<2q", content[-16:])
    return np.frombuffer(content, "<i8", size_bytes // 8, offset)


def test_files_that_it_cannot_run_say_why(stand_in, file, tmp_path):
    table_of(later := bytearray(file.read_bytes()))[1] += 1
    (tmp_path / "later").write_bytes(later)
    with cs.options(device="cpu"):
        cs.compile(network, X).save(tmp_path / "cpu")
    reshaping = onnx_model("(float[6] x, int64[2] shape) => (float[a, b] y) { r = Reshape(x, shape)  y = Relu(r) }")
    cs.compile(reshaping, noise(6), np.array([2, 3])).save(tmp_path / "values")
    for path, message in [
        (tmp_path / "missing", "missing cannot be opened"),
        (tmp_path, "cannot be"),
        (tmp_path / "later", "of a later format"),
        (tmp_path / "cpu", "holds no programs for a GPU"),
        (Path(__file__), "not a whole engine file"),
        (tmp_path / "values", "decide its shapes"),
    ]:
        with pytest.raises(Failure, match=f"BAD_FILE: .*{message}"):
            runtime.load(path)


def test_a_file_that_went_through_a_pipe_runs(stand_in, stream, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with ThreadPoolExecutor() as pool:
        content = pool.submit((tmp_path / "pipe").read_bytes)
        cs.compile(network, X).save(tmp_path / "pipe")
    (tmp_path / "e").write_bytes(content.result())
    with opened(tmp_path / "e") as context:
        np.testing.assert_array_equal(result(context, X, stream), on_the_cpu(network, X))


def test_a_damaged_file_is_refused_unless_the_damage_is_in_a_part_that_is_not_read(stand_in, stream, file):
    sound, random, outcomes = file.read_bytes(), np.random.default_rng(0), Counter()
    wanted, last_bytes = on_the_cpu(network, X), 8 * len(table_of(sound)) + 2000
    for trial in range(150):
        content = bytearray(sound)
        at = random.integers(len(content) - (last_bytes if trial % 2 else len(content)), len(content))
        content[at] ^= 1 << random.integers(8)
        file.write_bytes(content[:at] if trial % 10 == 0 else content)
        try:
            with opened(file) as context:
                if outcomes["OK"] < 4:  # a run takes much longer than a load
                    np.testing.assert_array_equal(result(context, X, stream), wanted)
            outcomes["OK"] += 1
        except Failure as failure:
            outcomes[str(failure).partition(":")[0]] += 1
    assert set(outcomes) == {"OK", "BAD_FILE"}
    assert outcomes["BAD_FILE"] > 100


def test_no_table_makes_the_loader_leave_its_memory_even_with_a_right_checksum(stand_in, stream, file, monkeypatch):
    sound, random, outcomes = file.read_bytes(), np.random.default_rng(0), Counter()
    source, destination = DeviceArray(X), DeviceArray(on_the_cpu(network, X))
    monkeypatch.setattr(stand_in, "_run", lambda *_: None)  # a kernel trusts its parameters
    stand_in.excuse_findings()
    for _ in range(200):
        words = table_of(content := bytearray(sound))
        for at in random.integers(2, len(words) - 1, 2):
            words[at] = random.choice([-1, 0, 1, 5, 4096, 2**31, 2**63 - 1, -(2**63), words[at] ^ 1])
        words[-1] = zlib.crc32(words[:-1])
        file.write_bytes(content)
        with suppress(Failure), opened(file) as context:
            outcomes["loaded"] += 1
            runtime.set_shapes(context, X.shape)
            runtime.run(context, [source.address], [destination.address], stream)
            outcomes["ran"] += 1
    assert 0 < outcomes["ran"] < outcomes["loaded"] < 200


def test_the_shapes_of_a_program_with_a_range_are_evaluated(stand_in, tmp_path):
    values, float16 = Range("n", 2, 20, 3, 8), DType.float16
    n = Size.within(values)
    shapes = (n, 3), ((n - 9) // 2 + 7, n * n + 1)
    program = Program(tuple(TensorSpec.dense(shape, float16) for shape in shapes), (1,), (), n * 256)
    content = table.encode(90, [], [table.Entry(program, "xy", [values])], None, {})
    (tmp_path / "e").write_bytes(content + table.MAGIC + struct.pack("<2q", 0, len(content)))
    with opened(tmp_path / "e") as context:
        for size in (2, 8, 20):
            runtime.set_shapes(context, (size, 3))
            assert runtime.get(context, "output").shape == ((size - 9) // 2 + 7, size * size + 1)
        for size in (-1, 3, 23):
            with pytest.raises(Failure, match=r"It has x \(2 to 20 by 3, 3\)"):
                runtime.set_shapes(context, (size, 3))


@pytest.mark.parametrize("types", TYPES.values(), ids=TYPES)
def test_an_engine_with_ranges_gives_the_bits_that_python_gives(stand_in, stream, tmp_path, types):
    shape = (cs.Dim("n", max=3), 3, cs.Dim("h", min=6, max=10, step=2), 8)
    (engine := cs.compile(classifier(), shapes={"x": shape}, **types)).save(tmp_path / "e")
    with opened(tmp_path / "e") as context:
        for x in (noise(1, 3, 6, 8), noise(3, 3, 10, 8), noise(2, 3, 8, 8)):
            runtime.set_shapes(context, x.shape)
            np.testing.assert_array_equal(result(context, x, stream), engine(x))


def test_the_example_classifies_a_picture(stand_in, tmp_path, capfd):
    picture = np.random.default_rng(0).integers(0, 256, (9, 12, 3), np.uint8)
    picture.tofile(tmp_path / "picture.rgb")
    x = (picture / np.float32(255) - np.float32([0.485, 0.456, 0.406])) / np.float32([0.229, 0.224, 0.225])
    x = x.transpose(2, 0, 1)[None].copy()
    (engine := cs.compile(classifier(), x)).save(tmp_path / "e")
    arguments = (ctypes.c_char_p * 3)(b"classify", bytes(tmp_path / "e"), bytes(tmp_path / "picture.rgb"))
    assert ctypes.CDLL("classify.so").main(3, arguments) == 0
    ctypes.CDLL(None).fflush(None)
    assert capfd.readouterr().out == f"class {engine(x).argmax()}, with the score {engine(x).max():.9g}\n"
