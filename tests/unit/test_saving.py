"""Saving onto links, private files, pipes and a model's own data; and a save that is killed."""

import os
import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import convsmith as cs
from tests.models import classifier, noise

pytestmark = pytest.mark.usefixtures("no_gpu")
X = noise(2, 3)


@pytest.fixture
def engine():
    return cs.compile(lambda x: x + 1, X)


def assert_whole(path):
    np.testing.assert_array_equal(cs.load(path)(X), X + 1)


def test_damage_to_a_large_weight_is_found(tmp_path):
    weight, path = np.random.default_rng(0).random((256, 256, 1, 1), "f"), tmp_path / "e"
    cs.compile(lambda x: cs.conv2d(x, weight), x := np.ones((1, 256, 1, 1), "f")).save(path)
    np.testing.assert_allclose(cs.load(path)(x).ravel(), weight.sum(1).ravel(), rtol=1e-5)
    content = bytearray(path.read_bytes())
    content[content.index(weight.tobytes()[-16:])] ^= 1
    path.write_bytes(content)
    with pytest.raises(cs.ModelError, match="CRC"):
        cs.load(path)


def test_a_links_target_is_written(engine, tmp_path):
    (link := tmp_path / "latest").symlink_to("v2.engine")
    engine.save(link)
    assert link.is_symlink()
    assert_whole(tmp_path / "v2.engine")


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_a_file_keeps_its_mode(engine, tmp_path, mode):
    (path := tmp_path / "e").touch()
    path.chmod(mode)
    engine.save(path)
    assert stat.S_IMODE(path.stat().st_mode) == mode


def test_a_pipe_is_written_to(engine, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with ThreadPoolExecutor() as pool, subprocess.Popen(["timeout", "20", "cat", pipe], stdout=subprocess.PIPE) as cat:
        received = pool.submit(cat.stdout.read)
        engine.save(pipe)
        (tmp_path / "e").write_bytes(received.result())
    assert pipe.is_fifo()
    assert_whole(tmp_path / "e")


def test_the_next_save_removes_what_a_killed_one_left(engine, tmp_path):
    engine.save(path := tmp_path / "e")
    script = (
        "import os, sys, convsmith as cs; os.fsync = lambda _: os.kill(os.getpid(), 9)\n"
        "with cs.options(device='cpu'): cs.load(sys.argv[1]).save(sys.argv[1])"
    )
    killed = subprocess.run(
        [sys.executable, "-c", script, path], env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    )
    assert (killed.returncode, len(list(tmp_path.iterdir()))) == (-signal.SIGKILL, 2)
    assert_whole(path)
    engine.save(path)
    assert list(tmp_path.iterdir()) == [path]


def test_a_save_leaves_another_that_is_under_way_alone(engine, tmp_path, monkeypatch):
    def save_meanwhile(_):
        monkeypatch.undo()
        other.save(tmp_path / "second")

    other = cs.compile(lambda x: x + 1, X)
    monkeypatch.setattr(os, "fsync", save_meanwhile)
    engine.save(tmp_path / "first")
    assert_whole(tmp_path / "first")
    assert_whole(tmp_path / "second")


@pytest.mark.parametrize("name", ["m.onnx", "m.data"])
def test_an_engine_never_replaces_its_model(tmp_path, name):
    onnx.save(classifier(), tmp_path / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    before = (tmp_path / name).read_bytes()
    with pytest.raises(cs.InvalidProblem, match="would replace the input"):
        cs.compile(tmp_path / "m.onnx").save(tmp_path / name)
    assert (tmp_path / name).read_bytes() == before
