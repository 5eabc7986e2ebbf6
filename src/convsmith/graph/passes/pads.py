"""Folds an explicit pad into the convolutions that read it."""

from dataclasses import replace

from convsmith.graph.ir import Convolve, Graph, Resample


def fold_pads(graph: Graph) -> None:
    for node in graph.nodes:
        pad = node.inputs[0].producer if node.inputs else None
        if not (isinstance(node.op, Convolve) and pad and isinstance(pad.op, Resample) and pad.op.padding):
            continue
        (mode, sides), axes = pad.op.padding, {2: node.op.height, 3: node.op.width}
        padded = any(axis.before or axis.after for axis in axes.values())
        if node.op.transposed or not axes.keys() >= set(pad.op.axes) or (padded and mode != "zeros"):
            continue
        for index, (before, after) in zip(pad.op.axes, sides, strict=True):
            old = axes[index]
            axes[index] = replace(
                old, size=old.size - before - after, before=old.before + before, after=old.after + after
            )
        # A kernel reflects or wraps once at most.
        if mode in ("zeros", "replicate") or all(max(axis.before, axis.after) < axis.size for axis in axes.values()):
            node.op = replace(node.op, height=axes[2], width=axes[3], padding_mode=mode)
            node.inputs[0], node.origins = pad.inputs[0], tuple(dict.fromkeys(pad.origins + node.origins))
    graph.prune()
