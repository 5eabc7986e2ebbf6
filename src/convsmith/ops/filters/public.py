"""Makes a public filter of a function that only describes it.

Checking the arguments and working out the weights takes far longer than a kernel runs, so recipes are remembered.
"""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec

import numpy as np

from convsmith.ops.filters.call import run_filter
from convsmith.ops.filters.recipe import Recipe

P = ParamSpec("P")
RECIPES: dict[Callable[..., Any], Callable[..., Recipe]] = {}  # by the public function
_MAX_REMEMBERED, _MAX_WEIGHTS = 256, 4096
_PLAIN = (int, float, str, type(None), np.generic)


class _Opaque(Exception):
    """An argument's value cannot be part of a key."""


def _fingerprint(value: Any) -> Any:
    """Equal only for equal values of one type. Arrays and lists are read anew each time, as they may have changed."""
    kind = type(value)
    if isinstance(value, _PLAIN):
        return kind, value
    if kind is np.ndarray and value.size <= _MAX_WEIGHTS and value.dtype.kind in "biuf":
        return value.shape, value.dtype, value.tobytes()
    if kind in (tuple, list) and len(value) <= _MAX_WEIGHTS:
        return kind, *map(_fingerprint, value)
    raise _Opaque


def _type_of(output: Any) -> Any:
    if output is None or isinstance(output, str | type | np.dtype) or type(output).__name__ == "dtype":
        return output
    return output.dtype


def public(describe: Callable[P, Recipe]) -> Callable[P, Any]:
    names, remembered = list(inspect.signature(describe).parameters), dict[Any, Recipe]()

    @wraps(describe)
    def run(*args: P.args, **kwargs: P.kwargs) -> Any:
        given = dict(zip(names, args, strict=False)) | kwargs
        input: Any = given.pop("input", None)
        output = given.pop("output", None)
        key: Any
        try:
            key = (len(args), *kwargs, input.ndim, input.dtype, _type_of(output), *map(_fingerprint, given.values()))
            recipe = remembered.get(key)
        except (_Opaque, AttributeError, TypeError):
            key = recipe = None
        if recipe is None:
            recipe = describe(*args, **kwargs)
            input = recipe.input
            recipe.input = recipe.output = None  # which must not be kept alive
            if len(remembered) >= _MAX_REMEMBERED:
                remembered.clear()
            if key:
                remembered[key] = recipe
        return run_filter(recipe, input, output)

    RECIPES[run] = describe
    return run
