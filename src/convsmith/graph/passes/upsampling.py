"""Turns a nearest upsampling and the convolution after it into one transposed convolution of the small image.

Repeating each pixel f times is the same as spreading the pixels f apart and filtering with f ones. That filter is
folded into the weight. A 3x3 filter after a 2x upsampling becomes four phases of 2x2 taps, which is 4/9 of the work.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from convsmith.errors import Unsupported
from convsmith.graph.ir import Convolve, Graph, Node, Resample
from convsmith.graph.problems import Advisor, channels_last_problem
from convsmith.spec.conv import FpropProblem
from convsmith.spec.sizes import is_open, largest, smallest


def fold_upsampling(graph: Graph, advisor: Advisor | None) -> None:
    users = graph.users()
    for node in graph.nodes:
        if not isinstance(op := node.op, Convolve) or node.multiplies_bytes or node.inputs[1].data is None:
            continue
        is_dense = all(axis.stride == axis.dilation == 1 for axis in op.axes)
        if op.transposed or op.padding_mode != "zeros" or not is_dense or node.inputs[0] in node.inputs[1:]:
            continue
        # A node resamples two axes at most, so a volume takes two in a row.
        chain, factors = [node], dict[int, int]()
        while (step := chain[-1].inputs[0].producer) and users[step.result] == {chain[-1]}:
            if not (own := _factors(step)) or own.keys() & factors.keys():
                break
            chain.append(step)
            factors |= own
        if factors := {axis: factor for axis, factor in factors.items() if factor > 1}:
            _fold(node, op, chain[:0:-1], factors, advisor)
    graph.prune()


def _factors(node: Node) -> dict[int, int]:
    """By axis, if the node only repeats each pixel."""
    op, source = node.op, node.inputs[0]
    if not isinstance(op, Resample) or op.combine != "copy" or any(op.windows) or source.dtype is not node.result.dtype:
        return {}
    factors = {axis: node.result.shape[axis] // source.shape[axis] for axis in op.axes if axis > 1}
    repeats = (
        table.data is not None
        and not is_open(factors[axis])
        and node.result.shape[axis] == source.shape[axis] * factors[axis]
        and np.array_equal(table.data.ravel(), np.arange(largest(source.shape[axis])).repeat(factors[axis]))
        for axis, table in zip(op.axes, node.inputs[1:], strict=True)
    )
    return factors if len(factors) == len(op.axes) and all(repeats) else {}


def _fold(node: Node, op: Convolve, upsampling: list[Node], factors: dict[int, int], advisor: Advisor | None) -> None:
    axes, (large, old_weight, *operands) = dict(enumerate(op.axes, 2)), node.inputs
    weight: Any = old_weight.data
    for index, factor in factors.items():
        axis, more = axes[index], factor - 1
        axes[index] = replace(
            axis,
            size=axis.size // factor,
            taps=axis.taps + more,
            before=axis.before + more,
            after=axis.after + more,
            input_dilation=factor,
        )
        sides = (
            [(shift, more - shift) if each == index else (0, 0) for each in range(weight.ndim)]
            for shift in range(factor)
        )
        weight = sum(np.pad(weight.astype(op.compute_type.numpy, copy=False), each) for each in sides)
    if (
        min(smallest(axis.size) for index, axis in axes.items() if index in factors) < 2
        or not np.isfinite(weight).all()
    ):
        return

    apart = channels_last_problem(node)
    node.op = replace(op, axes=tuple(axes.values()), transposed=True)
    reversed_taps = replace(old_weight, shape=weight.shape, data=np.flip(weight, tuple(axes)))
    node.inputs = [upsampling[0].inputs[0], reversed_taps, *operands]
    copied_bytes = (large.size + node.inputs[0].size) * large.dtype.size_bytes
    if advisor and not _is_faster(advisor, channels_last_problem(node), apart, copied_bytes):
        node.op, node.inputs = op, [large, old_weight, *operands]
    else:
        node.origins = tuple(dict.fromkeys(origin for each in (*upsampling, node) for origin in each.origins))


def _is_faster(advisor: Advisor, folded: FpropProblem, apart: FpropProblem, copied_bytes: int) -> bool:
    try:
        return advisor.time_us(folded) <= advisor.time_us(apart) + advisor.copy_us(copied_bytes)
    except Unsupported:  # as when the user has pinned a family that takes no transposed layer
        return False
