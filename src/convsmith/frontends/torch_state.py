"""What a module keeps in its attributes. Tracing must leave that as it was, and an engine cannot carry it."""

import copy
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FunctionType, ModuleType
from typing import Any

import torch

from convsmith.runtime.torch_private import WEIGHT_TABLES, pytree

_CONTAINERS = (dict, list, set, deque)
_MAX_OBJECT_DEPTH = 3  # of plain objects in attributes; further in lie loggers, processes and the like


class ModuleState:
    """Which object each attribute of a module holds, through its parts and their containers. No tensor is copied."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.tensors: list[torch.Tensor] = []
        self._contents: list[tuple[str, Any, Any]] = []  # a container's path, itself, and a shallow copy
        waiting, seen = deque[tuple[str, Any, int]]([("", module, 0)]), set[int]()
        while waiting:
            path, value, depth = waiting.popleft()
            if id(value) in seen:
                continue
            seen.add(id(value))
            if isinstance(value, torch.Tensor):
                self.tensors.append(value)
            elif isinstance(value, (*_CONTAINERS, tuple)):
                members = dict(value) if isinstance(value, dict) else dict(enumerate(value))
                if not isinstance(value, tuple):
                    self._contents.append((path, value, members))
                waiting += ((_joined(path, key), member, depth) for key, member in members.items())
            elif isinstance(value, torch.nn.Module):
                waiting.append((path, vars(value), 0))
            elif depth < _MAX_OBJECT_DEPTH and _is_plain_object(value):
                waiting.append((path, vars(value), depth + 1))

    def changes(self) -> list[str]:
        """The paths of the attributes that hold something else by now."""
        return [_joined(path, key) for path, container, before in self._contents for key in _changed(container, before)]

    def restore(self) -> None:
        for _, container, before in self._contents:
            if _changed(container, before):
                container.clear()
                fill = container.update if isinstance(container, dict | set) else container.extend
                fill(before if isinstance(container, dict) else before.values())


def _is_plain_object(value: Any) -> bool:
    is_code = isinstance(value, type | ModuleType | FunctionType) or type(value).__module__.startswith(
        ("torch", "logging")
    )
    return not is_code and isinstance(getattr(value, "__dict__", None), dict)


def _joined(path: str, key: Any) -> str:
    return path if key in WEIGHT_TABLES else f"{path}.{key}".lstrip(".")


def _changed(container: Any, before: dict[Any, Any]) -> list[Any]:
    now = dict(container) if isinstance(container, dict) else dict(enumerate(container))
    return [key for key in before | now if before.get(key, before) is not now.get(key, now)]


@contextmanager
def as_it_was(module: torch.nn.Module, state: ModuleState) -> Iterator[None]:
    """Inside the block the module has that earlier state. Afterwards it has the one from before the block."""
    current = ModuleState(module)
    state.restore()
    try:
        yield
    finally:
        state.restore()
        current.restore()


@contextmanager
def watching(module: torch.nn.Module, caller: torch.nn.Module) -> Iterator[list[str]]:
    """Yields a list that gets the attributes of the module which a call of `caller` changes.

    The call's changes are undone as it returns, since some releases of `torch.export` refuse a module that has any.
    """
    changes, states = list[str](), list[ModuleState]()

    def after_the_call(*_: Any) -> None:
        changes.extend(states[-1].changes())
        states.pop().restore()

    hooks = (
        caller.register_forward_pre_hook(lambda *_: states.append(ModuleState(module)), prepend=True),
        caller.register_forward_hook(after_the_call),
    )
    with hooks[0], hooks[1]:
        yield changes


def remembers_calls(module: torch.nn.Module, new_inputs: Callable[[], tuple[torch.Tensor, ...]]) -> bool:
    """Whether a call's results depend on the call before it. A cache of anchors, or a stored feature map, does not."""
    state, (earlier, inputs) = ModuleState(module), (new_inputs(), new_inputs())

    def results_after(*calls: tuple[torch.Tensor, ...]) -> list[Any]:
        with as_it_was(module, state), torch.no_grad():
            results = [module(*copy.deepcopy(each)) for each in calls][-1]
            return [leaf.clone() for leaf in pytree.tree_leaves(results) if isinstance(leaf, torch.Tensor)]

    def distance(first: list[Any], second: list[Any]) -> float:
        if [each.shape for each in first] != [each.shape for each in second]:
            return float("inf")
        return sum(
            float((a.double() - b.double()).nan_to_num(0, 0, 0).abs().sum()) for a, b in zip(first, second, strict=True)
        )

    alone = results_after(inputs)
    noise = distance(alone, results_after(inputs))  # some of PyTorch's GPU kernels add in no fixed order
    return distance(alone, results_after(earlier, inputs)) > 4 * noise
