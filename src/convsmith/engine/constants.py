"""An engine's packed weights and tables, held once on its device however many programs read them."""

import hashlib
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convsmith.program.program import Constant
from convsmith.runtime.compile_pool import usable_cores

Contents = Mapping[Constant, NDArray[np.uint8]]


@dataclass(eq=False)
class Block:
    """A constant's copy on the device, which lasts while some loaded program refers to it."""

    constant: Constant  # what it holds now
    address: int
    owner: object = None  # of host memory


def constant_of(content: bytes | memoryview) -> Constant:
    return Constant(hashlib.sha256(content).hexdigest()[:40], len(content))


def as_constants(arrays: Sequence[NDArray[Any]]) -> list[tuple[Constant, NDArray[np.uint8]]]:
    """Each array's name, and its bytes in the order in which they lie in memory. The arrays have no gaps."""
    flat = [array.ravel("K").view(np.uint8) for array in arrays]
    with ThreadPoolExecutor(usable_cores()) as pool:
        return list(zip(pool.map(lambda data: constant_of(data.data), flat), flat, strict=True))
