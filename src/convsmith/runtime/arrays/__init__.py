"""Array interchange. A library's adapter is imported only once one of its arrays arrives."""

import sys
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

from convsmith.errors import InvalidProblem
from convsmith.runtime.arrays.library import Library
from convsmith.runtime.arrays.symbol import Symbol

# The types met so far. The warm path looks here first.
LIBRARIES: dict[type, Library] = {}

# (module, its array type, our module, our adapter)
_KNOWN = (
    ("numpy", "ndarray", "numpy_arrays", "NumPy"),
    ("torch", "Tensor", "torch_tensors", "Torch"),
    ("cupy", "ndarray", "cupy_arrays", "CuPy"),
    ("jax", "Array", "foreign", "Jax"),
)


@cache
def _adapter(module: str, name: str) -> Library:
    library: Library = getattr(import_module(f"{__name__}.{module}"), name)()
    return library


def _find(array: Any) -> Library | None:
    if isinstance(array, Symbol):
        return _adapter("symbol", "Symbols")
    for module, array_type, *adapter in _KNOWN:
        if isinstance(array, getattr(sys.modules.get(module), array_type, ())):
            return _adapter(*adapter)
    if hasattr(array, "__dlpack__") or hasattr(array, "__cuda_array_interface__"):
        return _adapter("foreign", "Foreign")
    return None


def is_array(value: Any) -> bool:
    return type(value) in LIBRARIES or _find(value) is not None


def library_of(array: Any, argument: str) -> Library:
    if library := LIBRARIES.get(type(array)):
        return library
    if isinstance(array, np.ma.MaskedArray):
        raise InvalidProblem(f"{argument} is a masked array, whose mask would be ignored; pass {argument}.filled(0)")
    if (library := _find(array)) is None:
        raise InvalidProblem(
            f"{argument} is a {type(array).__name__}; it must be a NumPy, PyTorch, CuPy or JAX array, "
            "or one with DLPack or __cuda_array_interface__"
        )
    LIBRARIES[type(array)] = library
    return library
