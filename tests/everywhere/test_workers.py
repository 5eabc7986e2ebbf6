"""Engines and operators in other processes: pickled, forked, and under Ray Data."""

import copy
import multiprocessing
import os
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

import convsmith as cs
from tests.models import classifier, noise
from tests.places import CPU, GPUS, on

X = noise(2, 3, 5, 7)


@on([CPU, GPUS[-1]])
def test_an_engine_runs_in_a_spawned_worker(place):
    with place.options():
        engine = cs.compile(classifier())
    wanted = engine(X)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        np.testing.assert_equal(pool.submit(engine, X).result(), wanted)
        assert pool.submit(getattr, engine, "device").result() == engine.device
        assert pool.submit(engine, noise(1, 3, 9, 4)).result()[1].shape == (1, 8, 9, 4)


@pytest.mark.usefixtures("no_gpu")
def test_an_engine_binds_at_its_first_use():
    engine = cs.compile(classifier())
    arrived = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(engine))))
    with cs.options(device="emulator", arch="sm_75"):
        assert (isinstance(arrived, cs.Engine), arrived.device) == (True, "emulator")
    assert arrived.inputs == engine.inputs
    assert copy.deepcopy(arrived).device == "emulator"
    np.testing.assert_equal(copy.deepcopy(engine)(X), engine(X))


@pytest.mark.usefixtures("no_gpu")
def test_an_engine_for_a_gpu_takes_the_cpu_only_if_asked():
    with cs.options(arch="sm_80"):
        arrived = pickle.loads(pickle.dumps(cs.compile(classifier())))
    with pytest.raises(cs.DeviceError, match="no GPU can be used"):
        arrived(X)
    with cs.options(device="cpu"):
        np.testing.assert_equal(arrived(X), cs.compile(classifier())(X))


@pytest.mark.gpu
def test_an_engine_for_another_gpu_binds_to_this_one():
    with cs.options(arch="sm_120"):
        engine = cs.compile(classifier(), shapes={"image": X.shape})
    arrived = pickle.loads(pickle.dumps(engine))
    np.testing.assert_equal(arrived(X), cs.compile(classifier())(X))
    assert arrived.device == "cuda:0"


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_that_is_forked_while_another_thread_builds():
    with CPU.options():
        engine = cs.compile(classifier())
    building, forked = threading.Event(), threading.Event()

    def build_slowly():
        with engine._programs.lock():
            building.set()
            forked.wait()

    threading.Thread(target=build_slowly).start()
    building.wait()
    child = multiprocessing.get_context("fork").Process(target=engine, args=(X,), daemon=True)
    child.start()
    forked.set()
    child.join(30)
    assert child.exitcode == 0


def test_the_ray_example(tmp_path):
    onnx.save(classifier("n, 3, 16, 16"), tmp_path / "model.onnx")
    (folder := tmp_path / "photos").mkdir()
    (folder / "labels.txt").write_text("no picture")
    colours = np.random.default_rng(0).integers(0, 256, (11, 3))
    for number, colour in enumerate(colours):
        Image.new("RGB", (20 + number, 30), tuple(colour)).save(folder / f"{number:02}.png")
    example = Path(__file__).parents[2] / "examples" / "classify_with_ray.py"
    environment = {"PYTHONPATH": os.pathsep.join(sys.path), "CUDA_VISIBLE_DEVICES": "", "RAY_ADDRESS": "local"}
    done = subprocess.run(
        [sys.executable, example, tmp_path / "model.onnx", folder, tmp_path / "classes.csv", "--batch", "4"],
        env=os.environ | environment | {"RAY_USAGE_STATS_ENABLED": "0"},
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert done.returncode == 0, done.stderr[-3000:]

    pixels = (colours / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    with CPU.options():
        scores = cs.compile(classifier())(np.tile(pixels[..., None, None], (16, 16)).astype(np.float32))[0]
    rows = [line.split(",") for line in (tmp_path / "classes.csv").read_text().splitlines()[1:]]
    assert [(Path(row[0]).name, int(row[1])) for row in rows] == [
        (f"{number:02}.png", best) for number, best in enumerate(scores.argmax(1))
    ]
    assert {row[2] for row in rows} == {"cpu"}
