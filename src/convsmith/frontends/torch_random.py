"""ATen's random operators. They draw from the engine's generator, so the backend leaves them to PyTorch's."""

from typing import Any

from convsmith.errors import Unsupported
from convsmith.frontends.torch_operators import Scope, Translation
from convsmith.graph.operators import random
from convsmith.ops.trace_network import Traced


def _drawn(s: Scope, operator: str, **attributes: Any) -> Traced:
    recorder = s.recorder
    if not s.may_draw:
        raise Unsupported("so that torch.manual_seed holds")
    if random.KEY not in recorder.tensors:
        recorder.call("RandomKey", random.KEY, [recorder.constant(random.state_for(0), random.STATE)])
    number = sum(each.operator in random.NAMES for each in recorder.model.operations)
    return s(operator, s.traced(random.KEY), shape=s.shape, number=number, **attributes)


def _normal(s: Scope, mean: Any, deviation: Any, *_: Any) -> Traced:
    unit = _drawn(s, "RandomNormal", dtype=s.dtype.name)
    return s.promoted("Add", s.promoted("Mul", unit, deviation), mean)


RANDOM: dict[str, Translation] = {
    **dict.fromkeys(("rand", "rand_like"), lambda s, *_: _drawn(s, "RandomUniform", dtype=s.dtype.name)),
    **dict.fromkeys(("randn", "randn_like"), lambda s, *_: _drawn(s, "RandomNormal", dtype=s.dtype.name)),
    "uniform": lambda s, _, low, high, __: _drawn(s, "RandomUniform", dtype=s.dtype.name, low=low, high=high),
    "normal": _normal,
    "normal_functional": lambda s, _, *rest: _normal(s, *rest),
}
