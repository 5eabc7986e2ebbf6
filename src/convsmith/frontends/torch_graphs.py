"""Walks a functional ATen graph, node by node."""

import operator
from collections import ChainMap
from collections.abc import Callable, Iterable
from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch.fx import Node

from convsmith.errors import Error, Unsupported
from convsmith.frontends.torch_attention import ATTENTION
from convsmith.frontends.torch_gradients import GRADIENTS
from convsmith.frontends.torch_indexing import INDEXING
from convsmith.frontends.torch_operators import TRANSLATIONS, Scope
from convsmith.frontends.torch_random import RANDOM
from convsmith.frontends.torch_recurrent import RECURRENT
from convsmith.frontends.torch_sizes import SYMBOLIC, converted
from convsmith.graph.size_arrays import holds_sizes
from convsmith.graph.views import Shape, order_of
from convsmith.ops.trace_network import Traced
from convsmith.runtime.torch_private import OpOverload, schema_arguments
from convsmith.spec.dtype import DType, dtype_name
from convsmith.spec.sizes import Undecided, is_open
from convsmith.spec.tensor import TensorSpec

ALL_TRANSLATIONS = ChainMap(TRANSLATIONS, INDEXING, GRADIENTS, ATTENTION, RECURRENT, RANDOM)
WRAPPED = "compiled_by_convsmith"  # the attribute under which a module is exported
_FILLS = ("empty", "full", "ones", "zeros")  # also as new_..., and as ..._like
_ON_NUMBERS = {
    "add()": "Add",
    "sub()": "Sub",
    "mul()": "Mul",
    "truediv()": "Div",
    "pow()": "Pow",
    "_sym_sqrt()": "Sqrt",
}
_CHECKS = ("_assert_tensor_metadata", "_assert_scalar", "sym_constrain_range_for_size")


def name_of(target: Any) -> str:
    """Such as "add" for each of its overloads; for what is not ATen's, a name that none of those has."""
    if isinstance(target, OpOverload):
        return str(target.overloadpacket).removeprefix("aten.")
    return f"{getattr(target, '__name__', target)}()"


def is_translated(target: Any) -> bool:
    return name_of(target) in ALL_TRANSLATIONS


def is_check(node: Node) -> bool:
    """Of what tracing has already settled."""
    return name_of(node.target) in _CHECKS or isinstance(node.meta.get("val"), torch.SymBool)


def dtype_of(tensor: Any) -> DType:
    if dtype_name(tensor.dtype) not in DType.__members__ or tensor.layout != torch.strided:
        raise Unsupported(f"it has a tensor of type {tensor.dtype}, {tensor.layout}")
    return DType[dtype_name(tensor.dtype)]


def label_of(node: Node) -> str:
    """The path of the layer that the node is; or that of the module that it is in, and its function."""
    path, kind = next(reversed((node.meta.get("nn_module_stack") or {"": ("", "")}).values()))
    path = path.removeprefix("L['self']").removeprefix(WRAPPED).lstrip(".")
    is_layer = "torch.nn.modules" in str(kind) and "container" not in str(kind)
    return str(path if path and is_layer else f"{path}.{node.name}".lstrip("."))


def _numbers(scope: Scope, sizes: Iterable[Any]) -> Shape:
    return tuple(converted(size, scope.symbols) for size in sizes)


def record_output(scope: Scope, value: Traced, name: str, example: torch.Tensor) -> None:
    """It lies in memory as PyTorch's own would."""
    name, strides = scope.recorder.output(value.name, name), _numbers(scope, example.stride())
    own = TensorSpec(value.shape, strides, value.spec.dtype).canonical()
    if own.size and own != TensorSpec.dense(value.shape, own.dtype).canonical():
        scope.recorder.model.orders[name] = order_of(strides)


def _as_tensor(scope: Scope, value: Traced) -> torch.Tensor | None:
    if (data := scope.recorder.tensors[value.name].value.data) is None or holds_sizes(data):
        return None
    if data.dtype in (ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn):
        return torch.from_numpy(np.array(data, np.float32)).to(getattr(torch, data.dtype.name))
    return torch.from_numpy(np.array(data))


def _from_open_sizes(scope: Scope, node: Node, value_of: Callable[[Node], Any]) -> Traced | None:
    """What PyTorch would evaluate for us, if the sizes were fixed."""
    name, numbers = name_of(node.target), torch.fx.node.map_arg(node.args, value_of)
    if name == "arange":
        start, limit, delta = (*((0,) * (len(numbers) == 1)), *numbers, 1)[:3]
        return scope("Range", *(scope.value(n, scope.dtype) for n in (start, limit, delta, 0)))
    if name in ("scalar_tensor", "full", "full_like", "new_full") and is_open(numbers[-1]):
        return scope("Expand", scope.value(numbers[-1], scope.dtype), shape=scope.shape)
    return None


def _evaluated(scope: Scope, node: Node, value_of: Callable[[Node], Any]) -> Any:
    """An operator that we lack needs no kernel if it reads only constants, as `arange` and `zeros_like` do."""
    target: Any = node.target
    shape_only = name_of(target).endswith("_like") or name_of(target).startswith("new_")
    # A fill is evaluated for one element, and then broadcast.
    is_fill = name_of(target).removeprefix("new_").removesuffix("_like") in _FILLS
    sizes = {each: value_of(each) for each in node.all_input_nodes if not isinstance(value_of(each), Traced)}
    if any(map(is_open, sizes.values())) and (made := _from_open_sizes(scope, node, value_of)) is not None:
        return made
    known = sizes | {
        each: torch.empty(() if is_fill else value_of(each).shape, dtype=each.meta["val"].dtype)
        if shape_only
        else _as_tensor(scope, value_of(each))
        for each in node.all_input_nodes
        if each not in sizes
    }
    if not isinstance(target, OpOverload) or torch.Tag.nondeterministic_seeded in target.tags:
        return None
    if target.namespace != "aten" or any(each is None for each in known.values()):
        return None
    args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), known.__getitem__)
    if is_fill:
        args = tuple([] if isinstance(each, list | tuple) else each for each in args)
        kwargs = {name: each for name, each in kwargs.items() if name != "memory_format"}
    if not is_fill and (opened := [size for size in sizes.values() if is_open(size)]):
        raise Unsupported(f"with the open size {opened[0]}")
    result = target(*args, **{**kwargs, **({"device": "cpu"} if "device" in kwargs else {})})
    if not shape_only:
        scope.evaluated.setdefault(str(target), set()).update(
            value_of(each).name for each in known if each not in sizes
        )
    if name_of(target).startswith(("empty", "new_empty")):
        result = torch.zeros_like(result)
    if is_fill:
        return scope("Expand", scope.value(result), shape=scope.shape)
    return [scope.value(each) for each in result] if isinstance(result, list | tuple) else scope.value(result)


def _restrides_nothing(scope: Scope, node: Node) -> bool:
    """PyTorch marks a pooled 1x1 image as channels-last with `as_strided`."""
    if name_of(node.target) != "as_strided":
        return False
    new, old = (
        (
            converted(t.storage_offset(), scope.symbols),
            TensorSpec(_numbers(scope, t.shape), _numbers(scope, t.stride()), DType.uint8).canonical(),
        )
        for t in (node.meta["val"], node.all_input_nodes[0].meta["val"])
    )
    return bool(new == old)


def _number(scope: Scope, node: Node, value_of: Callable[[Node], Any]) -> Any:
    """Arithmetic on sizes. A float that no expression of ours can state, such as a root, is left to the device."""
    try:
        return converted(node.meta["val"], scope.symbols)
    except Unsupported:
        if not isinstance(node.meta["val"], torch.SymFloat) or name_of(node.target) not in _ON_NUMBERS:
            raise
    scope.node = label_of(node)
    return scope(
        _ON_NUMBERS[name_of(node.target)], *(scope.value(n) for n in torch.fx.node.map_arg(node.args, value_of))
    )


def _results(scope: Scope, node: Node, value_of: Callable[[Node], Any]) -> Any:
    refusal = Unsupported("")
    if is_translated(node.target):
        args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), value_of)
        rest = (kwargs.get(each.name, each.default_value) for each in schema_arguments(node.target)[len(args) :])
        try:
            return ALL_TRANSLATIONS[name_of(node.target)](scope, *args, *rest)
        except Undecided:
            raise
        except Unsupported as error:
            refusal = error
    if (results := _evaluated(scope, node, value_of)) is None:
        raise refusal
    return results


def translate(scope: Scope, node: Node, value_of: Callable[[Node], Any]) -> Any:
    """The node's value, or a list of them. Raises Unsupported, with the reason if it has one."""
    if node.target is operator.getitem:
        return value_of(node.all_input_nodes[0])[node.args[1]]
    examples = node.meta.get("val")
    if isinstance(examples, SYMBOLIC) or (scope.symbols and type(examples) in (int, float)):
        return _number(scope, node, value_of)
    several = isinstance(examples, list | tuple)
    examples = list(examples) if several else [examples]  # type: ignore[arg-type]
    if not examples or not isinstance(examples[0], torch.Tensor):
        raise Unsupported("its result is no tensor of a known shape")
    scope.node, scope.dtype = label_of(node), dtype_of(examples[0])
    scope.shape = list(_numbers(scope, examples[0].shape))
    scope.wants_indices = several and (not node.users or any(u.users and u.args[1] == 1 for u in node.users))
    try:
        if _restrides_nothing(scope, node):
            return value_of(node.all_input_nodes[0])
        results = _results(scope, node, value_of)
    except Undecided as error:
        raise Undecided(f"node {scope.node!r} ({node.target}): {str(error).rpartition('): ')[2]}") from error
    except Error as error:
        raise Unsupported(str(error).rpartition("): ")[2]) from None

    results = list(results) if several else [results]
    if several and any(user.users and user.args[1] not in range(len(results)) for user in node.users):
        raise Unsupported("with its further results in use")
    for result, example in zip(results, examples, strict=False):
        if result.shape != (wanted := _numbers(scope, example.shape)):
            raise Unsupported(f"where it gives shape {wanted}, as ours would give {result.shape}")
    results = [scope.converted(result, dtype_of(example)) for result, example in zip(results, examples, strict=False)]
    return results + [None] * (len(examples) - len(results)) if several else results[0]


def missing(node: Node, error: Unsupported) -> str:
    return f"{node.target}" + (f" ({error})" if str(error) else "")


def stand_in(scope: Scope, node: Node) -> Any:
    """An input in the place of a node's value, so that the nodes after it can still be tried."""

    def of(example: Any) -> Traced | None:
        if not isinstance(example, torch.Tensor):
            return None
        try:
            return scope.traced(
                scope.recorder.input(
                    f"{node.name} {len(scope.recorder.tensors)}", _numbers(scope, example.shape), dtype_of(example)
                )
            )
        except Unsupported:
            return None

    examples = node.meta.get("val")
    return list(map(of, examples)) if isinstance(examples, list | tuple) else of(examples)


def attempt(scope: Scope, node: Node, values: dict[Node, Any]) -> str | None:
    """Translate the node into `values`; or put a stand-in there, and say what is missing."""
    try:
        if any(values[each] is None for each in node.all_input_nodes):
            raise Unsupported("it reads what is no tensor of a known shape and type")
        values[node] = translate(scope, node, values.__getitem__)
    except Undecided:
        raise
    except Unsupported as error:
        values[node] = stand_in(scope, node)
        return missing(node, error)
    return None
