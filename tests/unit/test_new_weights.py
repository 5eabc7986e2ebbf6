"""`Engine.update_weights`, on the CPU. tests/driver has what is particular to a GPU."""

import numpy as np
import pytest
import torch
from onnx import numpy_helper
from torch import nn

import convsmith as cs
from tests.models import classifier, noise

X = torch.from_numpy(noise(2, 3, 8, 8))


class Net(nn.Module):
    """It has a folded norm, tied and parametrized weights, one of a single element, and one that it never uses."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.first, self.norm, self.act = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.PReLU(init=seed / 10)
        self.second, self.tied, self.idle = (nn.Conv2d(8, 8, 1) for _ in range(3))
        self.last, self.tied.weight = nn.utils.parametrizations.weight_norm(nn.Conv2d(8, 4, 1)), self.second.weight
        self.norm.running_var.uniform_(0.5, 2)
        self.eval().requires_grad_(False)

    def forward(self, x):
        return self.last(self.tied(self.second(self.act(self.norm(self.first(x)))).relu()))


def agree(engine, module, x=X):
    torch.testing.assert_close(engine(x), module(x), rtol=1e-4, atol=1e-5)


@pytest.fixture
def engine(no_gpu):
    return cs.compile(Net(1), X, shapes={"x": (None, 3, 8, 8)})


def test_a_state_dict_serves_old_and_new_shapes_and_is_copied(engine):
    agree(engine, Net(1))
    engine.update_weights(state := Net(2).state_dict())
    state["first.weight"].zero_()
    agree(engine, Net(2))
    agree(engine, Net(2), X[:1])


def test_some_weights_at_a_time_and_in_another_float_type(engine):
    wanted = Net(1)
    for name in ("tied.weight", "second.weight", "norm.running_mean"):
        wanted.state_dict()[name].add_(0.25)
        engine.update_weights({name: wanted.state_dict()[name].double().numpy()})
    agree(engine, wanted)
    agree(engine, wanted, X[:1])


def test_it_works_after_load_and_is_saved(engine, tmp_path):
    engine(X[:1])
    engine.save(tmp_path / "old")
    (loaded := cs.load(tmp_path / "old")).update_weights(Net(2).state_dict())
    loaded.save(tmp_path / "new")
    for each in (loaded, cs.load(tmp_path / "new")):
        agree(each, Net(2))
        agree(each, Net(2), X[:1])


def test_the_cpu_does_not_pass_on_programs_that_hold_the_old_weights(no_gpu, tmp_path):
    with cs.options(arch="sm_80", device="emulator"):
        cs.compile(nn.Conv2d(3, 4, 1).eval(), X).save(tmp_path / "old")
    (loaded := cs.load(tmp_path / "old")).update_weights({"bias": np.full(4, 1234.5, "float32")})
    loaded.save(tmp_path / "new")
    assert not (tmp_path / "new").read_bytes()[-24:].startswith(b"CSMITHPT")


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"frist.bias": torch.ones(8)}, r"no weight named 'frist.bias'; the nearest are \['first.bias'"),
        ({"first.bias": torch.ones(1, 8)}, r"'first.bias' has shape \(1, 8\), but the model's has \(8,\)"),
        ({"idle.bias": torch.ones(9)}, "'idle.bias' has shape"),
        ({"first.bias": torch.ones(8, dtype=torch.int64)}, "has type int64, but the model's has float32"),
        ({"first.bias": [1.0] * 8}, "the weight 'first.bias'"),
        ({"tied.weight": torch.ones(8, 8, 1, 1)}, "'second.weight' and 'tied.weight' are one in the model"),
        ({3: torch.ones(8)}, "must map names to arrays"),
    ],
)
def test_an_error_changes_nothing(engine, wrong, message):
    with pytest.raises(cs.InvalidProblem, match=message):
        engine.update_weights(Net(2).state_dict() | wrong)
    agree(engine, Net(1))
    agree(engine, Net(1), X[:1])


@pytest.mark.parametrize(("name", "cause"), [("scale", "PyTorch applied aten.lgamma"), ("shift", "a broadcast")])
def test_a_weight_whose_values_the_trace_used_may_be_given_but_not_changed(no_gpu, name, cause):
    class Special(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("scale", torch.rand(8) + 1)
            self.register_buffer("shift", torch.rand(1).expand(8))

        def forward(self, x):
            return x * (self.scale * 2).lgamma() + self.shift

    engine = cs.compile(module := Special().eval(), X)
    engine.update_weights(module.state_dict())
    with pytest.raises(cs.Unsupported, match=f"'{name}' cannot change, since .*{cause}"):
        engine.update_weights({name: torch.ones(8)})
    agree(engine, module)


@pytest.mark.parametrize("dtype", ["float16", "int8"])
def test_an_onnx_engine_is_as_one_compiled_with_the_new_weights(no_gpu, dtype):
    def compiled():
        return cs.compile(model, x, dtype=dtype, calibration=[x] if dtype == "int8" else None)

    model, x = classifier(), X.numpy()
    before, last = (engine := compiled())(x), next(each for each in model.graph.initializer if each.name == "m")
    last.CopyFrom(numpy_helper.from_array(-numpy_helper.to_array(last), "m"))  # which leaves the ranges as they are
    engine.update_weights({"m": numpy_helper.to_array(last)})
    np.testing.assert_equal(engine(x), compiled()(x))
    assert not np.array_equal(engine(x)[0], before[0])


def test_a_function_has_no_names_for_its_weights(no_gpu):
    with pytest.raises(cs.InvalidProblem, match="only those of ONNX models and modules have names"):
        cs.compile(lambda x: x * np.ones(8, "float32"), X).update_weights({"constant": np.ones(8, "float32")})
