"""Folds an explicit pad into the convolutions that read it; and spells one out where that is faster."""

from dataclasses import replace

import numpy as np

from convsmith.graph.ir import Convolve, Graph, Node, Resample, Value, viewed
from convsmith.graph.problems import Advisor, conv_problem
from convsmith.graph.views import Reshape
from convsmith.spec.dtype import DType
from convsmith.spec.sizes import largest, smallest
from convsmith.spec.tensor import channels_last, dense_strides


def fold_pads(graph: Graph) -> None:
    nodes = []
    for node in graph.nodes:
        if isinstance(node.op, Convolve) and (views := _folded_along_a_row(node, node.op)):
            nodes += views
        while isinstance(node.op, Convolve) and _folded(node, node.op):  # a node pads two axes at most
            pass
        nodes.append(node)
    graph.nodes = nodes
    graph.prune()


def _folded_along_a_row(node: Node, op: Convolve) -> list[Node]:
    """Folds the pad of a 1-D layer, which lies behind the reshape that gives the layer's input a height of one.

    Returns the new node that reshapes the unpadded input, or no node if the pad stays.
    """
    image, view = node.inputs[0], node.inputs[0].producer
    if not (
        view and isinstance(view.op, Reshape) and (pad := view.inputs[0].producer) and isinstance(pad.op, Resample)
    ):
        return []
    if pad.op.axes != (2,) or len(image.shape) != 4 or pad.result.shape != (*image.shape[:2], image.shape[3]):
        return []
    unpadded = viewed(pad.inputs[0], Reshape((*image.shape[:3], pad.inputs[0].shape[2])))
    unpadded.origins = view.origins
    along_the_width = Node(replace(pad.op, axes=(3,)), [unpadded.result], replace(image), pad.origins)
    return [unpadded] if _folded(node, op, along_the_width) else []


def _folded(node: Node, op: Convolve, pad: Node | None = None) -> bool:
    pad = pad or node.inputs[0].producer
    if not (pad and isinstance(pad.op, Resample) and pad.op.padding):
        return False
    (mode, sides), axes = pad.op.padding, dict(enumerate(op.axes, 2))
    padded = {index for index, axis in axes.items() if axis.before or axis.after}
    if op.transposed or not axes.keys() >= set(pad.op.axes) or (padded and mode != op.padding_mode):
        return False
    if pad.op.start != op.padding_value if mode == "zeros" else not padded.isdisjoint(pad.op.axes):
        return False
    for index, (before, after) in zip(pad.op.axes, sides, strict=True):
        old = axes[index]
        axes[index] = replace(old, size=old.size - before - after, before=old.before + before, after=old.after + after)
    # A kernel reflects or wraps once at most.
    if mode not in ("zeros", "replicate") and any(
        max(axis.before, axis.after) >= smallest(axis.size) for axis in axes.values()
    ):
        return False
    node.op = replace(op, axes=tuple(axes.values()), padding_mode=mode)
    node.inputs[0], node.origins = pad.inputs[0], tuple(dict.fromkeys(pad.origins + node.origins))
    return True


def spell_out_zero_points(graph: Graph, advisor: Advisor | None) -> None:
    """TMA pads with zeros alone, so a padded copy may pay for itself. Layouts are chosen by now."""
    nodes = []
    for node in graph.nodes:
        op = node.op
        if (
            advisor
            and isinstance(op, Convolve)
            and op.padding_value
            and op.padding_mode == "zeros"
            and len(op.axes) == 2
        ):
            (x, *rest), axes, inside = node.inputs, op.axes, conv_problem(node)
            shape = (*x.shape[:2], *(axis.padded for axis in axes))
            padded = Value(f"{x.name} padded", shape, x.dtype, strides=dense_strides(shape, channels_last(len(shape))))
            unpadded = tuple(replace(axis, size=axis.padded, before=0, after=0) for axis in axes)
            node.op, node.inputs[0] = replace(op, axes=unpadded, padding_value=0), padded
            apart_us = advisor.copy_us(x.size + padded.size) + advisor.time_us(conv_problem(node))
            if inside.padded and apart_us < advisor.time_us(inside):
                rows = [
                    np.arange(-axis.before, largest(axis.size + axis.after), dtype=np.int32)[:, None] for axis in axes
                ]
                tables = [Value("indices", each.shape, DType.int32, data=each, strides=(1, 1)) for each in rows]
                pad = Resample((2, 3), "copy", op.padding_value, DType.int32)
                nodes.append(Node(pad, [x, *tables], padded, node.origins[:1], bridges=("pads with the zero point",)))
            else:
                node.op, node.inputs = op, [x, *rest]
        nodes.append(node)
    graph.nodes = nodes
