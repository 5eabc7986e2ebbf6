"""Machines other than the one that convsmith was written on."""

import re
from dataclasses import replace
from inspect import signature

import numpy as np
import pytest
from cuda.bindings import driver as bindings

import convsmith as cs
from convsmith.runtime.driver_calls import DriverCalls, StatusCalls
from convsmith.runtime.gpu import gpu_at
from convsmith.spec.target import target_named
from tests.driver.workloads import X, layer, on_machines, on_the_cpu
from tests.stand_in.driver import Driver
from tests.stand_in.install import installed
from tests.stand_in.machines import CUDA_12_2, CUDA_12_8, HOPPER, ORIN, SPARK, THOR, TURING, WITHOUT_POOLS


@on_machines(TURING, WITHOUT_POOLS, CUDA_12_2, ORIN, SPARK, THOR)
def test_a_layer_runs_and_an_engine_is_saved_and_loaded(stand_in, tmp_path):
    np.testing.assert_array_equal(layer(X), on_the_cpu(layer, X))
    cs.compile(layer, X).save(tmp_path / "e")
    gpu_at.cache_clear()  # as in a new process
    np.testing.assert_array_equal(cs.load(tmp_path / "e", rebuild=False)(X), on_the_cpu(layer, X))
    assert len(stand_in.launches) >= 2


@pytest.mark.parametrize(("machine", "built_for", "jit"), [(SPARK, 120, False), (THOR, 100, True), (ORIN, 87, False)])
def test_a_gpu_newer_than_nvrtc_gets_an_older_cubin_or_ptx(stand_in, built_for, jit, cache):
    layer(X)
    assert (stand_in.launches[0].function.image.built_for, "cuLinkComplete" in stand_in.calls) == (built_for, jit)


def test_an_older_architectures_build_goes_through_ptx(stand_in):
    with cs.options(arch="sm_75"):
        np.testing.assert_array_equal(layer(X), on_the_cpu(layer, X))
    assert stand_in.launches[0].function.image.built_for == 75


@on_machines(ORIN, THOR)
def test_a_jetson_is_described_alike_with_and_without_it(stand_in, machine):
    limits = ("shared_bytes_per_sm", "shared_bytes_per_block", "threads_per_sm", "blocks_per_sm")
    table, found = target_named(f"sm_{machine.capability}"), gpu_at(0).target
    assert [getattr(table, name) for name in limits] == [getattr(found, name) for name in limits]


def test_an_engine_of_cuda_13_is_rebuilt_or_refused_on_a_driver_for_12(tmp_path):
    with installed(HOPPER):
        cs.compile(layer, X).save(tmp_path / "e")
    with installed(CUDA_12_8) as stand_in:
        with pytest.raises(cs.ModelError, match=r"NVRTC 13\.0.*only CUDA 12\.8.*rebuild=True"):
            cs.load(tmp_path / "e", rebuild=False)
        np.testing.assert_array_equal(cs.load(tmp_path / "e")(X), on_the_cpu(layer, X))
        assert stand_in.launches[0].function.image.cuda == 12080


@pytest.mark.parametrize(
    ("machine", "error", "message"),
    [
        (replace(CUDA_12_8, nvrtc=(12, 6)), cs.CompileError, r"NVRTC is version 12\.6.*needs 12\.8"),
        (replace(CUDA_12_8, nvrtc=(13, 0)), cs.DeviceError, r"CUDA 12\.8.*NVRTC 13\.0.*'cu12' extra"),
        (replace(CUDA_12_8, bindings=13000), cs.DeviceError, r"CUDA 12\.8.*cuda-bindings needs 13.*'cu12' extra"),
        (replace(TURING, name="GTX 1080", capability=61), cs.DeviceError, r"GTX 1080\) is sm_61.*needs sm_75"),
    ],
    ids=["old NVRTC", "new NVRTC", "new bindings", "old GPU"],
)
def test_a_machine_that_cannot_work_says_why(stand_in, error, message):
    with pytest.raises(error, match=message):
        layer(X)


@on_machines(replace(HOPPER, gpus=2))
def test_a_gpu_is_chosen_by_its_number(stand_in):
    with cs.options(device="cuda:1"):
        assert cs.explain(cs.conv2d, X, X, layout="NHWC").device == "cuda:1"
    with cs.options(device="cuda:2"), pytest.raises(cs.DeviceError, match="numbered 0 to 1"):
        layer(X)


@pytest.mark.parametrize("calls", [DriverCalls, StatusCalls])
def test_each_declared_call_is_one_of_cuda_bindings_and_of_the_stand_in(calls):
    for name, declared in ((name, member) for name, member in vars(calls).items() if name.startswith("cu")):
        is_renamed = name == "cuGraphAddDependencies" and bindings.CUDA_VERSION < 13000
        heading = getattr(bindings, name + "_v2" * is_renamed).__doc__.splitlines()[0]
        listed = re.sub(r"\[.*?\]+", "", heading.partition("(")[2].rpartition(")")[0])
        arguments = list(signature(declared).parameters)
        assert len(arguments) - 1 == (listed.count(",") + 1 if listed else 0), heading
        signature(getattr(Driver, name)).bind(*arguments)
