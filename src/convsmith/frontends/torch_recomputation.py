"""Chooses the activations that a training step recomputes, because the layer after them has a prologue in both passes.

PyTorch's partitioner takes a convolution's input to be stored anyway, and so always saves it. With prologues it is
never stored: fprop and wgrad both read the norm's input, which the norm's own gradient needs too.
"""

import torch
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from convsmith.execute.route import Residence, route
from convsmith.frontends.torch_graphs import name_of
from convsmith.kernels.gemm.sm90.config import MEMORY_BOUND_FLOPS_PER_BYTE
from convsmith.settings import Options
from convsmith.spec.target import Feature

_CASTS = ("_to_copy", "convert_element_type")
_LEAST_SHARE_OF_L2 = 0.5  # a smaller activation stays in L2 for its reader, and costs too little to pay for prologues


def mark_recomputed(joint: Graph, options: Options) -> None:
    """`joint` holds both passes."""
    if options.family or options.config:  # a forced kernel may have no prologue, and recomputing would then be a launch
        return
    for conv in joint.find_nodes(op="call_function", target=torch.ops.aten.convolution.default):
        source = conv.all_input_nodes[0]
        if _suits_prologues(conv, options) and sum(not _is_backward(user) for user in source.users) == 1:
            for node in _arithmetic_since_a_layer(source):
                node.meta.setdefault("recompute", CheckpointPolicy.MUST_RECOMPUTE)


def _is_backward(node: Node) -> bool:
    return node.meta.get("partitioner_tag") == "is_backward"


def _suits_prologues(conv: Node, options: Options) -> bool:
    """A 1x1 layer whose time is that of its traffic. The cost model still decides on each prologue."""
    x, weight = (each.meta["val"] for each in conv.all_input_nodes[:2])
    stride, padding, _, transposed, _, groups = conv.args[3:]
    if x.dtype not in (torch.float16, torch.bfloat16) or not all(
        type(size) is int for size in (*x.shape, *weight.shape)
    ):
        return False
    filters, channels, *taps = weight.shape
    if transposed or groups != 1 or {*taps, *stride} != {1} or any(padding) or x.stride()[1] != 1:  # type: ignore[arg-type,misc]
        return False
    if channels % 8 or filters % 8 or channels * filters >= MEMORY_BOUND_FLOPS_PER_BYTE * (channels + filters):
        return False
    target = route(options, Residence(x.device.index if x.is_cuda else None)).target
    return bool(target and target.has(Feature.WGMMA) and 2 * x.numel() >= _LEAST_SHARE_OF_L2 * target.l2_bytes)


def _arithmetic_since_a_layer(last: Node) -> set[Node]:
    """The pointwise nodes that make this image from a convolution's result, if all else they read is by channel."""
    shape, found, sources, waiting = last.meta["val"].shape, set[Node](), set[Node](), [last]
    while waiting:
        node = waiting.pop()
        if node in found or all(size == 1 for size in getattr(node.meta.get("val"), "shape", ())[2:]):
            continue
        is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ()) or name_of(node.target) in _CASTS
        if is_pointwise and node.meta["val"].shape == shape:
            found.add(node)
            waiting += node.all_input_nodes
        else:
            sources.add(node)
    return found if [name_of(each.target) for each in sources] == ["convolution"] else set()
