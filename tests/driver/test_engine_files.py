"""A saved engine runs from its stored programs."""

import zipfile
from dataclasses import replace

import numpy as np
import pytest

import convsmith as cs
from convsmith.engine import compile as compiling
from convsmith.kernels.codegen import source
from convsmith.runtime import nvrtc
from convsmith.spec.target import TARGETS
from tests.driver.workloads import WITH_A_WORKSPACE, X, layer, network, on_the_cpu


@pytest.fixture
def saved(stand_in, tmp_path):
    engine = cs.compile(network, X, shapes={"x": (None, 6, 6, 64)})
    engine.save(tmp_path / "e")
    return tmp_path / "e", engine.explain()


def test_loading_runs_no_pass_and_generates_no_source(saved, monkeypatch):
    wanted = on_the_cpu(network, X)
    monkeypatch.setattr(compiling, "passes", None)
    monkeypatch.setattr(source, "_expanded", None)
    monkeypatch.setattr(nvrtc, "compile_source", None)
    engine = cs.load(saved[0], rebuild=False)
    np.testing.assert_array_equal(engine(X), wanted)
    assert engine.explain().as_dict() == saved[1].as_dict()
    assert [each.source for each in engine.explain().launches] == [each.source for each in saved[1].launches]
    assert len(engine.profile(X).steps) == len(saved[1].steps)


def test_it_outlives_an_edit_to_the_kernel_headers(saved, monkeypatch, tmp_path):
    monkeypatch.setattr(source, "_header", lambda name, real=source._header: real(name) + "// A new comment.\n")
    engine = cs.load(saved[0], rebuild=False)
    np.testing.assert_array_equal(engine(X), on_the_cpu(network, X))
    assert engine.check(X).ok
    engine.save(tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == saved[0].read_bytes()


def test_the_numbers_of_an_epilogue_are_stored(stand_in, tmp_path):
    def scaled(x):
        return layer(x, epilogue=lambda y: cs.clip(y, -3, 5)).max((1, 2)) * 0.25

    with cs.options(**WITH_A_WORKSPACE):
        cs.compile(scaled, X).save(tmp_path / "e")
    np.testing.assert_array_equal(cs.load(tmp_path / "e", rebuild=False)(X), on_the_cpu(scaled, X))


def test_options_that_the_saved_program_does_not_meet_plan_it_again(saved):
    with cs.options(family="mma"):
        assert cs.load(saved[0]).explain().launches[0].family == "mma"
        with pytest.raises(cs.ModelError, match="needs compiling"):
            cs.load(saved[0], rebuild=False)
    with cs.options(tune="quick"), pytest.raises(cs.ModelError, match="tuning needs compiling"):
        cs.load(saved[0], rebuild=False)


def test_a_gpu_with_fewer_sms_gets_grids_that_fit_it(no_gpu, monkeypatch, tmp_path):
    with cs.options(arch="sm_90"):
        cs.compile(layer, cs.symbol((64, 56, 56, 64), "float16")).save(tmp_path / "e")
        monkeypatch.setitem(TARGETS, "sm_90", replace(TARGETS["sm_90"], sm_count=114))
        (launch,) = cs.load(tmp_path / "e", rebuild=False).explain().launches
    assert launch.grid[0] % 114 == 0


def test_a_weight_that_packing_leaves_alone_is_stored_once(saved):
    with zipfile.ZipFile(saved[0]) as archive:
        large = [each.filename for each in archive.infolist() if each.file_size == 64 * 9 * 64 * 2]
    assert len(large) == 1


def test_maps_of_rank_5_are_encoded_and_saved(stand_in, tmp_path):
    x = np.random.default_rng(0).integers(-2, 3, (1, 5, 6, 7, 64)).astype("float16")
    w = np.random.default_rng(1).integers(-1, 2, (64, 3, 2, 2, 64)).astype("float16")

    def volume(x):
        return cs.conv3d(x, w, stride=2, padding=((2, 0), (1, 0), (0, 1)), layout="NDHWC")

    with cs.options(family="wgmma", config={"load": "im2col"}):
        cs.compile(volume, x).save(tmp_path / "e")
    np.testing.assert_array_equal(cs.load(tmp_path / "e", rebuild=False)(x), on_the_cpu(volume, x))
