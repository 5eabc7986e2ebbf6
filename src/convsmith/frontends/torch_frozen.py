"""The backend's option `freeze`: a graph is built for the weights that it meets, and again when they change."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any

from convsmith.runtime.torch_private import version_of, weight_positions


class Frozen:
    """Modules of one class share a graph, so it keeps a build for each set of weights, for as long as those live."""

    def __init__(self, build: Callable[[Mapping[int, Callable[[], Any]]], Callable[..., Any]]) -> None:
        self._positions, self._build = weight_positions(), build
        self._built: dict[tuple[int, ...], tuple[list[tuple[int, int]], Callable[..., Any]]] = {}

    def __call__(self, *arguments: Any) -> Any:
        weights = [arguments[position] for position in self._positions]
        key, state = tuple(map(id, weights)), [(each.data_ptr(), version_of(each)) for each in weights]
        found = self._built.get(key)
        if found is None or found[0] != state:
            references = (weakref.ref(each, lambda _: self._built.pop(key, None)) for each in weights)
            found = self._built[key] = state, self._build(dict(zip(self._positions, references, strict=True)))
        return found[1](*arguments)
