"""The calls of ATen operators that PyTorch's own OpInfo samples make, and the same calls through our translations."""

import itertools
import random
import re
from contextlib import suppress
from functools import cache
from typing import NamedTuple

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from convsmith.engine.engine import Engine
from convsmith.engine.network import Network, Types
from convsmith.engine.program_cache import ProgramCache
from convsmith.execute.route import Residence, route
from convsmith.frontends.torch_graphs import attempt, name_of, record_output, stand_in
from convsmith.frontends.torch_operators import Scope
from convsmith.runtime.torch_private import core_decompositions
from convsmith.settings import current_options
from convsmith.spec.dtype import DType

TYPES = [getattr(torch, dtype.name) for dtype in DType]
# The OpInfos that reach an operator, where that is not the one of its name. Both sides are regular expressions.
_REACHED_BY = {
    r"_?upsample_nearest\dd": "interpolate.nearest|upsample_nearest",
    r"_upsample_nearest_exact\dd": "interpolate.nearest-exact",
    r"upsample_(linear|bilinear|trilinear|bicubic)\dd": r"interpolate.\1",
    "_upsample_bilinear2d_aa": "_upsample_bilinear2d_aa",
    r"(max_pool\dd)_with_indices": r"\1",
    r"reflection_pad\dd": "pad.reflect",
    r"replication_pad\dd": "pad.replicate.*",
    r"_?native_batch_norm.*": "_?(native_)?batch_norm(_legit)?",
    r"_(softmax|log_softmax|adaptive_avg_pool\dd)": r"\1(\..*)?",
    "native_group_norm": "(native_)?group_norm",
    "_safe_softmax": "torch.ops.aten._safe_softmax.default",
    "_prelu_kernel": "prelu",
    "_to_copy": "to|bfloat16|bool|byte|char|double|float|half|int|long|short",
    "alias": "alias_copy",
    "convolution": r"conv(_transpose)?[123]d",
    "copy": "pad.circular|fill",
    "index": "__getitem__",
    r"grid_sampler_\dd": r"grid_sample(r_\dd)?",
    "linalg_vector_norm": "linalg.vector_norm|normalize",
    "hardtanh": "hardtanh|relu6",
    "elu": "elu|selu|celu",
}
# Operators that no sample reaches, with one that takes the same arguments.
_CALLED_AS = {
    "_unsafe_view": "view",
    "_upsample_bicubic2d_aa": "_upsample_bilinear2d_aa",
    "detach": "alias",
    "lift_fresh_copy": "alias",
}
_SAMPLES_PER_CALL = 10  # that are made, to choose among
_MAX_ELEMENTS = 50_000


class Call(NamedTuple):
    operator: object
    args: tuple
    kwargs: dict
    result: object

    def __repr__(self):
        return f"{self.operator}{self.args} {self.kwargs}"


class _Recorder(TorchDispatchMode):
    """Notes the calls of one operator, inside PyTorch's decompositions of the others too."""

    def __init__(self, name):
        super().__init__()
        self.calls = []
        self._packet, self._seen_as = getattr(torch.ops.aten, name), _CALLED_AS.get(name, name)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, name_of(operator)
        if name.removesuffix("_") == self._seen_as:
            functional = getattr(self._packet, operator._overloadname, operator)
            copies = pytree.tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
            if "out" not in kwargs:
                self.calls.append(
                    Call(
                        functional,
                        *copies,
                        functional(*pytree.tree_map_only(torch.Tensor, torch.clone, args), **kwargs),
                    )
                )
            return operator(*args, **kwargs)
        with self:
            if (result := operator.decompose(*args, **kwargs)) is not NotImplemented:
                return result
            if (rule := _decompositions().get(operator)) and (result := rule(*args, **kwargs)) is not NotImplemented:
                return result
        return operator(*args, **kwargs)


@cache
def _decompositions():
    return core_decompositions()


@cache
def _infos():
    """Importing them takes seconds, and forbids setting PyTorch's flags."""
    from torch.testing._internal.common_methods_invocations import op_db

    setattr(torch.backends, "__allow_nonbracketed_mutation_flag", True)
    return op_db


def _infos_for(name):
    matches = ((re.fullmatch(key, name), infos) for key, infos in _REACHED_BY.items())
    pattern = next((infos.replace(r"\1", m[m.lastindex or 0]) for m, infos in matches if m), rf"{name}(\..*)?")
    return [info for info in _infos() if re.fullmatch(pattern, info.full_name.removeprefix("nn.functional."))]


def calls_of(name, dtype, count):
    """A seeded choice among the reference inputs, which have extreme values, broadcasts and mixed types too."""
    recorder, samples = _Recorder(name), []
    for info in (each for each in _infos_for(_CALLED_AS.get(name, name)) if dtype in each.supported_dtypes("cpu")):
        torch.default_generator.manual_seed(0)
        make = info.reference_inputs_func or info.sample_inputs_func  # without its slow search for the running test
        made = itertools.islice(make(info, "cpu", dtype, False), _SAMPLES_PER_CALL * count)
        samples += ((info, each) for each in made)
    random.Random(f"{name} {dtype}").shuffle(samples)
    for info, sample in samples:
        if len(recorder.calls) >= count:
            break
        if not isinstance(sample.input, torch.Tensor) or sample.input.numel() < _MAX_ELEMENTS:
            # PyTorch's decomposition of an operator may take less than its kernel does.
            with torch.inference_mode(), suppress(RuntimeError, TypeError), recorder:
                info.op(sample.input, *sample.args, **sample.kwargs)
    return recorder.calls[:count]


def translated(call, device="cpu"):
    """Our results, with None for each that we lack; or the reason why the call is refused.

    An integer result goes on to float64 in the same step, where a value outside its type would show.
    """
    graph, scope, values, inputs = torch.fx.Graph(), Scope(), {}, []

    def placeholder(tensor):
        (node := graph.placeholder(f"x{len(inputs)}")).meta["val"] = tensor
        values[node] = stand_in(scope, node)
        inputs.append(tensor.to(device))
        return node

    node = graph.call_function(
        call.operator, *pytree.tree_map_only(torch.Tensor, placeholder, (call.args, call.kwargs))
    )
    node.meta["val"] = call.result
    if refusal := attempt(scope, node, values):
        return refusal
    results, examples = (each if isinstance(each, list | tuple) else [each] for each in (values[node], call.result))
    for index, (result, example) in enumerate(zip(results, examples, strict=True)):
        if result is not None:
            result = scope("Cast", result, to="float64") if result.spec.dtype.is_integer else result
            record_output(scope, result, f"y{index}", example)
    model, options = scope.recorder.model, current_options()[0]
    engine = Engine(ProgramCache(Network(model.inputs, [model]), Types(), route(options, Residence()), options))
    outputs = iter(engine.flat_outputs(*inputs))
    return [None if result is None else torch.as_tensor(next(outputs)).cpu() for result in results]
