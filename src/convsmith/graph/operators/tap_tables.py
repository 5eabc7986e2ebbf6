"""What the tables of pools, resizing and padding are computed from.

A table is written as arithmetic on the positions of the outputs. For fixed sizes that folds to a constant. For an open
size it has a row for each output that there can be, and stays a constant unless the arithmetic needs the size itself;
a launch then computes it at each call.
"""

from dataclasses import replace

import numpy as np

from convsmith.errors import Unsupported
from convsmith.graph.tensor import Tensor, apply
from convsmith.spec.dtype import DType
from convsmith.spec.sizes import largest

_MAX_TABLE_ENTRIES = 1 << 28


def check_table(outputs: int, taps: int) -> None:
    """An operator checks all its axes before it makes a table for any."""
    if largest(outputs) * taps > _MAX_TABLE_ENTRIES:
        raise Unsupported(f"it has {outputs} outputs of {taps} taps along one axis; the limit is 2^28 in all")


def for_a_table(x: Tensor) -> Tensor:
    """What is computed from this keeps its types. It is counted apart, as calibrated ranges are saved by count."""
    return (
        x
        if x.builder.makes_a_table
        else Tensor(replace(x.builder, origin=f"{x.builder.origin} table", makes_a_table=True), x.value)
    )


def positions(x: Tensor, outputs: int, dtype: DType = DType.int64) -> Tensor:
    """A column of 0, 1, 2 and so on."""
    check_table(outputs, 1)
    return for_a_table(x).builder.constant(np.arange(largest(outputs))[:, None], dtype)


def spread(firsts: Tensor, taps: int) -> Tensor:
    """A row of consecutive coordinates from each of the firsts on."""
    check_table(firsts.shape[0], taps)
    return firsts + firsts.builder.constant(np.arange(taps)[None], firsts.dtype)


def clipped(values: Tensor, low: float, high: float) -> Tensor:
    return apply("minimum", apply("maximum", values, low), high)
