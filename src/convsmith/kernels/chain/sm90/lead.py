"""The host side of lead.cuh."""

from dataclasses import replace

from convsmith.kernels.chain.layers import Layers
from convsmith.kernels.chain.sm90 import maps
from convsmith.kernels.chain.sm90.config import Layout, WgmmaChainConfig, lead_filters, lead_tile_k
from convsmith.kernels.gemm.sm90.back_to_back import MAX_N
from convsmith.kernels.gemm.tma import conv_maps
from convsmith.program import parameters as fields
from convsmith.program.address import Address
from convsmith.program.parameters import Field
from convsmith.spec.conv import FpropProblem
from convsmith.spec.fused import FusedProblem

_FEWEST_CHANNELS = 33  # with fewer, over half of each k-tile would be padding


def why_unsupported(lead: FpropProblem) -> str | None:
    if lead.k > MAX_N or lead.c < _FEWEST_CHANNELS or conv_maps.has_transposed_filters(lead):
        return f"a leading layer needs at least {_FEWEST_CHANNELS} channels, and at most {MAX_N} filters"
    if lead.input.dtype.size_bytes == 1 and lead.weight.span_bytes > lead.weight.size:
        return "in 8 bits, a leading layer's weight must have no gaps"
    reason = conv_maps.why_im2col_unsupported(lead) or conv_maps.why_weight_unsupported(lead)
    return reason and f"TMA cannot load the leading layer: {reason}"


def cuda_type(problem: FusedProblem, layers: Layers, config: WgmmaChainConfig, layout: Layout) -> str:
    """The leading layer's LeadShape, as C++."""
    if not (lead := layers.lead):
        return "void"
    windows = (getattr(axis, name) for name in ("taps", "stride", "dilation") for axis in lead.axes)
    numbers = (lead_tile_k(layers, config), lead.c, *windows, layout.lead_operands_offset, problem.first_scalar(0))
    return f"LeadShape<{lead.input.dtype.cuda_name}, {', '.join(map(str, numbers))}>"


def parameters(problem: FusedProblem, layers: Layers, config: WgmmaChainConfig) -> dict[str, Field]:
    lead, buffer = problem.layers[0], problem.weight_index(0)
    filters, tile_k = lead_filters(layers), lead_tile_k(layers, config)
    if layers.element_bytes == 2:
        weight = fields.mapped(replace(conv_maps.filter_map(lead, filters, tile_k), address=Address(buffer)))
    else:
        weight = maps.filter_map(layers, buffer, lead.weight, filters, tile_k)
    return {
        "x_map": fields.mapped(replace(conv_maps.im2col_map(lead, config.tile_m), box=(tile_k, config.tile_m))),
        "lead_map": weight,
        "lead_operands": fields.views(problem.operand_indices(0).start, [each.strides for each in lead.operands]),
        "p": fields.divisor(lead.height.outputs),
        "q": fields.divisor(lead.width.outputs),
        "pad_top": fields.integer(lead.height.before),
        "pad_left": fields.integer(lead.width.before),
    }
