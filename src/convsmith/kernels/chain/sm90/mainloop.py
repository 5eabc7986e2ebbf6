"""The host side of mainloop.cuh: the wgmma_chain family."""

from collections.abc import Iterator
from itertools import product

from convsmith.kernels.chain.layers import Layers, checked_layers, constant_tensors, layers_of
from convsmith.kernels.chain.sm90 import cost, lead
from convsmith.kernels.chain.sm90.config import (
    Layout,
    WgmmaChainConfig,
    issues_together,
    layout_of,
    lead_filters,
    row_bytes,
    spare_registers,
    tile_n,
)
from convsmith.kernels.chain.sm90.maps import filter_map, pixel_map
from convsmith.kernels.codegen.conv_config import pixel_operands
from convsmith.kernels.codegen.source import assemble
from convsmith.kernels.core import pdl
from convsmith.kernels.epilogue import epilogue
from convsmith.kernels.family import Family, Pins
from convsmith.kernels.gemm.sm90 import back_to_back
from convsmith.kernels.gemm.sm90.wgmma_ptx import wgmma_from_registers_wrapper, wgmma_wrapper
from convsmith.kernels.gemm.tma import conv_maps
from convsmith.kernels.gemm.tma.conv_maps import ROW_BYTES
from convsmith.program import parameters as fields
from convsmith.program.launch import KernelSpec
from convsmith.program.parameters import Field, ParameterBlock
from convsmith.program.program import Program
from convsmith.spec.conv import FIRST_OPERAND, INPUT, OUTPUT, WEIGHT
from convsmith.spec.dtype import DType
from convsmith.spec.fused import FusedProblem
from convsmith.spec.sizes import ceil_div, least, typical
from convsmith.spec.target import Feature, Target

_WARPGROUPS, _TILES_HIDDEN, _WARP_ROWS = (1, 2, 3, 4), (64, 128), 16


def _layout(layers: Layers, target: Target, config: WgmmaChainConfig) -> Layout | None:
    return layout_of(layers, target, config, typical(layers.first.pixels) <= config.tile_m * target.sm_count)


def _parameters(problem: FusedProblem, layers: Layers, config: WgmmaChainConfig) -> dict[str, Field]:
    first, last, expansion = layers.first, layers.last, 1 if layers.lead else 0
    operands, chunk, filters = problem.operand_indices(expansion), config.tile_hidden, tile_n(layers)
    found = {
        "expand_map": filter_map(layers, problem.weight_index(expansion), first.weight, chunk, first.c),
        "source_operands": fields.views(operands.start, [operand.strides for operand in first.operands]),
        "scalars": fields.scalars(problem.conv_scalar_count, last.epilogue_spec.compute_type),
        "tiles": fields.integer(ceil_div(first.pixels, config.tile_m)),
        "reverse_tiles": fields.integer(0),
    }
    if layers.lead:
        found |= lead.parameters(problem, layers, config)
    else:
        found["x_map"] = pixel_map(layers, INPUT, first.input, config.tile_m, first.c)
    if layers.stores_hidden:
        buffer = problem.hidden_index if layers.projection else OUTPUT
        found["hidden_map"] = pixel_map(layers, buffer, first.output, _WARP_ROWS, chunk)
    for index in layers.residuals:
        found["hidden_residual_map"] = pixel_map(layers, operands[index], first.operands[index], config.tile_m, chunk)
    if layers.projection:
        found["project_map"] = filter_map(layers, WEIGHT, last.weight, filters, chunk)
        found["y_map"] = pixel_map(layers, OUTPUT, last.output, _WARP_ROWS, filters)
        found["operands"] = fields.views(FIRST_OPERAND, [operand.strides for operand in last.operands])
        for index in pixel_operands(last):
            residual = last.operands[index]
            found["residual_map"] = pixel_map(layers, FIRST_OPERAND + index, residual, config.tile_m, filters)
    return found


def _wrappers(layers: Layers, config: WgmmaChainConfig) -> str:
    weight, products = layers.first.weight.dtype, {(layers.first.input.dtype, config.tile_hidden): None}
    if layers.lead:
        products[layers.lead.input.dtype, lead_filters(layers)] = None
    projection = wgmma_from_registers_wrapper(layers.first.output.dtype, weight, tile_n(layers), b_transposed=False)
    return "".join(wgmma_wrapper(pixels, weight, width, False, False) for pixels, width in products) + projection


class WgmmaChain(Family[FusedProblem, WgmmaChainConfig]):
    name = "wgmma_chain"
    config_type = WgmmaChainConfig

    def why_unsupported(self, problem: FusedProblem, target: Target) -> str | None:
        if not target.has(Feature.WGMMA):
            return f"{target.arch} has no wgmma"
        if isinstance(layers := layers_of(problem), str):
            return layers
        first, last = layers.first, layers.last
        if layers.depthwise or not layers.expansion or first.input.shape[0] != 1 or first.input.shape[2] != 1:
            return "it runs two pointwise layers, on pixels that lie evenly"
        if first.input.dtype is DType.float8_e4m3fn:
            return "it has no registers to promote float8's accumulators"
        if layers.lead and (reason := lead.why_unsupported(layers.lead)):
            return reason
        if tile_n(layers) > back_to_back.MAX_N:
            return f"a warpgroup holds at most {back_to_back.MAX_N} filters"
        residuals = [last.operands[index] for index in pixel_operands(last)]
        if len(residuals) > 1 or not all(map(layers.is_like_input, (last.output, *residuals))):
            return "the result must have the input's type or size of integer, and at most one residual like that"
        hidden = [first.output, *(first.operands[index] for index in layers.residuals)] if layers.stores_hidden else []
        for tensor in (first.input, first.weight, last.weight, last.output, *residuals, *hidden):
            if reason := conv_maps.why_unsupported(tensor, tensor.shape[1]):
                return f"an array {reason}"
        return None

    def proposals(self, problem: FusedProblem, target: Target, pins: Pins) -> Iterator[WgmmaChainConfig]:
        rows = list(product(_WARPGROUPS, _TILES_HIDDEN, (True, False), (False, True)))
        return (WgmmaChainConfig(*row) for row in pins.applied(WgmmaChainConfig._fields, rows))

    def why_config_unsupported(self, problem: FusedProblem, target: Target, config: WgmmaChainConfig) -> str | None:
        layers = checked_layers(problem)
        if config.warpgroups not in _WARPGROUPS or (config.pingpong and config.warpgroups == 1):
            return "a block has 1 to 4 consumer warpgroups, and pingpong needs at least 2"
        if config.tile_hidden not in _TILES_HIDDEN:
            return f"tile_hidden must be one of {_TILES_HIDDEN}"
        if layers.lead and config.tile_hidden * layers.element_bytes > ROW_BYTES:
            return f"with a leading layer, tile_hidden can be at most {ROW_BYTES // layers.element_bytes}"
        if spare_registers(layers, target, config) < 0:
            return "the tile does not fit the registers"
        return None if _layout(layers, target, config) else "the stages do not fit shared memory"

    def approach(self, config: WgmmaChainConfig) -> object:
        return config.warpgroups

    def estimate(self, problem: FusedProblem, target: Target, config: WgmmaChainConfig) -> float:
        layout = _layout(layers := checked_layers(problem), target, config)
        assert layout is not None
        return cost.estimate(layers, target, config, layout, problem.traffic_bytes)

    def build(self, problem: FusedProblem, target: Target, config: WgmmaChainConfig) -> Program:
        layout = _layout(layers := checked_layers(problem), target, config)
        assert layout is not None
        first, last, element = layers.first, layers.last, layers.first.input.dtype
        block = ParameterBlock.of(_parameters(problem, layers, config))
        name = f"{self.name}_{element.cuda_name}_{config.tile_m}x{config.tile_hidden}{'_led' if layers.lead else ''}"
        roles = {"Epilogue": last, "SourceFunction": first, "LeadFunction": layers.lead}
        source = assemble(
            name=name,
            header="chain/sm90/mainloop.cuh",
            types={
                "Element": element.cuda_name,
                "HiddenElement": first.output.dtype.cuda_name,
                "Weight": first.weight.dtype.cuda_name,
                **epilogue.types(last.epilogue_spec),
                "Lead": lead.cuda_type(problem, layers, config, layout),
            },
            constants={
                **pdl.constants(target),
                **back_to_back.constants(config.warpgroups, config.pingpong, config.exchanged_registers),
                "HAS_LEAD": layers.lead is not None,
                "PROJECTS": layers.projection is not None,
                "C": first.c,
                "C_ROW_BYTES": row_bytes(layers, first.c),
                "K": last.k,
                "K_ROW_BYTES": row_bytes(layers, tile_n(layers)),
                "HIDDEN": layers.hidden,
                "TILE_HIDDEN": config.tile_hidden,
                "HIDDEN_ROW_BYTES": row_bytes(layers, config.tile_hidden),
                "TILE_N": tile_n(layers),
                "STORES_HIDDEN": layers.stores_hidden,
                "HAS_HIDDEN_RESIDUAL": bool(layers.residuals),
                "HAS_RESIDUAL": bool(layers.projection and pixel_operands(last)),
                "FIRST_SOURCE_SCALAR": problem.first_scalar(len(problem.earlier) - 1) if layers.projection else 0,
                "KEEP_WEIGHTS": config.keep_weights,
                "ISSUES_TOGETHER": issues_together(layers, target, config),
                "PIXEL_STAGES": layout.pixel_stages,
                "EXPAND_STAGES": layout.expand_stages,
                "PROJECT_STAGES": layout.project_stages,
                "HIDDEN_STAGES": layout.hidden_stages,
                "EXPAND_OFFSET": layout.expand_offset,
                "PROJECT_OFFSET": layout.project_offset,
                "HIDDEN_OFFSET": layout.hidden_offset,
                "EXPAND_OPERANDS_OFFSET": layout.expand_operands_offset,
                "OPERANDS_OFFSET": layout.operands_offset,
                "BARRIER_OFFSET": layout.barrier_offset,
            },
            parameters=block,
            threads=config.threads,
            epilogue="".join(
                epilogue.functor(layer.epilogue_spec, layer.k, role) for role, layer in roles.items() if layer
            ),
            wrappers=_wrappers(layers, config),
        )
        blocks = least(ceil_div(first.pixels, config.tile_m), target.sm_count)
        launch = KernelSpec(
            name,
            self.name,
            config._asdict(),
            source,
            block,
            (blocks, 1, 1),
            config.threads,
            shared_bytes=target.shared_bytes_to_spread(blocks, layout.size_bytes),
            multiply_adds=sum(layer.flops for layer in problem.layers) // 2,
            dependent=True,
            early_reads=tuple(constant_tensors(problem)),
        )
        return Program.of(problem, [launch])
