"""What a module or a function keeps between calls, and what tracing does to it."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import convsmith as cs
from tests.models import noise

pytestmark = pytest.mark.usefixtures("no_gpu")
X = torch.from_numpy(noise(2, 4))
OPEN = {"x": (None, 4)}


class Stateful(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.state, self.history, self.holder = step, torch.zeros(4), [], SimpleNamespace(last=0)
        self.calls, self.anchors = 0, [torch.empty(0)]
        self.register_buffer("gain", torch.full((4,), 2.0), persistent=False)
        self.eval()

    def forward(self, x):
        return self.step(self, x)


def decays(module, x):
    module.state = module.state * 0.5 + x
    return module.state


def counts(module, x):
    module.calls += 1
    return x * module.calls


def appends(module, x):
    module.history.append(x)
    return sum(module.history) * 2


def subtracts_the_last(module, x):
    change, module.holder.last = x - module.holder.last, x
    return change


def caches_anchors(module, x):
    if module.holder.last != len(x):
        module.anchors[0], module.holder.last = torch.arange(len(x))[:, None] + 0.5, len(x)
    return x + module.anchors[0]


@pytest.mark.parametrize(
    ("step", "name"), [(decays, "state"), (counts, "calls"), (appends, "history"), (subtracts_the_last, "holder.last")]
)
def test_a_module_that_remembers_its_calls_is_refused_and_left_as_it_was(step, name):
    module = Stateful(step)
    with pytest.raises(cs.Unsupported, match=f"changes '{name}"):
        cs.compile(module, X)
    assert torch.equal(module(X), Stateful(step)(X))


def test_a_module_that_caches_anchors_compiles_and_still_works():
    module = Stateful(caches_anchors)
    engine = cs.compile(module, X, shapes=OPEN)
    assert (len(module.anchors[0]), module.holder.last) == (0, 0)
    for x in (X, X[:1]):
        wanted = module(x)
        assert type(wanted) is torch.Tensor
        assert torch.equal(engine(x), wanted)


@pytest.mark.parametrize("name", ["gain", "state"])
@pytest.mark.parametrize("in_place", [False, True])
def test_every_shape_has_the_values_of_the_first_trace(name, in_place):
    module = Stateful(lambda module, x: x * module.gain + module.state)
    engine = cs.compile(module, X, shapes=OPEN)
    getattr(module, name).fill_(7) if in_place else setattr(module, name, torch.full((4,), 7.0))
    assert torch.equal(engine(X[:1]), X[:1] * 2)
    assert (getattr(module, name) == 7).all()


def test_an_array_that_a_function_refills_counts_as_it_was_at_each_use():
    weight, x = np.empty((1, 1, 1, 1), np.float32), noise(2, 1, 3, 3)

    def twice(x):
        weight[:] = 2
        y = cs.conv2d(x, weight)
        weight[:] = 3
        return cs.conv2d(y, weight)

    engine = cs.compile(twice, x, shapes={"x": (None, 1, 3, 3)})
    for each in (x, x[:1]):
        np.testing.assert_allclose(engine(each), 6 * each, rtol=1e-6)
