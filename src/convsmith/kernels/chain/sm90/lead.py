"""The host side of lead.cuh."""

from dataclasses import replace

from convsmith.kernels.chain.layers import Layers
from convsmith.kernels.chain.sm90.config import LEAD_TILE_K, Layout, WgmmaChainConfig, lead_filters
from convsmith.kernels.gemm.sm90.back_to_back import MAX_N
from convsmith.kernels.gemm.tma import conv_maps
from convsmith.program import parameters as fields
from convsmith.program.address import Address
from convsmith.program.parameters import Field
from convsmith.spec.conv import FpropProblem
from convsmith.spec.fused import FusedProblem


def why_unsupported(lead: FpropProblem) -> str | None:
    if lead.k > MAX_N or conv_maps.tile_k(lead) != LEAD_TILE_K or conv_maps.has_transposed_filters(lead):
        return f"a leading layer needs over {LEAD_TILE_K // 2} channels, and at most {MAX_N} filters"
    reason = conv_maps.why_im2col_unsupported(lead) or conv_maps.why_weight_unsupported(lead)
    return reason and f"TMA cannot load the leading layer: {reason}"


def cuda_type(problem: FusedProblem, layers: Layers, layout: Layout) -> str:
    """The leading layer's LeadShape, as C++."""
    if not (lead := layers.lead):
        return "void"
    windows = (getattr(axis, name) for name in ("taps", "stride", "dilation") for axis in lead.axes)
    return f"LeadShape<{', '.join(map(str, (lead.c, *windows, layout.lead_operands_offset, problem.first_scalar(0))))}>"


def parameters(problem: FusedProblem, layers: Layers, config: WgmmaChainConfig) -> dict[str, Field]:
    lead = problem.layers[0]
    weight = conv_maps.filter_map(lead, lead_filters(layers), LEAD_TILE_K)
    return {
        "x_map": fields.mapped(conv_maps.im2col_map(lead, config.tile_m)),
        "lead_map": fields.mapped(replace(weight, address=Address(problem.weight_index(0)))),
        "lead_operands": fields.views(problem.operand_indices(0).start, [each.strides for each in lead.operands]),
        "p": fields.divisor(lead.height.outputs),
        "q": fields.divisor(lead.width.outputs),
        "pad_top": fields.integer(lead.height.before),
        "pad_left": fields.integer(lead.width.before),
    }
