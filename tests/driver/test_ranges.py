"""An engine with ranges, on the launch path of a GPU."""

import numpy as np
import pytest
from onnx import numpy_helper

import convsmith as cs
from convsmith.engine import program_cache
from convsmith.kernels.codegen import source
from convsmith.runtime import nvrtc
from tests.driver.workloads import on_machines
from tests.models import classifier, noise
from tests.stand_in import machines
from tests.stand_in.arrays import DeviceArray, captured, values_of

SHAPES = {"image": (cs.Dim("batch", max=3), 3, cs.Dim("height", min=4, max=9), 6)}
INPUTS = [noise(n, 3, height, 6) for n, height in ((1, 4), (3, 9), (2, 5), (1, 8))]


def agree(got, x, model=None):
    with cs.options(device="cpu"):
        np.testing.assert_allclose(got, cs.compile(model or classifier())(x)[0], rtol=1e-4, atol=1e-5)


@on_machines(machines.HOPPER, machines.TURING)
def test_a_loaded_engine_compiles_plans_loads_and_allocates_nothing_at_a_call(stand_in, stream, tmp_path, monkeypatch):
    cs.compile(classifier(), shapes=SHAPES).save(tmp_path / "e")
    arrays = [(DeviceArray(x), DeviceArray(np.zeros((len(x), 6), "float32"))) for x in INPUTS]
    features = [DeviceArray(np.zeros((len(x), 8, *x.shape[2:]), "float32")) for x in INPUTS]
    with monkeypatch.context() as patch, cs.options(stream=stream):
        for module, name in ((nvrtc, "compile_source"), (program_cache, "compile_network"), (source, "assemble")):
            patch.setattr(module, name, None)
        engine = cs.load(tmp_path / "e", rebuild=False)
        stand_in.calls.clear()
        for (x, scores), further in zip(arrays, features, strict=True):
            engine(x, out=[scores, further])
    assert not stand_in.calls.keys() & {"cuMemAlloc", "cuMemAllocAsync", "cuModuleLoadData"}
    assert len(engine.shapes) > 1
    for x, (_, scores) in zip(INPUTS, arrays, strict=True):
        agree(values_of(scores, stream), x)


def test_a_shape_gets_a_graph_only_when_it_comes_again(stand_in):
    engine, instantiated = cs.compile(classifier(), shapes=SHAPES), []
    stand_in.calls.clear()
    for x in (INPUTS[2], -INPUTS[2], 2 * INPUTS[2]):
        agree(engine(x)[0], x)
        instantiated.append(stand_in.calls["cuGraphInstantiate"])
    assert instantiated == [0, 1, 1]


def test_one_that_was_built_on_the_cpu_gets_classes_for_the_gpu(stand_in, tmp_path):
    with cs.options(device="cpu"):
        cs.compile(classifier(), shapes=SHAPES).save(tmp_path / "e")
    engine = cs.load(tmp_path / "e")
    assert engine.shapes == cs.compile(classifier(), shapes=SHAPES).shapes
    agree(engine(INPUTS[2])[0], INPUTS[2])


@pytest.mark.parametrize("is_loaded", [False, True])
def test_new_weights_reach_every_class_and_a_captured_graph(stand_in, stream, tmp_path, is_loaded):
    (engine := cs.compile(model := classifier(), shapes=SHAPES)).save(tmp_path / "e")
    engine = cs.load(tmp_path / "e") if is_loaded else engine
    x, outs = DeviceArray(INPUTS[0]), [DeviceArray(np.zeros_like(each)) for each in engine(INPUTS[0])]
    with cs.options(stream=stream), captured(stream) as graph:
        engine(x, out=outs)
    weight = model.graph.initializer[0]
    weight.CopyFrom(numpy_helper.from_array(new := -numpy_helper.to_array(weight), weight.name))
    engine.update_weights({weight.name: new})
    graph.replay()
    agree(values_of(outs[0], stream), INPUTS[0], model)
    engine.save(tmp_path / "e")
    for each in (engine, cs.load(tmp_path / "e", rebuild=False)):
        agree(each(INPUTS[1])[0], INPUTS[1], model)


def test_a_class_is_tuned_at_its_typical_sizes(stand_in, cache):
    with cs.options(tune="quick"):
        engine = cs.compile(classifier(), shapes={"image": (cs.Dim("batch", min=2, max=3), 3, 4, 6)})
    assert stand_in.calls["cuEventElapsedTime"]
    agree(engine(x := noise(3, 3, 4, 6))[0], x)
