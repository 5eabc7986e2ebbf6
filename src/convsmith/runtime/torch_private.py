"""Every private name of PyTorch's that convsmith uses, so that a new release of PyTorch has one place to break.

The eager path calls what PyTorch's own compiler calls, since each public equivalent costs several microseconds.
`make test-floors` runs these on the oldest release that pyproject.toml admits.
"""

from collections import Counter
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.nn.modules.conv import _ConvNd as ConvLayer
from torch.utils import _pytree as pytree

__all__ = ["ConvLayer", "pytree"]

# ---- Eager calls. A build without CUDA lacks the first three ----

raw_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)
current_gpu: Any = getattr(torch._C, "_cuda_getDevice", None)
empty_on_current_gpu: Any = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)
any_autocast: Any = torch._C._is_any_autocast_enabled
dispatch_modes: Any = torch._C._len_torch_dispatch_stack
jit_trace: Any = torch._C._get_tracing_state
is_transformed: Any = torch._C._are_functorch_transforms_active
# As a gradient is under is_grads_batched=True. Only the dispatcher can take it apart.
is_batched: Any = torch._C._functorch.is_legacy_batchedtensor


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def is_known_zero(tensor: torch.Tensor) -> bool:
    """Such a tensor has no memory."""
    return tensor._is_zerotensor()


def bare_apply(function: Any) -> Any:
    """An autograd function's `apply`, without the Python wrappers of both passes, which cost microseconds."""
    function._backward_cls.apply = function.backward
    return super(torch.autograd.Function, function).apply


# ---- Modules ----

WEIGHT_TABLES = ("_parameters", "_buffers", "_modules")  # the attributes in which a module keeps these


def own_parameters(module: torch.nn.Module) -> dict[str, Any]:
    """A module's attributes are found only after a failed look-up, which is slow."""
    return module._parameters


def output_padding(layer: Any, input: torch.Tensor, output_size: list[int]) -> tuple[int, ...]:
    """What gives a transposed layer's result that size."""
    steps = (layer.stride, layer.padding, layer.kernel_size, len(layer.kernel_size), layer.dilation)
    return tuple(layer._output_padding(input, output_size, *steps))


def uncompiled(module: torch.nn.Module) -> torch.nn.Module:
    """The module inside a result of `torch.compile`, or else the module itself."""
    return getattr(module, "_orig_mod", module)


def is_exported(module: torch.nn.Module) -> bool:
    """Whether `ExportedProgram.module` made it."""
    return isinstance(module, import_module("torch.export._unlift")._StatefulGraphModule)


def is_exporting() -> bool:
    """Dynamo takes the public function for true, under `torch.compile` as well."""
    return getattr(torch.compiler, "_is_exporting_flag", False)


# ---- Graphs. The compiler's modules are slow to import, and an eager program never needs them ----

OpOverload = torch._ops.OpOverload


def schema_arguments(operator: Any) -> list[Any]:
    return list(operator._schema.arguments)


def is_functional(operator: Any) -> bool:
    return isinstance(operator, OpOverload) and not operator._schema.is_mutable


def core_decompositions() -> dict[Any, Callable[..., Any]]:
    from torch._decomp import core_aten_decompositions

    return dict(core_aten_decompositions())


def aot_backend(
    forward: Callable[..., Any],
    backward: Callable[..., Any],
    decompositions: dict[Any, Callable[..., Any]],
    visit_joint: Callable[[torch.fx.Graph], None],
    visit_both: Callable[[Any, Any, int], None],
) -> Any:
    """A backend that gives each pass's ATen graph to its function. A graph ends by copying to the inputs it changes.

    As for Inductor, a minimum cut chooses what is saved and what is recomputed. Before that, `visit_joint` gets one
    graph of both passes. Afterwards `visit_both` gets the two graphs, and the number of the forward pass's own results.
    """
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch._aot_autograd.utils import make_boxed_func
    from torch._functorch.partitioners import min_cut_rematerialization_partition

    def partition(joint: Any, *arguments: Any, num_fwd_outputs: int, **keywords: Any) -> Any:
        visit_joint(joint.graph)
        graphs = min_cut_rematerialization_partition(joint, *arguments, num_fwd_outputs=num_fwd_outputs, **keywords)
        visit_both(*graphs, num_fwd_outputs)
        return graphs

    return aot_autograd(
        fw_compiler=lambda graph, _: make_boxed_func(forward(graph)),
        bw_compiler=lambda graph, _: make_boxed_func(backward(graph)),
        partition_fn=partition,
        decompositions=decompositions,
        keep_inference_input_mutations=True,
    )


def weight_positions() -> list[int]:
    """While a backend is given a graph: which of its arguments are parameters and buffers."""
    return list(import_module("torch._guards").TracingContext.get().fw_metadata.static_input_indices)


def donated_positions(backward: Any) -> list[int]:
    """While a backend is given this graph: the saved tensors that it may overwrite, less those that share memory."""
    donated = import_module("torch._guards").TracingContext.get().fw_metadata.bw_donated_idxs or ()
    examples = (node.meta.get("val") for node in backward.graph.find_nodes(op="placeholder"))
    storages = [each.untyped_storage()._cdata if isinstance(each, torch.Tensor) else None for each in examples]
    counts = Counter(storages)
    return [position for position in donated if counts[storages[position]] == 1]


def version_of(tensor: torch.Tensor) -> int:
    """It counts the changes in place, except those through `.data` and those of an inference tensor."""
    return 0 if tensor.is_inference() else tensor._version


def traced_on_fakes(function: Callable[..., Any], *arguments: Any) -> torch.fx.GraphModule:
    from torch.fx.experimental.proxy_tensor import make_fx

    return make_fx(function, tracing_mode="fake", _allow_non_fake_inputs=True)(*arguments)


def register_backend(backend: Callable[..., Any], name: str) -> None:
    from torch import _dynamo

    if name not in torch.compiler.list_backends(exclude_tags=()):
        _dynamo.register_backend(backend, name)


# ---- Symbolic sizes ----


def sizes_may_be_one() -> Any:
    """A context in which a trace makes a guard of `size == 1`. By default PyTorch takes that to be false."""
    return import_module("torch.fx.experimental._config").patch(backed_size_oblivious=True)


def own_expression(size: Any) -> Any:
    """A SymInt's, from before guards showed its symbols to be equal to others."""
    return size.node._expr


def guards_of(size: Any) -> list[tuple[Any, str, bool]]:
    """What the trace that has this SymInt assumed: each condition, where it arose, and whether that is in PyTorch."""
    found = []
    for guard in size.node.shape_env.guards:
        frame = guard.sloc.framework_loc
        path = getattr(frame, "filename", None)
        place = f"{path}:{frame.lineno}" if path else str(frame)
        found.append((guard.expr, place, not path or Path(path).is_relative_to(Path(torch.__file__).parent)))
    return found
